//! The first values of parameters. Each function waits, so that no layer is born with a failed one.

use crate::args::Creation;
use crate::{Param, Result, Tensor};

pub(super) fn param(value: Tensor) -> Result<Param> {
    value.wait()?;
    Param::new(value)
}

pub(super) fn buffer(value: Tensor) -> Result<Param> {
    value.wait()?;
    Param::buffer(value)
}

/// Uniform within `1 / √fan`, which is what PyTorch's Kaiming scheme comes to with its slope of √5.
pub(super) fn by_fan(shape: &[usize], fan: f64, creation: &Creation) -> Result<Param> {
    let bound = if fan == 0.0 { 0.0 } else { fan.sqrt().recip() };
    param(Tensor::uniform(shape, -bound..bound, creation))
}

/// Uniform within `√(6 / (rows + columns))`.
pub(super) fn xavier(rows: usize, columns: usize, creation: &Creation) -> Result<Param> {
    by_fan(&[rows, columns], (rows as f64 + columns as f64) / 6.0, creation)
}
