//! Layers, with PyTorch's parameter names, layouts and initialisation.

mod linear;

pub use linear::Linear;
