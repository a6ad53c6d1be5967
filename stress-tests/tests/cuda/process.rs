//! Gives each test a process of its own, on real GPUs or on the double.
//!
//! The driver is chosen when a process starts, and a fatal error lasts until it ends. So a test runs
//! this binary again with its own name, and its body runs there.

use std::env;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use cantus::Device;

const RUN_ON_DOUBLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda-double/run");
const IS_CHILD: &str = "CANTUS_TEST_CHILD";
const BODY_RETURNED: &str = "the test's body has returned";
const PATIENCE: Duration = Duration::from_secs(300);

/// Environment variables for the test's process.
type Settings<'a> = &'a [(&'a str, &'a str)];

/// Runs `body` with the first GPU, real or not.
pub fn on_gpu(body: impl FnOnce(&Device)) {
    on_gpu_with(&[], || body(&Device::cuda(0).unwrap()));
}

/// Runs `body` with two GPUs, real or not.
pub fn on_two_gpus(settings: Settings<'_>, body: impl FnOnce(&Device, &Device)) {
    on_gpu_with(settings, || match Device::cuda(1) {
        Ok(second) => body(&Device::cuda(0).unwrap(), &second),
        Err(_) if wants_real_gpus() && Device::cuda(0).is_ok() => skip("it needs two GPUs"),
        Err(error) => panic!("{error}"),
    });
}

/// Runs `body` where there is a driver, real or not.
pub fn on_gpu_with(settings: Settings<'_>, body: impl FnOnce()) {
    if wants_real_gpus() { on_this_machine(settings, body) } else { on_double(settings, body) }
}

/// Runs `body` on the double, for what a real GPU cannot be made to do.
pub fn on_double(settings: Settings<'_>, body: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        on_this_machine(settings, body);
    } else if let Some(mut command) = double() {
        rerun(command.arg(env::current_exe().unwrap()).envs(settings.iter().copied()));
    }
}

/// Runs `body` with whatever driver the machine has.
pub fn on_this_machine(settings: Settings<'_>, body: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        body();
        println!("{BODY_RETURNED}");
    } else {
        rerun(Command::new(env::current_exe().unwrap()).envs(settings.iter().copied()));
    }
}

/// Says that the test has checked nothing, past the capture of its output.
pub fn skip(reason: &str) {
    let line = format!("skipped {}: {reason}\n", test_name());
    io::stderr().write_all(line.as_bytes()).unwrap();
}

fn wants_real_gpus() -> bool {
    env::var_os("CANTUS_TEST_GPU").is_some_and(|value| value != "0")
}

fn test_name() -> String {
    thread::current().name().expect("a test's thread has its name").to_owned()
}

/// The command that runs its arguments on the double.
fn double() -> Option<Command> {
    if wants_real_gpus() {
        skip("it needs the test double, and CANTUS_TEST_GPU is set");
        return None;
    }
    if Command::new("g++").arg("--version").output().is_err() {
        let reason = "the test double of the CUDA driver needs g++";
        assert!(env::var_os("CANTUS_REQUIRE_CUDA_TOOLS").is_none(), "{reason}");
        skip(reason);
        return None;
    }
    Some(Command::new(RUN_ON_DOUBLE))
}

fn rerun(command: &mut Command) {
    command.args([&test_name(), "--exact", "--include-ignored", "--nocapture"]).env(IS_CHILD, "1");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait().unwrap() {
            break status;
        }
        if started.elapsed() > PATIENCE {
            child.kill().unwrap();
        }
        thread::sleep(Duration::from_millis(10));
    };
    let mut output = String::new();
    child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert!(status.success(), "its process ended with {status} after {:?}", started.elapsed());
    assert!(output.contains(BODY_RETURNED), "its process ran no test: {output}");
}

#[test]
fn the_double_catches_planted_bugs() {
    let Some(mut command) = double() else { return };
    let output = command.arg("planted-bugs").output().unwrap();
    let [verdicts, reports] = [&output.stdout, &output.stderr].map(|x| String::from_utf8_lossy(x));
    assert!(output.status.success(), "{verdicts}{reports}");
}
