//! Joins the processes that `mpirun` or `srun` has started. This crate is internal and changes without
//! notice; use `cantus`.
//!
//! It is to the runtime's collectives what a back end is to its ops: the runtime knows no MPI.

mod launcher;
#[cfg(feature = "mpi")]
mod transport;

use std::sync::LazyLock;
use std::time::Duration;

use cantus_runtime::collective::{Ranks, set_timeout};
use cantus_runtime::{Result, error};

use launcher::Launch;

/// The ranks of this process, or `None` if it is alone. The first call waits for the others.
pub fn join() -> Result<Option<&'static Ranks>> {
    static JOINED: LazyLock<Result<Option<&'static Ranks>>> = LazyLock::new(|| {
        read_timeout()?;
        Launch::of_process().map_or(Ok(None), start)
    });
    JOINED.clone()
}

fn read_timeout() -> Result<()> {
    let Some(text) = std::env::var_os("CANTUS_TIMEOUT") else { return Ok(()) };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok()).filter(|&s| s > 0.0);
    let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.map(set_timeout).ok_or_else(|| {
        error!(Argument, "CANTUS_TIMEOUT must be a positive number of seconds, not {text:?}")
    })
}

#[cfg(feature = "mpi")]
use transport::start;

/// Rank 0 of a job of unknown size may be alone. If it is not, the others fail, which ends the job.
#[cfg(not(feature = "mpi"))]
fn start(launch: Launch) -> Result<Option<&'static Ranks>> {
    cantus_runtime::ensure!(
        !launch.has_others(),
        Collective,
        "{launch}, but Cantus was built without its `mpi` feature, so each process would train \
         alone; build with `--features cantus/mpi`"
    );
    Ok(None)
}
