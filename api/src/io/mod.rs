//! Tensors, modules and training runs on disk.

mod state;

pub use state::{Restore, State, Stateful};
