//! What shows only in a whole process. Each test runs its body in a child, which is this binary.

use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::backend::{host, remote};
use crate::ops::{Gate, eventually, failed, full, kernel, plus, read};

const CHILD: &str = "CANTUS_TEST_CHILD";

/// In the parent, checks that the child ends with status 0, and returns its standard error.
fn in_child(test: &str, sync: &str, body: impl FnOnce()) -> Option<String> {
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", &format!("process::{test}")])
        .envs([(CHILD, "1"), ("CANTUS_SYNC", sync)])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let waiter = thread::spawn(|| child.wait_with_output().unwrap());
    eventually(|| waiter.is_finished());
    let output = waiter.join().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{}: {errors}", output.status);
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "no such test");
    Some(errors)
}

/// Running the queues would take 100 seconds, far beyond the deadline of `eventually`.
#[test]
fn exit_discards_full_queues() {
    in_child("exit_discards_full_queues", "0", || {
        let (near, far) = (host(), remote());
        let (gate, _) = Gate::hold(near);
        for _ in 1..near.load().1.ops {
            let slow = kernel(near, || {
                thread::sleep(Duration::from_millis(100));
                Ok(())
            });
            std::mem::forget(slow.to(far).unwrap());
        }
        assert_eq!(near.load().0.ops, near.load().1.ops);
        drop(gate);
    });
}

#[test]
fn exit_does_not_wait_for_a_kernel_that_never_ends() {
    in_child("exit_does_not_wait_for_a_kernel_that_never_ends", "0", || {
        std::mem::forget([Gate::hold(host()), Gate::hold(remote())]);
    });
}

#[test]
fn sync_mode_finishes_each_op_and_prints_the_first_error() {
    let errors = in_child("sync_mode_finishes_each_op_and_prints_the_first_error", "1", || {
        let device = host();
        let slow = kernel(device, || {
            thread::sleep(Duration::from_millis(30));
            Ok(())
        });
        assert!(slow.is_ready());
        assert!(plus(failed(device), 1).is_ready());
    });
    if let Some(errors) = errors {
        assert_eq!(errors.matches("cantus: a planted failure").count(), 1, "{errors}");
        assert!(errors.contains(" 0: "), "no backtrace in {errors}");
    }
}

#[cfg(unix)]
#[test]
fn idle_and_waiting_devices_use_no_cpu() {
    #![allow(unsafe_code)]

    fn cpu_time() -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for writing.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    in_child("idle_and_waiting_devices_use_no_cpu", "0", || {
        let (idle, parked, launched) = (host(), host(), remote());
        assert_eq!(read(&full(1, 4, idle)).unwrap(), [4]);
        let (gate, late) = Gate::hold(launched);
        let reader = thread::spawn(move || read(&late.to(parked).unwrap()));
        let before = cpu_time();
        thread::sleep(Duration::from_millis(500));
        let used = cpu_time() - before;
        assert!(used < Duration::from_millis(25), "{used:?}");
        drop(gate);
        assert_eq!(reader.join().unwrap().unwrap(), [0; 2]);
    });
}
