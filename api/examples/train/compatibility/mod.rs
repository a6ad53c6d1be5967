//! The checkpoints that a release of this example has written, which every later one must resume.
//!
//! Each network's weights all started equal, so that its megabytes shrink to about 30 KB.

use std::fs::{self, File};

use flate2::read::GzDecoder;

use super::*;
use crate::tests::{folder, gzip, path, run};

/// What 0.1.0 printed for its two epochs, when it went on from the middle of the second.
const LOSSES_0_1_0: [(&str, [f64; 2]); 2] = [("mlp", [2.3639, 2.2958]), ("cnn", [2.3049, 2.3013])];

fn file_of(version: &str, model: &str) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/train/compatibility");
    format!("{folder}/{version}-{model}.safetensors.gz")
}

fn arguments<'a>(model: &'a str, data: &'a str) -> Vec<&'a str> {
    vec!["--model", model, "--data", data, "--epochs", "2", "--batch-size", "2"]
}

#[test]
fn the_runs_of_0_1_0_go_on_as_they_would_have() {
    for (model, recorded) in LOSSES_0_1_0 {
        let data = folder(6);
        let checkpoint = format!("{}/run", path(&data));
        let mut saved = GzDecoder::new(File::open(file_of("0.1.0", model)).unwrap());
        io::copy(&mut saved, &mut File::create(&checkpoint).unwrap()).unwrap();
        let resuming = [arguments(model, path(&data)), vec!["--checkpoint", &checkpoint]].concat();
        let out = run(&resuming).unwrap();
        let losses = out.lines().filter_map(|line| line.split_once("loss ")?.1.parse::<f64>().ok());
        let near = losses.zip(recorded).filter(|(loss, recorded)| (loss - recorded).abs() < 5e-4);
        assert_eq!(near.count(), 2, "{model}: {out}");
    }
}

#[test]
#[ignore = "writes the files of this version"]
fn write_fixtures() -> Result<(), Box<dyn Error>> {
    fn write(model: &str, net: impl Network) -> Result<(), Box<dyn Error>> {
        net.params().iter().try_for_each(|param| param.set(&param.tensor().full_like(0.002)))?;
        let data = folder(6);
        let options = Options::parse_from([vec!["train"], arguments(model, path(&data))].concat());
        let examples = Dataset::open(data.path())?.train;
        let mut run = Run::new(net, examples, &[Device::cpu(0)], &options)?;
        for _ in 0..4 {
            let batch = run.loader.batches()?.next().ok_or("no batch")??;
            run.train_on(batch)?.wait()?;
        }
        let plain = data.path().join("run");
        run.checkpoint().save(&plain)?;
        let mut file = File::create_new(file_of(env!("CARGO_PKG_VERSION"), model))?;
        Ok(file.write_all(&gzip(&fs::read(plain)?))?)
    }

    let (cpu, random) = (Device::cpu(0), Generator::new(0));
    write("mlp", Mlp::new(&cpu, &random)?)?;
    write("cnn", cnn(&cpu, &random)?)
}
