//! Host memory, as one budget that all devices share.
//!
//! Linux lends more than it has, and kills a process once the pages are touched. So the pools' total is
//! bounded here, and whoever is about to fill much memory first asks what the system has left.

use std::alloc::{Layout, alloc, dealloc};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::system::{self, Figures};
use crate::sched::ALIGNMENT;
use crate::{Memory, Result, error, registry};

const HUGE_PAGE: usize = 2 << 20;
/// The system is asked once for this many bytes, and takes far less time to answer than to supply them.
const BETWEEN_QUESTIONS: usize = 16 << 20;

static CAPACITY: LazyLock<usize> = LazyLock::new(|| capacity_of(figures()));
static TAKEN: AtomicUsize = AtomicUsize::new(0);
static GATE: Gate = Gate::new();

fn figures() -> Option<Figures> {
    if cfg!(target_os = "linux") { system::figures("/".as_ref()) } else { None }
}

/// A tenth is left to the program itself.
fn capacity_of(figures: Option<Figures>) -> usize {
    figures.map_or(isize::MAX as usize, |all| all.total / 10 * 9)
}

/// Admits memory that the system can supply. Its counts only ration, so they are relaxed.
struct Gate {
    since_question: AtomicUsize,
    /// Admitted, and not yet in the system's figures.
    being_filled: AtomicUsize,
}

impl Gate {
    const fn new() -> Self {
        Self { since_question: AtomicUsize::new(0), being_filled: AtomicUsize::new(0) }
    }

    /// Runs `fill`, which touches `bytes` of new memory, unless they are not there.
    fn admit<T>(
        &self,
        bytes: usize,
        ask: impl FnOnce() -> Option<Figures>,
        fill: impl FnOnce() -> T,
    ) -> Option<T> {
        let step = bytes.min(BETWEEN_QUESTIONS);
        if self.since_question.fetch_add(step, Ordering::Relaxed) + step < BETWEEN_QUESTIONS {
            return Some(fill());
        }
        let more = |others: usize| others.checked_add(bytes);
        let others =
            self.being_filled.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).ok()?;
        let needed = (others + bytes).saturating_add(2 * BETWEEN_QUESTIONS);
        // After a refusal the next caller asks too, however little it wants.
        let filled = ask().is_none_or(|all| needed <= all.available).then(|| {
            self.since_question.store(0, Ordering::Relaxed);
            fill()
        });
        self.being_filled.fetch_sub(bytes, Ordering::Relaxed);
        filled
    }
}

/// A `Vec` outside every pool, in which `fill` puts `len` elements, or an error if the host lacks the room.
pub fn host_vec<T>(len: usize, mut fill: impl FnMut(&mut Vec<T>) -> Result<()>) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    let mut values = Vec::<T>::new();
    with_room(bytes, &mut || {
        values.try_reserve_exact(len).ok()?;
        prefer_huge_pages(values.as_mut_ptr().cast(), bytes);
        Some(fill(&mut values))
    })?;
    Ok(values)
}

/// Runs `fill` once the host has `bytes` for it. It gives `None` if the allocator refuses them.
fn with_room(bytes: usize, fill: &mut dyn FnMut() -> Option<Result<()>>) -> Result<()> {
    let mut attempt = || GATE.admit(bytes, figures, &mut *fill).flatten();
    let filled = attempt().or_else(|| {
        registry::release_caches();
        attempt()
    });
    filled.ok_or_else(|| error!(OutOfMemory, "out of memory: the host lacks {bytes} bytes"))?
}

/// Faulting in small pages takes longer than filling them.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    #[cfg(target_os = "linux")]
    {
        let skipped = start.align_offset(HUGE_PAGE);
        let whole = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if whole > 0 {
            // SAFETY: this advice changes no contents, whatever the range.
            unsafe {
                libc::madvise(start.wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE)
            };
        }
    }
}

fn take(bytes: usize) -> Option<()> {
    let more = |taken: usize| taken.checked_add(bytes).filter(|total| total <= &*CAPACITY);
    TAKEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).ok().map(drop)
}

/// Counts a `Vec` that has become a buffer against the budget until it is dropped.
pub struct HostShare(usize);

impl HostShare {
    /// Fails if the budget lacks `bytes` even with all caches emptied.
    pub fn take(bytes: usize) -> Result<Self> {
        let retry =
            || (bytes <= *CAPACITY).then(registry::release_caches).and_then(|()| take(bytes));
        take(bytes).or_else(retry).map(|()| Self(bytes)).ok_or_else(|| {
            let (taken, limit) = (TAKEN.load(Ordering::Relaxed), *CAPACITY);
            error!(
                OutOfMemory,
                "out of host memory: {bytes} bytes are needed, with {taken} in use by all devices \
                 and a limit of {limit}"
            )
        })
    }
}

impl Drop for HostShare {
    fn drop(&mut self) {
        TAKEN.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Hands out blocks whose bytes are all initialised.
pub struct HostMemory;

/// A large block for kernels starts at a huge page. Any other alignment is exact, since a `Vec` may free the block.
fn layout(bytes: usize, alignment: usize) -> Option<Layout> {
    let is_huge = alignment == ALIGNMENT && bytes >= HUGE_PAGE;
    Layout::from_size_align(bytes, if is_huge { HUGE_PAGE } else { alignment }).ok()
}

fn zeroed(layout: Layout) -> Option<usize> {
    // SAFETY: the size is not zero.
    let block = (layout.size() > 0).then(|| unsafe { alloc(layout) }).filter(|at| !at.is_null())?;
    prefer_huge_pages(block, layout.size());
    // SAFETY: the block has that many bytes. Kernels may then make slices of it.
    unsafe { block.write_bytes(0, layout.size()) };
    Some(block.expose_provenance())
}

impl HostMemory {
    /// Makes a block the `Vec` of its first `len` elements, which leaves the budget.
    ///
    /// # Safety
    /// The block was allocated for `bytes` and the alignment of `T`, starts with `len` valid elements, and is the
    /// caller's alone. `bytes` is a multiple of the size of `T`.
    pub unsafe fn into_vec<T>(address: usize, bytes: usize, len: usize) -> Vec<T> {
        TAKEN.fetch_sub(bytes, Ordering::Relaxed);
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: by the caller's promise, the global allocator made it with the layout of this capacity.
        unsafe { Vec::from_raw_parts(start, len, bytes / size_of::<T>()) }
    }
}

impl Memory for HostMemory {
    fn allocate(&self, bytes: usize, alignment: usize) -> Option<usize> {
        let layout = layout(bytes, alignment)?;
        take(bytes)?;
        let block = GATE.admit(bytes, figures, || zeroed(layout)).flatten();
        if block.is_none() {
            TAKEN.fetch_sub(bytes, Ordering::Relaxed);
        }
        block
    }

    fn release(&self, address: usize, bytes: usize, alignment: usize) {
        if let Some(layout) = layout(bytes, alignment) {
            // SAFETY: only pools hold a `HostMemory`, and they release each block once, as it was asked for.
            unsafe { dealloc(std::ptr::with_exposed_provenance_mut(address), layout) };
            TAKEN.fetch_sub(bytes, Ordering::Relaxed);
        }
    }

    fn capacity(&self) -> usize {
        *CAPACITY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn leaving(available: usize) -> impl Fn() -> Option<Figures> + Copy {
        move || Some(Figures { total: usize::MAX, available })
    }

    #[test]
    fn what_others_are_filling_is_not_available() {
        let (gate, ask) = (Gate::new(), leaving(3 * GIB));
        assert_eq!(gate.admit(3 * GIB, ask, || ()), None);
        assert_eq!(gate.admit(2 * GIB, ask, || gate.admit(GIB, ask, || ())), Some(None));
        assert_eq!(gate.admit(2 * GIB, ask, || ()), Some(()));
    }

    #[test]
    fn small_blocks_add_up_to_a_refusal_that_lasts() {
        let gate = Gate::new();
        let admitted = (0..100).filter_map(|_| gate.admit(1 << 20, leaving(0), || ()));
        assert_eq!(admitted.count(), 15);
    }

    #[test]
    fn without_figures_only_the_allocator_refuses() {
        assert_eq!(capacity_of(None), isize::MAX as usize);
        assert_eq!(Gate::new().admit(1 << 60, || None, || ()), Some(()));
        assert_eq!(layout(1 << 60, ALIGNMENT).and_then(zeroed), None);
    }

    /// The system would lend this much, and `fill` touches none of it.
    #[test]
    #[cfg(target_os = "linux")]
    fn a_vec_of_all_that_is_left_is_refused() {
        let all = figures().unwrap();
        let error = host_vec::<u8>(all.available.max(all.total), |_| Ok(())).unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::OutOfMemory);
    }
}
