//! Replacing a file so that a reader, or a crash, finds all of the old contents or all of the new.
//!
//! A writer holds a lock on its temporary file, which the system releases however the process ends.
//! So a temporary file that can be locked is a leftover, and the next save in that folder removes it.

use std::fs::{self, File, Metadata};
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
    replace_like(path, None, write)
}

/// [`replace`]. If there is no old file, the new one gets the owner and permissions of `model`.
pub(super) fn replace_like(
    path: &Path,
    model: Option<Metadata>,
    write: impl FnOnce(&mut Sink) -> Result<()>,
) -> Result<()> {
    let target = follow_links(path)?;
    let model = replaceable(&target)?.or(model);
    publish(stage(folder_of(&target), model.as_ref(), write)?, &target)
}

/// The file at `path`, if there is one. Fails if a save must not replace it.
pub(super) fn replaceable(path: &Path) -> Result<Option<Metadata>> {
    let Ok(old) = fs::metadata(path) else { return Ok(None) };
    ensure!(old.is_file(), Io, "it is a folder or a device; give the name of a file");
    ensure!(!old.permissions().readonly(), Io, "it is read-only");
    Ok(Some(old))
}

/// A temporary file in `folder`, with the owner and permissions of `model`, whose contents are on disk.
pub(super) fn stage(
    folder: &Path,
    model: Option<&Metadata>,
    write: impl FnOnce(&mut Sink) -> Result<()>,
) -> Result<NamedTempFile> {
    fs::create_dir_all(folder).map_err(system)?;
    remove_leftovers(folder);
    let temporary = locked_temporary(folder)?;
    if let Some(model) = model {
        copy_access(model, temporary.as_file());
    }
    let mut sink = BufWriter::new(temporary.as_file());
    write(&mut sink)?;
    sink.flush().map_err(system)?;
    drop(sink);
    temporary.as_file().sync_all().map_err(system)?;
    Ok(temporary)
}

/// Gives a staged file its name.
pub(super) fn publish(staged: NamedTempFile, target: &Path) -> Result<()> {
    staged.persist(target).map_err(|failure| system(failure.error))?;
    sync_folder(folder_of(target));
    Ok(())
}

/// File systems that have no owners or permissions refuse this, and then there is nothing to keep.
#[cfg(unix)]
fn copy_access(model: &Metadata, file: &File) {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
    let mut mode = model.mode();
    if model.permissions().readonly() {
        // The model is a protected shard, and its successor is not.
        mode |= 0o200;
    }
    if fchown(file, None, Some(model.gid())).is_err()
        && file.metadata().is_ok_and(|own| own.gid() != model.gid())
    {
        // Another group gets no more than everybody had.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    let _ = file.set_permissions(fs::Permissions::from_mode(mode));
    // Only root can give a file away.
    let _ = fchown(file, Some(model.uid()), None);
}

/// Elsewhere the only permission is that to write, which a new file has.
#[cfg(not(unix))]
fn copy_access(_: &Metadata, _: &File) {}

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
