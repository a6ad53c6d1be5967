//! What fusing pointwise ops, and running tiny ones on the caller, must and must not change.

mod chains;
mod epilogue;
#[path = "../stress/gate.rs"]
mod gate;
mod hop;
mod memory;

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use cantus::prelude::*;
use cantus::{ErrorKind, parallel};

use gate::gate;

/// Enough elements to be fused.
const LARGE: usize = 1 << 16;

fn own_device() -> Device {
    static NEXT: AtomicUsize = AtomicUsize::new(100);
    Device::cpu(NEXT.fetch_add(1, Ordering::Relaxed))
}

#[test]
fn random_programs_give_the_bits_of_single_ops() {
    let device = own_device();
    let hash = [(0..150, 131), (150..156, 300), (156..300, 5)]
        .map(|(seeds, side)| chains::check(seeds, side, 45, &device));
    println!("hash {hash:?}");
    if std::env::var_os("CANTUS_SYNC").is_none() {
        let unfused = Command::new(std::env::current_exe().unwrap())
            .args(["random_programs", "--nocapture"])
            .env("CANTUS_SYNC", "1")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&unfused.stdout);
        assert!(printed.contains(&format!("hash {hash:?}")), "{hash:?} is not in {printed}");
    }
}

#[test]
fn a_failed_input_fails_only_the_results_that_use_it() {
    let device = own_device();
    let x = Tensor::ones(LARGE, &device);
    let bad = x.index_select(0, &Tensor::full(LARGE, LARGE, &device));
    let before = &x * 2.0;
    let (after, beside) = ((&before + bad) * 3.0, &before + 1.0);
    assert_eq!(after.wait().unwrap_err().op(), Some("index_select"));
    assert_eq!(before.to_vec::<f32>().unwrap(), [2.0; LARGE]);
    assert_eq!(beside.to_vec::<f32>().unwrap(), [3.0; LARGE]);
}

#[test]
fn a_division_by_zero_is_blamed_on_its_own_op() {
    let ones = Tensor::ones(LARGE, (&own_device(), DType::I32));
    let zeros = &ones - 1;
    let error = (ones.floor_divide(&zeros) + 1).wait().unwrap_err();
    assert_eq!((error.kind(), error.op()), (ErrorKind::Argument, Some("floor_divide")));
    assert_eq!(zeros.to_vec::<i32>().unwrap(), [0; LARGE]);
}

#[test]
fn every_way_of_asking_for_a_value_starts_its_chain() {
    let (device, other) = (own_device(), own_device());
    let x = Tensor::ones(LARGE, &device);
    let on_other = x.to(&other);
    let asks: [&(dyn Fn(&Tensor) + Sync); 7] = [
        &|y| y.wait().unwrap(),
        &|y| drop(futures_executor::block_on(y.read()).unwrap()),
        &|y| y.to(&other).wait().unwrap(),
        &|_| device.synchronize().unwrap(),
        &|y| parallel::all_reduce(&[y.clone(), on_other.clone()])[1].wait().unwrap(),
        &|y| parallel::all_reduce(&[on_other.clone(), y.clone()])[0].wait().unwrap(),
        &|y| {
            let start = Instant::now();
            while !y.is_ready() {
                assert!(start.elapsed() < Duration::from_secs(60));
                std::thread::yield_now();
            }
        },
    ];
    for ask in asks {
        let y = &x * 2.0 + 1.0;
        std::thread::scope(|scope| drop(scope.spawn(|| ask(&y))));
        assert!(y.is_ready());
    }
}

#[test]
fn a_chain_does_not_wait_for_an_unrelated_one() {
    let (device, other) = (own_device(), own_device());
    let x = Tensor::ones(LARGE, &device);
    let (late, open) = gate(&other);
    let (slow, fast) = (late.to(&device) * &x + 1.0, &x * 2.0 + 1.0);
    assert_eq!(fast.to_vec::<f32>().unwrap(), [3.0; LARGE]);
    drop(open);
    assert_eq!(slow.to_vec::<f32>().unwrap(), [1.0; LARGE]);
}
