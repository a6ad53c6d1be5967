//! The tensors of a file, or of a set of shards, read only when they are asked for.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use cantus_runtime::{bail, error};
use parking_lot::Mutex;

use super::atomic::folder_of;
use super::detect::{self, Format};
use super::entry::Entry;
use super::failure::{of_tensor, reading};
use super::safetensors::{self, Entries, Metadata};
use super::source::Source;
use super::{State, checksum, gguf, npy, npz, pytorch, shards};
use crate::maps::try_map_of;
use crate::tensor::serve;
use crate::{BlockFormat, DType, Device, Result, Tensor};

/// What NumPy calls an array that was given no name.
const UNNAMED: &str = "arr_0";
/// How often opening starts again because a save has replaced the files meanwhile.
const ATTEMPTS: usize = 100;

/// An open file of tensors. Opening reads only its header; a tensor is copied when it is asked for.
///
/// The file may be removed or replaced meanwhile, as every save of Cantus does. If a program writes
/// over it or truncates it, loading a tensor is an error.
/// That is detected by the file's size and modification time.
///
/// The first tensor that is loaded from a [`Checkpoint`](super::Checkpoint) has the checksum of the whole
/// file checked.
///
/// ```
/// # use cantus::{io, prelude::*};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// io::save(&path, &io::State::from([("bias".into(), Tensor::from([1f32, 2.]))]))?;
///
/// let file = io::Archive::open(&path)?;
/// assert_eq!(file.names().collect::<Vec<_>>(), ["bias"]);
/// assert_eq!((file.dtype("bias")?, file.shape("bias")?), (DType::F32, &[2][..]));
/// assert_eq!(file.tensor("bias", &Device::cpu(0))?.to_vec::<f32>()?, [1., 2.]);
/// # Ok::<(), cantus::Error>(())
/// ```
pub struct Archive {
    path: PathBuf,
    files: Vec<Source>,
    /// With the position of each one's file.
    entries: BTreeMap<String, (usize, Result<Entry>)>,
    metadata: Metadata,
    /// Whether its checksum, if it has one, is still to be checked.
    unverified: Mutex<bool>,
}

impl Archive {
    /// Opens a safetensors or PyTorch file, an index of shards, a folder that holds one of those, a GGUF file, a
    /// `.npz` file, or a `.npy` file, whose array is called `arr_0`. The contents decide the format, not the name.
    ///
    /// In a folder it looks for `model.safetensors`, then its index, then a single set of safetensors
    /// weights, then `pytorch_model.bin` or its index, and follows symbolic links. An index decides which tensors exist,
    /// and cannot name a shard outside its folder. Of a split GGUF file, open the first part. The keys of nested
    /// dictionaries in a PyTorch file are joined by dots, and what is no tensor is left out. An array of an unsupported
    /// type, such as strings or Q2_K, is an error only when it is requested.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        reading(path.as_ref(), || Self::open_plainly(path.as_ref()))
    }

    /// [`open`](Self::open), for the bytes of a single file other than PyTorch's.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let (mut archive, file) =
            (Self::empty(Path::new("the bytes")), Source::in_memory(bytes.into()));
        let contents = reading(&archive.path, || {
            let contents = contents_of(&file, None)?;
            gguf::other_parts(None, &contents.1).map(|_| contents)
        })?;
        archive.keep(file, contents);
        Ok(archive)
    }

    /// [`open`](Self::open), but a checkpoint's checksum and version are not checked. This is for
    /// rescuing what is left of a damaged one, so any value may be wrong.
    ///
    /// The header and the file's length must be intact. Strip a part's name from the names of its
    /// tensors, and pass them to `load_module` or to the part's `prepare`.
    ///
    /// ```
    /// # use cantus::{io, prelude::*};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("run.safetensors");
    /// # io::Checkpoint::new().part("step", &mut 7u8).save(&path)?;
    /// let rescued = io::Archive::salvage(&path)?.tensors(&Device::cpu(0))?;
    /// assert_eq!(rescued["step/value"].item::<u8>()?, 7);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    pub fn salvage(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { unverified: Mutex::new(false), ..Self::open(path)? })
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The shape of a tensor, without loading it.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        reading(&self.path, || Ok(&self.entry(name)?.1.description.shape[..]))
    }

    /// The dtype of a tensor, without loading it.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        reading(&self.path, || Ok(self.entry(name)?.1.description.dtype))
    }

    /// How a tensor of a GGUF file is quantised, if it is. Such a one's [`dtype`](Self::dtype) is `f32`.
    pub fn format(&self, name: &str) -> Result<Option<BlockFormat>> {
        reading(&self.path, || Ok(self.entry(name)?.1.format()))
    }

    /// The text that a safetensors or GGUF file holds beside its tensors. GGUF's numbers, flags and arrays are
    /// written as JSON.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Loads one tensor, unpacked if it is quantised. It does not refer to the file afterwards.
    #[track_caller]
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        serve("load", &[], || reading(&self.path, || self.fetch(name, device)))
    }

    /// Loads the [blocks](BlockFormat) of a tensor that is quantised, or of a half type.
    #[track_caller]
    pub fn blocks(&self, name: &str, device: &Device) -> Result<Tensor> {
        serve("load", &[], || reading(&self.path, || self.fetch_blocks(name, device)))
    }

    /// Loads every tensor.
    #[track_caller]
    pub fn tensors(&self, device: &Device) -> Result<State> {
        serve("load", &[], || reading(&self.path, || self.fetch_all("", device)))
    }

    /// [`open`](Self::open), for callers that put the path in errors themselves.
    pub(super) fn open_plainly(path: &Path) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            let mut archive = Self::empty(path);
            let chosen = shards::resolve(path)?;
            match archive.add(&chosen) {
                Ok(true) => return Ok(archive),
                Err(error) if shards::resolve(path)? == chosen => {
                    let name = chosen.file_name().filter(|_| chosen != path);
                    let prefix = name.map(|name| format!("{}: ", name.display()));
                    return Err(error.prefixed(&prefix.unwrap_or_default()));
                }
                _ => {}
            }
        }
        bail!(Io, "it was replaced {ATTEMPTS} times while it was being opened")
    }

    fn empty(path: &Path) -> Self {
        let (files, entries, metadata) = Default::default();
        Self { path: path.to_owned(), files, entries, metadata, unverified: Mutex::new(true) }
    }

    /// Checks the checksum of a checkpoint, unless it has passed before.
    pub(super) fn verify(&self) -> Result<()> {
        let mut unverified = self.unverified.lock();
        if *unverified && checksum::is_checkpoint(&self.metadata) {
            checksum::verify(self)?;
        }
        *unverified = false;
        Ok(())
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn entry(&self, name: &str) -> Result<(&Source, &Entry)> {
        match self.entries.get(name) {
            Some((file, Ok(entry))) => Ok((&self.files[*file], entry)),
            Some((_, Err(error))) => Err(of_tensor(name)(error.clone())),
            None => bail!(Argument, "it has no tensor {name:?}"),
        }
    }

    pub(super) fn fetch(&self, name: &str, device: &Device) -> Result<Tensor> {
        self.verify()?;
        let (file, entry) = self.entry(name)?;
        entry.tensor(file, device).map_err(of_tensor(name))
    }

    pub(super) fn fetch_blocks(&self, name: &str, device: &Device) -> Result<Tensor> {
        self.verify()?;
        let (file, entry) = self.entry(name)?;
        entry.as_blocks().and_then(|entry| entry.tensor(file, device)).map_err(of_tensor(name))
    }

    /// The tensors whose names start with `prefix`, without it.
    pub(super) fn fetch_all(&self, prefix: &str, device: &Device) -> Result<State> {
        let wanted = self.names().filter_map(|name| Some((name, name.strip_prefix(prefix)?)));
        try_map_of(wanted.map(|(name, short)| Ok((short.to_owned(), self.fetch(name, device)?))))
    }

    /// False if a save has replaced `path` meanwhile, and that matters: an index goes with the shards of its names.
    fn add(&mut self, path: &Path) -> Result<bool> {
        let file = Source::open(path)?;
        let format = detect::format_of(&file)?;
        if format == Format::Index {
            let added = shards::parse_index(&file)?.into_iter().try_for_each(|(shard, names)| {
                self.add_shard(&folder_of(path).join(&shard), names)
                    .map_err(|error| error.prefixed(&format!("shard {shard:?}: ")))
            });
            return if file.is_at(path) { added.map(|()| true) } else { Ok(false) };
        }
        let contents = contents_of(&file, Some(path))?;
        let parts = if format == Format::Gguf {
            gguf::other_parts(Some(path), &contents.1)?
        } else {
            Vec::new()
        };
        // A pickle is opened once more, by its path.
        let is_stale = matches!(format, Format::Zip | Format::Pickle) && !file.is_at(path);
        self.keep(file, contents);
        for part in parts {
            let prefix = format!("part {}: ", part.display());
            let file = Source::open(&part).map_err(|error| error.prefixed(&prefix))?;
            let (entries, _) =
                contents_of(&file, Some(&part)).map_err(|error| error.prefixed(&prefix))?;
            self.keep(file, (entries, Metadata::new()));
        }
        Ok(!is_stale)
    }

    fn add_shard(&mut self, path: &Path, names: Vec<String>) -> Result<()> {
        let file = Source::open(path)?;
        let (mut all, metadata) = contents_of(&file, Some(path))?;
        let take = |name: String| {
            all.remove_entry(&name)
                .ok_or_else(|| error!(Format, "it lacks {name:?}, which the index puts there"))
        };
        let listed = try_map_of(names.into_iter().map(take))?;
        self.keep(file, (listed, metadata));
        Ok(())
    }

    fn keep(&mut self, file: Source, (entries, metadata): (Entries, Metadata)) {
        let position = self.files.len();
        self.files.push(file);
        self.entries.extend(entries.into_iter().map(|(name, entry)| (name, (position, entry))));
        self.metadata.extend(metadata);
    }
}

fn contents_of(file: &Source, path: Option<&Path>) -> Result<(Entries, Metadata)> {
    let entries = match detect::format_of(file)? {
        Format::Safetensors => return safetensors::parse(file),
        Format::Gguf => return gguf::parse(file),
        Format::Npy => [(UNNAMED.into(), Ok(npy::parse(file)?))].into(),
        Format::Zip => npz::parse(file)?.map_or_else(|| pytorch::parse(file, path), Ok)?,
        Format::Pickle => pytorch::parse(file, path)?,
        Format::Index => bail!(Format, "it is JSON, and holds no tensors itself"),
    };
    Ok((entries, Metadata::new()))
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Archive({} tensors in {})", self.entries.len(), self.path.display())
    }
}
