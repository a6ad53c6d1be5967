//! The innermost loop: up to six rows of `c`, each of a few vectors, summed in registers.
//!
//! Each element of `a` is broadcast from where it lies, so `a` may have any strides.

use std::ops::Range;

use super::prefetch::Prefetcher;
use super::{LINE, SIZE, Vector};
use crate::matmul::Matrix;
use crate::simd::prefetch;
use crate::strided::Ptr;

pub const HEIGHT: usize = 6;

/// The right operand, as panels of [`Vector::WIDTH`] dense columns. The last may be narrower.
#[derive(Clone, Copy)]
pub struct Panels {
    pub at: Ptr,
    pub row_step: isize,
    pub panel_step: isize,
    /// How far ahead to prefetch, if it streams.
    pub ahead: isize,
}

/// Cuts `0..rows` into strips. One of under four rows waits for its own sums, so the last two share.
pub fn strips(rows: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let mut start = 0;
    std::iter::from_fn(move || {
        let left = rows - start;
        let len = if (HEIGHT + 1..HEIGHT + 3).contains(&left) { 4 } else { left.min(HEIGHT) };
        start += len;
        (len > 0).then_some(start - len..start)
    })
}

/// Sets `c`, of at most [`HEIGHT`] rows, to `a` times `b`, or adds that to it. `next`
/// advances meanwhile. `b` is packed, unless it is to `STREAM` from where it lies.
///
/// # Safety
/// That of [`Gemm::run`](crate::matmul::Gemm::run), for `f32`.
#[inline]
pub unsafe fn strip<V: Vector, const STREAM: bool>(
    c: Matrix,
    a: Matrix,
    b: Panels,
    accumulate: bool,
    next: &mut [Prefetcher; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        match (c.rows, a.col_step) {
            (1, _) => across::<V, 1, STREAM, ANY>(c, a, b, accumulate, next),
            (2, _) => across::<V, 2, STREAM, ANY>(c, a, b, accumulate, next),
            (3, _) => across::<V, 3, STREAM, ANY>(c, a, b, accumulate, next),
            (4, _) => across::<V, 4, STREAM, ANY>(c, a, b, accumulate, next),
            (5, _) => across::<V, 5, STREAM, ANY>(c, a, b, accumulate, next),
            (_, DENSE) if !STREAM => across::<V, HEIGHT, false, DENSE>(c, a, b, accumulate, next),
            (_, COPIED) if !STREAM => across::<V, HEIGHT, false, COPIED>(c, a, b, accumulate, next),
            _ => across::<V, HEIGHT, STREAM, ANY>(c, a, b, accumulate, next),
        }
    }
}

/// The steps along a row of `a` that have loops of their own, which need no additions of addresses.
const DENSE: isize = SIZE as isize;
const COPIED: isize = (HEIGHT * SIZE) as isize;
const ANY: isize = 0;

#[inline(always)]
unsafe fn across<V: Vector, const ROWS: usize, const STREAM: bool, const STEP: isize>(
    c: Matrix,
    a: Matrix,
    b: Panels,
    accumulate: bool,
    next: &mut [Prefetcher; 2],
) {
    // SAFETY: each tile is a part of the caller's matrices.
    unsafe {
        V::vectorize(
            #[inline(always)]
            move || {
                let (mut c, a, mut b) = (c, a, b);
                macro_rules! tile {
                    ($vectors:literal, $masked:literal) => {
                        tile::<V, ROWS, $vectors, STREAM, STEP, $masked>(c, a, b, accumulate, next)
                    };
                }
                for _ in 0..c.cols / V::WIDTH {
                    if const { V::ACROSS == 2 } {
                        tile!(2, false)
                    } else {
                        tile!(4, false)
                    }
                    (c.at, b.at) = (c.at.skip(V::WIDTH * SIZE), b.at.step(b.panel_step));
                }
                c.cols %= V::WIDTH;
                match c.cols.div_ceil(V::LANES) {
                    0 => {}
                    1 => tile!(1, true),
                    2 => tile!(2, true),
                    _ if const { V::ACROSS == 2 } => {}
                    3 => tile!(3, true),
                    _ => tile!(4, true),
                }
            },
        )
    }
}

/// The same address, of which the compiler now knows nothing. It also moves no load across this.
#[inline(always)]
fn opaque(at: Ptr) -> Ptr {
    let mut at = at.cast::<u8>();
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) at, options(nostack, preserves_flags)) };
    Ptr::new(at)
}

/// If `MASKED`, the last vector ends with `c`.
#[inline(always)]
unsafe fn tile<
    V: Vector,
    const ROWS: usize,
    const VECTORS: usize,
    const STREAM: bool,
    const STEP: isize,
    const MASKED: bool,
>(
    c: Matrix,
    a: Matrix,
    b: Panels,
    accumulate: bool,
    next: &mut [Prefetcher; 2],
) {
    // SAFETY: the promise of `strip`. Lanes beyond the last column are masked.
    unsafe {
        let mask = V::first_lanes(c.cols.wrapping_sub((VECTORS - 1) * V::LANES));
        let is_masked = |vector: usize| MASKED && vector == VECTORS - 1;
        let address = |row: Ptr, vector: usize| row.skip(vector.wrapping_mul(V::BYTES));
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        let lines = (VECTORS * V::BYTES).div_ceil(LINE);
        if !STREAM {
            for i in 0..ROWS {
                for line in 1..=lines {
                    prefetch(c.at.nth(i, c.row_step).skip(line * LINE - 1));
                }
            }
        }
        let a_step = if STEP == ANY { a.col_step } else { STEP };
        let b_step = if STREAM { b.row_step } else { (V::WIDTH * SIZE) as isize };
        // Two pointers reach six rows. Left to itself, the compiler would keep an offset for each
        // element of the unrolled loop, and spill them and the vectors that it loads early.
        let (mut upper, mut lower, mut row) = (a.at, a.at.nth(3, a.row_step), b.at);
        // How many steps the pointers lag behind, where that is a constant in the instructions.
        let lag = |k: usize, fixed: bool| if fixed { k } else { 0 };
        macro_rules! steps {
            ($count:literal: $($k:literal)*) => {
                $(
                    let mut values = [V::splat(0.0); VECTORS];
                    for (j, value) in values.iter_mut().enumerate() {
                        let at = address(row.nth(lag($k, !STREAM), b_step), j);
                        *value = V::load_some(at, is_masked(j), mask);
                    }
                    for line in 0..if STREAM { lines } else { 0 } {
                        prefetch(row.step(b.ahead).skip(line * LINE));
                    }
                    for (i, sums) in sums.iter_mut().enumerate() {
                        let at = if i < 3 { upper } else { lower }.nth(i % 3, a.row_step);
                        let at = at.nth(lag($k, STEP != ANY), a_step);
                        let factor = V::splat(at.cast::<f32>().read());
                        for j in 0..VECTORS {
                            sums[j] = factor.mul_add(values[j], sums[j]);
                        }
                    }
                    let moves = |fixed: bool| if !fixed { 1 } else if $k + 1 == $count { $count } else { 0 };
                    upper = opaque(upper.nth(moves(STEP != ANY), a_step));
                    lower = opaque(lower.nth(moves(STEP != ANY), a_step));
                    row = opaque(row.nth(moves(!STREAM), b_step));
                )*
            };
        }
        macro_rules! prefetch_next {
            () => {
                next[0].advance(lines);
                next[1].advance(lines);
            };
        }
        // Other tiles are few or wait for memory, and would not repay compiling eight steps.
        if const { ROWS == HEIGHT && !STREAM } {
            for _ in 0..a.cols / 8 {
                prefetch_next!();
                steps!(8: 0 1 2 3 4 5 6 7);
            }
        }
        for k in 0..if ROWS == HEIGHT && !STREAM { a.cols % 8 } else { a.cols } {
            if !STREAM && k % 8 == 7 {
                prefetch_next!();
            }
            steps!(1: 0);
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, mut sum) in sums.into_iter().enumerate() {
                let at = address(c.at.nth(i, c.row_step), j);
                if accumulate {
                    sum = sum.plus(V::load_some(at, is_masked(j), mask));
                }
                match is_masked(j) {
                    true => sum.store_masked(at, mask),
                    false => sum.store(at),
                }
            }
        }
    }
}
