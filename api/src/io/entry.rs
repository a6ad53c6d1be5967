//! One stored array of any format, and the way from its bytes to a tensor and back.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;

use bytemuck::checked;
use cantus_runtime::{checked_len, ensure, error, prefer_huge_pages, with_element};
use flate2::bufread::DeflateDecoder;

use crate::{DType, Data, Device, Element, Result, Tensor};

/// Bytes that are inflated at a time: a multiple of every element's size.
const CHUNK: usize = 1 << 16;

/// What a header says of an array.
#[derive(Clone)]
pub(super) struct Description {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    pub column_major: bool,
}

impl Description {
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

/// An array whose description agrees with the size that its file gives it.
#[derive(Clone)]
pub(super) struct Entry {
    pub description: Description,
    /// Its bytes in the file, which are known to be there.
    pub range: Range<usize>,
    /// How many of them, once inflated, come before the elements.
    pub header: usize,
    pub zipped: Option<Zipped>,
}

impl Entry {
    /// Copies it from `file` to `device`, and waits until it is there.
    pub fn tensor(&self, file: &[u8], device: &Device) -> Result<Tensor> {
        let Description { dtype, shape, column_major, .. } = &self.description;
        if !device.0.has_data() {
            return Ok(Tensor::zeros(shape, (device, *dtype)));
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
        let bytes = &file[self.range.clone()];
        let mut tensor =
            with_element!(*dtype, T => Tensor::from_vec(self.values::<T>(bytes)?, stored, device));
        if *column_major {
            tensor = tensor.permute((0..shape.len()).rev().collect::<Vec<_>>()).contiguous();
        }
        tensor.wait().map(|()| tensor)
    }

    fn values<T: Element>(&self, bytes: &[u8]) -> Result<Vec<T>> {
        match self.zipped {
            Some(Zipped { deflated: true, crc32 }) => return self.inflate(bytes, crc32),
            Some(Zipped { crc32, .. }) => check_crc(crc32fast::hash(bytes), crc32)?,
            None => {}
        }
        let (bytes, mut values) = (&bytes[self.header..], Vec::new());
        reserve(&mut values, bytes.len() / size_of::<T>())?;
        prefer_huge_pages(values.spare_capacity_mut());
        self.description.append(bytes, &mut values);
        Ok(values)
    }

    /// Memory grows with the data that really comes, never with the size that the file claims.
    fn inflate<T: Element>(&self, bytes: &[u8], crc32: u32) -> Result<Vec<T>> {
        let damaged = |cause| error!(Format, "its compressed data is damaged: {cause}");
        let (mut stream, mut hasher) = (DeflateDecoder::new(bytes), crc32fast::Hasher::new());
        let (mut chunk, mut values) = (vec![0; self.header], Vec::new());
        stream.read_exact(&mut chunk).map_err(damaged)?;
        hasher.update(&chunk);
        let total = self.description.bytes()? / size_of::<T>();
        while values.len() < total {
            let left = total - values.len();
            let count = left.min(CHUNK / size_of::<T>());
            chunk.resize(count * size_of::<T>(), 0);
            stream.read_exact(&mut chunk).map_err(damaged)?;
            hasher.update(&chunk);
            if values.capacity() - values.len() < count {
                let more = values.len().clamp(count, left);
                reserve(&mut values, more)?;
            }
            self.description.append(&chunk, &mut values);
        }
        let ended = stream.read(&mut [0]).map_err(damaged)? == 0;
        ensure!(ended, Format, "it inflates to more than its stated size");
        check_crc(hasher.finalize(), crc32).map(|()| values)
    }
}

fn check_crc(found: u32, stated: u32) -> Result<()> {
    ensure!(found == stated, Format, "its data is damaged: the checksum does not match");
    Ok(())
}

fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    let exhausted = |_| error!(OutOfMemory, "out of host memory for {more} elements");
    values.try_reserve_exact(more).map_err(exhausted)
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
