//! Runs a composite primitive, whose definition is written in other ops.

use std::sync::Arc;

use cantus_autograd::{Defined, Definition, Primitive, Value, Values, apply};
use cantus_runtime::Op;
use cantus_runtime::op::{Composite, Direction};

use super::{all_tensors, first_tensors, outputs_of, values_of};
use crate::{Result, Tensor};

/// A definition from a function that gives all outputs of a kernel.
pub(super) fn defined<Outputs: IntoIterator<Item = Tensor>>(
    outputs: impl Fn(&[Tensor]) -> Result<Outputs> + Send + Sync + 'static,
) -> Definition {
    Arc::new(move |inputs| outputs_of(&mut outputs(&all_tensors(inputs))?.into_iter()))
}

/// The first `N` outputs of `op`. Inputs that no kernel takes go to the definition, which must
/// report those that are wrong. See [`Defined::new`] for `backward`.
pub(super) fn composite<const N: usize>(
    op: Composite,
    inputs: &[&Tensor],
    forward: Definition,
    backward: Option<Definition>,
) -> Result<[Tensor; N]> {
    Ok(first_tensors(&run(op, values_of(inputs)?, Defined::new(op, forward, backward))?))
}

fn run(op: Composite, inputs: Values, defined: Defined) -> Result<cantus_autograd::Outputs> {
    if defined.fits(&inputs) {
        // Copied here, an input is not copied again for the backward kernel.
        let kernel = Op::Composite(op, Direction::Forward);
        let prepared =
            |x: Value| if kernel.takes(x.storage().layout()) { Ok(x) } else { x.run(Op::Copy) };
        let inputs = inputs.into_iter().map(prepared).collect::<Result<_>>()?;
        apply(Primitive::Composite(defined), inputs)
    } else {
        defined.expand(&inputs)
    }
}
