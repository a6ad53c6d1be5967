//! What a process holds must stop growing, and must stay within the machine.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Instant;

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::effort;
use crate::process::{on_gpu_with, on_this_machine};
use crate::watchdog::watch;

/// A number in the kernel's status of this process.
fn status(field: &str) -> usize {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// Without the program's own code, which is paged in as it is first run.
fn resident_kib() -> usize {
    status("RssAnon")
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
            (status("Threads"), resident_kib())
        };
        let (early, late) = watch("opening devices", || (after(100), after(1000)));
        eprintln!("threads and resident KiB: {early:?} after 100 rounds, {late:?} 1,000 later");
        assert!(late.0 <= early.0 && late.1 <= early.1 + 1024);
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
            let pools = devices.each_ref().map(Device::memory);
            let kib = |bytes: [usize; 2]| (bytes[0] + bytes[1]) >> 10;
            (resident_kib(), kib(pools.map(|pool| pool.reserved)), pools.map(|pool| pool.in_use))
        };
        let ops = effort::scaled(400_000);
        let (early, late) = (after(100_000), after(ops));
        eprintln!(
            "resident KiB, pooled KiB and bytes in use: {early:?} at first, {late:?} after {ops} more \
             ops, in {:.0?}",
            start.elapsed()
        );
        assert_eq!(early.2, late.2);
        // How many buffers are live at once depends on how far the caller gets ahead.
        assert!(late.1 <= early.1 + 2048, "the pools have grown");
        assert!(
            late.0 + early.1 <= early.0 + late.1 + 1024,
            "the process has grown beside its pools"
        );
        let flipped = Tensor::eye(16, 16, 0, &devices[0]).flip(0);
        let error = (layer.weight.tensor() - flipped).abs().mean_all().item::<f32>().unwrap();
        assert!(error < 0.05, "the steps were not applied: {error}");
    });
}

/// A zeroed `Vec` takes no real memory until it is touched, so this needs none.
#[test]
fn vectors_that_become_tensors_count_against_the_machine() {
    on_this_machine(&[], || {
        let bytes = Device::cpu(0).memory().limit / 5 * 3;
        let adopt = |index| Tensor::from_vec(vec![0u8; bytes], bytes, &Device::cpu(index));
        let first = adopt(0);
        first.wait().unwrap();
        let errors = [
            adopt(1).wait().unwrap_err(),
            Tensor::zeros(bytes, (&Device::cpu(1), DType::U8)).wait().unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::OutOfMemory; 2]);
        drop(first);
        Device::cpu(0).synchronize().unwrap();
        adopt(1).wait().unwrap();
    });
}
