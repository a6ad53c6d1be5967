//! A few rows times a matrix with dense rows, which is read once and in the order of memory.

use super::SIZE;
use super::tile::{Panels, WIDTH, strip, strips};
use crate::matmul::{Matrix, Product};
use crate::scratch::with_workspace;
use crate::walk::pieces;

/// The rows of `b` that are read side by side. Those of a `b` this small are in the cache anyway.
const STREAMS: usize = 8;
const SMALL: usize = 4096;

/// The most elements of `c` that are summed at once, so that they stay in the first cache.
const SUMS: usize = 4096;

/// Runs of this many rows of `b` are summed apart, so that the error grows slowly with their number.
const RUN: usize = 1024;

/// # Safety
/// That of [`Product::run`], for `f32` and a `b` with dense rows.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn run(Product { c, a, b, adds }: Product) {
    let blocks = (c.rows * c.cols).div_ceil(SUMS);
    for cols in pieces(0..c.cols, c.cols.div_ceil(blocks).next_multiple_of(WIDTH)) {
        let (c, b) = (c.with_cols(cols.clone()), b.with_cols(cols));
        for inner in pieces(0..a.cols, RUN) {
            let (a, b) = (a.with_cols(inner.clone()), b.with_rows(inner.clone()));
            if inner.start == 0 {
                // SAFETY: these are parts of the caller's matrices.
                unsafe { stream(Product { c, a, b, adds }) };
                continue;
            }
            // SAFETY: as above, and the workspace holds a matrix like `c`.
            with_workspace(c.rows * c.cols * SIZE, |workspace| unsafe {
                let part = Matrix::dense::<f32>(workspace, c.rows, c.cols, c.cols);
                stream(Product { c: part, a, b, adds: false });
                for i in 0..c.rows {
                    let sums = c.element(i, 0).slice_mut::<f32>(c.cols).iter_mut();
                    sums.zip(part.element(i, 0).slice::<f32>(c.cols)).for_each(|(s, x)| *s += x);
                }
            });
        }
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn stream(Product { c, a, b, adds }: Product) {
    let depth = if b.rows * b.cols <= SMALL { b.rows } else { STREAMS };
    let ahead = b.row_step.wrapping_mul(STREAMS as isize);
    for inner in pieces(0..a.cols, depth) {
        let (at, panel_step) = (b.element(inner.start, 0), (WIDTH * SIZE) as isize);
        let panels = Panels { at, row_step: b.row_step, panel_step, ahead };
        for rows in strips(c.rows) {
            let a = a.with_rows(rows.clone()).with_cols(inner.clone());
            // SAFETY: these are parts of the caller's matrices.
            unsafe { strip::<true>(c.with_rows(rows), a, panels, adds || inner.start > 0) };
        }
    }
}
