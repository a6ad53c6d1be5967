//! Forward mode.

use cantus_autograd::{Level, Value};
use cantus_runtime::ensure;

use super::tree::{arranged, values_of};
use super::{Differentiable, Outcome, grad_at, run};
use crate::Result;
use crate::tensor::serve;

/// A function's outputs, and their derivatives in the direction of `tangents`.
///
/// For a module, the tangents are [`Gradients`](crate::Gradients) in which an absent one is
/// zero. The tangent of an integer or `bool` output is zero.
#[doc = example!(jvp(&Tensor::from([1.0, 2.0]), &Tensor::from([1.0, 10.0]), |x| x * x)?.1 => [2.0, 40.0])]
#[track_caller]
pub fn jvp<I: Differentiable, O: Outcome>(
    inputs: &I,
    tangents: &I::Grad,
    f: impl FnOnce(&I) -> O,
) -> Result<(O::Tree, O::Tree)> {
    let transform = |level: &Level| {
        let params = inputs.trainable();
        let (variables, tangents) = (inputs.variables(&params), I::tangents(&params, tangents)?);
        ensure!(
            variables.len() == tangents.len(),
            Autograd,
            "{} inputs need as many tangents",
            variables.len()
        );
        let mut duals = Vec::new();
        for (variable, tangent) in variables.into_iter().zip(tangents) {
            variable.valid()?.check_differentiable()?;
            duals.push(level.with_tangent(variable.0?, tangent)?);
        }
        let tree = inputs.run_with(level, &params, duals, |inputs| run(|| f(inputs)))?;
        let (mut values, mut tangents) = (Vec::new(), Vec::new());
        for output in values_of(&tree)? {
            let (value, tangent) = level.split_tangent(output)?;
            tangents.push(tangent.map_or_else(|| Value::zeros(&value.spec()), Ok)?);
            values.push(value);
        }
        Ok((arranged(&tree, values), arranged(&tree, tangents)))
    };
    serve("jvp", &[], || Level::differentiate(transform))
}

/// The product of a function's Hessian and `tangents`, without forming the Hessian.
#[doc = example!(hvp(&Tensor::from([1.0, 2.0]), &Tensor::from([1.0, 1.0]), |x| x.pow(3).sum_all())? => [6.0, 12.0])]
#[track_caller]
pub fn hvp<I: Differentiable, O: Outcome>(
    inputs: &I,
    tangents: &I::Grad,
    f: impl FnOnce(&I) -> O,
) -> Result<I::Grad> {
    serve("hvp", &[], || Ok(jvp(inputs, tangents, |inputs| grad_at(inputs, f))?.1))
}
