//! Linear interpolation at the points of a grid, with vectors that run along the channels.
//!
//! A corner outside the image reads a pixel of zeros and adds to a spare one, so no branch depends on the
//! grid. Going backward an image belongs to one thread, which adds to it in the order of the points.

mod cells;
mod pixels;

use std::ops::Range;

use cantus_runtime::op::{Border, Direction};
use cantus_runtime::{Allocator, Array, Result};

use super::real::Real;
use crate::parallel;
use crate::scratch::Scratch;
use crate::simd::vectorized;
use crate::strided::{Ptr, Strided};
use crate::walk::pieces;
use cells::{BLOCK, Cells, Frame};
use pixels::{blend, spread};

/// Whether the sides suit [`Real::to_small_int`], and an `i32` can number the pixels of an image.
pub fn can_sample(inputs: &[Array]) -> bool {
    let (x, leading) = (inputs[0].shape(), inputs[1].shape().len() - 2);
    let size = &x[leading..x.len() - 1];
    size.iter().all(|&len| len < 1 << 22) && size.iter().product::<usize>() < 1 << 31
}

pub fn run<T: Real>(
    settings: (Border, bool),
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
    scratch: &'static Allocator,
) -> Result<()> {
    let zeros = Scratch::new(inputs[0].shape[inputs[0].shape.len() - 1], size_of::<T>(), scratch)?;
    match inputs[1].shape.last() {
        Some(2) => Sampler::new::<T>(settings, inputs, &zeros)
            .run::<T, 2, 4>(direction, inputs, outputs, scratch),
        _ => Sampler::new::<T>(settings, inputs, &zeros)
            .run::<T, 3, 8>(direction, inputs, outputs, scratch),
    }
}

#[derive(Clone, Copy)]
struct Sampler {
    settings: (Border, bool),
    x: Ptr,
    grid: Ptr,
    zeros: Ptr,
    images: usize,
    /// Those of one image.
    pixels: usize,
    points: usize,
    channels: usize,
}

/// Evaluates `$body` with `$channels` as a constant, if it is that of usual pictures.
macro_rules! with_channels {
    ($count:expr, |$channels:ident| $body:expr) => {
        match $count {
            1 => with_channels!(@with $channels = 1, $body),
            3 => with_channels!(@with $channels = 3, $body),
            other => with_channels!(@with $channels = other, $body),
        }
    };
    (@with $channels:ident = $value:expr, $body:expr) => {{
        let $channels = $value;
        $body
    }};
}

impl Sampler {
    /// `zeros` has room for a pixel.
    fn new<T: Real>(settings: (Border, bool), inputs: &[Strided], zeros: &Scratch) -> Self {
        let (x, grid, leading) = (inputs[0], inputs[1], inputs[1].shape.len() - 2);
        let (images, channels) =
            (grid.shape[..leading].iter().product(), x.shape[x.shape.len() - 1]);
        // SAFETY: the memory is this kernel's own.
        unsafe { zeros.at().slice_mut(channels).fill(T::ZERO) };
        let (pixels, points) = (x.len() / images / channels, grid.shape[leading]);
        Self {
            settings,
            x: x.at,
            grid: grid.at,
            zeros: zeros.at(),
            images,
            pixels,
            points,
            channels,
        }
    }

    fn run<T: Real, const D: usize, const K: usize>(
        self,
        direction: Direction,
        inputs: &[Strided],
        outputs: &[Strided],
        scratch: &'static Allocator,
    ) -> Result<()> {
        let ((border, align_corners), shape) = (self.settings, inputs[0].shape);
        let size = std::array::from_fn(|d| shape[shape.len() - 2 - d]);
        let (frame, cost) = (Frame::<D> { size, border, align_corners }, K * (4 + self.channels));
        if direction == Direction::Forward {
            // SAFETY: chunks have disjoint points.
            parallel::split(self.images * self.points, cost, BLOCK, &|points| unsafe {
                self.forward::<T, D, K>(&frame, points, outputs[0].at)
            });
            return Ok(());
        }
        let operands = [inputs[2].at, outputs[0].at, outputs[1].at];
        parallel::try_split(
            self.images,
            2 * cost * self.points + self.pixels * self.channels,
            1,
            &|images| {
                let spare = Scratch::new(self.channels, size_of::<T>(), scratch)?;
                // SAFETY: chunks have disjoint images.
                images.for_each(|image| unsafe {
                    self.backward::<T, D, K>(&frame, image, operands, spare.at())
                });
                Ok(())
            },
        )
    }

    /// The coordinates of `points`, which are counted through all the images.
    #[inline(always)]
    fn coordinates<T, const D: usize>(&self, points: &Range<usize>) -> &[[T; D]] {
        assert!(points.end <= self.images * self.points);
        // SAFETY: the grid has these, and is only read.
        unsafe { self.grid.skip(points.start * size_of::<[T; D]>()).slice(points.len()) }
    }

    /// # Safety
    /// The rows of `y` for these points are the caller's alone.
    unsafe fn forward<T: Real, const D: usize, const K: usize>(
        self,
        frame: &Frame<D>,
        mut points: Range<usize>,
        y: Ptr,
    ) {
        let mut cells = Cells::<T, D, K>::new();
        while !points.is_empty() {
            let image = points.start / self.points;
            let end = points.end.min(points.start + BLOCK).min((image + 1) * self.points);
            let block = std::mem::replace(&mut points.start, end)..end;
            vectorized(
                #[inline(always)]
                || {
                    let Self { x, zeros, pixels, channels, .. } = self;
                    cells.locate(frame, self.coordinates(&block));
                    with_channels!(channels, |channels| {
                        let bytes = channels * size_of::<T>();
                        let (x, y) = (x.skip(image * pixels * bytes), y.skip(block.start * bytes));
                        cells.prefetch(block.len(), x, bytes);
                        for i in 0..block.len().min(BLOCK) {
                            let from = cells.corners(i, [x, zeros], bytes);
                            // SAFETY: the caller's promise, and each corner is a pixel.
                            unsafe { blend(y.skip(i * bytes), from, cells.weights(i), channels) };
                        }
                    })
                },
            );
        }
    }

    /// # Safety
    /// This image's parts of the gradients are the caller's alone, and so is the `spare` pixel.
    unsafe fn backward<T: Real, const D: usize, const K: usize>(
        self,
        frame: &Frame<D>,
        image: usize,
        [dy, dx, dgrid]: [Ptr; 3],
        spare: Ptr,
    ) {
        let (mut cells, len) = (Cells::<T, D, K>::new(), self.pixels * self.channels);
        let [x, dx] = [self.x, dx].map(|all| all.skip(image * len * size_of::<T>()));
        // SAFETY: the caller's promise.
        unsafe {
            dx.slice_mut(len).fill(T::ZERO);
            spare.slice_mut(self.channels).fill(T::ZERO);
        }
        let mut dots = [[T::ZERO; BLOCK]; K];
        for block in pieces(image * self.points..(image + 1) * self.points, BLOCK) {
            vectorized(
                #[inline(always)]
                || {
                    let (Self { zeros, channels, .. }, x, dx, spare) = (self, x, dx, spare);
                    let count = block.len().min(BLOCK);
                    cells.locate(frame, self.coordinates(&block));
                    with_channels!(channels, |channels| {
                        let bytes = channels * size_of::<T>();
                        let dy = dy.skip(block.start * bytes);
                        cells.prefetch(count, x, bytes);
                        cells.prefetch(count, dx, bytes);
                        for i in 0..count {
                            let from = cells.corners(i, [x, zeros], bytes);
                            let to = cells.corners(i, [dx, spare], bytes);
                            // SAFETY: the caller's promise, and each corner is a pixel.
                            let own = unsafe {
                                spread(dy.skip(i * bytes), from, to, cells.weights(i), channels)
                            };
                            dots.iter_mut().zip(own).for_each(|(dots, own)| dots[i] = own);
                        }
                    });
                    // SAFETY: the caller's promise.
                    let dgrid =
                        unsafe { dgrid.skip(block.start * size_of::<[T; D]>()).slice_mut(count) };
                    cells.gradients(&dots, dgrid);
                },
            );
        }
    }
}
