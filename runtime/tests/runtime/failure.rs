//! Failing kernels, lost devices and stopped ones.

use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use cantus_runtime::{Array, Call, Device, ErrorKind, Op, Reading, Residence};

use crate::backend::{host, losable_remote, remote};
use crate::ops::{Gate, eventually, failed, full, kernel, plus, read, vector};

#[test]
fn dependents_on_any_device_get_the_first_error() {
    let (near, far) = (host(), remote());
    let (call, line) = (Call::current_or("lookup"), line!());
    let source = call.serve(|| failed(near));
    let error = read(&plus(plus(source, 1).to(far).unwrap(), 1)).unwrap_err();
    assert_eq!((error.kind(), error.op()), (ErrorKind::Index, Some("lookup")));
    assert_eq!(error.location().unwrap().line(), line);
    assert!(error.to_string().contains("on host"), "{error}");
    assert_eq!(read(&full(1, 4, far)).unwrap(), [4]);
}

#[test]
fn mixed_devices_are_refused_at_the_call() {
    let inputs = [full(1, 0, host())].into_iter().collect();
    assert_eq!(Array::submit(Op::Copy, inputs, host()).err().unwrap().kind(), ErrorKind::Device);
}

#[test]
fn a_panic_fails_its_op_alone() {
    let device = host();
    let error = read(&kernel(device, || panic!("a planted panic"))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Kernel);
    assert!(error.to_string().contains("a planted panic"), "{error}");
    assert_eq!(device.allocator().stats().in_use, 0);
    assert_eq!(read(&full(1, 4, device)).unwrap(), [4]);
}

#[test]
fn a_kernel_cannot_wait_even_for_a_value_that_is_there() {
    let device = host();
    let (x, y) = (full(1, 0, device), full(1, 0, device));
    let poll = move || {
        let reading = std::pin::pin!(Reading::start(y.clone())?);
        match reading.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => outcome.map(drop),
            Poll::Pending => Ok(()),
        }
    };
    for waiter in [
        kernel(device, move || read(&x).map(drop)),
        kernel(device, poll),
        kernel(device, move || device.synchronize()),
    ] {
        let error = read(&waiter).unwrap_err();
        assert!(error.to_string().contains("a kernel cannot wait"), "{error}");
    }
}

#[test]
fn a_lost_device_fails_reads_in_flight_and_all_later_ops() {
    let ((device, lost), other) = (losable_remote(), host());
    let (gate, zeros) = Gate::hold(device);
    let in_flight = zeros.to(other).unwrap();
    lost.store(true, Ordering::Relaxed);
    drop(gate);
    let errors =
        [read(&in_flight).err(), read(&full(1, 0, device)).err(), device.synchronize().err()];
    for error in errors.map(Option::unwrap) {
        assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
        assert!(error.to_string().contains("the device is lost"), "{error}");
    }
    eventually(|| device.load().0.ops == 0);
    assert_eq!(read(&full(1, 4, other)).unwrap(), [4]);
}

#[test]
fn stop_finishes_the_current_kernel_and_fails_the_rest() {
    let (device, other) = (host(), host());
    let (_other_gate, late) = Gate::hold(other);
    let parked = late.to(device).unwrap();
    let (gate, current) = Gate::hold(device);
    let queued = full(1, 0, device);
    device.stop();
    assert_eq!(read(&queued).unwrap_err().kind(), ErrorKind::DeviceLost);
    drop(gate);
    eventually(|| !device.is_running());
    assert_eq!(read(&current).unwrap(), [0; 2]);
    for array in [parked, vector(&[1], device)] {
        assert_eq!(read(&array).unwrap_err().kind(), ErrorKind::DeviceLost);
    }
    assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn a_stopped_device_fails_its_reads_but_keeps_what_it_still_copies() {
    let (near, far) = (host(), remote());
    let (gate, _) = Gate::hold(far);
    let uploaded = full(100, 1, near).to(far).unwrap();
    eventually(|| uploaded.is_ready());
    let reading = Reading::start(uploaded).unwrap();
    let after = full(1, 0, far);
    eventually(|| after.is_ready());
    far.stop();
    assert_eq!(reading.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
    thread::sleep(Duration::from_millis(30));
    assert_eq!(near.allocator().stats().in_use, 800);
    drop(gate);
    eventually(|| !far.is_running() && near.allocator().stats().in_use == 0);
}

#[test]
fn a_back_end_that_cannot_start_fails_every_op() {
    let device = Device::spawn("broken", Residence::Host, || panic!("a planted panic"));
    assert_eq!(read(&full(1, 0, device)).unwrap_err().kind(), ErrorKind::DeviceLost);
}
