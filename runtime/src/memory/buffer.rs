//! Owned device memory, which goes back to its pool when dropped on any thread.

use std::any::Any;
use std::sync::Arc;

use bytemuck::checked;

use super::host::{HostMemory, HostShare};
use crate::backend::check::Checks;
use crate::sched::{ALIGNMENT, Pool, Slot};
use crate::sync::spin_until;
use crate::{DType, Element, Error, Memory, MemoryStats, Recipe, Result, error, registry};

/// Where an op's output is published.
pub(crate) type BufferSlot = Slot<Buffer, Error>;

/// The caching allocator of one device.
pub struct Allocator {
    pool: Pool,
    on_host: bool,
}

impl Allocator {
    pub(crate) fn host() -> Self {
        Self { pool: Pool::new(Box::new(HostMemory)), on_host: true }
    }

    pub(crate) fn remote(memory: Box<dyn Memory>) -> Self {
        Self { pool: Pool::new(memory), on_host: false }
    }

    /// A buffer with arbitrary contents. In host memory it is initialised and aligned to 64 bytes.
    pub fn allocate(&'static self, bytes: usize) -> Result<Buffer> {
        self.allocate_aligned(bytes, ALIGNMENT)
    }

    /// The same with another `alignment`. That of an element lets a block of host memory become a `Vec`, but makes
    /// kernels up to a quarter slower on it.
    pub(crate) fn allocate_aligned(
        &'static self,
        bytes: usize,
        alignment: usize,
    ) -> Result<Buffer> {
        if bytes == 0 {
            return Ok(Buffer::empty());
        }
        let retry = || {
            (bytes <= self.stats().limit).then(registry::release_caches)?;
            self.pool.allocate(bytes, alignment)
        };
        let address = self
            .pool
            .allocate(bytes, alignment)
            .or_else(retry)
            .ok_or_else(|| self.exhausted(bytes))?;
        Ok(Buffer::new(address, bytes, Origin::Pool { allocator: self, alignment }))
    }

    pub(crate) fn adopt(&'static self, data: HostData) -> Result<Buffer> {
        let HostData { address, bytes, owner, .. } = data;
        let share = HostShare::take(bytes)?;
        if !self.pool.adopt(bytes) {
            return Err(self.exhausted(bytes));
        }
        let owner = Box::new((owner, share));
        Ok(Buffer::new(address, bytes, Origin::Adopted { allocator: self, owner }))
    }

    /// The current figures.
    pub fn stats(&self) -> MemoryStats {
        self.pool.stats()
    }

    /// Bounds the memory that it takes from the system.
    pub fn set_limit(&self, bytes: usize) {
        self.pool.set_limit(bytes);
    }

    /// Starts the peak again from what is in use.
    pub fn reset_peak(&self) {
        self.pool.reset_peak();
    }

    /// Returns cached blocks to the system.
    pub fn release_cache(&self) {
        self.pool.release_cache();
    }

    fn exhausted(&self, bytes: usize) -> Error {
        let MemoryStats { in_use, limit, .. } = self.stats();
        let is_within = self.on_host && in_use.saturating_add(bytes) <= limit;
        let others = if is_within { "; other devices or programs may hold the rest" } else { "" };
        error!(
            OutOfMemory,
            "out of memory: {bytes} bytes are needed, with {in_use} in use and a limit of {limit}{others}"
        )
    }
}

type AnyVec = Box<dyn Any + Send + Sync>;

/// A `Vec` of the user's, on its way to becoming a buffer.
pub struct HostData {
    address: usize,
    pub(crate) bytes: usize,
    dtype: DType,
    owner: AnyVec,
}

impl HostData {
    /// Hides the type of `data`, so that the rest of its way is compiled once.
    pub fn new<T: Element>(mut data: Vec<T>) -> Self {
        let (address, bytes) = (data.as_mut_ptr().expose_provenance(), size_of_val(&data[..]));
        Self { address, bytes, dtype: T::DTYPE, owner: Box::new(data) }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.bytes / self.dtype.size()
    }
}

/// A block of a device's memory.
pub struct Buffer {
    address: usize,
    bytes: usize,
    origin: Origin,
    /// Its contents are good only if all of these pass.
    pub(crate) checks: Checks,
}

enum Origin {
    Nowhere,
    Pool {
        allocator: &'static Allocator,
        alignment: usize,
    },
    Adopted {
        allocator: &'static Allocator,
        owner: Box<(AnyVec, HostShare)>,
    },
    /// The buffer of another slot, which is not itself shared in this way.
    Shared(Arc<BufferSlot>),
    /// No memory, but the way to make a [deferred](crate::Array::deferred) tensor.
    Deferred(Arc<dyn Recipe>),
}

impl Buffer {
    #[inline]
    fn new(address: usize, bytes: usize, origin: Origin) -> Self {
        Self { address, bytes, origin, checks: Checks::default() }
    }

    pub(crate) fn empty() -> Self {
        Self::new(ALIGNMENT, 0, Origin::Nowhere)
    }

    pub(crate) fn deferred(recipe: Arc<dyn Recipe>) -> Self {
        Self::new(ALIGNMENT, 0, Origin::Deferred(recipe))
    }

    pub(crate) fn recipe(&self) -> Option<&Arc<dyn Recipe>> {
        if let Origin::Deferred(recipe) = &self.origin { Some(recipe) } else { None }
    }

    /// A stand-in for the memory at `address`, which it does not own and can never give away.
    pub(crate) fn at(address: usize, checks: Checks) -> Self {
        Self { address, bytes: 0, origin: Origin::Nowhere, checks }
    }

    /// The contents of a filled slot, for another slot: moved if `slot` is the only handle.
    pub(crate) fn pass_on(mut slot: Arc<BufferSlot>) -> Result<Self> {
        if let Some(buffer) = Slot::donate(&mut slot) {
            return Ok(std::mem::replace(buffer, Self::empty()));
        }
        let buffer = slot.wait().as_ref().map_err(Error::clone)?;
        let (address, bytes, checks) = (buffer.address, buffer.bytes, buffer.checks.clone());
        let root = if let Origin::Shared(root) = &buffer.origin { root } else { &slot };
        Ok(Self { address, bytes, origin: Origin::Shared(root.clone()), checks })
    }

    /// Takes the buffer out of `slot` for overwriting, if it has `bytes` and nobody else can see it.
    #[inline]
    pub(crate) fn claim(slot: &mut Arc<BufferSlot>, bytes: usize) -> Option<Self> {
        let buffer = Slot::donate(slot)?;
        let usable = buffer.bytes == bytes && !matches!(buffer.origin, Origin::Shared(_));
        usable.then(|| std::mem::replace(buffer, Self::empty()))
    }

    /// Takes the memory of `slot` as a `Vec`, if that can own it and nobody else can see it.
    ///
    /// A `Vec` frees its memory with the alignment of `T`, so it cannot own a block that is aligned for kernels.
    pub(crate) fn claim_vec<T: Element>(slot: &mut Arc<BufferSlot>, len: usize) -> Option<Vec<T>> {
        let buffer = slot.get()?.as_ref().ok()?;
        let is_like_vec = match &buffer.origin {
            Origin::Adopted { owner, .. } => owner.0.is::<Vec<T>>(),
            Origin::Pool { alignment, .. } => *alignment == align_of::<T>(),
            _ => false,
        };
        if !is_like_vec || checked::try_cast_slice::<_, T>(buffer.host_bytes()?).ok()?.len() != len
        {
            return None;
        }
        // The writer lets go of the slot only after it has woken the reader.
        spin_until(|| Arc::strong_count(slot) == 1);
        let mut buffer = std::mem::replace(Slot::donate(slot)?, Self::empty());
        match &mut buffer.origin {
            Origin::Adopted { owner, .. } => owner.0.downcast_mut().map(std::mem::take),
            Origin::Pool { allocator, .. } => {
                let size = allocator.pool.give_up(buffer.bytes);
                buffer.origin = Origin::Nowhere;
                // SAFETY: its place, alignment and elements were checked above, neither the pool nor the buffer
                // owns it any longer, and a pool's sizes are multiples of 64.
                Some(unsafe { HostMemory::into_vec(buffer.address, size, len) })
            }
            _ => None,
        }
    }

    /// Where it starts, in the device's address space.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its contents, if it lies in host memory.
    pub(crate) fn host_bytes(&self) -> Option<&[u8]> {
        match &self.origin {
            Origin::Shared(root) => root.get()?.as_ref().ok()?.host_bytes(),
            Origin::Pool { allocator, .. } if !allocator.on_host => None,
            // SAFETY: the block is initialised host memory that lives as long as `self`. Kernels write
            // only to buffers that are in no slot, and this one is borrowed from its slot.
            _ => Some(unsafe {
                std::slice::from_raw_parts(
                    std::ptr::with_exposed_provenance(self.address),
                    self.bytes,
                )
            }),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &self.origin {
            Origin::Pool { allocator, alignment } => {
                allocator.pool.free(self.address, self.bytes, *alignment)
            }
            Origin::Adopted { allocator, .. } => allocator.pool.disown(self.bytes),
            Origin::Nowhere | Origin::Shared(_) | Origin::Deferred(_) => {}
        }
    }
}
