//! Trains a model whose stages lie on different devices, joined by nothing but `.to(device)`.
//!
//! There is no schedule. Each micro-batch's forward and backward passes are queued in turn. A stage's
//! backward pass has to wait for the later stages, and meanwhile its device starts on the next
//! micro-batch. A trace of a few steps, with and without micro-batches, shows what that gains.

#[cfg(test)]
mod flags;
#[expect(dead_code, reason = "this example records its own trace")]
mod timeline;

use std::error::Error;
use std::process::ExitCode;

use cantus::prelude::*;
use clap::{Parser, value_parser};
use indicatif::{ProgressBar, ProgressStyle};

use timeline::Timeline;

const FEATURES: usize = 32;
const CLASSES: usize = 10;
const LAYERS_PER_STAGE: usize = 2;
const LEARNING_RATE: f64 = 1e-3;
const TRACED_STEPS: u32 = 5;

/// Trains a network that is split across devices, and shows how micro-batches keep them all busy.
///
/// CPU devices lend each other idle cores. Set CANTUS_THREADS=1 to give each one core of its own.
#[derive(Parser)]
#[command(name = "pipeline")]
struct Options {
    /// A device for each stage, separated by commas [default: every GPU if there are several, or else
    /// cpu:0,cpu:1]
    #[arg(long, value_delimiter = ',')]
    devices: Vec<Device>,
    /// How many parts a batch is cut into
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    micro_batches: u16,
    /// The examples of one update
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    batch_size: u32,
    /// The width of the layers
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u16).range(1..))]
    width: u16,
    /// How many updates to make
    #[arg(long, value_name = "N", default_value_t = 100)]
    steps: u32,
    /// Decides the first weights and the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    timeline: Timeline,
}

#[derive(Module)]
struct Stage {
    layers: Vec<nn::Linear>,
}

#[derive(Module)]
struct Split {
    embed: nn::Linear,
    stages: Vec<Stage>,
    out: nn::Linear,
}

impl Split {
    /// The weights are drawn on one device, so that they do not depend on where the stages lie.
    fn new(devices: &[Device], width: usize, generator: &Generator) -> Result<Self> {
        let linear = |inputs, outputs, device| {
            let mut layer = nn::Linear::new(inputs, outputs, (&devices[0], generator))?;
            layer.move_to(device).map(|()| layer)
        };
        let stage = |device| {
            let layers = (0..LAYERS_PER_STAGE).map(|_| linear(width, width, device));
            Ok(Stage { layers: layers.collect::<Result<_>>()? })
        };
        Ok(Self {
            embed: linear(FEATURES, width, &devices[0])?,
            stages: devices.iter().map(stage).collect::<Result<_>>()?,
            out: linear(width, CLASSES, &devices[devices.len() - 1])?,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let mut x = x.apply(&self.embed);
        for stage in &self.stages {
            // This is all that a split model needs. The backward pass crosses the other way.
            x = x.to(&stage.layers[0].weight.device());
            x = stage.layers.iter().fold(x, |x, layer| x.apply(layer).relu() + x);
        }
        x.apply(&self.out)
    }
}

struct Training {
    model: Split,
    optimizer: optim::AdamW,
    generator: Generator,
    /// A point's class is the row of these that it agrees with most.
    directions: Tensor,
    batch: usize,
}

impl Training {
    fn new(options: &Options, devices: &[Device]) -> Result<Self> {
        let generator = Generator::new(options.seed);
        let model = Split::new(devices, options.width.into(), &generator)?;
        let optimizer = optim::AdamW::new(model.params(), LEARNING_RATE);
        let directions = Tensor::randn([CLASSES, FEATURES], (&devices[0], &generator));
        Ok(Self { model, optimizer, generator, directions, batch: options.batch_size as usize })
    }

    /// Queues one update on new data, and gives its loss.
    fn step(&mut self, micro_batches: u16) -> Result<Tensor> {
        let (first, last) = (self.model.embed.weight.device(), self.model.out.weight.device());
        let x = Tensor::randn([self.batch, FEATURES], (&first, &self.generator));
        let labels = x.matmul(&self.directions.t()).argmax(-1).to(&last);

        let (mut total, mut gradients) = (Tensor::zeros((), &last), Gradients::new());
        let (batch, parts) = (self.batch, self.batch.min(micro_batches.into()));
        for part in 0..parts {
            let start = batch * part / parts;
            let size = batch * (part + 1) / parts - start;
            let scores = self.model.forward(&x.narrow(0, start, size));
            let share = size as f64 / batch as f64;
            let loss = scores.cross_entropy(&labels.narrow(0, start, size)) * share;
            gradients += loss.backward()?;
            total += loss.detach();
        }
        self.optimizer.step(&gradients)?;
        Ok(total)
    }

    fn trace(&mut self, micro_batches: u16) -> Result<Trace> {
        // The first step with new shapes fills the pools, and on a GPU compiles kernels.
        drop(self.step(micro_batches)?);
        let steps = || (0..TRACED_STEPS).try_for_each(|_| self.step(micro_batches).map(drop));
        let (outcome, trace) = Trace::record(steps)?;
        outcome.map(|()| trace)
    }
}

fn default_devices() -> Vec<Device> {
    let gpus = Device::gpus();
    if gpus.len() > 1 { gpus } else { vec![Device::cpu(0), Device::cpu(1)] }
}

fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let devices =
        if options.devices.is_empty() { default_devices() } else { options.devices.clone() };
    options.timeline.check()?;
    let mut training = Training::new(options, &devices)?;
    println!("training stages of {LAYERS_PER_STAGE} layers on {devices:?}");

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left")?;
    let bar = ProgressBar::new(options.steps.into()).with_style(style);
    for step in 1..=options.steps {
        let loss = training.step(options.micro_batches)?;
        if step == 1 || step % 20 == 0 || step == options.steps {
            let loss = loss.item::<f32>()?;
            bar.suspend(|| println!("step {step}: loss {loss:.4}"));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    let traces = [training.trace(1)?, training.trace(options.micro_batches)?];
    devices.iter().try_for_each(Device::synchronize)?;
    let heads = String::from_iter(devices.iter().map(|device| format!("{device:>10} busy")));
    println!("\nmicro-batches  time a step{heads}");
    for (count, trace) in [1, options.micro_batches].into_iter().zip(&traces) {
        let busy = |device| 100.0 * trace.busy(device).div_duration_f64(trace.duration());
        let shares = String::from_iter(devices.iter().map(|own| format!("{:14.0}%", busy(own))));
        let note = if trace.dropped() > 0 { "  (too low: the trace was cut off)" } else { "" };
        println!("{count:13} {:12.1?}{shares}{note}", trace.duration() / TRACED_STEPS);
    }
    Ok(options.timeline.save(&traces[1])?)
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

    fn losses(devices: &str, micro_batches: u16) -> Vec<f32> {
        let arguments = ["pipeline", "--width", "32", "--batch-size", "101", "--devices", devices];
        let options = Options::parse_from(arguments);
        let mut training = Training::new(&options, &options.devices).unwrap();
        (0..150).map(|_| training.step(micro_batches).unwrap().item().unwrap()).collect()
    }

    #[test]
    fn it_learns_alike_however_the_model_and_the_batch_are_cut() {
        let (whole, split) = (losses("cpu:0,cpu:0,cpu:0", 1), losses("cpu:0,cpu:1,cpu:2", 7));
        assert!(split[149] < split[0] / 2.0, "{split:?}");
        assert!(whole.iter().zip(&split).all(|(a, b)| (a - b).abs() < 1e-3), "{whole:?} {split:?}");
    }
}
