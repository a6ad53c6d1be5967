//! The types that fused kernels compute in.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::{Add, Div, Mul, Sub};

use crate::math::single;

pub trait Real:
    Copy
    + Send
    + Sync
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Into<f64>
    + 'static
{
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;

    fn of(x: f64) -> Self;
    fn ln(self) -> Self;

    /// `e^x` of each, where none is far above zero, as after a row's peak has been subtracted.
    fn exp_each<const N: usize>(x: [Self; N]) -> [Self; N];

    #[inline(always)]
    fn exp(self) -> Self {
        Self::exp_each([self])[0]
    }
}

macro_rules! reals {
    ($($type:ty: $exp_each:expr, $ln:path;)*) => {$(
        impl Real for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;

            #[inline(always)]
            fn of(x: f64) -> Self {
                x as Self
            }

            #[inline(always)]
            fn ln(self) -> Self {
                $ln(self)
            }

            #[inline(always)]
            fn exp_each<const N: usize>(x: [Self; N]) -> [Self; N] {
                $exp_each(x)
            }
        }
    )*};
}

reals! {
    f32: exp_side_by_side, single::log;
    f64: |x: [f64; N]| x.map(libm::exp), libm::log;
}

/// The method of [`single::exp`] up to `e^44`, a stage at a time. One vector's stages wait for each
/// other, so the processor is busy only if those of several vectors alternate.
#[inline(always)]
fn exp_side_by_side<const N: usize>(mut x: [f32; N]) -> [f32; N] {
    const LN_2_REST: f32 = -1.904_654_2e-9;
    // The sum's low bits are the exponent field of `2^(n + 64)`, which is normal for all results.
    const ROUNDER: f32 = ((3 << 22) + 127 + 64) as f32;
    const UNDO: f32 = f32::from_bits((127 - 64) << 23);
    let (mut shifted, mut sum) = ([0.0; N], [0.001_381_951_3f32; N]);
    macro_rules! stages {
        ($i:ident: $($stage:expr;)*) => {$(for $i in 0..N { $stage })*};
    }
    stages! { i:
        x[i] = if x[i] < -125.0 { -125.0 } else { x[i] };
        x[i] = if x[i] > 44.0 { 44.0 } else { x[i] };
        shifted[i] = x[i].mul_add(LOG2_E, ROUNDER);
        x[i] = (shifted[i] - ROUNDER).mul_add(-LN_2, x[i]);
        x[i] = (shifted[i] - ROUNDER).mul_add(-LN_2_REST, x[i]);
        sum[i] = sum[i].mul_add(x[i], 0.008_368_690_5);
        sum[i] = sum[i].mul_add(x[i], 0.041_668_28);
        sum[i] = sum[i].mul_add(x[i], 0.166_665_21);
        sum[i] = sum[i].mul_add(x[i], 0.499_999_94);
        sum[i] = sum[i].mul_add(x[i], 1.0);
        sum[i] = sum[i].mul_add(x[i], 1.0);
        sum[i] *= f32::from_bits(shifted[i].to_bits() << 23);
        sum[i] *= UNDO;
    }
    sum
}
