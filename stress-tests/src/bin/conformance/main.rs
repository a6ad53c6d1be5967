//! Replays recorded PyTorch and JAX calls through the public API, and compares values and derivatives.
//! `scripts/conformance/README.md` describes the cases and how to write them.

mod arguments;
mod case;
mod check;
mod compare;
mod ops;
mod stored;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use cantus::Device;
use clap::Parser;

/// Checks Cantus against recorded answers.
#[derive(Parser)]
struct Options {
    /// A folder of `*.jsonl.gz` cases.
    dir: PathBuf,
    /// The device that runs them.
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Runs only the cases whose id contains this text.
    #[arg(long)]
    filter: Option<String>,
    /// Runs a fixed sample: of each op, at most this many results and this many refusals.
    #[arg(long, value_name = "N")]
    per_op: Option<NonZeroUsize>,
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|why| {
        eprintln!("error: {why:#}");
        ExitCode::FAILURE
    })
}

fn run(Options { dir, device, filter, per_op }: Options) -> Result<ExitCode> {
    let mut cases = case::load(&dir)?;
    ensure!(!cases.is_empty(), "{} holds no cases", dir.display());
    if let Some(filter) = filter {
        cases.retain(|case| case.id.contains(&filter));
        ensure!(!cases.is_empty(), "no case has an id that contains {filter:?}");
    }
    if let Some(count) = per_op {
        cases = case::sample(cases, count.get());
    }

    check::count_panics();
    let mut failed = 0;
    for case in &cases {
        if let Err(why) = check::run(case, &device) {
            println!("FAILED {}: {why:#}", case.id);
            failed += 1;
        }
    }
    println!("{} passed, {failed} failed", cases.len() - failed);
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
