//! The table from a scalar op and a dtype to the loop that computes it.
//!
//! A new op is one line in each kind of dtype that it takes. Half types appear only in selections and
//! casts, because the planner does their arithmetic in `f32`. A `bool` is a `u8` that is 0 or 1.

use cantus_runtime::op::ScalarOp::{self, *};
use cantus_runtime::{DType, Element, Scalar, c64, c128};
use num_complex::Complex as Parts;

use super::halves;
use super::tile::{self, TileFn, calls, heavy, tile};
use crate::math::wide::{divide_down, divide_floats, power, signed_power};
use crate::math::{complex, double, single, special};
use crate::number::{Number, larger, smaller, with_number};
use crate::strided::with_bits;

/// The ops that every type with an order has.
macro_rules! ordered {
    ($T:ty, $op:expr) => {
        match $op {
            Max => tile!(|a, b: $T| larger(a, b)),
            Min => tile!(|a, b: $T| smaller(a, b)),
            Lt => tile!(|a, b: $T| u8::from(a < b)),
            Le => tile!(|a, b: $T| u8::from(a <= b)),
            _ => return None,
        }
    };
}

/// Signed integers come here too, for the ops that ignore the sign.
macro_rules! unsigned {
    ($T:ty, $op:expr) => {
        match $op {
            Neg => tile!(|x: $T| x.wrapping_neg()),
            Abs | Relu => tile::identity::<$T>,
            Relu6 => tile!(|x: $T| x.min(6)),
            Sign => tile!(|x: $T| <$T>::from(x != 0)),
            Not => tile!(|x: $T| !x),
            Add => tile!(|a, b: $T| a.wrapping_add(b)),
            Sub => tile!(|a, b: $T| a.wrapping_sub(b)),
            Mul => tile!(|a, b: $T| a.wrapping_mul(b)),
            Pow => calls!(pairs::<$T>, |a, b| power(a as _, b as _) as $T),
            FloorDiv => calls!(pairs::<$T>, |a, b| a / b),
            Rem => calls!(pairs::<$T>, |a, b| a % b),
            Fmod => find(Rem, <$T>::DTYPE)?,
            Shl => tile!(|a, b: $T| if b < <$T>::BITS as $T { a << b } else { 0 }),
            Shr => tile!(|a, b: $T| if b < <$T>::BITS as $T { a >> b } else { 0 }),
            And => tile!(|a, b: $T| a & b),
            Or => tile!(|a, b: $T| a | b),
            Xor => tile!(|a, b: $T| a ^ b),
            Eq => tile!(|a, b: $T| u8::from(a == b)),
            Ne => tile!(|a, b: $T| u8::from(a != b)),
            op => ordered!($T, op),
        }
    };
}

macro_rules! signed {
    ($T:ty, $unsigned:ident, $op:expr) => {
        match $op {
            Abs => tile!(|x: $T| x.wrapping_abs()),
            Sign => tile!(|x: $T| x.signum()),
            Relu => tile!(|x: $T| x.max(0)),
            Relu6 => tile!(|x: $T| x.clamp(0, 6)),
            Pow => calls!(pairs::<$T>, |a, b| signed_power(a as _, b as _) as $T),
            FloorDiv => calls!(pairs::<$T>, |a, b| divide_down(a as _, b as _).0 as $T),
            Rem => calls!(pairs::<$T>, |a, b| divide_down(a as _, b as _).1 as $T),
            Fmod => calls!(pairs::<$T>, <$T>::wrapping_rem),
            Shr => tile!(|a, b: $T| a >> (b as u64).min(u64::from(<$T>::BITS) - 1)),
            op @ (Max | Min | Lt | Le) => ordered!($T, op),
            op => find(op, DType::$unsigned)?,
        }
    };
}

/// The ops of both float types. `$math` is the module of the type's vectorised functions.
macro_rules! float {
    ($T:ty, $math:ident, $op:expr, { $($own:pat => $tile:expr,)* }) => {
        match $op {
            $($own => $tile,)*
            Neg => tile!(|x: $T| -x),
            Abs => tile!(|x: $T| x.abs()),
            Sign => tile!(|x: $T| <$T>::from(x > 0.0) - <$T>::from(x < 0.0)),
            Relu => tile!(|x: $T| if x < 0.0 { 0.0 } else { x }),
            Relu6 => tile!(|x: $T| x.clamp(0.0, 6.0)),
            Floor => tile!(|x: $T| x.floor()),
            Ceil => tile!(|x: $T| x.ceil()),
            Round => tile!(|x: $T| x.round_ties_even()),
            Trunc => tile!(|x: $T| x.trunc()),
            Sqrt => tile!(|x: $T| x.sqrt()),
            Rsqrt => tile!(|x: $T| 1.0 / x.sqrt()),
            Exp => heavy!(|x: $T| $math::exp(x)),
            Exp2 => heavy!(|x: $T| $math::exp2(x)),
            Expm1 => heavy!(|x: $T| $math::expm1(x)),
            Log => heavy!(|x: $T| $math::log(x)),
            Log2 => heavy!(|x: $T| $math::log2(x)),
            Log10 => heavy!(|x: $T| $math::log10(x)),
            Log1p => heavy!(|x: $T| $math::log1p(x)),
            Sin => heavy!(|x: $T| if x.abs() <= $math::LARGEST_ANGLE => $math::sin(x), else x.sin()),
            Cos => heavy!(|x: $T| if x.abs() <= $math::LARGEST_ANGLE => $math::cos(x), else x.cos()),
            Tan => heavy!(|x: $T| if x.abs() <= $math::LARGEST_ANGLE => $math::tan(x), else x.tan()),
            Asin => heavy!(|x: $T| $math::asin(x)),
            Acos => heavy!(|x: $T| $math::acos(x)),
            Tanh => heavy!(|x: $T| $math::tanh(x)),
            Erf => heavy!(|x: $T| $math::erf(x)),
            Erfc => heavy!(|x: $T| $math::erfc(x)),
            Sigmoid => heavy!(|x: $T| $math::sigmoid(x)),
            Silu => heavy!(|x: $T| x * $math::sigmoid(x)),
            Gelu => heavy!(|x: $T| $math::gelu(x)),
            GeluSlope => heavy!(|x: $T| $math::gelu_slope(x)),
            GeluTanh => heavy!(|x: $T| $math::gelu_tanh(x)),
            Add => tile!(|a, b: $T| a + b),
            Sub => tile!(|a, b: $T| a - b),
            Mul => tile!(|a, b: $T| a * b),
            Div => tile!(|a, b: $T| a / b),
            Pow => heavy!(|a, b: $T| $math::pow(a, b)),
            Hypot => heavy!(|a, b: $T| $math::hypot(a, b)),
            LeakyRelu => tile!(|a, b: $T| if a > 0.0 { a } else { a * b }),
            Copysign => tile!(|a, b: $T| a.copysign(b)),
            Eq => tile!(|a, b: $T| u8::from(a == b)),
            Ne => tile!(|a, b: $T| u8::from(a != b)),
            Complex => tile!(|a, b: $T| Parts::new(a, b)),
            op => ordered!($T, op),
        }
    };
}

/// An op of `f32`, by the loop of `f64`.
macro_rules! in_double {
    ($op:ident) => {
        calls!(widened, (find($op, DType::F64).expect("`f64` has the op"), $op.arity()))
    };
}

/// The quotient or the remainder of `f64`.
macro_rules! division {
    ($part:tt) => {
        heavy!(|a, b: f64| if double::can_divide(a, b) => double::divide(a, b).$part,
            else divide_floats(a, b).$part)
    };
}

/// A function of `c128`, on either complex type.
macro_rules! wide {
    ($T:ty, $function:path) => {
        calls!(each::<$T>, |z| <$T>::narrow($function(z.widen())))
    };
}

macro_rules! complex {
    ($T:ty, $op:expr) => {
        match $op {
            Neg => tile!(|z: $T| -z),
            Real => tile!(|z: $T| z.re),
            Imag => tile!(|z: $T| z.im),
            Conj => tile!(|z: $T| z.conj()),
            Sqrt => wide!($T, complex::sqrt),
            Rsqrt => wide!($T, complex::rsqrt),
            Exp => wide!($T, complex::exp),
            Exp2 => wide!($T, complex::exp2),
            Log => wide!($T, complex::log),
            Log2 => wide!($T, complex::log2),
            Log10 => wide!($T, complex::log10),
            Sin => wide!($T, complex::sin),
            Cos => wide!($T, complex::cos),
            Tan => wide!($T, complex::tan),
            Sinh => wide!($T, complex::sinh),
            Cosh => wide!($T, complex::cosh),
            Tanh => wide!($T, complex::tanh),
            Expm1 => wide!($T, complex::expm1),
            Log1p => wide!($T, complex::log1p),
            Sigmoid => wide!($T, complex::sigmoid),
            Asin => wide!($T, complex::asin),
            Acos => wide!($T, complex::acos),
            Atan => wide!($T, complex::atan),
            Asinh => wide!($T, complex::asinh),
            Acosh => wide!($T, complex::acosh),
            Atanh => wide!($T, complex::atanh),
            Add => tile!(|a, b: $T| a + b),
            Sub => tile!(|a, b: $T| a - b),
            Mul => tile!(|a, b: $T| a * b),
            Div => calls!(pairs::<$T>, |a, b| <$T>::narrow(complex::div(a.widen(), b.widen()))),
            Pow => calls!(pairs::<$T>, |a, b| <$T>::narrow(complex::pow(a.widen(), b.widen()))),
            Eq => tile!(|a, b: $T| u8::from(a == b)),
            Ne => tile!(|a, b: $T| u8::from(a != b)),
            _ => return None,
        }
    };
}

/// The loop of `op` on operands of `dtype`. An integer divisor must not be zero.
pub fn find(op: ScalarOp, dtype: DType) -> Option<TileFn> {
    Some(match (op, dtype) {
        (Cast(target), _) => cast(dtype, target)?,
        (Select, DType::C64) => tile::select::<u32, 2>,
        (Select, DType::C128) => tile::select::<u64, 2>,
        (Select, _) => match dtype.size() {
            1 => tile::select::<u8, 1>,
            2 => tile::select::<u16, 1>,
            4 => tile::select::<u32, 1>,
            _ => tile::select::<u64, 1>,
        },
        (Not, DType::Bool) => tile!(|x: u8| x ^ 1),
        (Add, DType::Bool) => find(Or, DType::U8)?,
        (_, DType::Bool | DType::U8) => unsigned!(u8, op),
        (_, DType::U16) => unsigned!(u16, op),
        (_, DType::U32) => unsigned!(u32, op),
        (_, DType::U64) => unsigned!(u64, op),
        (_, DType::I8) => signed!(i8, U8, op),
        (_, DType::I16) => signed!(i16, U16, op),
        (_, DType::I32) => signed!(i32, U32, op),
        (_, DType::I64) => signed!(i64, U64, op),
        (_, DType::F32) => float!(f32, single, op, {
            Atan => in_double!(Atan),
            Sinh => in_double!(Sinh),
            Cosh => in_double!(Cosh),
            Asinh => in_double!(Asinh),
            Acosh => in_double!(Acosh),
            Atanh => in_double!(Atanh),
            Atan2 => in_double!(Atan2),
            FloorDiv => in_double!(FloorDiv),
            Rem => in_double!(Rem),
            Fmod => in_double!(Fmod),
            Erfcx => in_double!(Erfcx),
            Erfinv => heavy!(|x: f32| single::erfinv(x)),
            Ndtri => in_double!(Ndtri),
            Lgamma => in_double!(Lgamma),
            Polygamma => in_double!(Polygamma),
            BesselIe => in_double!(BesselIe),
        }),
        (_, DType::F64) => float!(f64, double, op, {
            Atan => heavy!(|x: f64| double::atan(x)),
            Sinh => heavy!(|x: f64| double::sinh(x)),
            Cosh => heavy!(|x: f64| double::cosh(x)),
            Asinh => heavy!(|x: f64| double::asinh(x)),
            Acosh => heavy!(|x: f64| double::acosh(x)),
            Atanh => heavy!(|x: f64| double::atanh(x)),
            Atan2 => heavy!(|a, b: f64| double::atan2(a, b)),
            FloorDiv => division!(0),
            Rem => division!(1),
            Fmod => heavy!(|a, b: f64| if double::can_divide(a, b) => double::divide(a.abs(), b.abs()).1.copysign(a),
                else a % b),
            Erfcx => calls!(each::<f64>, special::erfcx),
            Erfinv => calls!(each::<f64>, special::erfinv),
            Ndtri => calls!(each::<f64>, special::ndtri),
            Lgamma => calls!(each::<f64>, libm::lgamma),
            Polygamma => heavy!(|n, x: f64| if special::is_ordinary(n, x) => special::low_polygamma(n, x),
                else special::polygamma(n, x)),
            BesselIe => heavy!(|n, x: f64| if special::is_near(n, x) => special::near_bessel_ie(n, x),
                else special::bessel_ie(n, x)),
        }),
        (_, DType::C64) => complex!(c64, op),
        (_, DType::C128) => complex!(c128, op),
        _ => return None,
    })
}

/// The same loop, reading operand `position` as one element. It spares the commonest ops a register.
pub fn with_uniform(op: ScalarOp, dtype: DType, position: usize) -> Option<TileFn> {
    macro_rules! arithmetic {
        ($T:ty) => {
            match (op, position) {
                (Add, 0) => tile!(|uniform a, b: $T| a + b),
                (Add, _) => tile!(|a, uniform b: $T| a + b),
                (Sub, 0) => tile!(|uniform a, b: $T| a - b),
                (Sub, _) => tile!(|a, uniform b: $T| a - b),
                (Mul, 0) => tile!(|uniform a, b: $T| a * b),
                (Mul, _) => tile!(|a, uniform b: $T| a * b),
                (Div, 0) => tile!(|uniform a, b: $T| a / b),
                (Div, _) => tile!(|a, uniform b: $T| a / b),
                (LeakyRelu, 1) => tile!(|a, uniform b: $T| if a > 0.0 { a } else { a * b }),
                _ => return None,
            }
        };
    }
    Some(match dtype {
        DType::F32 => arithmetic!(f32),
        DType::F64 => arithmetic!(f64),
        _ => return None,
    })
}

/// A loop of the base alone, for the constant exponents that PyTorch treats specially too. The planner turns a square
/// into a product.
pub fn with_exponent(exponent: Scalar, dtype: DType) -> Option<TileFn> {
    let exponent = exponent.to::<c128>();
    macro_rules! powers {
        ($T:ty, $recip:expr, $recip_square:expr) => {
            match exponent.re {
                1.0 => tile::identity::<$T>,
                3.0 => tile!(|x: $T| x * x * x),
                0.5 => find(Sqrt, dtype)?,
                -0.5 => find(Rsqrt, dtype)?,
                -1.0 => $recip,
                -2.0 => $recip_square,
                _ => return None,
            }
        };
    }
    Some(match dtype {
        _ if exponent.im != 0.0 => return None,
        DType::F32 => powers!(f32, tile!(|x: f32| 1.0 / x), tile!(|x: f32| 1.0 / (x * x))),
        DType::F64 => powers!(f64, tile!(|x: f64| 1.0 / x), tile!(|x: f64| 1.0 / (x * x))),
        DType::C64 => powers!(c64, wide!(c64, complex::recip), wide!(c64, complex::recip_square)),
        DType::C128 => {
            powers!(c128, wide!(c128, complex::recip), wide!(c128, complex::recip_square))
        }
        _ => return None,
    })
}

/// Roughly how many additions one element of `op` takes.
pub fn cost(op: ScalarOp, dtype: DType) -> usize {
    match op {
        Cast(_) | Select | Neg | Abs | Sign | Relu | Not | Real | Imag | Conj | Complex => 1,
        Add | Sub | Mul | Max | Min | And | Or | Xor | Eq | Ne | Lt | Le => 1,
        Relu6 | LeakyRelu | Floor | Ceil | Round | Trunc | Copysign => 1,
        Shl | Shr => 2,
        Div | Sqrt | Rsqrt if dtype.is_float() => 2,
        Exp | Expm1 | Log | Log1p | Sin | Cos | Tanh | Erf | Sigmoid | Silu
            if dtype == DType::F32 =>
        {
            4
        }
        Gelu | GeluSlope | GeluTanh if dtype == DType::F32 => 5,
        Exp2 | Log2 | Log10 | Asin | Acos | Erfc | Erfinv if dtype == DType::F32 => 4,
        FloorDiv | Rem | Fmod | Hypot if dtype.is_float() => 4,
        Exp | Exp2 | Expm1 | Log | Log2 | Log10 | Log1p | Sigmoid | Silu if dtype.is_float() => 8,
        Sin | Cos | Tan | Asin | Acos | Atan | Atan2 | Sinh | Cosh | Tanh if dtype.is_float() => 12,
        Asinh | Acosh | Atanh | Pow if dtype.is_float() => 16,
        Erf | Erfc | Gelu | GeluSlope | GeluTanh if dtype.is_float() => 16,
        Erfcx | Erfinv | Ndtri | Lgamma | Polygamma | BesselIe => 128,
        _ => 32,
    }
}

/// A half type converts to and from `f32` only.
fn cast(from: DType, to: DType) -> Option<TileFn> {
    use DType::*;
    macro_rules! from {
        ($A:ty) => {
            match to {
                Bool => calls!(plain, |x: $A| u8::from(bool::from_scalar(x.to_scalar()))),
                F32 => tile!(|x: $A| f32::from_scalar(x.to_scalar())),
                // Narrower integers wrap alike whatever their sign, but floats saturate at 64 bits.
                I64 => calls!(plain, |x: $A| i64::from_scalar(x.to_scalar())),
                _ => with_number!(to, R => calls!(plain, |x: $A| R::from_scalar(x.to_scalar()))),
            }
        };
    }
    Some(match (from, to) {
        _ if from == to => with_bits!(from.size(), T => tile::identity::<T>),
        (F16, F32) => halves::widen_f16,
        (F32, F16) => halves::narrow_f16,
        (BF16, F32) => halves::widen_bf16,
        (F32, BF16) => halves::narrow_bf16,
        (F32, I64) => tile!(|x: f32| truncated(x)),
        (Bool | U8, I64) => tile!(|x: u8| i64::from(x)),
        (_, F16 | BF16) => return None,
        (Bool | U8, _) => from!(u8),
        (U16, _) => from!(u16),
        (U32, _) => from!(u32),
        (U64, _) => from!(u64),
        (I8, _) => from!(i8),
        (I16, _) => from!(i16),
        (I32, _) => from!(i32),
        (I64, _) => from!(i64),
        (F32, _) => from!(f32),
        (F64, _) => from!(f64),
        (C64, _) => from!(c64),
        (C128, _) => from!(c128),
        _ => return None,
    })
}

/// `x as i64`, in a form that vectorises.
#[inline(always)]
fn truncated(x: f32) -> i64 {
    const LIMIT: f32 = (1u64 << 63) as f32;
    // SAFETY: what is converted is in range.
    let whole = unsafe { if x.abs() < LIMIT { x } else { 0.0 }.to_int_unchecked::<i64>() };
    let whole = if x >= LIMIT { i64::MAX } else { whole };
    if x <= -LIMIT { i64::MIN } else { whole }
}
