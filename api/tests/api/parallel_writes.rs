//! Whatever writes to a replica reaches all of them, or fails the next pass.

use cantus::{io, prelude::*};

use crate::fixtures::{Mlp, assert_close, batch, own_device, random, values, weights};

fn cpu() -> Device {
    Device::cpu(0)
}

fn replicated<M: Module + Clone + Sync>(module: M) -> DataParallel<M> {
    DataParallel::new(module, &[own_device(), own_device(), own_device()]).unwrap()
}

/// Does the same to a plain model and to a replicated one, and then trains both with Adam.
fn follows_the_plain_model(
    plain: impl FnOnce(&Mlp, &mut optim::Adam) -> Result<()>,
    parallel: impl FnOnce(&DataParallel<Mlp>, &mut optim::Adam) -> Result<()>,
) -> Result<()> {
    let (single, model) = (Mlp::new(&cpu()), replicated(Mlp::new(&cpu())));
    let mut alone = optim::Adam::new(single.params(), 0.1);
    let mut together = optim::Adam::new(model.params(), 0.1);
    plain(&single, &mut alone)?;
    parallel(&model, &mut together)?;
    let saved = io::state_of(&model)?;
    for (name, value) in io::state_of(&single)? {
        assert_close(&saved[&name], &value);
    }
    for step in 0..4 {
        let batch = batch(7, step, &cpu());
        let logits = model.forward([&batch[0]], |net, [x]| net.logits(x));
        assert_close(&logits, &single.logits(&batch[0]));
        alone.step(&single.loss(batch.each_ref()).backward()?)?;
        together.step(&model.backward(batch.each_ref(), Mlp::loss)?.1)?;
    }
    assert!(model.replicas().all(|replica| weights(replica) == weights(model.module())));
    assert_close(&model.module().out.weight.tensor(), &single.out.weight.tensor());
    Ok(())
}

fn randomize(param: &Param, seed: u64) -> Result<()> {
    param.set(&random(param.shape(), seed).to(&param.device()))
}

fn halve(module: &impl Module) -> Result<()> {
    module.params().iter().try_for_each(|param| param.set(&(param.tensor().detach() * 0.5)))
}

fn plain_step(net: &Mlp, optimizer: &mut optim::Adam) -> Result<()> {
    optimizer.step(&net.loss(batch(5, 9, &net.out.weight.device()).each_ref()).backward()?)
}

#[test]
fn a_set_a_load_or_a_step_on_any_one_replica_reaches_all() -> Result<()> {
    let other = Mlp::new(&cpu());
    halve(&other)?;
    let state = io::state_of(&other)?;
    type Write<'a> = &'a dyn Fn(&Mlp, &mut optim::Adam) -> Result<()>;
    let writes: [Write; 3] = [
        &|net, _| randomize(&net.out.weight, 5),
        &|net, _| io::load_module(&state, net),
        &plain_step,
    ];
    for write in writes {
        for replica in [0, 2] {
            follows_the_plain_model(write, |model, optimizer| {
                write(model.replicas().nth(replica).unwrap(), optimizer)
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_loop_that_treats_all_replicas_alike_acts_once() -> Result<()> {
    follows_the_plain_model(|net, _| halve(net), |model, _| halve(model))
}

#[test]
fn a_write_to_one_replica_after_a_load_into_all_reaches_all() -> Result<()> {
    let state = io::state_of(&Mlp::new(&cpu()))?;
    follows_the_plain_model(
        |net, _| randomize(&net.out.weight, 5),
        |model, _| {
            io::load_module(&state, model).and_then(|()| randomize(&model.module().out.weight, 5))
        },
    )
}

#[test]
fn an_optimizer_of_the_first_replica_alone_trains_all() -> Result<()> {
    let step = |net: &Mlp| plain_step(net, &mut optim::Adam::new(net.params(), 0.3));
    follows_the_plain_model(|net, _| step(net), |model, _| step(model.module()))
}

#[test]
fn replicas_that_were_given_different_values_fail_every_pass_until_one_is_chosen() -> Result<()> {
    let (model, batch) = (replicated(Mlp::new(&cpu())), batch(6, 1, &cpu()));
    for (seed, net) in model.replicas().enumerate().skip(1) {
        randomize(&net.out.weight, seed as u64)?;
    }
    for _ in 0..2 {
        let error = model.backward(batch.each_ref(), Mlp::loss).unwrap_err().to_string();
        assert!(error.contains("\"out.weight\" were given different values"), "{error}");
        assert!(model.forward([&batch[0]], |net, [x]| net.logits(x)).shape().is_err());
    }
    randomize(&model.module().out.weight, 7)?;
    model.backward(batch.each_ref(), Mlp::loss)?.0.wait()?;
    let chosen = values(&random(&[3, 8], 7));
    assert!(model.replicas().all(|net| values(&net.out.weight.tensor()) == chosen));
    Ok(())
}

#[test]
fn gradients_that_differ_between_replicas_skip_the_step() -> Result<()> {
    let model = replicated(Mlp::new(&cpu()));
    let (before, mut optimizer) = (weights(&model), optim::Adam::new(model.params(), 0.1));
    let (_, mut gradients) = model.backward(batch(6, 1, &cpu()).each_ref(), Mlp::loss)?;
    for (seed, param) in model.params().iter().enumerate() {
        gradients.insert(param, random(param.shape(), seed as u64).to(&param.device()))?;
    }
    optimizer.step(&gradients)?;
    let error = model.module().out.weight.device().synchronize().unwrap_err().to_string();
    assert!(error.contains("have different gradients"), "{error}");
    assert_eq!(weights(&model), before);
    Ok(())
}

#[test]
fn a_second_wrapper_of_one_module_follows_the_steps_of_the_first() -> Result<()> {
    let (trained, batch) = (replicated(Mlp::new(&cpu())), batch(6, 1, &cpu()));
    let devices = [trained.module().out.weight.device(), own_device()];
    let evaluated = DataParallel::new(trained.module().clone(), &devices)?;
    optim::Sgd::new(trained.params(), 0.5)
        .step(&trained.backward(batch.each_ref(), Mlp::loss)?.1)?;
    let logits = |model: &DataParallel<Mlp>| model.forward([&batch[0]], |net, [x]| net.logits(x));
    assert_close(&logits(&evaluated), &logits(&trained));
    Ok(())
}

#[test]
fn buffers_are_shared_when_written_outside_a_pass_and_not_inside() -> Result<()> {
    let model = replicated(Param::buffer(Tensor::from([0.0]))?);
    let x = Tensor::from([1.0, 2.0, 3.0]);
    let read = || values(&model.forward([&x], |buffer, _| buffer.tensor()));
    model.forward([&x], |buffer, [x]| buffer.set(x).map(|()| x.clone())).wait()?;
    assert_eq!(read(), [1.0, 2.0, 3.0]);
    model.module().set(&Tensor::new([9.0], &model.module().device()))?;
    assert_eq!(read(), [9.0; 3]);
    Ok(())
}
