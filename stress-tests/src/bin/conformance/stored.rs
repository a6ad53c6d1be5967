//! Tensors as a case stores them, and the two layouts in which they go to a device.

use anyhow::{Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use cantus::args::{Index, span};
use cantus::{DType, Device, Element, Scalar, Tensor, bf16, c64, c128, f16};
use serde::Deserialize;

/// Evaluates `$body` with `$T` as the Rust type of a dtype.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!(@arms $dtype, $T, $body, Bool bool, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8,
            I16 i16, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64, C64 c64, C128 c128)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $T = $type; $body })*
            other => bail!("the runner cannot decode {other}"),
        }
    };
}

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Packed,
    /// Every second element of each axis of a larger buffer, whose axes are in reverse order.
    Strided,
}

/// Row-major elements on the host. The bytes match the shape.
#[derive(Deserialize)]
#[serde(try_from = "Encoded")]
pub struct Stored {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Deserialize)]
struct Encoded {
    dtype: String,
    shape: Vec<usize>,
    data: String,
}

impl TryFrom<Encoded> for Stored {
    type Error = anyhow::Error;

    fn try_from(Encoded { dtype, shape, data }: Encoded) -> Result<Self> {
        let (dtype, bytes): (DType, _) = (dtype.parse()?, BASE64_STANDARD.decode(data)?);
        let size = shape.iter().try_fold(dtype.size(), |size, &len| size.checked_mul(len));
        ensure!(size == Some(bytes.len()), "{} bytes do not make {dtype}{shape:?}", bytes.len());
        Ok(Self { dtype, shape, bytes })
    }
}

impl Stored {
    pub fn scalars(&self) -> Result<Vec<Scalar>> {
        with_type!(self.dtype, T => Ok(self.elements::<T>()?.into_iter().map(Into::into).collect()))
    }

    pub fn upload(&self, layout: Layout, device: &Device) -> Result<Tensor> {
        let tensor = match layout {
            Layout::Packed => with_type!(self.dtype, T => {
                Tensor::from_vec(self.elements::<T>()?, &self.shape, device)
            }),
            Layout::Strided => {
                let buffer = self.spread().upload(Layout::Packed, device)?;
                let rank = buffer.rank()?;
                let odd = vec![Index::from(span(1, ..).step(2)); rank];
                buffer.at(&odd[..]).permute(Vec::from_iter((0..rank).rev())).select(0, 0)
            }
        };
        // A failed upload must not pass for the op's refusal.
        ensure!(tensor.shape()? == self.shape, "the upload has the wrong shape");
        Ok(tensor)
    }

    /// The buffer of the strided layout. An extra axis of length one gives even a scalar an offset.
    /// The gaps hold NaN or all ones, so that reading one shows in the result.
    fn spread(&self) -> Self {
        let size = self.dtype.size();
        let shape: Vec<usize> =
            self.shape.iter().rev().chain(&[1]).map(|len| 2 * len + 1).collect();
        let filler = if self.dtype == DType::Bool { 1 } else { u8::MAX };
        let mut bytes = vec![filler; shape.iter().product::<usize>() * size];
        for (mut rest, element) in self.bytes.chunks(size).enumerate() {
            let mut place = 0;
            for &len in self.shape.iter().rev().chain(&[1]) {
                place = place * (2 * len + 1) + 2 * (rest % len) + 1;
                rest /= len;
            }
            bytes[place * size..][..size].copy_from_slice(element);
        }
        Self { dtype: self.dtype, shape, bytes }
    }

    fn elements<T: Element>(&self) -> Result<Vec<T>> {
        let elements = self.bytes.chunks(size_of::<T>());
        let read = elements.map(bytemuck::checked::try_pod_read_unaligned);
        read.collect::<Result<_, _>>().map_err(|why| anyhow!("invalid {}: {why}", self.dtype))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_layouts_hold_the_same_values() -> Result<()> {
        for shape in [vec![], vec![0, 2], vec![2, 3, 4]] {
            let bytes: Vec<u8> = (0..shape.iter().product::<usize>() as u8).collect();
            let stored = Stored { dtype: DType::U8, shape, bytes };
            for layout in [Layout::Packed, Layout::Strided] {
                assert_eq!(stored.upload(layout, &Device::cpu(0))?.to_vec::<u8>()?, stored.bytes);
            }
        }
        Ok(())
    }
}
