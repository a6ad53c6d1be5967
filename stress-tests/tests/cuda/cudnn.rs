//! Convolution goes to cuDNN where that takes it, and gives the same values where it does not.

use cantus::prelude::*;

use crate::oracle::{assert_close, check_with_gradients, cpu, normal, whole};
use crate::process::{count, events, on_gpu, on_logged_double};

/// All three forms, in every dtype, and with outputs that the usual formula does not give.
fn convolve(gpu: &Device, dtypes: &[DType]) {
    let spaced = Conv::new().stride([2, 3]).padding([1, 2]).dilation([2, 1]).groups(2);
    for &dtype in dtypes {
        let (x, weight) = (whole(&[2, 4, 7, 6], dtype, 1), whole(&[4, 2, 3, 2], dtype, 2));
        let inputs = [&x, &weight];
        check_with_gradients(gpu, 0.0, inputs, |[x, w]| x.conv2d_with(w, spaced.clone()));
        let extended = Conv::new().stride([1, 2]).dilation([2, 1]).output_padding(1).groups(2);
        for options in [extended.clone(), extended.padding(1)] {
            check_with_gradients(gpu, 0.0, inputs, |[x, w]| {
                x.conv_transpose2d_with(w, options.clone())
            });
        }
    }
}

#[test]
fn convolutions_agree_in_every_dtype() {
    on_gpu(|gpu| convolve(gpu, &[DType::F16, DType::BF16, DType::F32, DType::F64]));
}

#[test]
fn each_form_is_planned_once_and_launches_no_kernel_of_ours() {
    on_logged_double(&[], |gpu| {
        let [x, weight, dy] = [[2, 3, 5, 5], [4, 3, 3, 3], [2, 4, 3, 3]]
            .map(|shape| whole(&shape, DType::F32, 1).to(gpu).requires_grad());
        for plans in [3, 0] {
            let log = events(gpu, || {
                let gradients = (x.conv2d(&weight) * &dy).sum_all().backward().unwrap();
                [&x, &weight]
                    .into_iter()
                    .for_each(|x| drop(gradients.wrt(x).read().wait().unwrap()));
            });
            assert_eq!([count(&log, "plan"), count(&log, "convolution")], [plans, 3]);
        }
        assert_eq!(events(gpu, || drop(x.conv2d(&weight).read().wait().unwrap())), ["convolution"]);
        assert_eq!(count(&events(gpu, || convolve(gpu, &[DType::F32])), "rejected"), 0);
    });
}

#[test]
fn tf32_is_used_only_on_request() {
    on_logged_double(&[], |gpu| {
        let [x, weight] = [1, 2].map(|seed| normal(&[4, 4, 5, 5], DType::F32, seed));
        let want = x.conv2d(&weight);
        for allowed in [false, true, false] {
            gpu.allow_tf32(allowed).unwrap();
            let got = x.to(gpu).conv2d(&weight.to(gpu)).to(&cpu());
            assert_close(&got, &want, 2e-2, "the convolution");
            assert_eq!((got - &want).abs().amax(..).item::<f32>().unwrap() > 1e-4, allowed);
        }
    });
}

fn convolves_without_cudnn(setting: &str) {
    on_logged_double(&[(setting, "0")], |gpu| {
        assert_eq!(count(&events(gpu, || convolve(gpu, &[DType::F32])), "convolution"), 0);
    });
}

#[test]
fn our_kernel_serves_when_cudnn_does_not_start() {
    convolves_without_cudnn("CUDA_DOUBLE_CUDNN");
}

#[test]
fn our_kernel_serves_when_cudnn_has_no_engine() {
    convolves_without_cudnn("CUDA_DOUBLE_CUDNN_ENGINES");
}

#[test]
fn our_kernel_serves_when_cudnn_refuses_to_run_its_plan() {
    convolves_without_cudnn("CUDA_DOUBLE_CUDNN_RUNS");
}
