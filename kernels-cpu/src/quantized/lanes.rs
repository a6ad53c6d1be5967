//! The vectors in which blocks are unpacked: a group of 32 words, and the processor's own of `f32`.
//!
//! Every function needs its type's instructions, and one that takes an address needs a vector's elements there.

use std::array::from_fn as each;

use cantus_runtime::f16;
use half::slice::HalfFloatSliceExt;

use crate::strided::Ptr;

/// The values that share a scale, and the `i16`s of [`Lanes::Words`].
pub const GROUP: usize = 32;

pub trait Lanes {
    type Words: Copy;
    type Floats: Copy;
    /// The lanes of `Floats`.
    const LANES: usize = size_of::<Self::Floats>() / size_of::<f32>();
    /// Whether longer loops repay their time in the compiler. On x86 few processors take the portable ones, whose
    /// arrays have the alignment of an element.
    const UNROLLS: bool =
        !cfg!(target_arch = "x86_64") || align_of::<Self::Floats>() > align_of::<f32>();

    unsafe fn splat(x: f32) -> Self::Floats;
    unsafe fn load(at: Ptr) -> Self::Floats;
    unsafe fn store(at: Ptr, x: Self::Floats);
    unsafe fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    unsafe fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    unsafe fn sum(x: Self::Floats) -> f32;
    unsafe fn f16s(at: Ptr) -> Self::Floats;
    unsafe fn bf16s(at: Ptr) -> Self::Floats;
    /// The one `f16` at this address, in every lane.
    unsafe fn scale(at: Ptr) -> Self::Floats;

    unsafe fn signed_bytes(at: Ptr) -> Self::Words;
    /// `count` bits of each byte, from bit `first` on, moved to bit `to`.
    unsafe fn bits(at: Ptr, first: i16, count: i16, to: i16) -> Self::Words;
    /// The low halves of 16 bytes, and then their high ones.
    unsafe fn nibbles(at: Ptr) -> Self::Words;
    /// -16 for each clear bit of four bytes, and otherwise zero.
    unsafe fn clear_bits(at: Ptr) -> Self::Words;
    /// One number in the first half, and one in the second.
    unsafe fn halves(x: [i16; 2]) -> Self::Words;
    unsafe fn plus(a: Self::Words, b: Self::Words) -> Self::Words;
    unsafe fn times(a: Self::Words, b: Self::Words) -> Self::Words;
    /// Vector number `part` of them.
    unsafe fn floats(x: Self::Words, part: usize) -> Self::Floats;
    /// Lanes that add up to their product with the words at this address.
    unsafe fn dot(x: Self::Words, at: Ptr) -> Self::Floats;
}

/// Implements the functions of [`Lanes`], each as one expression.
macro_rules! lanes {
    ($type:ty, $words:ty, $floats:ty; $(fn $name:ident($($arg:ident: $of:ty),*) $(-> $result:ty)? = $body:expr;)*) => {
        impl Lanes for $type {
            type Words = $words;
            type Floats = $floats;
            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($arg: $of),*) $(-> $result)? {
                    // SAFETY: the caller's promise.
                    unsafe { $body }
                }
            )*
        }
    };
}

pub struct Portable;

/// # Safety
/// It has two bytes.
#[inline(always)]
unsafe fn word(at: Ptr) -> u16 {
    // SAFETY: the caller's promise.
    u16::from_le_bytes(unsafe { at.read() })
}

lanes! {
    Portable, [i16; GROUP], [f32; 8];
    fn splat(x: f32) -> Self::Floats = [x; 8];
    fn load(at: Ptr) -> Self::Floats = at.read();
    fn store(at: Ptr, x: Self::Floats) = at.write(x);
    fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats = each(|i| a[i] + b[i]);
    fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats = each(|i| a[i] * b[i]);
    fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats = each(|i| a[i] * b[i] + c[i]);
    fn sum(x: Self::Floats) -> f32 = x.iter().sum();
    fn f16s(at: Ptr) -> Self::Floats = {
        let mut wide = [0.0; 8];
        each::<_, 8, _>(|i| f16::from_bits(word(at.skip(2 * i)))).convert_to_f32_slice(&mut wide);
        wide
    };
    fn bf16s(at: Ptr) -> Self::Floats = each(|i| f32::from_bits(u32::from(word(at.skip(2 * i))) << 16));
    fn scale(at: Ptr) -> Self::Floats = [f16::from_bits(word(at)).to_f32(); 8];
    fn signed_bytes(at: Ptr) -> Self::Words = at.read::<[i8; GROUP]>().map(i16::from);
    fn bits(at: Ptr, first: i16, count: i16, to: i16) -> Self::Words =
        at.read::<[u8; GROUP]>().map(|byte| (i16::from(byte) >> first & ((1 << count) - 1)) << to);
    fn nibbles(at: Ptr) -> Self::Words = each(|i| (at.skip(i % 16).read::<u8>() >> (i / 16 * 4) & 15).into());
    fn clear_bits(at: Ptr) -> Self::Words = each(|i| (u32::from_le_bytes(at.read()) >> i & 1) as i16 * 16 - 16);
    fn halves(x: [i16; 2]) -> Self::Words = each(|i| x[i / 16]);
    fn plus(a: Self::Words, b: Self::Words) -> Self::Words = each(|i| a[i] + b[i]);
    fn times(a: Self::Words, b: Self::Words) -> Self::Words = each(|i| a[i] * b[i]);
    fn floats(x: Self::Words, part: usize) -> Self::Floats = each(|i| x[8 * part + i].into());
    fn dot(x: Self::Words, at: Ptr) -> Self::Floats = {
        let (other, term) = (at.read::<Self::Words>(), |i: usize, other: i16| i32::from(x[i]) * i32::from(other));
        each(|i| (0..4).map(|part| term(8 * part + i, other[8 * part + i])).sum::<i32>() as f32)
    };
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use super::{Lanes, Ptr, word};

    /// With FMA and F16C.
    pub struct Avx2;

    macro_rules! both {
        (|$i:ident| $half:expr) => {
            [
                {
                    let $i = 0;
                    $half
                },
                {
                    let $i = 1;
                    $half
                },
            ]
        };
    }

    /// Hides where `x` comes from. The compiler would do the next steps on bytes, and widen each result.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn opaque(mut x: __m256i) -> __m256i {
        // SAFETY: it has no instruction.
        unsafe {
            std::arch::asm!("/* {} */", inout(ymm_reg) x, options(pure, nomem, nostack, preserves_flags))
        };
        x
    }

    /// The same.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn opaque_wide(mut x: __m512i) -> __m512i {
        // SAFETY: it has no instruction.
        unsafe {
            std::arch::asm!("/* {} */", inout(zmm_reg) x, options(pure, nomem, nostack, preserves_flags))
        };
        x
    }

    lanes! {
        Avx2, [__m256i; 2], __m256;
        fn splat(x: f32) -> Self::Floats = _mm256_set1_ps(x);
        fn load(at: Ptr) -> Self::Floats = _mm256_loadu_ps(at.cast());
        fn store(at: Ptr, x: Self::Floats) = _mm256_storeu_ps(at.cast(), x);
        fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_add_ps(a, b);
        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_mul_ps(a, b);
        fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats = _mm256_fmadd_ps(a, b, c);
        fn sum(x: Self::Floats) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn f16s(at: Ptr) -> Self::Floats = _mm256_cvtph_ps(_mm_loadu_si128(at.cast()));
        fn bf16s(at: Ptr) -> Self::Floats = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()))));
        fn scale(at: Ptr) -> Self::Floats = _mm256_cvtph_ps(_mm_set1_epi16(word(at) as i16));
        fn signed_bytes(at: Ptr) -> Self::Words = both!(|i| _mm256_cvtepi8_epi16(_mm_loadu_si128(at.skip(16 * i).cast())));
        fn bits(at: Ptr, first: i16, count: i16, to: i16) -> Self::Words = both!(|i| {
            let all = opaque(_mm256_cvtepu8_epi16(_mm_loadu_si128(at.skip(16 * i).cast())));
            let by = _mm_cvtsi32_si128((to - first).abs().into());
            let moved = if to > first { _mm256_sll_epi16(all, by) } else { _mm256_srl_epi16(all, by) };
            if first + count == 8 && to == 0 { moved } else { _mm256_and_si256(moved, _mm256_set1_epi16(((1 << count) - 1) << to)) }
        });
        fn nibbles(at: Ptr) -> Self::Words = {
            let all = opaque(_mm256_cvtepu8_epi16(_mm_loadu_si128(at.cast())));
            [_mm256_and_si256(all, _mm256_set1_epi16(15)), _mm256_srli_epi16::<4>(all)]
        };
        fn clear_bits(at: Ptr) -> Self::Words = both!(|i| {
            let own = _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, i16::MIN);
            let set = _mm256_and_si256(_mm256_set1_epi16(word(at.skip(2 * i)) as i16), own);
            _mm256_slli_epi16::<4>(opaque(_mm256_cmpeq_epi16(set, _mm256_setzero_si256())))
        });
        fn halves(x: [i16; 2]) -> Self::Words = both!(|i| _mm256_set1_epi16(x[i]));
        fn plus(a: Self::Words, b: Self::Words) -> Self::Words = both!(|i| _mm256_add_epi16(a[i], b[i]));
        fn times(a: Self::Words, b: Self::Words) -> Self::Words = both!(|i| _mm256_mullo_epi16(a[i], b[i]));
        fn floats(x: Self::Words, part: usize) -> Self::Floats =
            _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(std::mem::transmute::<Self::Words, [__m128i; 4]>(x)[part]));
        fn dot(x: Self::Words, at: Ptr) -> Self::Floats = {
            let [low, high] = both!(|i| _mm256_madd_epi16(x[i], _mm256_loadu_si256(at.skip(32 * i).cast())));
            _mm256_cvtepi32_ps(_mm256_add_epi32(low, high))
        };
    }

    pub struct Avx512;

    lanes! {
        Avx512, __m512i, __m512;
        fn splat(x: f32) -> Self::Floats = _mm512_set1_ps(x);
        fn load(at: Ptr) -> Self::Floats = _mm512_loadu_ps(at.cast());
        fn store(at: Ptr, x: Self::Floats) = _mm512_storeu_ps(at.cast(), x);
        fn add(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm512_add_ps(a, b);
        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm512_mul_ps(a, b);
        fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats = _mm512_fmadd_ps(a, b, c);
        fn sum(x: Self::Floats) -> f32 = _mm512_reduce_add_ps(x);
        fn f16s(at: Ptr) -> Self::Floats = _mm512_cvtph_ps(_mm256_loadu_si256(at.cast()));
        fn bf16s(at: Ptr) -> Self::Floats = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()))));
        fn scale(at: Ptr) -> Self::Floats = _mm512_cvtph_ps(_mm256_set1_epi16(word(at) as i16));
        fn signed_bytes(at: Ptr) -> Self::Words = _mm512_cvtepi8_epi16(_mm256_loadu_si256(at.cast()));
        fn bits(at: Ptr, first: i16, count: i16, to: i16) -> Self::Words = {
            let all = opaque_wide(_mm512_cvtepu8_epi16(_mm256_loadu_si256(at.cast())));
            let by = _mm_cvtsi32_si128((to - first).abs().into());
            let moved = if to > first { _mm512_sll_epi16(all, by) } else { _mm512_srl_epi16(all, by) };
            if first + count == 8 && to == 0 { moved } else { _mm512_and_si512(moved, _mm512_set1_epi16(((1 << count) - 1) << to)) }
        };
        fn nibbles(at: Ptr) -> Self::Words = {
            let twice = opaque_wide(_mm512_cvtepu8_epi16(opaque(_mm256_broadcastsi128_si256(_mm_loadu_si128(at.cast())))));
            _mm512_and_si512(_mm512_srlv_epi16(twice, Self::halves([0, 4])), _mm512_set1_epi16(15))
        };
        fn clear_bits(at: Ptr) -> Self::Words = _mm512_mask_mov_epi16(_mm512_set1_epi16(-16), u32::from_le_bytes(at.read()), _mm512_setzero_si512());
        fn halves(x: [i16; 2]) -> Self::Words = _mm512_mask_set1_epi16(_mm512_set1_epi16(x[0]), 0xffff_0000, x[1]);
        fn plus(a: Self::Words, b: Self::Words) -> Self::Words = _mm512_add_epi16(a, b);
        fn times(a: Self::Words, b: Self::Words) -> Self::Words = _mm512_mullo_epi16(a, b);
        fn floats(x: Self::Words, part: usize) -> Self::Floats =
            _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(std::mem::transmute::<Self::Words, [__m256i; 2]>(x)[part]));
        fn dot(x: Self::Words, at: Ptr) -> Self::Floats = _mm512_cvtepi32_ps(_mm512_madd_epi16(x, _mm512_loadu_si512(at.cast())));
    }
}
