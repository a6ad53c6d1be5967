//! Saving weights as shards or as one file, in place of either.
//!
//! Besides the target, a save removes only shards that the target's index lists, and of those none that
//! is read-only, a link, or listed by another index too. It never writes over a shard.

use std::fs;
use std::io::Write;
use std::path::Path;

use cantus_runtime::{bail, ensure};
use serde_json::json;

use super::State;
use super::atomic::{self, folder_of};
use super::failure::system;
use super::journal::{Journal, is_removable};
use super::safetensors::{Contents, MAX_HEADER, Metadata, check_values};
use super::shards::{self, EXTENSION, index_of};
use crate::maps::map_of;
use crate::{Result, Tensor};

type Shard<'a> = Vec<(&'a String, &'a Tensor)>;

fn size(tensor: &Tensor) -> u64 {
    tensor.valid().map_or(0, |tensor| (tensor.numel() * tensor.dtype().size()) as u64)
}

fn split(state: &State, limit: u64) -> Vec<Shard<'_>> {
    let (mut shards, mut used) = (Vec::<Shard>::new(), 0u64);
    for (name, tensor) in state {
        used = used.saturating_add(size(tensor));
        match shards.last_mut() {
            Some(shard) if used <= limit => shard.push((name, tensor)),
            _ => {
                shards.push(vec![(name, tensor)]);
                used = size(tensor);
            }
        }
    }
    shards
}

/// An index that [`shards::parse_index`] will accept.
fn index_text(shards: &[Shard], names: &[String]) -> Result<String> {
    let placed = shards.iter().zip(names);
    let weight_map = map_of(
        placed.flat_map(|(shard, name)| shard.iter().map(move |(tensor, _)| (*tensor, name))),
    );
    let total: u64 = shards.iter().flatten().map(|(_, tensor)| size(tensor)).sum();
    let index = json!({ "metadata": { "total_size": total }, "weight_map": weight_map });
    let text = format!("{index:#}\n");
    ensure!(
        text.len() as u64 <= MAX_HEADER,
        Argument,
        "its index would be over {MAX_HEADER} bytes"
    );
    check_values(text.as_bytes()).map_err(|cause| cause.prefixed("it has too many tensors: "))?;
    Ok(text)
}

fn is_present(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok()
}

/// The first set of names that no file has and no index lists.
fn free_names(folder: &Path, stem: &str, count: usize) -> Result<Vec<String>> {
    // An index that cannot be read needs no care here: its shards are present.
    let listed = shards::listed_in(folder).unwrap_or_default();
    let is_free = |name: &String| !listed.contains(name) && !is_present(&folder.join(name));
    let names = |set| Vec::from_iter((1..=count).map(|n| shards::name(stem, n, count, set)));
    match (0..u32::MAX).map(names).find(|names| names.iter().all(is_free)) {
        Some(names) => Ok(names),
        None => bail!(Io, "all names for its shards are taken"),
    }
}

/// The shards that were saved under the name `path`.
fn old_shards(path: &Path) -> Vec<String> {
    shards::listed_by(&index_of(path)).unwrap_or_default()
}

/// The file whose owner and permissions the weights under the name `path` have now.
fn old_access(path: &Path) -> Option<fs::Metadata> {
    let of_shard = |name: &String| fs::metadata(folder_of(path).join(name)).ok();
    fs::metadata(path).ok().or_else(|| old_shards(path).iter().find_map(of_shard))
}

/// Has the journal remove the shards of `path` once its index is gone.
fn supersede(path: &Path, journal: &mut Journal) -> Result<()> {
    old_shards(path).iter().try_for_each(|name| {
        let file = fs::symlink_metadata(folder_of(path).join(name));
        file.map_or(Ok(()), |file| journal.note(name, &file))
    })
}

/// Writes one file, and removes the shards of that name, which would still load by their index.
pub(super) fn write_whole(path: &Path, state: &State, metadata: &Metadata) -> Result<()> {
    atomic::replace_like(path, old_access(path), |sink| {
        Contents::new(state).write(sink, metadata)
    })?;
    if is_present(&index_of(path)) || is_present(&Journal::path_of(path)) {
        // The save has succeeded, and a whole file is loaded in preference to an index.
        let _ = remove_set(path);
    }
    Ok(())
}

/// The set stays whole unless it is as [`write`] leaves it: a link may lead to the data just saved.
fn remove_set(path: &Path) -> Result<()> {
    let (mut journal, index) = (Journal::open(path)?, index_of(path));
    let removable = |file: &Path| fs::symlink_metadata(file).is_ok_and(|file| is_removable(&file));
    let may_go = |name: &String| {
        let file = folder_of(path).join(name);
        shards::is_shard(name) && !path.ends_with(name) && (removable(&file) || !is_present(&file))
    };
    if removable(path) && removable(&index) && shards::listed_by(&index)?.iter().all(may_go) {
        supersede(path, &mut journal)?;
        fs::remove_file(index).map_err(system)?;
    }
    Ok(())
}

/// Writes shards and an index in place of `path`. No file of the old index is touched until the new
/// index has replaced it, so a reader never finds a mixture.
pub(super) fn write(path: &Path, state: &State, metadata: &Metadata, limit: u64) -> Result<()> {
    ensure!(!path.is_dir(), Io, "it is a folder; give a name in it, like \"model.safetensors\"");
    let name = path.file_name().and_then(|name| name.to_str());
    let Some(stem) = name.and_then(|name| name.strip_suffix(EXTENSION)) else {
        bail!(Argument, "sharded weights need a name that ends in {EXTENSION:?}")
    };
    let (folder, index, shards) = (folder_of(path), index_of(path), split(state, limit));
    fs::create_dir_all(folder).map_err(system)?;
    let mut journal = Journal::open(path)?;
    atomic::replaceable(path)?;
    let old_index = atomic::replaceable(&index).map_err(|error| error.prefixed("its index: "))?;
    let (names, access) = (free_names(folder, stem, shards.len())?, old_access(path));
    let text = index_text(&shards, &names)?;

    for (shard, name) in shards.iter().zip(&names) {
        let (contents, target) = (Contents::new(shard.iter().copied()), folder.join(name));
        let staged = atomic::stage(folder, access.as_ref(), |sink| contents.write(sink, metadata))?;
        journal.note(name, &staged.as_file().metadata().map_err(system)?)?;
        ensure!(!is_present(&target), Io, "another program has made {name:?} meanwhile");
        atomic::publish(staged, &target)?;
    }
    let staged = atomic::stage(folder, old_index.or(access).as_ref(), |sink| {
        sink.write_all(text.as_bytes()).map_err(system)
    })?;
    supersede(path, &mut journal)?;
    // A link is not followed: an index names shards beside it, so its target is another set's.
    atomic::publish(staged, &index)?;
    // A whole file of this name would be loaded in place of the index.
    if path.exists() {
        fs::remove_file(path).map_err(system)?;
        atomic::sync_folder(folder);
    }
    Ok(())
}
