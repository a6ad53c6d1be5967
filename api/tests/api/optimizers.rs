//! Optimizers: PyTorch's numbers, and steps that are all or nothing.

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::fixtures::{Mlp, assert_close, batch, gated, own_device, values, weights};

/// Twenty steps on `sum(x⁴ + sin(3x))` from `[1, -0.5]`, with the rate halved after ten.
fn descend<O: Optimizer>(dtype: DType, make: impl FnOnce([Param; 1]) -> O) -> Tensor {
    let x = Param::new(Tensor::from([1.0, -0.5]).cast(dtype)).unwrap();
    let mut optimizer = make([x.clone()]);
    for step in 0..20 {
        if step == 10 {
            optimizer.set_lr(optimizer.lr() / 2.0);
        }
        let loss = (x.tensor().pow(4) + (x.tensor() * 3.0).sin()).sum_all();
        optimizer.step(&loss.backward().unwrap()).unwrap();
    }
    x.tensor()
}

#[test]
fn twenty_steps_match_values_recorded_from_pytorch() {
    let sgd = |params| optim::Sgd::new(params, 0.01);
    let adamw = |params| optim::AdamW::new(params, 0.01);
    let cases = [
        (descend(DType::F64, sgd), [0.9138429746368033, -0.4794545868314941]),
        (
            descend(DType::F64, |params| sgd(params).momentum(0.9).weight_decay(0.1)),
            [0.7366472226185828, -0.47956324822831276],
        ),
        (
            descend(DType::F64, |params| sgd(params).momentum(0.5).nesterov(true)),
            [0.882331663930579, -0.4758942991506614],
        ),
        (descend(DType::F64, adamw), [0.8727089323820048, -0.4789806118613476]),
        (
            descend(DType::F64, |params| adamw(params).betas(0.5, 0.9).eps(1e-3).weight_decay(0.3)),
            [0.8656089608725618, -0.47506238634294656],
        ),
    ];
    for (got, want) in &cases {
        assert_close(got, &Tensor::from(want));
    }
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 20.0 / 1024.0)] {
        let got = descend(dtype, adamw);
        assert_eq!(got.dtype().unwrap(), dtype);
        assert!(values(&(got - Tensor::from(cases[3].1)).abs().amax(..))[0] < tolerance);
    }
}

#[test]
fn a_failed_step_changes_nothing_and_is_reported_two_steps_later() {
    let device = own_device();
    let (model, reference) = (Mlp::new(&device), Mlp::new(&device));
    let [mut optimizer, mut undisturbed] =
        [&model, &reference].map(|model| optim::AdamW::new(model.params(), 0.1));
    let (good, bad) =
        (batch(4, 1, &device), [batch(4, 1, &device)[0].clone(), Tensor::full(4, 9, &device)]);
    let mut step = |batch: &[Tensor; 2]| optimizer.step(&model.loss(batch.each_ref()).backward()?);
    step(&good).unwrap();
    step(&bad).unwrap();
    step(&good).unwrap();
    let error = step(&good).unwrap_err();
    assert_eq!((error.kind(), error.op()), (ErrorKind::Index, Some("cross_entropy")));
    step(&good).unwrap();
    device.synchronize().unwrap();
    // Three steps counted, with the moments and the step count to match.
    for _ in 0..3 {
        undisturbed.step(&reference.loss(good.each_ref()).backward().unwrap()).unwrap();
    }
    assert_eq!(weights(&model), weights(&reference));

    step(&bad).unwrap();
    assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::Index);
    (0..3).for_each(|_| step(&good).expect("the failure was reported already"));
}

#[test]
fn training_goes_on_after_its_state_could_not_be_allocated() {
    let device = own_device();
    let x = Param::new(Tensor::ones(100_000, &device)).unwrap();
    let mut optimizer = optim::AdamW::new([x.clone()], 0.25).weight_decay(0.0);
    device.set_memory_limit(600_000);
    optimizer.step(&x.tensor().sum_all().backward().unwrap()).unwrap();
    assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::OutOfMemory);
    device.set_memory_limit(usize::MAX);
    optimizer.step(&x.tensor().sum_all().backward().unwrap()).unwrap();
    assert!((values(&x.tensor().mean_all())[0] - 0.75).abs() < 1e-6);
}

#[test]
fn a_step_does_not_wait_and_updates_in_place() {
    let device = own_device();
    let x = Param::new(Tensor::ones(1000, &device)).unwrap();
    let address = || x.tensor().read().wait().unwrap().as_bytes().as_ptr().addr();
    let (before, mut optimizer) = (address(), optim::AdamW::new([x.clone()], 0.1));
    let (target, open) = gated(&Tensor::zeros(1000, &device));
    for _ in 0..2 {
        optimizer.step(&x.tensor().mse_loss(&target).backward().unwrap()).unwrap();
    }
    assert!(!x.tensor().is_ready());
    drop(open);
    assert_eq!(address(), before);
    assert!(values(&x.tensor())[0] < 0.81);
}

#[test]
fn a_parameter_without_a_gradient_is_left_alone() {
    let [used, unused] = [1.0, 1.0].map(|value| Param::new(Tensor::from(value)).unwrap());
    let mut optimizer =
        optim::Sgd::new([used.clone(), unused.clone(), used.clone()], 0.5).weight_decay(0.5);
    optimizer.step(&used.tensor().backward().unwrap()).unwrap();
    assert_eq!(weights(&vec![used, unused]), [[0.25], [1.0]]);
}

#[test]
fn bad_settings_and_foreign_gradients_are_errors_that_change_nothing() {
    let (x, other) =
        (Param::new(Tensor::from(1.0)).unwrap(), Param::new(Tensor::from(1.0)).unwrap());
    let (own, params) = (x.tensor().backward().unwrap(), || [x.clone()]);
    assert!(optim::Sgd::new(params(), f64::NAN).step(&own).is_err());
    assert!(optim::AdamW::new(params(), 0.1).betas(0.9, 1.0).step(&own).is_err());
    let mut optimizer = optim::Sgd::new(params(), 0.1);
    let mut foreign = other.tensor().backward().unwrap();
    assert!(
        optimizer
            .step(&foreign)
            .unwrap_err()
            .to_string()
            .contains("none of the optimizer's parameters")
    );
    foreign.insert(&x, Tensor::from([1.0, 2.0])).unwrap();
    assert_eq!(optimizer.step(&foreign).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(values(&x.tensor()), [1.0]);
}
