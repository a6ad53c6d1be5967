//! Axes as users write them, and as primitives take them.

use std::ops::RangeFull;

use cantus_runtime::{Shape, ensure, sort_by};

use super::sealed::Sealed;
use super::{Ints, List};
use crate::Result;

/// The axes of a reduction: one axis, a list, or `..` for all. Wrap them in [`keep`] to leave them in
/// the result with length one. An empty list reduces nothing.
pub trait Axes: Sealed {
    #[doc(hidden)]
    fn to_set(&self) -> AxisSet;
}

/// See [`keep`].
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(A);

/// Leaves reduced axes in the result with length one, as PyTorch's `keepdim` does.
#[doc = example!([[1, 2], [3, 4]].sum(keep(-1)) => [[3], [7]])]
pub fn keep<A: Axes>(axes: A) -> Keep<A> {
    Keep(axes)
}

#[derive(Clone, Debug)]
pub struct AxisSet {
    /// `None` is every axis.
    pub(crate) axes: Option<List>,
    pub(crate) keep: bool,
}

impl AxisSet {
    /// The axes, in increasing order.
    pub(crate) fn resolve(&self, rank: usize) -> Result<Shape> {
        let Some(axes) = &self.axes else { return Ok((0..rank).collect()) };
        let mut axes = distinct_axes(axes, rank)?;
        sort_by(&mut axes, Ord::cmp);
        Ok(axes)
    }
}

impl<T: Ints> Axes for T {
    fn to_set(&self) -> AxisSet {
        AxisSet { axes: Some(self.to_list()), keep: false }
    }
}

impl Axes for RangeFull {
    fn to_set(&self) -> AxisSet {
        AxisSet { axes: None, keep: false }
    }
}

impl<A: Axes> Axes for Keep<A> {
    fn to_set(&self) -> AxisSet {
        AxisSet { keep: true, ..self.0.to_set() }
    }
}

pub(crate) fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&axis), Shape, "axis {axis} is out of range for {rank} axes");
    Ok(axis.rem_euclid(count) as usize)
}

pub(crate) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Shape> {
    let mut found = Shape::new();
    for &axis in axes {
        let axis = axis_of(axis, rank)?;
        ensure!(!found.contains(&axis), Shape, "axis {axis} is named twice in {axes:?}");
        found.push(axis);
    }
    Ok(found)
}
