//! Many callers at once, and callers that give up.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use cantus::prelude::*;

use crate::gate::gate;
use crate::process::on_this_machine;
use crate::watchdog::watch;

/// `x + 1`, from a kernel that counts its runs.
fn counted(x: &Tensor, runs: &Arc<AtomicUsize>, time: Duration) -> Tensor {
    let runs = runs.clone();
    Tensor::kernel(&[x], (), DType::F32, move |inputs, output| {
        runs.fetch_add(1, Relaxed);
        std::thread::sleep(time);
        output.as_mut_slice::<f32>()?[0] = inputs[0].as_slice::<f32>()?[0] + 1.0;
        Ok(())
    })
}

#[test]
fn a_cancelled_request_is_computed_only_as_far_as_somebody_can_read_it() -> Result<()> {
    let (device, runs) = (Device::cpu(11), Arc::default());
    let extend =
        |x: Tensor, ops: usize| (0..ops).fold(x, |x, _| counted(&x, &runs, Duration::ZERO));
    let (zero, open) = gate(&device);
    let kept = extend(zero, 10);
    drop(extend(kept.clone(), 200).read());
    drop(open);
    device.synchronize()?;
    assert_eq!((kept.item::<f32>()?, runs.load(Relaxed)), (10.0, 10));
    Ok(())
}

#[test]
fn dropped_products_take_no_memory() -> Result<()> {
    let device = Device::cpu(12);
    let x = Tensor::ones([256, 256], &device);
    let (_held, open) = gate(&device);
    drop((0..100).fold(x.clone(), |y, _| y.matmul(&x).relu().softmax(-1)));
    // This posts the ops that wait to be fused.
    let _last = x.sum_all();
    drop(open);
    device.synchronize()?;
    assert!(device.memory().allocations < 20, "{:?}", device.memory());
    Ok(())
}

#[test]
fn a_request_that_ends_on_an_idle_device_frees_the_busy_one() -> Result<()> {
    let (busy, idle, runs) = (Device::cpu(13), Device::cpu(14), Arc::default());
    let zero = Tensor::zeros((), &busy);
    // To run them all would take two minutes.
    let end = (0..600).fold(zero, |x, _| counted(&x, &runs, Duration::from_millis(200)));
    drop(end.to(&idle).exp());
    drop(end);
    busy.synchronize()?;
    assert!(runs.load(Relaxed) < 300);
    idle.synchronize()
}

/// The work of the process, in context switches, must not grow with the number of its callers.
#[test]
fn a_crowd_of_blocking_callers_is_not_woken_all_at_once() {
    on_this_machine(&[], || {
        let (callers, requests) = (1000, 10);
        let layer = nn::Linear::new(784, 32, &Device::cpu(0)).unwrap();
        let request = || {
            let x = Tensor::from_vec(vec![1f32; 784], [1, 784], &Device::cpu(0));
            no_grad(|| x.apply(&layer).softmax(-1)).to_vec::<f32>().unwrap()
        };
        let (expected, start, sleeps) = (request(), Barrier::new(callers), AtomicUsize::new(0));
        let caller = || {
            start.wait();
            (0..requests).for_each(|_| assert_eq!(request(), expected));
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let count =
                status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            sleeps.fetch_add(count.unwrap().trim().parse().unwrap(), Relaxed);
        };
        watch("the crowd", || {
            std::thread::scope(|threads| (0..callers).for_each(|_| drop(threads.spawn(caller))));
        });
        let per_request = sleeps.into_inner() / (callers * requests);
        assert!(per_request < 5, "a request sleeps {per_request} times");
    });
}
