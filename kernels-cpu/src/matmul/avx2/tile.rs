//! The innermost loop: up to six rows by sixteen columns of `c`, summed in registers.
//!
//! Each element of `a` is broadcast from where it lies, so `a` may have any strides.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use super::sweep::Sweep;
use super::{LANES, SIZE};
use crate::matmul::Matrix;
use crate::simd::prefetch;
use crate::strided::Ptr;

pub const HEIGHT: usize = 6;
pub const WIDTH: usize = 2 * LANES;

/// The right operand, as panels of [`WIDTH`] dense columns. The last may be narrower.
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
/// That of [`Product::run`](crate::matmul::Product::run), for `f32`.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub unsafe fn strip<const STREAM: bool>(
    c: Matrix,
    a: Matrix,
    b: Panels,
    adds: bool,
    next: &mut [Sweep; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        match (c.rows, a.col_step) {
            (1, _) => across::<1, STREAM, ANY>(c, a, b, adds, next),
            (2, _) => across::<2, STREAM, ANY>(c, a, b, adds, next),
            (3, _) => across::<3, STREAM, ANY>(c, a, b, adds, next),
            (4, _) => across::<4, STREAM, ANY>(c, a, b, adds, next),
            (5, _) => across::<5, STREAM, ANY>(c, a, b, adds, next),
            (_, DENSE) if !STREAM => across::<HEIGHT, false, DENSE>(c, a, b, adds, next),
            (_, COPIED) if !STREAM => across::<HEIGHT, false, COPIED>(c, a, b, adds, next),
            _ => across::<HEIGHT, STREAM, ANY>(c, a, b, adds, next),
        }
    }
}

/// The steps along a row of `a` that have loops of their own, which need no additions of addresses.
const DENSE: isize = SIZE as isize;
const COPIED: isize = (HEIGHT * SIZE) as isize;
const ANY: isize = 0;

#[inline(never)]
#[target_feature(enable = "avx2,fma")]
unsafe fn across<const ROWS: usize, const STREAM: bool, const STEP: isize>(
    mut c: Matrix,
    a: Matrix,
    mut b: Panels,
    adds: bool,
    next: &mut [Sweep; 2],
) {
    // SAFETY: each tile is a part of the caller's matrices.
    unsafe {
        for _ in 0..c.cols / WIDTH {
            tile::<ROWS, 2, STREAM, STEP, false>(c, a, b, adds, next);
            (c.at, b.at) = (c.at.skip(WIDTH * SIZE), b.at.step(b.panel_step));
        }
        c.cols %= WIDTH;
        match c.cols {
            0 => {}
            1..=LANES => tile::<ROWS, 1, STREAM, STEP, true>(c, a, b, adds, next),
            _ => tile::<ROWS, 2, STREAM, STEP, true>(c, a, b, adds, next),
        }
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

/// If `RAGGED`, the last vector ends with `c`.
#[inline(always)]
unsafe fn tile<
    const ROWS: usize,
    const VECTORS: usize,
    const STREAM: bool,
    const STEP: isize,
    const RAGGED: bool,
>(
    c: Matrix,
    a: Matrix,
    b: Panels,
    adds: bool,
    next: &mut [Sweep; 2],
) {
    // SAFETY: the promise of `strip`. Lanes beyond the last column are masked.
    unsafe {
        let mask = first_lanes(c.cols.wrapping_sub((VECTORS - 1) * LANES));
        let is_ragged = |vector: usize| RAGGED && vector == VECTORS - 1;
        let address = |row: Ptr, vector: usize| row.skip(vector.wrapping_mul(LANES * SIZE));
        let mut sums = [[_mm256_setzero_ps(); VECTORS]; ROWS];
        if !STREAM {
            for i in 0..ROWS {
                prefetch(c.at.nth(i, c.row_step).skip(WIDTH * SIZE - 1));
            }
        }
        let a_step = if STEP == ANY { a.col_step } else { STEP };
        let b_step = if STREAM { b.row_step } else { (WIDTH * SIZE) as isize };
        // Two pointers reach six rows. Left to itself, the compiler would keep an offset for each
        // element of the unrolled loop, and spill them and the vectors that it loads early.
        let (mut upper, mut lower, mut row) = (a.at, a.at.nth(3, a.row_step), b.at);
        // How many steps the pointers lag behind, where that is a constant in the instructions.
        let lag = |k: usize, fixed: bool| if fixed { k } else { 0 };
        macro_rules! steps {
            ($count:literal: $($k:literal)*) => {
                $(
                    let mut values = [_mm256_setzero_ps(); VECTORS];
                    for (j, value) in values.iter_mut().enumerate() {
                        let at = address(row.nth(lag($k, !STREAM), b_step), j);
                        *value = load_some(at, is_ragged(j), mask);
                    }
                    if STREAM {
                        prefetch(row.step(b.ahead));
                    }
                    for (i, sums) in sums.iter_mut().enumerate() {
                        let at = if i < 3 { upper } else { lower }.nth(i % 3, a.row_step);
                        let at = at.nth(lag($k, STEP != ANY), a_step);
                        let factor = _mm256_set1_ps(at.cast::<f32>().read());
                        for j in 0..VECTORS {
                            sums[j] = _mm256_fmadd_ps(factor, values[j], sums[j]);
                        }
                    }
                    let moves = |fixed: bool| if !fixed { 1 } else if $k + 1 == $count { $count } else { 0 };
                    upper = opaque(upper.nth(moves(STEP != ANY), a_step));
                    lower = opaque(lower.nth(moves(STEP != ANY), a_step));
                    row = opaque(row.nth(moves(!STREAM), b_step));
                )*
            };
        }
        for _ in 0..a.cols / 8 {
            if !STREAM {
                next[0].advance();
                next[1].advance();
            }
            steps!(8: 0 1 2 3 4 5 6 7);
        }
        for _ in 0..a.cols % 8 {
            steps!(1: 0);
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
