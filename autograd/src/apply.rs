//! The one hook that every op passes.
//!
//! The newest level among the inputs takes its wrappers off, applies the op to what is left, and wraps
//! the result by its rule. Rules call `apply` again, so lower levels see their work too. The recursion
//! is as deep as the transforms are nested, whatever the size of the graph.

use std::sync::Arc;

use cantus_runtime::op::Fused;
use cantus_runtime::{Array, Arrays, Device, Op, Result, View, bail};
use smallvec::SmallVec;

use crate::level::escaped_batch;
use crate::node::{Edges, Saved};
use crate::value::{Repr, Trace};
use crate::{Custom, Level, Node, Scope, Value, Values, custom, rules};

/// What rules are written for.
#[derive(Clone)]
pub enum Primitive {
    /// A kernel. A `Map` must come from `Program::single`.
    Op(Op),
    /// A change of layout.
    View(View),
    /// A copy to another device.
    Transfer(Device),
    /// An op with the user's rules.
    Custom(Arc<dyn Custom>),
    /// A fast path. Only [`fused`](crate::fused) runs one, and only plain `backward` sees it.
    Fused(Fused),
}

impl Primitive {
    /// Its name in graphs and errors.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Op(op) => op.name(),
            Self::View(View::Reshape(_)) => "reshape",
            Self::View(View::Permute(_)) => "permute",
            Self::View(View::Broadcast(_)) => "broadcast",
            Self::View(View::Slice(_)) => "slice",
            Self::View(View::Diagonal) => "diagonal",
            Self::Transfer(_) => "transfer",
            Self::Custom(op) => op.name(),
            Self::Fused(op) => op.name(),
        }
    }
}

/// Checks `primitive`, queues it, and lets each level that follows an input see it.
pub fn apply(primitive: Primitive, inputs: Values) -> Result<Value> {
    let Some(top) = inputs.iter().filter_map(Value::tracer).max_by_key(|tracer| tracer.level.id())
    else {
        return run(primitive, inputs);
    };
    let level = top.level.clone();
    match top.trace {
        Trace::Reverse(_) => reverse(&level, primitive, inputs),
        Trace::Forward(_) => forward(&level, primitive, inputs),
        Trace::Batched => batched(&level, primitive, inputs),
    }
}

fn run(primitive: Primitive, mut inputs: Values) -> Result<Value> {
    let into_array = |value: Value| match value.0 {
        Repr::Plain(array) => array,
        Repr::Traced(_) => value.storage().clone(),
    };
    let array = match (primitive, inputs.len()) {
        (Primitive::Custom(op), _) => return custom::run(&*op, &inputs),
        (Primitive::View(view), 1) => into_array(inputs.swap_remove(0)).view(&view)?,
        (Primitive::Transfer(device), 1) => into_array(inputs.swap_remove(0)).to(device)?,
        (Primitive::Op(Op::Copy), 1) => into_array(inputs.swap_remove(0)).contiguous()?,
        (Primitive::Op(op), 1..) => {
            let device = inputs[0].device();
            let mut arrays = Arrays::new();
            for input in inputs {
                let array = into_array(input);
                arrays.push(if matches!(op, Op::Custom(_)) { array.contiguous()? } else { array });
            }
            Array::submit(op, arrays, device)?
        }
        (other, count) => bail!(Argument, "`{}` cannot take {count} inputs", other.name()),
    };
    Ok(array.into())
}

fn reverse(level: &Level, primitive: Primitive, inputs: Values) -> Result<Value> {
    let (inputs, edges): (Values, Edges) = inputs
        .into_iter()
        .map(|input| match input.peel(level) {
            (input, Some(Trace::Reverse(node))) => (input, Some(node)),
            (input, _) => (input, None),
        })
        .unzip();
    if !Scope::records(level) {
        edges.iter().flatten().for_each(|input| input.strays.report_if_wanted());
        return apply(primitive, inputs);
    }
    let needs = rules::needs(&primitive, &edges);
    let mut saved = Saved::default();
    if needs.any_input() {
        let keep = |(i, input): (usize, &Value)| needs.input(i).then(|| input.clone());
        saved.inputs = inputs.iter().enumerate().map(keep).collect();
    }
    let output = apply(primitive.clone(), inputs)?;
    if !output.dtype().is_inexact() {
        return Ok(output);
    }
    // Saved before it is wrapped, or the node would own itself.
    saved.output = needs.output.then(|| output.clone());
    let node = Node::record(level, primitive, edges, saved, &output);
    Ok(output.traced(level, Trace::Reverse(node)))
}

fn forward(level: &Level, primitive: Primitive, inputs: Values) -> Result<Value> {
    let (inputs, tangents): (Values, SmallVec<[Option<Value>; 2]>) = inputs
        .into_iter()
        .map(|input| match input.peel(level) {
            (input, Some(Trace::Forward(tangent))) => (input, Some(tangent)),
            (input, _) => (input, None),
        })
        .unzip();
    if !level.is_open() {
        return apply(primitive, inputs);
    }
    let output = apply(primitive.clone(), inputs.clone())?;
    if !output.dtype().is_inexact() {
        return Ok(output);
    }
    let tangent = rules::jvp(primitive, &inputs, &output, &tangents)?;
    level.with_tangent(output, tangent)
}

fn batched(level: &Level, primitive: Primitive, inputs: Values) -> Result<Value> {
    if !level.is_open() {
        return escaped_batch();
    }
    let peel = |input: Value| {
        let (input, trace) = input.peel(level);
        (input, trace.is_some())
    };
    let inputs = inputs.into_iter().map(peel).collect();
    Ok(level.batch(rules::batch(primitive, inputs, level)?))
}
