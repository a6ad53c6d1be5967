//! A fatal error in the driver itself, at any launch of two steps on two GPUs that NCCL joins. It lasts
//! until the process ends, so each position has a process, which leaves its results in a file.

use std::collections::BTreeMap;

use cantus::prelude::*;

use super::training::Training;
use super::{Bits, bits, weights};
use crate::effort;
use crate::process::on_double;
use crate::watchdog::watch;

const FILE: &str = "CANTUS_TEST_RESULTS";

type Results = BTreeMap<String, Result<Bits, String>>;

fn train(results: &mut Results) -> Result<()> {
    let devices = [Device::cpu(0), Device::cuda(0)?, Device::cuda(1)?];
    let mut training = Training::new(&devices)?;
    let mut note = |name: String, bits: Result<Bits>| {
        results.insert(name, bits.map_err(|error| format!("{error:?}")));
    };
    note("weights, at first".into(), weights(&training.params()[1]));
    for steps in 1..=2 {
        for (name, x) in training.step()? {
            note(format!("{name}, in step {steps}"), bits(&x));
        }
        for (device, params) in training.params().iter().enumerate().skip(1) {
            note(format!("weights, after step {steps} on device {device}"), weights(params));
        }
    }
    let works = |device: &&Device| Tensor::ones(8, *device).to_vec::<f32>().is_ok();
    assert!(devices.iter().filter(works).count() >= 2, "the other devices must go on");
    Ok(())
}

/// What a process gives whose launch of this number, from one, is fatal.
fn with_fatal_launch(launch: usize) -> Option<Results> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (launch, path) = (launch.to_string(), file.path().to_str().unwrap());
    on_double(&[("CUDA_DOUBLE_FAIL_LAUNCH", &launch), (FILE, path)], || ());
    let text = std::fs::read(path).unwrap();
    (!text.is_empty()).then(|| serde_json::from_slice(&text).unwrap())
}

#[test]
fn a_fatal_launch_gives_no_wrong_value_and_no_hang() {
    if let Some(path) = std::env::var_os(FILE) {
        return on_double(&[], || {
            let mut results = Results::new();
            if let Err(error) = watch("training", || train(&mut results)) {
                results.insert("a call".into(), Err(format!("{error:?}")));
            }
            std::fs::write(path, serde_json::to_vec(&results).unwrap()).unwrap();
        });
    }
    let Some(reference) = with_fatal_launch(0) else { return };
    assert!(reference.values().all(Result::is_ok), "{reference:?}");
    let mut strikes = 0;
    for launch in (1..).step_by(if effort::is_long() { 1 } else { 11 }) {
        let results = with_fatal_launch(launch).unwrap();
        if results == reference {
            // A fault that was swallowed would look the same, but later ones would show.
            assert!(
                [1, 2, 7].iter().all(|more| with_fatal_launch(launch + more).unwrap() == reference)
            );
            break;
        }
        for (name, result) in &results {
            // After a step that was skipped, a result is that of the step before.
            let fits = |known: &str| known.split(',').next() == name.split(',').next();
            let is_right = match result {
                Ok(_) => reference.iter().any(|(known, bits)| fits(known) && bits == result),
                // NCCL may be the first to meet the lost context.
                Err(text) => {
                    let causes = ["illegal memory access", "NCCL's"];
                    let is_fatal =
                        text.starts_with("DeviceLost:") || text.starts_with("Collective:");
                    is_fatal && causes.iter().any(|cause| text.contains(cause))
                }
            };
            assert!(is_right, "with launch {launch} fatal, {name} is {result:?}");
        }
        strikes += 1;
    }
    eprintln!("a fatal launch at {strikes} positions");
    assert!(strikes >= 8);
}
