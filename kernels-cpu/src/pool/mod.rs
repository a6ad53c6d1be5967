//! Slides a window over planes. A plane belongs to one thread, and taps are taken in row-major order.

mod by_tap;
mod channels_last;

use std::ops::Range;

use cantus_runtime::op::{Pooling, Window};
use cantus_runtime::{Allocator, Result};

use crate::number::{Number, exceeds, larger, with_float};
use crate::scratch::Temporary;
use crate::simd::{keep_shape, vectorized};
use crate::strided::{Strided, Word};
use crate::walk::inside;
use crate::widen::widened;
use crate::{copy, parallel};

pub fn run(
    pooling: Pooling,
    window: &Window,
    inputs: &[Strided],
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    if inputs[0].len() == 0 {
        let blank = if pooling == Pooling::Max { f64::NEG_INFINITY } else { 0.0 };
        copy::fill(Word::new(blank.into(), output.dtype).source(), output);
        return Ok(());
    }
    let is_channels_last = Pooling::is_channels_last(inputs[0].shape, inputs[0].strides);
    widened(inputs, output, scratch, &|inputs, output| {
        if is_channels_last {
            return channels_last::run(pooling, window, inputs[0], output, scratch);
        }
        let packed = Temporary::packing(inputs[0], scratch)?;
        let input = packed.as_ref().map_or(inputs[0], Temporary::strided);
        with_float!(input.dtype, T => match pooling {
            Pooling::ArgMax if is_halving(window) => planes(window, input, output, halving_maxima::<T>),
            Pooling::ArgMax if by_tap::suits(window) => planes(window, input, output, by_tap::maxima::<T>),
            Pooling::Max if by_tap::suits(window) => planes(window, input, output, |window, plane, peaks| by_tap::peaks(window, plane, peaks, T::NEG_INFINITY)),
            Pooling::Sum if by_tap::suits(window) => planes(window, input, output, by_tap::sums::<T>),
            Pooling::Spread if by_tap::suits(window) => planes(window, input, output, by_tap::spread::<T>),
            Pooling::ArgMax => planes(window, input, output, maxima::<T>),
            Pooling::Max => planes(window, input, output, |window, plane, all| peaks(window, plane, all, T::NEG_INFINITY)),
            Pooling::Sum => planes(window, input, output, sums::<T>),
            Pooling::Spread => planes(window, input, output, spread::<T>),
        });
        Ok(())
    })
}

/// Calls `kernel` on each plane of contiguous `input`, of type `T`, and of `output`, of type `R`.
fn planes<T, R>(
    window: &Window,
    input: Strided,
    output: Strided,
    kernel: fn(&Window, &[T], &mut [R]),
) {
    let area = |tensor: Strided| tensor.shape.iter().rev().take(2).product::<usize>();
    let (from, to) = (area(input), area(output));
    let taps = window.kernel[0].saturating_mul(window.kernel[1]);
    let cost = taps.saturating_mul(3 * window.output[0] * window.output[1]);
    parallel::split(input.len() / from, cost, 1, &|range| {
        for plane in range {
            // SAFETY: both tensors have this plane, and chunks are disjoint.
            unsafe {
                let source = input.at.skip(plane * from * size_of::<T>()).slice(from);
                kernel(window, source, output.at.skip(plane * to * size_of::<R>()).slice_mut(to));
            }
        }
    });
}

/// The taps of one window that are inside the plane.
struct Taps<'a> {
    window: &'a Window,
    origin: [isize; 2],
    rows: Range<usize>,
    cols: Range<usize>,
}

impl Taps<'_> {
    /// Calls `visit` on the position in the plane of each.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize)) {
        let Window { input, dilation, .. } = *self.window;
        for row in self.rows.clone() {
            let start = (row * dilation[0]).wrapping_add_signed(self.origin[0]) * input[1];
            for col in self.cols.clone() {
                visit(start + (col * dilation[1]).wrapping_add_signed(self.origin[1]));
            }
        }
    }
}

/// Calls `visit` on each position of the window, with its taps.
#[inline(always)]
fn slide(window: &Window, visit: impl FnMut(usize, Taps)) {
    slide_over(window, 0..window.output[0], visit);
}

/// The same for some rows of the positions.
#[inline(always)]
fn slide_over(window: &Window, lines: Range<usize>, mut visit: impl FnMut(usize, Taps)) {
    let along = |i: usize, position: usize| {
        let origin = (position * window.stride[i]) as isize - window.padding[i] as isize;
        (origin, inside(origin, window.dilation[i], window.kernel[i], window.input[i]))
    };
    for y in lines {
        let (top, rows) = along(0, y);
        for x in 0..window.output[1] {
            let (left, cols) = along(1, x);
            visit(
                y * window.output[1] + x,
                Taps { window, origin: [top, left], rows: rows.clone(), cols },
            );
        }
    }
}

fn maxima<T: PartialOrd + Copy>(window: &Window, plane: &[T], positions: &mut [i64]) {
    slide(window, |position, taps| {
        let (mut leader, mut place) = (plane[0], usize::MAX);
        taps.for_each(|at| {
            let wins = (place == usize::MAX) | exceeds(plane[at], leader);
            (leader, place) =
                std::hint::select_unpredictable(wins, (plane[at], at), (leader, place));
        });
        positions[position] = if place == usize::MAX { 0 } else { place as i64 };
    });
}

fn peaks<T: PartialOrd + Copy + std::ops::Add<Output = T>>(
    window: &Window,
    plane: &[T],
    peaks: &mut [T],
    lowest: T,
) {
    slide(window, |position, taps| {
        let mut peak = lowest;
        taps.for_each(|at| peak = larger(peak, plane[at]));
        peaks[position] = peak;
    });
}

/// Whether the windows are whole squares of two by two that tile the plane.
fn is_halving(window: &Window) -> bool {
    let Window { input, output, kernel, stride, padding, dilation } = *window;
    (kernel, stride, padding, dilation) == ([2, 2], [2, 2], [0, 0], [1, 1])
        && (0..2).all(|i| 2 * output[i] <= input[i])
}

fn halving_maxima<T: PartialOrd + Copy>(window: &Window, plane: &[T], positions: &mut [i64]) {
    let (width, count) = (window.input[1], window.output[1]);
    vectorized(
        #[inline(always)]
        || {
            for (y, row) in positions.chunks_exact_mut(count).enumerate() {
                match count {
                    8.. => halving_row::<T, 8>(plane, 2 * y * width, width, row),
                    4.. => halving_row::<T, 4>(plane, 2 * y * width, width, row),
                    _ => halving_row::<T, 1>(plane, 2 * y * width, width, row),
                }
            }
        },
    );
}

/// Takes `N` windows at a time. Rows are short, so the last `N` overlap rather than leave a tail.
#[inline(always)]
fn halving_row<T: PartialOrd + Copy, const N: usize>(
    plane: &[T],
    start: usize,
    width: usize,
    row: &mut [i64],
) {
    for chunk in 0..row.len().div_ceil(N) {
        let x = (chunk * N).min(row.len() - N);
        let first = start + 2 * x;
        let pairs =
            |at: usize| *plane[at..].as_chunks::<2>().0.first_chunk::<N>().expect("it fits");
        let (upper, lower, mut found) = (pairs(first), pairs(first + width), [0; N]);
        for i in 0..N {
            let ([a, b], [c, d]) = (upper[i], lower[i]);
            let (right_above, right_below) = (exceeds(b, a), exceeds(d, c));
            let below = exceeds(if right_below { d } else { c }, if right_above { b } else { a });
            let right = (below & right_below) | (!below & right_above);
            let down = width & usize::from(below).wrapping_neg();
            found[i] = (first + 2 * i + down + usize::from(right)) as i64;
        }
        row[x..x + N].copy_from_slice(&found);
        keep_shape();
    }
}

fn sums<T: Number>(window: &Window, plane: &[T], totals: &mut [T]) {
    slide(window, |position, taps| {
        let mut total = T::Wide::ZERO;
        taps.for_each(|at| total = total.plus(plane[at].widen()));
        totals[position] = T::narrow(total);
    });
}

fn spread<T: Number>(window: &Window, values: &[T], plane: &mut [T]) {
    plane.fill(T::ZERO);
    slide(window, |position, taps| {
        taps.for_each(|at| plane[at] = plane[at].plus(values[position]))
    });
}
