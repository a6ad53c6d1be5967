//! The things that can stand between NumPy's square brackets.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use cantus_runtime::{self as runtime, ensure};

use super::Int;
use super::sealed::{Sealed, SealedIndices};
use crate::{Result, Tensor};

/// Inserts an axis of length one, like Python's `None`.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

/// Stands for all axes that the other indices do not name, like Python's `...`.
#[derive(Clone, Copy, Debug)]
pub struct Ellipsis;

/// Python's `start:end:step`. See [`span`].
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: Option<i64>,
    end: Option<i64>,
    step: i64,
}

/// An end of a [`span`]: an integer, or `..` to leave it open.
pub trait Bound: Sealed {
    #[doc(hidden)]
    fn to_bound(self) -> Option<i64>;
}

impl<T: Int> Bound for T {
    fn to_bound(self) -> Option<i64> {
        Some(self.to_i64())
    }
}

impl Bound for RangeFull {
    fn to_bound(self) -> Option<i64> {
        None
    }
}

/// A range that can take a step, mix integer types, and end before it starts, as `1..-1` seems to.
#[doc = example!([0, 1, 2, 3, 4, 5].at(span(1, -1).step(2)) => [1, 3])]
pub fn span(start: impl Bound, end: impl Bound) -> Span {
    Span { start: start.to_bound(), end: end.to_bound(), step: 1 }
}

impl Span {
    /// Takes every `step`th position; backwards if it is negative.
    #[doc = example!([1, 2, 3].at(span(.., ..).step(-1)) => [3, 2, 1])]
    #[must_use]
    pub fn step(self, step: impl Int) -> Self {
        Self { step: step.to_i64(), ..self }
    }

    /// Clamps as Python does.
    pub(crate) fn resolve(self, len: usize) -> Result<runtime::Span> {
        ensure!(self.step != 0, Argument, "the step of a span cannot be zero");
        let (len, step) = (len as i128, i128::from(self.step));
        let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
        let clamp = |at: i64| (i128::from(at) + if at < 0 { len } else { 0 }).clamp(low, high);
        let start = self.start.map_or(if step > 0 { low } else { high }, clamp);
        let end = self.end.map_or(if step > 0 { high } else { low }, clamp);
        let count = ((end - start + step - step.signum()) / step).max(0);
        let step = if count > 1 { step as isize } else { 1 };
        Ok(runtime::Span { start: start.max(0) as usize, len: count as usize, step })
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Selector {
    Position(i64),
    Span(Span),
    NewAxis,
    Ellipsis,
    Tensor(Tensor),
    List(Vec<i64>),
}

/// One index: a position, a range, a [`span`], [`NewAxis`], [`Ellipsis`], an array or `Vec` of
/// positions, a tensor of positions, or a `bool` tensor.
#[derive(Clone, Debug)]
pub struct Index(pub(crate) Selector);

macro_rules! conversions {
    ($([$($generics:tt)*] $type:ty, |$index:pat_param| $selector:expr;)*) => {$(
        impl<$($generics)*> From<$type> for Index {
            fn from($index: $type) -> Self {
                Self($selector)
            }
        }
    )*};
}

fn through(start: impl Bound, last: impl Int) -> Selector {
    let end = Some(last.to_i64().saturating_add(1)).filter(|&end| end != 0);
    Selector::Span(Span { start: start.to_bound(), end, step: 1 })
}

fn list(positions: &[impl Int]) -> Selector {
    Selector::List(positions.iter().map(|position| position.to_i64()).collect())
}

conversions! {
    [T: Int] T, |position| Selector::Position(position.to_i64());
    [] Span, |span| Selector::Span(span);
    [] RangeFull, |_| Selector::Span(span(.., ..));
    [T: Int] Range<T>, |range| Selector::Span(span(range.start, range.end));
    [T: Int] RangeFrom<T>, |range| Selector::Span(span(range.start, ..));
    [T: Int] RangeTo<T>, |range| Selector::Span(span(.., range.end));
    [T: Int] RangeInclusive<T>, |range| through(*range.start(), *range.end());
    [T: Int] RangeToInclusive<T>, |range| through(.., range.end);
    [] NewAxis, |_| Selector::NewAxis;
    [] Ellipsis, |_| Selector::Ellipsis;
    [] Tensor, |tensor| Selector::Tensor(tensor);
    [] &Tensor, |tensor| Selector::Tensor(tensor.clone());
    [T: Int, const N: usize] [T; N], |positions| list(&positions);
    [T: Int] Vec<T>, |positions| list(&positions);
}

/// One [`Index`], a tuple of them, or a slice of them when their number is known only at run time.
pub trait Indices: SealedIndices {
    #[doc(hidden)]
    fn into_indices(self) -> Vec<Index>;
}

impl<T: Into<Index>> SealedIndices for T {}

impl<T: Into<Index>> Indices for T {
    fn into_indices(self) -> Vec<Index> {
        vec![self.into()]
    }
}

impl SealedIndices for &[Index] {}

impl Indices for &[Index] {
    fn into_indices(self) -> Vec<Index> {
        self.to_vec()
    }
}

macro_rules! tuples {
    ($(($($item:ident $field:tt),*))*) => {$(
        impl<$($item: Into<Index>),*> SealedIndices for ($($item,)*) {}

        impl<$($item: Into<Index>),*> Indices for ($($item,)*) {
            fn into_indices(self) -> Vec<Index> {
                vec![$(self.$field.into()),*]
            }
        }
    )*};
}

tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
