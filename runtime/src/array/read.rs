//! Bringing values to the caller, by blocking or by awaiting on any executor.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::{
    Array, Buffer, DType, Element, Error, Result, Scalar, elements, ensure, host_vec, waiting,
    with_element,
};

/// A read in progress. Await it on any executor, or call [`wait`](Self::wait). Dropping it cancels
/// nothing and loses nothing.
#[must_use = "a read gives its values only when awaited or waited for"]
pub struct Reading(Result<Array>);

/// A read that gives `error`. It is no method, since users of `cantus` could call that.
pub fn failed_reading(error: Error) -> Reading {
    Reading(Err(error))
}

impl Reading {
    /// Starts to bring `array` to the host.
    #[doc(hidden)]
    pub fn start(array: Array) -> Result<Self> {
        array.on_host().map(|array| Self(Ok(array)))
    }

    /// Blocks until the values are there.
    pub fn wait(self) -> Result<Data> {
        let array = self.0?;
        waiting::wait_on(array.device(), &array.slot)?;
        Ok(Data(array))
    }
}

impl fmt::Debug for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(array) => write!(f, "Reading({}{:?})", array.dtype(), array.shape()),
            Err(error) => write!(f, "Reading(failed: {error})"),
        }
    }
}

impl Future for Reading {
    type Output = Result<Data>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Data>> {
        waiting::check_may_wait()?;
        let array = self.0.as_ref().map_err(Error::clone)?;
        array.slot.poll(context.waker()).map(|result| match result {
            Ok(_) => Ok(Data(array.clone())),
            Err(error) => Err(error.clone()),
        })
    }
}

/// A tensor's values on the host, in row-major order. For a CPU tensor it shares the buffer.
#[derive(Clone)]
pub struct Data(Array);

impl Data {
    /// The tensor's shape.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The tensor's dtype.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The values' bytes, in the machine's byte order.
    pub fn as_bytes(&self) -> &[u8] {
        let buffer = self.0.slot.get().and_then(|result| result.as_ref().ok());
        let all = buffer.and_then(|buffer| buffer.host_bytes());
        let all = all.expect("`Data` is made only from a filled slot in host memory");
        &all[self.0.layout().offset() * self.dtype().size()..][..self.0.bytes()]
    }

    /// The values, without a copy. Fails unless `T` is their type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        elements(self.as_bytes(), self.shape(), self.dtype()).as_slice()
    }

    /// A copy of the values. Fails unless `T` holds every value of the dtype exactly, as `f64` does those of `f32`
    /// and `i32`, but not those of `i64`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        check_holds(T::DTYPE, self.dtype())?;
        host_vec(self.0.layout().len(), |copy| {
            if T::DTYPE == self.dtype() {
                copy.extend_from_slice(self.as_slice()?);
                return Ok(());
            }
            with_element!(self.dtype(), Own => {
                // The loops that `check_holds` rules out are not compiled.
                assert!(const { size_of::<Own>() == 1 || size_of::<Own>() < size_of::<T>() });
                copy.extend(self.as_slice::<Own>()?.iter().map(|value| value.to_scalar().to::<T>()));
            });
            Ok(())
        })
    }

    /// [`to_vec`](Self::to_vec), without a copy if this is the last handle to values that were read from a GPU, or to
    /// memory that came as a `Vec<T>`: that of a CPU tensor which was made from one, or of a result which was written
    /// over such a tensor.
    ///
    /// Other results of the CPU lie in blocks that are aligned for its kernels, which a `Vec` cannot own.
    /// [`as_slice`](Self::as_slice) reads those in place.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        let len = self.as_slice::<T>().map(<[T]>::len).ok();
        len.and_then(|len| Buffer::claim_vec(&mut self.0.slot, len))
            .map_or_else(|| self.to_vec(), Ok)
    }

    /// The only value. Fails unless there is exactly one, and `T` is a type that [`to_vec`](Self::to_vec) takes.
    pub fn item<T: Element>(&self) -> Result<T> {
        check_holds(T::DTYPE, self.dtype())?;
        let only = self.get(0).filter(|_| self.0.layout().len() == 1);
        only.map(Scalar::to)
            .ok_or_else(|| crate::error!(Shape, "shape {:?} is not a single element", self.shape()))
    }

    /// The value at a row-major position, whatever the dtype.
    pub fn get(&self, position: usize) -> Option<Scalar> {
        let size = self.dtype().size();
        let bytes = self.as_bytes().get(position.checked_mul(size)?..)?.get(..size)?;
        let one = elements(bytes, &[], self.dtype());
        with_element!(self.dtype(), T => Some(one.as_slice::<T>().ok()?[0].to_scalar()))
    }
}

/// The binary digits of a value, without its sign and exponent.
fn digits(dtype: DType) -> u32 {
    match dtype.to_real() {
        DType::Bool => 1,
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        DType::F64 => f64::MANTISSA_DIGITS,
        int => 8 * int.size() as u32 - u32::from(!int.is_unsigned()),
    }
}

/// Fails unless every value of `own` is also one of `asked`.
fn check_holds(asked: DType, own: DType) -> Result<()> {
    let keeps_sign = !asked.is_unsigned() || own.is_unsigned() || own == DType::Bool;
    let keeps_range = (own, asked) != (DType::BF16, DType::F16);
    ensure!(
        asked.category() >= own.category()
            && digits(asked) >= digits(own)
            && keeps_sign
            && keeps_range,
        DType,
        "the elements are {own}, not all of whose values fit {asked}; convert with `.cast()`"
    );
    Ok(())
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Data({}{:?})", self.dtype(), self.shape())
    }
}
