//! Writes, adds or keeps the largest of elements at given positions along an axis.
//!
//! Threads divide one axis of the output, and each writes in row-major order, which is the order of the
//! index. If that is the indexed axis, each reads the whole index and skips what is not its own.

use cantus_runtime::op::Write;
use cantus_runtime::{Allocator, DType, Result};
use smallvec::SmallVec;

use crate::gather::{check_indices, indexed_axes};
use crate::number::{Number, larger, with_float, with_number};
use crate::strided::{Ptr, Strided, with_bits};
use crate::walk::{Axis, Run, Walk};
use crate::widen::widened;
use crate::{copy, parallel, place};

/// Threads own at least this many neighbouring elements, so that they seldom share a cache line.
const OWNED: usize = 64;

pub fn run(
    write: Write,
    axis: usize,
    inputs: &[Strided],
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    check_indices(inputs[1], axis, output.shape[axis])?;
    let kernel = |inputs: &[Strided], output: Strided| {
        scatter(write, axis, [inputs[0], inputs[1], inputs[2]], output);
        Ok(())
    };
    match write {
        Write::Set => kernel(inputs, output),
        Write::Add | Write::Max => widened(inputs, output, scratch, &kernel),
    }
}

fn scatter(write: Write, axis: usize, [base, index, source]: [Strided; 3], output: Strided) {
    if index.len() == 0 {
        return copy::run(base, output);
    }
    let axes: SmallVec<[Axis<3>; 4]> = indexed_axes([index, source, output], axis).collect();
    let align = |i: usize| OWNED.div_ceil(output.strides[i].unsigned_abs().max(1));
    let (shares, threads) = (|i: usize| axes[i].len / align(i), parallel::threads());
    // Shares of the first axis are whole stretches of the output, which can be begun from `base` just
    // before they are written to, and so stay in one core's cache.
    let in_stretches = match axis {
        0 => {
            let Axis { len, steps: [index_step, _, to_step] } = Walk::new(axes.clone()).cols;
            let has_long_rows = index_step == 0 && to_step != 0 && len >= OWNED;
            // Many writes to a small output are divided more evenly by columns.
            has_long_rows && output.shape[0] >= 4 * threads && 4 * output.len() >= index.len()
        }
        _ => index.shape[0] == output.shape[0] && shares(0) >= 4 * threads,
    };
    let divided = match in_stretches {
        true => Some(0),
        false => (0..axes.len()).filter(|&i| i != axis).rev().max_by_key(|&i| shares(i)),
    };
    let skips = divided == Some(axis);
    let whole = match divided {
        _ if skips => Axis { len: output.shape[axis], steps: [0; 3] },
        Some(i) => axes[i],
        None => Axis::UNIT,
    };
    let mut align = divided.map_or(1, align);
    if !in_stretches {
        copy::run(base, output);
    }
    if skips || !in_stretches {
        // Narrow shares would only shorten the runs, or read the index more often.
        align = align.max(whole.len.div_ceil(2 * threads));
    }
    let begun = if in_stretches && base.at != output.at { output.len() } else { 0 };
    let (jump, write_run, write_each) =
        (output.step(axis), place::writer(write, output.dtype), each_writer(write, output.dtype));
    parallel::split(whole.len, (2 * index.len() + begun) / whole.len, align, &|range| {
        if in_stretches {
            let [base, output] = [base, output].map(|x| x.narrowed(0, range.clone()));
            copy::run(base.strided(), output.strided());
        }
        let mut axes = axes.clone();
        if let Some(i) = divided.filter(|_| !skips) {
            axes[i].len = range.len();
        }
        let walk = Walk::new(axes);
        let [index_step, from_step, to_step] = walk.cols.steps;
        walk.runs(0..walk.len(), |Run { offsets, len, .. }| {
            let [i, from, to] = whole.advance(offsets, range.start);
            let (index, from, to) = (index.at.step(i), source.at.step(from), output.at.step(to));
            // SAFETY: the indices were checked, and chunks write disjoint parts of the output.
            unsafe {
                if index_step == 0 && to_step != 0 {
                    let row = index.read::<i64>() as usize;
                    if !skips || range.contains(&row) {
                        let cols = Axis { len, steps: [to_step, from_step] };
                        write_run(to.nth(row, jump), from, Axis::UNIT, cols);
                    }
                } else {
                    write_each([index, from, to], walk.cols.with_len(len), jump);
                }
            }
        });
    });
}

/// Writes a run in which each element has its own index. It takes the index, the source and the
/// output, their steps, and the output's step for each unit of an index.
type EachFn = unsafe fn([Ptr; 3], Axis<3>, isize);

fn each_writer(write: Write, dtype: DType) -> EachFn {
    macro_rules! writing {
        ($merge:expr) => {
            // SAFETY: the closure is an `EachFn`, and passes on its caller's promise.
            |at, run, jump| unsafe { write_each(at, run, jump, $merge) }
        };
    }
    match (write, dtype) {
        (Write::Set, _) => with_bits!(dtype.size(), T => writing!(|_, new: T| new)),
        (Write::Add, DType::Bool) => writing!(|old: u8, new| old | new),
        (Write::Add, _) => with_number!(dtype, T => writing!(T::plus)),
        (Write::Max, DType::I64) => writing!(i64::max),
        (Write::Max, _) => with_float!(dtype, T => writing!(larger::<T>)),
    }
}

/// # Safety
/// The run is live, its indices are in range, and what they reach is the caller's alone.
unsafe fn write_each<T: Copy>(at: [Ptr; 3], run: Axis<3>, jump: isize, merge: impl Fn(T, T) -> T) {
    for j in 0..run.len {
        let [index, from, to] = [0, 1, 2].map(|i| at[i].nth(j, run.steps[i]));
        // SAFETY: the caller's promise.
        unsafe {
            let to = to.nth(index.read::<i64>() as usize, jump);
            to.write(merge(to.read(), from.read()));
        }
    }
}
