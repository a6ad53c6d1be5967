//! The arithmetic that sums and products need, on every type that they are computed in.

use std::ops::{Add, Mul};

use cantus_runtime::{c64, c128};
use num_complex::Complex;

/// A type to compute in. Integers wrap.
pub trait Number: Copy + Send + Sync + 'static {
    /// The type of long sequential accumulations.
    type Wide: Number;
    const ZERO: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $wide:ty),* => $zero:expr, $one:expr, $plus:path, $times:path, |$x:ident| $cast:expr) => {$(
        impl Number for $type {
            type Wide = $wide;
            const ZERO: Self = $zero;
            const ONE: Self = $one;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn widen(self) -> $wide {
                let $x = self;
                $cast
            }

            #[inline(always)]
            fn narrow($x: $wide) -> Self {
                $cast
            }
        }
    )*};
}

numbers!(u8: u8, u16: u16, u32: u32, u64: u64 => 0, 1, Self::wrapping_add, Self::wrapping_mul, |x| x);
numbers!(f32: f64, f64: f64 => 0.0, 1.0, Add::add, Mul::mul, |x| x as _);
numbers!(c64: c128, c128: c128 => Self::new(0.0, 0.0), Self::new(1.0, 0.0),
    Add::add, Mul::mul, |z| Complex::new(z.re as _, z.im as _));

/// Evaluates `$body` with `$T` as the [`Number`] of a dtype that is neither `bool` nor half. Wrapping
/// arithmetic ignores the sign, so signed integers share the code of unsigned ones.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@arms $dtype, $T, $body,
            U8 I8: u8, U16 I16: u16, U32 I32: u32, U64 I64: u64, F32: f32, F64: f64,
            C64: cantus_runtime::c64, C128: cantus_runtime::c128)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($($variant:ident)+: $type:ty),*) => {
        match $dtype {
            $($(cantus_runtime::DType::$variant)|+ => { type $T = $type; $body })*
            dtype => unreachable!("this kernel does not compute in {dtype}"),
        }
    };
}

/// The same for a dtype that is `f32` or `f64`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@arms $dtype, $T, $body, F32: f32, F64: f64)
    };
}

/// Evaluates `$body` with `$T` as the type of a dtype that has an order.
macro_rules! with_ordered {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@arms $dtype, $T, $body,
            Bool U8: u8, U16: u16, U32: u32, U64: u64, I8: i8, I16: i16, I32: i32, I64: i64,
            F16: cantus_runtime::f16, BF16: cantus_runtime::bf16, F32: f32, F64: f64)
    };
}

pub(crate) use {with_float, with_number, with_ordered};

#[inline(always)]
#[expect(clippy::eq_op, reason = "the one test for NaN that is generic")]
pub fn is_nan<T: PartialOrd + Copy>(x: T) -> bool {
    x != x
}

/// The larger, or NaN if either is.
///
/// Adding keeps the two choices apart, and then the first is one instruction. As a single choice whose result replaces `a`
/// in memory, it would be compiled to a masked store, which is slow on AMD's processors.
#[inline(always)]
pub fn larger<T: PartialOrd + Copy + Add<Output = T>>(a: T, b: T) -> T {
    let ordinary = if b > a { b } else { a };
    if is_nan(b) { b + b } else { ordinary }
}

/// The smaller, or NaN if either is.
#[inline(always)]
pub fn smaller<T: PartialOrd + Copy + Add<Output = T>>(a: T, b: T) -> T {
    let ordinary = if b < a { b } else { a };
    if is_nan(b) { b + b } else { ordinary }
}

/// Whether `x` displaces `best` in a search for the first maximum, in which NaN wins.
#[inline(always)]
pub fn exceeds<T: PartialOrd + Copy>(x: T, best: T) -> bool {
    (x > best) | (is_nan(x) & !is_nan(best))
}
