//! The random bits that every device draws alike.

use std::array::from_fn;

use crate::simd::{keep_shape, widest};

/// How many blocks are computed side by side.
pub const BATCH: usize = 32;

/// Philox4x32-10 of the blocks from `first` on, as four rows of words.
pub fn philox(first: u64, stream: u64, key: u64) -> [[u32; BATCH]; 4] {
    const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
    const KEY_STEPS: [u64; 2] = [0x9E37_79B9, 0xBB67_AE85];
    widest::<u32, _>(
        #[inline(always)]
        || {
            // Each word is the low half of a wide lane, which its product fills with no shuffle.
            let mut a: [u64; BATCH] = from_fn(|i| first + i as u64);
            let mut b: [u64; BATCH] = from_fn(|i| (first + i as u64) >> 32);
            let (mut c, mut d) = ([stream; BATCH], [stream >> 32; BATCH]);
            let mut key = [key, key >> 32];
            for _ in 0..10 {
                for i in 0..BATCH {
                    let p = MULTIPLIERS[0] * u64::from(a[i] as u32);
                    let q = MULTIPLIERS[1] * u64::from(c[i] as u32);
                    (a[i], b[i]) = (q >> 32 ^ b[i] ^ key[0], q);
                    (c[i], d[i]) = (p >> 32 ^ d[i] ^ key[1], p);
                }
                key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
                keep_shape();
            }
            let mut words = [[0; BATCH]; 4];
            for i in 0..BATCH {
                [words[0][i], words[1][i], words[2][i], words[3][i]] =
                    [a[i] as u32, b[i] as u32, c[i] as u32, d[i] as u32];
            }
            words
        },
    )
}

/// The leading `digits` of a word, as a number from zero up to one.
#[inline(always)]
pub fn fraction(word: u32, digits: u32) -> f32 {
    (word >> (32 - digits)) as i32 as f32 / (1 << digits) as f32
}
