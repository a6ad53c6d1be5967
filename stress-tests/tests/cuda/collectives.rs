//! Collectives between GPUs, by NCCL and by plain copies. The double of NCCL refuses calls that are out
//! of order, and logs the others.

use std::time::Duration;

use cantus::ErrorKind;
use cantus::parallel::{all_gather, all_reduce, broadcast, reduce_scatter};
use cantus::prelude::*;

use crate::oracle::{Mlp, assert_close, cpu, whole};
use crate::process::{on_double, on_two_gpus};

/// The collectives with which a new group is checked.
const TRIAL: usize = 8;

/// Runs `body` on the double, with its GPUs and a function that takes the names of NCCL's calls so far.
fn logged(settings: &[(&str, &str)], body: impl FnOnce([Device; 2], &dyn Fn() -> Vec<String>)) {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    on_double(&[settings, &[("NCCL_DOUBLE_LOG", log.to_str().unwrap())]].concat(), || {
        let log = std::env::var("NCCL_DOUBLE_LOG").unwrap();
        let take = || {
            let text = std::fs::read_to_string(&log).unwrap_or_default();
            std::fs::write(&log, "").unwrap();
            text.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
        };
        body([0, 1].map(|index| Device::cuda(index).unwrap()), &take);
    });
}

fn every_collective(x: &[Tensor]) -> Vec<Tensor> {
    let devices = Vec::from_iter(x.iter().map(|x| x.device().unwrap()));
    [all_reduce(x), all_gather(x, 1), reduce_scatter(x, 0), broadcast(&x[1], &devices)].concat()
}

fn check_against_cpu(devices: &[Device], dtype: DType, width: usize) {
    let on_cpu = Vec::from_iter((0..devices.len()).map(|at| whole(&[width, 6], dtype, at as u64)));
    let moved = Vec::from_iter(on_cpu.iter().zip(devices).map(|(x, device)| x.to(device).t()));
    let wanted = every_collective(&Vec::from_iter(on_cpu.iter().map(Tensor::t)));
    let results = every_collective(&moved);
    for ((got, want), device) in results.iter().zip(&wanted).zip(devices.iter().cycle()) {
        assert_close(got, want, 0.0, &format!("a collective of {dtype}"));
        assert_eq!(got.device().unwrap(), *device);
    }
}

fn follow_one_device(devices: &[Device], micro_batch: usize) {
    let single = Mlp::new(&cpu());
    let model = DataParallel::new(Mlp::new(&cpu()), devices).unwrap();
    let model = model.micro_batch(micro_batch).bucket_bytes(2000);
    let mut alone = optim::Sgd::new(single.params(), 0.1);
    let mut together = optim::Sgd::new(model.params(), 0.1);
    for step in 0..3 {
        let batch = Mlp::batch(step, &cpu());
        let expected = single.loss(batch.each_ref());
        alone.step(&expected.backward().unwrap()).unwrap();
        let (loss, gradients) = model.backward(batch.each_ref(), Mlp::loss).unwrap();
        together.step(&gradients).unwrap();
        assert_close(&loss, &expected, 1e-10, "the loss");
    }
    assert_close(&model.module().weights(), &single.weights(), 1e-10, "the weights");
    for replica in model.replicas() {
        assert_close(&replica.weights(), &model.module().weights(), 0.0, "a replica's weights");
    }
}

#[test]
fn collectives_between_gpus_equal_those_on_the_cpu() {
    on_two_gpus(&[], |first, second| {
        for (dtype, width) in [(DType::F32, 0), (DType::BF16, 5), (DType::I32, 5), (DType::C64, 5)]
        {
            check_against_cpu(&[first.clone(), second.clone()], dtype, width);
        }
        check_against_cpu(&[second.clone(), first.clone()], DType::F32, 5);
    });
}

#[test]
fn distinct_gpus_use_nccl_in_both_passes_and_other_groups_do_not() {
    logged(&[], |[first, second], calls| {
        let leaves = [&first, &second].map(|gpu| Tensor::ones(2, gpu).requires_grad());
        let gathered = all_gather(&leaves, 0);
        let loss = gathered[0].sum_all() + (&gathered[1] * 2.0).sum_all().to(&first);
        assert_eq!(loss.backward().unwrap().wrt(&leaves[1]).to_vec::<f32>().unwrap(), [3.0; 2]);
        assert_eq!(calls()[TRIAL..], ["all_gather", "reduce_scatter"]);

        // This is wide enough for each member to sum a share.
        check_against_cpu(&[first.clone(), cpu(), second.clone()], DType::F32, 11_003);
        check_against_cpu(&[first, second, "cuda:0/1".parse().unwrap()], DType::F32, 5);
        assert!(calls().is_empty());
    });
}

#[test]
fn one_to_four_replicas_on_gpus_follow_one_loss_curve() {
    on_two_gpus(&[], |_, _| {
        let all = ["cuda:0", "cuda:1", "cuda:0/1", "cuda:1/1"].map(|name| name.parse().unwrap());
        (1..=4).for_each(|count| follow_one_device(&all[..count], 100));
    });
}

#[test]
fn accumulation_all_reduces_once() {
    logged(&[], |gpus, calls| {
        follow_one_device(&gpus, 100);
        // Each step has two buckets and the loss.
        assert_eq!(calls()[TRIAL..], ["all_reduce"; 3 * 3]);
        follow_one_device(&gpus, 7);
        assert_eq!(calls(), ["all_reduce"; 3 * 3]);
    });
}

#[test]
fn threads_that_name_gpus_in_opposite_orders_all_finish() {
    on_two_gpus(&[], |first, second| {
        std::thread::scope(|threads| {
            for (thread, order) in
                [[first, second], [second, first]].repeat(2).into_iter().enumerate()
            {
                threads.spawn(move || {
                    let start = order.map(|gpu| Tensor::full(3, thread as f64, gpu)).to_vec();
                    for end in (0..20).fold(start, |x, _| all_reduce(&x)) {
                        assert_eq!(end.to_vec::<f32>().unwrap(), [(thread << 20) as f32; 3]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_bad_label_on_one_gpu_skips_the_step_on_both_and_spares_the_group() {
    on_two_gpus(&[], |first, second| {
        let gpus = [first.clone(), second.clone()];
        let model = DataParallel::new(Mlp::new(&cpu()), &gpus).unwrap();
        let (before, [x, mut labels]) = (model.module().weights(), Mlp::batch(1, &cpu()));
        labels.set_at(-1, 5);
        let (_, gradients) = model.backward([&x, &labels], Mlp::loss).unwrap();
        optim::Sgd::new(model.params(), 0.1).step(&gradients).unwrap();
        let error = first.synchronize().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Index && error.to_string().contains("cuda:1"),
            "{error}"
        );
        model.replicas().for_each(|net| assert_close(&net.weights(), &before, 0.0, "weights"));
        check_against_cpu(&gpus, DType::F32, 5);
    });
}

/// NCCL runs that many collectives, and has that many communicators to abort.
fn falls_back(setting: (&str, &str), collectives: usize, communicators: usize) {
    logged(&[setting], |gpus, calls| {
        if ["3", "4"].contains(&setting.1) {
            World::current().unwrap().set_timeout(Duration::from_secs(2));
        }
        check_against_cpu(&gpus, DType::F32, 5);
        assert_eq!(calls()[collectives..], vec!["abort"; communicators]);
    });
}

#[test]
fn nccl_is_not_given_a_link_that_loses_data() {
    logged(&[("CUDA_DOUBLE_LOSSY_LINK", "1")], |gpus, calls| {
        check_against_cpu(&gpus, DType::F32, 11_003);
        assert!(calls().is_empty());
    });
}

#[test]
fn plain_copies_serve_when_nccl_is_turned_off() {
    falls_back(("CANTUS_NCCL", "0"), 0, 0);
}

#[test]
fn plain_copies_serve_when_nccl_does_not_start() {
    falls_back(("NCCL_DOUBLE_FAULT", "1"), 0, 2);
}

#[test]
fn plain_copies_serve_when_nccl_sums_wrongly() {
    falls_back(("NCCL_DOUBLE_FAULT", "2"), TRIAL, 2);
}

#[test]
fn plain_copies_serve_when_nccl_hangs_at_its_start() {
    falls_back(("NCCL_DOUBLE_FAULT", "3"), 0, 2);
}

#[test]
fn plain_copies_serve_when_nccl_hangs_in_its_trial() {
    falls_back(("NCCL_DOUBLE_FAULT", "4"), 1, 2);
}

/// After its trial and one more, the group's collectives fail with `words`.
fn fails_later(fault: &str, limit: Duration, words: &str) {
    let sound = (TRIAL + 1).to_string();
    logged(&[("NCCL_DOUBLE_FAULT", fault), ("NCCL_DOUBLE_SOUND_CALLS", &sound)], |gpus, calls| {
        let parts = gpus.each_ref().map(|gpu| Tensor::ones(2, gpu));
        all_reduce(&parts)[0].wait().unwrap();
        World::current().unwrap().set_timeout(limit);
        let sums = [all_reduce(&parts), all_reduce(&parts)].concat();
        assert_eq!((&parts[0] + 1.0).to_vec::<f32>().unwrap(), [2.0; 2]);
        for error in sums.iter().map(|sum| sum.wait().unwrap_err()) {
            assert_eq!(error.kind(), ErrorKind::Collective, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
        assert_eq!(calls()[TRIAL + 1..], ["all_reduce", "abort", "abort"]);
        // No block of this size is cached, so it takes a call of the driver.
        assert_eq!(Tensor::ones(3 << 20, &gpus[0]).at(7).item::<f32>().unwrap(), 1.0);
        drop((parts, sums));
        for gpu in gpus {
            gpu.synchronize().unwrap();
            assert_eq!(gpu.memory().in_use, 0);
        }
    });
}

#[test]
fn a_collective_that_hangs_fails_in_time_and_the_gpus_go_on() {
    fails_later("4", Duration::from_secs(2), "NCCL did not finish within 2s");
}

#[test]
fn a_dead_link_fails_its_collective_without_a_timeout() {
    fails_later("5", Duration::MAX, "all_reduce failed with error 6");
}

/// The check is the parent's: that this process ends in time, and leaves the double no communicator.
#[test]
fn a_process_exits_while_a_collective_hangs() {
    let sound = TRIAL.to_string();
    logged(&[("NCCL_DOUBLE_FAULT", "4"), ("NCCL_DOUBLE_SOUND_CALLS", &sound)], |gpus, _| {
        std::mem::forget(all_reduce(&gpus.each_ref().map(|gpu| Tensor::ones(2, gpu))));
        let log = std::env::var("NCCL_DOUBLE_LOG").unwrap();
        while std::fs::read_to_string(&log).unwrap().lines().count() == TRIAL {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn a_full_pool_makes_room_for_the_buffers_of_nccl() {
    logged(&[("CUDA_DOUBLE_MEMORY_MB", "128"), ("NCCL_DOUBLE_BUFFER_MB", "16")], |gpus, calls| {
        // First the trial takes half of each GPU, and then a new type takes more.
        for (dtype, megabytes, collectives) in [(DType::F32, 110, TRIAL + 1), (DType::F64, 54, 1)] {
            let parts = gpus.each_ref().map(|gpu| Tensor::ones(2, (gpu, dtype)));
            for gpu in &gpus {
                Tensor::zeros(megabytes << 18, gpu).contiguous().wait().unwrap();
                gpu.synchronize().unwrap();
            }
            assert_close(&all_reduce(&parts)[0], &(&parts[0] * 2), 0.0, "the sum");
            assert_eq!(calls().len(), collectives);
        }
    });
}
