//! The pool, and what happens when memory runs out. The meta device counts memory and uses none.

use cantus_runtime::{Device, ErrorKind, MAX_ELEMENTS};
use parking_lot::Mutex;

use crate::backend::{host, remote};
use crate::ops::{Gate, Random, eventually, full, plus, read, vector};

/// Running out of memory empties the cache of every device in the process. Tests that cause this, or
/// that count on a cache, take turns.
pub static CACHES: Mutex<()> = Mutex::new(());

#[test]
fn size_classes_fit_and_waste_at_most_an_eighth() {
    let (allocator, mut random) = (Device::spawn_meta().allocator(), Random(3));
    let edges = (1..50).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    for bytes in (1..3000).chain(edges).chain((0..1000).map(|_| 1 + random.below(1 << 32))) {
        let buffer = allocator.allocate(bytes).unwrap();
        let size = allocator.stats().reserved;
        assert!((bytes..=bytes + (bytes / 8).max(63)).contains(&size), "{size} for {bytes}");
        drop(buffer);
        allocator.release_cache();
    }
}

#[test]
fn statistics_follow_allocation_reuse_and_release() {
    let _turn = CACHES.lock();
    let allocator = host().allocator();
    let figures = || {
        let stats = allocator.stats();
        (stats.in_use, stats.peak, stats.reserved, stats.allocations, stats.system_allocations)
    };
    let (small, large) = (allocator.allocate(100).unwrap(), allocator.allocate(1000).unwrap());
    assert_eq!(figures(), (1100, 1100, 128 + 1024, 2, 2));
    let address = large.address();
    assert_eq!(address % 64, 0);
    drop(large);
    let reused = allocator.allocate(990).unwrap();
    assert_eq!((reused.address(), figures()), (address, (1090, 1100, 128 + 1024, 3, 2)));
    drop(reused);
    allocator.release_cache();
    allocator.reset_peak();
    assert_eq!(figures(), (100, 100, 128, 3, 2));
    drop(small);
}

#[test]
fn the_limit_counts_the_cache_and_empties_it_first() {
    let allocator = Device::spawn_meta().allocator();
    allocator.set_limit(4096);
    drop(allocator.allocate(2048).unwrap());
    let _all = allocator.allocate(4096).unwrap();
    for bytes in [1, usize::MAX] {
        assert_eq!(allocator.allocate(bytes).err().unwrap().kind(), ErrorKind::OutOfMemory);
    }
    assert_eq!(allocator.stats().reserved, 4096);
}

#[test]
fn a_lowered_limit_is_not_dodged_through_the_cache() {
    let allocator = Device::spawn_meta().allocator();
    let buffer = allocator.allocate(4096).unwrap();
    allocator.set_limit(1024);
    drop(buffer);
    assert!(allocator.allocate(4096).is_err());
    assert_eq!(allocator.stats().reserved, 0);
}

#[test]
fn changing_sizes_do_not_grow_the_pool_for_ever() {
    let _turn = CACHES.lock();
    let (allocator, mut random) = (Device::spawn_meta().allocator(), Random(4));
    let mut live = [const { None }; 4];
    for _ in 0..5000 {
        live[random.below(4)] = Some(allocator.allocate(1 + random.below(1 << 28)).unwrap());
        let stats = allocator.stats();
        assert!(stats.reserved <= (stats.peak / 4 * 9).max(64 << 20), "{stats:?}");
    }
}

#[test]
fn running_out_fails_that_op_and_its_dependents_alone() {
    let _turn = CACHES.lock();
    for device in [host(), remote()] {
        device.allocator().set_limit(4096);
        let kept = full(300, 1, device);
        let too_much =
            [full(300, 2, device), vector(&[0; 300], device), full(MAX_ELEMENTS, 0, device)];
        let small = full(2, 3, device);
        for array in too_much {
            assert_eq!(read(&plus(array, 1)).unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
        assert_eq!((read(&kept).unwrap(), read(&small).unwrap()), (vec![1; 300], vec![3; 2]));
        drop((kept, small));
        device.synchronize().unwrap();
        assert_eq!(device.allocator().stats().in_use, 0);
        assert_eq!(read(&full(300, 2, device)).unwrap(), [2; 300]);
    }
}

#[test]
fn running_out_first_drains_the_work_in_flight() {
    let _turn = CACHES.lock();
    let (device, other) = (remote(), host());
    device.allocator().set_limit(4096);
    let (gate, _) = Gate::hold(device);
    let leaving = full(300, 1, device).to(other).unwrap();
    let marker = full(1, 0, device);
    let next = full(300, 2, device);
    eventually(|| marker.is_ready());
    drop(gate);
    assert_eq!((read(&leaving).unwrap(), read(&next).unwrap()), (vec![1; 300], vec![2; 300]));
}
