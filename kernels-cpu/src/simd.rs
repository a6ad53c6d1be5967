//! Picks the instruction set at run time.
//!
//! Loops are plain Rust, compiled on x86-64 for the baseline and for AVX2 with FMA, and those that are bound
//! by arithmetic for AVX-512 too. Elsewhere the baseline has vectors already. All copies do the same
//! arithmetic, so they give the same bits. Matrix products are the exception: each instruction set sums
//! them in its own order.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use crate::strided::Ptr;

/// The copies of a loop, from the narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instructions {
    /// What every processor of the architecture has.
    Portable,
    /// AVX2 and FMA.
    Avx2,
    /// AVX-512.
    Avx512,
}

/// The widest [`Instructions`] that the processor has and that are allowed. Hundreds of loops ask, so it is one load.
static WIDEST: AtomicU8 = AtomicU8::new(UNKNOWN);
const UNKNOWN: u8 = u8::MAX;

fn detect() -> u8 {
    let own = cfg_select! {
        target_arch = "x86_64" => {
            match pulp::x86::V3::is_available() && is_x86_feature_detected!("f16c") {
                true if pulp::x86::V4::is_available() => Instructions::Avx512,
                true => Instructions::Avx2,
                false => Instructions::Portable,
            }
        }
        _ => Instructions::Portable,
    };
    own as u8
}

#[cold]
fn settle() -> u8 {
    let own = detect();
    WIDEST.fetch_min(own, Ordering::Relaxed).min(own)
}

/// Makes this crate's own loops ignore wider instructions, so that tests reach every copy.
pub fn limit_instructions(widest: Instructions) {
    WIDEST.store(detect().min(widest as u8), Ordering::Relaxed);
}

/// The widest that may be used. Most processors with AVX-512 also have a second cache of 1 MiB or more.
#[inline(always)]
pub fn instructions() -> Instructions {
    let known = WIDEST.load(Ordering::Relaxed);
    match if known == UNKNOWN { settle() } else { known } {
        0 => Instructions::Portable,
        1 => Instructions::Avx2,
        _ => Instructions::Avx512,
    }
}

/// Proof that AVX2, FMA and F16C may be used.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2() -> Option<pulp::x86::V3> {
    // SAFETY: `detect` has found them.
    (instructions() != Instructions::Portable).then(|| unsafe { pulp::x86::V3::new_unchecked() })
}

/// Proof that AVX-512 may be used.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn avx512() -> Option<pulp::x86::V4> {
    // SAFETY: `detect` has found it.
    (instructions() == Instructions::Avx512).then(|| unsafe { pulp::x86::V4::new_unchecked() })
}

static IS_INTEL: LazyLock<AtomicBool> = LazyLock::new(|| {
    AtomicBool::new(cfg_select! {
        target_arch = "x86_64" => std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu",
        _ => false,
    })
});

/// Whether Intel made the processor.
pub fn is_intel() -> bool {
    IS_INTEL.load(Ordering::Relaxed)
}

/// Lets a test reach the paths for Intel's processors, or for others, while it runs no product of tiny
/// numbers.
pub fn assume_intel(is_intel: bool) {
    IS_INTEL.store(is_intel, Ordering::Relaxed);
}

/// Runs `body` with up to AVX2. Only what is inlined into it gains, so the closure and all
/// that its loops call must be `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = avx2() {
        return simd.vectorize(body);
    }
    portable(body)
}

/// [`vectorized`], with up to AVX-512 if `T` has the size of `f32`. Other types would not repay compiling
/// one more copy.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(clippy::extra_unused_type_parameters))]
pub fn widest<T, R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<T>() == 4 }
        && let Some(simd) = avx512()
    {
        return simd.vectorize(body);
    }
    vectorized(body)
}

/// Runs code that names its vectors, with AVX-512 or AVX2, or returns `None` without them.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn with_wide_vectors<T: pulp::WithSimd>(body: T) -> Option<T::Output> {
    #[cfg(target_arch = "x86_64")]
    match (avx512(), avx2()) {
        (Some(simd), _) => return Some(pulp::Simd::vectorize(simd, body)),
        (_, Some(simd)) => return Some(pulp::Simd::vectorize(simd, body)),
        _ => {}
    }
    None
}

/// Kept out of line, so that the fast copy does not pay for this one's registers.
#[inline(never)]
fn portable<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Whether memory serves one prefetched stream faster than several, as on AMD's Zen 5. On Zen 3 it is the reverse.
pub fn prefers_one_stream() -> bool {
    instructions() == Instructions::Avx512 && !is_intel()
}

/// Asks for the cache line of `at`, where the processor can be asked.
#[inline(always)]
pub fn prefetch(at: Ptr) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address is harmless, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(at.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = at;
}

/// Keeps the loop vectoriser from transposing chunks that are vectors already.
#[inline(always)]
pub fn keep_shape() {
    std::hint::black_box(());
}

/// Evaluates `$body` on chunks of `0..$len`. Each begins at `$start`, and its length `$W` is a
/// constant: the first of `$width` that fits. If the last of those is one, they cover it.
macro_rules! in_chunks {
    ($len:expr, [$($width:expr),*], |$start:ident, $W:ident| $body:expr) => {{
        let (len, mut $start) = ($len, 0usize);
        $({
            const $W: usize = $width;
            while len - $start >= $W {
                $body;
                $start += $W;
                $crate::simd::keep_shape();
            }
        })*
    }};
}

pub(crate) use in_chunks;
