//! One row times blocks of 32 values, with AVX2. That is decoding, where the arithmetic is the limit.
//!
//! Each half of a vector serves another row of weights. So no step crosses halves or widens bytes, and four blocks
//! share each step in floating point. In return the row's words must come apart as the bytes do.

use std::arch::x86_64::*;
use std::array::from_fn as each;

use cantus_runtime::op::BlockFormat::{self, *};

use super::lanes::GROUP;
use super::loops::{in_streams, look_ahead};
use super::rounded::Rounded;
use crate::matmul::Matrix;
use crate::strided::Ptr;

/// The rows of weights that are taken at once.
const ROWS: usize = 4;

/// What the stored whole numbers are too large by.
fn zero_of(format: BlockFormat) -> i32 {
    match format {
        Q8_0 => 128,
        Q4_0 => 8,
        Q5_0 => 16,
        _ => 0,
    }
}

/// Takes the words apart, and works out what the weights' zero adds to the two lanes of their products.
///
/// `Q8_0` gets the even words and the odd ones of each half. Narrower weights can be multiplied as bytes with no overflow, so they
/// get the signed high bytes and the signed low ones.
pub fn arrange(format: BlockFormat, groups: &mut [Rounded]) {
    for group in groups {
        let words = group.words;
        let quarter =
            |first: usize| words[first..][..4].iter().map(|&word| i32::from(word)).sum::<i32>();
        let lane =
            |at: usize| zero_of(format) * (4 * at..GROUP).step_by(8).map(quarter).sum::<i32>();
        group.excess = [lane(0), lane(1), lane(0), lane(1)];
        group.words = match format {
            Q8_0 => each(|i| words[i / 16 * 16 + i % 8 * 2 + i / 8 % 2]),
            _ => {
                let (high, low) = (
                    words.map(|word| (word.wrapping_add(128) >> 8) as i8),
                    words.map(|word| word as i8),
                );
                let [high, low]: [[[i8; 16]; 2]; 2] = bytemuck::cast([high, low]);
                bytemuck::cast([high[0], low[0], high[1], low[1]])
            }
        };
    }
}

/// Sets the row `y` to the products of `x` with each row of `blocks`.
///
/// # Safety
/// That of [`loops::run`](super::loops::run), for integer blocks of 32 values and groups that were [arranged](arrange). The
/// processor has AVX2, FMA and F16C.
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn dots(format: BlockFormat, blocks: Matrix, x: &[Rounded], y: Matrix) {
    // SAFETY: the caller's promise.
    unsafe {
        match format {
            Q8_0 => compiled(Q8_0, blocks, x, y),
            Q4_0 => compiled(Q4_0, blocks, x, y),
            Q4_1 => compiled(Q4_1, blocks, x, y),
            Q5_0 => compiled(Q5_0, blocks, x, y),
            _ => compiled(Q5_1, blocks, x, y),
        }
    }
}

#[inline(always)]
unsafe fn compiled(format: BlockFormat, blocks: Matrix, x: &[Rounded], y: Matrix) {
    for rows in in_streams::<ROWS>(blocks) {
        let starts = rows.map(|row| blocks.element(row, 0));
        // SAFETY: these are rows of the caller's matrices, and each offset is within a block.
        unsafe {
            let mut sums = _mm256_setzero_ps();
            for (block, group) in x.iter().enumerate() {
                let at = starts.map(|start| start.skip(block * format.bytes()));
                look_ahead(format, at);
                let a = products(format, bytes(format, [at[0], at[2]]), group);
                let b = products(format, bytes(format, [at[1], at[3]]), group);
                // Each row now has two neighbouring lanes.
                let mut dots =
                    _mm256_add_epi32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
                if matches!(format, Q4_1 | Q5_1) {
                    sums = _mm256_fmadd_ps(halves(at, 2), _mm256_set1_ps(group.sum / 2.0), sums);
                } else {
                    dots = _mm256_sub_epi32(
                        dots,
                        _mm256_broadcastsi128_si256(bytemuck::cast(group.excess)),
                    );
                }
                let scales = _mm256_mul_ps(halves(at, 0), _mm256_set1_ps(group.scale));
                sums = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales, sums);
            }
            for (row, [a, b]) in rows.into_iter().zip(bytemuck::cast::<_, [[f32; 2]; ROWS]>(sums)) {
                y.element(0, row).write(a + b);
            }
        }
    }
}

/// The `f16` at this offset in each block, twice.
#[inline(always)]
unsafe fn halves(blocks: [Ptr; ROWS], offset: usize) -> __m256 {
    // SAFETY: the caller's promise.
    unsafe {
        let word = |row: usize| {
            u64::from(u16::from_le_bytes(blocks[row].skip(offset).read())) << (16 * row)
        };
        let four = _mm_cvtsi64_si128((word(0) | word(1) | word(2) | word(3)) as i64);
        _mm256_cvtph_ps(_mm_unpacklo_epi16(four, four))
    }
}

/// The first 16 and the last 16 whole numbers of two blocks, as unsigned bytes.
#[inline(always)]
unsafe fn bytes(format: BlockFormat, [low, high]: [Ptr; 2]) -> [__m256i; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        let last = _mm256_loadu2_m128i(
            high.skip(format.bytes() - 16).cast(),
            low.skip(format.bytes() - 16).cast(),
        );
        if format == Q8_0 {
            let (first, sign) = (
                _mm256_loadu2_m128i(high.skip(2).cast(), low.skip(2).cast()),
                _mm256_set1_epi8(i8::MIN),
            );
            return [_mm256_xor_si256(first, sign), _mm256_xor_si256(last, sign)];
        }
        let nibble = _mm256_set1_epi8(15);
        let mut all = [
            _mm256_and_si256(last, nibble),
            _mm256_and_si256(_mm256_srli_epi16::<4>(last), nibble),
        ];
        if matches!(format, Q5_0 | Q5_1) {
            // The four bytes of fifth bits stand just before the nibbles.
            let fifths = _mm256_loadu2_m128i(
                high.skip(format.bytes() - 20).cast(),
                low.skip(format.bytes() - 20).cast(),
            );
            let (own, ones) =
                (_mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64), 0x0101_0101_0101_0101);
            // A byte's top bit is its sign, which turns the -16 of that place into 16.
            let sixteens = _mm256_set1_epi64x(0xf010_1010_1010_1010_u64 as i64);
            for (half, bytes) in (0..).zip(&mut all) {
                let (first, second) = (2 * half * ones, (2 * half + 1) * ones);
                let spread =
                    _mm256_shuffle_epi8(fifths, _mm256_setr_epi64x(first, second, first, second));
                let fifth = _mm256_sign_epi8(sixteens, _mm256_and_si256(spread, own));
                *bytes = _mm256_or_si256(*bytes, fifth);
            }
        }
        all
    }
}

/// For each block, four lanes that add up to its product with `group`.
#[inline(always)]
unsafe fn products(format: BlockFormat, [first, last]: [__m256i; 2], group: &Rounded) -> __m256i {
    // SAFETY: the caller's promise, and each load is within the group.
    unsafe {
        let part = |at: usize| {
            _mm256_broadcastsi128_si256(_mm_load_si128(group.words.as_ptr().add(8 * at).cast()))
        };
        if format == Q8_0 {
            let half = |bytes, at: usize| {
                let even =
                    _mm256_madd_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), part(at));
                _mm256_add_epi32(
                    even,
                    _mm256_madd_epi16(_mm256_srli_epi16::<8>(bytes), part(at + 1)),
                )
            };
            return _mm256_add_epi32(half(first, 0), half(last, 2));
        }
        let digit = |at: usize, unit: i16| {
            let sums = _mm256_add_epi16(
                _mm256_maddubs_epi16(first, part(at)),
                _mm256_maddubs_epi16(last, part(at + 2)),
            );
            _mm256_madd_epi16(sums, _mm256_set1_epi16(unit))
        };
        _mm256_add_epi32(digit(0, 256), digit(1, 1))
    }
}
