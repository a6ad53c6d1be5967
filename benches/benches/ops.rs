//! What one op costs: to queue, to get an answer from, and at full size.
//!
//! Run them with `cargo bench -p benches`.

use std::time::{Duration, Instant};

use cantus::prelude::*;
use criterion::{Bencher, BenchmarkId, Criterion, Throughput};

/// Few enough ops that the caller never waits for room in the queue.
const BURST: u64 = 256;

/// Times `op` until the device has finished it.
fn to_completion(bencher: &mut Bencher<'_>, device: &Device, op: impl Fn() -> Tensor) {
    op().wait().unwrap();
    bencher.iter(|| {
        let result = op();
        device.synchronize().unwrap();
        result
    });
}

/// The caller's share of an op. The device catches up off the clock.
fn enqueue(criterion: &mut Criterion) {
    let device = Device::cpu(0);
    let y = Tensor::randn(16, &device);
    let param = Param::new(Tensor::randn(16, &device)).unwrap();

    let mut group = criterion.benchmark_group("enqueue");
    group.throughput(Throughput::Elements(BURST));
    for (name, x) in [("add", y.clone()), ("add-recorded", param.tensor())] {
        let burst = || {
            let start = Instant::now();
            let sum = (0..BURST).fold(x.clone(), |sum, _| sum + &y);
            let elapsed = start.elapsed();
            sum.wait().unwrap();
            elapsed
        };
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|bursts| (0..bursts).map(|_| burst()).sum::<Duration>());
        });
    }
    group.finish();
}

fn round_trip(criterion: &mut Criterion) {
    let (device, other) = (Device::cpu(0), Device::cpu(1));
    let x = Tensor::randn((), &device);

    let mut group = criterion.benchmark_group("round-trip");
    group.bench_function("synchronize", |bencher| bencher.iter(|| device.synchronize().unwrap()));
    group.bench_function("add-and-read", |bencher| {
        bencher.iter(|| (&x + &x).item::<f32>().unwrap());
    });
    group.bench_function("two-devices", |bencher| {
        bencher.iter(|| ((&x + &x).to(&other) * 2.0).item::<f32>().unwrap());
    });
    group.finish();
}

/// Sizes for the first-level cache, the last-level cache and main memory.
fn elementwise(criterion: &mut Criterion) {
    let device = Device::cpu(0);
    let mut group = criterion.benchmark_group("elementwise");
    for length in [1 << 10, 1 << 18, 1 << 24] {
        let [a, b, c, d] = std::array::from_fn(|_| Tensor::randn(length, &device));
        let ops: [(&str, &dyn Fn() -> Tensor); 3] = [
            ("add", &|| &a + &b),
            ("tanh", &|| a.tanh()),
            ("chain", &|| (&a * &b + &c).tanh() * &d),
        ];
        group.throughput(Throughput::Elements(length));
        for (name, op) in ops {
            let id = BenchmarkId::new(name, length);
            group.bench_function(id, |bencher| to_completion(bencher, &device, op));
        }
    }
    group.finish();
}

/// An element of throughput is a floating-point operation, so Gelem/s reads as GFLOP/s.
fn matmul(criterion: &mut Criterion) {
    let device = Device::cpu(0);
    let mut group = criterion.benchmark_group("matmul");
    for [m, k, n] in [[64; 3], [256; 3], [1024; 3], [128, 784, 512], [1, 4096, 4096]] {
        let (a, b) = (Tensor::randn([m, k], &device), Tensor::randn([k, n], &device));
        group.throughput(Throughput::Elements(2 * m * k * n));
        group.bench_function(format!("{m}x{k}x{n}"), |bencher| {
            to_completion(bencher, &device, || a.matmul(&b));
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for group in [enqueue, round_trip, elementwise, matmul] {
        group(&mut criterion);
    }
    criterion.final_summary();
}
