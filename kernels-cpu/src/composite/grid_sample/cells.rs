//! Finds the cell of pixels around each point of a grid, with vectors that run along the points.

use cantus_runtime::op::Border;

use crate::composite::real::Real;
use crate::simd::{prefetch, vectorized};
use crate::strided::Ptr;

/// The points that are located at once.
pub const BLOCK: usize = 128;

/// A block of points. They have `D` coordinates, the width's first, and their cells have `K = 2^D`
/// corners. Bit `d` of a corner's number tells whether it is the later pixel along axis `d`.
pub struct Cells<T, const D: usize, const K: usize> {
    /// The number of each corner's pixel in its image, or a negative one outside.
    pixels: [[i32; BLOCK]; K],
    /// The share of the later pixel along each axis.
    shares: [[T; BLOCK]; D],
    /// The derivative of that by the coordinate.
    slopes: [[T; BLOCK]; D],
}

/// From coordinates to pixels.
#[derive(Clone, Copy)]
pub struct Frame<const D: usize> {
    /// The width's first.
    pub size: [usize; D],
    pub border: Border,
    pub align_corners: bool,
}

#[inline(always)]
fn pick<T>(condition: bool, yes: T, no: T) -> T {
    std::hint::select_unpredictable(condition, yes, no)
}

impl<T: Real, const D: usize, const K: usize> Cells<T, D, K> {
    pub fn new() -> Self {
        let zeros = [[T::ZERO; BLOCK]; D];
        Self { pixels: [[0; BLOCK]; K], shares: zeros, slopes: zeros }
    }

    /// The weight of each corner of point `i`.
    #[inline(always)]
    pub fn weights(&self, i: usize) -> [T; K] {
        let mut weights = [T::ONE; K];
        for d in 0..D {
            let share = self.shares[d][i];
            for k in 0..1 << d {
                (weights[k], weights[k + (1 << d)]) =
                    (weights[k] * (T::ONE - share), weights[k] * share);
            }
        }
        weights
    }

    /// The address of each corner of point `i`, in an image whose pixels have this many bytes.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "with iterators the addresses go through memory"
    )]
    pub fn corners(&self, i: usize, [image, outside]: [Ptr; 2], bytes: usize) -> [Ptr; K] {
        let mut all = [outside; K];
        for k in 0..K {
            let pixel = self.pixels[k][i];
            all[k] = pick(pixel < 0, outside, image.nth(pixel as usize, bytes as isize));
        }
        all
    }

    /// Asks for the rows of the first `count` cells, which the processor could not foresee.
    #[inline(always)]
    pub fn prefetch(&self, count: usize, image: Ptr, bytes: usize) {
        for row in 0..K / 2 {
            for &pixel in &self.pixels[2 * row][..count] {
                prefetch(image.nth(pixel as usize, bytes as isize));
            }
        }
    }

    /// The gradients of the coordinates, from each corner's dot product with that of the result.
    #[inline(always)]
    pub fn gradients(&self, dots: &[[T; BLOCK]; K], dgrid: &mut [[T; D]]) {
        for d in 0..D {
            let mut totals = [T::ZERO; BLOCK];
            for k in (0..K).filter(|k| k >> d & 1 == 0) {
                let mut terms: [T; BLOCK] = dots[k | 1 << d];
                terms.iter_mut().zip(&dots[k]).for_each(|(term, &earlier)| *term = *term - earlier);
                for other in (0..D).filter(|&other| other != d) {
                    let is_later = k >> other & 1 == 1;
                    for (term, &share) in terms.iter_mut().zip(&self.shares[other]) {
                        *term = *term * if is_later { share } else { T::ONE - share };
                    }
                }
                totals.iter_mut().zip(&terms).for_each(|(total, &term)| *total = *total + term);
            }
            for ((point, &total), &slope) in dgrid.iter_mut().zip(&totals).zip(&self.slopes[d]) {
                point[d] = total * slope;
            }
        }
    }

    /// Locates at most [`BLOCK`] points.
    #[inline(never)]
    pub fn locate(&mut self, frame: &Frame<D>, points: &[[T; D]]) {
        vectorized(
            #[inline(always)]
            || self.locate_inline(frame, points),
        );
    }

    #[inline(always)]
    fn locate_inline(&mut self, frame: &Frame<D>, points: &[[T; D]]) {
        let (count, mut stride) = (points.len().min(BLOCK), 1);
        self.pixels[0][..count].fill(0);
        for d in 0..D {
            let (places, slopes) = (&mut self.shares[d][..count], &mut self.slopes[d][..count]);
            places.iter_mut().zip(points).for_each(|(place, point)| *place = point[d]);
            frame.place(d, places, slopes);
            let (len, mut firsts) = (frame.size[d] as u32, [0; BLOCK]);
            for (place, first) in places.iter_mut().zip(&mut firsts) {
                let whole = place.floor();
                // NaN fails the comparison, and so is outside.
                *first = pick(whole > T::of(-2.0), whole, T::of(-2.0)).to_small_int();
                *place = *place - whole;
            }
            let (earlier, later) = self.pixels.split_at_mut(1 << d);
            for (earlier, later) in earlier.iter_mut().zip(later) {
                for ((earlier, later), &first) in
                    earlier.iter_mut().zip(later).zip(&firsts[..count])
                {
                    let start = *earlier;
                    let pixel = |own: i32| {
                        let is_inside = (start >= 0) & ((own as u32) < len);
                        pick(is_inside, start.wrapping_add(own.wrapping_mul(stride)), -1)
                    };
                    (*earlier, *later) = (pixel(first), pixel(first + 1));
                }
            }
            stride *= len as i32;
        }
    }
}

impl<const D: usize> Frame<D> {
    /// Turns coordinates along axis `d` into pixels, in `-2..=len` or NaN, and gives the derivatives.
    #[inline(always)]
    fn place<T: Real>(&self, d: usize, places: &mut [T], slopes: &mut [T]) {
        let len = self.size[d] as f64;
        // The pixels from -1 to 1, and where -1 is.
        let (span, start) = if self.align_corners { (len - 1.0, 0.0) } else { (len, -0.5) };
        let (scale, start, period) = (T::of(span / 2.0), T::of(start), T::of(2.0 * span));
        if self.border == Border::Mirror && span > 0.0 {
            for (place, slope) in places.iter_mut().zip(&mut *slopes) {
                let from_start = (*place + T::ONE) * scale;
                let ahead = from_start - (from_start / period).floor() * period;
                let (back, is_mirrored) = (period - ahead, ahead > period - ahead);
                *place = pick(is_mirrored, back, ahead) + start;
                *slope = pick(is_mirrored, T::ZERO - scale, scale);
            }
        } else {
            places.iter_mut().for_each(|place| *place = (*place + T::ONE) * scale + start);
            slopes.fill(scale);
        }
        let [low, high] = if self.border == Border::Zeros { [-2.0, len] } else { [0.0, len - 1.0] };
        let (low, high) = (T::of(low), T::of(high));
        for (place, slope) in places.iter_mut().zip(slopes) {
            let (is_low, is_high) = (*place <= low, *place >= high);
            *place = pick(is_low, low, pick(is_high, high, *place));
            // A plain choice compiles to a masked store, which AMD's processors are slow at.
            *slope = *slope * pick(is_low | is_high, T::ZERO, T::ONE);
        }
    }
}
