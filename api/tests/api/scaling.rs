//! Loss scaling: PyTorch's factors, and overflows that are skipped without a wait.

use cantus::io::Stateful;
use cantus::optim::{Adam, LossScaler};
use cantus::prelude::*;

use crate::fixtures::{Mlp, batch, gated, own_device, values, weights};
use crate::optimizers::recorded;
use crate::optimizers_state::numbers;

fn iterate(scaler: &mut LossScaler, optimizer: &mut dyn Optimizer, loss: &Tensor) -> Result<()> {
    let mut gradients = scaler.scale(loss).backward()?;
    scaler.unscale(&mut gradients)?;
    gradients.clip_norm(3.5)?;
    optimizer.step(&gradients)?;
    scaler.update()
}

#[test]
fn factors_and_steps_match_pytorch_even_if_resumed_at_every_step() {
    let new = || {
        let scaler = LossScaler::starting_at(1024.0, &Device::cpu(1)).unwrap();
        scaler.growth(4.0).backoff(0.25).interval(3)
    };
    for resumes in [false, true] {
        let x = Param::new(Tensor::from(1f32)).unwrap();
        let (mut scaler, mut optimizer) = (new(), Adam::new([x.clone()], 0.01));
        for (step, want) in values(&recorded("scaler")).chunks(2).enumerate() {
            let spoiler = if [0, 5, 6, 12].contains(&step) { f64::INFINITY } else { 1.0 };
            iterate(&mut scaler, &mut optimizer, &(x.tensor().pow(4) * spoiler)).unwrap();
            if resumes {
                let saved = std::mem::replace(&mut scaler, new()).state().unwrap();
                scaler.prepare(&saved).unwrap()();
            }
            assert_eq!(values(&scaler.factor()), want[..1]);
            assert!((values(&x.tensor())[0] - want[1]).abs() < 1e-6);
        }
        assert_eq!(values(&scaler.overflows()), [4.0]);
    }
}

#[test]
fn an_overflow_on_one_replica_changes_nothing_on_any() {
    let devices = [own_device(), own_device()];
    let model = DataParallel::new(Mlp::new(&devices[0]), &devices).unwrap();
    let (mut optimizer, mut scaler) =
        (Adam::new(model.params(), 0.1), LossScaler::new(&devices[0]).unwrap());
    let mut step = |spoiler: f64| {
        let [x, labels] = batch(2, 1, &devices[0]);
        let spoilers = Tensor::new([1.0, spoiler], &devices[0]);
        let loss = |net: &Mlp, [x, labels, spoilers]: [&Tensor; 3]| {
            scaler.scale(&(net.loss([x, labels]) * spoilers.sum_all()))
        };
        let (_, mut gradients) = model.backward([&x, &labels, &spoilers], loss).unwrap();
        scaler.unscale(&mut gradients).unwrap();
        // Clamping hides an infinity, and must not bring the step back.
        gradients.clip_value(1.0).unwrap();
        optimizer.step(&gradients).unwrap();
        let early = numbers(&scaler.state().unwrap());
        scaler.update().unwrap();
        assert_eq!(early, numbers(&scaler.state().unwrap()));
        (model.replicas().map(weights).collect::<Vec<_>>(), numbers(&optimizer.state().unwrap()))
    };
    let before = step(1.0);
    assert_eq!(step(f64::INFINITY), before);
    assert_eq!(step(f64::NAN), before);
    let (after, _) = step(1.0);
    assert!(after[0] == after[1] && after != before.0);
    devices.iter().for_each(|device| device.synchronize().unwrap());
}

#[test]
fn scaling_saves_gradients_that_vanish_in_f16() {
    let x = Param::new(Tensor::from(1f32)).unwrap();
    let loss = || x.tensor().cast(DType::F16).cast(DType::F32) * 2f64.powi(-30);
    assert_eq!(values(&loss().backward().unwrap().wrt(&x)), [0.0]);
    let mut scaler = LossScaler::new(&Device::cpu(0)).unwrap();
    let mut gradients = scaler.scale(&loss()).backward().unwrap();
    scaler.unscale(&mut gradients).unwrap();
    assert_eq!(values(&gradients.wrt(&x)), [2f64.powi(-30)]);
}

#[test]
fn a_user_s_update_skips_an_overflow_on_any_device_without_a_wait() -> Result<()> {
    let devices = [own_device(), own_device()];
    let [a, b] = devices.each_ref().map(|device| Param::new(Tensor::ones(1, device)).unwrap());
    let mut scaler = LossScaler::new(&Device::cpu(0))?;
    for (slope, expected) in [(f32::INFINITY, [1.0, 1.0]), (0.25, [0.0, 0.75])] {
        let (slope, open) = gated(&Tensor::new([slope], &devices[1]));
        let loss = (a.tensor().to(&devices[1]) + b.tensor() * slope).sum_all();
        let mut gradients = scaler.scale(&loss).backward()?;
        assert!(gradients.finite().is_none());
        scaler.unscale(&mut gradients)?;
        let next = [&a, &b].map(|param| no_grad(|| param.tensor() - gradients.wrt(param)));
        let finite = gradients.finite().expect("they are unscaled");
        Param::update_all_if(finite, &[(&a, &next[0]), (&b, &next[1])])?;
        scaler.update()?;
        assert!(!finite.is_ready());
        drop(open);
        assert_eq!([&a, &b].map(|param| values(&param.tensor())[0]), expected);
    }
    Ok(())
}

#[test]
fn nothing_waits_for_the_device() {
    let device = own_device();
    let x = Param::new(Tensor::ones(4, &device)).unwrap();
    let (mut optimizer, mut scaler) =
        (Adam::new([x.clone()], 0.1), LossScaler::new(&device).unwrap());
    let (target, open) = gated(&Tensor::zeros(4, &device));
    for _ in 0..2 {
        iterate(&mut scaler, &mut optimizer, &x.tensor().mse_loss(&target)).unwrap();
    }
    assert!(optimizer.state().is_ok() && scaler.state().is_ok());
    assert!(!x.tensor().is_ready() && !scaler.factor().is_ready());
    drop(open);
    assert!(values(&x.tensor())[0] < 0.81);
}

#[test]
fn a_failed_step_is_no_overflow_and_is_reported_once() {
    let device = own_device();
    let x = Param::new(Tensor::ones(4, &device)).unwrap();
    let (mut optimizer, mut scaler) =
        (Adam::new([x.clone()], 0.1), LossScaler::new(&device).unwrap());
    let failed = [9, 0, 0, 0, 0].map(|index| {
        let loss = x.tensor().at(Tensor::new([index], &device)).square().sum_all();
        iterate(&mut scaler, &mut optimizer, &loss).is_err()
    });
    assert_eq!(failed, [false, false, true, false, false]);
    device.synchronize().unwrap();
    assert_eq!(values(&scaler.factor()), [65536.0]);
}

#[test]
fn the_factor_stays_finite_and_above_zero() {
    for (first, slope) in [(2f32.powi(127), 1.0), (f32::MIN_POSITIVE, f64::NAN)] {
        let x = Param::new(Tensor::from(1f32)).unwrap();
        let mut scaler = LossScaler::starting_at(first, &Device::cpu(0)).unwrap().interval(1);
        iterate(&mut scaler, &mut Adam::new([x.clone()], 0.1), &(x.tensor() * slope)).unwrap();
        assert_eq!(scaler.factor().item::<f32>().unwrap(), first);
    }
}

#[test]
fn misuse_is_an_error() {
    let cpu = Device::cpu(0);
    let gradients_of =
        |dtype| Param::new(Tensor::ones((), (&cpu, dtype))).unwrap().tensor().backward().unwrap();
    let (mut scaler, mut gradients) = (LossScaler::new(&cpu).unwrap(), gradients_of(DType::F32));
    assert!(scaler.update().unwrap_err().to_string().contains("call `unscale`"));
    assert!(scaler.unscale(&mut gradients_of(DType::F16)).is_err());
    scaler.unscale(&mut gradients).unwrap();
    assert!(scaler.unscale(&mut gradients).unwrap_err().to_string().contains("already"));
    assert!(scaler.backoff(2.0).unscale(&mut gradients_of(DType::F32)).is_err());
    assert!(LossScaler::starting_at(0.0, &cpu).is_err());
}
