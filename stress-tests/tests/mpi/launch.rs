//! Runs a test's body on several ranks: `mpirun` starts this binary again with the test's name.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use cantus::World;

const RUN_ON_DOUBLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda-double/run");
const FOLDER: &str = "CANTUS_TEST_FOLDER";
const SIZE: &str = "CANTUS_TEST_SIZE";
const BODY_RETURNED: &str = "the test's body has returned";
const MPIRUN: &str = "mpirun --allow-run-as-root -H localhost:4 --bind-to none --timeout 240 \
                      --mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1 \
                      --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo";

/// How the ranks are started, and how they should end.
#[derive(Default)]
pub struct Launch<'a> {
    pub sizes: &'a [usize],
    pub on_double: bool,
    pub settings: &'a [(&'a str, &'a str)],
    /// Variables that `mpirun` sets, and the ranks do not see.
    pub hidden: &'a [&'a str],
    /// If set, the job must fail. Either way it must print this.
    pub fails: bool,
    pub prints: &'a str,
}

impl Launch<'_> {
    pub fn run(&self, body: impl FnOnce(World)) {
        if env::var_os(FOLDER).is_some() {
            body(World::current().unwrap());
            return println!("{BODY_RETURNED}");
        }
        for size in self.sizes {
            let (folder, test) = (tempfile::tempdir().unwrap(), thread::current());
            let log = File::create(folder.path().join("output")).unwrap();
            let status = Command::new(if self.on_double { RUN_ON_DOUBLE } else { "env" })
                .args(MPIRUN.split(' '))
                .args(["-n", &size.to_string()])
                .arg("env")
                .args(self.hidden.iter().flat_map(|name| ["-u", name]))
                .arg(env::current_exe().unwrap())
                .args([test.name().unwrap(), "--exact", "--nocapture"])
                .envs([(FOLDER, folder.path()), ("TMPDIR", folder.path())])
                .env("NCCL_DOUBLE_LOG", folder.path().join("nccl"))
                .env("CANTUS_THREADS", "1")
                .env(SIZE, size.to_string())
                .envs(self.settings.iter().copied())
                .stderr(log.try_clone().unwrap())
                .stdout(log)
                .status()
                .unwrap();
            let output = fs::read_to_string(folder.path().join("output")).unwrap();
            let is_whole = output.matches(BODY_RETURNED).count() == *size;
            let ended_well =
                if self.fails { !status.success() } else { status.success() && is_whole };
            let in_time = !output.contains("time limit for job execution");
            assert!(
                ended_well && in_time && output.contains(self.prints),
                "{size} ranks ended with {status}:\n{output}"
            );
        }
    }
}

/// Runs `body` on each of these numbers of ranks.
pub fn on_ranks(sizes: &[usize], body: impl FnOnce(World)) {
    Launch { sizes, ..Launch::default() }.run(body);
}

/// A folder that the ranks share.
pub fn folder() -> PathBuf {
    env::var_os(FOLDER).unwrap().into()
}

#[test]
fn mpi_counts_the_ranks_of_a_launcher_that_speaks_only_pmix() {
    Launch { sizes: &[1, 2], hidden: &["OMPI_COMM_WORLD_SIZE"], ..Launch::default() }.run(
        |world| {
            let count = world.all_reduce(&cantus::Tensor::from(1)).item::<i32>().unwrap();
            assert_eq!(count.to_string(), env::var(SIZE).unwrap());
        },
    );
}
