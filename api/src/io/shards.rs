//! Weights in several safetensors files with an index, and the folders that Hugging Face keeps them in.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use cantus_runtime::{bail, ensure, error};
use serde_json::{Value, json};

use super::atomic::{self, folder_of};
use super::failure::system;
use super::safetensors::{Contents, MAX_HEADER, Metadata, check_values};
use super::source::Source;
use super::{State, detect};
use crate::{Result, Tensor};

const EXTENSION: &str = ".safetensors";
const INDEX: &str = ".index.json";
/// Marks shards that were written while others of the usual names were still in use.
const SECOND_SET: &str = "-b";

fn index_of(path: &Path) -> PathBuf {
    let mut index = path.as_os_str().to_owned();
    index.push(INDEX);
    index.into()
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).map_err(system)?.flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// The file that `path` stands for: itself, the index that it was sharded into, or a folder's weights.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    let whole_or_index =
        |path: &Path| [path.to_owned(), index_of(path)].into_iter().find(|p| p.exists());
    if !path.is_dir() {
        return Ok(whole_or_index(path).unwrap_or_else(|| path.to_owned()));
    }
    if let Some(usual) = whole_or_index(&path.join("model.safetensors")) {
        return Ok(usual);
    }
    let mut names = file_names(path)?;
    let has_pickle = names.iter().any(|name| name.starts_with("pytorch_model"));
    let is_weights = |name: &str| name.strip_suffix(INDEX).unwrap_or(name).ends_with(EXTENSION);
    names.retain(|name| !name.starts_with('.') && is_weights(name));
    // A whole file wins over its own index, as it does by name.
    let counts = |name: &&String| !name.strip_suffix(INDEX).is_some_and(|x| path.join(x).exists());
    let (shards, wholes): (Vec<_>, Vec<_>) =
        names.iter().filter(counts).partition(|name| stem_of(name).is_some());
    match wholes[..] {
        [only] => Ok(path.join(only)),
        [] if !shards.is_empty() => bail!(Format, "the folder has shards but no `*{INDEX}`"),
        [] if has_pickle => {
            bail!(Format, "the folder has only `pytorch_model*`: {}", detect::PICKLE)
        }
        [] => bail!(Io, "the folder has no `*{EXTENSION}` file"),
        _ => bail!(Argument, "the folder has several sets of weights; name one of {wholes:?}"),
    }
}

/// `model`, for a name like `model-00001-of-00002.safetensors`.
fn stem_of(shard: &str) -> Option<&str> {
    let name = shard.strip_suffix(EXTENSION)?;
    let (name, count) = name.strip_suffix(SECOND_SET).unwrap_or(name).rsplit_once("-of-")?;
    let (stem, number) = name.rsplit_once('-')?;
    let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(count)).then_some(stem)
}

/// The names of the tensors that an index puts in each shard.
pub(super) fn parse_index(file: &Source) -> Result<BTreeMap<String, Vec<String>>> {
    ensure!(file.len <= MAX_HEADER, Format, "it is JSON of over {MAX_HEADER} bytes, so no index");
    let text = file.bytes(0..file.len)?;
    check_values(&text)?;
    let index: Value = serde_json::from_slice(detect::without_mark(&text))
        .map_err(|cause| error!(Format, "it is not a valid JSON index: {cause}"))?;
    let Some(weight_map) = index["weight_map"].as_object() else {
        bail!(Format, "it is JSON without a \"weight_map\", so it is not an index of shards")
    };
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in weight_map {
        let Some(shard) = shard.as_str() else { bail!(Format, "{name:?} has no file name") };
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let inside = Path::new(shard).components().all(descends);
        ensure!(inside, Format, "the shard {shard:?} is outside the index's folder");
        shards.entry(shard.to_owned()).or_default().push(name.clone());
    }
    Ok(shards)
}

fn size(tensor: &Tensor) -> u64 {
    tensor.valid().map_or(0, |tensor| (tensor.numel() * tensor.dtype().size()) as u64)
}

fn split(state: &State, limit: u64) -> Vec<Vec<(&String, &Tensor)>> {
    let (mut shards, mut used) = (Vec::<Vec<_>>::new(), 0u64);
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

/// An index that [`parse_index`] will accept.
fn index_text(shards: &[Vec<(&String, &Tensor)>], names: &[String]) -> Result<String> {
    let placed = shards.iter().zip(names);
    let weight_map = BTreeMap::from_iter(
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

/// Removes the index and the shards that a whole file at `path` has replaced, which would still load.
/// They stay unless they are as [`write()`] leaves them: a link may lead to the very data that was saved.
pub(super) fn remove(path: &Path) {
    let (index, name) = (index_of(path), path.file_name().and_then(|name| name.to_str()));
    let Some(stem) = name.and_then(|name| name.strip_suffix(EXTENSION)) else { return };
    let Ok(old) = Source::open(&index).and_then(|file| parse_index(&file)) else { return };
    let shards = Vec::from_iter(old.keys().map(|shard| folder_of(path).join(shard)));
    let is_plain = |file: &Path| match fs::symlink_metadata(file) {
        Ok(file) => file.is_file() && !file.permissions().readonly(),
        Err(cause) => cause.kind() == std::io::ErrorKind::NotFound,
    };
    if old.keys().all(|shard| stem_of(shard) == Some(stem))
        && shards.iter().map(PathBuf::as_path).chain([path, &index]).all(is_plain)
        && fs::remove_file(index).is_ok()
    {
        shards.into_iter().for_each(|shard| _ = fs::remove_file(shard));
    }
}

/// Writes shards and an index in place of `path`. No file of the old index is touched until the new
/// index has replaced it, so a reader never finds a mixture.
pub(super) fn write(path: &Path, state: &State, metadata: &Metadata, limit: u64) -> Result<()> {
    ensure!(!path.is_dir(), Io, "it is a folder; give a name in it, like \"model.safetensors\"");
    let name = path.file_name().and_then(|name| name.to_str());
    let Some(stem) = name.and_then(|name| name.strip_suffix(EXTENSION)) else {
        bail!(Argument, "sharded weights need a name that ends in {EXTENSION:?}")
    };
    let is_protected = fs::metadata(path).is_ok_and(|old| old.permissions().readonly());
    ensure!(!is_protected, Io, "it is read-only");
    let (folder, index, shards) = (folder_of(path), index_of(path), split(state, limit));
    let names_with = |mark: &str| -> Vec<String> {
        let count = shards.len();
        (1..=count).map(|n| format!("{stem}-{n:05}-of-{count:05}{mark}{EXTENSION}")).collect()
    };
    let old = Source::open(&index).and_then(|file| parse_index(&file)).unwrap_or_default();
    let taken = names_with("").iter().any(|name| old.contains_key(name));
    let names = names_with(if taken { SECOND_SET } else { "" });

    let text = index_text(&shards, &names)?;
    let written = shards.iter().zip(&names).try_for_each(|(shard, name)| {
        let contents = Contents::new(shard.iter().copied());
        atomic::replace(&folder.join(name), |sink| contents.write(sink, metadata))
    });
    let published = written.and_then(|()| {
        atomic::replace(&index, |sink| sink.write_all(text.as_bytes()).map_err(system))
    });
    if published.is_err() {
        for name in names.iter().filter(|name| !old.contains_key(*name)) {
            let _ = fs::remove_file(folder.join(name));
        }
        return published;
    }
    // A whole file of this name would be loaded in place of the index.
    if path.exists() {
        fs::remove_file(path).map_err(system)?;
        atomic::sync_folder(folder);
    }
    for stale in file_names(folder).unwrap_or_default() {
        if stem_of(&stale) == Some(stem) && !names.contains(&stale) {
            let _ = fs::remove_file(folder.join(stale));
        }
    }
    Ok(())
}
