//! The one table of scalar ops.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use crate::{Category, DType, Result, ensure};

const BOOL: u8 = 1 << Category::Bool as u8;
const INT: u8 = 1 << Category::Int as u8;
const FLOAT: u8 = 1 << Category::Float as u8;
const COMPLEX: u8 = 1 << Category::Complex as u8;
const INEXACT: u8 = FLOAT | COMPLEX;
const REAL: u8 = INT | FLOAT;
const NUMBER: u8 = REAL | COMPLEX;
const ORDERED: u8 = BOOL | REAL;
const BITS: u8 = BOOL | INT;
const ANY: u8 = BOOL | NUMBER;

/// The standard normal density at zero.
pub const NORMAL_PEAK: f64 = FRAC_2_SQRT_PI * SQRT_2 / 4.0;

/// The coefficients of `x` and `x³` under the sigmoid of [`ScalarOp::GeluTanh`].
pub const GELU_TANH: [f64; 2] = [FRAC_2_SQRT_PI * SQRT_2, FRAC_2_SQRT_PI * SQRT_2 * 0.044715];

/// The highest order of [`ScalarOp::Polygamma`]: the last number whose factorial is an `f64`.
pub const MAX_POLYGAMMA_ORDER: u8 = 170;

macro_rules! scalar_ops {
    ($($op:ident $name:literal $arity:literal $domain:ident $doc:literal,)*) => {
        /// An op on single elements. Its operands have one dtype, but for the condition of `Select`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ScalarOp {
            $(#[doc = $doc] $op,)*
            /// Converts as [`Element::from_scalar`](crate::Element::from_scalar) does.
            Cast(DType),
        }

        impl ScalarOp {
            /// Every op but the casts.
            pub const ALL: &'static [ScalarOp] = &[$(ScalarOp::$op),*];

            /// Its name in errors and graphs.
            pub fn name(self) -> &'static str {
                match self { $(Self::$op => $name,)* Self::Cast(_) => "cast" }
            }

            /// The number of its operands.
            pub fn arity(self) -> usize {
                match self { $(Self::$op => $arity,)* Self::Cast(_) => 1 }
            }

            fn domain(self) -> u8 {
                match self { $(Self::$op => $domain,)* Self::Cast(_) => ANY }
            }
        }
    };
}

scalar_ops! {
    Neg "neg" 1 NUMBER "`-x`.",
    Abs "abs" 1 REAL "`|x|`.",
    Sign "sign" 1 REAL "-1, 0 or 1; 0 for NaN.",
    Relu "relu" 1 REAL "`max(x, 0)`; NaN stays.",
    Relu6 "relu6" 1 REAL "`min(max(x, 0), 6)`; NaN stays.",
    Floor "floor" 1 FLOAT "Rounds down.",
    Ceil "ceil" 1 FLOAT "Rounds up.",
    Round "round" 1 FLOAT "Rounds to the nearest integer, ties to even.",
    Trunc "trunc" 1 FLOAT "Rounds toward zero.",
    Sqrt "sqrt" 1 INEXACT "The square root.",
    Rsqrt "rsqrt" 1 INEXACT "`1 / sqrt(x)`.",
    Exp "exp" 1 INEXACT "`e^x`.",
    Exp2 "exp2" 1 INEXACT "`2^x`.",
    Expm1 "expm1" 1 INEXACT "`e^x - 1`, accurate near zero.",
    Log "log" 1 INEXACT "The natural logarithm.",
    Log2 "log2" 1 INEXACT "The logarithm to base 2.",
    Log10 "log10" 1 INEXACT "The logarithm to base 10.",
    Log1p "log1p" 1 INEXACT "`log(1 + x)`, accurate near zero.",
    Sin "sin" 1 INEXACT "The sine.",
    Cos "cos" 1 INEXACT "The cosine.",
    Tan "tan" 1 INEXACT "The tangent.",
    Asin "asin" 1 INEXACT "The inverse sine.",
    Acos "acos" 1 INEXACT "The inverse cosine.",
    Atan "atan" 1 INEXACT "The inverse tangent.",
    Sinh "sinh" 1 INEXACT "The hyperbolic sine.",
    Cosh "cosh" 1 INEXACT "The hyperbolic cosine.",
    Tanh "tanh" 1 INEXACT "The hyperbolic tangent.",
    Asinh "asinh" 1 INEXACT "The inverse hyperbolic sine.",
    Acosh "acosh" 1 INEXACT "The inverse hyperbolic cosine.",
    Atanh "atanh" 1 INEXACT "The inverse hyperbolic tangent.",
    Erf "erf" 1 FLOAT "The error function.",
    Erfc "erfc" 1 FLOAT "`1 - erf(x)`, accurate for large `x`.",
    Erfcx "erfcx" 1 FLOAT "`exp(x²) erfc(x)`, which does not underflow.",
    Erfinv "erfinv" 1 FLOAT "The inverse of `Erf`.",
    Ndtri "ndtri" 1 FLOAT "The quantile of the standard normal distribution.",
    Lgamma "lgamma" 1 FLOAT "The logarithm of the gamma function's magnitude.",
    Sigmoid "sigmoid" 1 INEXACT "`1 / (1 + e^-x)`.",
    Silu "silu" 1 FLOAT "`x sigmoid(x)`.",
    Gelu "gelu" 1 FLOAT "`x (1 + erf(x / √2)) / 2`.",
    GeluSlope "gelu_slope" 1 FLOAT "The derivative of `Gelu`, whose two terms share an exponential.",
    GeluTanh "gelu_tanh" 1 FLOAT "`x sigmoid(√(8 / π) (x + 0.044715 x³))`, which is GPT-2's form of `Gelu`.",
    Not "not" 1 BITS "Flips every bit; logical on `bool`.",
    Real "real" 1 COMPLEX "The real part.",
    Imag "imag" 1 COMPLEX "The imaginary part.",
    Conj "conj" 1 COMPLEX "The complex conjugate.",
    Add "add" 2 ANY "`a + b`; logical or on `bool`.",
    Sub "sub" 2 NUMBER "`a - b`.",
    Mul "mul" 2 ANY "`a * b`; logical and on `bool`.",
    Div "div" 2 INEXACT "`a / b`.",
    Pow "pow" 2 NUMBER "`a^b`. On integers a negative `b` gives 0, unless `a` is 1 or -1.",
    FloorDiv "floor_divide" 2 REAL "Python's `a // b`. An integer `b` of zero is an error.",
    Rem "remainder" 2 REAL "Python's `a % b`. An integer `b` of zero is an error.",
    Fmod "fmod" 2 REAL "C's `a % b`, which has the sign of `a`. An integer `b` of zero is an error.",
    Max "maximum" 2 ORDERED "The larger; NaN wins.",
    Min "minimum" 2 ORDERED "The smaller; NaN wins.",
    Atan2 "atan2" 2 FLOAT "The angle of the point `(b, a)`.",
    Hypot "hypot" 2 FLOAT "`sqrt(a² + b²)`, without overflow.",
    Copysign "copysign" 2 FLOAT "The magnitude of `a` with the sign bit of `b`.",
    LeakyRelu "leaky_relu" 2 FLOAT "`a` if it is positive, else `a b`.",
    Polygamma "polygamma" 2 FLOAT "Derivative `a + 1` of `Lgamma` at `b`. NaN unless `a` is whole, from 0 to the limit.",
    BesselIe "bessel_ie" 2 FLOAT "`exp(-|b|) I(b)`, for the modified Bessel function of order `a`. NaN unless that is whole, from -32 to 32.",
    Shl "left_shift" 2 INT "`a << b`. A `b` that is negative, or not below the width, shifts every bit out.",
    Shr "right_shift" 2 INT "`a >> b`, which keeps the sign. It takes `b` as `Shl` does.",
    And "and" 2 BITS "Bitwise and.",
    Or "or" 2 BITS "Bitwise or.",
    Xor "xor" 2 BITS "Bitwise exclusive or.",
    Eq "eq" 2 ANY "`a == b`.",
    Ne "ne" 2 ANY "`a != b`.",
    Lt "lt" 2 ORDERED "`a < b`.",
    Le "le" 2 ORDERED "`a <= b`.",
    Complex "complex" 2 FLOAT "`a + bi`, from `f32` or `f64`.",
    Select "select" 3 ANY "`if c { a } else { b }`, from `c`, `a` and `b`.",
}

impl ScalarOp {
    /// Whether it is defined on operands of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        self.domain() & (1 << dtype.category() as u8) != 0
            && !(self == Self::Complex && dtype.is_half())
    }

    /// Fails unless it is defined on operands of `dtype`.
    pub fn check(self, dtype: DType) -> Result<()> {
        ensure!(self.accepts(dtype), DType, "`{}` is not defined on {dtype}", self.name());
        Ok(())
    }

    /// The dtype of its result on operands of `dtype`.
    pub fn result(self, dtype: DType) -> DType {
        match self {
            Self::Eq | Self::Ne | Self::Lt | Self::Le => DType::Bool,
            Self::Real | Self::Imag => dtype.to_real(),
            Self::Complex => dtype.to_complex(),
            Self::Cast(target) => target,
            _ => dtype,
        }
    }

    /// The dtype of operand `position` in a step on `dtype`.
    pub fn operand(self, position: usize, dtype: DType) -> DType {
        if self == Self::Select && position == 0 { DType::Bool } else { dtype }
    }

    /// Whether it fails on some values of `dtype`, as integer division does on zero.
    #[inline]
    pub fn can_fail(self, dtype: DType) -> bool {
        matches!(self, Self::FloorDiv | Self::Rem | Self::Fmod) && dtype.is_int()
    }

    /// Whether a constant keeps `f32` precision beside a half operand, as in PyTorch's arithmetic.
    /// For other ops it is first rounded to the half type.
    pub fn keeps_wide_constants(self) -> bool {
        matches!(self, Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Pow | Self::LeakyRelu)
    }
}
