//! Host memory, as one budget that all devices share.

use std::alloc::{Layout, alloc, dealloc};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Memory;

/// A cache line, and enough for any SIMD load.
pub const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// The kernel lends more than it has and kills the process later, so the bound is kept here.
static CAPACITY: LazyLock<usize> = LazyLock::new(|| system_limit().unwrap_or(isize::MAX as usize));
static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// Hands out blocks whose bytes are all initialised.
pub struct HostMemory;

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes, if bytes >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT }).ok()
}

impl Memory for HostMemory {
    fn allocate(&self, bytes: usize) -> Option<usize> {
        let layout = layout(bytes).filter(|layout| layout.size() > 0)?;
        let take = |taken: usize| taken.checked_add(bytes).filter(|total| total <= &*CAPACITY);
        TAKEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        // SAFETY: the size is not zero.
        let block = unsafe { alloc(layout) };
        if block.is_null() {
            TAKEN.fetch_sub(bytes, Ordering::Relaxed);
            return None;
        }
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            // SAFETY: the range is ours and page-aligned, and the advice changes no contents.
            unsafe { libc::madvise(block.cast(), bytes, libc::MADV_HUGEPAGE) };
        }
        // SAFETY: the block has `bytes` bytes. Kernels may then make slices of it.
        unsafe { block.write_bytes(0, bytes) };
        Some(block.expose_provenance())
    }

    fn release(&self, address: usize, bytes: usize) {
        if let Some(layout) = layout(bytes) {
            // SAFETY: only pools hold a `HostMemory`, and they release each block once, with its size.
            unsafe { dealloc(std::ptr::with_exposed_provenance_mut(address), layout) };
            TAKEN.fetch_sub(bytes, Ordering::Relaxed);
        }
    }

    fn capacity(&self) -> usize {
        *CAPACITY
    }
}

/// Nine tenths of the machine's memory or of the tightest enclosing cgroup's limit. The rest is left
/// to the program itself. Only Linux has these files.
fn system_limit() -> Option<usize> {
    let read = |path: &std::path::Path| std::fs::read_to_string(path).ok();
    let meminfo = read("/proc/meminfo".as_ref())?;
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    let mut limit = total.trim_end_matches("kB").trim().parse::<usize>().ok()?.checked_mul(1024)?;
    for line in read("/proc/self/cgroup".as_ref()).unwrap_or_default().lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for folder in std::path::Path::new(group.trim_start_matches('/')).ancestors() {
            let text = read(&std::path::Path::new(root).join(folder).join(file));
            limit = limit.min(text.and_then(|text| text.trim().parse().ok()).unwrap_or(limit));
        }
    }
    Some(limit / 10 * 9)
}
