//! Device memory outside the pools, for checking that data arrives. Its copies block.

use cantus_runtime::{Memory, Result};

use crate::driver::{Context, Stream};
use crate::gpu::with_room;

/// The elements of a probe, which has 4 MiB.
pub const LEN: usize = 1 << 20;
const BYTES: usize = LEN * size_of::<f32>();

/// The lengths that a check tries. Short and long transfers take different routes.
pub const LENGTHS: [usize; 2] = [64, LEN];

/// Element `index` of pattern number `round`. It is a small whole number, so sums are exact, and is
/// neither zero nor what a recent round has left in its place.
pub fn pattern(round: usize, index: usize) -> f32 {
    ((index + 37 * round) % 1021 + 1) as f32
}

pub struct Probe {
    pub context: Context,
    pub address: u64,
}

impl Probe {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self { context, address: with_room(|| context.allocate_device(BYTES))? })
    }

    /// Sets its first `len` elements, on a stream of its context.
    pub fn write(&self, stream: &Stream, len: usize, element: impl Fn(usize) -> f32) -> Result<()> {
        let data = Vec::from_iter((0..len.min(LEN)).map(element));
        self.context.enter(|| {
            // SAFETY: the probe has room, and the driver has staged pageable memory when it returns.
            unsafe { stream.upload(data.as_ptr().cast(), self.address, size_of_val(&*data)) }?;
            stream.record()?.wait()
        })
    }

    /// Whether its first `len` elements are these, behind the work on a stream of its context.
    pub fn holds(
        &self,
        stream: &Stream,
        len: usize,
        element: impl Fn(usize) -> f32,
    ) -> Result<bool> {
        let mut data = vec![0f32; len.min(LEN)];
        self.context.enter(|| {
            // SAFETY: the probe is that long, and a copy to pageable memory has ended when it returns.
            unsafe {
                stream.download(self.address, data.as_mut_ptr().cast(), size_of_val(&*data))
            }?;
            stream.record()?.wait()
        })?;
        Ok(data.into_iter().eq((0..len).map(element)))
    }
}

impl Drop for Probe {
    /// Waits for all work in its context.
    fn drop(&mut self) {
        self.context.release(self.address as usize, BYTES, 1);
    }
}
