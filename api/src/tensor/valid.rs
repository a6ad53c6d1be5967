//! A tensor that is known not to have failed at its call, for the bodies of ops.

use std::ops::Deref;

use cantus_autograd::{MapArg, Value};
use cantus_runtime::ensure;

use crate::args::{Creation, Int, Operand, axis_of};
use crate::{DType, Device, Error, Result, Tensor};

/// It has all of a tensor's ops, and its descriptions cannot fail.
#[derive(Clone, Copy)]
pub(crate) struct Valid<'a> {
    tensor: &'a Tensor,
    value: &'a Value,
}

impl Tensor {
    #[inline]
    pub(crate) fn valid(&self) -> Result<Valid<'_>> {
        self.0.as_ref().map(|value| Valid { tensor: self, value }).map_err(Error::clone)
    }
}

impl<'a> Valid<'a> {
    #[inline(never)]
    pub fn all<const N: usize>(tensors: [&'a Tensor; N]) -> Result<[Self; N]> {
        tensors.iter().try_for_each(|tensor| tensor.valid().map(drop))?;
        Ok(tensors.map(|tensor| tensor.valid().unwrap_or_else(|_| unreachable!("it was valid"))))
    }

    pub fn tensor(self) -> Tensor {
        self.tensor.clone()
    }

    pub fn value(self) -> Value {
        self.value.clone()
    }

    pub fn shape(self) -> &'a [usize] {
        self.value.shape()
    }

    pub fn rank(self) -> usize {
        self.value.rank()
    }

    pub fn numel(self) -> usize {
        self.value.numel()
    }

    pub fn dtype(self) -> DType {
        self.value.dtype()
    }

    pub fn device(self) -> Device {
        Device(self.value.device())
    }

    /// Whether a derivative follows an op on it here.
    pub fn is_differentiated(self) -> bool {
        self.value().into_result().is_differentiated()
    }

    pub fn axis(self, axis: impl Int) -> Result<usize> {
        axis_of(axis.to_i64(), self.rank())
    }

    /// For making a tensor of `dtype` beside this one.
    pub fn beside(self, dtype: DType) -> Creation {
        (&self.device(), dtype).into()
    }

    /// A tensor, or a number beside this one, in `dtype`.
    pub fn operand(self, operand: Operand, dtype: DType) -> Tensor {
        match operand.0 {
            Ok(MapArg::Value(value)) => Tensor::of(value).cast(dtype),
            Ok(MapArg::Constant(number)) => Tensor::full((), number, self.beside(dtype)),
            Err(error) => Tensor::failed(error),
        }
    }

    /// Itself, or as `f32` if it holds integers or `bool`.
    pub fn to_fractional(self) -> Tensor {
        if self.dtype().is_inexact() { self.tensor() } else { self.cast(DType::F32) }
    }

    /// Runs `body` on real floating-point values: half types widen to `f32` and round once at the end.
    pub fn widened(self, body: impl FnOnce(Valid<'_>) -> Result<Tensor>) -> Result<Tensor> {
        Ok(body(self.to_wide()?.valid()?)?.cast(self.dtype()))
    }

    /// Its values as `f32` or `f64`. It must be floating-point.
    pub fn to_wide(self) -> Result<Tensor> {
        self.check_float()?;
        Ok(self.cast(self.dtype().widened()))
    }

    pub fn check_float(self) -> Result<()> {
        let dtype = self.dtype();
        ensure!(dtype.is_float(), DType, "a floating-point tensor is needed, not {dtype}");
        Ok(())
    }

    /// Its values as `i64` positions. It must hold integers.
    pub fn to_positions(self) -> Result<Tensor> {
        let dtype = self.dtype();
        ensure!(
            dtype.is_int(),
            DType,
            "indices must be integers, not {dtype}; convert with `.cast()`"
        );
        // A huge `u64` must stay out of range, not wrap to a negative position.
        let bounded = if dtype == DType::U64 { self.minimum(i64::MAX) } else { self.tensor() };
        Ok(bounded.cast(DType::I64))
    }

    /// Fails unless `other` has this dtype.
    pub fn check_same_dtype(self, other: Valid<'_>) -> Result<()> {
        let (own, other) = (self.dtype(), other.dtype());
        ensure!(own == other, DType, "dtypes {own} and {other} differ; convert one with `.cast()`");
        Ok(())
    }
}

impl Deref for Valid<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.tensor
    }
}
