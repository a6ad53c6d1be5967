//! One GPU's primary context, and its memory.
//!
//! A context is retained for the life of the process. Every method works on any thread, and leaves
//! that thread's current context as it was, since the thread may be the user's.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cantus_runtime::{Memory, Result, ensure};
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUresult};
use parking_lot::{Mutex, RwLock};

use super::error::{call, check};
use super::load::{self, Missing, Release};

/// The compute capability, such as 90 for 9.0, of each GPU that the driver shows. No context is made.
pub fn architectures() -> Result<Vec<u32>, Missing> {
    load::driver()?;
    // SAFETY: the driver is loaded.
    let started = unsafe { sys::cuInit(0) };
    let list = || {
        check("cuInit", started)?;
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        (0..count).map(architecture).collect::<Result<_>>()
    };
    list().map_err(|error| Missing {
        error: error.prefixed("the NVIDIA driver finds no usable GPU: "),
        is_installed: started != CUresult::CUDA_ERROR_NO_DEVICE,
    })
}

fn architecture(index: i32) -> Result<u32> {
    use CUdevice_attribute::*;
    let (mut device, mut major, mut minor) = (0, 0, 0);
    // SAFETY: the driver is initialised, and each call writes one value.
    unsafe {
        call!(cuDeviceGet(&mut device, index))?;
        let attribute = |value, which| call!(cuDeviceGetAttribute(value, which, device));
        attribute(&raw mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        attribute(&raw mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    }
    Ok((major * 10 + minor) as u32)
}

/// A GPU that is ready for use.
#[derive(Clone, Copy)]
pub struct Context {
    pub(super) raw: CUcontext,
    device: CUdevice,
    /// The compute capability, such as 90 for 9.0.
    pub arch: u32,
    /// The bytes of its memory.
    pub capacity: usize,
}

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Context {}
// SAFETY: the driver synchronises calls on one context.
unsafe impl Sync for Context {}

impl Context {
    /// The context of the GPU with this number.
    pub fn open(index: usize) -> Result<Self> {
        let architectures = architectures()?;
        let count = architectures.len();
        ensure!(index < count, Device, "there is no GPU {index}: the driver shows {count}");
        let (mut device, mut raw, mut capacity) = (0, null_mut(), 0);
        // SAFETY: the driver is initialised, and each call writes one value.
        unsafe {
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDeviceTotalMem_v2(&mut capacity, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self { raw, device, arch: architectures[index], capacity })
    }

    /// The newest release of CUDA whose libraries serve it.
    pub fn cuda_release(&self) -> Release {
        Release::for_arch(self.arch)
    }

    /// The GPU's number.
    pub fn ordinal(&self) -> i32 {
        self.device
    }

    /// The GPU's product name.
    pub fn model(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: it writes no more bytes than it is told, which leaves the last one zero.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Makes it current for good, on a thread of the back end's own.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// Runs `body` with this context current.
    pub fn enter<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut previous = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuCtxGetCurrent(&mut previous)) }?;
        if previous == self.raw {
            return body();
        }
        self.bind()?;
        let result = body();
        // SAFETY: that context, or none, was current a moment ago.
        let _ = unsafe { call!(cuCtxSetCurrent(previous)) };
        result
    }

    /// Lets copies to and from another GPU go straight there, where the driver offers that. Otherwise,
    /// and if this fails, the driver takes them through the host.
    pub fn enable_peer_access(&self, peer: &Self) {
        let mut possible = 0;
        // SAFETY: both contexts are alive, and the query writes one integer.
        let _ = self.enter_heavily(|| unsafe {
            call!(cuDeviceCanAccessPeer(&mut possible, self.device, peer.device))?;
            if possible == 0 { Ok(()) } else { call!(cuCtxEnablePeerAccess(peer.raw, 0)) }
        });
    }

    /// Undoes that, if it was done.
    pub fn disable_peer_access(&self, peer: &Self) {
        // SAFETY: both contexts are alive.
        let _ = self.enter_heavily(|| unsafe { call!(cuCtxDisablePeerAccess(peer.raw)) });
    }

    /// [`enter`](Self::enter), for a call that may wait for running kernels while it keeps other threads
    /// from launching theirs.
    pub(super) fn enter_heavily<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let deadline = *LAUNCH_DEADLINE.lock();
        let _none_half_launched =
            LAUNCHING_TOGETHER.try_read_until(deadline.unwrap_or_else(Instant::now));
        self.enter(body)
    }

    /// The bytes that no process holds.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        self.enter(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(free)
    }

    /// A new block of device memory.
    pub fn allocate_device(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: it writes one address.
        self.enter_heavily(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) })?;
        Ok(address)
    }

    /// Frees a block of device memory. If the context is lost, its memory has gone with it.
    ///
    /// # Safety
    /// The block is from `allocate_device`, and nothing uses it any more.
    pub unsafe fn free_device(&self, address: u64) {
        // SAFETY: the caller's promise.
        let _ = self.enter_heavily(|| unsafe { call!(cuMemFree_v2(address)) });
    }

    /// A new block of page-locked host memory. It is not write-combined, because the host reads it.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let mut block: *mut c_void = null_mut();
        // SAFETY: it writes one pointer.
        self.enter_heavily(|| unsafe { call!(cuMemHostAlloc(&mut block, bytes, 0)) })?;
        Ok(block.cast())
    }

    /// Frees a block of page-locked memory.
    ///
    /// # Safety
    /// The block is from `allocate_pinned`, and nothing uses it any more.
    pub unsafe fn free_pinned(&self, block: *mut u8) {
        // SAFETY: the caller's promise.
        let _ = self.enter_heavily(|| unsafe { call!(cuMemFreeHost(block.cast())) });
    }

    /// Waits for all work in the context.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it has no arguments.
        self.enter(|| unsafe { call!(cuCtxSynchronize()) })
    }
}

static LAUNCHING_TOGETHER: RwLock<()> = RwLock::new(());
/// A launch that takes longer is stuck, and must not keep the GPUs from all else.
static LAUNCH_DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);
const LONGEST_LAUNCH: Duration = Duration::from_secs(5);

/// Runs `launch`, whose kernels on several GPUs wait for each other. Freeing memory between two of
/// those launches would wait for the first kernel and hold up the second, for ever.
pub fn launch_together<T>(launch: impl FnOnce() -> T) -> T {
    *LAUNCH_DEADLINE.lock() = Some(Instant::now() + LONGEST_LAUNCH);
    let _alone = LAUNCHING_TOGETHER.try_write_for(LONGEST_LAUNCH);
    launch()
}

impl Memory for Context {
    fn allocate(&self, bytes: usize, _: usize) -> Option<usize> {
        self.allocate_device(bytes).ok().map(|address| address as usize)
    }

    fn release(&self, address: usize, _: usize, _: usize) {
        // `cuMemFree` may wait for launched work, but does not promise to.
        if self.synchronize().is_ok() {
            // SAFETY: the pool releases each block once, and the work that used it has finished.
            unsafe { self.free_device(address as u64) };
        }
    }

    fn capacity(&self) -> usize {
        self.capacity
    }
}
