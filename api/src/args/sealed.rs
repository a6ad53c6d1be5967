//! Keeps other crates from implementing the traits of arguments, so that their methods can change.

use std::ops::RangeFull;

use super::Keep;
use crate::{bf16, c64, c128, f16};

pub trait Sealed {}

/// It has a blanket implementation, which those of `Sealed` would overlap.
pub trait SealedIndices {}

macro_rules! seal {
    ($([$($generics:tt)*] $type:ty),*) => { $(impl<$($generics)*> Sealed for $type {})* };
    ($($type:ty),*) => { $(impl Sealed for $type {})* };
}

seal!(bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f16, bf16, f32, f64, c64, c128);
seal!(RangeFull, ());
seal! {
    [A] Keep<A>, [T, const N: usize] [T; N], [T, const N: usize] &[T; N], [T] &[T], [T] Vec<T>,
    [T] &Vec<T>, [A] (A,), [A, B] (A, B), [A, B, C] (A, B, C), [A, B, C, D] (A, B, C, D),
    [A, B, C, D, E] (A, B, C, D, E), [A, B, C, D, E, F] (A, B, C, D, E, F)
}
