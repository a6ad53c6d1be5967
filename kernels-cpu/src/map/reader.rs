//! Presents an input of any layout as dense tiles, copying only what is not dense already.

use std::ops::Range;

use crate::copy::{self, SQUARE, crosses_lines};
use crate::strided::{Ptr, Strided, axes_of};
use crate::walk::{Axis, Walk};

/// The most elements that are transposed at once: enough rows to use whole cache lines, within the L2 cache.
pub const PANEL: usize = 1 << 16;

/// Tiles that end with each shorter run of an input would cost more than copying that input does.
pub const LONG_RUN: usize = 512;

/// The most inputs that get a panel, which bounds the workspace.
const MOST_PANELS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Dense,
    /// It repeats with this period, so one copy serves every tile.
    Periodic(usize),
    /// Only the first element of a tile is read, and it stands for the others.
    Stepwise,
    /// It is packed a panel at a time.
    Transposed,
    /// Each tile is packed, unless it lies in one dense run.
    Scattered,
}

pub struct TileReader {
    /// The input's position.
    pub input: usize,
    at: Ptr,
    size: usize,
    walk: Walk<1>,
    access: Access,
    /// The part of the workspace that it uses.
    pub buffer: Range<usize>,
}

impl TileReader {
    /// Its buffer follows those of the `earlier` readers, or else starts at `start`. If the ranges
    /// come `piecemeal`, they are too short to repay any preparation.
    pub fn new(
        input: usize,
        tensor: Strided,
        tile: usize,
        start: usize,
        earlier: &[Self],
        piecemeal: bool,
        is_stepwise: bool,
    ) -> Self {
        let (walk, size) = (Walk::new(axes_of([tensor])), tensor.size());
        let ([row_step], [col_step], len) = (walk.rows.steps, walk.cols.steps, tensor.len());
        let panels = earlier.iter().filter(|reader| reader.access == Access::Transposed).count();
        let (access, room) = match walk.cols.len {
            _ if walk.is_flat() && col_step == size as isize => (Access::Dense, 0),
            _ if is_stepwise => (Access::Stepwise, 0),
            _ if len <= tile || piecemeal => (Access::Scattered, len.min(tile)),
            period if walk.outer.is_empty() && row_step == 0 && period <= 4 * tile => {
                (Access::Periodic(period), period + tile)
            }
            // With short rows, a tile by itself uses whole cache lines.
            cols if crosses_lines(row_step, col_step)
                && cols * SQUARE > tile
                && panels < MOST_PANELS =>
            {
                (Access::Transposed, len.min(PANEL))
            }
            _ => (Access::Scattered, tile),
        };
        let start = earlier.last().map_or(start, |reader| reader.buffer.end);
        let buffer = start..start + (room * size).next_multiple_of(64);
        Self { input, at: tensor.at, size, walk, access, buffer }
    }

    /// The panel that suits it, if it is transposed: whole rows where they fit, since a part of one is read an element at a time, and
    /// enough of them for whole cache lines. More would only push the other operands out of the cache.
    pub fn panel(&self) -> Option<usize> {
        let row = self.walk.cols.len;
        let mut units = [SQUARE, 4, 2].map(|rows| rows * row).into_iter();
        let unit = units.find(|&unit| unit <= PANEL).unwrap_or(PANEL);
        (self.access == Access::Transposed).then(|| unit.max(PANEL / 4 / unit * unit))
    }

    /// The length of its runs, if tiles that stay within those need no copy of it.
    pub fn run(&self) -> Option<usize> {
        let Axis { len, steps } = self.walk.cols;
        let has_dense_runs = self.access == Access::Scattered && steps == [self.size as isize];
        (self.access == Access::Stepwise || has_dense_runs && len >= LONG_RUN).then_some(len)
    }

    /// Its first element and the bytes of each, if it is read where it lies.
    pub fn dense(&self) -> Option<(Ptr, usize)> {
        (self.access == Access::Dense).then_some((self.at, self.size))
    }

    /// Readies the tiles of `panel`, which have at most `tile` elements.
    ///
    /// # Safety
    /// `panel` is at most [`PANEL`] of the input's positions, `tile` is as given to `new`, and the
    /// workspace is the caller's and covers the buffer.
    pub unsafe fn prepare(&self, workspace: Ptr, panel: Range<usize>, tile: usize, first: bool) {
        let range = match self.access {
            Access::Periodic(period) if first => 0..self.walk.len().min(period + tile),
            Access::Transposed => panel,
            _ => return,
        };
        // SAFETY: the buffer was sized for this range.
        unsafe {
            copy::pack(workspace.skip(self.buffer.start), self.at, &self.walk, range, self.size)
        }
    }

    /// Where the elements of `tile` lie, until the next call.
    ///
    /// # Safety
    /// The tile is in the panel that was last prepared, which starts at `panel`.
    #[inline]
    pub unsafe fn tile(&self, workspace: Ptr, panel: usize, tile: Range<usize>) -> Ptr {
        let buffer = workspace.skip(self.buffer.start);
        match self.access {
            Access::Dense => self.at.skip(tile.start * self.size),
            Access::Stepwise => self.at.step(self.walk.offsets(tile.start)[0]),
            Access::Periodic(period) => buffer.skip(tile.start % period * self.size),
            Access::Transposed => buffer.skip((tile.start - panel) * self.size),
            // SAFETY: the buffer was sized for a tile.
            Access::Scattered => unsafe {
                copy::dense(buffer, self.at, &self.walk, tile, self.size)
            },
        }
    }
}
