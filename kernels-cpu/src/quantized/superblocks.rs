//! One row times blocks of 256 values, with AVX2.
//!
//! The scales of a block's groups are worked out together, in one vector, and so is all that their offsets add.

use std::arch::x86_64::*;
use std::array::from_fn as each;

use bytemuck::cast;
use cantus_runtime::op::BlockFormat::{self, *};

use super::lanes::Lanes;
use super::lanes::x86::Avx2;
use super::loops::{in_streams, look_ahead};
use super::rounded::Rounded;
use super::unpack::unrolled;
use crate::matmul::Matrix;
use crate::strided::Ptr;

/// The groups of a block.
const GROUPS: usize = 8;

/// The rows of weights that are taken at once.
const ROWS: usize = 2;

/// The values of the row that meet one block.
#[derive(Clone, Copy)]
pub struct Arranged {
    /// The even and the odd words of each group.
    words: [[__m256i; 2]; GROUPS],
    scales: __m256,
    /// Of the rounded values in the first half of each group, and in the second.
    sums: [__m256; 2],
}

/// Writes the arranged row over the groups, which are larger.
pub fn arrange(groups: &mut [Rounded]) -> &[Arranged] {
    const { assert!(size_of::<Arranged>() <= GROUPS * size_of::<Rounded>()) };
    let (at, count) = (Ptr::new(groups.as_mut_ptr()), groups.len() / GROUPS);
    // SAFETY: the groups are more strictly aligned, and each is read before anything is written over it.
    unsafe {
        for block in 0..count {
            let own = arranged(&*at.cast::<[Rounded; GROUPS]>().add(block));
            at.cast::<Arranged>().add(block).write(own);
        }
        at.slice(count)
    }
}

fn arranged(groups: &[Rounded; GROUPS]) -> Arranged {
    let words =
        |group: &Rounded| [0, 1].map(|odd| cast(each::<_, 16, _>(|i| group.words[2 * i + odd])));
    let sum = |group: &Rounded, half: usize| {
        group.words[16 * half..][..16].iter().map(|&word| i32::from(word)).sum::<i32>() as f32
            * group.scale
    };
    Arranged {
        words: groups.each_ref().map(words),
        scales: cast(groups.each_ref().map(|group| group.scale)),
        sums: [0, 1].map(|half| cast(groups.each_ref().map(|group| sum(group, half)))),
    }
}

/// Sets the row `y` to the products of `x` with each row of `blocks`.
///
/// # Safety
/// That of [`loops::run`](super::loops::run), for a format of 256 values. The processor has AVX2, FMA and F16C.
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn dots(format: BlockFormat, blocks: Matrix, x: &[Arranged], y: Matrix) {
    // SAFETY: the caller's promise.
    unsafe {
        match format {
            Q4_K => compiled(Q4_K, blocks, x, y),
            Q5_K => compiled(Q5_K, blocks, x, y),
            _ => compiled(Q6_K, blocks, x, y),
        }
    }
}

#[inline(always)]
unsafe fn compiled(format: BlockFormat, blocks: Matrix, x: &[Arranged], y: Matrix) {
    for rows in in_streams::<ROWS>(blocks) {
        let starts = rows.map(|row| blocks.element(row, 0));
        // SAFETY: these are rows of the caller's matrices.
        unsafe {
            let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
            for (block, x) in x.iter().enumerate() {
                let at = starts.map(|start| start.skip(block * format.bytes()));
                look_ahead(format, at);
                for (at, sums) in at.into_iter().zip(&mut sums) {
                    if format == Q6_K {
                        add_q6(at, x, sums)
                    } else {
                        add_with_minima(format, at, x, sums)
                    }
                }
            }
            for (row, [even, odd]) in rows.into_iter().zip(sums) {
                y.element(0, row).write(Avx2::sum(_mm256_add_ps(even, odd)));
            }
        }
    }
}

/// Adds the product of a `Q4_K` or `Q5_K` block.
#[inline(always)]
unsafe fn add_with_minima(format: BlockFormat, at: Ptr, x: &Arranged, sums: &mut [__m256; 2]) {
    // SAFETY: the caller's promise, and each offset is within the block.
    unsafe {
        // Four bytes hold the first scales, four the first minima, and four the low bits of the others.
        let header = _mm_loadu_si128(at.cast());
        let low =
            _mm_srlv_epi32(_mm_shuffle_epi32::<0b11_10_11_01>(header), _mm_setr_epi32(0, 0, 0, 4));
        let high = _mm_srli_epi32::<2>(_mm_shuffle_epi32::<0b10_10_01_01>(header));
        let six_bits = _mm_or_si128(
            _mm_and_si128(low, _mm_set1_epi64x(0x0f0f_0f0f_3f3f_3f3f)),
            _mm_and_si128(high, _mm_set1_epi64x(0x3030_3030_0000_0000)),
        );
        let own = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(six_bits));
        let minima =
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_unpackhi_epi64(six_bits, six_bits)));
        let lowered = _mm256_mul_ps(minima, _mm256_add_ps(x.sums[0], x.sums[1]));
        sums[0] = _mm256_fnmadd_ps(lowered, Avx2::scale(at.skip(2)), sums[0]);
        let mut scales = _mm256_mul_ps(_mm256_mul_ps(own, Avx2::scale(at)), x.scales);
        if format == Q4_K {
            // The high nibbles stay where they are.
            scales = _mm256_mul_ps(scales, cast([[1f32, 1.0 / 16.0]; 4]));
        }
        // From memory, a load spreads a scale over the lanes, with no shuffle.
        let scales: &[f32; GROUPS] = std::hint::black_box(bytemuck::cast_ref(&scales));
        let fifths = _mm256_loadu_si256(at.skip(16).cast());
        unrolled!(group in [0 1 2 3 4 5 6 7] {
            let both = _mm256_loadu_si256(at.skip(format.bytes() - 128 + group / 2 * 32).cast());
            let words = if format == Q4_K {
                let nibble = _mm256_set1_epi16(15 << (group % 2 * 4));
                [_mm256_and_si256(both, nibble), _mm256_and_si256(_mm256_srli_epi16::<8>(both), nibble)]
            } else {
                split(_mm256_or_si256(bits(both, group % 2 * 4, 4, 0), bits(fifths, group, 1, 4)))
            };
            sums[group % 2] = _mm256_fmadd_ps(dot(words, x.words[group]), _mm256_set1_ps(scales[group]), sums[group % 2]);
        });
    }
}

/// Adds the product of a `Q6_K` block, whose whole numbers are 32 too large and have a scale for each half of a group.
#[inline(always)]
unsafe fn add_q6(at: Ptr, x: &Arranged, sums: &mut [__m256; 2]) {
    // SAFETY: the caller's promise, and each offset is within the block.
    unsafe {
        let (pairs, factor) = (
            _mm256_cvtepi16_epi32(_mm_loadu_si128(at.skip(192).cast())),
            Avx2::scale(at.skip(208)),
        );
        let first = _mm256_mul_ps(
            _mm256_cvtepi32_ps(_mm256_srai_epi32::<24>(_mm256_slli_epi32::<24>(pairs))),
            factor,
        );
        let second = _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_srai_epi32::<8>(pairs)), factor);
        let excess = _mm256_fmadd_ps(first, x.sums[0], _mm256_mul_ps(second, x.sums[1]));
        sums[0] = _mm256_fnmadd_ps(excess, _mm256_set1_ps(32.0), sums[0]);
        let (first, second) = (_mm256_mul_ps(first, x.scales), _mm256_mul_ps(second, x.scales));
        let scales = [
            _mm256_permute2f128_ps::<0x20>(first, second),
            _mm256_permute2f128_ps::<0x31>(first, second),
        ];
        unrolled!(group in [0 1 2 3 4 5 6 7] {
            let (half, quarter) = (group / 4, group % 4);
            let low = _mm256_loadu_si256(at.skip(64 * half + group % 2 * 32).cast());
            let high = _mm256_loadu_si256(at.skip(128 + 32 * half).cast());
            let words = split(_mm256_or_si256(bits(low, quarter / 2 * 4, 4, 0), bits(high, 2 * quarter, 2, 4)));
            let scale = _mm256_permutevar_ps(scales[half], _mm256_set1_epi32(quarter as i32));
            sums[group % 2] = _mm256_fmadd_ps(dot(words, x.words[group]), scale, sums[group % 2]);
        });
    }
}

/// `count` bits of each byte, from bit `first` on, moved to bit `to`.
#[inline(always)]
unsafe fn bits(bytes: __m256i, first: usize, count: usize, to: usize) -> __m256i {
    // SAFETY: the caller's promise.
    unsafe {
        let by = _mm_cvtsi32_si128(first.abs_diff(to) as i32);
        let moved =
            if to > first { _mm256_sll_epi16(bytes, by) } else { _mm256_srl_epi16(bytes, by) };
        _mm256_and_si256(moved, _mm256_set1_epi8(((1 << count) - 1) << to))
    }
}

/// The even bytes and the odd ones, as words.
#[inline(always)]
unsafe fn split(bytes: __m256i) -> [__m256i; 2] {
    // SAFETY: the caller's promise.
    unsafe { [_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(bytes)] }
}

#[inline(always)]
unsafe fn dot(a: [__m256i; 2], b: [__m256i; 2]) -> __m256 {
    // SAFETY: the caller's promise.
    unsafe {
        _mm256_cvtepi32_ps(_mm256_add_epi32(
            _mm256_madd_epi16(a[0], b[0]),
            _mm256_madd_epi16(a[1], b[1]),
        ))
    }
}
