//! Running sums, products, maxima and linear recurrences along an axis.
//!
//! Each lane is computed in order by one thread. Single precision accumulates in double, as in
//! PyTorch. Lanes that are neighbours in the output advance together.

use cantus_runtime::op::Scan;
use cantus_runtime::{Allocator, DType, Result};

use crate::number::{Number, larger, with_float, with_number};
use crate::parallel;
use crate::strided::{Strided, split_off};
use crate::walk::pieces;
use crate::widen::widened;

/// The most lanes that advance together.
const ABREAST: usize = 128;

pub fn run(
    scan: Scan,
    axis: usize,
    inputs: &[Strided],
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    widened(inputs, output, scratch, &|inputs, output| {
        let tensors = [output, inputs[0], inputs[inputs.len() - 1]];
        let dtype = output.dtype;
        match scan {
            Scan::Sum => with_number!(dtype, T => lanes::<T>(tensors, axis, |h, _, b| h.plus(b))),
            Scan::Prod => with_number!(dtype, T => lanes::<T>(tensors, axis, |h, _, b| h.times(b))),
            Scan::Linear => {
                with_number!(dtype, T => lanes::<T>(tensors, axis, |h, a, b| a.times(h).plus(b)));
            }
            Scan::Max if dtype == DType::I64 => {
                lanes::<u64>(tensors, axis, |h, _, b| (h as i64).max(b as i64) as u64);
            }
            Scan::Max => with_float!(dtype, T => lanes::<T>(tensors, axis, |h, _, b| larger(h, b))),
        }
        Ok(())
    })
}

/// Writes `h[0] = b[0]` and `h[i] = next(h[i - 1], a[i], b[i])`, for tensors `[h, a, b]`.
fn lanes<T: Number>(
    tensors: [Strided; 3],
    axis: usize,
    next: impl Fn(T::Wide, T::Wide, T::Wide) -> T::Wide + Copy + Sync,
) {
    let (along, lanes) = split_off(tensors, axis);
    let [h, a, b] = tensors.map(|tensor| tensor.at);
    let advance = move |state: &mut T::Wide, first: bool, [to, from_a, from_b]: [isize; 3]| {
        // SAFETY: the offsets are those of one position, in a lane that is this thread's alone.
        unsafe {
            let (a, b) = (a.step(from_a).read::<T>().widen(), b.step(from_b).read::<T>().widen());
            *state = if first { b } else { next(*state, a, b) };
            h.step(to).write(T::narrow(*state));
        }
    };
    let together = lanes.cols.len > 1 && lanes.cols.steps[0] == size_of::<T>() as isize;
    parallel::split(lanes.len(), 4 * along.len, if together { 32 } else { 1 }, &|range| {
        let mut states = [T::Wide::ZERO; ABREAST];
        lanes.runs(range, |run| {
            if !together {
                // Copies stay in registers, whereas the writes might change what is borrowed.
                let (along, cols, advance) = (along, lanes.cols, advance);
                for start in (0..run.len).map(|lane| cols.advance(run.offsets, lane)) {
                    let mut state = T::Wide::ZERO;
                    advance(&mut state, true, start);
                    (1..along.len)
                        .for_each(|i| advance(&mut state, false, along.advance(start, i)));
                }
                return;
            }
            for group in pieces(0..run.len, ABREAST) {
                let start = lanes.cols.advance(run.offsets, group.start);
                for i in 0..along.len {
                    for (j, state) in states[..group.len()].iter_mut().enumerate() {
                        advance(state, i == 0, lanes.cols.advance(along.advance(start, i), j));
                    }
                }
            }
        });
    });
}
