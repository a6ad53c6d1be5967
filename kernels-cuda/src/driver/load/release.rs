//! Which major releases of CUDA a GPU can use.

use std::sync::OnceLock;

use super::{Missing, driver};

/// Those that work, newest first.
pub const MAJORS: [u32; 2] = [13, 12];
/// CUDA 13 has dropped the architectures before this.
const OLDEST_IN_13: u32 = 75;

/// The newest major release that serves. Older ones do too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Release(u32);

impl Release {
    /// A driver cannot run what a later major release has compiled.
    pub fn of_driver() -> Self {
        let version = driver().ok().and_then(|found| found.version);
        Self(version.map_or(MAJORS[0], |(major, _)| major.min(MAJORS[0])))
    }

    /// For a GPU of this compute capability.
    pub fn for_arch(arch: u32) -> Self {
        if arch < OLDEST_IN_13 { Self(12) } else { Self::of_driver() }
    }

    pub fn major(self) -> u32 {
        self.0
    }

    pub fn accepts(self, major: u32) -> bool {
        MAJORS.contains(&major) && major <= self.0
    }
}

/// How to install the library that has these packages, for CUDA `major`.
pub fn advice(major: u32, wheel: &str, conda: &str) -> String {
    let wheel = if major == 12 { format!("{wheel}-cu12") } else { format!("'{wheel}=={major}.*'") };
    format!(
        "run `pip install {wheel}` in an active virtualenv or `conda install {conda} \
         cuda-version={major}`, or set CUDA_HOME to a CUDA {major} toolkit"
    )
}

/// A library that is looked for once for each release.
pub struct ByRelease<T>([OnceLock<Result<T, Missing>>; MAJORS.len()]);

impl<T> ByRelease<T> {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; MAJORS.len()])
    }

    pub fn get(
        &self,
        release: Release,
        find: fn(Release) -> Result<T, Missing>,
    ) -> Result<&T, Missing> {
        let found = self.0[(MAJORS[0] - release.0) as usize].get_or_init(|| find(release));
        found.as_ref().map_err(Missing::clone)
    }
}
