//! What the machine has, and what of it cannot be used.
//!
//! To have no GPU, or not to install an optional library, is a choice and passes in silence. What is
//! there and does not work gets one line on stderr, since the program goes on more slowly without it.

use std::collections::BTreeSet;
use std::io::Write as _;
use std::sync::LazyLock;

use cantus_runtime::{Error, Result};
use dashmap::{DashMap, DashSet};

use crate::driver::architectures;
use crate::driver::load::{self, Missing, Release};

/// The libraries that a GPU has done without, and why.
static UNUSED: LazyLock<DashMap<(&str, Release), Error>> = LazyLock::new(DashMap::new);

/// Says on stderr what follows from `cause`, unless it has been named before.
pub fn warn(effect: &str, cause: &Error) {
    static SAID: LazyLock<DashSet<String>> = LazyLock::new(DashSet::new);
    if SAID.insert(cause.to_string()) {
        let _ = writeln!(std::io::stderr(), "cantus: warning: {effect}: {cause}");
    }
}

/// How many GPUs the driver shows.
pub fn count() -> usize {
    unless_missing("no GPU is used", architectures()).map_or(0, |all| all.len())
}

/// `found`, with a warning of `effect` if it is installed but does not work.
pub fn unless_missing<T>(effect: &str, found: Result<T, Missing>) -> Option<T> {
    found
        .inspect_err(|missing| {
            if missing.is_installed {
                warn(effect, &missing.error)
            }
        })
        .ok()
}

/// The handle of the library `name`, whose work Cantus's own kernels can do.
pub fn optional<T>(name: &'static str, release: Release, started: Result<T, Missing>) -> Option<T> {
    if let Err(missing) = &started {
        UNUSED.insert((name, release), missing.error.clone());
    }
    unless_missing(&format!("slower kernels take the place of {name}"), started)
}

/// Each library's name, and where it was found or why it is not used. A name repeats if the GPUs
/// differ in that.
pub fn libraries() -> Vec<(&'static str, Result<String>)> {
    fn place(found: Result<impl ToString, Missing>) -> Result<String> {
        Ok(found?.to_string())
    }
    let (driver, architectures) = match architectures() {
        Err(missing) if missing.is_installed => (Err(missing), Vec::new()),
        others => (load::driver(), others.unwrap_or_default()),
    };
    let mut releases = BTreeSet::from_iter(architectures.into_iter().map(Release::for_arch));
    if releases.is_empty() {
        releases.insert(Release::of_driver());
    }
    let mut all = vec![("driver", place(driver))];
    let mut list = |name: &'static str, find: fn(Release) -> Result<String>| {
        for &release in releases.iter().rev() {
            let unused = UNUSED.get(&(name, release)).map(|error| error.clone());
            all.push((name, unused.map_or_else(|| find(release), Err)));
        }
    };
    list("NVRTC", |release| place(load::nvrtc::api(release).map(|api| &api.found)));
    list("cuBLAS", |release| place(load::cublas::api(release).map(|api| &api.found)));
    list("cuDNN", |release| place(load::cudnn::api(release)));
    all.push(("NCCL", place(crate::nccl::library())));
    all.dedup_by_key(|(name, found)| (*name, found.clone().map_err(|error| error.to_string())));
    all
}
