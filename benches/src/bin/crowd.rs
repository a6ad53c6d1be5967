//! Prints how many requests a second one CPU device serves to each number of blocking threads.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use cantus::prelude::*;

const REQUESTS: usize = 80_000;

fn main() -> Result<()> {
    let cpu = Device::cpu(0);
    let layer = nn::Linear::new(784, 128, &cpu)?;
    let request = || {
        let image = Tensor::from_vec(vec![1f32; 784], [1, 784], &cpu);
        no_grad(|| image.apply(&layer).softmax(-1)).wait()
    };
    for callers in [10, 50, 500, 1000, 4000] {
        let gate = Barrier::new(callers + 1);
        let caller = || {
            gate.wait();
            (0..REQUESTS / callers).try_for_each(|_| request())
        };
        let seconds = thread::scope(|threads| {
            let running = Vec::from_iter((0..callers).map(|_| threads.spawn(caller)));
            let start = Instant::now();
            gate.wait();
            running.into_iter().try_for_each(|caller| caller.join().expect("ops do not panic"))?;
            Ok::<_, cantus::Error>(start.elapsed().as_secs_f64())
        })?;
        println!("{callers:5} callers: {:6.0} requests a second", REQUESTS as f64 / seconds);
    }
    Ok(())
}
