//! Work that crosses between the host, GPUs and their streams arrives whole and in order.

use std::pin::pin;
use std::task::{Context, Waker};

use cantus::prelude::*;
use futures_executor::block_on;

use crate::gate::gate;
use crate::oracle::{Mlp, assert_close, cpu, normal, whole};
use crate::process::{on_double, on_gpu, on_gpu_with, on_two_gpus, warns_once};

/// Passes tensors around a ring of devices without waiting, each dropped as soon as it has been sent,
/// so that its buffer is reused while the copy may still be queued.
fn relay(ring: &[&Device]) {
    // Large uploads take a stream of their own.
    relay_of_length(ring, 3001);
    relay_of_length(ring, 70_001);
}

fn relay_of_length(ring: &[&Device], length: usize) {
    let start = whole(&[length], DType::F32, 1);
    let results = Vec::from_iter((0..20).map(|round| {
        let stops = ring.iter().cycle().take(2 * ring.len());
        stops.fold(&start + round, |x, device| x.to(device).flip(0) + 1.0)
    }));
    for (result, round) in results.iter().zip(0..) {
        assert_close(result, &(&start + (round + 2 * ring.len() as i64)), 0.0, "a relayed tensor");
    }
}

fn differentiate_across(first: &Device, second: &Device) {
    let gradient = |first: &Device, second: &Device| {
        let x = normal(&[30, 30], DType::F64, 1).to(first).requires_grad();
        let there = x.tanh().t().to(second);
        let loss = (there.matmul(&there).to(first) * &x).sum_all().to(second);
        let gradient = loss.backward().unwrap().wrt(&x);
        assert_eq!(gradient.device().unwrap(), *first);
        gradient
    };
    assert_close(&gradient(first, second), &gradient(&cpu(), &cpu()), 1e-12, "the gradient");
}

fn train_replicas(devices: [&Device; 2]) {
    let single = Mlp::new(devices[0]);
    let model = DataParallel::new(Mlp::new(devices[0]), &devices.map(Device::clone)).unwrap();
    let mut alone = optim::AdamW::new(single.params(), 0.01);
    let mut together = optim::AdamW::new(model.params(), 0.01);
    for step in 0..8 {
        let batch = Mlp::batch(step, devices[0]);
        alone.step(&single.loss(batch.each_ref()).backward().unwrap()).unwrap();
        together.step(&model.backward(batch.each_ref(), Mlp::loss).unwrap().1).unwrap();
    }
    for replica in model.replicas() {
        assert_close(&replica.weights(), &single.weights(), 1e-10, "a replica's weights");
    }
}

#[test]
fn the_best_device_is_the_first_gpu() {
    on_gpu(|gpu| {
        assert_eq!(Device::best(), *gpu);
        assert_eq!("cuda:0".parse::<Device>().unwrap(), *gpu);
        assert_eq!(Device::gpus()[0], *gpu);
        assert_eq!(gpu.to_string(), "cuda:0");
    });
}

#[test]
fn a_gpu_and_the_cpu_work_together() {
    on_gpu(|gpu| {
        relay(&[gpu, &cpu()]);
        differentiate_across(gpu, &cpu());
        differentiate_across(&cpu(), gpu);
        train_replicas([gpu, &cpu()]);
    });
}

#[test]
fn two_gpus_work_together() {
    on_two_gpus(&[], |first, second| {
        relay(&[first, second]);
        relay(&[second, first, &cpu()]);
        differentiate_across(first, second);
        train_replicas([first, second]);
    });
}

#[test]
fn gpus_need_no_peer_access() {
    on_two_gpus(&[("CUDA_DOUBLE_PEER_ACCESS", "0")], |first, second| relay(&[first, second]));
}

#[test]
fn a_link_that_loses_data_is_bypassed() {
    on_double(&[("CUDA_DOUBLE_LOSSY_LINK", "1")], || {
        let [first, second] = [0, 1].map(|index| Device::cuda(index).unwrap());
        warns_once(&["through the host", "GPUs 0 and 1 lose data"], || relay(&[&first, &second]));
    });
}

#[test]
fn gpus_that_lose_data_on_every_route_refuse_to_copy() {
    on_double(&[("CUDA_DOUBLE_LOSSY_LINK", "2")], || {
        let [first, second] = [0, 1].map(|index| Device::cuda(index).unwrap());
        for (from, to) in [(&first, &second), (&second, &first)] {
            let error = Tensor::ones(70_000, from).to(to).wait().unwrap_err();
            assert!(error.to_string().contains("GPUs 0 and 1 lose data"), "{error}");
        }
        relay(&[&first, &cpu(), &second, &cpu()]);
    });
}

#[test]
fn two_actors_share_one_gpu() {
    on_gpu_with(&[], || {
        let (first, second) = (Device::cuda(0).unwrap(), "cuda:0/1".parse::<Device>().unwrap());
        assert_ne!(first, second);
        relay(&[&first, &second]);
        differentiate_across(&first, &second);
        train_replicas([&first, &second]);
    });
}

#[test]
fn a_large_tensor_goes_there_and_back() {
    on_gpu(|gpu| {
        let x = Tensor::arange(0, 10_000_019, 1, &cpu());
        assert_close(&x.to(gpu), &x, 0.0, "a read");
        assert_close(&x.to(gpu).to(&cpu()), &x, 0.0, "a transfer");
    });
}

#[test]
fn an_upload_does_not_overwrite_what_a_queued_kernel_reads() {
    on_gpu(|gpu| {
        let sums =
            Vec::from_iter((0..300).map(|n| Tensor::from_vec(vec![n; 500], 500, gpu).sum_all()));
        let wanted = Vec::from_iter((0..300).map(|n| 500 * n));
        assert_eq!(Tensor::stack(&sums, 0).to_vec::<i64>().unwrap(), wanted);
    });
}

#[test]
fn a_read_keeps_its_value_while_the_tensor_is_updated() {
    on_gpu(|gpu| {
        let mut x = Tensor::zeros(2000, gpu);
        let readings = Vec::from_iter((0..100).map(|_| {
            x += 1.0;
            x.read()
        }));
        for (reading, count) in readings.into_iter().zip(1u8..) {
            assert_eq!(
                reading.wait().unwrap().into_vec::<f32>().unwrap(),
                [f32::from(count); 2000]
            );
        }
    });
}

#[test]
fn an_awaited_read_is_woken() {
    on_gpu(|gpu| {
        let (zero, open) = gate(&cpu());
        let mut reading = pin!((zero.to(gpu) + Tensor::full(100, 2f32, gpu)).sum_all().read());
        let first_poll = reading.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert!(first_poll.is_pending());
        drop(open);
        assert_eq!(block_on(reading).unwrap().item::<f32>().unwrap(), 200.0);
    });
}
