//! Between tensors and the values that `autograd` takes. Generic code calls these, so that it compiles no copies.

use cantus_autograd::{Outputs, Value, Values};

use crate::{Result, Tensor};

/// Their values, or the first failure.
pub(crate) fn values_of(tensors: &[&Tensor]) -> Result<Values> {
    tensors.iter().map(|tensor| tensor.0.clone()).collect()
}

/// The same for the results of an op.
pub(crate) fn outputs_of(results: &mut dyn Iterator<Item = Tensor>) -> Result<Outputs> {
    results.map(|result| result.0).collect()
}

pub(crate) fn all_tensors(values: &[Value]) -> Vec<Tensor> {
    values.iter().cloned().map(Tensor::of).collect()
}

#[inline(never)]
pub(crate) fn first_tensors<const N: usize>(values: &[Value]) -> [Tensor; N] {
    std::array::from_fn(|position| Tensor::of(values[position].clone()))
}
