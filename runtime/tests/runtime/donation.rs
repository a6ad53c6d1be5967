//! An op overwrites its input exactly when nobody else can see it.

use cantus_runtime::{Reading, Span, View};

use crate::backend::{host, remote};
use crate::ops::{Gate, address, full, plus, read, vector};

#[test]
fn an_input_that_is_moved_in_is_overwritten() {
    let x = vector(&[1, 2], host());
    let before = address(&x);
    x.device().synchronize().unwrap();
    let y = plus(x, 10);
    assert_eq!((address(&y), read(&y).unwrap()), (before, vec![11, 12]));
}

#[test]
fn a_chain_of_moves_allocates_once() {
    for device in [host(), remote()] {
        let sum = (0..3000).fold(full(4, 0, device), |x, _| plus(x, 1));
        assert_eq!(read(&sum).unwrap(), [3000; 4]);
        assert_eq!(device.allocator().stats().allocations, 1);
    }
}

#[test]
fn a_clone_keeps_the_old_value() {
    for device in [host(), remote()] {
        let x = vector(&[1, 2], device);
        let y = plus(x.clone(), 10);
        assert_eq!((read(&y).unwrap(), read(&x).unwrap()), (vec![11, 12], vec![1, 2]));
    }
}

#[test]
fn data_that_was_read_keeps_the_old_value() {
    let x = vector(&[1, 2], host());
    let data = Reading::start(x.clone()).unwrap().wait().unwrap();
    assert_eq!(read(&plus(x, 10)).unwrap(), [11, 12]);
    assert_eq!(data.as_slice::<i64>().unwrap(), [1, 2]);
}

#[test]
fn a_partial_or_reordered_view_is_not_overwritten() {
    for (span, expected) in [(Span::run(0, 2), &[11, 12][..]), (Span::reversed(3), &[13, 12, 11])] {
        let device = host();
        let y = plus(vector(&[1, 2, 3], device).view(&View::along(&[3], 0, span)).unwrap(), 10);
        assert_eq!(read(&y).unwrap(), expected);
        assert_eq!(device.allocator().stats().allocations, 2);
    }
}

#[test]
fn a_buffer_that_another_device_will_read_is_not_overwritten() {
    let (x, far) = (vector(&[1, 2], host()), remote());
    let (gate, _) = Gate::hold(far);
    let copy = x.clone().to(far).unwrap();
    assert_eq!(read(&plus(x, 10)).unwrap(), [11, 12]);
    drop(gate);
    assert_eq!(read(&copy).unwrap(), [1, 2]);
}
