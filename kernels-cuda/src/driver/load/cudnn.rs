//! Finding cuDNN 9, and its entry points.
//!
//! `libcudnn` only forwards calls to its sub-libraries, and may end the process if one is missing. So
//! those are opened before any call. Statuses are plain integers, since each release adds some.

use std::ffi::{c_char, c_void};
use std::fmt;
use std::path::Path;
use std::sync::LazyLock;

use cantus_runtime::{Error, Result, ensure, error};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind,
};
use libloading::Library;

use super::{Found, MAJORS, Wanted, find, majors, preload};

const LIBRARY: &str = "libcudnn.so.9";
/// The sub-libraries behind the graph API, each after those that it links to.
const PARTS: [&str; 4] = ["graph", "engines_precompiled", "engines_runtime_compiled", "heuristic"];
/// Some engines also open these, by name.
const OTHER_PARTS: [&str; 2] = ["ops", "cnn"];

/// A handle or a descriptor.
pub type Raw = *mut c_void;

macro_rules! entry_points {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        /// A verified cuDNN.
        pub struct Api {
            found: Found,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        const SYMBOLS: &[&str] = &[$($symbol),*];

        fn bind(library: &'static Library, found: Found) -> Result<Api, libloading::Error> {
            // SAFETY: the signatures are those of `cudnn_graph.h`, and the library is never closed.
            unsafe { Ok(Api { found, $($field: *library.get($symbol)?,)* }) }
        }
    };
}

entry_points! {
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

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it has no arguments, and needs no GPU.
        let version = unsafe { (self.version)() };
        write!(f, "{}, version {}.{}", self.found, version / 10_000, version % 10_000 / 100)
    }
}

/// cuDNN.
pub fn api() -> Result<&'static Api> {
    static FOUND: LazyLock<Result<Api>> = LazyLock::new(find_api);
    FOUND.as_ref().map_err(Error::clone)
}

fn find_api() -> Result<Api> {
    let major = majors().next().unwrap_or(MAJORS[0]);
    let advice = format!(
        "run `pip install 'nvidia-cudnn-cu{major}==9.*'` in an active virtualenv or `conda install \
         cudnn=9 cuda-version={major}`"
    );
    let path = find(&Wanted {
        title: "cuDNN 9 (libcudnn)",
        files: vec![vec![LIBRARY.to_owned()]],
        advice: advice.clone(),
        symbols: SYMBOLS,
        is_present: || preload(Path::new(LIBRARY)).is_ok(),
        // SAFETY: the library is loaded already, so no code of it runs.
        open: || Box::leak(Box::new(unsafe { Library::new(LIBRARY) }.expect("it is present"))),
    })?;
    let open_part = |part: &str| {
        let file = format!("libcudnn_{part}.so.9");
        let beside = path.as_ref().map(|path| path.with_file_name(&file));
        preload(&beside.filter(|path| path.exists()).unwrap_or(file.into()))
    };
    PARTS.into_iter().try_for_each(open_part).map_err(|reason| {
        error!(Device, "a part of cuDNN cannot be loaded ({reason}); {advice}")
    })?;
    OTHER_PARTS.into_iter().for_each(|part| drop(open_part(part)));
    // SAFETY: as above.
    let library = unsafe { Library::new(LIBRARY) }.map(|library| &*Box::leak(Box::new(library)));
    let api = library.and_then(|library| bind(library, Found { path, version: None }));
    let mut api = api.map_err(|reason| error!(Device, "cuDNN is unusable ({reason}); {advice}"))?;
    // SAFETY: it has no arguments, and needs no GPU.
    let cuda = unsafe { (api.cuda_version)() } as u32;
    api.found.version = Some((cuda / 1000, cuda % 1000 / 10));
    ensure!(
        majors().any(|usable| usable == cuda / 1000),
        Device,
        "cuDNN at {} is older than CUDA 12 or newer than the driver; {advice}",
        api.found
    );
    Ok(api)
}
