//! Continues a text with GPT-2, as published on Hugging Face.
//!
//! `cargo run --release --example generate -- --prompt "Once upon a time"`
//!
//! Only the continuation goes to stdout, as it is made. Progress and speed go to stderr.

mod client;
mod config;
#[cfg(test)]
#[path = "../flags/mod.rs"]
mod flags;
mod hub;
mod json;
mod model;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod text;
#[path = "../timeline/mod.rs"]
mod timeline;

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Instant;

use cantus::prelude::*;
use clap::Parser;

use config::Config;
use model::Gpt2;
use source::Source;
use text::Stream;
use timeline::Timeline;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Continues a text with GPT-2, and streams the continuation to standard output.
#[derive(Parser)]
#[command(name = "generate", after_help = settings::HELP)]
struct Options {
    /// A name on Hugging Face, or a folder with config.json, tokenizer.json and safetensors weights
    #[arg(long, value_name = "NAME_OR_DIR", default_value = "openai-community/gpt2")]
    model: String,
    /// The text to continue. If it is empty, the model starts a new text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// How many tokens to add, unless the model ends the text sooner
    #[arg(long, value_name = "N", default_value_t = 100)]
    tokens: usize,
    /// Above 0, tokens are drawn at random, and more evenly the higher it is. 0 takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    #[arg(value_parser = temperature, allow_negative_numbers = true)]
    temperature: f64,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The one device to run on [default: the first GPU, or else cpu:0]
    #[arg(long, visible_alias = "device", value_name = "DEVICE", value_parser = one_device)]
    devices: Option<Device>,
    #[command(flatten)]
    timeline: Timeline,
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|t| (0.0..f64::INFINITY).contains(t));
    number.ok_or("a temperature is a finite number, 0 or more")
}

fn one_device(name: &str) -> Outcome<Device> {
    if name.contains(',') {
        return Err("name one device: each token needs the last, so others would sit idle".into());
    }
    Ok(name.parse()?)
}

/// Picks a token by its scores. This is where the program waits for the device.
fn choose(scores: &Tensor, temperature: f64, generator: &Generator) -> Outcome<u32> {
    let [top, mut token] = scores.max_with_index(keep(-1));
    if temperature > 0.0 {
        // In `f64` and below zero, scores survive the division by any temperature.
        let weights = ((scores - &top).cast(DType::F64) / temperature).exp();
        let draw = Multinomial::new().replacement(true).generator(generator);
        token = weights.multinomial_with(1, draw);
    }
    if !top.item::<f32>()?.is_finite() {
        return Err("the model's scores are not finite; its weights may be damaged".into());
    }
    Ok(token.item::<i64>()?.try_into()?)
}

fn generate(options: &Options, out: &mut impl Write, log: &mut impl Write) -> Outcome<()> {
    // The small files come first, so that a request that cannot be met downloads no weights.
    let source = Source::find(&options.model, |name| std::env::var(name).ok())?;
    let config = Config::read(&source.file("config.json")?)?;
    let tokenizer = text::read_tokenizer(&source.file("tokenizer.json")?)?;
    let mut unseen = tokenizer.encode(options.prompt.as_str(), false)?.get_ids().to_vec();
    if unseen.is_empty() {
        unseen.push(config.bos_token_id.ok_or("this model needs a prompt that is not empty")?);
    }
    config.check_room(unseen.len(), options.tokens)?;

    let device = options.devices.clone().unwrap_or_else(Device::best);
    writeln!(log, "loading {} on {device}", options.model)?;
    let model = Gpt2::load(&config, &source.weights()?, &device)?;
    let mut caches = model.caches(unseen.len() + options.tokens);
    let generator = Generator::new(options.seed);
    device.synchronize()?;

    let (mut stream, start) = (Stream::new(&tokenizer, out), Instant::now());
    let (mut count, mut ending) = (0, "");
    while count < options.tokens {
        let scores = no_grad(|| model.next_scores(&unseen, &mut caches));
        let token = choose(&scores, options.temperature, &generator)?;
        count += 1;
        if Some(token) == config.eos_token_id {
            ending = ", and the model ended the text";
            break;
        }
        stream.push(token)?;
        unseen = vec![token];
    }
    stream.finish()?;

    let seconds = start.elapsed().as_secs_f64();
    let speed = count as f64 / seconds.max(f64::MIN_POSITIVE);
    let gap = if io::stdout().is_terminal() { "\n" } else { "" };
    writeln!(log, "{gap}{count} tokens in {seconds:.3} s ({speed:.1} a second){ending}")?;
    Ok(())
}

/// Whether the reader has left, as `head` does once it has enough. That is no failure.
fn is_closed_pipe(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let options = Options::parse();
    match options.timeline.record(|| generate(&options, &mut io::stdout(), &mut io::stderr())) {
        Err(error) if !is_closed_pipe(&*error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
