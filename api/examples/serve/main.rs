//! Classifies Fashion-MNIST images over HTTP, on loopback.
//!
//! ```text
//! cargo run --release --example train -- --checkpoint run.safetensors
//! cargo run --release --example serve -- --weights run.safetensors
//! python3 -c 'print({"pixels": [0] * 784})' | tr \' \" | curl -d @- 127.0.0.1:8000/classify
//! ```
//!
//! One thread serves every request, since none of them ever blocks it: see `Classifier::classify`.

mod classifier;
#[cfg(test)]
#[path = "../flags/mod.rs"]
mod flags;
#[expect(dead_code, reason = "only the default network is served")]
#[path = "../train/networks.rs"]
mod networks;
mod routes;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::ExitCode;

use cantus::prelude::*;
use clap::Parser;
use tokio::net::TcpListener;

use classifier::Classifier;

/// Serves the 784-512-256-10 network of `train` on 127.0.0.1, and prints its address.
#[derive(Parser)]
#[command(name = "serve", after_help = routes::USAGE)]
struct Options {
    /// A checkpoint of `train`, or the network's weights alone [default: untrained, random weights]
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// The devices that take requests in turn, separated by commas [default: the first GPU, or else cpu:0]
    #[arg(long, value_delimiter = ',')]
    devices: Vec<Device>,
    /// The port to listen on; 0 takes any free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
}

/// Loads the model and takes the port. The future that it returns serves for ever.
async fn start(
    Options { weights, mut devices, port }: Options,
    out: &mut dyn Write,
) -> Result<impl Future<Output = io::Result<()>> + use<>, Box<dyn Error>> {
    if devices.is_empty() {
        devices.push(Device::best());
    }
    let classifier = Classifier::new(weights.as_deref(), &devices)?;
    // A device that cannot answer should stop the start, not fail each request.
    for _ in &devices {
        classifier.classify(vec![0.0; networks::PIXELS]).await?;
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .map_err(|error| format!("cannot listen on port {port}: {error}"))?;
    eprintln!("serving {} on {devices:?}", classifier.description);
    writeln!(out, "http://{}", listener.local_addr()?)?;
    Ok(axum::serve(listener, routes::router(classifier)).into_future())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let serve = async { Ok(start(Options::parse(), &mut io::stdout()).await?.await?) };
    let outcome: Result<(), Box<dyn Error>> = serve.await;
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
