//! Optimizers: PyTorch's numbers, and steps that are all or nothing.

use cantus::ErrorKind;
use cantus::optim::{Adam, AdamW, RmsProp, Sgd};
use cantus::prelude::*;

use crate::fixtures::{Mlp, assert_close, batch, gated, own_device, values, weights};

/// A row that `scripts/recorded/optimizers.py` wrote.
pub fn recorded(name: &str) -> Tensor {
    let mut rows = include_str!("optimizers.txt").lines().map(|line| line.split(' '));
    let row = rows.find_map(|mut row| (row.next() == Some(name)).then_some(row)).unwrap();
    let numbers: Vec<f64> = row.map(|number| number.parse().unwrap()).collect();
    Tensor::from_vec(numbers.clone(), numbers.len(), &Device::cpu(0))
}

pub type Make = fn(Vec<Param>) -> Box<dyn Optimizer>;

pub const OPTIMIZERS: [(&str, Make); 13] = [
    ("sgd", |p| Box::new(Sgd::new(p, 0.01))),
    ("sgd-momentum", |p| Box::new(Sgd::new(p, 0.01).momentum(0.9).weight_decay(0.1))),
    ("sgd-dampening", |p| Box::new(Sgd::new(p, 0.01).momentum(0.9).dampening(0.3))),
    ("sgd-nesterov", |p| Box::new(Sgd::new(p, 0.01).momentum(0.5).nesterov(true))),
    ("adam", |p| Box::new(Adam::new(p, 0.01))),
    ("adam-decay", |p| Box::new(Adam::new(p, 0.01).betas(0.5, 0.9).eps(1e-3).weight_decay(0.3))),
    ("adamw", |p| Box::new(AdamW::new(p, 0.01))),
    ("adamw-decay", |p| Box::new(AdamW::new(p, 0.01).betas(0.5, 0.9).eps(1e-3).weight_decay(0.3))),
    ("adamw-groups", |p| {
        let (matrices, vectors): (Vec<_>, _) = p.into_iter().partition(|p| p.shape().len() > 1);
        let grouped =
            AdamW::new(matrices, 0.01).group(vectors, 0.03, |g| g.weight_decay(0.0).eps(1e-2));
        Box::new(grouped.betas(0.8, 0.9).weight_decay(0.2))
    }),
    ("rmsprop", |p| Box::new(RmsProp::new(p, 0.002))),
    ("rmsprop-momentum", |p| Box::new(RmsProp::new(p, 0.002).momentum(0.5).weight_decay(0.1))),
    ("rmsprop-centered", |p| Box::new(RmsProp::new(p, 0.002).alpha(0.9).eps(1e-3).centered(true))),
    ("rmsprop-both", |p| Box::new(RmsProp::new(p, 0.002).momentum(0.5).centered(true))),
];

/// Twenty steps on `sum(x⁴ + sin(3x))`, with the rates halved after ten. The second parameter lies on
/// `cpu:home`, and sits out every third step.
fn descend(dtype: DType, home: usize, make: Make, clip: fn(&mut Gradients)) -> Tensor {
    let cpu = Device::cpu(0);
    let starts = [Tensor::from([[1.0, -0.5]]), Tensor::from([0.3, 1.5]).to(&Device::cpu(home))];
    let params = starts.map(|start| Param::new(start.cast(dtype)).unwrap());
    let mut optimizer = make(params.to_vec());
    for step in 0..20 {
        if step == 10 {
            optimizer.set_lr(optimizer.lr() / 2.0);
        }
        let mut gradients = Gradients::new();
        for x in &params[..if step % 3 == 2 { 1 } else { 2 }] {
            let loss = (x.tensor().pow(4) + (x.tensor() * 3.0).sin()).sum_all();
            gradients += loss.backward().unwrap();
        }
        clip(&mut gradients);
        optimizer.step(&gradients).unwrap();
    }
    Tensor::cat(&params.map(|x| x.tensor().to(&cpu).reshape(-1)), 0)
}

#[test]
fn twenty_steps_match_values_recorded_from_pytorch() {
    for (name, make) in OPTIMIZERS {
        for home in [0, 1] {
            assert_close(&descend(DType::F64, home, make, |_| ()), &recorded(name));
        }
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 20.0 / 1024.0)] {
            let got = descend(dtype, 0, make, |_| ());
            assert_eq!(got.dtype().unwrap(), dtype);
            assert!(values(&(got - recorded(name)).abs().amax(..))[0] < tolerance, "{name}");
        }
    }
}

#[test]
fn clipping_matches_pytorch_across_devices() {
    let sgd = OPTIMIZERS[0].1;
    let by_norm = descend(DType::F64, 1, sgd, |all| drop(all.clip_norm(5.0).unwrap()));
    assert_close(&by_norm, &recorded("clip-norm"));
    let by_value = descend(DType::F64, 1, sgd, |all| all.clip_value(1.0).unwrap());
    assert_close(&by_value, &recorded("clip-value"));
}

#[test]
fn clipping_counts_replicas_once_and_keeps_half_gradients_in_range() {
    let cpu = Device::cpu(0);
    let model = DataParallel::new(Mlp::new(&cpu), &[cpu.clone(), Device::cpu(1)]).unwrap();
    let examples = batch(6, 1, &cpu);
    let (_, mut gradients) = model.backward(examples.each_ref(), Mlp::loss).unwrap();
    let alone = Mlp::new(&cpu).loss(examples.each_ref()).backward().unwrap();
    assert_close(&gradients.clip_norm(0.01).unwrap(), &alone.norm());
    let clipped: Vec<_> = model.params().iter().map(|p| values(&gradients.wrt(p))).collect();
    assert_eq!(clipped[..4], clipped[4..]);

    let x = Param::new(Tensor::ones(4, (&cpu, DType::F16))).unwrap();
    let mut large = Gradients::new();
    large.insert(&x, x.tensor().detach() * 60000.0).unwrap();
    assert!(large.clip_norm(-1.0).is_err() && large.clip_value(f64::NAN).is_err());
    assert_eq!(values(&large.clip_norm(1.0 / 1024.0).unwrap()), [120000.0]);
    assert_eq!(values(&large.wrt(&x)), [1.0 / 2048.0; 4]);
}

#[test]
fn vectors_can_be_spared_from_decay() {
    let params = [Tensor::from([[1.0]]), Tensor::from([1.0]), Tensor::from(1.0)];
    let params = params.map(|value| Param::new(value).unwrap());
    let mut gradients = Gradients::new();
    params.iter().for_each(|p| gradients += (p.tensor() * 0.0).sum_all().backward().unwrap());
    let mut optimizer = AdamW::new(params.clone(), 0.5).weight_decay(0.5).decay_vectors(false);
    optimizer.step(&gradients).unwrap();
    assert_eq!(weights(&params), [[0.75], [1.0], [1.0]]);
}

#[test]
fn a_parameter_or_its_replica_in_two_groups_is_an_error() {
    let devices = [Device::cpu(0), Device::cpu(1)];
    let model = DataParallel::new(Mlp::new(&devices[0]), &devices).unwrap();
    let (_, gradients) = model.backward(batch(4, 1, &devices[0]).each_ref(), Mlp::loss).unwrap();
    let all = model.params();
    for (first, second) in [(&all[..], &all[..1]), (&all[..4], &all[4..])] {
        let mut optimizer = Sgd::new(first.to_vec(), 0.1).group(second.to_vec(), 0.2, |g| g);
        assert!(optimizer.step(&gradients).unwrap_err().to_string().contains("groups 0 and 1"));
    }
}

#[test]
fn parameters_that_step_together_share_one_counter() {
    let device = own_device();
    let state_of = |count: usize| {
        let params: Vec<_> =
            (0..count).map(|_| Param::new(Tensor::ones(1, &device)).unwrap()).collect();
        let mut gradients = Gradients::new();
        params.iter().for_each(|p| gradients += p.tensor().sum_all().backward().unwrap());
        let in_use = || device.synchronize().map(|()| device.memory().in_use).unwrap();
        let (before, mut optimizer) = (in_use(), Sgd::new(params, 0.1));
        optimizer.step(&gradients).unwrap();
        in_use() - before
    };
    assert_eq!(state_of(20), state_of(1));
}

#[test]
fn centred_rmsprop_survives_a_steady_gradient() {
    let x = Param::new(Tensor::zeros(64, &Device::cpu(0))).unwrap();
    let slopes = Tensor::rand(64, (&Device::cpu(0), &Generator::new(1)));
    let gradients = (x.tensor() * slopes).sum_all().backward().unwrap();
    let mut optimizer = RmsProp::new([x.clone()], 1e-9).alpha(0.7).centered(true);
    (0..100).for_each(|_| optimizer.step(&gradients).unwrap());
    assert!(values(&x.tensor()).iter().all(|value| value.is_finite()));
}

#[test]
fn set_revives_a_parameter_whose_first_value_failed() {
    let x = Param::new(Tensor::from([1.0, 2.0]).at(Tensor::from([5]))).unwrap();
    assert!(x.tensor().wait().is_err());
    assert_eq!(x.set(&Tensor::from([3.0, 4.0])).unwrap_err().kind(), ErrorKind::Shape);
    x.set(&Tensor::from([3.0])).unwrap();
    Sgd::new([x.clone()], 1.0).step(&x.tensor().sum_all().backward().unwrap()).unwrap();
    assert_eq!(values(&x.tensor()), [2.0]);
}

#[test]
fn a_failed_step_changes_nothing_and_is_reported_two_steps_later() {
    let device = own_device();
    let (model, reference) = (Mlp::new(&device), Mlp::new(&device));
    let [mut optimizer, mut undisturbed] =
        [&model, &reference].map(|model| AdamW::new(model.params(), 0.1));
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
    let mut optimizer = AdamW::new([x.clone()], 0.25).weight_decay(0.0);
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
    let (before, mut optimizer) = (address(), AdamW::new([x.clone()], 0.1));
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
        Sgd::new([used.clone(), unused.clone(), used.clone()], 0.5).weight_decay(0.5);
    optimizer.step(&used.tensor().backward().unwrap()).unwrap();
    assert_eq!(weights(&vec![used, unused]), [[0.25], [1.0]]);
}

#[test]
fn bad_settings_and_foreign_gradients_are_errors_that_change_nothing() {
    let (x, other) =
        (Param::new(Tensor::from(1.0)).unwrap(), Param::new(Tensor::from(1.0)).unwrap());
    let (own, params) = (x.tensor().backward().unwrap(), || [x.clone()]);
    assert!(Sgd::new(params(), f64::NAN).step(&own).is_err());
    assert!(AdamW::new(params(), 0.1).betas(0.9, 1.0).step(&own).is_err());
    let mut optimizer = Sgd::new(params(), 0.1);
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
