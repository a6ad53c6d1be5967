//! How far callers get ahead of a device that is held.

use std::thread;
use std::time::Duration;

use cantus_runtime::{Array, Device, Load, without_blocking};

use crate::backend::{host, remote};
use crate::ops::{Gate, Woken, eventually, full, plus, read, vector};

/// Time for a broken bound to show. A slow machine can only hide a failure, not cause one.
fn settle() {
    thread::sleep(Duration::from_millis(30));
}

#[test]
fn a_caller_stops_at_the_op_limit_whether_ops_are_queued_or_launched() {
    for device in [host(), remote()] {
        let (gate, zeros) = Gate::hold(device);
        let limit = device.load().1.ops;
        let caller = thread::spawn(move || (0..2 * limit).fold(zeros, |x, _| plus(x, 1)));
        eventually(|| device.load().0.ops >= limit);
        settle();
        assert_eq!((device.load().0.ops, caller.is_finished()), (limit, false));
        drop(gate);
        assert_eq!(read(&caller.join().unwrap()).unwrap(), [2 * limit as i64; 2]);
        eventually(|| device.load().0 == Load::default());
    }
}

#[test]
fn a_caller_stops_at_the_byte_limit_but_ops_without_bytes_go_on() {
    let device = host();
    let (gate, _) = Gate::hold(device);
    let limit = device.load().1.bytes;
    // These pages are never touched.
    Array::from_vec(vec![0u8; limit], &[limit], device).unwrap();
    let caller = thread::spawn(move || vector(&[1], device));
    let without_bytes = full(1, 2, device);
    settle();
    assert_eq!((device.load().0, caller.is_finished()), (Load { ops: 3, bytes: limit }, false));
    drop(gate);
    assert_eq!(read(&caller.join().unwrap()).unwrap(), [1]);
    assert_eq!(read(&without_bytes).unwrap(), [2]);
}

#[test]
fn an_upload_counts_until_it_has_finished() {
    let device = remote();
    let source = vector(&[0; 100], host());
    let (gate, _) = Gate::hold(device);
    let uploaded = source.to(device).unwrap();
    eventually(|| uploaded.is_ready());
    settle();
    assert_eq!(device.load().0, Load { ops: 2, bytes: 800 });
    drop(gate);
    eventually(|| device.load().0 == Load::default());
}

#[test]
fn a_full_device_wakes_a_poll_for_room_and_admits_a_permit() {
    let device = host();
    let (gate, zeros) = Gate::hold(device);
    let count = device.load().1.ops + 10;
    let sum = without_blocking(|| (0..count).fold(zeros, |x, _| plus(x, 1)));
    let (woken, waker) = Woken::new();
    assert!(device.poll_room(&waker).is_pending());
    drop(gate);
    eventually(|| woken.take());
    assert!(device.poll_room(&waker).is_ready());
    assert_eq!(read(&sum).unwrap(), [count as i64; 2]);
}

#[test]
fn results_that_overtake_a_transfer_are_bounded_in_bytes() {
    let device = Device::spawn_meta();
    let (gate, late) = Gate::hold(host());
    let _parked = late.to(device).unwrap();
    let over_half = device.load().1.bytes / 16 + 100;
    let results = [0; 3].map(|value| full(over_half, value, device));
    eventually(|| results[1].is_ready());
    settle();
    assert!(!results[2].is_ready());
    drop(gate);
    eventually(|| results[2].is_ready());
}
