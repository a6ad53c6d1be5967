//! Sums, products and extremes over any set of axes.
//!
//! The reduced positions are halved again and again down to short leaves, so rounding errors grow with
//! the logarithm of their number. A leaf runs along the reduced axes if those are the dense ones, and
//! else merges whole rows of outputs. With few outputs, the reduced positions are also cut into parts
//! whose results are reduced in turn. All of this follows from the layout alone.

mod loops;
mod position;

use std::cmp::Reverse;
use std::ops::Range;

use cantus_runtime::op::{Reduction, ScalarOp};
use cantus_runtime::{Allocator, DType, Result, Scalar, sort_by_key};
use smallvec::SmallVec;

use crate::map::{self, TileFn};
use crate::scratch::{Temporary, with_workspace};
use crate::strided::{Ptr, Strided, Word, axes_of};
use crate::walk::{Axis, Block, Walk};
use crate::{copy, parallel};
pub use loops::dot;
use loops::{Loops, Rows};

/// The most elements of a leaf that runs along the reduced axes.
const SPAN: usize = 8192;

/// Shorter runs of a leaf are joined in a buffer before they are reduced.
const LONG_RUN: usize = 128;

/// The most outputs of a block; at most a span.
const WIDTH: usize = 2048;

/// The most rows of a leaf that merges rows.
const LEAF_ROWS: usize = 64;

/// Parts are made until there are this many tasks, each of at least this many elements.
const TASKS: usize = 32;
const TASK_ELEMENTS: usize = 1 << 16;

pub fn run(
    reduction: Reduction,
    axes: u64,
    input: Strided,
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    if matches!(reduction, Reduction::ArgMax | Reduction::ArgMin) {
        position::run(reduction, axes.trailing_zeros() as usize, input, output);
        return Ok(());
    }
    if input.len() == 0 {
        let neutral = Scalar::Bool(reduction == Reduction::Prod);
        copy::fill(Word::new(neutral, output.dtype).source(), output);
        return Ok(());
    }
    let reducer = Reducer::new(reduction, axes, input);
    let (outputs, len) = (reducer.kept.len(), reducer.reduced.len());
    let blocks = reducer.blocks();
    let parts = (TASKS / blocks).min(len * reducer.width / TASK_ELEMENTS).min(len / reducer.leaf);
    if parts <= 1 {
        reducer.write(len, output);
        return Ok(());
    }
    let part = len.div_ceil(parts).next_multiple_of(reducer.leaf);
    let partial = Temporary::new(&[len.div_ceil(part), outputs], input.dtype.widened(), scratch)?;
    reducer.write(part, partial.strided());
    Reducer::new(reduction, 1, partial.strided()).write(len.div_ceil(part), output);
    Ok(())
}

struct Reducer {
    input: Ptr,
    /// The bytes of an element in the input, and while it is computed on.
    stored: usize,
    size: usize,
    widen: Option<TileFn>,
    loops: Loops,
    kept: Walk<1>,
    reduced: Walk<1>,
    /// Whether leaves merge rows of outputs.
    across: bool,
    /// The most reduced positions in a leaf.
    leaf: usize,
    /// Outputs are computed in blocks of at most `width`, which stay inside runs of `segment`.
    width: usize,
    segment: usize,
}

impl Reducer {
    fn new(reduction: Reduction, axes: u64, input: Strided) -> Self {
        let chosen = |bit| axes_of([input]).enumerate().filter(move |(i, _)| axes >> i & 1 == bit);
        let kept = Walk::new(chosen(0).map(|(_, axis)| axis));
        let mut reduced: SmallVec<[Axis<1>; 4]> = chosen(1).map(|(_, axis)| axis).collect();
        let reach = |axis: &Axis<1>| (axis.steps == [0], axis.steps[0].unsigned_abs());
        sort_by_key(&mut reduced, |axis| Reverse(reach(axis)));
        let reduced = Walk::new(reduced);
        let (outputs, len) = (kept.len(), reduced.len());
        let across = (kept.cols.len >= 8 && reach(&kept.cols) < reach(&reduced.cols))
            || (len < 8 && outputs > len);
        let segment = if across && kept.cols.len >= 32 { kept.cols.len } else { outputs };
        let (leaf, width) = match across {
            true => (LEAF_ROWS, segment.div_ceil(segment.div_ceil(WIDTH))),
            // Outputs that interleave in memory share a block, and so each leaf's cache lines.
            false if kept.cols.len < 8 && reach(&kept.cols) < reach(&reduced.cols) => {
                (SPAN, kept.cols.len)
            }
            false => (SPAN, (SPAN / len).clamp(1, outputs.min(WIDTH))),
        };
        let dtype = input.dtype.widened();
        Self {
            input: input.at,
            stored: input.size(),
            size: dtype.size(),
            widen: cast(input.dtype, dtype),
            loops: loops::find(reduction, dtype),
            kept,
            reduced,
            across,
            leaf,
            width,
            segment,
        }
    }

    fn blocks(&self) -> usize {
        self.kept.len() / self.segment * self.segment.div_ceil(self.width)
    }

    fn block(&self, number: usize) -> Range<usize> {
        let per_segment = self.segment.div_ceil(self.width);
        let segment = number / per_segment * self.segment;
        let start = segment + number % per_segment * self.width;
        start..(start + self.width).min(segment + self.segment)
    }

    /// Reduces each `part` positions to one row of `output`.
    fn write(&self, part: usize, output: Strided) {
        let (outputs, len, blocks) = (self.kept.len(), self.reduced.len(), self.blocks());
        let narrow = cast(output.dtype.widened(), output.dtype);
        let levels = 2 + part.div_ceil(self.leaf).ilog2() as usize;
        let bytes = (2 * SPAN + levels * self.width) * self.size;
        let cost = (part * self.width).div_ceil(2);
        parallel::split(len.div_ceil(part) * blocks, cost, 1, &|tasks| {
            with_workspace(bytes, |buffers| {
                let totals = buffers.skip(2 * SPAN * self.size);
                for task in tasks {
                    let (row, block) = (task / blocks, self.block(task % blocks));
                    let target = output.at.skip((row * outputs + block.start) * output.size());
                    // SAFETY: the workspace has the two buffers and a row of totals for each level,
                    // and tasks write disjoint parts of the output.
                    unsafe {
                        self.fold(&block, row * part..len.min((row + 1) * part), totals, buffers);
                        match narrow {
                            Some(narrow) => narrow(target, &[totals; 3], block.len()),
                            None => target.copy_from(totals, block.len() * self.size),
                        }
                    }
                }
            });
        });
    }

    /// Reduces positions `range` for each output of `block`.
    ///
    /// # Safety
    /// `totals` has room for a row of the block for each level of halving and one more, and `buffers`
    /// for two spans. Both are the caller's alone. The same holds for the functions below.
    unsafe fn fold(&self, block: &Range<usize>, range: Range<usize>, totals: Ptr, buffers: Ptr) {
        // SAFETY: the caller's promise; the second half uses the rows after the first.
        unsafe {
            if range.len() > self.leaf {
                let middle = range.start + range.len().div_ceil(2).next_multiple_of(self.leaf);
                let others = totals.skip(block.len() * self.size);
                self.fold(block, range.start..middle, totals, buffers);
                self.fold(block, middle..range.end, others, buffers);
                (self.loops.across)(totals, Rows::one(others, block.len()));
            } else if self.across {
                self.leaf_across(block, range, totals, buffers);
            } else {
                self.leaf_along(block, range, totals, buffers);
            }
        }
    }

    unsafe fn leaf_along(
        &self,
        block: &Range<usize>,
        range: Range<usize>,
        totals: Ptr,
        buffers: Ptr,
    ) {
        let ([step], len) = (self.kept.cols.steps, range.len());
        let in_place = self.in_place(&self.reduced, &range);
        let run = 0..self.reduced.cols.len;
        let has_long_runs = run.len() >= LONG_RUN && self.in_place(&self.reduced, &run).is_some();
        // SAFETY: the rows lie in the input, and each has its own total.
        self.kept.runs(block.clone(), |run| unsafe {
            let totals = totals.skip((run.start - block.start) * self.size);
            let start = self.input.step(run.offsets[0]);
            if let Some(offset) = in_place {
                return (self.loops.along)(
                    totals,
                    Rows { at: start.step(offset), step, count: run.len, len },
                );
            }
            for i in 0..run.len {
                let start = start.nth(i, step);
                let row = match has_long_runs {
                    true => self.totals_of_runs(start, &range, buffers),
                    false => Rows::one(self.load(start, &self.reduced, &range, buffers), len),
                };
                (self.loops.along)(totals.skip(i * self.size), row);
            }
        });
    }

    /// Reduces each dense run of `range` where it lies.
    unsafe fn totals_of_runs(&self, start: Ptr, range: &Range<usize>, buffer: Ptr) -> Rows {
        let mut count = 0;
        for Block { offsets: [offset], rows, cols, .. } in self.reduced.blocks(range.clone()) {
            let (at, [step]) = (start.step(offset), rows.steps);
            let runs = Rows { at, step, count: rows.len, len: cols.len };
            // SAFETY: the caller's promise, and a span has no more runs than elements.
            unsafe { (self.loops.along)(buffer.skip(count * self.size), runs) };
            count += rows.len;
        }
        Rows::one(buffer, count)
    }

    unsafe fn leaf_across(
        &self,
        block: &Range<usize>,
        range: Range<usize>,
        totals: Ptr,
        buffers: Ptr,
    ) {
        let ([step], len) = (self.reduced.cols.steps, block.len());
        let in_place = self.in_place(&self.kept, block);
        // SAFETY: the rows lie in the input, and are as long as the totals.
        self.reduced.runs(range.clone(), |run| unsafe {
            let (mut start, mut count) = (self.input.step(run.offsets[0]), run.len);
            if run.start == range.start {
                totals.copy_from(self.load(start, &self.kept, block, buffers), len * self.size);
                (start, count) = (start.step(step), count - 1);
            }
            if let Some(offset) = in_place {
                return (self.loops.across)(
                    totals,
                    Rows { at: start.step(offset), step, count, len },
                );
            }
            for i in 0..count {
                let row = self.load(start.nth(i, step), &self.kept, block, buffers);
                (self.loops.across)(totals, Rows::one(row, len));
            }
        });
    }

    /// The offset of `range`, if the loops can read it where it lies.
    fn in_place(&self, walk: &Walk<1>, range: &Range<usize>) -> Option<isize> {
        let block = walk.block(range.clone());
        let dense = block.cols.len == range.len() && walk.cols.steps == [self.size as isize];
        (dense && self.widen.is_none()).then_some(block.offsets[0])
    }

    /// At most a span of elements, dense and widened.
    unsafe fn load(&self, start: Ptr, walk: &Walk<1>, range: &Range<usize>, buffers: Ptr) -> Ptr {
        // SAFETY: the caller's promise.
        unsafe {
            let dense = copy::dense(buffers, start, walk, range.clone(), self.stored);
            let Some(widen) = self.widen else { return dense };
            let wide = buffers.skip(SPAN * self.size);
            widen(wide, &[dense; 3], range.len());
            wide
        }
    }
}

fn cast(from: DType, to: DType) -> Option<TileFn> {
    if from == to { None } else { map::find(ScalarOp::Cast(to), from) }
}
