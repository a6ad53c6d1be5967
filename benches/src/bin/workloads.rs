//! Times workloads, and prints a line of JSON for each: `{"name": "mlp-step", "seconds": 0.0031}`.

use std::process::ExitCode;

use benches::{WORKLOADS, Workload, median_seconds};
use cantus::Device;
use clap::Parser;

/// Prints the median seconds of one iteration of each workload, as lines of JSON.
#[derive(Parser)]
#[command(name = "workloads", after_help = format!("Workloads: {}", names()))]
struct Options {
    /// Where to run
    #[arg(long, default_value = "cpu:0")]
    device: Device,
    /// The workloads to run [default: all]
    #[arg(value_name = "NAME", value_parser = find)]
    workloads: Vec<&'static Workload>,
}

fn names() -> String {
    WORKLOADS.each_ref().map(|workload| workload.name).join(", ")
}

fn find(name: &str) -> Result<&'static Workload, String> {
    let found = WORKLOADS.iter().find(|workload| workload.name == name);
    found.ok_or_else(|| format!("the workloads are {}", names()))
}

fn main() -> ExitCode {
    let Options { device, mut workloads } = Options::parse();
    if workloads.is_empty() {
        workloads.extend(&WORKLOADS);
    }
    for Workload { name, prepare } in workloads {
        match prepare(&device).and_then(|mut step| median_seconds(&mut step, &device)) {
            Ok(seconds) => println!(r#"{{"name": "{name}", "seconds": {seconds}}}"#),
            Err(error) => {
                eprintln!("error: {name}: {error}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
