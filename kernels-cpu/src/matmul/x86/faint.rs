//! Products whose terms are so small that many are subnormal, as when a gradient vanishes.
//!
//! Intel's processors leave each multiplication that meets a subnormal to microcode, which is about a
//! hundred times slower. In `f64` these numbers are normal, so such a product is computed there and
//! rounded once. Nothing is flushed to zero.

use cantus_runtime::DType;

use super::SIZE;
use crate::matmul::{Matrix, Product};
use crate::scratch::with_workspace;
use crate::simd::{is_intel, vectorized};
use crate::walk::pieces;

/// The elements of each operand that are looked at. A wrong guess costs only time.
const SAMPLES: usize = 8;

/// `2^-112`. Among numbers that reach no higher, some are subnormal.
const FAINT: f64 = f64::from_bits((1023 - 112) << 52);

/// The side of the blocks that are widened.
const SIDE: usize = 128;

/// Whether [`run`] is likely to be faster.
///
/// # Safety
/// That of [`Product::run`], for `f32`.
pub unsafe fn suits(Product { a, b, .. }: Product) -> bool {
    let largest = |m: Matrix| {
        // SAFETY: the element is in the matrix.
        let bits =
            |i: usize| unsafe { m.element(i.min(m.rows - 1), i.min(m.cols - 1)).read::<u32>() };
        f64::from(f32::from_bits((0..SAMPLES).map(|i| bits(i) << 1 >> 1).fold(0, u32::max)))
    };
    is_intel() && {
        let (a, b) = (largest(a), largest(b));
        a * b > 0.0 && a.min(b).min(a * b) < FAINT
    }
}

/// # Safety
/// That of [`Product::run`], for `f32`.
pub unsafe fn run(Product { c, a, b, adds }: Product) {
    const BLOCK: usize = SIDE * SIDE * size_of::<f64>();
    with_workspace(3 * BLOCK, |workspace| {
        // SAFETY: these are parts of the caller's matrices, and each fits its third of the workspace.
        unsafe {
            let wide = |m: Matrix, third: usize| {
                let is_turned = m.col_step != SIZE as isize && third > 0;
                let m = if is_turned { m.transposed() } else { m };
                let at = workspace.skip(third * BLOCK);
                let wide = Matrix::dense::<f64>(at, m.rows, m.cols, m.cols);
                if third > 0 || adds {
                    convert(wide, m, |x: f32| f64::from(x));
                }
                if is_turned { wide.transposed() } else { wide }
            };
            for rows in pieces(0..c.rows, SIDE) {
                for cols in pieces(0..c.cols, SIDE) {
                    let (a, b) = (a.with_rows(rows.clone()), b.with_cols(cols.clone()));
                    let c = c.with_rows(rows.clone()).with_cols(cols);
                    let sums = wide(c, 0);
                    for inner in pieces(0..a.cols, SIDE) {
                        let adds = adds || inner.start > 0;
                        let (a, b) =
                            (wide(a.with_cols(inner.clone()), 1), wide(b.with_rows(inner), 2));
                        Product { c: sums, a, b, adds }.run(DType::F64);
                    }
                    convert(c, sums, |x: f64| x as f32);
                }
            }
        }
    });
}

/// # Safety
/// Both are live and of one shape, and `target` has dense rows and is the caller's alone.
#[inline(always)]
unsafe fn convert<A: Copy, R>(target: Matrix, source: Matrix, cast: impl Fn(A) -> R) {
    vectorized(
        #[inline(always)]
        || {
            for i in 0..target.rows {
                // SAFETY: the caller's promise.
                let row = unsafe { target.element(i, 0).slice_mut::<R>(target.cols) };
                for (j, element) in row.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *element = cast(unsafe { source.element(i, j).read() });
                }
            }
        },
    );
}
