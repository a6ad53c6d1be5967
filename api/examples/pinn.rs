//! Solves a differential equation with a physics-informed neural network.
//!
//! A damped spring follows `u'' + 2δu' + ω²u = 0`, with `u(0) = 1` and `u'(0) = 0`. The network
//! never sees the solution. Nested `grad` gives its `u'` and `u''`, the loss is what they leave of
//! the equation, and `backward` differentiates that once more, with respect to the weights.

#[cfg(test)]
mod flags;
mod timeline;

use std::error::Error;
use std::process::ExitCode;

use cantus::prelude::*;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use timeline::Timeline;

const DAMPING: f64 = 0.3;
const FREQUENCY: f64 = 2.0;
const DURATION: f64 = 6.0;

const WIDTH: usize = 32;
const LEARNING_RATE: f64 = 1e-2;
const TRAINING_POINTS: usize = 64;
const TEST_POINTS: usize = 1000;

/// Trains a network to obey a damped spring's equation, and prints its error against the exact
/// solution.
#[derive(Parser)]
#[command(name = "pinn")]
struct Options {
    /// The one device to train on
    #[arg(long = "devices", visible_alias = "device", default_value = "cpu:0")]
    device: Device,
    /// How many updates to make
    #[arg(long, value_name = "N", default_value_t = 3000)]
    steps: u32,
    /// Decides the first weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    timeline: Timeline,
}

#[derive(Module)]
struct Spring {
    first: nn::Linear,
    second: nn::Linear,
    out: nn::Linear,
}

impl Spring {
    fn new(device: &Device, generator: &Generator) -> Result<Self> {
        let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, (device, generator));
        Ok(Self { first: linear(1, WIDTH)?, second: linear(WIDTH, WIDTH)?, out: linear(WIDTH, 1)? })
    }

    /// `u` for a column of times. `tanh²` and its slope are zero at the start, so the initial
    /// conditions hold for any weights and need no term in the loss.
    fn position(&self, t: &Tensor) -> Tensor {
        let centred = t - DURATION / 2.0;
        let hidden = centred.apply(&self.first).tanh().apply(&self.second).tanh();
        t.tanh().square() * hidden.apply(&self.out) + 1.0
    }

    /// The equation's left side. A row of `u` depends on its own time alone, so the gradient of
    /// their sum holds the derivative of each.
    fn residual(&self, t: &Tensor) -> Tensor {
        let velocity = grad(|t| self.position(t).sum_all());
        let acceleration = grad(|t| velocity(t).sum_all());
        acceleration(t) + 2.0 * DAMPING * velocity(t) + FREQUENCY.powi(2) * self.position(t)
    }
}

fn exact_position(t: &Tensor) -> Tensor {
    let frequency = (FREQUENCY.powi(2) - DAMPING.powi(2)).sqrt();
    let phase = t * frequency;
    (t * -DAMPING).exp() * (phase.cos() + phase.sin() * (DAMPING / frequency))
}

fn times(count: usize, device: &Device) -> Tensor {
    Tensor::linspace(0.0, DURATION, count, device).reshape((count, 1))
}

fn train(Options { device, steps, seed, .. }: &Options, bar: &ProgressBar) -> Result<Spring> {
    let spring = Spring::new(device, &Generator::new(*seed))?;
    let mut optimizer = optim::AdamW::new(spring.params(), LEARNING_RATE);
    let mut schedule = optim::Schedule::cosine(*steps as usize, 0.0);
    let t = times(TRAINING_POINTS, device);
    for step in 0..*steps {
        let loss = spring.residual(&t).square().mean_all();
        schedule.advance(&mut optimizer)?;
        optimizer.step(&loss.backward()?)?;
        if step % 100 == 0 {
            bar.set_message(format!("loss {:.1e}", loss.item::<f32>()?));
        }
        bar.inc(1);
    }
    Ok(spring)
}

/// The largest distance from the exact solution, on a finer grid than the one it trained on.
fn max_error(spring: &Spring, device: &Device) -> Result<f32> {
    let t = times(TEST_POINTS, device);
    no_grad(|| (spring.position(&t) - exact_position(&t)).abs().amax([0, 1])).item()
}

fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps  {msg}")?;
    let bar = ProgressBar::new(options.steps.into()).with_style(style);
    let training = || train(options, &bar).inspect(|_| bar.finish_and_clear());
    let spring = options.timeline.record(training)?;

    let t = times(13, &options.device);
    let learned = no_grad(|| spring.position(&t)).to_vec::<f32>()?;
    let exact = exact_position(&t).to_vec::<f32>()?;
    println!("  t  network    exact");
    for ((t, learned), exact) in t.to_vec::<f32>()?.iter().zip(learned).zip(exact) {
        println!("{t:3.1} {learned:8.4} {exact:8.4}");
    }
    println!("max error: {:.4}", max_error(&spring, &options.device)?);
    Ok(())
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_after(steps: u32) -> f32 {
        let options =
            Options { device: Device::cpu(0), steps, seed: 0, timeline: Timeline::default() };
        max_error(&train(&options, &ProgressBar::hidden()).unwrap(), &options.device).unwrap()
    }

    #[test]
    fn training_on_the_equation_alone_finds_the_solution() {
        let (before, after) = (error_after(0), error_after(1500));
        assert!(before > 1.0 && after < 0.05, "the error went from {before} to {after}");
    }
}
