//! A few dense rows times a matrix with dense columns, as dot products that read it once.

use std::arch::x86_64::*;

use super::tile::{first_lanes, load_some};
use super::{LANES, SIZE, prefetch_distance};
use crate::matmul::{Matrix, Product};
use crate::simd::prefetch;
use crate::strided::Ptr;
use crate::walk::pieces;

/// The rows and columns of `c` that are summed in registers.
const HEIGHT: usize = 3;
const WIDTH: usize = 4;

/// Runs of this many terms are summed apart, so that the error grows slowly with their number.
const RUN: usize = 4096;

/// # Safety
/// That of [`Product::run`], for `f32`, an `a` with dense rows and a `b` with dense columns.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn run(Product { c, a, b, adds }: Product) {
    // The columns of a tile are far apart, so that each is a stream that the processor can foresee.
    let passes = c.cols.div_ceil(WIDTH);
    let ahead = prefetch_distance(b.transposed());
    for inner in pieces(0..a.cols, RUN) {
        let adds = adds || inner.start > 0;
        let (a, b) = (a.with_cols(inner.clone()), b.with_rows(inner));
        for first in 0..passes {
            let cols = (c.cols - first).div_ceil(passes);
            let c =
                Matrix { at: c.element(0, first), cols, col_step: (passes * SIZE) as isize, ..c };
            // The last column stands in for those that are missing.
            let columns = std::array::from_fn(|j| b.element(0, first + j.min(cols - 1) * passes));
            for rows in pieces(0..c.rows, HEIGHT) {
                let (c, a) = (c.with_rows(rows.clone()), a.with_rows(rows));
                // SAFETY: these are parts of the caller's matrices.
                unsafe {
                    match c.rows {
                        1 => tile::<1>(c, a, columns, ahead, adds),
                        2 => tile::<2>(c, a, columns, ahead, adds),
                        _ => tile::<HEIGHT>(c, a, columns, ahead, adds),
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn tile<const ROWS: usize>(c: Matrix, a: Matrix, b: [Ptr; WIDTH], ahead: isize, adds: bool) {
    // SAFETY: the promise of `run`. Lanes beyond the end of a row are masked.
    unsafe {
        let mask = first_lanes(a.cols % LANES);
        let mut sums = [[_mm256_setzero_ps(); WIDTH]; ROWS];
        let mut offset = 0usize;
        macro_rules! step {
            ($ragged:expr) => {
                let mut factors = [_mm256_setzero_ps(); ROWS];
                for (i, factor) in factors.iter_mut().enumerate() {
                    *factor = load_some(a.at.nth(i, a.row_step).skip(offset), $ragged, mask);
                }
                for (j, column) in b.into_iter().enumerate() {
                    let values = load_some(column.skip(offset), $ragged, mask);
                    for (sums, factor) in sums.iter_mut().zip(factors) {
                        sums[j] = _mm256_fmadd_ps(factor, values, sums[j]);
                    }
                }
                offset = offset.wrapping_add(LANES * SIZE);
            };
        }
        for _ in 0..a.cols / (2 * LANES) {
            for column in b {
                prefetch(column.skip(offset).step(ahead));
            }
            step!(false);
            step!(false);
        }
        for _ in 0..a.cols / LANES % 2 {
            step!(false);
        }
        for _ in 0..usize::from(!a.cols.is_multiple_of(LANES)) {
            step!(true);
        }
        for (i, [p, q, r, s]) in sums.into_iter().enumerate() {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(p, q), _mm256_hadd_ps(r, s));
            let totals =
                _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
            let totals: [f32; WIDTH] = std::mem::transmute(totals);
            for (j, total) in totals.into_iter().enumerate().take(c.cols) {
                let at = c.element(i, j).cast::<f32>();
                at.write(if adds { at.read() + total } else { total });
            }
        }
    }
}
