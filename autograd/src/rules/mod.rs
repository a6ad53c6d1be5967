//! The rules of the primitives, written in primitives so that they can be transformed again.
//!
//! This file only routes. Each `match` names every primitive, so a new one cannot go without a rule.
//! Cotangents of complex values follow PyTorch: they are the conjugate Wirtinger derivatives.

mod batch;
mod contract;
mod index;
mod partials;
mod pointwise;
mod reduce;
mod structure;

use cantus_runtime::op::{Pooling, Reduction, Scan, Write};
use cantus_runtime::{Op, Result, View, bail, ensure};
use smallvec::SmallVec;

pub(crate) use batch::batch;

use crate::custom::run_rule;
use crate::node::{Edges, Saved};
use crate::{Custom, Node, Primitive, Value, apply};

/// For each input, its node if its cotangent is asked for.
pub(crate) type Wanted<'a> = SmallVec<[Option<&'a Node>; 2]>;

/// What a rule passes to one input.
pub(crate) enum Cotangent {
    Whole(Value),
    /// Zero but for this window.
    Window(View, Value),
}

/// What a node must save.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// A bit for each input; the last bit stands for all later ones too.
    inputs: u8,
    pub output: bool,
}

impl Needs {
    pub fn any_input(self) -> bool {
        self.inputs != 0
    }

    pub fn input(self, position: usize) -> bool {
        self.inputs >> position.min(7) & 1 == 1
    }
}

pub(crate) fn needs(primitive: &Primitive, edges: &Edges) -> Needs {
    let tracked = |position: usize| edges.get(position).is_some_and(Option::is_some);
    let (inputs, output) = match primitive {
        Primitive::Custom(_) => (u8::MAX, true),
        Primitive::View(_) | Primitive::Transfer(_) | Primitive::Fused(_) => (0, false),
        Primitive::Op(op) => match op {
            Op::Map(program) => return pointwise::needs(program, tracked),
            Op::Matmul | Op::Conv(_) => (u8::from(tracked(1)) | u8::from(tracked(0)) << 1, false),
            Op::Reduce(Reduction::Max | Reduction::Min, _) | Op::Scan(Scan::Prod, _) => (1, true),
            Op::Reduce(Reduction::Prod, _) => (1, false),
            Op::Scan(Scan::Linear, _) => (1, tracked(0)),
            Op::Gather(_) | Op::Scatter(..) => (2, false),
            Op::Reduce(Reduction::Sum | Reduction::ArgMax | Reduction::ArgMin, _)
            | Op::Scan(Scan::Sum, _)
            | Op::Fill(..)
            | Op::Copy
            | Op::Place(_)
            | Op::ArgSort { .. }
            | Op::Pool(..)
            | Op::Custom(_) => (0, false),
        },
    };
    Needs { inputs, output }
}

/// Gives each wanted input its share of `cotangent`.
pub(crate) fn vjp(
    primitive: &Primitive,
    mut saved: Saved,
    wanted: &Wanted,
    cotangent: Value,
    give: &mut dyn FnMut(&Node, Cotangent) -> Result<()>,
) -> Result<()> {
    if let (Primitive::Fused(op), Some(residuals)) = (primitive, saved.residuals.take()) {
        let gradients = op.backward(residuals, cotangent.array()?.clone())?;
        let mut parts =
            wanted.iter().zip(gradients).filter_map(|(node, part)| Some(((*node)?, part)));
        return parts.try_for_each(|(node, part)| give(node, Cotangent::Whole(part.into())));
    }
    let saved = &saved;
    if let Primitive::Custom(op) = primitive {
        return custom_vjp(&**op, saved, wanted, &cotangent, give);
    }
    let mut inputs = wanted.iter().enumerate().filter_map(|(i, node)| Some((i, (*node)?)));
    let Some((last, last_node)) = inputs.next_back() else { return Ok(()) };
    for (position, node) in inputs {
        give(node, share(primitive, saved, position, node, cotangent.clone())?)?;
    }
    // Moved, so that its buffer can be reused.
    give(last_node, share(primitive, saved, last, last_node, cotangent)?)
}

fn share(
    primitive: &Primitive,
    saved: &Saved,
    position: usize,
    input: &Node,
    cotangent: Value,
) -> Result<Cotangent> {
    let spec = input.spec();
    let whole = match primitive {
        Primitive::View(view) => return structure::view_transpose(view, spec, cotangent),
        Primitive::Transfer(_) => cotangent.to(spec.device),
        Primitive::Custom(_) | Primitive::Fused(_) => missing(primitive),
        Primitive::Op(op) => match op {
            Op::Copy => Ok(cotangent),
            Op::Place(place) => structure::place_transpose(place, position, cotangent),
            Op::Map(program) => pointwise::vjp(program, saved, position, spec.dtype, cotangent),
            Op::Reduce(Reduction::Sum, _) => cotangent.broadcast(&spec.shape),
            Op::Reduce(reduction, axes) => reduce::vjp(*reduction, *axes, saved, cotangent),
            Op::Scan(scan, axis) => reduce::scan_vjp(*scan, *axis, saved, position, cotangent),
            Op::Matmul => contract::matmul_vjp(saved, position, input.by_columns, cotangent),
            Op::Conv(conv) => contract::conv_vjp(conv, saved, position, cotangent),
            Op::Pool(Pooling::Sum, window) => {
                cotangent.run(Op::Pool(Pooling::Spread, window.clone()))
            }
            Op::Pool(Pooling::Spread, window) => {
                cotangent.run(Op::Pool(Pooling::Sum, window.clone()))
            }
            Op::Gather(axis) => {
                Value::zeros(spec)?.scatter(Write::Add, *axis, saved.input(1)?, cotangent)
            }
            Op::Scatter(write, axis) => {
                index::scatter_transpose(*write, *axis, saved.input(1)?, position, cotangent)
            }
            Op::Fill(..) | Op::ArgSort { .. } | Op::Pool(Pooling::ArgMax, _) | Op::Custom(_) => {
                missing(primitive)
            }
        },
    };
    whole.map(Cotangent::Whole)
}

fn custom_vjp(
    op: &dyn Custom,
    saved: &Saved,
    wanted: &Wanted,
    cotangent: &Value,
    give: &mut dyn FnMut(&Node, Cotangent) -> Result<()>,
) -> Result<()> {
    let inputs: Vec<Value> = saved.inputs.iter().flatten().cloned().collect();
    let output = saved.output()?;
    let parts = run_rule(|| op.vjp(&inputs, &output, cotangent))?;
    let (name, given, needed) = (op.name(), parts.len(), inputs.len());
    ensure!(given == needed, Autograd, "`{name}` gave {given} gradients for {needed} inputs");
    for (position, (part, node)) in parts.into_iter().zip(wanted).enumerate() {
        let Some(node) = node else { continue };
        let part = part.map_or_else(|| Value::zeros(node.spec()), Ok)?;
        node.spec().check(&format!("gradient {position} of `{name}`"), &part)?;
        give(node, Cotangent::Whole(part))?;
    }
    Ok(())
}

/// The output's tangent. At least one input has a tangent.
pub(crate) fn jvp(
    primitive: Primitive,
    inputs: &[Value],
    output: &Value,
    tangents: &[Option<Value>],
) -> Result<Value> {
    // Indices stay as they are; any other input without a tangent has a zero one.
    let filled = |keep_indices: bool| {
        inputs.iter().zip(tangents).enumerate().map(move |(i, (input, tangent))| match tangent {
            Some(tangent) => Ok(tangent.clone()),
            None if keep_indices && i == 1 => Ok(input.clone()),
            None => Value::zeros(&input.spec()),
        })
    };
    let linear = |indexed| apply(primitive.clone(), filled(indexed).collect::<Result<_>>()?);
    match &primitive {
        Primitive::View(_) | Primitive::Transfer(_) => linear(false),
        Primitive::Fused(_) => missing(&primitive),
        Primitive::Custom(op) => {
            let tangents = filled(false).collect::<Result<Vec<_>>>()?;
            run_rule(|| op.jvp(inputs, output, &tangents))
        }
        Primitive::Op(op) => match op {
            Op::Copy
            | Op::Place(_)
            | Op::Reduce(Reduction::Sum, _)
            | Op::Scan(Scan::Sum, _)
            | Op::Pool(Pooling::Sum | Pooling::Spread, _) => linear(false),
            Op::Gather(_) | Op::Scatter(..) => linear(true),
            Op::Map(program) => sum_terms(tangents, |i, tangent| {
                pointwise::jvp(program, inputs, output, i, tangent)
            }),
            Op::Matmul | Op::Conv(_) => sum_terms(tangents, |i, tangent| {
                let mut inputs = crate::Values::from(inputs);
                inputs[i] = tangent;
                apply(primitive.clone(), inputs)
            }),
            Op::Reduce(reduction, axes) => sum_terms(tangents, |_, tangent| {
                reduce::jvp(*reduction, *axes, &inputs[0], output, tangent)
            }),
            Op::Scan(scan, axis) => sum_terms(tangents, |i, tangent| {
                reduce::scan_jvp(*scan, *axis, &inputs[0], output, i, tangent)
            }),
            Op::Fill(..) | Op::ArgSort { .. } | Op::Pool(Pooling::ArgMax, _) | Op::Custom(_) => {
                missing(&primitive)
            }
        },
    }
}

/// Adds up what each input's tangent contributes.
fn sum_terms(
    tangents: &[Option<Value>],
    term: impl Fn(usize, Value) -> Result<Value>,
) -> Result<Value> {
    let present =
        tangents.iter().enumerate().filter_map(|(i, tangent)| Some((i, tangent.clone()?)));
    match present.map(|(i, tangent)| term(i, tangent)).reduce(|sum, next| sum?.plus(next?)) {
        Some(sum) => sum,
        None => bail!(Autograd, "no input has a tangent"),
    }
}

fn missing<T>(primitive: &Primitive) -> Result<T> {
    let name = primitive.name();
    bail!(Autograd, "`{name}` has no derivative; wrap it in a `CustomOp` that states one")
}
