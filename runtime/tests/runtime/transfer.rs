//! Values that cross between devices, or from a device that finishes late to the caller.

use std::pin::pin;
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use cantus_runtime::Reading;

use crate::backend::{host, linked, remote};
use crate::ops::{Gate, Woken, eventually, full, plus, read, vector};

#[test]
fn a_waiting_transfer_does_not_stall_compute() {
    for (from, to) in [
        (host(), host()),
        (host(), remote()),
        (remote(), host()),
        (remote(), remote()),
        (linked(), linked()),
    ] {
        let (gate, late) = Gate::hold(from);
        let arrived = plus(late.to(to).unwrap(), 5);
        let unrelated = (0..3000).fold(full(2, 0, to), |x, _| plus(x, 1));
        assert_eq!(read(&unrelated).unwrap(), [3000; 2]);
        assert!(!arrived.is_ready());
        drop(gate);
        assert_eq!(read(&arrived).unwrap(), [5; 2]);
    }
}

#[test]
fn threads_pass_values_around_a_ring_of_devices() {
    let devices = [host(), remote(), linked(), linked()];
    let threads = [1, 2, 3].map(|stride| {
        thread::spawn(move || {
            let hop = |x, i: usize| plus(x, 1).to(devices[i * stride % 4]).unwrap();
            read(&(0..1000).fold(vector(&[0, 1], devices[0]), hop)).unwrap()
        })
    });
    assert_eq!(threads.map(|thread| thread.join().unwrap()), [[1000, 1001]; 3]);
    devices.iter().for_each(|device| device.synchronize().unwrap());
    assert_eq!(devices.map(|device| device.allocator().stats().in_use), [0; 4]);
}

#[test]
fn blocking_reads_and_synchronize_wait_for_the_fence() {
    let device = remote();
    let (gate, _) = Gate::hold(device);
    let x = full(2, 7, device);
    eventually(|| x.is_ready());
    let reader = thread::spawn(move || read(&x));
    let synchronizer = thread::spawn(move || device.synchronize());
    eventually(|| device.load().0.ops == 4);
    thread::sleep(Duration::from_millis(30));
    assert!(!reader.is_finished() && !synchronizer.is_finished());
    drop(gate);
    assert_eq!(reader.join().unwrap().unwrap(), [7; 2]);
    synchronizer.join().unwrap().unwrap();
}

#[test]
fn a_polled_read_is_woken_at_the_fence() {
    let device = remote();
    let (gate, _) = Gate::hold(device);
    let mut reading = pin!(Reading::start(full(2, 7, device)).unwrap());
    let after = full(1, 0, device);
    eventually(|| after.is_ready());
    let (woken, waker) = Woken::new();
    let mut context = Context::from_waker(&waker);
    assert!(reading.as_mut().poll(&mut context).is_pending());
    drop(gate);
    eventually(|| woken.take());
    let Poll::Ready(data) = reading.poll(&mut context) else { panic!("woken too early") };
    assert_eq!(data.unwrap().into_vec::<i64>().unwrap(), [7; 2]);
}

#[test]
fn the_sole_owner_of_a_download_takes_its_memory() {
    let device = remote();
    for len in [1, 1000, 300_000] {
        let data = Reading::start(full(len, 7, device)).unwrap().wait().unwrap();
        device.synchronize().unwrap();
        let address = data.as_slice::<i64>().unwrap().as_ptr();
        let copy = data.clone().into_vec::<i64>().unwrap();
        assert_ne!(copy.as_ptr(), address);
        let mut taken = data.into_vec::<i64>().unwrap();
        assert_eq!(taken.as_ptr(), address);
        // The pool must not hand the block out again.
        assert_eq!(read(&full(len, 9, device)).unwrap(), vec![9; len]);
        taken.resize(2 * len + 64, 7);
        assert_eq!(taken, vec![7; 2 * len + 64]);
    }
}

#[test]
fn a_source_is_kept_until_the_fence() {
    let (near, far) = (host(), remote());
    let (gate, _) = Gate::hold(far);
    let uploaded = full(100, 1, near).to(far).unwrap();
    let after = plus(uploaded, 1);
    eventually(|| after.is_ready());
    assert_eq!(near.allocator().stats().in_use, 800);
    assert_eq!(read(&full(100, 9, near)).unwrap(), [9; 100]);
    drop(gate);
    assert_eq!(read(&after).unwrap(), [2; 100]);
    near.synchronize().unwrap();
    assert_eq!(near.allocator().stats().in_use, 0);
}

#[test]
fn a_peer_keeps_what_it_fetches_from_until_its_fence() {
    let (from, to) = (linked(), linked());
    let (gate, _) = Gate::hold(to);
    let fetched = full(100, 1, from).to(to).unwrap();
    eventually(|| fetched.is_ready());
    assert_eq!(from.allocator().stats().in_use, 800);
    assert_eq!(read(&full(100, 9, from)).unwrap(), [9; 100]);
    drop(gate);
    assert_eq!(read(&fetched).unwrap(), [1; 100]);
    from.synchronize().unwrap();
    assert_eq!(from.allocator().stats().in_use, 0);
}

#[test]
fn a_transfer_frees_its_source() {
    for (from, to) in [(host(), host()), (remote(), host())] {
        assert_eq!(read(&full(2, 7, from).to(to).unwrap()).unwrap(), [7; 2]);
        from.synchronize().unwrap();
        assert_eq!(from.allocator().stats().in_use, 0);
    }
}
