//! What goes wrong on a GPU, or for want of one, is an error that says why. It never panics or hangs.

use cantus::prelude::*;
use cantus::{Error, ErrorKind};

use crate::oracle::{Mlp, assert_close, cpu};
use crate::process::{on_double, on_gpu, on_gpu_with, on_this_machine, skip};

#[track_caller]
fn error_of(x: &Tensor) -> Error {
    x.read().wait().map(drop).unwrap_err()
}

#[track_caller]
fn assert_usable(device: &Device) {
    assert_eq!((Tensor::ones(1000, device) + 1.0).sum_all().item::<f32>().unwrap(), 2000.0);
}

#[test]
fn a_bad_index_fails_its_result_and_dependents_alone() {
    on_gpu(|gpu| {
        let x = Tensor::ones(10, gpu);
        for bad in [10, -77, i64::MAX] {
            let mut positions = vec![3; 3000];
            positions[2900] = bad;
            let index = Tensor::from_vec(positions, 3000, gpu);
            for result in [x.gather(0, &index), x.scatter_add(0, &index, 1.0)] {
                let (dependent, unrelated) = ((&result * 2.0).sum_all(), x.sum_all());
                for failed in [&dependent, &dependent.to(&cpu()), &result.narrow(0, 0, 1), &result]
                {
                    let error = error_of(failed);
                    assert_eq!(error.kind(), ErrorKind::Index, "{error}");
                    for part in [&bad.to_string(), "cuda:0", file!()] {
                        assert!(error.to_string().contains(part), "{error} lacks {part}");
                    }
                }
                assert_eq!(unrelated.item::<f32>().unwrap(), 10.0);
            }
        }
        assert_usable(gpu);
    });
}

#[test]
fn failures_stay_apart_in_a_long_queue_of_fallible_ops() {
    on_gpu(|gpu| {
        let x = Tensor::arange(0, 99, 1, gpu);
        let results =
            Vec::from_iter((0..3000).map(|n| x.gather(0, &Tensor::new([n % 100], gpu)) + 1));
        for (result, n) in results.iter().zip(0..) {
            let expected = if n % 100 < 99 { Ok(n % 100 + 1) } else { Err(ErrorKind::Index) };
            assert_eq!(result.item::<i64>().map_err(|error| error.kind()), expected);
        }
    });
}

#[test]
fn an_integer_division_by_zero_fails_as_on_the_cpu() {
    on_gpu(|gpu| {
        let kind = |device| {
            error_of(&Tensor::new([6, 7], device).remainder(Tensor::new([2, 0], device))).kind()
        };
        assert_eq!(kind(gpu), kind(&cpu()));
        assert_usable(gpu);
    });
}

#[test]
fn a_bad_label_skips_its_step_and_training_goes_on() {
    on_gpu(|gpu| {
        let [model, spared] = [gpu, gpu].map(Mlp::new);
        let mut optimizer = optim::AdamW::new(model.params(), 0.01);
        let [x, labels] = Mlp::batch(1, gpu);
        optimizer.step(&model.loss([&x, &(&labels + 1)]).backward().unwrap()).unwrap();
        assert_eq!(gpu.synchronize().unwrap_err().kind(), ErrorKind::Index);
        assert_close(&model.weights(), &spared.weights(), 0.0, "after the skipped step");

        optimizer.step(&model.loss([&x, &labels]).backward().unwrap()).unwrap();
        let gradients = spared.loss([&x, &labels]).backward().unwrap();
        optim::AdamW::new(spared.params(), 0.01).step(&gradients).unwrap();
        assert_close(&model.weights(), &spared.weights(), 0.0, "after the next step");
    });
}

#[test]
fn a_bad_label_on_one_replica_skips_the_step_on_all() {
    on_gpu(|gpu| {
        let model = DataParallel::new(Mlp::new(&cpu()), &[cpu(), gpu.clone()]).unwrap();
        let (before, mut optimizer) =
            (model.module().weights(), optim::Sgd::new(model.params(), 0.1));
        let [x, mut labels] = Mlp::batch(1, &cpu());
        labels.set_at(-1, 5);
        optimizer.step(&model.backward([&x, &labels], Mlp::loss).unwrap().1).unwrap();
        let error = cpu().synchronize().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index, "{error}");
        assert!(error.to_string().contains("cuda:0"), "{error}");
        model
            .replicas()
            .for_each(|replica| assert_close(&replica.weights(), &before, 0.0, "weights"));
    });
}

/// For a device that has 64 MB to give.
fn exhaust(gpu: &Device) {
    let megabytes = |count: usize| Tensor::ones(count << 18, gpu) + 1.0;
    let error = error_of(&megabytes(100).sum_all());
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    // These fit only if the blocks of the earlier ones, which are still queued, are given back.
    let lasts = [9, 12, 15, 18, 21, 24].map(|count| megabytes(count).at(-1) + 1.0);
    assert_eq!(Tensor::stack(&lasts, 0).to_vec::<f32>().unwrap(), [3.0; 6]);
}

#[test]
fn an_op_over_the_memory_limit_fails_alone() {
    on_gpu(|gpu| {
        gpu.set_memory_limit(64 << 20);
        exhaust(gpu);
    });
}

#[test]
fn an_op_that_the_driver_has_no_memory_for_fails_alone() {
    let settings = [("CUDA_DOUBLE_MEMORY_MB", "1024"), ("CUDA_DOUBLE_TAKEN_MB", "960")];
    on_double(&settings, || exhaust(&Device::cuda(0).unwrap()));
}

#[test]
fn a_fatal_error_fails_that_device_and_no_other() {
    on_double(&[("CUDA_DOUBLE_FAIL_LAUNCH", "20")], || {
        let [doomed, other] = [0, 1].map(|index| Device::cuda(index).unwrap());
        let queued = (0..50).fold(Tensor::ones(100, &doomed), |x, _| x.cumsum(0));
        let (read, moved) = (error_of(&queued), error_of(&queued.to(&other)));
        let later = error_of(&(Tensor::new([1, 2], &doomed) + 1));
        for error in [read, moved, later] {
            assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
            for part in ["cuda:0", "illegal memory access"] {
                assert!(error.to_string().contains(part), "{error} lacks {part}");
            }
        }
        assert!(doomed.synchronize().is_err());
        assert_usable(&other);
        assert_usable(&cpu());
    });
}

/// The check is the parent's: that this process ends in time and with success.
#[test]
fn a_process_exits_with_work_queued() {
    on_gpu(|gpu| {
        assert_usable(gpu);
        let hop = |x: Tensor, _| (x + 1.0).cumsum(0).to(&cpu()).to(gpu);
        let last = (0..200).fold(Tensor::ones(1 << 18, gpu), hop);
        std::mem::forget(last.read());
    });
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    on_gpu(|_| {
        let error = Device::cuda(99).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("99"), "{error}");
    });
}

#[test]
fn a_driver_that_shows_no_gpu_leaves_the_cpu() {
    on_gpu_with(&[("CUDA_VISIBLE_DEVICES", "")], || {
        assert_eq!(Device::best(), cpu());
        assert_eq!(Device::cuda(0).unwrap_err().kind(), ErrorKind::Device);
    });
}

#[test]
fn without_a_driver_the_cpu_is_best_and_the_error_says_what_to_install() {
    on_this_machine(&[], || {
        let Err(error) = Device::cuda(0) else { return skip("this machine has a driver") };
        assert_eq!(error.kind(), ErrorKind::Device);
        assert_eq!(Device::best(), cpu());
        assert!(Device::gpus().is_empty());
        assert_usable(&Device::best());
        if std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda.so") {
            return skip("this machine has a driver");
        }
        for part in ["libcuda", "install NVIDIA's driver"] {
            assert!(error.to_string().contains(part), "{error} lacks {part}");
        }
    });
}

#[test]
fn the_check_of_a_link_names_a_gpu_that_is_lost() {
    on_double(&[("CUDA_DOUBLE_FAIL_LAUNCH", "1")], || {
        let [doomed, other] = [0, 1].map(|index| Device::cuda(index).unwrap());
        let [there, here] = [&other, &doomed].map(|gpu| Tensor::new([1, 2], gpu));
        [&there, &here].into_iter().for_each(|x| x.wait().unwrap());
        assert_eq!(error_of(&here.cumsum(0)).kind(), ErrorKind::DeviceLost);
        for error in [error_of(&there.to(&doomed)), error_of(&here.to(&other))] {
            assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
            assert!(error.to_string().contains("cuda:0 is lost"), "{error}");
        }
        assert_usable(&other);
    });
}
