//! The lock on a set of shards, and a record of the files that its writer may have to remove.
//!
//! A save notes each shard before it puts it in place, and each that it is about to supersede. However
//! the save ends, those that no index lists are then garbage. If its process dies, the next save under
//! that name finds the record and removes them. A name alone never proves that a file is ours.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde_json::json;

use super::atomic::folder_of;
use super::failure::system;
use super::shards;
use super::source::is_at;
use crate::Result;

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    /// Names in its folder, each with the [`stamp`] of the file that is meant.
    noted: Vec<(String, String)>,
}

/// Tells a file from a later one of the same name, and survives a rename.
fn stamp(file: &Metadata) -> String {
    let age = file.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("{} {}", file.len(), age.unwrap_or_default().as_nanos())
}

/// Whether a save may remove the file that `symlink_metadata` describes so.
pub(super) fn is_removable(file: &Metadata) -> bool {
    file.is_file() && !file.permissions().readonly()
}

impl Journal {
    /// Where the journal of the weights named `set` is kept.
    pub fn path_of(set: &Path) -> PathBuf {
        let name = set.file_name().unwrap_or_default().as_encoded_bytes();
        folder_of(set).join(format!(".cantus-{:08x}.journal", crc32fast::hash(name)))
    }

    /// Waits for any other writer of `set`, and clears up after one that died.
    pub fn open(set: &Path) -> Result<Self> {
        let path = Self::path_of(set);
        let named = |cause| system(format!("{}: {cause}", path.display()));
        let (file, is_locked) = loop {
            let file = File::options().read(true).append(true).create(true).open(&path);
            let file = file.map_err(named)?;
            let is_locked = file.lock().is_ok();
            // The writer that held the lock has removed its file.
            if is_at(&file, &path) {
                break (file, is_locked);
            }
        };
        // Where locks do not work, the writer of these lines may be alive.
        let text = if is_locked { io::read_to_string(&file).map_err(named)? } else { "".into() };
        let noted = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let journal = Self { path, file, noted };
        // This frees their room and their names. If it fails, `drop` tries again.
        let _ = journal.sweep();
        Ok(journal)
    }

    /// Marks `file`, which has or will have this name, for removal whenever no index lists it.
    pub fn note(&mut self, name: &str, file: &Metadata) -> Result<()> {
        let entry = (name.to_owned(), stamp(file));
        // The line before may have been cut short.
        self.file.write_all(format!("\n{}", json!(entry)).as_bytes()).map_err(system)?;
        self.noted.push(entry);
        Ok(())
    }

    fn sweep(&self) -> Result<()> {
        if self.noted.is_empty() {
            return Ok(());
        }
        let folder = folder_of(&self.path);
        let listed = shards::listed_in(folder)?;
        for (name, noted) in &self.noted {
            let is_meant = |file| is_removable(&file) && stamp(&file) == *noted;
            let path = folder.join(name);
            if shards::is_shard(name)
                && !listed.contains(name)
                && fs::symlink_metadata(&path).is_ok_and(is_meant)
            {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.sweep().is_ok() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
