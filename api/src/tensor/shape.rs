//! Views, which share their input's buffer and queue nothing.

use cantus_runtime::{MAX_PARTS, Op, Shape, Span, checked_len, ensure, error};

use super::{composed, expand, op, primitive, several};
use crate::args::{Axes, Int, Ints, axis_of, distinct_axes, size_of, sizes_of};
use crate::parallel::Replica;
use crate::{Result, Tensor};

/// Fills in a size of -1 so that the shape has `count` elements.
pub(super) fn infer(sizes: &[i64], count: usize) -> Result<Shape> {
    let Some(open) = sizes.iter().position(|&size| size == -1) else { return sizes_of(sizes) };
    ensure!(!sizes[open + 1..].contains(&-1), Shape, "only one size of {sizes:?} can be -1");
    let mut shape = sizes_of(&[&sizes[..open], &[1], &sizes[open + 1..]].concat())?;
    let known = checked_len(&shape)?;
    let divides = known != 0 && count.is_multiple_of(known);
    ensure!(divides, Shape, "no one size for -1 gives {sizes:?} exactly {count} elements");
    shape[open] = count / known;
    Ok(shape)
}

/// A position from the start, given one that may count from the end.
pub(super) fn position_of(position: i64, len: usize) -> Result<usize> {
    let inside = (-(len as i64)..len as i64).contains(&position);
    ensure!(inside, Index, "index {position} is out of range for an axis of length {len}");
    Ok(position.rem_euclid(len as i64) as usize)
}

fn as_array<const N: usize>(parts: Vec<Tensor>) -> Result<[Tensor; N]> {
    let count = parts.len();
    parts.try_into().map_err(|_| error!(Shape, "the axis makes {count} parts, not {N}"))
}

/// # Views
///
/// These share the tensor's buffer. Only a reshape that strides cannot express makes a copy.
impl Tensor {
    /// The same elements in row-major order, in a new shape. One size may be -1.
    #[doc = example!([1, 2, 3, 4].reshape([2, -1]) => [[1, 2], [3, 4]])]
    #[track_caller]
    pub fn reshape(&self, shape: impl Ints) -> Self {
        primitive("reshape", [self], |[x]| x.value().reshape(&infer(&shape.to_list(), x.numel())?))
    }

    /// Joins the axes from `first` to `last`, inclusive.
    #[doc = example!([[1, 2], [3, 4]].flatten(0, -1) => [1, 2, 3, 4])]
    #[track_caller]
    pub fn flatten(&self, first: impl Int, last: impl Int) -> Self {
        primitive("flatten", [self], |[x]| {
            let own = if x.rank() == 0 { &[1] } else { x.shape() };
            let (first, last) =
                (axis_of(first.to_i64(), own.len())?, axis_of(last.to_i64(), own.len())?);
            ensure!(first <= last, Shape, "axis {first} comes after axis {last}");
            let joined = [own[first..=last].iter().product()];
            x.value().reshape(&[&own[..first], &joined, &own[last + 1..]].concat())
        })
    }

    /// Splits one axis into several. One size may be -1.
    #[doc = example!([1, 2, 3, 4].unflatten(0, [2, -1]) => [[1, 2], [3, 4]])]
    #[track_caller]
    pub fn unflatten(&self, axis: impl Int, sizes: impl Ints) -> Self {
        primitive("unflatten", [self], |[x]| {
            let (axis, own) = (x.axis(axis)?, x.shape());
            let sizes = infer(&sizes.to_list(), own[axis])?;
            ensure!(
                checked_len(&sizes)? == own[axis],
                Shape,
                "{sizes:?} do not multiply to {}",
                own[axis]
            );
            x.value().reshape(&[&own[..axis], &sizes, &own[axis + 1..]].concat())
        })
    }

    /// Removes those of `axes` that have length one; `..` tries all.
    #[doc = example!([[1, 2]].squeeze(..) => [1, 2])]
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Self {
        primitive("squeeze", [self], |[x]| {
            let axes = axes.to_set().resolve(x.rank())?;
            let kept = |(axis, &len)| (len != 1 || !axes.contains(&axis)).then_some(len);
            x.value().reshape(&x.shape().iter().enumerate().filter_map(kept).collect::<Shape>())
        })
    }

    /// Inserts an axis of length one.
    #[doc = example!([1, 2].unsqueeze(-1) => [[1], [2]])]
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Int) -> Self {
        primitive("unsqueeze", [self], |[x]| {
            let mut shape = Shape::from_slice(x.shape());
            shape.insert(axis_of(axis.to_i64(), x.rank() + 1)?, 1);
            x.value().reshape(&shape)
        })
    }

    /// Reorders the axes: axis `i` of the result is `order[i]`.
    #[doc = example!([[1, 2, 3]].permute([1, 0]) => [[1], [2], [3]])]
    #[track_caller]
    pub fn permute(&self, order: impl Ints) -> Self {
        primitive("permute", [self], |[x]| {
            x.value().permute(&distinct_axes(&order.to_list(), x.rank())?)
        })
    }

    /// Exchanges two axes.
    #[doc = example!([[1, 2], [3, 4]].transpose(0, 1) => [[1, 3], [2, 4]])]
    #[track_caller]
    pub fn transpose(&self, a: impl Int, b: impl Int) -> Self {
        primitive("transpose", [self], |[x]| x.value().swap_axes(x.axis(a)?, x.axis(b)?))
    }

    /// Exchanges the last two axes.
    #[doc = example!([[1, 2], [3, 4]].t() => [[1, 3], [2, 4]])]
    #[track_caller]
    pub fn t(&self) -> Self {
        self.transpose(-2, -1)
    }

    /// Moves one axis, keeping the order of the others.
    #[doc = example!([[[1, 2]]].movedim(-1, 0) => [[[1]], [[2]]])]
    #[track_caller]
    pub fn movedim(&self, from: impl Int, to: impl Int) -> Self {
        primitive("movedim", [self], |[x]| {
            let mut order: Shape = (0..x.rank()).collect();
            let (from, to) = (x.axis(from)?, x.axis(to)?);
            order.remove(from);
            order.insert(to, from);
            x.value().permute(&order)
        })
    }

    /// Repeats along axes of length one, and along new leading axes. A size of -1 keeps its axis.
    #[doc = example!([1, 2].broadcast_to([2, -1]) => [[1, 2], [1, 2]])]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Ints) -> Self {
        primitive("broadcast_to", [self], |[x]| {
            let mut sizes = shape.to_list();
            for (size, &own) in sizes.iter_mut().rev().zip(x.shape().iter().rev()) {
                *size = if *size == -1 { own as i64 } else { *size };
            }
            expand(x.value(), &sizes_of(&sizes)?)
        })
    }

    /// Repeats along new leading axes.
    #[doc = example!([1, 2].broadcast_leading(2) => [[1, 2], [1, 2]])]
    #[track_caller]
    pub fn broadcast_leading(&self, sizes: impl Ints) -> Self {
        primitive("broadcast_leading", [self], |[x]| {
            expand(x.value(), &[&sizes_of(&sizes.to_list())?, x.shape()].concat())
        })
    }

    /// Repeats along new trailing axes.
    #[doc = example!([1, 2].broadcast_trailing(2) => [[1, 1], [2, 2]])]
    #[track_caller]
    pub fn broadcast_trailing(&self, sizes: impl Ints) -> Self {
        primitive("broadcast_trailing", [self], |[x]| {
            let sizes = sizes_of(&sizes.to_list())?;
            let raised = x.value().reshape(&[x.shape(), &vec![1; sizes.len()]].concat())?;
            raised.broadcast(&[x.shape(), &sizes].concat())
        })
    }

    /// `len` positions of an axis, from `start` on.
    #[doc = example!([1, 2, 3, 4].narrow(0, 1, 2) => [2, 3])]
    #[track_caller]
    pub fn narrow(&self, axis: impl Int, start: impl Int, len: impl Int) -> Self {
        primitive("narrow", [self], |[x]| {
            let (axis, start, len) = (x.axis(axis)?, start.to_i64(), size_of(len.to_i64())?);
            let own = x.shape()[axis];
            let first = if start == own as i64 { own } else { position_of(start, own)? };
            ensure!(
                len <= own - first,
                Index,
                "{len} positions from {start} do not fit a length of {own}"
            );
            x.value().slice(axis, Span::run(first, len))
        })
    }

    /// One position of an axis, which is removed.
    #[doc = example!([[1, 2], [3, 4]].select(1, -1) => [2, 4])]
    #[track_caller]
    pub fn select(&self, axis: impl Int, position: impl Int) -> Self {
        composed("select", [self], |[x]| {
            Replica::note_indexed(x, x.axis(axis)?);
            Ok(x.narrow(axis, position_of(position.to_i64(), x.dim(axis)?)?, 1).squeeze(axis))
        })
    }

    /// Reverses axes.
    #[doc = example!([1, 2, 3].flip(0) => [3, 2, 1])]
    #[track_caller]
    pub fn flip(&self, axes: impl Ints) -> Self {
        primitive("flip", [self], |[x]| {
            distinct_axes(&axes.to_list(), x.rank())?
                .into_iter()
                .try_fold(x.value(), |x, axis| x.flip(axis))
        })
    }

    /// Cuts an axis into parts of these lengths: `let [a, b] = x.split([1, 2], 0);`.
    #[doc = example!(Tensor::from([1, 2, 3]).split([1, 2], 0)[1].clone() => [2, 3])]
    #[track_caller]
    pub fn split<const N: usize>(&self, lengths: [impl Int; N], axis: impl Int) -> [Self; N] {
        several("split", [self], |[x]| as_array(x.split_vec(lengths, axis)?))
    }

    /// [`split`](Self::split), when the number of parts is known only at run time.
    #[doc = example!(Tensor::from([1, 2, 3]).split_vec(vec![1, 2], 0)?[1].clone() => [2, 3])]
    #[track_caller]
    pub fn split_vec(&self, lengths: impl Ints, axis: impl Int) -> Result<Vec<Self>> {
        self.split_into(&lengths.to_list(), axis.to_i64())
    }

    #[track_caller]
    fn split_into(&self, lengths: &[i64], axis: i64) -> Result<Vec<Self>> {
        op("split", [self], |[x]| {
            let (lengths, axis) = (sizes_of(lengths)?, x.axis(axis)?);
            let (own, total) =
                (x.shape()[axis], lengths.iter().copied().fold(0, usize::saturating_add));
            ensure!(total == own, Shape, "lengths {lengths:?} do not add up to {own}");
            let mut end = 0;
            let part = |&len: &usize| {
                end += len;
                Ok(Self::of(x.value().slice(axis, Span::run(end - len, len))?.into_result()))
            };
            lengths.iter().map(part).collect()
        })
    }

    /// Cuts an axis into `N` equal parts, of which the last may be shorter:
    /// `let [q, k, v] = x.chunk(-1);`. They all fail if the axis is too short to make `N`.
    #[doc = example!(Tensor::from([1, 2, 3]).chunk::<2>(0)[1].clone() => [3])]
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: impl Int) -> [Self; N] {
        several("chunk", [self], |[x]| as_array(x.chunk_vec(N, axis)?))
    }

    /// Cuts an axis into at most `count` equal parts, of which the last may be shorter.
    #[doc = example!(Tensor::from([1, 2, 3]).chunk_vec(2, 0)?[0].clone() => [1, 2])]
    #[track_caller]
    pub fn chunk_vec(&self, count: impl Int, axis: impl Int) -> Result<Vec<Self>> {
        op("chunk", [self], |[x]| {
            let (count, own) = (size_of(count.to_i64())?, x.dim(axis)?);
            ensure!(count > 0, Argument, "the number of chunks must be at least 1");
            let len = own.div_ceil(count);
            let parts = if own == 0 { count } else { own.div_ceil(len) };
            ensure!(
                parts <= MAX_PARTS,
                Argument,
                "{parts} parts are more than the limit of {MAX_PARTS}"
            );
            x.split_vec((0..parts).map(|i| len.min(own - i * len)).collect::<Vec<_>>(), axis)
        })
    }

    /// Every position of an axis, which is removed.
    #[doc = example!(Tensor::from([[1, 2], [3, 4]]).unbind(0)?[1].clone() => [3, 4])]
    #[track_caller]
    pub fn unbind(&self, axis: impl Int) -> Result<Vec<Self>> {
        op("unbind", [self], |[x]| match x.dim(axis)? {
            0 => Ok(Vec::new()),
            len => {
                Replica::note_indexed(x, x.axis(axis)?);
                Ok(x.chunk_vec(len, axis)?.iter().map(|part| part.squeeze(axis)).collect())
            }
        })
    }

    /// The same values, packed in row-major order. No op needs this; it can make repeated use faster.
    #[doc = example!([[1, 2], [3, 4]].t().contiguous() => [[1, 3], [2, 4]])]
    #[track_caller]
    pub fn contiguous(&self) -> Self {
        primitive("contiguous", [self], |[x]| x.value().run(Op::Copy))
    }
}
