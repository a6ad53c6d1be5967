//! Reads elements at given positions along an axis.
//!
//! All indices are checked before any is used. An index that is the same along the trailing axes, as
//! in an embedding, is read once and moves a whole run.

use cantus_runtime::{Result, bail};

use crate::simd::vectorized;
use crate::strided::{Ptr, Strided, axes_of, with_bits};
use crate::walk::{Axis, Block, Run, Walk};
use crate::{copy, parallel};

pub fn run(axis: usize, input: Strided, index: Strided, output: Strided) -> Result<()> {
    check_indices(index, axis, input.shape[axis])?;
    let walk = Walk::new(indexed_axes([index, output, input], axis));
    let (jump, write) = (&input.step(axis), copy::mover(input.size()));
    parallel::split(walk.len(), if walk.cols.steps[0] == 0 { 1 } else { 4 }, 64, &|range| {
        if walk.cols.steps == [0, input.size() as isize, input.size() as isize] {
            // SAFETY: the indices were checked, and chunks write disjoint parts of the output.
            return walk.blocks(range).for_each(|block| unsafe {
                move_rows([index.at, output.at, input.at], block, *jump)
            });
        }
        with_bits!(input.size(), T => walk.runs(range, |Run { offsets: [i, to, from], len, .. }| {
            let (index, to, from) = (index.at.step(i), output.at.step(to), input.at.step(from));
            // SAFETY: the indices were checked, and chunks write disjoint parts of the output.
            unsafe {
                // Copies stay in registers, whereas the writes below might change what is borrowed.
                let ([index_step, to_step, from_step], jump) = (walk.cols.steps, *jump);
                let source = |j| from.nth(index.nth(j, index_step).read::<i64>() as usize, jump);
                if index_step == 0 {
                    return write(to, source(0), Axis::UNIT, Axis { len, steps: [to_step, from_step] });
                }
                if walk.cols.steps == [8, size_of::<T>() as isize, 0] && jump == size_of::<T>() as isize {
                    let pairs = to.slice_mut::<T>(len).iter_mut().zip(index.slice::<i64>(len));
                    return pairs.for_each(|(to, &at)| *to = *from.cast::<T>().add(at as usize));
                }
                for j in 0..len {
                    to.nth(j, to_step).write(source(j).nth(j, from_step).read::<T>());
                }
            }
        }))
    });
    Ok(())
}

/// Moves dense rows that have one index each. `at` has the index, the output and the input.
///
/// # Safety
/// The block is in all three, its indices are in range, and its part of the output is the caller's alone.
unsafe fn move_rows(at: [Ptr; 3], Block { offsets, rows, cols, .. }: Block<3>, jump: isize) {
    let ([index, output, input], bytes) = (at, cols.len * cols.steps[1] as usize);
    for row in 0..rows.len {
        let [i, to, from] = rows.advance(offsets, row);
        // SAFETY: the caller's promise.
        unsafe {
            let from = input.step(from).nth(index.step(i).read::<i64>() as usize, jump);
            copy::runs(output.step(to), from, bytes, 1, [0; 2]);
        }
    }
}

/// The axes of an index, of a tensor of its shape, and of the tensor that it points into along `axis`.
pub fn indexed_axes(tensors: [Strided<'_>; 3], axis: usize) -> impl Iterator<Item = Axis<3>> {
    axes_of(tensors).enumerate().map(move |(i, mut own)| {
        if i == axis {
            own.steps[2] = 0;
        }
        own
    })
}

/// Fails with the first index, in row-major order, that is outside `0..len`.
pub fn check_indices(index: Strided, axis: usize, len: usize) -> Result<()> {
    let walk = Walk::new(axes_of([index]).filter(|axis| axis.steps != [0] || axis.len == 0));
    parallel::try_split(walk.len(), 1, 64, &|range| {
        let mut bad = None;
        walk.runs(range, |run| {
            let at = index.at.step(run.offsets[0]);
            // SAFETY: the run lies in the index.
            if walk.cols.steps == [8] && all_below(unsafe { at.slice(run.len) }, len) {
                return;
            }
            // SAFETY: as above.
            let mut values = (0..run.len).map(|j| unsafe { at.nth(j, walk.cols.steps[0]).read() });
            bad = bad.or_else(|| values.find(|&value: &i64| value as u64 >= len as u64));
        });
        match bad {
            Some(bad) => {
                bail!(Index, "index {bad} is out of range for axis {axis} of length {len}")
            }
            None => Ok(()),
        }
    })
}

/// Whether all are in `0..len`. No early exit, so that it vectorises.
fn all_below(indices: &[i64], len: usize) -> bool {
    let last = len as i64 - 1;
    vectorized(
        #[inline(always)]
        || indices.iter().fold(0, |signs, &index| signs | index | last.wrapping_sub(index)) >= 0,
    )
}
