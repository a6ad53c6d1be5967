//! Products of `f32` with AVX2 and FMA.
//!
//! The `gemm` crate packs more than it needs to at the sizes of a training step, and reads the weights
//! of a thin product well below the memory's speed. The path taken depends on shapes and strides alone.

mod dots;
mod packed;
mod streamed;
mod sweep;
mod tile;

use super::{Matrix, Product};

/// The bytes of an element, and the elements of a vector.
const SIZE: usize = 4;
const LANES: usize = 8;

/// The most rows that read `b` where it lies, if its rows are dense and if its columns are.
const STREAMED_ROWS: usize = 12;
const DOT_ROWS: usize = 36;

/// Computes the product and returns `true`, unless `gemm` is the better choice. `done` hears how many
/// leading rows are final.
///
/// # Safety
/// That of [`Product::run`], for `f32`.
pub unsafe fn run(product: Product, done: &mut dyn FnMut(usize)) -> bool {
    if crate::simd::avx2().is_none() {
        return false;
    }
    let Product { c, a, b, adds } = product;
    let thin = match c.cols == 1 && has_dense_rows(c.transposed()) {
        true => Product { c: c.transposed(), a: b.transposed(), b: a.transposed(), adds },
        false => product,
    };
    let (rows, depth) = (thin.c.rows, a.cols);
    // SAFETY: the caller's promise, and the processor has the instructions.
    unsafe {
        if rows <= DOT_ROWS
            && depth >= LANES * rows
            && has_dense_rows(thin.a)
            && has_dense_rows(thin.b.transposed())
        {
            dots::run(thin);
        } else if rows <= STREAMED_ROWS && has_dense_rows(thin.b) {
            streamed::run(thin);
        } else if is_x86_feature_detected!("avx512f") {
            return false;
        } else {
            packed::run(product, done);
        }
    }
    true
}

fn has_dense_rows(matrix: Matrix) -> bool {
    matrix.cols == 1 || matrix.col_step == SIZE as isize
}

/// The bytes from an element to the one to prefetch, when dense rows are read one after another.
fn prefetch_distance(matrix: Matrix) -> isize {
    const WITHIN_ROWS: isize = 320;
    const SHORT_ROW: usize = 1024;
    match matrix.cols * SIZE {
        bytes @ ..SHORT_ROW if matrix.row_step != bytes as isize => {
            matrix.row_step.wrapping_mul(SHORT_ROW.div_ceil(bytes) as isize)
        }
        _ => WITHIN_ROWS,
    }
}
