//! A writer that keeps its first failure aside, and from then on only counts.
//!
//! A `ZipWriter` that has met a failure tries to finish when it is dropped, and prints the next one.

use std::cell::OnceCell;
use std::io::{self, Seek, SeekFrom, Write};

use super::source::sought;

pub(super) struct Absorbing<'a, W> {
    sink: W,
    failure: &'a OnceCell<io::Error>,
    at: u64,
    end: u64,
}

impl<'a, W> Absorbing<'a, W> {
    pub fn new(sink: W, failure: &'a OnceCell<io::Error>) -> Self {
        Self { sink, failure, at: 0, end: 0 }
    }

    fn attempt(&mut self, action: impl FnOnce(&mut W) -> io::Result<()>) {
        if self.failure.get().is_none()
            && let Err(cause) = action(&mut self.sink)
        {
            self.failure.get_or_init(|| cause);
        }
    }
}

impl<W: Write> Write for Absorbing<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|sink| sink.write_all(bytes));
        self.at += bytes.len() as u64;
        self.end = self.end.max(self.at);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Absorbing<'_, W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.attempt(|sink| sink.seek(to).map(drop));
        self.at = sought(to, self.at, self.end)?;
        Ok(self.at)
    }
}
