//! Which ops share a launch. The program alone decides, however soon the device gets to them.

use std::thread::sleep;
use std::time::Duration;

use cantus::prelude::*;
use cantus::trace::EventKind;

use crate::fixtures::{own_device, values};
use crate::trace::alone;

/// Leaves an idle device the time to start on what it has.
fn slowly(x: Tensor) -> Tensor {
    sleep(Duration::from_millis(5));
    x
}

/// The primitives of each launch that `work` makes.
fn launches(work: impl FnOnce() -> Tensor) -> Vec<String> {
    let (_, trace) = Trace::record(|| work().wait().unwrap()).unwrap();
    let ops = trace.events().iter().filter(|event| event.kind == EventKind::Op);
    ops.map(|event| event.primitive.clone()).collect()
}

fn draw<const N: usize>(shapes: [&[usize]; N], device: &Device) -> [Tensor; N] {
    let tensors = shapes.map(|shape| Tensor::randn(shape, device));
    device.synchronize().unwrap();
    tensors
}

#[test]
fn a_product_takes_its_bias_and_what_follows() {
    alone(|| {
        let [x, w, b, skip] =
            draw([&[4, 64, 32], &[128, 32], &[128], &[4, 64, 128]], &own_device());
        assert_eq!(launches(|| x.linear(&w, Some(&b))), ["matmul"]);
        let block = || slowly(slowly(x.linear(&w, Some(&b))).gelu()) + &skip;
        assert_eq!(launches(block), ["matmul + gelu + add"]);
        let [images, w] = draw([&[2, 3, 16, 16], &[128, 3, 3, 3]], &own_device());
        let biased = Conv::new().bias(&b.to(&w.device().unwrap()));
        w.device().unwrap().synchronize().unwrap();
        assert_eq!(launches(|| slowly(images.conv2d_with(&w, biased)).tanh()), ["conv + tanh"]);
    });
}

#[test]
fn a_long_product_starts_unasked() {
    let device = own_device();
    let [x] = draw([&[700, 700]], &device);
    let before = device.memory().in_use;
    let _product = x.matmul(&x);
    let has_started = || {
        sleep(Duration::from_millis(10));
        device.memory().in_use > before
    };
    assert!((0..6000).any(|_| has_started()));
}

#[test]
fn maps_fuse_through_reshapes_and_permutations() {
    alone(|| {
        let [x, row] = draw([&[8, 32, 128], &[128]], &own_device());
        assert_eq!(launches(|| x.sin().flatten(0, 1) + &row), ["sin + add"]);
        assert_eq!(launches(|| x.sin().permute([2, 0, 1]).exp()), ["sin + exp"]);
        assert_eq!(launches(|| x.sin().flip(0).exp()), ["sin", "exp"]);
    });
}

#[test]
fn a_norm_absorbs_the_sum_and_the_cast_before_it() {
    alone(|| {
        let [x, y] = draw([&[4, 64, 128], &[4, 64, 128]], &own_device());
        assert_eq!(launches(|| slowly(&x + &y).layer_norm(128)), ["add + fused layer_norm"]);
        let through_a_view = || x.cast(DType::F64).reshape([-1, 32]).softmax(-1);
        assert_eq!(launches(|| slowly(&x * &y).sum(-1)), ["mul + reduce"]);
        assert_eq!(launches(through_a_view), ["cast + fused softmax"]);
        assert_eq!(launches(|| (&x + &y).narrow(0, 1, 2).softmax(-1)), ["add", "fused softmax"]);
    });
}

#[test]
fn an_absorbed_result_is_written_only_if_it_has_a_handle() {
    let device = own_device();
    let [x, y] = draw([&[256, 1024], &[256, 1024]], &device);
    let extra = |work: &dyn Fn() -> Vec<Tensor>| {
        // The device can still hold an earlier result when its waiter wakes.
        device.synchronize().unwrap();
        let before = device.memory().in_use;
        device.reset_peak_memory();
        work().iter().for_each(|result| result.wait().unwrap());
        (device.memory().peak - before) / (4 * 256 * 1024)
    };
    assert_eq!(extra(&|| vec![(&x + &y).rms_norm(1024)]), 1);
    let with_the_sum = || {
        let sum = &x + &y;
        vec![sum.rms_norm(1024), sum]
    };
    assert_eq!(extra(&with_the_sum), 2);
}

#[test]
fn absorbing_changes_no_bit() {
    let device = own_device();
    type Consumer = fn(&Tensor, &Tensor) -> Tensor;
    let consumers: [Consumer; 4] = [
        |x, _| x.sum(-1),
        |x, _| x.log_softmax(-1),
        |x, row| x.layer_norm_with(row.numel().unwrap(), Norm::new().weight(row).bias(row)),
        |x, row| x.rms_norm(row.numel().unwrap()),
    ];
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        for [rows, len] in [[700, 37], [130, 1000], [3, 8192], [2, 9000], [20_000, 1], [2049, 8]] {
            let [x, y, row] = draw([&[rows, len], &[len, rows], &[len]], &device);
            for (consumer, keeps) in consumers.iter().flat_map(|own| [(own, false), (own, true)]) {
                let run = |is_apart: bool| {
                    let sum = (&x * y.t() + &row).cast(dtype);
                    if is_apart {
                        sum.wait().unwrap();
                    }
                    let result = consumer(&sum, &row);
                    let sum = keeps.then_some(sum);
                    (values(&result), sum.as_ref().map(values))
                };
                assert!(run(false) == run(true), "{dtype} [{rows}, {len}]");
            }
        }
    }
}

#[test]
fn sums_of_products_have_the_bits_of_the_two_ops() {
    for len in [8, 13, 40, 1000, 8192] {
        let [x, y] = draw([&[20_000 / len + 1, len]; 2], &own_device());
        for product in [&(|| &x * &y) as &dyn Fn() -> Tensor, &|| x.square()] {
            let stored = product();
            stored.wait().unwrap();
            let fused = product().sum(-1);
            assert_eq!(values(&fused), values(&stored.sum(-1)), "rows of {len}");
        }
    }
}

#[test]
fn a_consumer_and_what_it_absorbs_fail_as_they_would_apart() {
    let device = own_device();
    let [x, row] = draw([&[256, 128], &[128]], &device);
    let bad_row = row.index_select(0, &Tensor::full(128, 128, &device));
    let doubled = &x * 2.0;
    let normed = doubled.rms_norm_with(128, Norm::new().weight(&bad_row));
    assert_eq!(normed.wait().unwrap_err().op(), Some("index_select"));
    assert_eq!(values(&doubled), values(&(&x + &x)));
    assert_eq!((&x + &bad_row).softmax(-1).wait().unwrap_err().op(), Some("index_select"));

    drop((normed, doubled));
    device.synchronize().unwrap();
    device.set_memory_limit(device.memory().in_use + 6 * 256 * 128);
    let doubled = &x * 2.0;
    let weights = doubled.softmax(-1);
    assert_eq!(weights.wait().unwrap_err().op(), Some("softmax"));
    doubled.wait().unwrap();
    let unwritten = (&x * 2.0).softmax(-1);
    assert_eq!(unwritten.wait().unwrap_err().op(), Some("softmax"));
}

#[test]
fn pointwise_ops_keep_the_order_of_their_input() {
    alone(|| {
        let [x, channels] = draw([&[2, 5, 6, 3], &[3, 1, 1]], &own_device());
        let last = x.permute([0, 3, 1, 2]);
        let back = || (&channels * last.relu()).permute([0, 2, 3, 1]).reshape(-1);
        assert_eq!(launches(back), ["relu", "mul"]);
        assert_eq!(values(&back()), values(&(x.relu() * channels.reshape(3))));
    });
}
