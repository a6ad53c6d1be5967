//! A caching allocator with statistics and a limit.
//!
//! Sizes are rounded up to eight classes per doubling, and freed blocks wait in a list per class and alignment.
//! The cache is emptied before the pool would outgrow twice its peak use, so changing shapes cannot
//! make it grow for ever.

use crate::sync::Mutex;

/// The largest alignment that can be asked for: a cache line, and enough for any SIMD load.
pub const ALIGNMENT: usize = 64;
const ALIGNMENTS: usize = ALIGNMENT.ilog2() as usize + 1;
const SMALLEST_BLOCK: usize = 64;
const CLASSES_PER_DOUBLING: usize = 8;
/// A pool below this size keeps its cache whatever its peak.
const CACHE_FLOOR: usize = 64 << 20;

/// Where a pool gets its blocks. Addresses mean something only to the device.
pub trait Memory: Send + Sync {
    /// A new block with at least `alignment`, a power of two up to 64, or `None` if there is no memory.
    fn allocate(&self, bytes: usize, alignment: usize) -> Option<usize>;

    /// Takes back a block that `allocate` returned for the same arguments. Any thread may call it, and
    /// launched work may still use the block: it must stay valid until that work has finished.
    fn release(&self, address: usize, bytes: usize, alignment: usize);

    /// The most that can ever be allocated.
    fn capacity(&self) -> usize;
}

/// The memory figures of one device, in bytes unless they are counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What live tensors hold.
    pub in_use: usize,
    /// The highest `in_use` since the device was opened or the peak was reset.
    pub peak: usize,
    /// What the device has taken from the system: live tensors, their rounding, and the cache.
    pub reserved: usize,
    /// The bound on `reserved`.
    pub limit: usize,
    /// How many buffers were handed out.
    pub allocations: u64,
    /// How many of those were not found in the cache.
    pub system_allocations: u64,
}

struct State {
    cache: Vec<Vec<usize>>,
    stats: MemoryStats,
}

/// Any thread may allocate and free.
pub struct Pool {
    memory: Box<dyn Memory>,
    state: Mutex<State>,
}

fn class_of(bytes: usize) -> usize {
    let units = bytes.div_ceil(SMALLEST_BLOCK).max(1) - 1;
    let shift = (units | CLASSES_PER_DOUBLING).ilog2() - CLASSES_PER_DOUBLING.ilog2();
    shift as usize * CLASSES_PER_DOUBLING + (units >> shift)
}

fn list_of(bytes: usize, alignment: usize) -> usize {
    class_of(bytes) * ALIGNMENTS + alignment.ilog2() as usize
}

fn size_of_class(class: usize) -> usize {
    let shift = (class / CLASSES_PER_DOUBLING).max(1) - 1;
    ((class - shift * CLASSES_PER_DOUBLING + 1) << shift).saturating_mul(SMALLEST_BLOCK)
}

impl Pool {
    /// An empty pool, limited to the capacity of `memory`.
    pub fn new(memory: Box<dyn Memory>) -> Self {
        let stats = MemoryStats { limit: memory.capacity(), ..MemoryStats::default() };
        Self { memory, state: Mutex::new(State { cache: Vec::new(), stats }) }
    }

    /// The address of a block of at least `bytes`, or `None` if even an emptied cache leaves no room.
    pub fn allocate(&self, bytes: usize, alignment: usize) -> Option<usize> {
        let list = list_of(bytes, alignment);
        let mut state = self.state.lock();
        let address = match state.cache.get_mut(list).and_then(Vec::pop) {
            Some(address) => address,
            None => self.grow(&mut state, size_of_class(class_of(bytes)), alignment)?,
        };
        state.count_in(bytes);
        Some(address)
    }

    /// Caches a block that `allocate` returned for the same arguments.
    pub fn free(&self, address: usize, bytes: usize, alignment: usize) {
        let list = list_of(bytes, alignment);
        let mut state = self.state.lock();
        if state.cache.len() <= list {
            state.cache.resize_with(list + 1, Vec::new);
        }
        state.cache[list].push(address);
        state.stats.in_use -= bytes;
        // After the limit was lowered, a cached block would let later allocations past it.
        self.make_room(&mut state, 0);
    }

    /// Stops counting a block that `allocate` returned for `bytes`, and gives its size. The caller has to release it.
    pub fn give_up(&self, bytes: usize) -> usize {
        let size = size_of_class(class_of(bytes));
        let mut state = self.state.lock();
        state.stats.reserved -= size;
        state.stats.in_use -= bytes;
        size
    }

    /// Counts memory that was allocated elsewhere. Returns false if it does not fit.
    pub fn adopt(&self, bytes: usize) -> bool {
        let mut state = self.state.lock();
        let fits = self.make_room(&mut state, bytes);
        if fits {
            state.stats.reserved += bytes;
            state.count_in(bytes);
        }
        fits
    }

    /// Undoes `adopt`.
    pub fn disown(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.stats.reserved -= bytes;
        state.stats.in_use -= bytes;
    }

    /// Returns all cached blocks to the system.
    pub fn release_cache(&self) {
        self.empty_cache(&mut self.state.lock());
    }

    /// The current figures.
    pub fn stats(&self) -> MemoryStats {
        self.state.lock().stats
    }

    /// Bounds later allocations.
    pub fn set_limit(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.stats.limit = bytes.min(self.memory.capacity());
        self.make_room(&mut state, 0);
    }

    /// Starts the peak again from what is in use.
    pub fn reset_peak(&self) {
        let mut state = self.state.lock();
        state.stats.peak = state.stats.in_use;
    }

    fn grow(&self, state: &mut State, size: usize, alignment: usize) -> Option<usize> {
        let needed = state.stats.peak.max(state.stats.in_use.saturating_add(size));
        if state.stats.reserved.saturating_add(size) > needed.saturating_mul(2).max(CACHE_FLOOR) {
            self.empty_cache(state);
        }
        if !self.make_room(state, size) {
            return None;
        }
        let address = self.memory.allocate(size, alignment).or_else(|| {
            self.empty_cache(state);
            self.memory.allocate(size, alignment)
        })?;
        state.stats.reserved += size;
        state.stats.system_allocations += 1;
        Some(address)
    }

    fn make_room(&self, state: &mut State, size: usize) -> bool {
        let fits = |stats: &MemoryStats| {
            stats.reserved.checked_add(size).is_some_and(|total| total <= stats.limit)
        };
        if !fits(&state.stats) {
            self.empty_cache(state);
        }
        fits(&state.stats)
    }

    fn empty_cache(&self, state: &mut State) {
        for (list, blocks) in state.cache.iter_mut().enumerate() {
            for address in blocks.drain(..) {
                let size = size_of_class(list / ALIGNMENTS);
                self.memory.release(address, size, 1 << (list % ALIGNMENTS));
                state.stats.reserved -= size;
            }
        }
    }
}

impl State {
    fn count_in(&mut self, bytes: usize) {
        self.stats.in_use += bytes;
        self.stats.peak = self.stats.peak.max(self.stats.in_use);
        self.stats.allocations += 1;
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.release_cache();
    }
}
