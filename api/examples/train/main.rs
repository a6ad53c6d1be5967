//! Trains a network on Fashion-MNIST, with each batch split across devices and ranks.
//!
//! `cargo run --release --example train` needs no download: it embeds a sample of the data set.
//! Results go to stdout, and are the same for the same seed, also if the run was stopped and resumed.
//! Progress goes to stderr. Built with `--features mpi`, it runs under `mpirun` as it is.

#[cfg(test)]
mod compatibility;
#[cfg(test)]
#[path = "../flags/mod.rs"]
mod flags;
#[cfg(test)]
mod fuzzed;
mod idx;
#[cfg(test)]
mod killing;
mod networks;
mod run;
mod saving;
#[cfg(test)]
mod tests;
#[path = "../timeline/mod.rs"]
mod timeline;

use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use cantus::prelude::*;
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use idx::{Dataset, Examples};
use networks::{Mlp, cnn};
use run::{Network, Run};
use saving::{Checkpoints, Resumable, check_output};
use timeline::Timeline;

/// Trains a network on Fashion-MNIST, data-parallel, and prints its test accuracy.
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    /// The network
    #[arg(long, default_value = "mlp")]
    model: Model,
    /// A folder with the four idx files, gzipped or not [default: a built-in sample]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The devices that share each batch, separated by commas [default: every GPU, or else cpu:0,cpu:1; one for each rank under mpirun]
    #[arg(long)]
    devices: Option<String>,
    /// How many passes to make over the training images
    #[arg(long, value_name = "N", default_value_t = 10)]
    epochs: u16,
    /// The images in a step, on all devices and ranks together [default: 128 for mlp, 64 for cnn]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZeroUsize>,
    /// Decides the first weights and the order of the images
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    checkpoints: Checkpoints,
    /// Writes the trained weights there, as safetensors
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    timeline: Timeline,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// Linear layers of 512, 256 and 10
    Mlp,
    /// Convolutions of 32 and 64 channels, each pooled, then linear layers of 128 and 10
    Cnn,
}

impl Options {
    fn batch_size(&self) -> usize {
        match (self.batch_size, self.model) {
            (Some(size), _) => size.get(),
            (None, Model::Mlp) => 128,
            (None, Model::Cnn) => 64,
        }
    }

    fn devices(&self, world: World) -> Result<Vec<Device>> {
        match &self.devices {
            Some(names) => names.split(',').map(str::parse).collect(),
            None if world.size() == 1 && Device::gpus().is_empty() => {
                Ok(vec![Device::cpu(0), Device::cpu(1)])
            }
            None => Ok(world.devices()),
        }
    }

    /// What a checkpoint must have in common with this run. The epochs decide every step's rate.
    fn settings(&self, Examples { images, labels }: &Examples) -> String {
        let sums = [images, labels].map(|bytes| crc32fast::hash(bytes));
        let model = match self.model {
            Model::Mlp => "mlp",
            Model::Cnn => "cnn",
        };
        [
            format!("train --model {model}"),
            format!("--batch-size {}", self.batch_size()),
            format!("--epochs {}", self.epochs),
            format!("--seed {}", self.seed),
            format!("--data of {} images (checksum {:08x}{:08x})", labels.len(), sums[0], sums[1]),
        ]
        .join("\n")
    }
}

fn train(options: &Options, out: &mut dyn Write) -> Result<(), Box<dyn Error>> {
    match options.model {
        Model::Mlp => train_network(Mlp::new, options, out),
        Model::Cnn => train_network(cnn, options, out),
    }
}

fn train_network<N: Network>(
    network: fn(&Device, &Generator) -> Result<N>,
    options: &Options,
    out: &mut dyn Write,
) -> Result<(), Box<dyn Error>> {
    let world = World::current()?;
    let leads = world.rank() == 0;
    let out = if leads { out } else { &mut io::sink() };
    let devices = options.devices(world)?;
    let data = options.data.as_deref().map_or_else(Dataset::sample, Dataset::open)?;
    let count = data.train.labels.len();
    let save = options.save.as_deref().filter(|_| leads);
    if let Some(path) = save {
        check_output(path, &[options.checkpoints.path.as_deref()])?;
    }

    let net = network(&devices[0], &Generator::new(options.seed))?;
    let mut run = Run::new(net, data.train, &devices, options)?;
    options.checkpoints.resume(&mut run, world)?;
    match world.size() {
        1 => writeln!(out, "training on {count} images with {devices:?}")?,
        ranks => writeln!(out, "training on {count} images with {ranks} ranks like {devices:?}")?,
    }

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left  {msg}")?;
    let bar = if leads { ProgressBar::new(run.steps as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_position(run.step() as u64);
    bar.reset_eta();
    let mut unshown_loss: Option<Tensor> = None;

    for epoch in 0..usize::from(options.epochs) {
        // A resumed run has the losses of its earlier epochs.
        if epoch == run.loader.position().epoch {
            for batch in run.loader.batches()? {
                let loss = run.train_on(batch?)?;
                options.checkpoints.after_step(&mut run, world)?;

                // The step was only queued. Reading its loss would wait for the devices and leave
                // them idle afterwards, so the bar shows an earlier one that has arrived.
                if let Some(earlier) = unshown_loss.take_if(|earlier| earlier.is_ready()) {
                    bar.set_message(format!("loss {:.3}", earlier.item::<f32>()?));
                }
                unshown_loss.get_or_insert_with(|| loss.to(&Device::cpu(0)));
                bar.inc(1);
            }
        }
        bar.suspend(|| writeln!(out, "epoch {}: loss {:.4}", epoch + 1, run.losses[epoch]))?;
    }
    bar.finish_and_clear();

    if let Some(path) = save {
        cantus::io::save_module(path, &run.model)?;
    }
    let accuracy = run.accuracy(data.test)?;
    writeln!(out, "test accuracy: {accuracy:.4}")?;
    Ok(())
}

fn main() -> ExitCode {
    let options = Options::parse();
    match options.timeline.record(|| train(&options, &mut io::stdout())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
