//! Picks the instruction set at run time.
//!
//! Loops are plain Rust, compiled twice on x86-64: for the baseline, and for AVX2 with FMA. Elsewhere
//! the baseline has vectors already. Both copies do the same arithmetic, so they give the same bits.
//! Matrix products are the exception: each instruction set sums them in its own order.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::strided::Ptr;

static PORTABLE: AtomicBool = AtomicBool::new(false);

/// Makes this crate's own loops ignore the processor's extensions, so that tests reach both copies.
pub fn force_portable(portable: bool) {
    PORTABLE.store(portable, Ordering::Relaxed);
}

/// Proof that AVX2 and FMA may be used.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2() -> Option<pulp::x86::V3> {
    pulp::x86::V3::try_new().filter(|_| !PORTABLE.load(Ordering::Relaxed))
}

/// Runs `body` with the best instructions. Only what is inlined into it gains, so the closure and all
/// that its loops call must be `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = avx2() {
        return simd.vectorize(body);
    }
    portable(body)
}

/// Kept out of line, so that the fast copy does not pay for this one's registers.
#[inline(never)]
fn portable<R>(body: impl FnOnce() -> R) -> R {
    body()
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
