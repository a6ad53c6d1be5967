//! Rust's operators. The right side is a tensor or any number; the left, a tensor, an `i64` or, in
//! arithmetic, an `f64`. They are not inlined, since moving operands into place is long code that formulas would repeat.

use std::ops;
use std::sync::LazyLock;

use cantus_autograd::MapArg;
use cantus_runtime::op::ScalarOp;
use cantus_runtime::{Category, Shape, ensure, error};

use super::pointwise::{common_dtype, pointwise};
use super::{Valid, broadcast_shapes, op};
use crate::args::Operand;
use crate::{Error, Tensor};

impl Tensor {
    /// Takes the handle out, so that an op can own it and reuse its buffer.
    pub(super) fn take(&mut self) -> Self {
        static MOVED: LazyLock<Error> =
            LazyLock::new(|| error!(Argument, "an assignment to this tensor was interrupted"));
        std::mem::replace(self, Self::failed(MOVED.clone()))
    }

    /// As in PyTorch, an assigning operator keeps the left side's shape and dtype.
    #[track_caller]
    fn assign(&mut self, name: &'static str, scalar_op: ScalarOp, other: Operand) {
        let checked = op(name, [self], |[x]| {
            let (own, common) = (x.dtype(), common_dtype(&x.into(), &other)?);
            let mut shape = Shape::from_slice(x.shape());
            if let Ok(MapArg::Value(value)) = &other.0 {
                broadcast_shapes(&mut shape, value.shape())?;
            }
            ensure!(
                &shape[..] == x.shape(),
                Shape,
                "`{name}` cannot grow its left side to {shape:?}"
            );
            let holds = Category::of(common) <= Category::of(own)
                && (scalar_op != ScalarOp::Div || own.is_inexact());
            ensure!(holds, DType, "the result of `{name}` cannot be stored in {own}");
            Ok(own)
        });
        *self = match checked {
            Ok(dtype) => pointwise(name, scalar_op, [self.take().into(), other]).cast(dtype),
            Err(error) => Self::failed(error),
        };
    }
}

macro_rules! binary {
    ($($trait:ident $method:ident $assign:ident $assign_method:ident $op:ident $name:literal $symbol:literal [$($number:ty),*],)*) => {$(
        binary!(@left $trait $method $op $name Tensor, &Tensor, Valid<'_>);
        binary!(@number $trait $method $op $name $($number: Tensor, $number: &Tensor),*);

        impl<R: Into<Operand>> ops::$assign<R> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: R) {
                self.assign($symbol, ScalarOp::$op, other.into());
            }
        }
    )*};
    (@left $trait:ident $method:ident $op:ident $name:literal $($left:ty),*) => {$(
        impl<R: Into<Operand>> ops::$trait<R> for $left {
            type Output = Tensor;

            #[track_caller]
            #[inline(never)]
            fn $method(self, other: R) -> Tensor {
                pointwise($name, ScalarOp::$op, [self.into(), other.into()])
            }
        }
    )*};
    (@number $trait:ident $method:ident $op:ident $name:literal $($left:ty: $right:ty),*) => {$(
        impl ops::$trait<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            #[inline(never)]
            fn $method(self, other: $right) -> Tensor {
                pointwise($name, ScalarOp::$op, [self.into(), other.into()])
            }
        }
    )*};
}

binary! {
    Add add AddAssign add_assign Add "add" "+=" [f64, i64],
    Sub sub SubAssign sub_assign Sub "sub" "-=" [f64, i64],
    Mul mul MulAssign mul_assign Mul "mul" "*=" [f64, i64],
    Div div DivAssign div_assign Div "div" "/=" [f64, i64],
    BitAnd bitand BitAndAssign bitand_assign And "bitwise_and" "&=" [i64],
    BitOr bitor BitOrAssign bitor_assign Or "bitwise_or" "|=" [i64],
    BitXor bitxor BitXorAssign bitxor_assign Xor "bitwise_xor" "^=" [i64],
    Shl shl ShlAssign shl_assign Shl "bitwise_left_shift" "<<=" [i64],
    Shr shr ShrAssign shr_assign Shr "bitwise_right_shift" ">>=" [i64],
}

macro_rules! unary {
    ($($trait:ident $method:ident $name:literal $type:ty,)*) => {$(
        impl ops::$trait for $type {
            type Output = Tensor;

            #[track_caller]
            #[inline(never)]
            fn $method(self) -> Tensor {
                pointwise($name, ScalarOp::$trait, [self.into()])
            }
        }
    )*};
}

unary! {
    Neg neg "neg" Tensor,
    Neg neg "neg" &Tensor,
    Not not "bitwise_not" Tensor,
    Not not "bitwise_not" &Tensor,
}
