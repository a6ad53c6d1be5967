//! Batched matrix products.
//!
//! Threads take whole matrices of the batch if there are enough, and else blocks of the output. The
//! inner axis is never divided, so each element is summed by one thread.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod product;

use cantus_runtime::{Allocator, Result};

use crate::finish::{Finished, Reporter, report_all};
use crate::scratch::widened;
use crate::strided::{Strided, Word, axes_of};
use crate::walk::Walk;
use crate::{copy, parallel};
pub use product::{Matrix, Product};

/// The multiplications that take as long as one unit of cost.
pub const PRODUCTS_PER_COST: usize = 8;

/// Blocks start at multiples of these rows and columns, which suit the innermost loops.
const BLOCK_ALIGN: [usize; 2] = [6, 16];

/// A block of this cost is long enough to repay packing its operands again.
const LONG_BLOCK: usize = 1 << 25;

pub fn run(
    inputs: &[Strided],
    output: Strided,
    scratch: &'static Allocator,
    finished: Finished,
) -> Result<()> {
    if inputs[0].len() == 0 {
        copy::fill(Word::default().source(), output);
    } else if output.dtype.is_half() {
        widened(inputs, output, scratch, &|inputs, output| {
            multiply([output, inputs[0], inputs[1]], &|_| {});
            Ok(())
        })?;
    } else {
        multiply([output, inputs[0], inputs[1]], finished);
        return Ok(());
    }
    report_all(output, finished);
    Ok(())
}

fn multiply(tensors: [Strided; 3], finished: Finished) {
    let (dtype, leading) = (tensors[0].dtype, tensors[0].shape.len() - 2);
    let [mut c, mut a, b] = tensors.map(|tensor| Matrix {
        at: tensor.at,
        rows: tensor.shape[leading],
        cols: tensor.shape[leading + 1],
        row_step: tensor.step(leading),
        col_step: tensor.step(leading + 1),
    });
    let mut batch = Walk::new(axes_of(tensors).take(leading));
    // Matrices that share `b` and continue each other's rows are one tall matrix.
    if let [c_step, a_step, 0] = batch.cols.steps
        && batch.cols.len > 1
        && (a.rows == 1 || a_step == a.row_step * a.rows as isize)
    {
        (c.row_step, a.row_step) = (c_step / a.rows as isize, a_step / a.rows as isize);
        (c.rows, a.rows) = (c.rows * batch.cols.len, a.rows * batch.cols.len);
        batch = Walk::new(batch.outer.iter().copied().chain([batch.rows]));
    }
    // A thin product is bound by reading its operands.
    let each = a.cols.saturating_mul(c.rows * c.cols / PRODUCTS_PER_COST + (c.rows + c.cols) / 2);
    let each = each.saturating_mul(dtype.size().div_ceil(4));
    let [height, width] = block_shape(c, batch.len(), each);
    let (down, across) = (c.rows.div_ceil(height), c.cols.div_ceil(width));
    parallel::split(batch.len() * down * across, each.div_ceil(down * across), 1, &|blocks| {
        let mut reporter = Reporter::new(tensors[0], finished);
        for block in blocks {
            let [to, from_a, from_b] = batch.offsets(block / (down * across));
            let (top, left) = (block / across % down * height, block % across * width);
            let (rows, cols) = (top..c.rows.min(top + height), left..c.cols.min(left + width));
            let product = Product {
                c: Matrix { at: c.at.step(to), ..c }
                    .with_rows(rows.clone())
                    .with_cols(cols.clone()),
                a: Matrix { at: a.at.step(from_a), ..a }.with_rows(rows),
                b: Matrix { at: b.at.step(from_b), ..b }.with_cols(cols),
                adds: false,
            };
            let mut reported = 0;
            let mut done = |rows| {
                reporter.report(product.c.with_rows(std::mem::replace(&mut reported, rows)..rows));
            };
            // SAFETY: these are parts of the three tensors, and blocks of the output are disjoint.
            unsafe { product.run_reporting(dtype, &mut done) };
            done(product.c.rows);
        }
        reporter.flush();
    });
}

/// The rows and columns of the blocks, for `count` matrices like `c` that each have `cost`.
fn block_shape(c: Matrix, count: usize, cost: usize) -> [usize; 2] {
    let worthwhile = parallel::worthwhile_chunks(cost);
    if worthwhile == 1 {
        return [c.rows, c.cols];
    }
    let threads = parallel::threads();
    let shares = match count.is_multiple_of(threads) || count >= 4 * threads {
        true => 1,
        false => threads.min(worthwhile),
    };
    let blocks = shares * (cost / shares / LONG_BLOCK).clamp(1, 8);
    let shape = |down: usize| {
        let side = |len: usize, cuts, align| len.div_ceil(cuts).next_multiple_of(align).min(len);
        [side(c.rows, down, BLOCK_ALIGN[0]), side(c.cols, blocks / down, BLOCK_ALIGN[1])]
    };
    // A block's time goes into its area, and into packing its columns of `b` and rows of `a`.
    let time = |&[height, width]: &[usize; 2]| height * width + 16 * width + 4 * height;
    (1..=blocks)
        .filter(|&down| blocks.is_multiple_of(down))
        .map(shape)
        .min_by_key(time)
        .unwrap_or([c.rows, c.cols])
}
