//! Which results are written, and where.

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::{LARGE, own_device};

const BYTES: usize = 4 * LARGE;

/// How many large buffers beyond those in use `work` needs at once.
fn extra_buffers(device: &Device, work: impl FnOnce() -> Vec<Tensor>) -> usize {
    device.synchronize().unwrap();
    device.reset_peak_memory();
    let before = device.memory().in_use;
    work().iter().for_each(|result| result.wait().unwrap());
    (device.memory().peak - before) / BYTES
}

#[test]
fn only_results_with_a_handle_are_written() {
    let device = own_device();
    let [a, b] = [(); 2].map(|()| Tensor::randn(LARGE, &device));
    let wide = || vec![(&a * &b + a.sin() * b.cos()).tanh() * (&a - &b)];
    assert_eq!(extra_buffers(&device, wide), 1);
    let with_a_step = || {
        let product = &a * &b;
        vec![product.exp() + a.sin(), product]
    };
    assert_eq!(extra_buffers(&device, with_a_step), 2);
}

#[test]
fn the_reverse_pass_is_fused_too() {
    let device = own_device();
    let x = Tensor::randn(LARGE, &device).requires_grad();
    let loss = (x.sin() * x.cos() + x.exp() * x.tanh()).sum_all();
    let retained = Backward::new().retain_graph(true);
    let gradient = || vec![loss.backward_with(retained).unwrap().wrt(&x)];
    assert_eq!(extra_buffers(&device, gradient), 1);
}

#[test]
fn a_chain_overwrites_an_input_that_it_owns() {
    let device = own_device();
    let x = Tensor::full(LARGE, 2f32, &device);
    let mut results = Vec::new();
    let squared = || {
        results.push((x.clone() * x + 1.0) * 3.0);
        results.clone()
    };
    assert_eq!(extra_buffers(&device, squared), 0);
    assert_eq!(results[0].to_vec::<f32>().unwrap(), [15.0; LARGE]);
}

#[test]
fn running_out_of_memory_fails_the_results_that_do_not_fit() {
    let device = own_device();
    let x = Tensor::ones(LARGE, &device);
    device.set_memory_limit(2 * BYTES + BYTES / 2);
    let first = &x * 2.0;
    let second = first.exp();
    let third = &second + 1.0;
    for error in [second, third].map(|result| result.wait().unwrap_err()) {
        assert_eq!((error.kind(), error.op()), (ErrorKind::OutOfMemory, Some("exp")));
    }
    assert_eq!(first.to_vec::<f32>().unwrap(), [2.0; LARGE]);
}
