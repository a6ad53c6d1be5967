//! Joins the processes that `mpirun` or `srun` has started. This crate is internal and changes without
//! notice; use `cantus`.
//!
//! It is to the runtime's collectives what a back end is to its ops: the runtime knows no MPI.

#[cfg(feature = "mpi")]
mod transport;

use std::sync::LazyLock;
use std::time::Duration;

use cantus_runtime::collective::{Ranks, set_timeout};
use cantus_runtime::{Result, error};

/// The variables in which Open MPI, MPICH and its kin, and `srun` give the number of processes. Slurm's
/// `SLURM_NTASKS` will not do, since a program that a batch script runs alone has it too.
const SIZES: [&str; 4] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// The ranks of this process, or `None` if it is alone. The first call waits for the others.
pub fn join() -> Result<Option<&'static Ranks>> {
    static JOINED: LazyLock<Result<Option<&'static Ranks>>> = LazyLock::new(|| {
        read_timeout()?;
        let size = |name| Some((name, std::env::var(name).ok()?.parse::<usize>().ok()?));
        match SIZES.into_iter().find_map(size) {
            Some((variable, size @ 2..)) => start(variable, size).map(Some),
            _ => Ok(None),
        }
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

#[cfg(not(feature = "mpi"))]
fn start(variable: &str, size: usize) -> Result<&'static Ranks> {
    Err(error!(
        Collective,
        "this is one of {size} processes, says {variable}, but Cantus was built without its `mpi` \
         feature, so each would train alone; build with `--features cantus/mpi`"
    ))
}
