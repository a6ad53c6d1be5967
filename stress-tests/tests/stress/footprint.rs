//! What a process holds must stop growing, and must stay within the machine.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Instant;

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::process::{on_gpu_with, on_this_machine};
use crate::watchdog::watch;
use crate::{effort, heap};

/// A number in the kernel's status of this process.
fn status(field: &str) -> usize {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// Sizes are in KiB.
#[derive(Debug)]
struct Footprint {
    /// Without the program's own code, which is paged in as it is first run.
    resident: usize,
    pools: usize,
    other_heap: usize,
    bytes_in_use: usize,
}

impl Footprint {
    fn of(devices: &[Device]) -> Self {
        let pools: usize = devices.iter().map(|device| device.memory().reserved).sum();
        Self {
            resident: status("RssAnon"),
            pools: pools >> 10,
            other_heap: (heap::live() - pools) >> 10,
            bytes_in_use: devices.iter().map(|device| device.memory().in_use).sum(),
        }
    }
}

#[test]
fn devices_that_are_opened_and_dropped_a_thousand_times_hold_no_more() {
    on_gpu_with(&[], || {
        let after = |rounds: usize| {
            for name in ["cpu:0", "cpu:1", "cuda:0", "cuda:0/1"].repeat(rounds) {
                let open = move || {
                    let device: Device = name.parse().unwrap();
                    assert_eq!(Tensor::ones(2000, &device).to_vec::<f32>().unwrap()[1999], 1.0);
                    // It is dropped with work still queued.
                    drop(Tensor::ones(2000, &device));
                };
                std::thread::spawn(open).join().unwrap();
            }
            // A thread that has been joined may still be counted for a moment.
            std::thread::sleep(std::time::Duration::from_millis(100));
            // The resident size would count the double's records of events, which it never frees.
            (status("Threads"), heap::live() >> 10)
        };
        let (early, late) = watch("opening devices", || (after(100), after(1000)));
        eprintln!("threads and KiB of heap: {early:?} after 100 rounds, {late:?} 1,000 later");
        assert!(late.0 <= early.0 && late.1 <= early.1 + 64);
    });
}

/// Forward ops that a round calls. Its backward pass and its step come on top.
const OPS_PER_ROUND: u64 = 100;

/// One round of the soak. Shapes change, results fail, reads are cancelled, and nothing waits but the
/// optimizer.
fn round(number: u64, devices: &[Device; 2], layer: &nn::Linear) -> Result<Gradients> {
    let rows = [1, 3, 70, 200, 7, 1100][number as usize % 6] + number as usize % 13;
    let mut x = Tensor::randn([rows, 16], &devices[0]);
    for hop in 1..=4 {
        for _ in 0..7 {
            x *= 0.5;
            x += x.tanh();
        }
        x = x.to(&devices[hop % 2]);
    }
    let failed = x.index_select(0, &Tensor::new([rows as i64], &devices[0])).exp();
    for cancelled in [&x, &failed] {
        let _ = pin!(cancelled.read()).poll(&mut Context::from_waker(Waker::noop()));
    }
    let target = x.flip(1).to(&devices[1]);
    (x.apply(layer).to(&devices[1]) - target).square().sum(1).mean_all().backward()
}

#[test]
fn a_soak_runs_in_flat_memory() {
    on_this_machine(&[], || {
        let devices = [Device::cpu(0), Device::cpu(1)];
        let layer = nn::Linear::new(16, 16, &devices[0]).unwrap();
        let mut optimizer = optim::AdamW::new(layer.params(), 0.02).weight_decay(0.0);
        let (mut rounds, start) = (0.., Instant::now());
        let mut after = |ops: u64| {
            for _ in 0..ops / (100 * OPS_PER_ROUND) {
                let step = |number| optimizer.step(&round(number, &devices, &layer)?);
                watch("the soak", || rounds.by_ref().take(100).try_for_each(step)).unwrap();
            }
            devices.iter().try_for_each(Device::synchronize).unwrap();
            Footprint::of(&devices)
        };
        let ops = effort::scaled(400_000);
        let (early, late) = (after(100_000), after(ops));
        eprintln!("{early:?} became {late:?} in {ops} ops and {:.0?}", start.elapsed());
        assert_eq!(early.bytes_in_use, late.bytes_in_use);
        // The pools and the queues grow to fit the farthest that the caller has ever got ahead.
        assert!(late.pools <= early.pools + 2048 && late.other_heap <= early.other_heap + 1024);
        assert!(late.resident <= early.resident + 4096);
        let flipped = Tensor::eye(16, 16, 0, &devices[0]).flip(0);
        let error = (layer.weight.tensor() - flipped).abs().mean_all().item::<f32>().unwrap();
        assert!(error < 0.05, "the steps were not applied: {error}");
    });
}

#[test]
fn vectors_that_become_tensors_count_against_the_machine() {
    const SOME: usize = 64 << 20;
    on_this_machine(&[], || {
        let adopt = |bytes, index| Tensor::from_vec(vec![0u8; bytes], bytes, &Device::cpu(index));
        let first = adopt(SOME, 0);
        assert!(status("RssAnon") << 10 < SOME / 2, "this test needs zeros to take no real memory");
        let rest = adopt(Device::cpu(0).memory().limit - SOME * 3 / 2, 0);
        rest.wait().unwrap();
        for beyond in [adopt(SOME, 1), Tensor::zeros(SOME, (&Device::cpu(1), DType::U8))] {
            assert_eq!(beyond.wait().unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
        drop(first);
        Device::cpu(0).synchronize().unwrap();
        adopt(SOME, 1).wait().unwrap();
    });
}
