//! Which elements of an input plane each tap of a window meets.
//!
//! Positions count row-major through the output plane. Unfolding writes one tap's input element for
//! each position, with zeros for the padding, and folding is its transpose.

use std::ops::Range;

use cantus_runtime::op::Window;

use crate::number::Number;

/// The `i` in `0..count` for which `start + i * step` lies in `0..len`.
#[inline]
pub fn inside(start: isize, step: usize, count: usize, len: usize) -> Range<usize> {
    if start >= 0 && start as usize + count.saturating_sub(1) * step < len {
        return 0..count;
    }
    let first_from = |bound: isize| ((bound - start).max(0) as usize).div_ceil(step).min(count);
    first_from(0)..first_from(len as isize)
}

/// One tap of a window.
pub struct Tap<'a> {
    window: &'a Window,
    /// Where it is at the first position.
    origin: [isize; 2],
    /// The rows and columns of the positions at which it is inside the input.
    rows: Range<usize>,
    cols: Range<usize>,
}

impl<'a> Tap<'a> {
    /// The tap with this row-major number.
    pub fn new(window: &'a Window, number: usize) -> Self {
        let tap = [number / window.kernel[1], number % window.kernel[1]];
        let origin =
            [0, 1].map(|i| (tap[i] * window.dilation[i]) as isize - window.padding[i] as isize);
        let [rows, cols] =
            [0, 1].map(|i| inside(origin[i], window.stride[i], window.output[i], window.input[i]));
        Self { window, origin, rows: if cols.is_empty() { 0..0 } else { rows }, cols }
    }

    /// The rows that have some of `positions` and in which the tap is inside.
    #[inline(always)]
    fn rows_of(&self, positions: &Range<usize>) -> Range<usize> {
        let width = self.window.output[1];
        self.rows.start.max(positions.start / width)
            ..self.rows.end.min(positions.end.div_ceil(width))
    }

    /// Calls `visit` on each stretch of a row of `positions` where the tap is inside, counted from the
    /// first position, and on the input element that the stretch starts at.
    #[inline(always)]
    pub fn stretches(&self, positions: &Range<usize>, mut visit: impl FnMut(Range<usize>, usize)) {
        let Window { input, output, stride, .. } = *self.window;
        for row in self.rows_of(positions) {
            let start = (row * output[1] + self.cols.start).max(positions.start);
            let end = (row * output[1] + self.cols.end).min(positions.end);
            if start < end {
                let y = (row * stride[0]).wrapping_add_signed(self.origin[0]);
                let x = ((start - row * output[1]) * stride[1]).wrapping_add_signed(self.origin[1]);
                visit(start - positions.start..end - positions.start, y * input[1] + x);
            }
        }
    }

    /// If the tap merely shifts the plane: one stretch that spans all the rows, and its first element.
    /// It includes positions where the tap has left a row's end, which [`Self::clear_edges`] zeroes.
    #[inline(always)]
    fn shifted(&self, positions: &Range<usize>) -> Option<(Range<usize>, usize)> {
        let Window { input, output: [_, width], stride, .. } = *self.window;
        if stride != [1, 1] || input[1] != width || self.rows.is_empty() {
            return None;
        }
        let start = (self.rows.start * width + self.cols.start).max(positions.start);
        let end = ((self.rows.end - 1) * width + self.cols.end).min(positions.end);
        let first = start.wrapping_add_signed(self.origin[0] * width as isize + self.origin[1]);
        (start < end).then(|| (start - positions.start..end - positions.start, first))
    }

    #[inline(always)]
    fn clear_edges<T: Number>(&self, positions: &Range<usize>, line: &mut [T]) {
        let width = self.window.output[1];
        let skipped = positions.start % width;
        for col in (0..self.cols.start).chain(self.cols.end..width) {
            let mut at = if col < skipped { col + width - skipped } else { col - skipped };
            while let Some(value) = line.get_mut(at) {
                *value = T::ZERO;
                at += width;
            }
        }
    }

    /// Fills `line`, which has one element for each of `positions`.
    #[inline(always)]
    pub fn unfold<T: Number>(&self, plane: &[T], positions: &Range<usize>, line: &mut [T]) {
        if let Some((stretch, first)) = self.shifted(positions) {
            line[..stretch.start].fill(T::ZERO);
            line[stretch.end..].fill(T::ZERO);
            line[stretch.clone()].copy_from_slice(&plane[first..][..stretch.len()]);
            return self.clear_edges(positions, line);
        }
        line.fill(T::ZERO);
        self.stretches(positions, |stretch, first| match self.window.stride[1] {
            1 => line[stretch.clone()].copy_from_slice(&plane[first..][..stretch.len()]),
            step => {
                for (i, value) in line[stretch].iter_mut().enumerate() {
                    *value = plane[first + i * step];
                }
            }
        });
    }

    /// Adds `line` to the elements that it would be unfolded from. It may clear those that have none.
    #[inline(always)]
    pub fn fold<T: Number>(&self, plane: &mut [T], positions: &Range<usize>, line: &mut [T]) {
        if let Some((stretch, first)) = self.shifted(positions) {
            self.clear_edges(positions, line);
            return add(&mut plane[first..], 1, &line[stretch]);
        }
        self.stretches(
            positions,
            #[inline(always)]
            |stretch, first| add(&mut plane[first..], self.window.stride[1], &line[stretch]),
        );
    }
}

/// Adds `values` to every `step`th element of `sums`.
#[inline(always)]
fn add<T: Number>(sums: &mut [T], step: usize, values: &[T]) {
    if step == 1 {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum = sum.plus(value);
        }
        return;
    }
    for (i, &value) in values.iter().enumerate() {
        sums[i * step] = sums[i * step].plus(value);
    }
}
