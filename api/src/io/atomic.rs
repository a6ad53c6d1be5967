//! Replacing a file so that a reader, or a crash, finds all of the old contents or all of the new.
//!
//! A writer holds a lock on its temporary file, which the system releases however the process ends.
//! So a temporary file that can be locked is a leftover, and the next save in that folder removes it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use cantus_runtime::{bail, ensure};
use tempfile::NamedTempFile;

use super::failure::system;
use crate::Result;

const PREFIX: &str = ".cantus-";
const SUFFIX: &str = ".partial";
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Where the new contents go.
pub(crate) type Sink<'a> = BufWriter<&'a File>;

/// Gives `path` the contents that `write` makes. On `Err` it keeps those that it had.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
    let target = follow_links(path)?;
    let old = fs::metadata(&target).ok();
    if let Some(old) = &old {
        ensure!(old.is_file(), Io, "it is a folder or a device; give the name of a file");
        ensure!(!old.permissions().readonly(), Io, "it is read-only");
    }
    let folder = folder_of(&target);
    fs::create_dir_all(folder).map_err(system)?;
    remove_leftovers(folder);
    let temporary = locked_temporary(folder)?;
    if let Some(old) = old {
        // File systems that have no permissions refuse this, and then there is nothing to keep.
        let _ = temporary.as_file().set_permissions(old.permissions());
    }
    let mut sink = BufWriter::new(temporary.as_file());
    write(&mut sink)?;
    sink.flush().map_err(system)?;
    drop(sink);
    temporary.as_file().sync_all().map_err(system)?;
    temporary.persist(&target).map_err(|failure| system(failure.error))?;
    sync_folder(folder);
    Ok(())
}

/// The folder that holds `path`.
pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes renames and removals in `folder` outlast a power cut, on the systems that can.
pub(super) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Unlike `canonicalize`, this also follows a link whose target does not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        match fs::read_link(&path) {
            Ok(next) => path = folder_of(&path).join(next),
            Err(_) => return Ok(path),
        }
    }
    bail!(Io, "its symbolic links form a loop")
}

fn locked_temporary(folder: &Path) -> Result<NamedTempFile> {
    loop {
        // `make_in` leaves the permissions to the umask, as for any other new file.
        let temporary = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(SUFFIX)
            .make_in(folder, |path| File::create_new(path))
            .map_err(system)?;
        // Where locks do not work, they fail for `remove_leftovers` too.
        let _ = temporary.as_file().lock();
        // Before it was locked, another writer may have taken it for a leftover.
        if temporary.path().try_exists().map_err(system)? {
            return Ok(temporary);
        }
    }
}

fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
