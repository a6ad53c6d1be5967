//! The metadata that makes a safetensors file a checkpoint, and the checksum in it.

use cantus_runtime::{bail, ensure, error};
use serde_json::json;

use super::entry::little_endian;
use super::failure::of_tensor;
use super::safetensors::{Metadata, tag};
use super::{Archive, State};
use crate::{DType, Result};

pub(super) const VERSION: u64 = 1;
pub(super) const VERSION_KEY: &str = "cantus.checkpoint";
pub(super) const PARTS_KEY: &str = "cantus.parts";
pub(super) const CHECKSUM_KEY: &str = "cantus.crc32";

/// Either key will do, since the damage may be in the other.
pub(super) fn is_checkpoint(metadata: &Metadata) -> bool {
    metadata.contains_key(VERSION_KEY) || metadata.contains_key(CHECKSUM_KEY)
}

pub(super) fn field<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a str> {
    let text = metadata.get(key).ok_or_else(|| error!(Format, "it is damaged: it lacks {key:?}"));
    text.map(String::as_str)
}

/// Checks the version and the checksum of a checkpoint, which reads all of it.
pub(super) fn verify(archive: &Archive) -> Result<()> {
    let field = |key| field(archive.metadata(), key);
    let version = field(VERSION_KEY)?;
    match version.parse() {
        Ok(VERSION) => {}
        Ok(newer) if newer > VERSION => bail!(
            Format,
            "it is a checkpoint of version {newer}, and this Cantus reads up to {VERSION}; upgrade it"
        ),
        _ => bail!(Format, "it is damaged: {version:?} is not a checkpoint version"),
    }
    let mut checksum = Checksum::new(field(PARTS_KEY)?);
    for name in archive.names() {
        let (file, entry) = archive.entry(name)?;
        let sum = file.crc32(entry.range.clone())?;
        checksum.add(name, entry.description.dtype, &entry.description.shape, sum)?;
    }
    ensure!(
        checksum.finish() == field(CHECKSUM_KEY)?,
        Format,
        "it is damaged or was edited: the checksum does not match; `Archive::salvage` reads it as it is"
    );
    Ok(())
}

/// Refuses a checkpoint's metadata for other tensors than its own, which would not load again.
pub(super) fn check_copy(tensors: &State, metadata: &Metadata) -> Result<()> {
    if !is_checkpoint(metadata) {
        return Ok(());
    }
    let mut checksum = Checksum::new(field(metadata, PARTS_KEY).unwrap_or_default());
    for (name, tensor) in tensors {
        let data = tensor.read().wait().map_err(of_tensor(name))?;
        checksum.add(name, data.dtype(), data.shape(), crc32fast::hash(&little_endian(&data)))?;
    }
    ensure!(
        metadata.contains_key(VERSION_KEY)
            && metadata.get(CHECKSUM_KEY) == Some(&checksum.finish()),
        Argument,
        "the metadata is that of a checkpoint with other contents; leave out the keys \"cantus.*\""
    );
    Ok(())
}

/// It covers the contents and not their places in the file, so it survives a copy by another library.
pub(super) struct Checksum(crc32fast::Hasher);

impl Checksum {
    pub fn new(parts: &str) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(format!("{parts}\n").as_bytes());
        Self(hasher)
    }

    /// Tensors must come in the order of their names.
    pub fn add(&mut self, name: &str, dtype: DType, shape: &[usize], data: u32) -> Result<()> {
        let line = format!("{name} {} {} {data:08x}\n", tag(dtype)?, json!(shape));
        self.0.update(line.as_bytes());
        Ok(())
    }

    pub fn finish(self) -> String {
        format!("{:08x}", self.0.finalize())
    }
}
