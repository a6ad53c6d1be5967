//! What a checkpoint asks of the parts of a training run.

use std::collections::BTreeMap;

use crate::{Result, Tensor};

/// Tensors by name. A number is a tensor with no axes.
pub type State = BTreeMap<String, Tensor>;

/// A change that has been checked and cannot fail. Dropping it changes nothing.
pub type Restore<'a> = Box<dyn FnOnce() + 'a>;

/// Something besides a model that a run needs in order to go on: an optimizer, a schedule, a position.
pub trait Stateful {
    /// All that changes as the run goes on. Later steps leave these tensors as they are.
    fn state(&self) -> Result<State>;

    /// Checks `saved`, whose tensors may be on any device, and does all the work that can fail. Nothing
    /// changes until the result is called, so that several parts can be restored together or not at all.
    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>>;
}
