//! Weights in several safetensors files with an index, and the folders that Hugging Face keeps them in.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use cantus_runtime::{bail, ensure, error, sort_by};
use serde_json::Value;

use super::failure::system;
use super::safetensors::{MAX_HEADER, check_values};
use super::source::Source;
use super::{detect, listing};
use crate::{ErrorKind, Result};

pub(super) const EXTENSION: &str = ".safetensors";
const INDEX: &str = ".index.json";
/// Marks shards that were written while the usual names were taken. Further sets add a number.
const MARK: &str = "-b";

pub(super) fn index_of(path: &Path) -> PathBuf {
    let mut index = path.as_os_str().to_owned();
    index.push(INDEX);
    index.into()
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).map_err(system)?.flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    sort_by(&mut names, Ord::cmp);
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
    let is_weights = |name: &str| name.strip_suffix(INDEX).unwrap_or(name).ends_with(EXTENSION);
    names.retain(|name| !name.starts_with('.') && is_weights(name));
    // A whole file wins over its own index, as it does by name.
    let counts = |name: &&String| !name.strip_suffix(INDEX).is_some_and(|x| path.join(x).exists());
    let (shards, wholes): (Vec<_>, Vec<_>) =
        names.iter().filter(counts).partition(|name| is_shard(name));
    match wholes[..] {
        [only] => Ok(path.join(only)),
        [] if !shards.is_empty() => bail!(Format, "the folder has shards but no `*{INDEX}`"),
        [] => whole_or_index(&path.join("pytorch_model.bin")).ok_or_else(|| {
            error!(Io, "the folder has no `*{EXTENSION}` file and no `pytorch_model.bin`")
        }),
        _ => {
            let sets = listing::names(&wholes);
            bail!(Argument, "the folder has several sets of weights; name one of {sets}")
        }
    }
}

/// The name of shard `number` of `count`. That of set 0 is the usual one.
pub(super) fn name(stem: &str, number: usize, count: usize, set: u32) -> String {
    let mark = match set {
        0 => String::new(),
        1 => MARK.to_owned(),
        _ => format!("{MARK}{set}"),
    };
    format!("{stem}-{number:05}-of-{count:05}{mark}{EXTENSION}")
}

/// Whether `file` is a [`name`] like `model-00001-of-00002.safetensors`, with no folder.
pub(super) fn is_shard(file: &str) -> bool {
    let parts = file.strip_suffix(EXTENSION).and_then(|name| name.rsplit_once("-of-"));
    let Some((start, end)) = parts else { return false };
    let Some((_, number)) = start.rsplit_once('-') else { return false };
    let (count, set) = end.split_once(MARK).unwrap_or((end, ""));
    [number, count, set].concat().bytes().all(|byte| byte.is_ascii_digit())
        && number.len().min(count.len()) >= 5
        && Path::new(file).components().count() == 1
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

/// The files that the index at `path` lists.
pub(super) fn listed_by(path: &Path) -> Result<Vec<String>> {
    let shards = parse_index(&Source::open(path)?)?.into_keys();
    Ok(shards.map(|shard| shard.trim_start_matches("./").to_owned()).collect())
}

/// The files that any index in `folder` lists, such as `best.json` or `model.index.json.bak`.
pub(super) fn listed_in(folder: &Path) -> Result<HashSet<String>> {
    let mut listed = HashSet::new();
    for name in file_names(folder)?.iter().filter(|name| name.contains(".json")) {
        let path = folder.join(name);
        match listed_by(&path) {
            Ok(shards) => listed.extend(shards),
            // An index that cannot be read just now may list anything.
            Err(error)
                if error.kind() == ErrorKind::Io && name.ends_with(INDEX) && path.is_file() =>
            {
                return Err(error);
            }
            Err(_) => {}
        }
    }
    Ok(listed)
}
