//! Finding NVRTC, and its entry points. It works without a driver.

use std::ffi::{c_char, c_int};
use std::path::PathBuf;

use cudarc::nvrtc::sys::{nvrtcProgram as Program, nvrtcResult as Status};

use super::release::{ByRelease, advice};
use super::search::load;
use super::{Missing, Opened, Release, Wanted, entry_points};

type Texts = *const *const c_char;

entry_points! {
    /// A verified NVRTC.
    Nvrtc:
    version = "nvrtcVersion"(*mut c_int, *mut c_int) -> Status;
    count_archs = "nvrtcGetNumSupportedArchs"(*mut c_int) -> Status;
    archs = "nvrtcGetSupportedArchs"(*mut c_int) -> Status;
    create = "nvrtcCreateProgram"(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status;
    compile = "nvrtcCompileProgram"(Program, c_int, Texts) -> Status;
    log_size = "nvrtcGetProgramLogSize"(Program, *mut usize) -> Status;
    log = "nvrtcGetProgramLog"(Program, *mut c_char) -> Status;
    cubin_size = "nvrtcGetCUBINSize"(Program, *mut usize) -> Status;
    cubin = "nvrtcGetCUBIN"(Program, *mut c_char) -> Status;
    ptx_size = "nvrtcGetPTXSize"(Program, *mut usize) -> Status;
    ptx = "nvrtcGetPTX"(Program, *mut c_char) -> Status;
    destroy = "nvrtcDestroyProgram"(*mut Program) -> Status;
}

/// The NVRTC that serves GPUs of this release.
pub fn api(release: Release) -> Result<&'static Nvrtc, Missing> {
    static FOUND: ByRelease<Nvrtc> = ByRelease::new();
    FOUND.get(release, |release| {
        verify(&wanted(release.major()).open_for(release, |major| vec![file(major)])?)
    })
}

/// Loads that of one major release, for another library that opens it by name.
pub(super) fn preload(major: u32, also: &[PathBuf]) -> Result<(), Missing> {
    verify(&wanted(major).open(&file(major), also)?).map(drop)
}

fn wanted(major: u32) -> Wanted {
    Wanted { title: "NVRTC (libnvrtc)", advice: advice(major, "nvidia-cuda-nvrtc", "cuda-nvrtc") }
}

fn file(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn verify(opened: &Opened<'_>) -> Result<Nvrtc, Missing> {
    let mut api = Nvrtc::bind(opened)?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two integers.
    let _ = unsafe { (api.version)(&mut major, &mut minor) };
    api.found.version = Some((major as u32, minor as u32));
    // NVRTC opens its builtins by name, and not every build looks for them beside itself.
    if let Some(path) = &api.found.path {
        let _ = load(&path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
    }
    Ok(api)
}
