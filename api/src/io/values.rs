//! A run's own numbers, lists, texts and tensors as parts of a checkpoint.

use cantus_runtime::{bail, ensure, error};

use super::{Restore, State, Stateful, listing};
use crate::maps::{map_of, try_map_of};
use crate::{Device, Element, Result, Tensor};

/// The name of a part's only tensor.
const VALUE: &str = "value";

/// The state of a part that is one tensor.
pub(crate) fn single(tensor: Tensor) -> Result<State> {
    Ok(map_of([(VALUE.to_owned(), tensor)]))
}

fn only(saved: &State) -> Result<&Tensor> {
    match saved.get(VALUE) {
        Some(tensor) if saved.len() == 1 => Ok(tensor),
        _ => {
            let names = listing::names(&Vec::from_iter(saved.keys()));
            bail!(Argument, "one tensor, {VALUE:?}, is expected, not {names}")
        }
    }
}

/// The elements of a [`single`] tensor, which must have `rank` axes.
pub(crate) fn elements<T: Element>(saved: &State, rank: usize) -> Result<Vec<T>> {
    let tensor = only(saved)?.valid()?;
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    ensure!(dtype == T::DTYPE, DType, "it is saved as {dtype}, not {}", T::DTYPE);
    let wanted = if rank == 0 { "one number" } else { "a list" };
    ensure!(shape.len() == rank, Shape, "it is saved with shape {shape:?}, not as {wanted}");
    tensor.to_vec()
}

fn assign<T>(place: &mut T, value: T) -> Result<Restore<'_>> {
    Ok(Box::new(move || *place = value))
}

/// `saved`, on the device of the tensor that it replaces.
fn beside(saved: &Tensor, old: Option<&Tensor>) -> Result<Tensor> {
    let device = old.and_then(|old| old.device().ok()).unwrap_or_else(|| Device::cpu(0));
    ensure!(device.0.has_data(), Device, "its tensor is on {device}, which holds no values");
    let moved = saved.to(&device);
    moved.wait().map(|()| moved)
}

/// Each type is saved as the element after it, which does not depend on the machine. The methods are inline so
/// that only the types in use are compiled.
macro_rules! numbers {
    ($($type:ty: $stored:ty),*) => {$(
        impl Stateful for $type {
            #[inline]
            fn state(&self) -> Result<State> {
                single(Tensor::from_vec(vec![*self as $stored], (), &Device::cpu(0)))
            }

            #[inline]
            fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
                assign(self, narrow(elements::<$stored>(saved, 0)?[0])?)
            }
        }

        impl Stateful for Vec<$type> {
            #[inline]
            fn state(&self) -> Result<State> {
                let values = self.iter().map(|&value| value as $stored).collect();
                single(Tensor::from_vec(values, self.len(), &Device::cpu(0)))
            }

            #[inline]
            fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
                let values = elements::<$stored>(saved, 1)?.into_iter().map(narrow);
                assign(self, values.collect::<Result<_>>()?)
            }
        }
    )*};
}

numbers!(bool: bool, f32: f32, f64: f64);
numbers!(u8: u8, u16: u16, u32: u32, u64: u64, usize: u64);
numbers!(i8: i8, i16: i16, i32: i32, i64: i64, isize: i64);

fn narrow<S: Element, T: TryFrom<S>>(stored: S) -> Result<T> {
    T::try_from(stored).map_err(|_| error!(Argument, "{stored:?} is too large for this machine"))
}

impl Stateful for String {
    fn state(&self) -> Result<State> {
        self.as_bytes().to_vec().state()
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        let text = Self::from_utf8(elements(saved, 1)?);
        assign(self, text.map_err(|cause| error!(Format, "it is not text: {cause}"))?)
    }
}

/// It takes the saved shape and dtype, and stays on its device.
impl Stateful for Tensor {
    fn state(&self) -> Result<State> {
        single(self.detach())
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        let value = beside(only(saved)?, Some(self))?;
        assign(self, value)
    }
}

/// It takes the saved names. A tensor goes to the device of the one that it replaces, or else the CPU.
impl Stateful for State {
    fn state(&self) -> Result<State> {
        Ok(map_of(self.iter().map(|(name, tensor)| (name.clone(), tensor.detach()))))
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        let moved =
            saved.iter().map(|(name, new)| Ok((name.clone(), beside(new, self.get(name))?)));
        let state = try_map_of(moved)?;
        assign(self, state)
    }
}

impl<T: Stateful + ?Sized> Stateful for Box<T> {
    fn state(&self) -> Result<State> {
        (**self).state()
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        (**self).prepare(saved)
    }
}
