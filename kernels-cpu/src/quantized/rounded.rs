//! Rows as 16-bit integers with a scale for each group, so that they meet quantised weights as integers.

use super::lanes::GROUP;
use crate::simd::vectorized;

/// The largest word. Each can be written as 256 times a signed byte, plus another.
const LARGEST: f32 = 127.0 * 256.0;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Rounded {
    pub words: [i16; GROUP],
    pub scale: f32,
    /// Of the values as they were.
    pub sum: f32,
    /// Zero, unless the words are arranged for pairs of rows.
    pub excess: [i32; 4],
}

/// A group that is not finite gets a scale of NaN.
pub fn round(values: &[f32], groups: &mut [Rounded]) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    vectorized(
        #[inline(always)]
        || {
            for (values, group) in values.as_chunks::<GROUP>().0.iter().zip(groups) {
                // As bits, NaN is the largest.
                let peak =
                    f32::from_bits(values.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
                let scale = if peak.is_finite() {
                    (peak / LARGEST).max(f32::MIN_POSITIVE)
                } else {
                    f32::NAN
                };
                let lanes: [f32; 8] = std::array::from_fn(|i| {
                    values[i] + values[8 + i] + (values[16 + i] + values[24 + i])
                });
                let words =
                    std::array::from_fn(|i| (values[i] * scale.recip() + ROUNDER).to_bits() as i16);
                *group = Rounded { words, scale, sum: lanes.iter().sum(), excess: [0; 4] };
            }
        },
    );
}
