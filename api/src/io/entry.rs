//! One stored array of any format, and the way from its bytes to a tensor and back.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;

use bytemuck::checked;
use cantus_runtime::{bail, checked_len, ensure, error, host_vec, with_element};
use flate2::bufread::DeflateDecoder;

use super::failure::decoding;
use super::float8::Float8;
use super::source::{Source, in_chunks};
use crate::{BlockFormat, DType, Data, Device, Element, Result, Tensor};

/// What a header says of an array.
#[derive(Clone)]
pub(super) struct Description {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    pub column_major: bool,
}

impl Description {
    /// Little-endian and row-major.
    pub fn of(dtype: DType, shape: Vec<usize>) -> Self {
        Self { dtype, shape, big_endian: false, column_major: false }
    }

    pub fn bytes(&self) -> Result<usize> {
        let len = checked_len(&self.shape).map_err(|cause| error!(Format, "{cause}"))?;
        len.checked_mul(self.dtype.size()).ok_or_else(|| error!(Format, "it is too large"))
    }

    /// Fails unless the array takes exactly `present` bytes.
    pub fn check_bytes(&self, present: u64) -> Result<()> {
        let (Self { dtype, shape, .. }, needed) = (self, self.bytes()?);
        ensure!(
            needed as u64 == present,
            Format,
            "{dtype}{shape:?} takes {needed} bytes, but there are {present}"
        );
        Ok(())
    }

    /// Decodes whole elements at any alignment. `values` has room for them.
    fn append<T: Element>(&self, bytes: &[u8], values: &mut Vec<T>) {
        let elements = bytes.chunks_exact(size_of::<T>());
        if self.dtype == DType::Bool {
            // Any byte but zero is true, as in NumPy.
            values
                .extend(bytes.iter().map(|&byte| checked::pod_read_unaligned::<T>(&[byte.min(1)])));
        } else if self.big_endian != cfg!(target_endian = "big") {
            values.extend(elements.map(|element| {
                let swapped = &mut [0; 16][..size_of::<T>()];
                swapped.copy_from_slice(element);
                swap_bytes(swapped, T::DTYPE);
                checked::pod_read_unaligned::<T>(swapped)
            }));
        } else if let Ok(aligned) = checked::try_cast_slice(bytes) {
            values.extend_from_slice(aligned);
        } else {
            values.extend(elements.map(checked::pod_read_unaligned::<T>));
        }
    }
}

/// How a member of a zip file is stored.
#[derive(Clone, Copy)]
pub(super) struct Zipped {
    pub deflated: bool,
    pub crc32: u32,
}

/// How stored bytes become the described values.
#[derive(Clone)]
pub(super) enum Encoding {
    Plain,
    Float8(Float8),
    Blocks(BlockFormat),
    /// It has its own way to its bytes.
    Pickled(pytorch_reader::Tensor),
}

/// An array whose description agrees with the size that its file gives it.
#[derive(Clone)]
pub(super) struct Entry {
    pub description: Description,
    /// Its bytes in the file, which are known to be there.
    pub range: Range<u64>,
    /// How many of them, once inflated, come before the elements.
    pub header: usize,
    pub zipped: Option<Zipped>,
    pub encoding: Encoding,
}

impl Entry {
    pub fn plain(description: Description, range: Range<u64>) -> Self {
        Self { description, range, header: 0, zipped: None, encoding: Encoding::Plain }
    }

    pub fn format(&self) -> Option<BlockFormat> {
        if let Encoding::Blocks(format) = self.encoding { Some(format) } else { None }
    }

    /// The entry for its bytes, as blocks.
    pub fn as_blocks(&self) -> Result<Self> {
        let Description { dtype, shape, big_endian, column_major } = &self.description;
        let (format, encoding) = match (&self.encoding, dtype) {
            (Encoding::Blocks(format), _) => (*format, Encoding::Plain),
            (own @ (Encoding::Plain | Encoding::Pickled(_)), DType::F16 | DType::BF16)
                if !big_endian && !column_major =>
            {
                (
                    if *dtype == DType::F16 { BlockFormat::F16 } else { BlockFormat::BF16 },
                    own.clone(),
                )
            }
            _ => bail!(DType, "it is neither quantised nor stored in a half type"),
        };
        let (&len, rows) = shape.split_last().unwrap_or((&1, &[]));
        ensure!(
            len.is_multiple_of(format.values()),
            Format,
            "{len} values make no blocks of {format}"
        );
        let description =
            Description::of(DType::U8, [rows, &[len / format.values(), format.bytes()]].concat());
        Ok(Self { description, encoding, ..self.clone() })
    }

    /// Copies it from `file` to `device`, and waits until it is there.
    pub fn tensor(&self, file: &Source, device: &Device) -> Result<Tensor> {
        let Description { dtype, shape, column_major, .. } = &self.description;
        if !device.0.has_data() {
            return Ok(Tensor::zeros(shape, (device, *dtype)));
        }
        if self.format().is_some() {
            let values = self.as_blocks()?.tensor(file, device)?.dequantize(*dtype);
            return values.wait().map(|()| values);
        }
        // The device would notice only after the host had filled its memory.
        let (bytes, memory) = (self.description.bytes()?, device.memory());
        ensure!(
            bytes <= memory.limit,
            OutOfMemory,
            "out of memory: {bytes} bytes are needed, and {device} has a limit of {}",
            memory.limit
        );
        let mut stored = shape.clone();
        if *column_major {
            stored.reverse();
        }
        let mut tensor =
            with_element!(*dtype, T => Tensor::from_vec(self.values::<T>(file)?, stored, device));
        if *column_major {
            tensor = tensor.permute((0..shape.len()).rev().collect::<Vec<_>>()).contiguous();
        }
        tensor.wait().map(|()| tensor)
    }

    fn values<T: Element>(&self, file: &Source) -> Result<Vec<T>> {
        let bytes = self.description.bytes()?;
        host_vec(bytes / size_of::<T>(), |values| {
            self.decode(file, bytes, &mut |chunk| self.description.append(chunk, values))
        })
    }

    /// Gives `append` the `bytes` of its elements.
    fn decode(&self, file: &Source, bytes: usize, append: &mut dyn FnMut(&[u8])) -> Result<()> {
        match &self.encoding {
            Encoding::Pickled(tensor) => {
                let all = tensor.read().map_err(|cause| decoding(cause, "its data is damaged"))?;
                ensure!(all.len() == bytes, Format, "its data is damaged");
                append(&all);
            }
            Encoding::Float8(kind) => {
                let table = kind.table().map(|value| value.to_le_bytes());
                self.stream(file, bytes as u64 / 2, &mut |chunk| {
                    append(
                        Vec::from_iter(chunk.iter().map(|&byte| table[usize::from(byte)]))
                            .as_flattened(),
                    )
                })?;
            }
            Encoding::Plain | Encoding::Blocks(_) => self.stream(file, bytes as u64, append)?,
        }
        file.check_unchanged()
    }

    /// Shows its `len` bytes of elements to `visit`, and then checks what a zip file states of them.
    fn stream(&self, file: &Source, len: u64, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let stored = file.reader(self.range.clone());
        let (mut stream, problem): (Box<dyn Read>, _) = match self.zipped {
            Some(Zipped { deflated: true, .. }) => {
                (Box::new(DeflateDecoder::new(stored)), "its compressed data is damaged")
            }
            _ => (Box::new(stored), "its data is damaged"),
        };
        let (damaged, mut hasher) = (|cause| decoding(cause, problem), crc32fast::Hasher::new());
        in_chunks(&mut stream, self.header as u64, |chunk| hasher.update(chunk))
            .map_err(damaged)?;
        let Some(Zipped { crc32, .. }) = self.zipped else {
            return in_chunks(stream, len, visit).map_err(damaged);
        };
        in_chunks(&mut stream, len, |chunk| {
            hasher.update(chunk);
            visit(chunk);
        })
        .map_err(damaged)?;
        let ended = stream.read(&mut [0]).map_err(damaged)? == 0;
        ensure!(ended, Format, "it inflates to more than its stated size");
        ensure!(hasher.finalize() == crc32, Format, "{problem}: the checksum does not match");
        Ok(())
    }
}

fn swap_bytes(bytes: &mut [u8], dtype: DType) {
    bytes.chunks_exact_mut(dtype.to_real().size()).for_each(<[u8]>::reverse);
}

/// The bytes of `data` as every file that Cantus writes holds them.
pub(super) fn little_endian(data: &Data) -> Cow<'_, [u8]> {
    let mut bytes = Cow::Borrowed(data.as_bytes());
    if cfg!(target_endian = "big") {
        swap_bytes(bytes.to_mut(), data.dtype());
    }
    bytes
}
