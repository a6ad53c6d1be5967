//! Takes a device's fast path where its backward kernel is all the derivative that can be asked for.
//!
//! That is so unless a transform follows an input: plain `backward` is never differentiated itself.

use cantus_runtime::op::Fused;
use cantus_runtime::{Arrays, Result};

use crate::node::{Edges, Saved};
use crate::value::Trace;
use crate::{Level, Node, Primitive, Scope, Value};

/// The output of `op`, or `None` if the caller must compose it.
pub fn fused(op: Fused, inputs: &[Value]) -> Result<Option<Value>> {
    if inputs.iter().any(Value::is_transformed) {
        return Ok(None);
    }
    let arrays: Arrays = inputs.iter().map(|input| input.storage().clone()).collect();
    if !op.is_offered(&arrays) {
        return Ok(None);
    }
    let (output, residuals) = op.forward(arrays)?;
    let output = Value::from(output);
    let edges: Edges = inputs.iter().map(|input| input.node().cloned()).collect();
    if edges.iter().all(Option::is_none) || !Scope::records(&Level::BASE) {
        edges.iter().flatten().for_each(|input| input.strays.report_if_wanted());
        return Ok(Some(output));
    }
    let saved = Saved { residuals: Some(residuals), ..Saved::default() };
    let node = Node::record(&Level::BASE, Primitive::Fused(op), edges, saved, &output);
    Ok(Some(output.traced(&Level::BASE, Trace::Reverse(node))))
}
