//! What an op costs its caller in heap allocations.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cantus::prelude::*;

use crate::{LARGE, own_device};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

type Op = (&'static str, fn(&Tensor) -> Tensor);

const OPS: [Op; 5] = [
    ("add", |x| x + x),
    ("scale", |x| x * 2.0),
    ("tanh", Tensor::tanh),
    ("sum that keeps its axis", |x| x.sum(keep(0))),
    ("matmul", |x| x.matmul(x)),
];

/// Dropping the axis is a view, which is free unless it is recorded.
const SUM: Op = ("sum", |x| x.sum(0));

#[test]
fn a_primitive_allocates_once_on_its_caller() {
    assert_allocations(|x| x, &OPS, 1);
    assert_allocations(|x| x, &[SUM], 1);
}

/// They are the node, what it saves, and the wrapper of the result.
#[test]
fn recording_takes_up_to_three_more() {
    assert_allocations(|x| x.requires_grad(), &OPS, 4);
}

fn assert_allocations(prepare: fn(Tensor) -> Tensor, ops: &[Op], each: usize) {
    const CALLS: usize = 400;
    let device = own_device();
    // On the caller, through the mailbox, and held for fusion.
    for side in [4, 64, LARGE.isqrt()] {
        let x = prepare(Tensor::ones([side, side], &device));
        for (name, op) in ops {
            let count = || {
                device.synchronize().unwrap();
                let before = ALLOCATIONS.get();
                (0..CALLS).for_each(|_| drop(op(&x)));
                ALLOCATIONS.get() - before
            };
            // The first round fills the pool, and the queue grows by doubling.
            let count = count().min(count());
            assert!(
                count <= each * CALLS + 16,
                "{CALLS} of `{name}` on side {side} allocate {count} times"
            );
        }
    }
}
