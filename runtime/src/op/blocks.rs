//! The formats of quantised weights. They are GGUF's, and all numbers in them are little-endian.

use std::fmt;

use crate::{DType, Result, bail};

/// How a run of weights is packed into a block of bytes.
///
/// Quantised values are a `u8` tensor of `[.., blocks, bytes]`. No two formats have blocks of the same size, so
/// its shape tells the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum BlockFormat {
    /// 32 values of 8 bits with a scale, in 34 bytes.
    Q8_0,
    /// 32 values of 4 bits with a scale, in 18 bytes.
    Q4_0,
    /// 32 values of 4 bits with a scale and an offset, in 20 bytes.
    Q4_1,
    /// 32 values of 5 bits with a scale, in 22 bytes.
    Q5_0,
    /// 32 values of 5 bits with a scale and an offset, in 24 bytes.
    Q5_1,
    /// 256 values of 4 bits with a scale and an offset for every 32, in 144 bytes.
    Q4_K,
    /// 256 values of 5 bits with a scale and an offset for every 32, in 176 bytes.
    Q5_K,
    /// 256 values of 6 bits with a scale for every 16, in 210 bytes.
    Q6_K,
    /// 32 values of `f16`, for computing in `f32` with weights that stay half as large.
    F16,
    /// 64 values of `bf16`, for the same.
    BF16,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: &[Self] = {
        use BlockFormat::*;
        &[Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, F16, BF16]
    };

    /// How many values a block holds.
    #[inline]
    pub const fn values(self) -> usize {
        match self {
            Self::Q4_K | Self::Q5_K | Self::Q6_K => 256,
            Self::BF16 => 64,
            _ => 32,
        }
    }

    /// How many bytes a block takes.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
            Self::F16 => 64,
            Self::BF16 => 128,
        }
    }

    /// The format of blocks with this dtype and shape, and the shape of their values.
    pub fn of(dtype: DType, shape: &[usize]) -> Result<(Self, Vec<usize>)> {
        if let (DType::U8, [leading @ .., blocks, bytes]) = (dtype, shape)
            && let Some(&format) = Self::ALL.iter().find(|format| format.bytes() == *bytes)
        {
            return Ok((format, [leading, &[blocks.saturating_mul(format.values())]].concat()));
        }
        bail!(
            Argument,
            "quantised blocks are u8[.., blocks, bytes of a format], not {dtype}{shape:?}"
        )
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
