//! Optimizers. Each update is one fused pass that overwrites the parameter and its state.
//!
//! A step is all or nothing, across devices too. If one of its gradients fails (a bad label, say, or no
//! memory), parameters and state stay as they were. The cause is returned once: by the step after the
//! next, or sooner by [`Device::synchronize`](crate::Device::synchronize). So a step does not wait for
//! its own work, but does block until the one before the last has finished.

mod adamw;
mod engine;
mod sgd;

pub use adamw::AdamW;
pub use sgd::Sgd;

use crate::{Gradients, Result};

/// What all optimizers can do.
pub trait Optimizer {
    /// Queues an update of the parameters that have a gradient. On `Err` it has done nothing, and can be
    /// called again.
    #[track_caller]
    fn step(&mut self, gradients: &Gradients) -> Result<()>;

    /// The learning rate.
    fn lr(&self) -> f64;

    /// Sets the learning rate of later steps.
    fn set_lr(&mut self, lr: f64);
}
