//! A file that is read through the page cache, without a buffer of its own.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;

use memmap2::Mmap;

/// A read-only memory map of a whole file.
pub struct MappedFile {
    file: File,
    map: Mmap,
}

impl MappedFile {
    /// Maps `file`, which must be a regular file.
    pub fn new(file: File) -> io::Result<Self> {
        // SAFETY: the map is sound while nobody writes to the file in place, which no process can rule
        // out; callers document that condition. Cantus itself replaces files by renaming, which leaves a
        // map intact, and no tensor points into a map.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self { file, map })
    }

    /// Its contents. Fails if the file has shrunk, since touching a lost page would raise `SIGBUS`.
    pub fn bytes(&self) -> io::Result<&[u8]> {
        if self.file.metadata()?.len() < self.map.len() as u64 {
            return Err(io::Error::other("the file was truncated after it was opened"));
        }
        Ok(&self.map)
    }
}

/// Asks for huge pages behind the room that a map is about to be copied into. Faulting in small ones
/// takes longer than the copy.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn prefer_huge_pages<T>(room: &mut [MaybeUninit<T>]) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let start = room.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        let bytes = size_of_val(room).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if bytes > 0 {
            // SAFETY: the range is page-aligned and inside `room`, and the advice changes no contents.
            unsafe { libc::madvise(start.add(skipped).cast(), bytes, libc::MADV_HUGEPAGE) };
        }
    }
}
