//! A file that is read through the page cache, without a buffer of its own.

use std::fs::File;
use std::io;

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
