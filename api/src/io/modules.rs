//! Saving a module's parameters and buffers, and loading them by name.

use std::fmt;
use std::path::{Path, PathBuf};

use cantus_runtime::ensure;

use super::failure::reading;
use super::files::saving;
use super::matching::{Matching, Stored, cells_of};
use super::{Archive, State, checksum, save};
use crate::maps::map_of;
use crate::tensor::serve;
use crate::{Device, Module, Result, Tensor};

/// Where [`load_module`] finds values: a path, a `&Archive` or a `&State`.
pub struct Weights<'a>(Source<'a>);

enum Source<'a> {
    Path(PathBuf),
    Open(Stored<'a>),
}

macro_rules! paths {
    ($($type:ty),*) => {$(
        impl From<$type> for Weights<'_> {
            fn from(path: $type) -> Self {
                Self(Source::Path(path.into()))
            }
        }
    )*};
}

paths!(&str, String, &String, &Path, PathBuf, &PathBuf);

impl<'a> From<&'a Archive> for Weights<'a> {
    fn from(archive: &'a Archive) -> Self {
        Self(Source::Open(Stored::File(archive)))
    }
}

impl<'a> From<&'a State> for Weights<'a> {
    fn from(state: &'a State) -> Self {
        Self(Source::Open(Stored::Memory(state)))
    }
}

/// The names that a partial load found on one side only.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// Parameters and buffers that kept their values.
    pub missing: Vec<String>,
    /// Stored tensors that the module has no place for.
    pub unexpected: Vec<String>,
}

/// The current values of a module's parameters and buffers, without gradients. A tied one is there
/// once, under its first name, and so are the replicas of one.
///
/// ```
/// # use cantus::{io, prelude::*};
/// let state = io::state_of(&nn::Linear::new(2, 3, &Device::cpu(0))?)?;
/// assert_eq!(state.keys().collect::<Vec<_>>(), ["bias", "weight"]);
/// # Ok::<(), cantus::Error>(())
/// ```
pub fn state_of(module: &(impl Module + ?Sized)) -> Result<State> {
    let cells = cells_of(module)?.into_iter();
    Ok(map_of(cells.map(|cell| (cell.names[0].clone(), Tensor::of(cell.newest().array().into())))))
}

/// [`save`]s the [`state_of`] a module.
#[track_caller]
pub fn save_module(path: impl AsRef<Path>, module: &(impl Module + ?Sized)) -> Result<()> {
    saving(path.as_ref(), || cells_of(module).map(drop))?;
    save(path, &state_of(module)?)
}

/// Gives every parameter and buffer its stored value, on its own device and in its own
/// dtype. The parameters stay the same cells, so an optimizer may be made before or after.
///
/// An error lists the names that are missing, unexpected or do not fit, and nothing has changed. A module
/// on [`Device::meta`] has nowhere to put values, and needs [`load_module_to`].
///
/// The error counts each kind of name, shows twelve of each, and points out a stray prefix such as
/// `module.`.
///
/// As in PyTorch, dtypes are converted, a scalar loads from shape `[1]`, and a batch norm saved without
/// `num_batches_tracked` keeps its own count. Unlike in PyTorch, a conversion that loses more than
/// floating-point precision or range is an error: 1.5 or 300 into `i8`, or an imaginary part into a
/// real dtype. A tied parameter loads under any of its names, and conflicting values are an error.
///
/// ```
/// # use cantus::{io, prelude::*};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("layer.safetensors");
/// let cpu = Device::cpu(0);
/// io::save_module(&path, &nn::Linear::new(2, 3, &cpu)?)?;
/// io::load_module(&path, &nn::Linear::new(2, 3, &cpu)?)?;
/// assert!(io::load_module(&path, &nn::Linear::new(2, 4, &cpu)?).is_err());
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn load_module<'a>(
    weights: impl Into<Weights<'a>>,
    module: &(impl Module + ?Sized),
) -> Result<()> {
    load("load_module", weights.into(), module, true).map(drop)
}

/// [`load_module`], into new cells on `device`. Make the optimizer afterwards.
///
/// A module that was made on [`Device::meta`] has no values to draw or to hold meanwhile, so a large
/// model loads faster and in half the memory. A `State` on `device` shares its buffers with the module.
///
/// A matrix that is stored as [blocks](crate::BlockFormat) becomes a [quantised](crate::Param::quantized) cell,
/// where [`load_module`] would unpack it.
///
/// ```
/// # use cantus::{io, prelude::*};
/// let mut layer = nn::Linear::new(2, 1, &Device::meta())?;
/// let state = io::State::from([
///     ("weight".into(), Tensor::from([[1f32, 2.0]])),
///     ("bias".into(), Tensor::from([0.5f32])),
/// ]);
/// io::load_module_to(&state, &mut layer, &Device::cpu(0))?;
/// assert_eq!(Tensor::from([1f32, 1.0]).apply(&layer).item::<f32>()?, 3.5);
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn load_module_to<'a>(
    weights: impl Into<Weights<'a>>,
    module: &mut (impl Module + ?Sized),
    device: &Device,
) -> Result<()> {
    load_to("load_module_to", weights.into(), module, device, true).map(drop)
}

/// [`load_module_to`], but names that only one side has are returned, as by [`load_module_partial`].
///
/// A missing parameter stays as it is and where it is. So make a new head on `device`, and only what is
/// to be loaded on [`Device::meta`]. One that is left there fails the ops that mix it with data.
///
/// ```
/// # use cantus::{io, prelude::*};
/// let cpu = Device::cpu(0);
/// let pretrained = io::state_of(&[nn::Linear::new(4, 8, &cpu)?])?;
/// let mut net = [nn::Linear::new(4, 8, &Device::meta())?, nn::Linear::new(8, 2, &cpu)?];
/// let left = io::load_module_to_partial(&pretrained, &mut net, &cpu)?;
/// assert_eq!(left.missing, ["1.weight", "1.bias"]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn load_module_to_partial<'a>(
    weights: impl Into<Weights<'a>>,
    module: &mut (impl Module + ?Sized),
    device: &Device,
) -> Result<Unmatched> {
    load_to("load_module_to_partial", weights.into(), module, device, false)
}

/// [`load_module`], but names that only one side has are returned. It is still an error if a value does
/// not fit, or if no name matches at all.
///
/// ```
/// # use cantus::{io, prelude::*};
/// let layer = nn::Linear::new(2, 1, &Device::cpu(0))?;
/// let state = io::State::from([("bias".into(), Tensor::from([0.5f32]))]);
/// assert_eq!(io::load_module_partial(&state, &layer)?.missing, ["weight"]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn load_module_partial<'a>(
    weights: impl Into<Weights<'a>>,
    module: &(impl Module + ?Sized),
) -> Result<Unmatched> {
    load("load_module_partial", weights.into(), module, false)
}

#[track_caller]
fn load(
    name: &'static str,
    weights: Weights,
    module: &(impl Module + ?Sized),
    strict: bool,
) -> Result<Unmatched> {
    weights.read(name, |mut matching| {
        matching.add("", module)?;
        let unmatched = matching.check(strict)?;
        matching.commit().map(|()| unmatched)
    })
}

#[track_caller]
fn load_to(
    name: &'static str,
    weights: Weights,
    module: &mut (impl Module + ?Sized),
    device: &Device,
    strict: bool,
) -> Result<Unmatched> {
    weights.read(name, |mut matching| {
        matching.add("", module)?;
        let unmatched = matching.check(strict)?;
        matching.replace(module, device).map(|()| unmatched)
    })
}

impl Weights<'_> {
    /// Runs a load, and names the file and the user's line in an error.
    #[track_caller]
    fn read<T>(self, name: &'static str, load: impl FnOnce(Matching) -> Result<T>) -> Result<T> {
        let fill = |stored: Stored| {
            let is_checkpoint =
                matches!(stored, Stored::File(file) if checksum::is_checkpoint(file.metadata()));
            ensure!(!is_checkpoint, Argument, "it is a checkpoint; use `Checkpoint::load_only`");
            load(Matching::new(stored))
        };
        serve(name, &[], || match self.0 {
            Source::Path(path) => {
                reading(&path, || fill(Stored::File(&Archive::open_plainly(&path)?)))
            }
            Source::Open(stored @ Stored::File(file)) => reading(file.path(), || fill(stored)),
            Source::Open(stored) => fill(stored),
        })
    }
}

impl fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Path(path) => path.fmt(f),
            Source::Open(Stored::File(archive)) => archive.fmt(f),
            Source::Open(Stored::Memory(state)) => state.fmt(f),
        }
    }
}
