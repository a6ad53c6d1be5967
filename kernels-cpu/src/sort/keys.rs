//! Turns elements into integers that order like them.

use std::hint::select_unpredictable;

use cantus_runtime::{bf16, f16};

use crate::simd::vectorized;
use crate::strided::Ptr;

/// A value with an unsigned key of its own width. All NaNs share the largest, and both zeros one.
pub trait Keyed: Copy {
    fn key(self) -> u64;
}

macro_rules! keyed {
    ($($type:ty),* => |$x:ident| $key:expr) => {$(
        impl Keyed for $type {
            #[inline(always)]
            fn key(self) -> u64 {
                let $x = self;
                $key
            }
        }
    )*};
}

keyed!(u8, u16, u32, u64 => |x| x as _);
keyed!(i8, i16, i32, i64 => |x| x.abs_diff(Self::MIN) as _);
keyed!(f16, bf16, f32, f64 => |x| {
    let (bits, sign) = (x.to_bits(), 1 << (8 * size_of::<Self>() - 1));
    let magnitude = bits & !sign;
    let key = select_unpredictable(bits == magnitude, sign + magnitude, sign - magnitude);
    select_unpredictable(magnitude > Self::INFINITY.to_bits(), sign | !sign, key) as _
});

/// Writes the keys, with the bits of `flip` changed, of elements `step` bytes apart. Returns whether any is
/// at most `bound`.
///
/// # Safety
/// They are live, and of `T`.
pub unsafe fn keys_at<T: Keyed>(
    at: Ptr,
    step: isize,
    [flip, bound]: [u64; 2],
    keys: &mut [u64],
) -> bool {
    vectorized(
        #[inline(always)]
        || {
            macro_rules! read {
                ($step:expr) => {
                    for (i, key) in keys.iter_mut().enumerate() {
                        // SAFETY: the caller's promise.
                        *key = unsafe { at.nth(i, $step).read::<T>() }.key() ^ flip;
                    }
                };
            }
            if step == size_of::<T>() as isize {
                read!(size_of::<T>() as isize)
            } else {
                read!(step)
            }
            bound == u64::MAX || keys.iter().fold(false, |any, &key| any | (key <= bound))
        },
    )
}

/// A key in the upper half, and a position in the lower.
pub trait Entry: Ord + Copy + Sync {
    fn new(key: u64, position: usize) -> Self;
    fn key(self) -> u64;
    fn position(self) -> i64;
}

impl Entry for u64 {
    fn new(key: u64, position: usize) -> Self {
        key << 32 | position as u64
    }

    fn key(self) -> u64 {
        self >> 32
    }

    fn position(self) -> i64 {
        (self as u32).into()
    }
}

impl Entry for u128 {
    fn new(key: u64, position: usize) -> Self {
        u128::from(key) << 64 | position as u128
    }

    fn key(self) -> u64 {
        (self >> 64) as u64
    }

    fn position(self) -> i64 {
        self as i64
    }
}
