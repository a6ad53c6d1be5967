//! The derivatives of maxima, products and scans. None divides by an element, so zeros are safe at
//! every order.

use cantus_runtime::op::{Reduction, ScalarOp, Scan};
use cantus_runtime::{Op, Result, Scalar, Shape, Span};
use smallvec::smallvec;

use crate::Value;
use crate::node::Saved;

/// Moves every element one place on along `axis`, and puts `first` in front.
fn delayed(x: Value, axis: usize, first: i64) -> Result<Value> {
    let mut front = x.spec();
    let Some(kept) = front.shape[axis].checked_sub(1) else { return Ok(x) };
    front.shape[axis] = 1;
    let front = Value::constant(Scalar::Int(first), &front)?;
    Value::concatenate(smallvec![front, x.slice(axis, Span::run(0, kept))?], axis)
}

/// For each element, the product of the others that it is reduced with.
fn product_of_others(x: Value, axes: u64) -> Result<Value> {
    let (kept, reduced): (Shape, Shape) = (0..x.rank()).partition(|axis| axes >> axis & 1 == 0);
    let order: Shape = kept.iter().chain(&reduced).copied().collect();
    let moved = x.permute(&order)?;
    let shape = Shape::from_slice(moved.shape());
    let (outer, inner) = shape.split_at(kept.len());
    let rows = moved.reshape(&[outer.iter().product(), inner.iter().product()])?;
    let before = |rows| delayed(rows, 1, 1)?.run(Op::Scan(Scan::Prod, 1));
    let others = before(rows.clone())?.times(before(rows.flip(1)?)?.flip(1)?)?;
    others.reshape(&shape)?.unpermute(&order)
}

/// The partial derivative of the output by each element, in the widened dtype.
fn weights(
    reduction: Reduction,
    axes: u64,
    x: Value,
    output: impl FnOnce() -> Result<Value>,
) -> Result<Value> {
    let (shape, wide) = (Shape::from_slice(x.shape()), x.dtype().widened());
    if reduction == Reduction::Prod {
        return product_of_others(x.cast(wide)?, axes);
    }
    // Ties share evenly.
    let hits = x.binary(ScalarOp::Eq, output()?.broadcast(&shape)?)?.cast(wide)?;
    let ties = hits.clone().reduce(Reduction::Sum, axes)?;
    hits.binary(ScalarOp::Div, ties.broadcast(&shape)?)
}

pub fn jvp(
    reduction: Reduction,
    axes: u64,
    x: &Value,
    output: &Value,
    tangent: Value,
) -> Result<Value> {
    let weights = weights(reduction, axes, x.clone(), || Ok(output.clone()))?;
    tangent.cast(weights.dtype())?.times(weights)?.reduce(Reduction::Sum, axes)?.cast(x.dtype())
}

pub fn vjp(reduction: Reduction, axes: u64, saved: &Saved, cotangent: Value) -> Result<Value> {
    let weights = weights(reduction, axes, saved.input(0)?, || saved.output())?.conj()?;
    let dtype = cotangent.dtype();
    cotangent.cast(weights.dtype())?.broadcast(weights.shape())?.times(weights)?.cast(dtype)
}

/// A running product is the recurrence `h[i] = a[i] * h[i - 1]` that starts from one, and a linear
/// scan starts from zero. Either way `a[i]` acts through the previous output.
fn previous(scan: Scan, axis: usize, output: Value) -> Result<Value> {
    delayed(output, axis, i64::from(scan == Scan::Prod))
}

pub fn scan_jvp(
    scan: Scan,
    axis: usize,
    factors: &Value,
    output: &Value,
    position: usize,
    mut tangent: Value,
) -> Result<Value> {
    if position == 0 {
        tangent = tangent.times(previous(scan, axis, output.clone())?)?;
    }
    tangent.recur(factors.clone(), axis)
}

pub fn scan_vjp(
    scan: Scan,
    axis: usize,
    saved: &Saved,
    position: usize,
    cotangent: Value,
) -> Result<Value> {
    let backwards = cotangent.flip(axis)?;
    if scan == Scan::Sum {
        return backwards.run(Op::Scan(Scan::Sum, axis))?.flip(axis);
    }
    let next_factors = delayed(saved.input(0)?.conj()?.flip(axis)?, axis, 0)?;
    let total = backwards.recur(next_factors, axis)?.flip(axis)?;
    if position == 0 {
        total.times(previous(scan, axis, saved.output()?)?.conj()?)
    } else {
        Ok(total)
    }
}
