//! Quantised weights: their values, and products with them.
//!
//! A few rows meet the weights as those are unpacked in registers, and are [rounded] to 16 bits if the weights are
//! integers. For more rows, a panel at a time is unpacked into the cache, for the ordinary product.

mod lanes;
mod loops;
#[cfg(target_arch = "x86_64")]
mod paired;
mod rounded;
#[cfg(target_arch = "x86_64")]
mod superblocks;
mod unpack;

use cantus_runtime::op::BlockFormat;
use cantus_runtime::{Allocator, DType, Result};

use crate::matmul::{Gemm, Matrix, PRODUCTS_PER_COST};
use crate::parallel;
use crate::scratch::{Contiguous, Scratch};
use crate::strided::Strided;
use crate::walk::pieces;
use crate::widen::all_widened;
use lanes::GROUP;
use loops::Task;
use rounded::Rounded;

/// The most rows for which no panel is made.
const FEW_ROWS: usize = 12;

/// The bytes of weights that a thread should read in one go. It waits for memory at the start of each such run.
const STREAM: usize = 384 << 10;

/// The rows of weights in a panel.
const PANEL: usize = 64;

/// Either op. The blocks are the last input.
pub fn run(inputs: &[Strided], output: Strided, scratch: &'static Allocator) -> Result<()> {
    all_widened(inputs, &[output], scratch, &|inputs, outputs| {
        let (stored, y) = (inputs[inputs.len() - 1], outputs[0]);
        let (format, packed) =
            (BlockFormat::of(stored.dtype, stored.shape)?.0, Contiguous::new(stored, scratch)?);
        let blocks = |rows, cols| Matrix::sized(format.bytes(), packed.at, rows, cols, cols);
        let &[x, _] = inputs else {
            let (all, step) =
                (blocks(stored.len() / format.bytes(), 1), format.values() * size_of::<f32>());
            parallel::split(all.rows, format.values(), 1, &|part| {
                // SAFETY: each part has its own values of the output.
                unsafe {
                    loops::run(
                        format,
                        all.with_rows(part.clone()),
                        Task::Unpack(y.at.skip(part.start * step)),
                    )
                }
            });
            return Ok(());
        };
        let ([m, k, n], rows) =
            ([x.shape[0], x.shape[1], y.shape[1]], Contiguous::new(x, scratch)?);
        let [x, y] =
            [(rows.at, k), (y.at, n)].map(|(at, cols)| Matrix::dense::<f32>(at, m, cols, cols));
        product(format, blocks(n, stored.shape[1]), x, y, scratch)
    })
}

fn product(
    format: BlockFormat,
    blocks: Matrix,
    x: Matrix,
    y: Matrix,
    scratch: &'static Allocator,
) -> Result<()> {
    let cost = x.cols * (x.rows + 3) / PRODUCTS_PER_COST;
    if x.rows <= FEW_ROWS || x.cols == 0 {
        let (groups, is_plain) =
            (x.cols / GROUP, matches!(format, BlockFormat::F16 | BlockFormat::BF16));
        let room = Scratch::new(
            if is_plain { 0 } else { x.rows * groups },
            size_of::<Rounded>(),
            scratch,
        )?;
        if !is_plain && groups > 0 {
            // SAFETY: `x` is packed, and the room is ours and aligned.
            unsafe {
                rounded::round(x.at.slice(x.rows * x.cols), room.at().slice_mut(x.rows * groups))
            };
        }
        let x =
            if is_plain { x } else { Matrix::dense::<Rounded>(room.at(), x.rows, groups, groups) };
        let run = even_run(blocks.rows, STREAM / (blocks.cols * format.bytes()).max(1), 4);
        #[cfg(target_arch = "x86_64")]
        if x.rows == 1
            && groups > 0
            && !is_plain
            && crate::simd::instructions() == crate::simd::Instructions::Avx2
        {
            // SAFETY: the room is ours, and holds the groups.
            let row = unsafe { room.at().slice_mut(groups) };
            if format.values() == GROUP {
                paired::arrange(format, row);
                // SAFETY: the processor has the instructions, and each part has its own columns of `y`.
                parallel::split(blocks.rows, cost, run, &|part| unsafe {
                    paired::dots(format, blocks.with_rows(part.clone()), row, y.with_cols(part))
                });
            } else {
                let row = superblocks::arrange(row);
                // SAFETY: as above.
                parallel::split(blocks.rows, cost, run, &|part| unsafe {
                    superblocks::dots(
                        format,
                        blocks.with_rows(part.clone()),
                        row,
                        y.with_cols(part),
                    )
                });
            }
            return Ok(());
        }
        parallel::split(blocks.rows, cost, run, &|part| {
            // SAFETY: each part has its own columns of `y`.
            unsafe {
                loops::run(
                    format,
                    blocks.with_rows(part.clone()),
                    Task::Dots { x, y: y.with_cols(part) },
                )
            }
        });
        return Ok(());
    }
    parallel::try_split(blocks.rows, cost, even_run(blocks.rows, 4 * PANEL, PANEL / 2), &|part| {
        let panel = Scratch::new(PANEL * x.cols, size_of::<f32>(), scratch)?;
        for own in pieces(part, PANEL) {
            let b = Matrix::dense::<f32>(panel.at(), own.len(), x.cols, x.cols).transposed();
            // SAFETY: the panel has room, and each part has its own columns of `y`.
            unsafe {
                loops::run(format, blocks.with_rows(own.clone()), Task::Unpack(panel.at()));
                Gemm { c: y.with_cols(own), a: x, b, accumulate: false }.run(DType::F32);
            }
        }
        Ok(())
    })
}

/// About `wanted` of the `rows`, so that each thread gets equally many runs, and a multiple of `align`.
fn even_run(rows: usize, wanted: usize, align: usize) -> usize {
    let runs = (rows / wanted.max(1)).max(1).next_multiple_of(parallel::threads());
    rows.div_ceil(runs).next_multiple_of(align)
}
