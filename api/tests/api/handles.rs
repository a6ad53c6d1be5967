//! Tensors as values: sharing, reuse of buffers, waiting, printing, and the meta device.

use std::pin::pin;
use std::task::{Context, Waker};

use cantus::prelude::*;
use cantus::{ErrorKind, c64};
use futures_executor::block_on;

use crate::fixtures::{gated, own_device, values};

fn address(x: &Tensor) -> usize {
    x.read().wait().unwrap().as_bytes().as_ptr().addr()
}

#[test]
fn a_vec_becomes_a_tensor_without_a_copy() {
    let (flat, shaped) = (vec![1f32; 1000], vec![2i64; 6]);
    let addresses = [flat.as_ptr().addr(), shaped.as_ptr().addr()];
    let tensors = [Tensor::from(flat), Tensor::from_vec(shaped, [2, 3], &Device::cpu(0))];
    assert_eq!(tensors.each_ref().map(address), addresses);
}

#[test]
fn assignment_reuses_an_unshared_buffer() {
    let mut x = Tensor::ones([4, 100], &Device::cpu(0));
    let before = address(&x);
    x += 3;
    x *= Tensor::full(100, 2.0, &Device::cpu(0));
    x -= 2.0;
    x /= 3;
    x.set_at((0, 1..), 0);
    x.set_at([1, 3], 5);
    assert_eq!(address(&x), before);
    assert_eq!(values(&x.sum(1)), [2.0, 500.0, 200.0, 500.0]);
}

#[test]
fn assignment_leaves_clones_and_views_alone() {
    let mut x = Tensor::from([1, 2, 3]);
    let (clone, view) = (x.clone(), x.at(1..));
    x += 10;
    x.set_at(2, 0);
    assert_eq!(
        [&x, &clone, &view].map(values),
        [vec![11.0, 12.0, 0.0], vec![1.0, 2.0, 3.0], vec![2.0, 3.0]]
    );
}

#[test]
fn assignment_keeps_the_left_sides_shape_and_dtype() {
    let assigned = |right: Tensor| {
        let mut x = Tensor::from([1u8, 2]);
        x += right;
        x
    };
    assert_eq!(assigned(Tensor::from([255i64, 1])).to_vec::<u8>().unwrap(), [0, 3]);
    assert_eq!(assigned(Tensor::from([0.5, 1.0])).shape().unwrap_err().kind(), ErrorKind::DType);
    assert_eq!(assigned(Tensor::from([[1], [2]])).shape().unwrap_err().kind(), ErrorKind::Shape);
}

#[test]
fn ops_return_before_they_run_and_a_read_can_be_awaited() {
    let (x, open) = gated(&Tensor::ones(3, &own_device()));
    let y = (x * 2.0).to(&own_device()).sum_all();
    let mut abandoned = Box::pin(y.read());
    assert!(abandoned.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(abandoned);
    assert!(!y.is_ready());
    let reading = y.read();
    let task = std::thread::spawn(|| block_on(reading));
    drop(open);
    assert_eq!(task.join().unwrap().unwrap().item::<f32>().unwrap(), 6.0);
    assert!(y.is_ready());
}

#[test]
fn a_parked_transfer_does_not_stall_its_device() {
    let (slow, fast) = (own_device(), own_device());
    let (x, open) = gated(&Tensor::ones(3, &slow));
    let moved = x.to(&fast) + 1.0;
    assert_eq!(Tensor::ones(5, &fast).sum_all().item::<f32>().unwrap(), 5.0);
    drop(open);
    assert_eq!(values(&moved), [2.0; 3]);
}

#[test]
fn a_permit_waits_for_room_and_then_never_blocks() {
    let device = own_device();
    let permit = block_on(device.permit());
    let (mut x, open) = gated(&Tensor::zeros((), &device));
    permit.run(|| (0..5000).for_each(|_| x += 1));
    let mut next = pin!(device.permit());
    assert!(next.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(open);
    block_on(next).run(|| x += 1);
    assert_eq!(x.item::<f32>().unwrap(), 5001.0);
}

#[test]
fn the_meta_device_counts_memory_and_has_no_data() {
    let meta = Device::meta();
    let layer = nn::Linear::new(1 << 20, 1 << 20, &meta).unwrap();
    let loss = Tensor::randn([8, 1 << 20], &meta).apply(&layer).relu().mean_all();
    let gradients = loss.backward().unwrap();
    assert_eq!(gradients.wrt(&layer.weight).shape().unwrap(), [1 << 20; 2]);
    meta.synchronize().unwrap();
    assert_eq!(meta.memory().in_use >> 40, 8, "the weight and its gradient");
    assert_eq!(loss.item::<f32>().unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(loss.to(&Device::cpu(0)).shape().unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(Tensor::from([1, 2]).to(&meta).to_string(), "[...] i32[2] on meta");
}

#[test]
fn tensors_print_aligned_and_cut_when_large() {
    let text = |x: Tensor| x.to_string();
    assert_eq!(text(Tensor::from(1.5f32)), "1.5000 f32[] on cpu:0");
    assert_eq!(text(Tensor::from([true, false])), "[ true, false] bool[2] on cpu:0");
    assert_eq!(text(Tensor::from([[[1]], [[20]]])), "[[[ 1]],\n\n [[20]]] i32[2, 1, 1] on cpu:0");
    assert_eq!(text(Tensor::from([1e-9, f64::NAN])), "[1.0000e-9,       NaN] f64[2] on cpu:0");
    assert_eq!(format!("{:.1}", Tensor::from(c64::new(1.0, -2.0))), "1.0-2.0i c64[] on cpu:0");
    assert_eq!(text(Tensor::zeros([2, 0], &Device::cpu(0))), "[] f32[2, 0] on cpu:0");
    let long = Tensor::arange(0, 2000, 1, &Device::cpu(0));
    assert_eq!(text(long), "[   0,    1,    2, ..., 1997, 1998, 1999] i64[2000] on cpu:0");
    assert!(text(Tensor::from([1]).at(Tensor::from([3]))).starts_with("failed tensor: index 3"));
}

#[test]
fn einsum_multiplies_in_a_cheap_order() {
    let device = own_device();
    // From left to right this would make a matrix of 1.6 GB.
    device.set_memory_limit(4 << 20);
    let [a, b, c] =
        [[20_000, 2], [2, 20_000], [20_000, 1]].map(|shape| Tensor::ones(shape, &device));
    let product = Tensor::einsum("ij,jk,kl->il", &[a, b, c]);
    assert_eq!(values(&product), [40_000.0; 20_000]);
}
