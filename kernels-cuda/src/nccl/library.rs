//! NCCL's entry points. cudarc's own bindings never find the copy that `pip` installs.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use cantus_runtime::{DType, Error, Result, bail, ensure, error};
use libloading::Library;

use crate::driver::load;

const FILE: &str = "libnccl.so.2";
const ADVICE: &str = "run `pip install nvidia-nccl-cu13` (or `-cu12`) in an active virtualenv, or \
                      `conda install nccl`; without it, GPUs exchange data by plain copies";

/// `ncclSum`.
pub const SUM: c_int = 0;

/// An `ncclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Comm(pub usize);

/// An `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

type Stream = *mut c_void;

/// Addresses on a GPU are passed as `usize`.
pub struct Nccl {
    /// The file and the release, for people.
    pub found: String,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    pub unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    pub init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> c_int,
    pub init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    pub abort: unsafe extern "C" fn(Comm) -> c_int,
    pub group_start: unsafe extern "C" fn() -> c_int,
    pub group_end: unsafe extern "C" fn() -> c_int,
    pub all_reduce: unsafe extern "C" fn(usize, usize, usize, c_int, c_int, Comm, Stream) -> c_int,
    pub broadcast: unsafe extern "C" fn(usize, usize, usize, c_int, c_int, Comm, Stream) -> c_int,
    pub all_gather: unsafe extern "C" fn(usize, usize, usize, c_int, Comm, Stream) -> c_int,
    pub reduce_scatter:
        unsafe extern "C" fn(usize, usize, usize, c_int, c_int, Comm, Stream) -> c_int,
}

/// NCCL, which is loaded at the first call and never unloaded.
pub fn nccl() -> Result<&'static Nccl> {
    static LOADED: LazyLock<Result<Nccl>> = LazyLock::new(open);
    LOADED.as_ref().map_err(Error::clone)
}

fn open() -> Result<Nccl> {
    let is_off = std::env::var_os("CANTUS_NCCL").is_some_and(|value| value == "0");
    ensure!(!is_off, Device, "NCCL is turned off by CANTUS_NCCL=0");
    // SAFETY: this runs the initialisers of one of NVIDIA's libraries, which need nothing of us.
    let try_open = |path: PathBuf| Some((unsafe { Library::new(&path) }.ok()?, path));
    let Some((library, path)) = load::candidates(FILE).into_iter().find_map(try_open) else {
        bail!(Device, "NCCL ({FILE}) was not found, or cannot be loaded; {ADVICE}")
    };
    let (library, path): (&'static Library, _) = (Box::leak(Box::new(library)), path.display());
    macro_rules! symbol {
        ($name:literal) => {
            // SAFETY: the type that receives it is its signature in `nccl.h`.
            *unsafe { library.get($name) }
                .map_err(|_| error!(Device, "NCCL, {path}, has no `{}`; {ADVICE}", $name))?
        };
    }
    let get_version: unsafe extern "C" fn(*mut c_int) -> c_int = symbol!("ncclGetVersion");
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { get_version(&mut version) };
    let file = load::Found { path: load::file_of(get_version as *const _), version: None };
    Ok(Nccl {
        found: format!("{file} ({}.{})", version / 10_000, version / 100 % 100),
        error_string: symbol!("ncclGetErrorString"),
        unique_id: symbol!("ncclGetUniqueId"),
        init_all: symbol!("ncclCommInitAll"),
        init_rank: symbol!("ncclCommInitRank"),
        abort: symbol!("ncclCommAbort"),
        group_start: symbol!("ncclGroupStart"),
        group_end: symbol!("ncclGroupEnd"),
        all_reduce: symbol!("ncclAllReduce"),
        broadcast: symbol!("ncclBroadcast"),
        all_gather: symbol!("ncclAllGather"),
        reduce_scatter: symbol!("ncclReduceScatter"),
    })
}

impl Nccl {
    /// Turns the result of NCCL's attempt to do `what` into ours.
    pub fn check(&self, what: &str, result: c_int) -> Result<()> {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static C string for any number.
        let text = unsafe { CStr::from_ptr((self.error_string)(result)) }.to_string_lossy();
        bail!(Collective, "NCCL's {what} failed with error {result}: {text}")
    }
}

/// The `ncclDataType_t` and count in which `count` elements travel. What is not summed goes as bytes.
pub fn elements(dtype: DType, count: usize) -> (c_int, usize) {
    match dtype {
        DType::I64 => (4, count),
        DType::F32 => (7, count),
        DType::F64 => (8, count),
        other => (1, count * other.size()),
    }
}
