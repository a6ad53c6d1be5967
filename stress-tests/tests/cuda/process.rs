//! Gives each test a process of its own, on real GPUs or on the double.
//!
//! The driver is chosen when a process starts, and a fatal error lasts until it ends. So a test runs
//! this binary again with its own name, and its body runs there.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cantus::Device;

const RUN_ON_DOUBLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda-double/run");
const IS_CHILD: &str = "CANTUS_TEST_CHILD";
const BODY_RETURNED: &str = "the test's body has returned";
const PATIENCE: Duration = Duration::from_secs(300);

/// Environment variables for the test's process.
type Settings<'a> = &'a [(&'a str, &'a str)];

/// Runs `body` with the first GPU, real or not.
pub fn on_gpu(body: impl FnOnce(&Device)) {
    on_gpu_with(&[], || body(&Device::cuda(0).unwrap()));
}

/// Runs `body` with two GPUs, real or not.
pub fn on_two_gpus(settings: Settings<'_>, body: impl FnOnce(&Device, &Device)) {
    on_gpu_with(settings, || match Device::cuda(1) {
        Ok(second) => body(&Device::cuda(0).unwrap(), &second),
        Err(_) if wants_real_gpus() && Device::cuda(0).is_ok() => skip("it needs two GPUs"),
        Err(error) => panic!("{error}"),
    });
}

/// Runs `body` where there is a driver, real or not.
pub fn on_gpu_with(settings: Settings<'_>, body: impl FnOnce()) {
    if wants_real_gpus() { on_this_machine(settings, body) } else { on_double(settings, body) }
}

/// Runs `body` on the double, for what a real GPU cannot be made to do.
pub fn on_double(settings: Settings<'_>, body: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        on_this_machine(settings, body);
    } else if let Some(mut command) = double() {
        rerun(command.arg(env::current_exe().unwrap()).envs(settings.iter().copied()));
    }
}

/// Runs `body` with the first GPU of the double, which keeps a log for [`events`].
pub fn on_logged_double(settings: Settings<'_>, body: impl FnOnce(&Device)) {
    let log = own_path().with_extension("log");
    let settings = [settings, &[("CUDA_DOUBLE_LOG", log.to_str().unwrap())]].concat();
    on_double(&settings, || body(&Device::cuda(0).unwrap()));
    let _ = fs::remove_file(log);
}

/// The lines that the double logs for `work`.
pub fn events(gpu: &Device, work: impl FnOnce()) -> Vec<String> {
    let log = env::var("CUDA_DOUBLE_LOG").unwrap();
    gpu.synchronize().unwrap();
    fs::write(&log, "").unwrap();
    work();
    gpu.synchronize().unwrap();
    fs::read_to_string(log).unwrap().lines().map(str::to_owned).collect()
}

/// How many of `events` are of this kind.
pub fn count(events: &[String], kind: &str) -> usize {
    events.iter().filter(|line| line.starts_with(kind)).count()
}

/// What this test writes to stderr when it runs once more, in a process of its own. In that process
/// this gives `None`.
pub fn stderr_of_repeat() -> Option<String> {
    if env::var_os("CANTUS_TEST_REPEAT").is_some() {
        return None;
    }
    let mut again = Command::new(env::current_exe().unwrap());
    let output = again.args(env::args().skip(1)).env("CANTUS_TEST_REPEAT", "1").output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{stderr}");
    Some(stderr)
}

/// Runs `body` in a process of its own, which must print one warning, with all of `words`.
pub fn warns_once(words: &[&str], body: impl FnOnce()) {
    let Some(stderr) = stderr_of_repeat() else { return body() };
    assert_eq!(stderr.matches("cantus: warning").count(), 1, "{stderr}");
    assert!(words.iter().all(|words| stderr.contains(words)), "{stderr} lacks one of {words:?}");
}

/// Runs `body` on a copy of the double's libraries, in a folder that `change` has worked on. The
/// cache of kernels is `cache` there. Each call in a test has a new process, and its own `step`.
pub fn on_changed_double(
    step: &str,
    settings: Settings<'_>,
    change: impl FnOnce(&Path),
    body: impl FnOnce(),
) {
    if let Ok(current) = env::var("CANTUS_TEST_STEP") {
        if current == step {
            on_this_machine(&[], body);
        }
        return;
    }
    let Some(mut command) = double() else { return };
    let home = command.args(["printenv", "CUDA_HOME"]).output().unwrap().stdout;
    let (built, root) = (Path::new(str::from_utf8(&home).unwrap().trim()).join("lib"), own_path());
    let (libraries, _) = (root.join("lib"), fs::remove_dir_all(&root));
    fs::create_dir_all(&libraries).unwrap();
    for file in fs::read_dir(built).unwrap().map(Result::unwrap) {
        // Two names of one library would be two libraries.
        if !file.file_type().unwrap().is_symlink() {
            fs::copy(file.path(), libraries.join(file.file_name())).unwrap();
        }
    }
    change(&root);
    let mut command = Command::new(env::current_exe().unwrap());
    command.env("CANTUS_TEST_STEP", step).env("LD_LIBRARY_PATH", libraries).env("CUDA_HOME", &root);
    command.env_remove("VIRTUAL_ENV").env_remove("CONDA_PREFIX").env_remove("CUDA_PATH");
    rerun(command.env("CANTUS_CACHE_DIR", root.join("cache")).envs(settings.iter().copied()));
    fs::remove_dir_all(root).unwrap();
}

/// A path that no other test uses.
fn own_path() -> PathBuf {
    let name = format!("cantus-{}-{}", std::process::id(), test_name().replace("::", "-"));
    env::temp_dir().join(name)
}

/// Runs `body` with whatever driver the machine has.
pub fn on_this_machine(settings: Settings<'_>, body: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        body();
        println!("{BODY_RETURNED}");
    } else {
        rerun(Command::new(env::current_exe().unwrap()).envs(settings.iter().copied()));
    }
}

/// Says that the test has checked nothing, past the capture of its output.
pub fn skip(reason: &str) {
    let line = format!("skipped {}: {reason}\n", test_name());
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether `CANTUS_TEST_GPU` is set.
pub fn wants_real_gpus() -> bool {
    env::var_os("CANTUS_TEST_GPU").is_some_and(|value| value != "0")
}

fn test_name() -> String {
    thread::current().name().expect("a test's thread has its name").to_owned()
}

/// The command that runs its arguments on the double.
pub fn double() -> Option<Command> {
    if wants_real_gpus() {
        skip("it needs the test double, and CANTUS_TEST_GPU is set");
        return None;
    }
    if Command::new("g++").arg("--version").output().is_err() {
        let reason = "the test double of the CUDA driver needs g++";
        assert!(env::var_os("CANTUS_REQUIRE_CUDA_TOOLS").is_none(), "{reason}");
        skip(reason);
        return None;
    }
    Some(Command::new(RUN_ON_DOUBLE))
}

fn rerun(command: &mut Command) {
    command.args([&test_name(), "--exact", "--include-ignored", "--nocapture"]).env(IS_CHILD, "1");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let effort = env::var("CANTUS_STRESS").ok().and_then(|times| times.parse().ok()).unwrap_or(1);
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait().unwrap() {
            break status;
        }
        if started.elapsed() > PATIENCE * effort.max(1) {
            child.kill().unwrap();
        }
        thread::sleep(Duration::from_millis(10));
    };
    let mut output = String::new();
    child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert!(status.success(), "its process ended with {status} after {:?}", started.elapsed());
    assert!(output.contains(BODY_RETURNED), "its process ran no test: {output}");
}
