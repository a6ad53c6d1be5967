//! The position of the first maximum or minimum along one axis. NaN wins.

use cantus_runtime::op::Reduction;

use crate::number::{exceeds, undercuts, with_ordered};
use crate::parallel;
use crate::strided::{Strided, split_off};
use crate::walk::pieces;

/// The most lanes that are searched together, when they are closer than a lane's own elements.
const ABREAST: usize = 128;

pub fn run(reduction: Reduction, axis: usize, input: Strided, output: Strided) {
    with_ordered!(input.dtype, T => match reduction {
        Reduction::ArgMax => search(axis, input, output, exceeds::<T>),
        _ => search(axis, input, output, undercuts::<T>),
    });
}

fn search<T: Copy + Default>(
    axis: usize,
    input: Strided,
    output: Strided,
    wins: impl Fn(T, T) -> bool + Sync,
) {
    let (along, lanes) = split_off([input], axis);
    let ([down], [across]) = (along.steps, lanes.cols.steps);
    let together = lanes.cols.len > 1 && across.unsigned_abs() < down.unsigned_abs();
    parallel::split(lanes.len(), 3 * along.len, if together { 32 } else { 1 }, &|range| {
        let mut leaders = [T::default(); ABREAST];
        lanes.runs(range, |run| {
            for group in pieces(0..run.len, if together { ABREAST } else { 1 }) {
                let start = input.at.step(run.offsets[0]).nth(group.start, across);
                // SAFETY: it is called with a position on the axis and a lane of the group.
                let read = |i, lane| unsafe { start.nth(i, down).nth(lane, across).read::<T>() };
                let at = output.at.skip(8 * (run.start + group.start));
                // SAFETY: the output has one `i64` for each lane, and chunks are disjoint.
                let positions = unsafe { at.slice_mut::<i64>(group.len()) };
                positions.fill(0);
                if let [position] = positions {
                    let mut leader = read(0, 0);
                    for i in 1..along.len {
                        if wins(read(i, 0), leader) {
                            std::hint::cold_path();
                            (leader, *position) = (read(i, 0), i as i64);
                        }
                    }
                    continue;
                }
                for i in 0..along.len {
                    for (lane, (leader, position)) in
                        leaders.iter_mut().zip(&mut *positions).enumerate()
                    {
                        if i == 0 || wins(read(i, lane), *leader) {
                            (*leader, *position) = (read(i, lane), i as i64);
                        }
                    }
                }
            }
        });
    });
}
