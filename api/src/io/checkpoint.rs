//! A whole training run in one safetensors file. `docs/guide/files.md` specifies the layout, and
//! every version of it that has been released must stay readable.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Arc;

use cantus_runtime::{ensure, error};
use serde_json::json;

use super::checksum::{self, CHECKSUM_KEY, Checksum, PARTS_KEY, VERSION, VERSION_KEY};
use super::failure::{reading, system};
use super::files::saving;
use super::matching::{Matching, Stored};
use super::safetensors::Contents;
use super::{Archive, State, Stateful, atomic, listing, on_demand, ranks, state_of};
use crate::maps::map_of;
use crate::tensor::serve;
use crate::{Module, Result};

/// The models and other parts of a training run, by name, to be saved or restored together.
///
/// It cannot hold `c128`. `io::load` also opens a checkpoint, and returns names such as
/// `model/head.bias`. Every load verifies the checksum, which reads the whole file.
///
/// ```
/// # use cantus::{io, prelude::*};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("run.safetensors");
/// let model = nn::Linear::new(2, 2, &Device::cpu(0))?;
/// let mut step = 700usize;
/// io::Checkpoint::new().model("model", &model).part("step", &mut step).save(&path)?;
///
/// let mut resumed = 0usize;
/// io::Checkpoint::new().model("model", &model).part("step", &mut resumed).load(&path)?;
/// assert_eq!(resumed, 700);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a checkpoint does nothing until it is saved or loaded"]
pub struct Checkpoint<'a> {
    models: Vec<(String, &'a dyn Module)>,
    parts: Vec<(String, &'a mut dyn Stateful)>,
}

impl<'a> Checkpoint<'a> {
    /// One with no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the parameters and buffers of a module, which must have some.
    pub fn model(mut self, name: impl Into<String>, model: &'a dyn Module) -> Self {
        self.models.push((name.into(), model));
        self
    }

    /// Adds an optimizer, a schedule, a loss scaler, a loader, a [`Generator`](crate::Generator), or a
    /// number, list, text, tensor or [`State`] of your own. Only loading changes it.
    pub fn part(mut self, name: impl Into<String>, part: &'a mut dyn Stateful) -> Self {
        self.parts.push((name.into(), part));
        self
    }

    /// Writes all parts to one file, atomically. The same state gives the same bytes.
    ///
    /// It fails, and leaves the old file, if a tensor has failed or a skipped update of these parts has
    /// not been reported yet.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        saving(path.as_ref(), || {
            let parts = json!(self.kinds()?).to_string();
            ranks::write_once(path.as_ref(), &self.tensors()?, |tensors| {
                write(path.as_ref(), &parts, tensors)
            })
        })
    }

    /// Restores all parts or, on `Err`, none. The file must hold exactly these parts.
    #[track_caller]
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        serve("load", &[], || reading(path.as_ref(), || self.restore(path.as_ref(), true)))
    }

    /// [`load`](Self::load), but the file may hold other parts too: for taking a model out of a run.
    #[track_caller]
    pub fn load_only(&mut self, path: impl AsRef<Path>) -> Result<()> {
        serve("load", &[], || reading(path.as_ref(), || self.restore(path.as_ref(), false)))
    }

    fn kinds(&self) -> Result<BTreeMap<String, &'static str>> {
        let models = self.models.iter().map(|(name, _)| (name, "model"));
        let mut kinds = BTreeMap::new();
        for (name, kind) in models.chain(self.parts.iter().map(|(name, _)| (name, "part"))) {
            let usable = !name.is_empty() && !name.contains('/');
            ensure!(usable, Argument, "a part's name cannot be empty or contain '/': {name:?}");
            let is_new = kinds.insert(name.clone(), kind).is_none();
            ensure!(is_new, Argument, "two parts are both named {name:?}");
        }
        ensure!(!kinds.is_empty(), Argument, "the checkpoint was given no models or parts");
        Ok(kinds)
    }

    fn tensors(&self) -> Result<State> {
        let models = self.models.iter().map(|(name, model)| (name, state_of(*model)));
        let parts = self.parts.iter().map(|(name, part)| (name, part.state()));
        let mut all = State::new();
        for (part, state) in models.chain(parts) {
            let state = state.map_err(|error| error.prefixed(&format!("{part:?}: ")))?;
            all.extend(state.into_iter().map(|(name, tensor)| (format!("{part}/{name}"), tensor)));
        }
        Ok(all)
    }

    fn restore(&mut self, path: &Path, whole: bool) -> Result<()> {
        let own = self.kinds()?;
        let archive = Arc::new(Archive::open_plainly(path)?);
        let saved = saved_kinds(&archive)?;
        let mut matching = Matching::new(Stored::File(&archive));
        let is_saved = |name: &String| saved.get(name).is_some_and(|kind| kind == own[name]);
        for (name, kind) in own.iter().filter(|(name, _)| !is_saved(name)) {
            let kinds = saved.iter().map(|(name, kind)| format!("{kind} {name:?}"));
            let saved = listing::first_of(kinds, ", ");
            matching.object(error!(Argument, "there is no {kind} {name:?} among {saved}"));
        }
        for (name, kind) in saved.iter().filter(|(name, _)| whole && !own.contains_key(*name)) {
            let advice = "add it, or use `load_only`";
            matching
                .object(error!(Argument, "the saved {kind} {name:?} is not asked for; {advice}"));
        }
        for (name, model) in self.models.iter().filter(|(name, _)| is_saved(name)) {
            let added = matching.add(&format!("{name}/"), *model);
            added.map_err(|error| error.prefixed(&format!("{name:?}: ")))?;
        }
        let mut restores = Vec::new();
        for (name, part) in self.parts.iter_mut().filter(|(name, _)| is_saved(name)) {
            match on_demand::with_tensors(&archive, &format!("{name}/"), |saved| {
                part.prepare(saved)
            })? {
                Ok(restore) => restores.push(restore),
                Err(error) => matching.object(error.prefixed(&format!("part {name:?}: "))),
            }
        }
        matching.check(true)?;
        // The models' commit is the last thing that can fail.
        matching.commit()?;
        restores.into_iter().for_each(|restore| restore());
        Ok(())
    }
}

fn write(path: &Path, parts: &str, tensors: &State) -> Result<()> {
    let contents = Contents::new(tensors);
    let header = |checksum: &str| {
        let version = VERSION.to_string();
        let fields = [(VERSION_KEY, &*version), (PARTS_KEY, parts), (CHECKSUM_KEY, checksum)];
        contents.header(&map_of(fields.map(|(key, text)| (key.into(), text.into()))))
    };
    atomic::replace(path, |sink| {
        // The checksum is known only after the data, and takes the place of these digits.
        sink.write_all(&header("00000000")?).map_err(system)?;
        let mut sums = BTreeMap::new();
        contents.write_data(sink, |name, bytes| {
            sums.insert(name, crc32fast::hash(bytes));
        })?;
        let mut checksum = Checksum::new(parts);
        for (name, sum) in sums {
            checksum.add(name, tensors[name].dtype()?, tensors[name].shape()?, sum)?;
        }
        let header = header(&checksum.finish())?;
        sink.rewind().and_then(|()| sink.write_all(&header)).map_err(system)
    })
}

/// The kind of each part of a checkpoint that is intact.
fn saved_kinds(archive: &Archive) -> Result<BTreeMap<String, String>> {
    let is_checkpoint = checksum::is_checkpoint(archive.metadata());
    ensure!(is_checkpoint, Format, "it is not a checkpoint; `load_module` loads weights");
    archive.verify()?;
    serde_json::from_str(checksum::field(archive.metadata(), PARTS_KEY)?)
        .map_err(|cause| error!(Format, "its parts are invalid: {cause}"))
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let models = self.models.iter().map(|(name, _)| name);
        f.write_str("Checkpoint ")?;
        f.debug_list().entries(models.chain(self.parts.iter().map(|(name, _)| name))).finish()
    }
}
