//! What the machine has, and what of it cannot be used.

use std::sync::LazyLock;

use cantus_runtime::{Error, Result, sort_by};
use dashmap::DashMap;

use crate::driver::architectures;
use crate::driver::load::{self, Missing, Release};
use crate::warning::unless_missing;

/// The libraries that a GPU has done without, and why.
static UNUSED: LazyLock<DashMap<(&str, Release), Error>> = LazyLock::new(DashMap::new);

/// How many GPUs the driver shows.
pub fn count() -> usize {
    unless_missing("no GPU is used", architectures()).map_or(0, |all| all.len())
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
    let mut releases = Vec::from_iter(architectures.into_iter().map(Release::for_arch));
    sort_by(&mut releases, Ord::cmp);
    releases.dedup();
    if releases.is_empty() {
        releases.push(Release::of_driver());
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
    list("cuSOLVER", |release| place(load::cusolver::api(release)));
    list("cuFFT", |release| place(load::cufft::api(release).map(|api| &api.found)));
    all.push(("NCCL", place(crate::nccl::library())));
    all.dedup_by_key(|(name, found)| (*name, found.clone().map_err(|error| error.to_string())));
    all
}
