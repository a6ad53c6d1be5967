//! Kills a run again and again, for the tests of this example and of `gpt`.
//!
//! The victim is this test binary, started again with the name of the test that is running.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cantus::io::Archive;
use cantus::prelude::*;

const ARGUMENTS: &str = "CANTUS_TEST_ARGUMENTS";
const KILLS: usize = 6;

/// Runs the example, and gives its stdout or its error.
type Example = fn(&[&str]) -> Result<String, String>;

/// Dropping it kills it, so that a failed test leaves no process behind.
struct Victim(Child);

impl Drop for Victim {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

/// In a victim, runs the example and does not return. Call it before the test makes any files.
pub fn play_the_victim(example: Example) {
    if let Ok(arguments) = env::var(ARGUMENTS) {
        example(&Vec::from_iter(arguments.lines())).unwrap();
        std::process::exit(0);
    }
}

fn saved_step(checkpoint: &Path) -> Option<i64> {
    let read = || Archive::open(checkpoint)?.tensor("schedule/position", &Device::cpu(0))?.item();
    checkpoint.exists().then(|| read().unwrap())
}

/// Kills a run with these arguments at seeded moments, and then lets it finish. Its checkpoint and
/// stdout must be those of an unbroken run. Returns those steps from which it had to resume.
pub fn assert_survives_kills(example: Example, arguments: &[&str]) -> Vec<i64> {
    let folder = tempfile::tempdir().unwrap();
    let [unbroken, broken] = ["unbroken", "broken"].map(|name| folder.path().join(name));
    let [whole_run, killed_run] = [&unbroken, &broken].map(|path| {
        [arguments, &["--checkpoint", path.to_str().unwrap(), "--checkpoint-every", "2"]].concat()
    });
    let expected = example(&whole_run).unwrap();

    let (mut stops, mut latest) = (Vec::new(), None);
    let delays = Tensor::rand(KILLS, (&Device::cpu(0), &Generator::new(5)));
    for delay in delays.to_vec::<f32>().unwrap() {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact"]);
        command.env(ARGUMENTS, killed_run.join("\n")).stdout(Stdio::null());
        let mut victim = Victim(command.spawn().unwrap());

        // Two new checkpoints tell how long it takes from one to the next on this machine. The kill
        // falls somewhere in the next such period: in a step, or in a save.
        let (start, mut seen) = (Instant::now(), Vec::new());
        while seen.len() < 2 && victim.0.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < Duration::from_secs(120), "the run makes no progress");
            let step = saved_step(&broken);
            assert!(step >= latest, "the run went back from step {latest:?} to {step:?}");
            seen.extend((step > latest).then(Instant::now));
            latest = step;
            thread::sleep(Duration::from_millis(1));
        }
        if let [first, second] = seen[..] {
            thread::sleep((second - first).mul_f32(delay));
        }
        assert!(victim.0.try_wait().unwrap().is_none_or(|status| status.success()));
        drop(victim);
        latest = saved_step(&broken);
        stops.extend(latest.filter(|_| latest < saved_step(&unbroken)));
    }
    assert!(stops.len() >= 3, "too few kills came before the end: {stops:?}");

    assert_eq!(example(&killed_run).unwrap(), expected);
    let is_same = fs::read(&broken).unwrap() == fs::read(&unbroken).unwrap();
    assert!(is_same, "the checkpoints differ after stops at steps {stops:?}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2, "a partial file is left");
    stops
}
