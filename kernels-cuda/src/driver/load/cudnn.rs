//! Finding cuDNN 9, and its entry points.
//!
//! `libcudnn` only forwards calls to its sub-libraries, and may end the process if one is missing, or
//! if cuBLASLt is. So those are opened first. Statuses are plain integers, since each release adds some.

use std::ffi::{c_char, c_void};
use std::fmt;
use std::path::PathBuf;

use cantus_runtime::Result;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind,
};

use super::release::ByRelease;
use super::search::load;
use super::{Missing, Release, Wanted, cublas, entry_points, nvrtc};

const LIBRARY: &str = "libcudnn.so.9";
/// The sub-libraries behind the graph API, each after those that it links to.
const PARTS: [&str; 4] = ["graph", "engines_precompiled", "engines_runtime_compiled", "heuristic"];
/// Some engines also open these, by name.
const OTHER_PARTS: [&str; 2] = ["ops", "cnn"];
/// Where cuDNN's own search finds cuBLASLt and NVRTC, from its folder.
const NEIGHBOURS: [&str; 4] = [".", "../../cublas/lib", "../../cuda_nvrtc/lib", "../../cu13/lib"];

/// A handle or a descriptor.
pub type Raw = *mut c_void;

entry_points! {
    /// A verified cuDNN.
    Api:
    version = "cudnnGetVersion"() -> usize;
    cuda_version = "cudnnGetCudartVersion"() -> usize;
    last_error = "cudnnGetLastErrorString"(*mut c_char, usize) -> ();
    create = "cudnnCreate"(*mut Raw) -> i32;
    set_stream = "cudnnSetStream"(Raw, Raw) -> i32;
    create_descriptor = "cudnnBackendCreateDescriptor"(Kind, *mut Raw) -> i32;
    destroy_descriptor = "cudnnBackendDestroyDescriptor"(Raw) -> i32;
    set = "cudnnBackendSetAttribute"(Raw, Name, Type, i64, *const c_void) -> i32;
    get = "cudnnBackendGetAttribute"(Raw, Name, Type, i64, *mut i64, *mut c_void) -> i32;
    finalize = "cudnnBackendFinalize"(Raw) -> i32;
    execute = "cudnnBackendExecute"(Raw, Raw, Raw) -> i32;
}

impl Api {
    /// Loads the NVRTC of cuDNN's own release. Without it cuDNN has no plans for attention.
    pub fn load_compiler(&self) -> Result<()> {
        let major = self.found.version.map_or(0, |(major, _)| major);
        nvrtc::preload(major, &self.neighbours())
            .map_err(|missing| missing.error.prefixed(&format!("it needs NVRTC {major}: ")))
    }

    fn neighbours(&self) -> Vec<PathBuf> {
        let paths = self.found.path.iter();
        paths.flat_map(|path| NEIGHBOURS.map(|name| path.with_file_name(name))).collect()
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it has no arguments, and needs no GPU.
        let version = unsafe { (self.version)() };
        write!(f, "{}, version {}.{}", self.found, version / 10_000, version % 10_000 / 100)?;
        self.load_compiler().or_else(|cause| write!(f, "; not for attention, since {cause}"))
    }
}

/// cuDNN, if it serves GPUs of this release.
pub fn api(release: Release) -> Result<&'static Api, Missing> {
    static FOUND: ByRelease<Api> = ByRelease::new();
    FOUND.get(release, find)
}

fn find(release: Release) -> Result<Api, Missing> {
    let major = release.major();
    let advice = format!(
        "run `pip install 'nvidia-cudnn-cu{major}==9.*'` in an active virtualenv or `conda install \
         cudnn=9 cuda-version={major}`"
    );
    let wanted = Wanted { title: "cuDNN 9 (libcudnn)", advice };
    let mut api = Api::bind(&wanted.open(LIBRARY, &[])?)?;
    let path = api.found.path.clone();
    let beside = |name: &str| path.as_ref().map(|path| path.with_file_name(name));
    let open_part = |part: &str| {
        let file = format!("libcudnn_{part}.so.9");
        load(&beside(&file).filter(|path| path.exists()).unwrap_or(file.into())).map(drop)
    };
    PARTS.into_iter().try_for_each(open_part).map_err(|reason| {
        wanted.unusable(format_args!("has a part that cannot be loaded ({reason})"))
    })?;
    OTHER_PARTS.into_iter().for_each(|part| drop(open_part(part)));
    // SAFETY: it has no arguments, and needs no GPU.
    let cuda = unsafe { (api.cuda_version)() } as u32;
    let major = cuda / 1000;
    api.found.version = Some((major, cuda % 1000 / 10));
    if !release.accepts(major) {
        return Err(wanted.unsuited(&api.found, release));
    }
    let file = format!("libcublasLt.so.{major}");
    let needed = Wanted { title: "cuBLASLt", advice: cublas::advice(major) };
    needed.open(&file, &api.neighbours()).map_err(|missing| {
        Missing::unusable(missing.error.prefixed(&format!("cuDNN at {} needs {file}: ", api.found)))
    })?;
    Ok(api)
}
