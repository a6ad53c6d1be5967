//! Replicas compute what one device does.

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::fixtures::{Mlp, assert_close, batch, own_device, values, weights};

fn replicated(count: usize) -> (DataParallel<Mlp>, Vec<Device>) {
    let devices: Vec<Device> = (0..count).map(|_| own_device()).collect();
    (DataParallel::new(Mlp::new(&Device::cpu(0)), &devices).unwrap(), devices)
}

#[test]
fn replicas_compute_the_gradients_of_one_device_on_even_uneven_and_tiny_batches() {
    let cpu = Device::cpu(0);
    let single = Mlp::new(&cpu);
    for (count, micro_batch) in (1..=4).flat_map(|count| [(count, 100), (count, 2)]) {
        let (model, devices) = replicated(count);
        let model = model.micro_batch(micro_batch);
        for examples in [12, 7, 2, 1] {
            let batch = batch(examples, 3, &cpu);
            let expected_loss = single.loss(batch.each_ref());
            let expected = expected_loss.backward().unwrap();
            let (loss, gradients) = model.backward(batch.each_ref(), Mlp::loss).unwrap();
            assert_close(&loss, &expected_loss);
            assert_close(&gradients.norm(), &expected.norm());
            for (replica, device) in model.replicas().zip(&devices) {
                for (param, original) in replica.params().iter().zip(single.params()) {
                    assert_eq!(gradients.wrt(param).device().unwrap(), *device);
                    assert_close(&gradients.wrt(param), &expected.wrt(&original));
                }
            }
            assert_close(
                &model.forward([&batch[0]], |net, [x]| net.logits(x)),
                &single.logits(&batch[0]),
            );
        }
    }
}

#[test]
fn one_to_four_replicas_follow_one_loss_curve_and_stay_bit_identical() {
    let cpu = Device::cpu(0);
    for count in 1..=4 {
        let (single, model) = (Mlp::new(&cpu), replicated(count).0.bucket_bytes(100));
        let (mut alone, mut together) =
            (optim::AdamW::new(single.params(), 0.01), optim::AdamW::new(model.params(), 0.01));
        for step in 0..20 {
            let batch = batch(11, step, &cpu);
            let expected = single.loss(batch.each_ref());
            alone.step(&expected.backward().unwrap()).unwrap();
            let (loss, gradients) = model.backward(batch.each_ref(), Mlp::loss).unwrap();
            together.step(&gradients).unwrap();
            assert_close(&loss, &expected);
        }
        assert!(model.replicas().all(|replica| weights(replica) == weights(model.module())));
        assert_close(&model.module().hidden.weight.tensor(), &single.hidden.weight.tensor());
    }
}

#[test]
fn tied_frozen_and_unused_parameters_get_the_gradients_of_one_device() {
    let param = |value: f64| Param::new(Tensor::from(value)).unwrap();
    let tied = param(2.0);
    let module = vec![tied.clone(), tied, param(3.0), param(4.0), param(5.0)];
    module[2].set_trainable(false);
    // The first example reaches no parameter, and only the last reaches the fourth.
    let loss = |p: &Vec<Param>, [x]: [&Tensor; 1]| match values(x)[0] {
        1.0 => x.sum_all(),
        2.0 => x.sum_all() * p[0].tensor() * p[1].tensor() * p[2].tensor(),
        _ => x.sum_all() * p[3].tensor() + p[1].tensor(),
    };
    for count in 1..=4 {
        let devices = Vec::from_iter((0..count).map(|_| own_device()));
        let model = DataParallel::new(module.clone(), &devices).unwrap().micro_batch(1);
        let (loss, gradients) = model.backward([&Tensor::from([1., 2., 6.])], loss).unwrap();
        assert_close(&loss, &Tensor::from(17.0));
        for replica in model.replicas() {
            assert_close(&gradients.wrt(&replica[0]), &Tensor::from(25.0 / 3.0));
            assert_close(&gradients.wrt(&replica[3]), &Tensor::from(2.0));
        }
        assert_eq!(gradients.len(), 2 * count);
    }
}

#[test]
fn a_loss_that_fails_at_the_call_or_has_no_graph_still_stops_the_step() {
    let ((model, devices), batch) = (replicated(2), batch(4, 1, &Device::cpu(0)));
    let with_second = |second: &(dyn Fn(&Tensor) -> Tensor + Sync)| {
        model.backward(batch.each_ref(), |net, share| {
            match share[0].device().unwrap() == devices[1] {
                true => second(share[0]),
                false => net.loss(share),
            }
        })
    };
    for second in [|x: &Tensor| x.matmul(x), |x: &Tensor| x.sin(), |x: &Tensor| x.gt(0).sum_all()] {
        let error = with_second(&second).unwrap_err();
        assert!(error.to_string().contains(&format!("replica on {}", devices[1])), "{error}");
    }
    let bad = Tensor::new([7], &devices[1]);
    let (_, gradients) = with_second(&|x| x.index_select(0, &bad).sum_all()).unwrap();
    assert!(gradients.iter().all(|(_, gradient)| gradient.wait().is_err()));
    let constant = no_grad(|| model.backward(batch.each_ref(), Mlp::loss));
    assert_eq!(constant.unwrap_err().kind(), ErrorKind::Autograd);
}

#[test]
fn closures_may_use_the_question_mark_and_an_error_is_a_failed_tensor() {
    let ((model, devices), batch) = (replicated(2), batch(5, 1, &Device::cpu(0)));
    let (batch, (single, cpu)) = (batch.each_ref(), (model.module(), Device::cpu(0)));
    let on_first = batch.map(|x| x.to(&devices[0]));
    let outcomes = |axis_of_second: i64| {
        let rows = |x: &Tensor| x.dim(if x.device()? == devices[1] { axis_of_second } else { 0 });
        let logits = model.forward(batch, |net, [x, _]| Ok(net.logits(x).narrow(0, 0, rows(x)?)));
        let mean = model.backward(batch, |net, share| rows(share[0]).map(|_| net.loss(share)));
        let weighted = model.backward_weighted(batch, |net, share| {
            let count = rows(share[0])? as f64;
            Ok([net.loss(share) * count, Tensor::new(count, &cpu)])
        });
        [logits.wait().map(|()| logits), mean.map(|step| step.0), weighted.map(|step| step.0)]
    };
    for error in outcomes(9).map(Result::unwrap_err) {
        assert!(error.kind() == ErrorKind::Shape && error.op() == Some("dim"), "{error:?}");
    }
    let [logits, mean, weighted] = outcomes(0).map(Result::unwrap);
    assert_close(&logits, &single.logits(&on_first[0]));
    assert_close(&mean, &single.loss(on_first.each_ref()));
    assert_close(&weighted, &mean);
}

#[test]
fn replicas_that_were_moved_and_empty_micro_batches_are_refused() {
    let ((mut model, _), batch) = (replicated(2), batch(4, 1, &Device::cpu(0)));
    model.move_to(&Device::cpu(0)).unwrap();
    for (model, words) in
        [(model, "before wrapping"), (replicated(2).0.micro_batch(0), "micro-batch")]
    {
        let error = model.backward(batch.each_ref(), Mlp::loss).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_parameter_that_is_frozen_later_is_frozen_on_every_replica() {
    let (model, _) = replicated(2);
    let (before, mut optimizer) = (weights(model.module()), optim::Sgd::new(model.params(), 0.1));
    model.module().hidden.weight.set_trainable(false);
    let batch = batch(4, 1, &Device::cpu(0));
    optimizer.step(&model.backward(batch.each_ref(), Mlp::loss).unwrap().1).unwrap();
    for after in model.replicas().map(weights) {
        assert!(after[0] == before[0] && after[1] != before[1]);
    }
}

#[test]
fn a_failure_on_one_replica_skips_the_step_on_all_and_names_the_device() {
    let (model, devices) = replicated(2);
    let (before, mut optimizer) = (weights(model.module()), optim::Sgd::new(model.params(), 0.1));
    let ([x, _], labels) = (batch(4, 1, &Device::cpu(0)), Tensor::from([0, 1, 2, 9]));
    optimizer.step(&model.backward([&x, &labels], Mlp::loss).unwrap().1).unwrap();
    let error = devices[0].synchronize().unwrap_err();
    assert!(error.to_string().contains(&devices[1].to_string()), "{error}");
    assert!(model.replicas().all(|replica| weights(replica) == before));
}

#[test]
fn batches_that_cannot_be_shared_are_refused() {
    let (cpu, (model, _)) = (Device::cpu(0), replicated(2));
    let kind = |batch: [&Tensor; 2]| model.backward(batch, Mlp::loss).unwrap_err().kind();
    assert_eq!(kind(batch(0, 1, &cpu).each_ref()), ErrorKind::Shape);
    assert_eq!(kind([&batch(4, 1, &cpu)[0], &batch(5, 1, &cpu)[1]]), ErrorKind::Shape);
    assert!(DataParallel::new(Mlp::new(&cpu), &[]).is_err());
}

#[test]
fn a_step_that_would_part_the_replicas_is_refused() {
    let ((model, _), batch) = (replicated(2), batch(4, 1, &Device::cpu(0)));
    let (before, (_, gradients)) =
        (weights(model.module()), model.backward(batch.each_ref(), Mlp::loss).unwrap());
    assert!(optim::Sgd::new(model.module().params(), 0.1).step(&gradients).is_err());
    model.module().out.weight.set_trainable(false);
    assert!(optim::Sgd::new(model.params(), 0.1).step(&gradients).is_err());
    assert!(model.replicas().all(|replica| weights(replica) == before));
    let biases = model.named_params().into_iter().filter(|(name, _)| name.ends_with("bias"));
    optim::Sgd::new(biases.map(|(_, bias)| bias), 0.1).step(&gradients).unwrap();
    assert!(model.replicas().all(|replica| weights(replica) == weights(model.module())));
}

#[test]
fn gradients_flow_on_into_a_tracked_batch_and_ignored_labels_weigh_nothing() {
    let cpu = Device::cpu(0);
    let (leaf, labels) = (batch(4, 1, &cpu)[0].requires_grad(), Tensor::from([-100, 1, -100, 0]));
    let expected = Mlp::new(&cpu).loss([&leaf.sin(), &labels]);
    let summed = |net: &Mlp, [x, labels]: [&Tensor; 2]| {
        let options = ClassLoss::new().reduction(Reduction::Sum);
        [net.logits(x).cross_entropy_with(labels, options), labels.ne(-100).sum_all()]
    };
    let single = expected.backward().unwrap();
    for (count, micro_batch) in [(1, 1), (1, 3), (2, 1), (2, 4), (3, 1)] {
        let model = replicated(count).0.micro_batch(micro_batch);
        let (loss, gradients) = model.backward_weighted([&leaf.sin(), &labels], summed).unwrap();
        assert_close(&loss, &expected);
        assert_close(&gradients.wrt(&leaf), &single.wrt(&leaf));
        assert_close(&gradients.norm(), &single.norm());
    }
}

#[test]
fn replicas_end_a_pass_with_the_first_ones_buffers() {
    let module =
        vec![Param::new(Tensor::from(1.0)).unwrap(), Param::buffer(Tensor::from(0.0)).unwrap()];
    let model = DataParallel::new(module, &[own_device(), own_device()]).unwrap();
    let loss = |module: &Vec<Param>, [x]: [&Tensor; 1]| {
        module[1].set(&x.mean_all()).unwrap();
        x.mean_all() * module[0].tensor()
    };
    drop(model.backward([&Tensor::from([1.0, 9.0])], loss).unwrap());
    assert!(model.replicas().all(|replica| replica[1].tensor().item::<f64>().unwrap() == 1.0));
}
