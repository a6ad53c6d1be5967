//! Measures what `CANTUS_THREADS` threads can do at best, and prints it as a line of JSON:
//! `{"flops": 1.8e11, "bytes": 3.5e10}`, both per second.
//!
//! The first is for `f32` multiply-adds on registers, with the widest vectors as in Cantus's kernels. The
//! second is for reading memory that is far larger than the caches.

use std::hint::black_box;
use std::time::{Duration, Instant};

use cantus::prelude::*;
use pulp::{Arch, Simd, WithSimd};

/// Enough independent sums to hide an instruction's latency, and few enough to stay in registers.
const CHAINS: usize = 12;
const ROUNDS: usize = 1 << 23;
const FLOATS_PER_THREAD: usize = 1 << 26;

/// Gives the number of operations that it has done.
struct MultiplyAdds;

impl WithSimd for MultiplyAdds {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let half = black_box(simd.splat_f32s(0.5));
        let mut sums = black_box([half; CHAINS]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, half, half);
            }
        }
        black_box(sums);
        2 * ROUNDS * CHAINS * size_of::<S::f32s>() / size_of::<f32>()
    }
}

/// Reads that many parts of a slice side by side, and gives the number of bytes.
struct Read<'a, const STREAMS: usize>(&'a [f32]);

impl<const STREAMS: usize> WithSimd for Read<'_, STREAMS> {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let lines = S::as_simd_f32s(self.0).0.as_chunks::<4>().0;
        let length = lines.len() / STREAMS;
        let mut sums = [simd.splat_f32s(0.0); 4];
        for at in 0..length {
            for stream in 0..STREAMS {
                for (sum, &vector) in sums.iter_mut().zip(&lines[stream * length + at]) {
                    *sum = simd.add_f32s(*sum, vector);
                }
            }
        }
        black_box(sums);
        size_of_val(&lines[..STREAMS * length])
    }
}

/// The best rate in a quarter of a second, with every thread doing `work` for its own number.
fn best_rate(work: impl Fn(usize) -> usize + Sync) -> f64 {
    let (begun, work, mut best) = (Instant::now(), &work, 0f64);
    while begun.elapsed() < Duration::from_millis(250) {
        let start = Instant::now();
        let done: usize = std::thread::scope(|scope| {
            let others =
                Vec::from_iter((1..cantus::threads()).map(|i| scope.spawn(move || work(i))));
            work(0) + others.into_iter().map(|other| other.join().unwrap()).sum::<usize>()
        });
        best = best.max(done as f64 / start.elapsed().as_secs_f64());
    }
    best
}

fn main() -> Result<()> {
    let arch = Arch::new();
    let flops = best_rate(|_| arch.dispatch(MultiplyAdds));

    // A tensor's memory, so that it has the same huge pages as the workloads.
    let floats = Tensor::rand(cantus::threads() * FLOATS_PER_THREAD, &Device::cpu(0));
    let memory = floats.read().wait()?;
    let parts = Vec::from_iter(memory.as_slice::<f32>()?.chunks(FLOATS_PER_THREAD));
    let one = best_rate(|i| arch.dispatch(Read::<1>(parts[i])));
    let several = best_rate(|i| arch.dispatch(Read::<3>(parts[i])));
    println!(r#"{{"flops": {flops}, "bytes": {}}}"#, one.max(several));
    Ok(())
}

/// pulp falls back to scalars for an instruction set whose cargo feature is off.
#[cfg(target_arch = "x86_64")]
#[test]
fn the_widest_vectors_are_used() {
    let lanes = match (is_x86_feature_detected!("avx512dq"), is_x86_feature_detected!("avx2")) {
        (true, _) => 16,
        (_, true) => 8,
        _ => 1,
    };
    assert_eq!(Arch::new().dispatch(MultiplyAdds), 2 * ROUNDS * CHAINS * lanes);
}
