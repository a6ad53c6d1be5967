//! Where a library is looked for: under the roots that the environment names, on the loader's path,
//! and where toolkits are installed. The first copy that loads is the one.

use std::ffi::c_void;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use cantus_runtime::{Error, error, sort_by};
use libloading::Library;

/// Where toolkits are installed without the loader being told.
const SYSTEM_ROOTS: [&str; 2] = ["/usr/local/cuda", "/opt/cuda"];

/// A library that has all the entry points we call.
#[derive(Clone, Debug)]
pub struct Found {
    /// The file, where the system can tell.
    pub path: Option<PathBuf>,
    /// The major and minor CUDA version, where the library was asked.
    pub version: Option<(u32, u32)>,
}

impl Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{}", path.display())?,
            None => f.write_str("on the system's search path")?,
        }
        self.version.map_or(Ok(()), |(major, minor)| write!(f, " (CUDA {major}.{minor})"))
    }
}

/// Why a library is not used.
#[derive(Clone, Debug)]
pub struct Missing {
    pub error: Error,
    /// Whether it is there, so that the user expects it to work.
    pub is_installed: bool,
}

impl Missing {
    pub fn absent(error: Error) -> Self {
        Self { error, is_installed: false }
    }

    pub fn unusable(error: Error) -> Self {
        Self { error, is_installed: true }
    }
}

impl From<Missing> for Error {
    fn from(missing: Missing) -> Self {
        missing.error
    }
}

/// A library as errors speak of it.
pub struct Wanted {
    pub title: &'static str,
    /// How to install it.
    pub advice: String,
}

/// A library that is loaded, and not yet verified.
pub struct Opened<'a> {
    wanted: &'a Wanted,
    pub(super) library: &'static Library,
    pub(super) file: PathBuf,
}

impl Wanted {
    /// Opens `file`, for which the folders `also` are searched last.
    pub fn open(&self, file: &str, also: &[PathBuf]) -> Result<Opened<'_>, Missing> {
        self.open_any(&[vec![file.to_owned()]], also)
    }

    pub fn unusable(&self, flaw: impl Display) -> Missing {
        Missing::unusable(error!(Device, "{} {flaw}; {}", self.title, self.advice))
    }

    pub(super) fn open_any(
        &self,
        versions: &[Vec<String>],
        also: &[PathBuf],
    ) -> Result<Opened<'_>, Missing> {
        let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(std::env::var_os);
        let named = named.into_iter().flatten().filter(|root| !root.is_empty());
        let named = named.flat_map(|root| folders(root.as_ref()));
        let system = SYSTEM_ROOTS.into_iter().flat_map(|root| folders(root.as_ref()));
        let mut refusal = None;
        // The empty folder leaves the search to the loader.
        for folder in named.chain([PathBuf::new()]).chain(system).chain(also.iter().cloned()) {
            for (name, needed) in versions.iter().filter_map(|files| files.split_last()) {
                let (file, is_bare) = (folder.join(name), folder.as_os_str().is_empty());
                if !is_bare {
                    if !file.exists() {
                        continue;
                    }
                    // If one of these is both missing and needed, the library itself says so.
                    needed.iter().for_each(|name| drop(load(&folder.join(name))));
                }
                match load(&file) {
                    Ok(library) => return Ok(Opened { wanted: self, library, file }),
                    Err(reason) if is_bare && !was_found(name, &reason) => {}
                    Err(reason) => refusal = refusal.or(Some(reason)),
                }
            }
        }
        Err(match refusal {
            Some(reason) => self.unusable(format_args!("cannot be loaded ({reason})")),
            None => {
                Missing::absent(error!(Device, "{} was not found; {}", self.title, self.advice))
            }
        })
    }
}

impl Opened<'_> {
    /// # Safety
    /// `T` is the symbol's type.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T, Missing> {
        const { assert!(size_of::<T>() == size_of::<*const c_void>()) };
        // SAFETY: the caller's promise, and the library is never closed.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    fn address(&self, name: &str) -> Result<*const c_void, Missing> {
        // SAFETY: any symbol has an address.
        let symbol = unsafe { self.library.get::<*const c_void>(name) }.map(|symbol| *symbol);
        let file = self.file.display();
        symbol.map_err(|_| self.wanted.unusable(format_args!("at {file} has no `{name}`")))
    }

    /// Where it lies, which is learnt from one of its symbols.
    pub fn found(&self, symbol: &str) -> Found {
        Found { path: self.address(symbol).ok().and_then(file_of), version: None }
    }
}

/// glibc's complaint starts with the bare name only if it has found no such file.
fn was_found(name: &str, complaint: &str) -> bool {
    cfg!(all(target_os = "linux", target_env = "gnu")) && !complaint.starts_with(name)
}

/// Where a toolkit, a conda environment or a virtualenv at `root` may keep libraries.
fn folders(root: &Path) -> Vec<PathBuf> {
    let target = format!("targets/{}-linux/lib", std::env::consts::ARCH);
    let mut folders = vec![root.join("lib64"), root.join("lib"), root.join(target)];
    let entries = root.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    sort_by(&mut pythons, Ord::cmp);
    for python in pythons {
        // CUDA 13's wheels share one folder, and CUDA 12's have one each.
        let wheel = |name| python.join(format!("site-packages/nvidia/{name}/lib"));
        folders.extend(
            ["cu13", "cuda_nvrtc", "cublas", "cudnn", "cufft", "cusolver", "nccl"].map(wheel),
        );
    }
    folders
}

/// Loads a library for good. The loader then answers with it whoever asks for its bare name.
pub fn load(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: this runs the initialisers of one of NVIDIA's libraries, which need nothing of us.
    unsafe { Library::new(path) }.map(|library| &*Box::leak(Box::new(library))).map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}

#[cfg(unix)]
fn file_of(address: *const c_void) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStrExt;

    // SAFETY: `Dl_info` holds only pointers, which may be null.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: `dladdr` takes any address.
    if unsafe { libc::dladdr(address, &mut info) } == 0 || info.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives while its library is loaded.
    let name = unsafe { std::ffi::CStr::from_ptr(info.dli_fname) };
    Some(std::ffi::OsStr::from_bytes(name.to_bytes()).into())
}

#[cfg(not(unix))]
fn file_of(_: *const c_void) -> Option<PathBuf> {
    None
}
