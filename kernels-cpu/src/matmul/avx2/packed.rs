//! Products with enough rows to repay packing `b`.
//!
//! A block of `b` is packed to stay in the second cache, and each strip of `a` stays in the first while
//! it crosses that block. So `c` is written in rows, and `a` is copied only if its rows are scattered.

use super::sweep::Sweep;
use super::tile::{HEIGHT, Panels, WIDTH, first_lanes, load, load_some, store, strip, strips};
use super::{LANES, SIZE};
use crate::copy;
use crate::matmul::{Matrix, Product};
use crate::scratch::with_workspace;
use crate::simd::prefetch;
use crate::strided::Ptr;
use crate::walk::{Axis, pieces};

/// The most rows and elements of a block of `b`.
const DEPTH: usize = 384;
const BLOCK: usize = 64 << 10;

/// The rows of `a` that are copied together, which make whole cache lines of a transpose.
const BAND: usize = 8 * HEIGHT;

/// A transposed `a` of at most this many bytes stays in the first cache as it is.
const COMPACT: usize = 16 << 10;

const LINE: usize = WIDTH * SIZE;

/// # Safety
/// That of [`Product::run`], for `f32`.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn run(Product { c, a, b, adds }: Product, done: &mut dyn FnMut(usize)) {
    let even = |len: usize, most: usize| len.div_ceil(len.div_ceil(most));
    let depth = even(a.cols, DEPTH);
    let panels = even(c.cols.div_ceil(WIDTH), BLOCK / WIDTH / depth);
    let copies = a.row_step == SIZE as isize && a.col_step.unsigned_abs() * depth > COMPACT;
    // One line more keeps the panels' rows out of each other's cache sets.
    let (panel_bytes, strip_bytes) = ((depth + 1) * LINE, (depth * HEIGHT + LANES) * SIZE);
    with_workspace(panels * panel_bytes + BAND / HEIGHT * strip_bytes, |workspace| {
        let (row_step, panel_step) = (LINE as isize, panel_bytes as isize);
        let packed = Panels { at: workspace, row_step, panel_step, ahead: 0 };
        let copied = workspace.skip(panels * panel_bytes);
        let mut blocks = pieces(0..c.cols, panels * WIDTH)
            .flat_map(|cols| pieces(0..a.cols, depth).map(move |inner| (inner, cols.clone())))
            .peekable();
        let mut sweeps = [Sweep::IDLE; 2];
        while let Some((inner, cols)) = blocks.next() {
            let next = blocks.peek().cloned().map(|(inner, cols)| {
                (a.with_cols(inner.clone()), b.with_rows(inner).with_cols(cols))
            });
            let adds = adds || inner.start > 0;
            let (c, a) = (c.with_cols(cols.clone()), a.with_cols(inner.clone()));
            // SAFETY: here and below, these are parts of the caller's matrices and the workspace.
            unsafe { pack_right(packed, b.with_rows(inner).with_cols(cols)) };
            let band_of = |a: Matrix, start: usize| a.with_rows(start..a.rows.min(start + BAND));
            for start in (0..c.rows).step_by(BAND) {
                if start + BAND < c.rows {
                    sweeps[0] = Sweep::over(band_of(a, start + BAND));
                } else if let Some((a, _)) = next {
                    sweeps[0] = Sweep::over(band_of(a, 0));
                }
                // One band's work fetches a block of `b`, and the last band may be short.
                if let Some((_, b)) = next.filter(|_| start / BAND == (c.rows / BAND).max(1) - 1) {
                    sweeps[1] = Sweep::over(b);
                }
                let (c, a) = (band_of(c, start), band_of(a, start));
                if copies {
                    // SAFETY: as above.
                    unsafe { pack_left(copied, strip_bytes, a) };
                }
                for (number, rows) in strips(c.rows).enumerate() {
                    let at = copied.skip(number * strip_bytes);
                    let a = match copies {
                        true => Matrix::dense::<f32>(at, a.cols, rows.len(), HEIGHT).transposed(),
                        false => a.with_rows(rows.clone()),
                    };
                    // SAFETY: as above.
                    unsafe { strip::<false>(c.with_rows(rows), a, packed, adds, &mut sweeps) };
                }
                if next.is_none() {
                    done(start + c.rows);
                }
            }
        }
    });
}

/// # Safety
/// `b` is live, and `target` has room of the caller's own for it.
#[target_feature(enable = "avx2")]
unsafe fn pack_right(target: Panels, b: Matrix) {
    let whole = if b.col_step == SIZE as isize { b.cols / WIDTH } else { 0 };
    for k in 0..if whole > 0 { b.rows } else { 0 } {
        let (mut to, mut from) = (target.at.nth(k, target.row_step), b.element(k, 0));
        for _ in 0..whole {
            prefetch(from.nth(4, b.row_step));
            // SAFETY: the caller's promise.
            unsafe {
                store(to, load(from));
                store(to.skip(LINE / 2), load(from.skip(LINE / 2)));
            }
            (to, from) = (to.step(target.panel_step), from.skip(LINE));
        }
    }
    for cols in pieces(whole * WIDTH..b.cols, WIDTH) {
        let to = target.at.nth(cols.start / WIDTH, target.panel_step);
        let rows = Axis { len: b.rows, steps: [target.row_step, b.row_step] };
        let across = Axis { len: cols.len(), steps: [SIZE as isize, b.col_step] };
        // SAFETY: the caller's promise.
        unsafe { copy::mover(SIZE)(to, b.element(0, cols.start), rows, across) };
    }
}

/// Copies each strip of `a`, whose columns are dense, to columns of [`HEIGHT`] that follow each other.
///
/// # Safety
/// `a` is live, and `target` has `pitch` bytes of the caller's own for each strip and one vector more.
#[target_feature(enable = "avx2")]
unsafe fn pack_left(target: Ptr, pitch: usize, a: Matrix) {
    for inner in pieces(0..a.cols, 8) {
        for (number, rows) in strips(a.rows).enumerate() {
            let mut to = target.skip(number * pitch + inner.start * HEIGHT * SIZE);
            let mut from = a.element(rows.start, inner.start);
            // SAFETY: the caller's promise. The next column overwrites the lanes that are too many.
            unsafe {
                let mask = first_lanes(rows.len());
                for _ in inner.clone() {
                    prefetch(from.nth(8, a.col_step));
                    store(to, load_some(from, true, mask));
                    (to, from) = (to.skip(HEIGHT * SIZE), from.step(a.col_step));
                }
            }
        }
    }
}
