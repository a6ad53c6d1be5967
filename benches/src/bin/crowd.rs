//! Prints how many requests a second one CPU device serves to each number of blocking threads.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use cantus::prelude::*;

const WARM_UP: Duration = Duration::from_millis(500);
const MEASURED: Duration = Duration::from_secs(2);

/// The requests a second that `callers` threads get through together, once all of them are running.
fn throughput(callers: usize, request: &(impl Fn() -> Result<()> + Sync)) -> Result<f64> {
    let (gate, served, is_over) =
        (Barrier::new(callers + 1), AtomicUsize::new(0), AtomicBool::new(false));
    let caller = || {
        gate.wait();
        while !is_over.load(Relaxed) {
            request()?;
            served.fetch_add(1, Relaxed);
        }
        Ok(())
    };
    thread::scope(|threads| {
        let running = Vec::from_iter((0..callers).map(|_| threads.spawn(caller)));
        gate.wait();
        thread::sleep(WARM_UP);
        let (start, before) = (Instant::now(), served.load(Relaxed));
        thread::sleep(MEASURED);
        let rate = (served.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64();
        is_over.store(true, Relaxed);
        running
            .into_iter()
            .try_for_each(|caller| caller.join().expect("ops do not panic"))
            .map(|()| rate)
    })
}

fn main() -> Result<()> {
    let cpu = Device::cpu(0);
    let layer = nn::Linear::new(784, 128, &cpu)?;
    let request = || {
        let image = Tensor::from_vec(vec![1f32; 784], [1, 784], &cpu);
        no_grad(|| image.apply(&layer).softmax(-1)).wait()
    };
    for callers in [10, 50, 200, 500, 1000, 4000] {
        println!("{callers:5} callers: {:6.0} requests a second", throughput(callers, &request)?);
    }
    Ok(())
}
