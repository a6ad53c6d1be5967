//! Scalar ops and formulas on values.

use cantus_runtime::op::{Arg, Program, ScalarOp};
use cantus_runtime::{Array, Arrays, DType, Op, Result, Scalar};

use crate::{Primitive, Spec, Value, Values};

/// An operand of a scalar op.
#[derive(Clone)]
pub enum MapArg {
    /// A tensor.
    Value(Value),
    /// A number, the same for every element.
    Constant(Scalar),
}

impl Value {
    /// `op` on operands of `dtype`. At least one is a tensor, and all tensors have one shape.
    #[inline]
    pub fn pointwise(
        op: ScalarOp,
        dtype: DType,
        mut operands: impl AsMut<[MapArg]>,
    ) -> Result<Self> {
        Self::pointwise_taking(op, dtype, operands.as_mut().iter_mut())
    }

    /// The same, moving the tensors out of where they lie. Copying handles is most of a small op's cost.
    #[inline]
    pub fn pointwise_taking<'a>(
        op: ScalarOp,
        dtype: DType,
        operands: impl Iterator<Item = &'a mut MapArg>,
    ) -> Result<Self> {
        let (mut constants, mut arrays, mut inputs) = ([None; 3], Arrays::new(), Values::new());
        for (constant, operand) in constants.iter_mut().zip(operands) {
            match std::mem::replace(operand, MapArg::Constant(Scalar::Int(0))) {
                MapArg::Value(value) if value.tracer().is_none() && inputs.is_empty() => {
                    arrays.push(value.into_storage())
                }
                MapArg::Value(value) => {
                    inputs.extend(arrays.drain(..).map(Self::from));
                    inputs.push(value);
                }
                MapArg::Constant(number) => *constant = Some(number),
            }
        }
        let op = Op::Map(Program::single(op, dtype, &constants)?);
        match arrays.first().map(Array::device) {
            // No level follows any operand, so this is all that `apply` would do.
            Some(device) => Array::submit(op, arrays, device).map(Self::from),
            None => Primitive::Op(op).apply_one(inputs),
        }
    }

    /// `op` of this value.
    pub fn unary(self, op: ScalarOp) -> Result<Self> {
        Self::pointwise(op, self.dtype(), [MapArg::Value(self)])
    }

    /// `op` of this value and another.
    pub fn binary(self, op: ScalarOp, other: Self) -> Result<Self> {
        Self::pointwise(op, self.dtype(), [MapArg::Value(self), MapArg::Value(other)])
    }

    /// The sum with another value.
    pub fn plus(self, other: Self) -> Result<Self> {
        self.binary(ScalarOp::Add, other)
    }

    /// The product with another value.
    pub fn times(self, other: Self) -> Result<Self> {
        self.binary(ScalarOp::Mul, other)
    }

    /// The same values in `dtype`.
    #[inline]
    pub fn cast(self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype { Ok(self) } else { self.unary(ScalarOp::Cast(dtype)) }
    }

    /// The complex conjugate; a real value itself.
    pub fn conj(self) -> Result<Self> {
        if self.dtype().is_complex() { self.unary(ScalarOp::Conj) } else { Ok(self) }
    }

    /// The one result of `program` on one or more inputs. It is a single kernel unless a derivative
    /// has to see its steps.
    pub fn evaluate(program: Program, mut inputs: Values) -> Result<Self> {
        let result = program.results()[0];
        if let Arg::Input(position) = result {
            return Ok(inputs.swap_remove(position.into()));
        }
        if !inputs.iter().any(Value::is_differentiated) {
            return Primitive::Op(Op::Map(program)).apply_one(inputs);
        }
        let mut done: Vec<Self> = Vec::new();
        for step in program.steps() {
            let operand = |&arg| match arg {
                Arg::Input(i) => MapArg::Value(inputs[usize::from(i)].clone()),
                Arg::Step(i) => MapArg::Value(done[usize::from(i)].clone()),
                Arg::Constant(i) => MapArg::Constant(program.constants()[usize::from(i)]),
            };
            let mut operands: Vec<MapArg> = step.args().iter().map(operand).collect();
            if let [MapArg::Constant(first), rest @ ..] = &operands[..]
                && rest.iter().all(|operand| matches!(operand, MapArg::Constant(_)))
            {
                let spec = Spec { dtype: step.op.operand(0, step.dtype), ..inputs[0].spec() };
                operands[0] = MapArg::Value(Self::constant(*first, &spec)?);
            }
            done.push(Self::pointwise(step.op, step.dtype, operands)?);
        }
        let (Arg::Step(position) | Arg::Input(position) | Arg::Constant(position)) = result;
        Ok(done.swap_remove(position.into()))
    }
}
