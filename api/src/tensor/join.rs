//! Ops that copy tensors, or parts of one, into a larger one.

use cantus_autograd::{Spec, Value, Values};
use cantus_runtime::op::{Place, Write};
use cantus_runtime::{Shape, Span, View, bail, ensure};
use smallvec::smallvec;

use super::{Valid, composed, primitive, serve};
use crate::args::{Int, Ints, size_of, sizes_of};
use crate::options::Padding;
use crate::{Result, Scalar, Tensor};

impl Valid<'_> {
    /// Surrounds and interleaves each axis with `fill`: `[before, after, between]`. A negative amount
    /// before or after cuts.
    pub fn padded(self, amounts: &[[i64; 3]], fill: Scalar) -> Result<Value> {
        let dtype = self.dtype();
        ensure!(fill.fits(dtype), Argument, "{fill} does not fit {dtype}");
        let (mut shape, mut kept, mut window) = (Shape::new(), smallvec![], Vec::new());
        for (&len, amounts) in self.shape().iter().zip(amounts) {
            let ([before, after, between], len) = (amounts.map(i128::from), len as i128);
            ensure!(between >= 0, Argument, "interior padding cannot be negative");
            let step = between + 1;
            let total = before + after + ((len - 1) * step + 1).max(0);
            ensure!(total >= 0, Shape, "the padding cuts more than an axis of length {len} has");
            shape.push(usize::try_from(total).unwrap_or(usize::MAX));
            // The elements that land in `0..total`.
            let first = ((-before).max(0) + between) / step;
            let count = ((((total - before).max(0) + between) / step).min(len) - first).max(0);
            kept.push(Span::run(first as usize, count as usize));
            let (start, step) = (before + first * step, if count > 1 { step } else { 1 });
            window.push(Span { start: start as usize, len: count as usize, step: step as isize });
        }
        let base = Value::constant(fill, &Spec { shape: shape.clone(), ..self.value().spec() })?;
        // The result keeps the order of the axes in memory.
        let order = self.value().order();
        let (shape, window) =
            (order.iter().map(|&i| shape[i]).collect(), order.iter().map(|&i| window[i]).collect());
        let place =
            Place { shape, has_base: true, write: Write::Set, windows: vec![View::Slice(window)] };
        let part = self.value().view(View::Slice(kept))?;
        Value::place(place, smallvec![base.permute(&order)?, part.permute(&order)?])?
            .unpermute(&order)
    }

    /// Extends each axis with its own elements, and then cuts by the negative amounts.
    fn extended(self, amounts: &[[i64; 3]], mode: Padding) -> Result<Tensor> {
        let (mut x, mut amounts) = (self.tensor(), amounts.to_vec());
        for (axis, [before, after, _]) in
            amounts.iter_mut().enumerate().filter(|_| mode == Padding::Circular)
        {
            // As in PyTorch, only what is left after the cut wraps around.
            let (front, back) = ((*before).min(0), (*after).min(0));
            let left = (self.shape()[axis] as i64).saturating_add(front).saturating_add(back);
            (x, *before, *after) =
                (x.narrow(axis, front.saturating_neg(), left), *before - front, *after - back);
        }
        let (inner, mut shape) = (Shape::from_slice(x.shape()?), Shape::from_slice(x.shape()?));
        // Each piece, with where it starts along each axis.
        let mut pieces = vec![(x, Shape::from_elem(0, shape.len()))];
        for (axis, &[before, after, _]) in amounts.iter().enumerate() {
            let ([low, high], len) = ([before.max(0), after.max(0)], inner[axis]);
            shape[axis] = len.saturating_add(low as usize).saturating_add(high as usize);
            for at in 0..if shape[axis] > len { pieces.len() } else { 0 } {
                let borders = pieces[at].0.valid()?.borders(axis, [low, high], mode)?;
                for (border, start) in borders.into_iter().zip([0, low as usize + len]) {
                    let mut starts = pieces[at].1.clone();
                    starts[axis] = start;
                    pieces.extend((!border.shape()?.contains(&0)).then_some((border, starts)));
                }
                pieces[at].1[axis] = low as usize;
            }
        }
        let (mut parts, mut windows) = (Values::new(), Vec::new());
        for (piece, starts) in pieces {
            let spans =
                starts.iter().zip(piece.shape()?).map(|(&start, &len)| Span::run(start, len));
            windows.push(View::Slice(spans.collect()));
            parts.push(piece.0?);
        }
        let whole =
            Value::place(Place { shape, has_base: false, write: Write::Set, windows }, parts);
        Ok(amounts.iter().enumerate().fold(Tensor(whole), |whole, (axis, &[before, after, _])| {
            let total = (inner[axis] as i64).saturating_add(before).saturating_add(after);
            whole.narrow(axis, before.min(0).saturating_neg(), total)
        }))
    }

    /// What goes before and after one axis.
    fn borders(self, axis: usize, [low, high]: [i64; 2], mode: Padding) -> Result<[Tensor; 2]> {
        let len = self.shape()[axis] as i64;
        let most = match mode {
            Padding::Reflect => len - 1,
            Padding::Circular => len,
            _ => len.saturating_mul(i64::MAX),
        };
        ensure!(
            low.max(high) <= most,
            Argument,
            "{mode:?} padding can add at most {most} to each end of axis {axis}, of length {len}, not {}",
            low.max(high)
        );
        let part = |(start, count): (i64, i64)| self.narrow(axis, start, count);
        Ok(match mode {
            Padding::Reflect => [(1, low), (len - 1 - high, high)].map(|run| part(run).flip(axis)),
            Padding::Circular => [(len - low, low), (0, high)].map(part),
            _ => [(0, low), (-1, high)]
                .map(|(edge, count)| part((edge, 1)).repeat_interleave(count, axis)),
        })
    }
}

/// # Joining and repeating
impl Tensor {
    /// Joins tensors along an axis. Their dtypes promote.
    #[doc = example!(Tensor::cat(&[Tensor::from([1]), Tensor::from([2, 3])], 0) => [1, 2, 3])]
    #[track_caller]
    pub fn cat(tensors: &[impl AsRef<Self>], axis: impl Int) -> Self {
        Self::joined(&Vec::from_iter(tensors.iter().map(AsRef::as_ref)), axis.to_i64())
    }

    #[track_caller]
    fn joined(tensors: &[&Self], axis: i64) -> Self {
        Self(serve("cat", tensors, || {
            let parts = tensors.iter().map(|tensor| tensor.valid()).collect::<Result<Vec<_>>>()?;
            let Some(&first) = parts.first() else {
                bail!(Argument, "there are no tensors to join")
            };
            let (axis, own, mut dtype) = (first.axis(axis)?, first.shape(), first.dtype());
            for &part in &parts {
                let other = part.shape();
                let fits = other.len() == own.len()
                    && (0..own.len()).all(|i| i == axis || own[i] == other[i]);
                ensure!(fits, Shape, "cannot join {own:?} and {other:?} along axis {axis}");
                dtype = dtype.promote(part.dtype());
            }
            let parts = parts.iter().map(|part| part.value().cast(dtype));
            Value::concatenate(parts.collect::<Result<Values>>()?, axis)
        }))
    }

    /// Joins tensors of one shape along a new axis.
    #[doc = example!(Tensor::stack(&[Tensor::from([1, 2]), Tensor::from([3, 4])], 1) => [[1, 3], [2, 4]])]
    #[track_caller]
    pub fn stack(tensors: &[impl AsRef<Self>], axis: impl Int) -> Self {
        let tensors: Vec<&Self> = tensors.iter().map(AsRef::as_ref).collect();
        Self(serve("stack", &tensors, || {
            for pair in tensors.windows(2) {
                let (a, b) = (pair[0].shape()?, pair[1].shape()?);
                ensure!(a == b, Shape, "cannot stack shapes {a:?} and {b:?}");
            }
            Self::cat(
                &tensors.iter().map(|tensor| tensor.unsqueeze(axis)).collect::<Vec<_>>(),
                axis,
            )
            .0
        }))
    }

    /// Shifts elements along axes; those that fall off the end come back at the start.
    #[doc = example!([1, 2, 3].roll(1, 0) => [3, 1, 2])]
    #[track_caller]
    pub fn roll(&self, shifts: impl Ints, axes: impl Ints) -> Self {
        composed("roll", [self], |[x]| {
            let (shifts, axes) = (shifts.to_list(), axes.to_list());
            ensure!(shifts.len() == axes.len(), Argument, "each axis needs one shift");
            shifts.iter().zip(axes).try_fold(x.tensor(), |rolled, (shift, axis)| {
                let len = x.dim(axis)? as i64;
                let moved = shift.rem_euclid(len.max(1));
                let [front, back] = rolled.split([len - moved, moved], axis);
                Ok(if moved == 0 { rolled } else { Self::cat(&[back, front], axis) })
            })
        })
    }

    /// Repeats the whole tensor along each axis. The counts belong to the last axes.
    #[doc = example!([1, 2].tile([2, 2]) => [[1, 2, 1, 2], [1, 2, 1, 2]])]
    #[track_caller]
    pub fn tile(&self, counts: impl Ints) -> Self {
        primitive("tile", [self], |[x]| {
            let counts = sizes_of(&counts.to_list())?;
            let rank = counts.len().max(x.rank());
            let raised = |sizes: &[usize]| [&vec![1; rank - sizes.len()], sizes].concat();
            let pairs: Vec<_> = raised(&counts).into_iter().zip(raised(x.shape())).collect();
            let apart: Shape = pairs.iter().flat_map(|&(_, len)| [1, len]).collect();
            let repeated: Shape = pairs.iter().flat_map(|&(count, len)| [count, len]).collect();
            let repeated = x.value().reshape(&apart)?.broadcast(&repeated)?;
            repeated.reshape(&pairs.iter().map(|(count, len)| count * len).collect::<Shape>())
        })
    }

    /// Repeats each element `count` times along an axis.
    #[doc = example!([1, 2].repeat_interleave(2, 0) => [1, 1, 2, 2])]
    #[track_caller]
    pub fn repeat_interleave(&self, count: impl Int, axis: impl Int) -> Self {
        composed("repeat_interleave", [self], |[x]| {
            let (axis, mut shape) = (x.axis(axis)?, x.shape().to_vec());
            shape.insert(axis + 1, size_of(count.to_i64())?);
            Ok(x.unsqueeze(axis + 1).broadcast_to(shape).flatten(axis, axis + 1))
        })
    }

    /// Pads with zeros. As in PyTorch, `amounts` is before and after for the last axis, then for the
    /// one before it, and so on. A negative amount cuts.
    #[doc = example!([1, 2, 3].pad([2, -1]) => [0, 0, 1, 2])]
    #[track_caller]
    pub fn pad(&self, amounts: impl Ints) -> Self {
        self.pad_with(amounts, Padding::Constant(0.0))
    }

    /// [`pad`](Self::pad), with a choice of what is added.
    #[doc = example!([1, 2, 3].pad_with([2, 1], Padding::Reflect) => [3, 2, 1, 2, 3, 2])]
    #[track_caller]
    pub fn pad_with(&self, amounts: impl Ints, padding: Padding) -> Self {
        composed("pad", [self], |[x]| {
            let listed = amounts.to_list();
            let fits = listed.len().is_multiple_of(2) && listed.len() <= 2 * x.rank();
            ensure!(
                fits,
                Argument,
                "{listed:?} is not a pair of amounts for each of the last axes"
            );
            let mut amounts = vec![[0; 3]; x.rank()];
            for (amounts, pair) in amounts.iter_mut().rev().zip(listed.chunks(2)) {
                *amounts = [pair[0], pair[1], 0];
            }
            if let Padding::Constant(fill) = padding {
                return Ok(Self(x.padded(&amounts, fill.into())));
            }
            x.extended(&amounts, padding)
        })
    }
}
