//! Finding NVIDIA's libraries, each at its first use and at most once.
//!
//! cudarc opens a library by its bare name, which the system's loader answers with one that is
//! already loaded. So a copy outside the loader's paths is first opened by its full path. Nothing is
//! ever unloaded, and nothing of cudarc is called before its library has been verified here.

use std::ffi::c_void;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cantus_runtime::{Error, Result, bail, ensure, error};
use cudarc::{cublas, driver, nvrtc};
use libloading::Library;

use super::symbols;

pub mod cudnn;

/// The CUDA releases that work, newest first.
const MAJORS: [u32; 2] = [13, 12];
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

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{}", path.display())?,
            None => f.write_str("on the system's search path")?,
        }
        self.version.map_or(Ok(()), |(major, minor)| write!(f, " (CUDA {major}.{minor})"))
    }
}

/// The driver.
pub fn driver() -> Result<&'static Found> {
    static FOUND: LazyLock<Result<Found>> = LazyLock::new(find_driver);
    FOUND.as_ref().map_err(Error::clone)
}

/// The compiler. It works without a driver.
pub fn nvrtc() -> Result<&'static Found> {
    static FOUND: LazyLock<Result<Found>> = LazyLock::new(find_nvrtc);
    FOUND.as_ref().map_err(Error::clone)
}

/// cuBLAS.
pub fn cublas() -> Result<&'static Found> {
    static FOUND: LazyLock<Result<Found>> = LazyLock::new(find_cublas);
    FOUND.as_ref().map_err(Error::clone)
}

struct Wanted {
    title: &'static str,
    /// For each acceptable version, best first, the files to open in order. The last is the library.
    files: Vec<Vec<String>>,
    advice: String,
    symbols: &'static [&'static str],
    is_present: unsafe fn() -> bool,
    open: unsafe fn() -> &'static Library,
}

fn find_driver() -> Result<Found> {
    let advice = "install NVIDIA's driver, release 525 or later (`nvidia-smi` should then work), \
                  and start a container with `--gpus all`";
    let path = find(&Wanted {
        title: "the NVIDIA driver (libcuda)",
        files: vec![vec!["libcuda.so.1".to_owned()]],
        advice: advice.to_owned(),
        symbols: symbols::DRIVER,
        is_present: driver::sys::is_culib_present,
        open: driver::sys::culib,
    })?;
    let mut version = 0;
    // SAFETY: the symbol is there, needs no `cuInit`, and writes one integer.
    super::check("cuDriverGetVersion", unsafe { driver::sys::cuDriverGetVersion(&mut version) })?;
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    ensure!(major >= 12, Device, "the NVIDIA driver is for CUDA {major}.{minor}; {advice}");
    Ok(Found { path, version: Some((major, minor)) })
}

fn find_nvrtc() -> Result<Found> {
    let advice = advice("nvidia-cuda-nvrtc", "cuda-nvrtc");
    let path = find(&Wanted {
        title: "NVRTC (libnvrtc)",
        files: majors().map(|major| vec![format!("libnvrtc.so.{major}")]).collect(),
        advice: advice.clone(),
        symbols: symbols::NVRTC,
        is_present: nvrtc::sys::is_culib_present,
        open: nvrtc::sys::culib,
    })?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the symbol is there, and writes two integers.
    let _ = unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    // NVRTC opens its builtins by name, and not every build looks for them beside itself.
    if let Some(path) = &path {
        let _ = preload(&path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
    }
    let found = Found { path, version: Some((major as u32, minor as u32)) };
    let fits = majors().any(|usable| usable == major as u32);
    ensure!(
        fits,
        Device,
        "NVRTC at {found} is older than CUDA 12 or newer than the driver; take it off the \
         loader's path, and {advice}"
    );
    Ok(found)
}

fn find_cublas() -> Result<Found> {
    let files = |major| vec![format!("libcublasLt.so.{major}"), format!("libcublas.so.{major}")];
    let path = find(&Wanted {
        title: "cuBLAS (libcublas)",
        files: majors().map(files).collect(),
        advice: advice("nvidia-cublas", "libcublas"),
        symbols: symbols::CUBLAS,
        is_present: cublas::sys::is_culib_present,
        open: cublas::sys::culib,
    })?;
    Ok(Found { path, version: None })
}

/// A driver cannot run what a later major release has compiled.
fn majors() -> impl Iterator<Item = u32> {
    let newest = driver().ok().and_then(|found| found.version).map_or(u32::MAX, |(major, _)| major);
    MAJORS.into_iter().filter(move |&major| major <= newest)
}

fn advice(wheel: &str, conda: &str) -> String {
    let major = majors().next().unwrap_or(MAJORS[0]);
    let wheel = if major == 12 { format!("{wheel}-cu12") } else { format!("'{wheel}=={major}.*'") };
    format!(
        "run `pip install {wheel}` in an active virtualenv or `conda install {conda} \
         cuda-version={major}`, or set CUDA_HOME to a CUDA {major} toolkit"
    )
}

/// Loads and verifies a library, and returns its path. What the environment names comes first.
fn find(wanted: &Wanted) -> Result<Option<PathBuf>> {
    let Wanted { title, advice, .. } = wanted;
    let mut refusal = None;
    // SAFETY: this runs the initialisers of one of NVIDIA's libraries, which need nothing of us.
    let is_present = || unsafe { (wanted.is_present)() };
    if !preload_from(named_roots(), wanted, &mut refusal) && !is_present() {
        preload_from(SYSTEM_ROOTS.into_iter().map(PathBuf::from), wanted, &mut refusal);
    }
    if !is_present() {
        match refusal {
            Some(refusal) => bail!(Device, "{title} cannot be loaded ({refusal}); {advice}"),
            None => bail!(Device, "{title} was not found; {advice}"),
        }
    }
    // SAFETY: as above. It does not panic, because the library is present.
    let library = unsafe { (wanted.open)() };
    // SAFETY: the symbol is taken only as an address.
    let address = |name: &str| unsafe { library.get::<*const c_void>(name) }.ok().map(|at| *at);
    let path = wanted.symbols.iter().find_map(|name| address(name)).and_then(file_of);
    let found = Found { path, version: None };
    match wanted.symbols.iter().find(|name| address(name).is_none()) {
        Some(name) => Err(error!(Device, "{title}, {found}, has no `{name}`; {advice}")),
        None => Ok(found.path),
    }
}

fn named_roots() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(std::env::var_os);
    named.into_iter().flatten().filter(|root| !root.is_empty()).map(PathBuf::from)
}

/// Where to look for `file`, in the order of [`find`], for a library that cudarc does not bind.
pub fn candidates(file: &str) -> Vec<PathBuf> {
    let within = |root: PathBuf| folders(&root).into_iter().map(|folder| folder.join(file));
    let system = SYSTEM_ROOTS.into_iter().map(PathBuf::from).flat_map(within);
    named_roots().flat_map(within).chain([file.into()]).chain(system).collect()
}

/// Opens the first copy that loads. `refusal` gets the reason why one did not.
fn preload_from(
    roots: impl Iterator<Item = PathBuf>,
    wanted: &Wanted,
    refusal: &mut Option<String>,
) -> bool {
    for folder in roots.flat_map(|root| folders(&root)) {
        for files in &wanted.files {
            let paths: Vec<_> = files.iter().map(|file| folder.join(file)).collect();
            let Some((library, needed)) = paths.split_last() else { continue };
            if !library.exists() {
                continue;
            }
            // If one of these is both missing and needed, the library itself says so.
            needed.iter().for_each(|path| drop(preload(path)));
            match preload(library) {
                Ok(()) => return true,
                Err(reason) => *refusal = Some(reason),
            }
        }
    }
    false
}

/// Where a toolkit, a conda environment or a virtualenv at `root` may keep libraries.
fn folders(root: &Path) -> Vec<PathBuf> {
    let target = format!("targets/{}-linux/lib", std::env::consts::ARCH);
    let mut folders = vec![root.join("lib64"), root.join("lib"), root.join(target)];
    let entries = root.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    pythons.sort();
    for python in pythons {
        // CUDA 13's wheels share one folder, and CUDA 12's have one each.
        let wheel = |name| python.join(format!("site-packages/nvidia/{name}/lib"));
        folders.extend(["cu13", "cuda_nvrtc", "cublas", "cudnn", "nccl"].map(wheel));
    }
    folders
}

fn preload(path: &Path) -> Result<(), String> {
    // SAFETY: this runs the initialisers of one of NVIDIA's libraries, which need nothing of us.
    unsafe { Library::new(path) }.map(std::mem::forget).map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}

#[cfg(unix)]
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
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
pub fn file_of(_: *const c_void) -> Option<PathBuf> {
    None
}
