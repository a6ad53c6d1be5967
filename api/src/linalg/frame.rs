//! What the ops of linear algebra share: their checks, their dtypes, and the way to a kernel.

use cantus_autograd::{Primitive, Scope, Values, apply};
use cantus_runtime::op::Linalg;
use cantus_runtime::{Op, Shape, bail, ensure};

use crate::tensor::{Valid, broadcast_shapes, first_tensors, several};
use crate::{DType, Result, Tensor};

/// An op on operands of one inexact dtype. `body` gets half types as `f32`, and its results round once.
#[track_caller]
pub fn on_matrices<const N: usize, const M: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    body: impl FnOnce([Tensor; N]) -> Result<[Tensor; M]>,
) -> [Tensor; M] {
    several(name, inputs, |inputs| {
        let (dtype, widened) = (inputs[0].dtype(), widened(inputs)?);
        Ok(rounded(Scope::without_autocast(|| body(widened))?, dtype))
    })
}

fn widened<const N: usize>(inputs: [Valid<'_>; N]) -> Result<[Tensor; N]> {
    let dtype = inputs[0].dtype();
    ensure!(dtype.is_inexact(), DType, "floating-point or complex numbers are needed, not {dtype}");
    inputs.iter().try_for_each(|other| inputs[0].check_same_dtype(*other))?;
    Ok(inputs.map(|x| x.cast(dtype.widened())))
}

fn rounded<const M: usize>(results: [Tensor; M], dtype: DType) -> [Tensor; M] {
    let is_widened = |y: &Tensor| dtype.is_half() && matches!(y.dtype(), Ok(DType::F32));
    results.map(|y| if is_widened(&y) { y.cast(dtype) } else { y })
}

/// The same with one result.
#[track_caller]
pub fn on_matrix<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    body: impl FnOnce([Tensor; N]) -> Result<Tensor>,
) -> Tensor {
    let [result] = on_matrices(name, inputs, |inputs| Ok([body(inputs)?]));
    result
}

/// The shape of the batch, and the rows and columns of a matrix.
pub fn sizes(a: &Tensor) -> Result<(&[usize], [usize; 2])> {
    let Some((batch, &size)) = a.shape()?.split_last_chunk() else {
        bail!(Shape, "a matrix is needed, with two axes or more, not shape {:?}", a.shape()?);
    };
    Ok((batch, size))
}

/// The order of square matrices.
pub fn order(a: &Tensor) -> Result<usize> {
    let (_, [m, n]) = sizes(a)?;
    ensure!(m == n, Shape, "a square matrix is needed, not one of {m} by {n}");
    Ok(n)
}

/// `x` with its axes before the last `own` broadcast to `batch`.
pub fn stretched(x: &Tensor, batch: &[usize], own: usize) -> Result<Tensor> {
    let shape = x.shape()?;
    Ok(x.broadcast_to([batch, &shape[shape.len() - own..]].concat()))
}

/// An identity matrix of this size for each matrix of `a`.
pub fn identities(a: &Tensor, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let valid = a.valid()?;
    stretched(&Tensor::eye(rows, columns, 0, valid.beside(valid.dtype())), sizes(a)?.0, 2)
}

/// Zeros of this shape and dtype for each matrix of `a`.
pub fn zeros(a: &Tensor, each: &[usize], dtype: DType) -> Result<Tensor> {
    Ok(Tensor::zeros([sizes(a)?.0, each].concat(), a.valid()?.beside(dtype)))
}

/// Runs `solve` on the columns `b` for the square matrices `a`, and gives it the shape of the batch. A matrix that
/// the whole batch shares meets all columns at once.
pub fn for_columns(
    a: &Tensor,
    b: &Tensor,
    solve: impl FnOnce(&[usize], Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (n, (own, _), (other, [rows, columns])) = (order(a)?, sizes(a)?, sizes(b)?);
    ensure!(rows == n, Shape, "right-hand sides of length {rows} do not fit a matrix of order {n}");
    let mut batch = Shape::from_slice(own);
    broadcast_shapes(&mut batch, other)?;
    let b = stretched(b, &batch, 2)?;
    if batch[..] == *own || own.iter().any(|&len| len != 1) {
        return solve(&batch, b);
    }
    let joined = stretched(&b.movedim(-2, 0).flatten(1, -1), own, 2)?;
    Ok(solve(own, joined)?.reshape([&[n], &batch[..], &[columns]].concat()).movedim(0, -2))
}

/// Whether `b` holds a vector for each matrix of `a`, or one for all, as PyTorch decides it.
pub fn is_vectors(a: &Tensor, b: &Tensor) -> Result<bool> {
    sizes(a)?;
    Ok(b.rank()? == 1 || b.shape()? == &a.shape()?[..a.rank()? - 1])
}

/// The outputs of a kernel, which no derivative follows.
pub fn kernel<const N: usize>(routine: Linalg, inputs: &[Tensor]) -> Result<[Tensor; N]> {
    let inputs = inputs.iter().map(|x| x.detach().0).collect::<Result<Values>>()?;
    Ok(first_tensors(&apply(Primitive::Op(Op::Linalg(routine)), inputs)?))
}

/// `1 / (values[j] + sign * values[i])` at row `i` and column `j`, but zero on the diagonal.
pub fn over_gaps(values: &Tensor, sign: f64) -> Result<Tensor> {
    let is_diagonal = Tensor::identity(values.dim(-1)?, values.valid()?.beside(DType::Bool));
    let gaps = values.unsqueeze(-2) + values.unsqueeze(-1) * sign;
    Ok(is_diagonal.if_else(0, is_diagonal.if_else(1, gaps).reciprocal()))
}

pub fn epsilon(dtype: DType) -> f64 {
    if dtype.to_real() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}
