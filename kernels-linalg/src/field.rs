//! The four types that matrices are factorised in.

use std::ops::{Mul, Sub};

use cantus_runtime::{c64, c128};
use faer::MatMut;
use faer::traits::ComplexField;

pub trait Field: ComplexField + Copy + Mul<Output = Self> + Sub<Output = Self> + 'static {
    /// The type of its real part.
    type Part: Field;
    /// The complex type of its precision.
    type Pair: Field;

    const EPSILON: f64 =
        if size_of::<Self::Part>() == 4 { f32::EPSILON as f64 } else { f64::EPSILON };

    fn wide(self) -> c128;

    /// A real type keeps the real part.
    fn of(z: c128) -> Self;

    /// The quotient, without squaring the divisor's size.
    fn over(self, divisor: Self) -> Self;

    /// The sum of its parts' sizes, by which LAPACK chooses pivots.
    fn size(self) -> f64;

    #[inline(always)]
    fn of_real(x: f64) -> Self {
        Self::of(x.into())
    }
}

macro_rules! fields {
    ($($real:ty, $complex:ty;)*) => {$(
        impl Field for $real {
            type Part = Self;
            type Pair = $complex;

            #[inline(always)]
            fn wide(self) -> c128 {
                f64::from(self).into()
            }

            #[inline(always)]
            fn of(z: c128) -> Self {
                z.re as Self
            }

            #[inline(always)]
            fn over(self, divisor: Self) -> Self {
                self / divisor
            }

            #[inline(always)]
            fn size(self) -> f64 {
                self.abs().into()
            }
        }

        impl Field for $complex {
            type Part = $real;
            type Pair = Self;

            #[inline(always)]
            fn wide(self) -> c128 {
                c128::new(self.re.into(), self.im.into())
            }

            #[inline(always)]
            fn of(z: c128) -> Self {
                Self::new(z.re as $real, z.im as $real)
            }

            #[inline(always)]
            fn over(self, divisor: Self) -> Self {
                // Equal numbers give exactly one, so that the equal rows of a singular matrix cancel.
                let size = divisor.re.abs().max(divisor.im.abs());
                (self / size) / (divisor / size)
            }

            #[inline(always)]
            fn size(self) -> f64 {
                self.wide().l1_norm()
            }
        }
    )*};
}

fields! {
    f32, c64;
    f64, c128;
}

/// A column of a matrix that is stored by columns.
#[inline(always)]
pub fn column<T>(matrix: MatMut<'_, T>, j: usize) -> &mut [T] {
    matrix.col_mut(j).try_as_col_major_mut().expect("it is stored by columns").as_slice_mut()
}

/// Divides finite `elements` by the power of two that brings the largest near one, and returns that. Iterations
/// square their numbers, which must then neither overflow nor vanish.
pub fn normalize<T: Field>(elements: &mut [T]) -> Option<f64> {
    let (mut peak, mut is_finite) = (0f64, true);
    for z in elements.iter().map(|x| x.wide()) {
        (peak, is_finite) = (peak.max(z.re.abs()).max(z.im.abs()), is_finite & z.is_finite());
    }
    let power = if peak == 0.0 { 0 } else { peak.log2().clamp(-1022.0, 1022.0) as i32 };
    let factor = 2f64.powi(-power);
    elements.iter_mut().for_each(|x| *x = T::of(x.wide() * factor));
    is_finite.then(|| 2f64.powi(power))
}
