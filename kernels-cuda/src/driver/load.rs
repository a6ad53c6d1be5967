//! Finding NVIDIA's libraries, each at its first use. Nothing is ever unloaded.
//!
//! All but the driver are bound here rather than by cudarc, which opens whichever version the system's
//! loader offers first. Which one serves depends on the GPU.

pub mod cublas;
pub mod cudnn;
pub mod nvrtc;
mod release;
mod search;

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;

use cantus_runtime::Error;
use cudarc::driver::sys;

use super::symbols;
pub use release::Release;
pub use search::{Opened, Wanted};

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

/// Declares a struct of a library's functions, whose signatures must be those of its header.
macro_rules! entry_points {
    (
        $(#[$doc:meta])* $name:ident:
        $($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*
    ) => {
        $(#[$doc])*
        pub struct $name {
            pub found: $crate::driver::load::Found,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $name {
            fn bind(
                opened: &$crate::driver::load::Opened,
            ) -> Result<Self, $crate::driver::load::Missing> {
                let found = opened.found([$($symbol),*][0]);
                // SAFETY: each field has the signature of its symbol.
                unsafe { Ok(Self { found, $($field: opened.symbol($symbol)?,)* }) }
            }
        }
    };
}
pub(crate) use entry_points;

/// The driver. Nothing of cudarc is called before this has succeeded.
pub fn driver() -> Result<&'static Found, Missing> {
    static FOUND: LazyLock<Result<Found, Missing>> = LazyLock::new(find_driver);
    FOUND.as_ref().map_err(Missing::clone)
}

fn find_driver() -> Result<Found, Missing> {
    let advice = "install NVIDIA's driver, release 525 or later (`nvidia-smi` should then work), \
                  and start a container with `--gpus all`";
    let wanted = Wanted { title: "the NVIDIA driver (libcuda)", advice: advice.to_owned() };
    let mut opened = wanted.open(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }, &[])?;
    // SAFETY: cudarc asks for the driver by its bare names, so the loader answers with what is loaded.
    let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
    opened.library = library.ok_or_else(|| wanted.unusable("is a library of another name"))?;
    for name in symbols::DRIVER {
        // SAFETY: the symbol is taken only as an address.
        unsafe { opened.symbol::<*const ()>(name) }?;
    }
    let mut version = 0;
    // SAFETY: the symbol is there, needs no `cuInit`, and writes one integer.
    unsafe { super::call!(cuDriverGetVersion(&mut version)) }.map_err(Missing::unusable)?;
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    if major < 12 {
        return Err(wanted.unusable(format_args!("is for CUDA {major}.{minor}")));
    }
    Ok(Found { version: Some((major, minor)), ..opened.found(symbols::DRIVER[0]) })
}
