//! Saving and restoring optimizers.

use cantus::io::{State, Stateful};
use cantus::prelude::*;

use crate::fixtures::{Mlp, batch, own_device, values, weights};
use crate::optimizers::OPTIMIZERS;

pub fn numbers(state: &State) -> Vec<(String, Vec<f64>)> {
    state.iter().map(|(name, tensor)| (name.clone(), values(tensor))).collect()
}

/// On odd steps only the last layer has gradients.
fn train(model: &Mlp, optimizer: &mut dyn Optimizer, steps: std::ops::Range<u64>) {
    for step in steps {
        model.hidden.params().iter().for_each(|param| param.set_trainable(step % 2 == 0));
        let examples = batch(5, step, &model.params()[0].device());
        optimizer.step(&model.loss(examples.each_ref()).backward().unwrap()).unwrap();
        optimizer.set_lr(optimizer.lr() * 0.9);
    }
}

#[test]
fn every_optimizer_resumes_to_the_same_bits_fresh_or_used() {
    for (name, make) in OPTIMIZERS {
        for stop in [0, 1, 4] {
            let model = Mlp::new(&Device::cpu(0));
            let mut optimizer = make(model.params());
            train(&model, &mut *optimizer, 1..1 + stop);
            let (saved, mut copy) = (optimizer.state().unwrap(), model.deep_copy().unwrap());
            let start = model.deep_copy().unwrap();
            train(&model, &mut *optimizer, 1 + stop..9);

            copy.move_to(&Device::cpu(1)).unwrap();
            let mut resumed = make(copy.params());
            for _ in 0..2 {
                for (own, first) in copy.params().iter().zip(start.params()) {
                    own.set(&first.tensor().to(&own.device())).unwrap();
                }
                resumed.prepare(&saved).unwrap()();
                train(&copy, &mut *resumed, 1 + stop..9);
                assert_eq!(weights(&copy), weights(&model), "{name} after {stop}");
                assert_eq!(
                    numbers(&resumed.state().unwrap()),
                    numbers(&optimizer.state().unwrap())
                );
            }
        }
    }
}

#[test]
fn state_moves_to_another_number_of_replicas() {
    let (cpu, devices) = (Device::cpu(0), [0, 1, 2].map(Device::cpu));
    // One example falls to one replica, so the gradients have the same bits on any number.
    let step = |model: &DataParallel<Mlp>, optimizer: &mut optim::Adam, seed| {
        let (_, gradients) = model.backward(batch(1, seed, &cpu).each_ref(), Mlp::loss).unwrap();
        optimizer.step(&gradients).unwrap();
    };
    let two = DataParallel::new(Mlp::new(&cpu), &devices[..2]).unwrap();
    let mut optimizer = optim::Adam::new(two.params(), 0.1);
    (0..3).for_each(|seed| step(&two, &mut optimizer, seed));
    let saved = optimizer.state().unwrap();
    assert_eq!(saved.keys().filter(|name| name.ends_with(".exp_avg")).count(), 4);

    let three = DataParallel::new(two.module().deep_copy().unwrap(), &devices).unwrap();
    let mut resumed = optim::Adam::new(three.params(), 0.1);
    resumed.prepare(&saved).unwrap()();
    step(&two, &mut optimizer, 3);
    step(&three, &mut resumed, 3);
    three.replicas().for_each(|replica| assert_eq!(weights(replica), weights(two.module())));
}

#[test]
fn all_mismatches_are_reported_and_nothing_changes() {
    let model = Mlp::new(&Device::cpu(0));
    let mut optimizer = optim::AdamW::new(model.params(), 0.1);
    train(&model, &mut optimizer, 0..2);
    let before = optimizer.state().unwrap();
    let mut saved = before.clone();
    saved.remove("1.exp_avg_sq");
    saved.insert("2.step".into(), Tensor::from(-1.0));
    let mut other = optim::Adam::new(model.params()[..3].iter().rev().cloned(), 0.1);
    let message = other.prepare(&saved).err().unwrap().to_string();
    for part in [
        "that of AdamW",
        "[4] parameters, not [3]",
        "`0.exp_avg` is f64[8, 4], not f64[3, 8]",
        "`1.exp_avg_sq` is missing",
        "`2.step` cannot be -1",
        "`3.step` is unexpected",
    ] {
        assert!(message.contains(part), "{part} is not in: {message}");
    }
    assert!(optimizer.prepare(&saved).is_err() && optimizer.prepare(&State::new()).is_err());
    drop(optimizer.prepare(&optim::AdamW::new(model.params(), 0.5).state().unwrap()).unwrap());
    assert_eq!(numbers(&optimizer.state().unwrap()), numbers(&before));
}

#[test]
fn state_that_does_not_fit_in_memory_is_refused_before_anything_changes() {
    let device = own_device();
    let [x, y] =
        [&Device::cpu(0), &device].map(|at| Param::new(Tensor::ones(100_000, at)).unwrap());
    let mut optimizer = optim::Adam::new([x.clone()], 0.1);
    optimizer.step(&x.tensor().sum_all().backward().unwrap()).unwrap();
    device.set_memory_limit(600_000);
    let error = optim::Adam::new([y], 0.1).prepare(&optimizer.state().unwrap()).err().unwrap();
    assert_eq!(error.kind(), cantus::ErrorKind::OutOfMemory);
}
