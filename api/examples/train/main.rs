//! Trains a 784-512-256-10 network on Fashion-MNIST, with each batch split across devices.
//!
//! `cargo run --release --example train` needs no download: it embeds a sample of the data set.
//! Results go to stdout, and are the same for the same seed. Progress goes to stderr.

mod idx;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::f64::consts::PI;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use cantus::prelude::*;
use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use idx::{CLASSES, Dataset, Examples, PIXELS};

const BATCH: usize = 128;
const LEARNING_RATE: f64 = 1e-3;

/// Trains a network on Fashion-MNIST, data-parallel, and prints its test accuracy.
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// A folder with the four idx files, gzipped or not [default: a built-in sample]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The devices that share each batch, separated by commas [default: every GPU, or else cpu:0,cpu:1]
    #[arg(long)]
    devices: Option<String>,
    /// How many passes to make over the training images
    #[arg(long, value_name = "N", default_value_t = 10)]
    epochs: u16,
    /// Decides the first weights and the order of the images
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Module, Clone)]
struct Mlp {
    first: nn::Linear,
    second: nn::Linear,
    out: nn::Linear,
}

impl Mlp {
    fn new(device: &Device, generator: &Generator) -> Result<Self> {
        let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, (device, generator));
        Ok(Self {
            first: linear(PIXELS, 512)?,
            second: linear(512, 256)?,
            out: linear(256, CLASSES)?,
        })
    }

    /// Scores each class. Images stay bytes until here, so a quarter as much moves between devices.
    fn forward(&self, images: &Tensor) -> Tensor {
        let x = images.cast(DType::F32) / 255.0;
        x.apply(&self.first).relu().apply(&self.second).relu().apply(&self.out)
    }
}

fn upload(Examples { images, labels }: Examples, device: &Device) -> [Tensor; 2] {
    let count = labels.len();
    let images = Tensor::from_vec(images, [count, PIXELS], device);
    [images, Tensor::from_vec(labels, count, device).cast(DType::I64)]
}

fn accuracy(model: &DataParallel<Mlp>, [images, labels]: &[Tensor; 2]) -> Result<f64> {
    let guesses = model.forward([images], |replica, [x]| replica.forward(x).argmax(-1));
    Ok(guesses.eq(labels).sum_all().item::<i64>()? as f64 / labels.numel()? as f64)
}

fn default_devices() -> Vec<Device> {
    let gpus = Device::gpus();
    if gpus.is_empty() { vec![Device::cpu(0), Device::cpu(1)] } else { gpus }
}

fn train(options: &Options, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let devices = match &options.devices {
        Some(names) => names.split(',').map(str::parse).collect::<Result<_>>()?,
        None => default_devices(),
    };
    let data = options.data.as_deref().map_or_else(Dataset::sample, Dataset::open)?;
    let count = data.train.labels.len();

    let (home, generator) = (&devices[0], Generator::new(options.seed));
    let ([images, labels], test) = (upload(data.train, home), upload(data.test, home));
    let model = DataParallel::new(Mlp::new(home, &generator)?, &devices)?;
    let mut optimizer = optim::AdamW::new(model.params(), LEARNING_RATE);
    writeln!(out, "training on {count} images with {devices:?}")?;

    let steps = usize::from(options.epochs) * count.div_ceil(BATCH);
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left  {msg}")?;
    let bar =
        ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let mut unshown_loss: Option<Tensor> = None;
    let mut step = 0;

    for epoch in 1..=options.epochs {
        let order = Tensor::randperm(count, (home, &generator));
        let mut total_loss = Tensor::zeros((), home);
        for start in (0..count).step_by(BATCH) {
            let size = BATCH.min(count - start);
            let rows = order.narrow(0, start, size);
            let (x, y) = (images.index_select(0, &rows), labels.index_select(0, &rows));

            let (loss, gradients) =
                model.backward([&x, &y], |replica, [x, y]| replica.forward(x).cross_entropy(y))?;
            optimizer.set_lr(LEARNING_RATE * (1.0 + (PI * step as f64 / steps as f64).cos()) / 2.0);
            optimizer.step(&gradients)?;
            total_loss += &loss * size as f64;
            step += 1;

            // All of that was only queued. Reading this step's loss would wait for the devices and
            // leave them idle afterwards, so the bar shows an earlier one that has arrived.
            if let Some(earlier) = unshown_loss.take_if(|earlier| earlier.is_ready()) {
                bar.set_message(format!("loss {:.3}", earlier.item::<f32>()?));
            }
            unshown_loss.get_or_insert_with(|| loss.to(&Device::cpu(0)));
            bar.inc(1);
        }
        let mean_loss = total_loss.item::<f32>()? / count as f32;
        bar.suspend(|| writeln!(out, "epoch {epoch}: loss {mean_loss:.4}"))?;
    }
    bar.finish_and_clear();

    writeln!(out, "test accuracy: {:.4}", accuracy(&model, &test)?)?;
    Ok(())
}

fn main() -> ExitCode {
    match train(&Options::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
