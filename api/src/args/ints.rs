//! Integers of any type, and lists of them.

use cantus_runtime::{Shape, error};
use smallvec::{SmallVec, smallvec};

use super::sealed::Sealed;
use crate::Result;

pub(crate) type List = SmallVec<[i64; 4]>;

/// An integer argument, signed or not. As an axis or position, a negative one counts from the end.
pub trait Int: Copy + Sealed {
    #[doc(hidden)]
    fn to_i64(self) -> i64;
}

macro_rules! ints {
    ($($type:ty),*) => {$(
        impl Int for $type {
            fn to_i64(self) -> i64 {
                (self as i128).min(i64::MAX.into()) as i64
            }
        }
    )*};
}

ints!(i32, i64, isize, u32, u64, usize);

/// A list of integers: one integer, an array, slice or `Vec`, or a tuple that mixes integer types,
/// as in `(batch, -1)`. The empty list is `()`.
pub trait Ints: Sealed {
    #[doc(hidden)]
    fn to_list(&self) -> List;
}

impl<T: Int> Ints for T {
    fn to_list(&self) -> List {
        smallvec![self.to_i64()]
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Int, $($generics)*> Ints for $type {
            fn to_list(&self) -> List {
                self.iter().map(|item| item.to_i64()).collect()
            }
        }
    )*};
}

sequences!([const N: usize] [T; N], [const N: usize] &[T; N], [] &[T], [] Vec<T>, [] &Vec<T>);

macro_rules! tuples {
    ($(($($item:ident $field:tt),*))*) => {$(
        impl<$($item: Int),*> Ints for ($($item,)*) {
            fn to_list(&self) -> List {
                List::from_slice(&[$(self.$field.to_i64()),*])
            }
        }
    )*};
}

tuples! {
    () (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

/// A size, which cannot be negative.
pub(crate) fn size_of(size: i64) -> Result<usize> {
    usize::try_from(size).map_err(|_| error!(Argument, "a size cannot be {size}"))
}

pub(crate) fn sizes_of(sizes: &[i64]) -> Result<Shape> {
    sizes.iter().map(|&size| size_of(size)).collect()
}
