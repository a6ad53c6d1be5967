//! The innermost loop: up to six rows by sixteen columns of `c`, summed in registers.
//!
//! Each element of `a` is broadcast from where it lies, so `a` may have any strides.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use super::{LANES, SIZE};
use crate::matmul::Matrix;
use crate::strided::Ptr;

pub const HEIGHT: usize = 6;
pub const WIDTH: usize = 2 * LANES;

/// The right operand, as panels of [`WIDTH`] dense columns. The last may be narrower.
#[derive(Clone, Copy)]
pub struct Panels {
    pub at: Ptr,
    pub row_step: isize,
    pub panel_step: isize,
    /// How far ahead of each row to prefetch, when the panels come straight from memory.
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

/// Sets `c`, of at most [`HEIGHT`] rows, to `a` times `b`, or adds that to it.
///
/// # Safety
/// That of [`Product::run`](crate::matmul::Product::run), for `f32`.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub unsafe fn strip<const STREAM: bool>(c: Matrix, a: Matrix, b: Panels, adds: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        match c.rows {
            1 => across::<1, STREAM>(c, a, b, adds),
            2 => across::<2, STREAM>(c, a, b, adds),
            3 => across::<3, STREAM>(c, a, b, adds),
            4 => across::<4, STREAM>(c, a, b, adds),
            5 => across::<5, STREAM>(c, a, b, adds),
            _ => across::<HEIGHT, STREAM>(c, a, b, adds),
        }
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma")]
unsafe fn across<const ROWS: usize, const STREAM: bool>(
    mut c: Matrix,
    a: Matrix,
    mut b: Panels,
    adds: bool,
) {
    // Two pointers and two offsets reach six rows, unless the compiler makes a chain of additions.
    let a = (a, std::hint::black_box([2, 3].map(|count| a.row_step.wrapping_mul(count))));
    // SAFETY: each tile is a part of the caller's matrices.
    unsafe {
        for _ in 0..c.cols / WIDTH {
            tile::<ROWS, 2, STREAM, false>(c, a, b, adds);
            (c.at, b.at) = (c.at.skip(WIDTH * SIZE), b.at.step(b.panel_step));
        }
        c.cols %= WIDTH;
        match c.cols {
            0 => {}
            LANES => tile::<ROWS, 1, STREAM, false>(c, a, b, adds),
            1..LANES => tile::<ROWS, 1, STREAM, true>(c, a, b, adds),
            _ => tile::<ROWS, 2, STREAM, true>(c, a, b, adds),
        }
    }
}

/// If `RAGGED`, the last vector has only `c.cols % LANES` lanes.
#[inline(always)]
unsafe fn tile<const ROWS: usize, const VECTORS: usize, const STREAM: bool, const RAGGED: bool>(
    c: Matrix,
    (a, [twice, thrice]): (Matrix, [isize; 2]),
    b: Panels,
    adds: bool,
) {
    // SAFETY: the promise of `strip`. Lanes beyond the last column are masked.
    unsafe {
        let mask = first_lanes(c.cols % LANES);
        let is_ragged = |vector: usize| RAGGED && vector == VECTORS - 1;
        let address = |row: Ptr, vector: usize| row.skip(vector.wrapping_mul(LANES * SIZE));
        let mut sums = [[_mm256_setzero_ps(); VECTORS]; ROWS];
        if !STREAM {
            for i in 0..ROWS {
                prefetch(c.at.nth(i, c.row_step).skip(WIDTH * SIZE - 1));
            }
        }
        let (mut upper, mut lower, mut row) = (a.at, a.at.step(thrice), b.at);
        macro_rules! step {
            () => {
                let mut values = [_mm256_setzero_ps(); VECTORS];
                for (j, value) in values.iter_mut().enumerate() {
                    *value = load_some(address(row, j), is_ragged(j), mask);
                }
                if STREAM {
                    prefetch(row.step(b.ahead));
                }
                for (i, sums) in sums.iter_mut().enumerate() {
                    let at = if i < 3 { upper } else { lower }.step([0, a.row_step, twice][i % 3]);
                    let factor = _mm256_set1_ps(at.cast::<f32>().read());
                    for j in 0..VECTORS {
                        sums[j] = _mm256_fmadd_ps(factor, values[j], sums[j]);
                    }
                }
                (upper, lower) = (upper.step(a.col_step), lower.step(a.col_step));
                row = row.step(b.row_step);
            };
        }
        for _ in 0..a.cols / 2 {
            step!();
            step!();
        }
        for _ in 0..a.cols % 2 {
            step!();
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, mut sum) in sums.into_iter().enumerate() {
                let at = address(c.at.nth(i, c.row_step), j);
                if adds {
                    sum = _mm256_add_ps(sum, load_some(at, is_ragged(j), mask));
                }
                match is_ragged(j) {
                    true => _mm256_maskstore_ps(at.cast(), mask, sum),
                    false => store(at, sum),
                }
            }
        }
    }
}

/// A mask of the first `count` lanes.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub unsafe fn first_lanes(count: usize) -> __m256i {
    // SAFETY: the caller's promise.
    unsafe {
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes)
    }
}

/// Loads a vector, or if `ragged` the lanes of `mask` and zeros.
///
/// # Safety
/// Those lanes can be read, and the processor has AVX.
#[inline(always)]
pub unsafe fn load_some(at: Ptr, ragged: bool, mask: __m256i) -> __m256 {
    // SAFETY: the caller's promise.
    unsafe { if ragged { _mm256_maskload_ps(at.cast(), mask) } else { load(at) } }
}

/// Unlike the intrinsic, this has no checks in a build with debug assertions.
///
/// # Safety
/// Eight elements can be read.
#[inline(always)]
pub unsafe fn load(at: Ptr) -> __m256 {
    // SAFETY: the caller's promise.
    unsafe { transmute(at.cast::<[f32; LANES]>().read()) }
}

/// # Safety
/// Eight elements can be written.
#[inline(always)]
pub unsafe fn store(at: Ptr, vector: __m256) {
    // SAFETY: the caller's promise.
    unsafe { at.cast::<[f32; LANES]>().write(transmute::<__m256, [f32; LANES]>(vector)) }
}

#[inline(always)]
pub fn prefetch(at: Ptr) {
    // SAFETY: a prefetch of any address is harmless, and every x86-64 processor has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
}
