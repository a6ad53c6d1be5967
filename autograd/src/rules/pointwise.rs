//! The derivatives of one scalar op, from the table of partials.

use cantus_runtime::op::{Arg, Binding, Expr, Program, ScalarOp, Step};
use cantus_runtime::{DType, Result, Scalar, bail};
use smallvec::smallvec;

use super::Needs;
use super::partials::{
    RESULT, TANGENT, complex_acosh_partial, leaky_partial, partial, power_partial,
};
use crate::node::Saved;
use crate::{MapArg, Value, Values};

/// The step of a single-op program, and which of its operands input `position` is.
fn operand_of(program: &Program, position: usize) -> Option<(&Step, usize)> {
    let step = program.single_step()?;
    let is_it = |arg: &Arg| matches!(arg, Arg::Input(i) if usize::from(*i) == position);
    Some((step, step.args().iter().position(is_it)?))
}

fn formula(program: &Program, position: usize) -> Option<Expr> {
    let (step, operand) = operand_of(program, position)?;
    match (step.op, operand, program.constants()) {
        (ScalarOp::Pow, 0, &[exponent]) if !matches!(exponent, Scalar::Complex(_)) => {
            Some(power_partial(exponent.to()))
        }
        (ScalarOp::LeakyRelu, 0, &[Scalar::Float(slope @ 0.0..)]) => Some(leaky_partial(slope)),
        (ScalarOp::Acosh, ..) if step.dtype.is_complex() => Some(complex_acosh_partial()),
        _ => partial(step.op, operand),
    }
}

pub fn needs(program: &Program, tracked: impl Fn(usize) -> bool) -> Needs {
    let mut needs = Needs::default();
    for formula in (0..3).filter(|&i| tracked(i)).filter_map(|i| formula(program, i)) {
        needs.outputs.0 |= u8::from(formula.uses(RESULT));
        for input in 0..3 {
            let used = operand_of(program, input).is_some_and(|(_, operand)| formula.uses(operand));
            needs.inputs.0 |= u8::from(used) << input;
        }
    }
    needs
}

/// `tangent` times the partial derivative by input `position`. On half types it rounds once.
fn times_partial(
    program: &Program,
    formula: &Expr,
    input: impl Fn(usize) -> Result<Value>,
    output: impl Fn() -> Result<Value>,
    tangent: Value,
) -> Result<Value> {
    let dtype = tangent.dtype();
    let mut bindings = [Binding::Constant(Scalar::Int(0)); TANGENT + 1];
    bindings[TANGENT] = Binding::Converted(0, dtype);
    let mut inputs: Values = smallvec![tangent];
    let mut bind = |value: Value| {
        let (position, dtype) = (inputs.len() as u8, value.dtype());
        inputs.push(value);
        match dtype {
            DType::Bool => Binding::Input(position, dtype),
            _ => Binding::Converted(position, dtype),
        }
    };
    let step = &program.steps()[0];
    for (variable, &arg) in step.args().iter().enumerate().filter(|(v, _)| formula.uses(*v)) {
        bindings[variable] = match arg {
            Arg::Constant(i) => {
                Binding::Constant(as_used(program.constants()[usize::from(i)], step))
            }
            Arg::Input(i) | Arg::Step(i) => bind(input(i.into())?),
        };
    }
    if formula.uses(RESULT) {
        bindings[RESULT] = bind(output()?);
    }
    Value::evaluate(Expr::lower(&[(formula, dtype)], &bindings, dtype.widened())?, inputs)
}

/// A constant as the forward step saw it, so that ties with it are found again in `f32`.
fn as_used(constant: Scalar, step: &Step) -> Scalar {
    match step.dtype {
        DType::F16 if !step.op.keeps_wide_constants() => {
            constant.to::<cantus_runtime::f16>().into()
        }
        DType::BF16 if !step.op.keeps_wide_constants() => {
            constant.to::<cantus_runtime::bf16>().into()
        }
        _ => constant,
    }
}

/// `tangent` as the real or the imaginary part of a complex value.
fn as_part(tangent: Value, imaginary: bool) -> Result<Value> {
    let dtype = tangent.dtype();
    let mut parts = [MapArg::Value(tangent), MapArg::Constant(Scalar::Int(0))];
    parts.rotate_left(imaginary.into());
    Value::pointwise(ScalarOp::Complex, dtype, parts)
}

pub fn jvp(
    program: &Program,
    inputs: &[Value],
    output: &Value,
    position: usize,
    tangent: Value,
) -> Result<Value> {
    if let Some(formula) = formula(program, position) {
        let (input, output) = (|i: usize| Ok(inputs[i].clone()), || Ok(output.clone()));
        return times_partial(program, &formula, input, output, tangent);
    }
    match operand_of(program, position).map(|(step, operand)| (step.op, operand)) {
        Some((ScalarOp::Complex, operand)) => as_part(tangent, operand == 1),
        Some((op @ (ScalarOp::Real | ScalarOp::Imag | ScalarOp::Conj | ScalarOp::Cast(_)), _)) => {
            tangent.unary(op)
        }
        _ => bail!(Autograd, "this pointwise op has no derivative"),
    }
}

pub fn vjp(
    program: &Program,
    saved: &Saved,
    position: usize,
    dtype: DType,
    cotangent: Value,
) -> Result<Value> {
    if let Some(formula) = formula(program, position) {
        let (input, output) = (|i| saved.input(i), || saved.output());
        return times_partial(program, &formula, input, output, cotangent.conj()?)?.conj();
    }
    match operand_of(program, position).map(|(step, operand)| (step.op, operand)) {
        Some((ScalarOp::Cast(_) | ScalarOp::Real, _)) => cotangent.cast(dtype),
        Some((ScalarOp::Imag, _)) => as_part(cotangent, true),
        Some((ScalarOp::Conj, _)) => cotangent.conj(),
        Some((ScalarOp::Complex, 0)) => cotangent.unary(ScalarOp::Real),
        Some((ScalarOp::Complex, _)) => cotangent.unary(ScalarOp::Imag),
        _ => bail!(Autograd, "this pointwise op has no derivative"),
    }
}
