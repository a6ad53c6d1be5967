//! Softmax and its logarithm, along the last axis.

use super::row::{Real, Rows, peak, sum, update};
use crate::parallel;
use crate::simd::vectorized;
use crate::strided::Strided;

/// The cost of an element that goes through `exp`.
pub const COST: usize = 4;

/// The largest element, and the logarithm of the sum of the powers of the row less that.
#[inline(always)]
pub fn statistics<T: Real>(x: &[T]) -> [T; 2] {
    let peak = peak(x);
    [
        peak,
        sum(
            [x],
            #[inline(always)]
            |[x]| (x - peak).exp(),
        )
        .ln(),
    ]
}

pub fn forward<T: Real>(log: bool, x: Strided, y: Strided) {
    let [x, y] = [x, y].map(Rows::<T>::of);
    parallel::split(x.count, x.len * COST, 1, &|rows| {
        vectorized(
            #[inline(always)]
            || {
                for row in rows {
                    // SAFETY: ranges of rows are disjoint.
                    let (x, y) = unsafe { (x.get(row), y.get_mut(row)) };
                    if log {
                        let [peak, log_total] = statistics(x);
                        update(y, [x], |_, [x]| x - peak - log_total);
                    } else {
                        let peak = peak(x);
                        update(
                            y,
                            [x],
                            #[inline(always)]
                            |_, [x]| (x - peak).exp(),
                        );
                        let share = T::ONE / sum([y], |[y]| y);
                        update(y, [], |y, []| y * share);
                    }
                }
            },
        );
    });
}

pub fn backward<T: Real>(log: bool, inputs: &[Strided], dx: Strided) {
    let [y, dy, dx] = [inputs[0], inputs[1], dx].map(Rows::<T>::of);
    parallel::split(y.count, y.len * COST, 1, &|rows| {
        vectorized(
            #[inline(always)]
            || {
                for row in rows {
                    // SAFETY: ranges of rows are disjoint.
                    let (y, dy, dx) = unsafe { (y.get(row), dy.get(row), dx.get_mut(row)) };
                    if log {
                        let total = sum([dy], |[dy]| dy);
                        update(
                            dx,
                            [y, dy],
                            #[inline(always)]
                            |_, [y, dy]| dy - y.exp() * total,
                        );
                    } else {
                        let mean = sum([y, dy], |[y, dy]| y * dy);
                        update(dx, [y, dy], |_, [y, dy]| y * (dy - mean));
                    }
                }
            },
        );
    });
}
