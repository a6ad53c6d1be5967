//! Moves elements between layouts. Only their size matters, so every bit is kept.

use std::ops::Range;

use smallvec::SmallVec;

use crate::parallel;
use crate::simd::{keep_shape, vectorized};
use crate::strided::{Ptr, Strided, axes_of, with_bits};
use crate::walk::{Axis, Walk, pieces};

/// Rows shorter than this are not worth a loop of their own.
const SHORT: usize = 6;

/// The side of the squares in which a transpose is done, so that whole cache lines are used.
pub const SQUARE: usize = 16;

/// Writes a rectangle at the first address from the one at the second. Steps are in that order too.
///
/// # Safety
/// Both rectangles are live and hold the function's type; the first is the caller's alone.
pub type BlockFn = unsafe fn(Ptr, Ptr, Axis<2>, Axis<2>);

/// Copies `source` to `target`, which has its shape and dtype.
pub fn run(source: Strided, target: Strided) {
    // A donated base is in place already.
    if source.at != target.at {
        combine(source, target, mover(source.size()));
    }
}

/// Applies `write` to rectangles that cover `target` and the like-shaped `source`.
pub fn combine(source: Strided, target: Strided, write: BlockFn) {
    let mut walk = Walk::new(axes_of([target, source]));
    let reach = |axis: &Axis<2>| (axis.steps[1] == 0, axis.steps[1].unsigned_abs());
    let mut align = 64;
    // Each element is written once, so the order is free: bring the source's densest axis inside.
    if let Some(densest) = walk.outer.iter_mut().min_by_key(|axis| reach(axis))
        && reach(densest) < reach(&walk.rows).min(reach(&walk.cols))
    {
        std::mem::swap(densest, &mut walk.rows);
    }
    if crosses_lines(walk.rows.steps[1], walk.cols.steps[1]) {
        align = 2 * SQUARE * walk.cols.len.max(1);
    }
    parallel::split(walk.len(), source.size().div_ceil(4), align, &|range| {
        for block in walk.blocks(range) {
            let [to, from] = block.offsets;
            // SAFETY: the block lies in both tensors, and chunks write disjoint parts of the target.
            unsafe { write(target.at.step(to), source.at.step(from), block.rows, block.cols) };
        }
    });
}

/// Writes the one element at `value` all over `target`.
pub fn fill(value: Ptr, target: Strided) {
    let strides = SmallVec::<[isize; 4]>::from_elem(0, target.shape.len());
    run(Strided { at: value, strides: &strides, ..target }, target);
}

/// Whether neighbouring rows are closer in memory than neighbouring columns.
#[inline]
pub fn crosses_lines(row_step: isize, col_step: isize) -> bool {
    row_step != 0 && row_step.unsigned_abs() < col_step.unsigned_abs()
}

/// The copying function for elements of `size` bytes.
#[inline]
pub fn mover(size: usize) -> BlockFn {
    with_bits!(size, T => copy_block::<T>)
}

/// Packs positions `range` of the tensor that `walk` visits from `source`.
///
/// # Safety
/// Those elements are live and have `size` bytes, and `target` has room of the caller's own for them.
pub unsafe fn pack(target: Ptr, source: Ptr, walk: &Walk<1>, range: Range<usize>, size: usize) {
    let (first, write) = (range.start, mover(size));
    for block in walk.blocks(range) {
        let paired =
            |axis: Axis<1>, step| Axis { len: axis.len, steps: [step as isize, axis.steps[0]] };
        let (rows, cols) = (paired(block.rows, block.cols.len * size), paired(block.cols, size));
        let to = target.skip((block.start - first) * size);
        // SAFETY: the block is part of `range`.
        unsafe { write(to, source.step(block.offsets[0]), rows, cols) };
    }
}

/// Where positions `range` lie densely: in place if they do, or else packed into `buffer`.
///
/// # Safety
/// That of [`pack`].
#[inline]
pub unsafe fn dense(
    buffer: Ptr,
    source: Ptr,
    walk: &Walk<1>,
    range: Range<usize>,
    size: usize,
) -> Ptr {
    if walk.cols.steps == [size as isize]
        && let block = walk.block(range.clone())
        && block.cols.len == range.len()
    {
        return source.step(block.offsets[0]);
    }
    // SAFETY: the caller's promise.
    unsafe { pack(buffer, source, walk, range, size) };
    buffer
}

/// Writes the element at `value` `len` times.
///
/// # Safety
/// `value` has `size` bytes, and `target` has room of the caller's own.
pub unsafe fn repeat(target: Ptr, value: Ptr, len: usize, size: usize) {
    // SAFETY: the caller's promise.
    unsafe { mover(size)(target, value, Axis::UNIT, Axis { len, steps: [size as isize, 0] }) }
}

/// # Safety
/// That of [`BlockFn`].
unsafe fn copy_block<T: Copy>(to: Ptr, from: Ptr, rows: Axis<2>, cols: Axis<2>) {
    let size = size_of::<T>() as isize;
    let row = move |i| (to.nth(i, rows.steps[0]), from.nth(i, rows.steps[1]));
    // SAFETY: every branch stays inside the two rectangles.
    unsafe {
        if cols.len < SHORT {
            for strip in pieces(0..rows.len, 256) {
                let (to, from) = row(strip.start);
                copy_each::<T>(to, from, cols, rows.with_len(strip.len()));
            }
        } else if cols.steps == [size, size] {
            copy_rows(to, from, rows, cols.len * size_of::<T>());
        } else if cols.steps == [size, 0] {
            vectorized(
                #[inline(always)]
                || {
                    for (to, from) in (0..rows.len).map(row) {
                        fill_row(to.slice_mut(cols.len), from.read::<T>());
                    }
                },
            );
        } else if cols.steps == [size, -size] {
            vectorized(
                #[inline(always)]
                || {
                    for (to, from) in (0..rows.len).map(row) {
                        let values =
                            from.nth(cols.len - 1, -size).slice::<T>(cols.len).iter().rev();
                        to.slice_mut(cols.len)
                            .iter_mut()
                            .zip(values)
                            .for_each(|(to, &value)| *to = value);
                    }
                },
            );
        } else if rows.len > 1 && crosses_lines(rows.steps[1], cols.steps[1]) {
            transpose::<T>(to, from, rows, cols);
        } else {
            copy_each::<T>(to, from, rows, cols);
        }
    }
}

/// # Safety
/// That of [`runs`].
#[inline(never)]
unsafe fn copy_rows(to: Ptr, from: Ptr, rows: Axis<2>, bytes: usize) {
    vectorized(
        #[inline(always)]
        // SAFETY: the caller's promise.
        move || unsafe { runs(to, from, bytes, rows.len, rows.steps) },
    );
}

/// The last whole vectors overlap those before them, since a row may be too short to repay a loop over the rest.
#[inline(always)]
fn fill_row<T: Copy>(row: &mut [T], value: T) {
    let Some(last) = row.len().checked_sub(SQUARE) else { return row.fill(value) };
    let (row, mut start) = (row.as_mut_ptr(), 0);
    // SAFETY: no chunk starts after the last.
    let write = |start| unsafe { *row.add(start).cast() = [value; SQUARE] };
    while start < last {
        write(start);
        start += SQUARE;
        keep_shape();
    }
    write(last);
}

/// # Safety
/// That of [`BlockFn`].
#[inline]
unsafe fn copy_each<T: Copy>(to: Ptr, from: Ptr, rows: Axis<2>, cols: Axis<2>) {
    for i in 0..rows.len {
        let (to, from) = (to.nth(i, rows.steps[0]), from.nth(i, rows.steps[1]));
        for j in 0..cols.len {
            // SAFETY: the element is in both rectangles.
            unsafe { to.nth(j, cols.steps[0]).write(from.nth(j, cols.steps[1]).read::<T>()) };
        }
    }
}

/// # Safety
/// That of [`BlockFn`].
unsafe fn transpose<T: Copy>(mut to: Ptr, mut from: Ptr, mut rows: Axis<2>, cols: Axis<2>) {
    if rows.steps[1] < 0 {
        (to, from) = (to.nth(rows.len - 1, rows.steps[0]), from.nth(rows.len - 1, rows.steps[1]));
        rows.steps = rows.steps.map(|step| -step);
    }
    for band in pieces(0..rows.len, 4 * SQUARE) {
        for across in pieces(0..cols.len, if band.len() < SQUARE { cols.len } else { SQUARE }) {
            let [t, f] = cols.advance(rows.advance([0; 2], band.start), across.start);
            let (to, from) = (to.step(t), from.step(f));
            let (rows, cols) = (rows.with_len(band.len()), cols.with_len(across.len()));
            #[cfg(target_arch = "x86_64")]
            if (size_of::<T>(), rows.steps[1], cols.steps[0]) == (4, 4, 4)
                && rows.len >= 4
                && cols.len >= 8
                && crate::simd::avx2().is_some()
            {
                // SAFETY: the processor has AVX, and this is a part of both rectangles.
                unsafe { transpose_words(to, from, rows, cols) };
                continue;
            }
            // SAFETY: this is a part of both rectangles.
            unsafe { copy_each::<T>(to, from, rows, cols) };
        }
    }
}

/// Transposes in registers, four rows of eight at a time. The last of those overlap their neighbours.
///
/// # Safety
/// That of [`BlockFn`], for at least those sides and elements of four bytes, which are dense along
/// the source's columns and the target's rows. The processor has AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn transpose_words(to: Ptr, from: Ptr, rows: Axis<2>, cols: Axis<2>) {
    use std::arch::x86_64::*;
    const NEAR: usize = 256;
    let starts =
        |len: usize, side: usize| (0..len.div_ceil(side)).map(move |i| (side * i).min(len - side));
    let square = |row: usize, col: usize| {
        let from = from.skip(4 * row).nth(col, cols.steps[1]);
        let to = to.skip(4 * col).nth(row, rows.steps[0]);
        let (from, to) =
            (|j| from.nth(j, cols.steps[1]).cast(), |i| to.nth(i, rows.steps[0]).cast());
        // SAFETY: these four rows of eight columns are in both rectangles.
        unsafe {
            let a = _mm256_loadu2_m128(from(4), from(0));
            let b = _mm256_loadu2_m128(from(5), from(1));
            let c = _mm256_loadu2_m128(from(6), from(2));
            let d = _mm256_loadu2_m128(from(7), from(3));
            let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            _mm256_storeu_ps(to(0), _mm256_shuffle_ps::<0x44>(ab, cd));
            _mm256_storeu_ps(to(1), _mm256_shuffle_ps::<0xEE>(ab, cd));
            let (ab, cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            _mm256_storeu_ps(to(2), _mm256_shuffle_ps::<0x44>(ab, cd));
            _mm256_storeu_ps(to(3), _mm256_shuffle_ps::<0xEE>(ab, cd));
        }
    };
    // The side whose rows lie far apart finishes each cache line at once, since its lines evict each other.
    if rows.steps[0].unsigned_abs() <= NEAR {
        for col in starts(cols.len, 8) {
            for row in starts(rows.len, 4) {
                square(row, col);
            }
        }
    } else {
        for row in starts(rows.len, 4) {
            for col in starts(cols.len, 8) {
                square(row, col);
            }
        }
    }
}

/// Copies `count` dense runs of `bytes`, which are `steps` apart in the target and in the source. Most are
/// so short that a call for each would take longer.
///
/// # Safety
/// That of [`Ptr::copy_from`], for each.
#[inline(always)]
pub unsafe fn runs(to: Ptr, from: Ptr, bytes: usize, count: usize, steps: [isize; 2]) {
    let all = (0..count).map(|i| (to.nth(i, steps[0]), from.nth(i, steps[1])));
    macro_rules! both_ends {
        ($len:literal) => {
            for (to, from) in all {
                to.copy_from(from, $len);
                to.skip(bytes - $len).copy_from(from.skip(bytes - $len), $len);
            }
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match bytes {
            ..2 | 257.. => all.for_each(|(to, from)| to.copy_from(from, bytes)),
            129.. => both_ends!(128),
            65.. => both_ends!(64),
            33.. => both_ends!(32),
            17.. => both_ends!(16),
            9.. => both_ends!(8),
            5.. => both_ends!(4),
            _ => both_ends!(2),
        }
    }
}
