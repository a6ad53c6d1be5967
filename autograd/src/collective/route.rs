//! Chooses what carries a collective of values that no level follows.

use cantus_runtime::collective::Group;
use cantus_runtime::{Array, DType, Result};

use super::{Collective, transfers};
use crate::Value;

pub(super) fn run(collective: Collective, inputs: Vec<Value>) -> Result<Vec<Value>> {
    let (Collective { kind, ranks }, dtype) = (collective, inputs[0].dtype());
    // Integers wrap alike at any width, and half types round once.
    let carried = match kind.sums() {
        true if dtype.is_inexact() => dtype.widened(),
        true => DType::I64,
        false => dtype,
    };
    let arrays = |inputs: Vec<Value>| -> Result<Vec<Array>> {
        inputs.into_iter().map(|input| Ok(input.cast(carried)?.storage().clone())).collect()
    };
    let outputs = if let Some(ranks) = ranks {
        vec![ranks.submit(kind, collective.or_withdraw(arrays(inputs))?.remove(0))?]
    } else if let Some(group) = Group::of(&inputs.iter().map(Value::device).collect::<Vec<_>>()) {
        group.submit(kind, arrays(inputs)?)?
    } else {
        return transfers::run(kind, inputs);
    };
    outputs.into_iter().map(|output| Value::from(output).cast(dtype)).collect()
}
