//! Rust data that can become a tensor.

use cantus_runtime::{Shape, checked_len, ensure, host_vec};

use super::sealed::Sealed;
use crate::{Element, Result, bf16, c64, c128, f16};

/// A number, or arrays, slices and `Vec`s of numbers nested to any depth.
pub trait Nested: Sized + Sealed {
    /// The numbers' type, which decides the dtype.
    type Element: Element;

    /// Appends the lengths along the first items. With no item to look at, only arrays know theirs.
    #[doc(hidden)]
    fn measure(first: Option<&Self>, shape: &mut Shape);

    #[doc(hidden)]
    fn append_to(&self, flat: &mut Vec<Self::Element>, shape: &[usize]) -> Result<()>;

    #[doc(hidden)]
    fn into_flat(self, shape: &[usize]) -> Result<Vec<Self::Element>> {
        // Rows may be borrowed many times over, so the whole can be far larger than its source.
        host_vec(checked_len(shape)?, |flat| self.append_to(flat, shape))
    }

    /// Lets a `Vec` of numbers pass without a copy.
    #[doc(hidden)]
    fn flatten_vec(items: Vec<Self>, shape: &[usize]) -> Result<Vec<Self::Element>> {
        items.as_slice().into_flat(shape)
    }

    #[doc(hidden)]
    fn append_all(items: &[Self], flat: &mut Vec<Self::Element>, shape: &[usize]) -> Result<()> {
        items.iter().try_for_each(|item| item.append_to(flat, shape))
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Nested for $type {
            type Element = Self;

            fn measure(_: Option<&Self>, _: &mut Shape) {}

            fn append_to(&self, flat: &mut Vec<Self>, _: &[usize]) -> Result<()> {
                flat.push(*self);
                Ok(())
            }

            fn flatten_vec(items: Vec<Self>, _: &[usize]) -> Result<Vec<Self>> {
                Ok(items)
            }

            fn append_all(items: &[Self], flat: &mut Vec<Self>, _: &[usize]) -> Result<()> {
                flat.extend_from_slice(items);
                Ok(())
            }
        }
    )*};
}

numbers!(bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64, c64, c128);

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty, $fixed_len:expr, { $($more:tt)* })*) => {$(
        impl<T: Nested, $($generics)*> Nested for $type {
            type Element = T::Element;

            fn measure(first: Option<&Self>, shape: &mut Shape) {
                shape.push(first.map_or($fixed_len, |items| items.len()));
                T::measure(first.and_then(|items| items.first()), shape);
            }

            fn append_to(&self, flat: &mut Vec<T::Element>, shape: &[usize]) -> Result<()> {
                let (own, first) = (self.len(), shape[0]);
                ensure!(own == first, Shape, "ragged rows: one has {first} items, another {own}");
                T::append_all(&self[..], flat, &shape[1..])
            }

            $($more)*
        }
    )*};
}

sequences! {
    [const N: usize] [T; N], N, {}
    [const N: usize] &[T; N], N, {}
    [] &[T], 0, {}
    [] &Vec<T>, 0, {}
    [] Vec<T>, 0, {
        fn into_flat(self, shape: &[usize]) -> Result<Vec<T::Element>> {
            T::flatten_vec(self, shape)
        }
    }
}
