//! The driver API, as far as the back end needs it.
//!
//! A [`Context`] exists only after the driver has been loaded and verified, and everything else here
//! is made from one, so no call can meet a missing symbol.

mod context;
pub mod load;
mod stream;
mod symbols;

use std::ffi::CStr;

use cantus_runtime::{Result, bail};
use cudarc::driver::sys::{self, CUresult};

pub use context::{Context, architectures, launch_together};
pub use stream::{Event, Function, Stream};

/// Turns the result of the driver's function `name` into ours.
#[inline]
fn check(name: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => bail!(OutOfMemory, "out of memory in `{name}`"),
        _ => bail!(Device, "`{name}` failed with CUDA error {}: {}", result as u32, text(result)),
    }
}

#[cold]
fn text(result: CUresult) -> String {
    let mut text = std::ptr::null();
    // SAFETY: it writes null, or a pointer to a static C string.
    unsafe {
        let _ = sys::cuGetErrorString(result, &mut text);
        if text.is_null() {
            "unknown".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into()
        }
    }
}

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;
