//! The inputs that each composite's kernels take, and the layouts of their outputs.

use smallvec::{SmallVec, smallvec};

use super::{Composite, Direction, Saves, Schema};
use crate::{DType, Layout, PerOutput, Shape};

/// The shape and dtype of an operand.
type ShapeAndDType<'a> = (&'a [usize], DType);

type Layouts = PerOutput<(Layout, DType)>;

impl Composite {
    /// The layout and dtype of each output of a kernel, or `None` if it cannot take such inputs.
    pub fn outputs(&self, direction: Direction, inputs: &[ShapeAndDType]) -> Option<Layouts> {
        let is_usable = inputs.first()?.1.is_float() && inputs.iter().all(|x| !x.0.contains(&0));
        match direction {
            _ if !is_usable => None,
            Direction::Forward => self.forward(inputs),
            Direction::Backward => self.backward(inputs),
        }
    }

    fn forward(&self, inputs: &[ShapeAndDType]) -> Option<Layouts> {
        let (&(x, dtype), rest) = inputs.split_first()?;
        let ((len, rows), wide) = (x.split_last()?, dtype.widened());
        let dense = |shape: &[usize], dtype| Some((self.layout(shape)?, dtype));
        let pairs = || dense(&rows.iter().copied().chain([2]).collect::<Shape>(), wide);
        match (*self, rest) {
            (Self::Softmax { .. }, []) => Some(smallvec![dense(x, dtype)?]),
            (Self::Norm { has_weight, has_bias, .. }, _) => {
                let fits = |&(shape, own): &ShapeAndDType| {
                    let groups = shape.strip_suffix(&[*len]);
                    own == wide && shape == rest[0].0 && groups.is_some_and(|g| rows.starts_with(g))
                };
                let count = usize::from(has_weight) + usize::from(has_bias);
                (rest.len() == count && rest.iter().all(fits))
                    .then_some(smallvec![dense(x, dtype)?, pairs()?])
            }
            (Self::CrossEntropy { smoothing, .. }, &[labels]) => ((0.0..=1.0).contains(&smoothing)
                && labels == (rows, DType::I64))
                .then_some(smallvec![dense(rows, wide)?, pairs()?]),
            (Self::NllLoss { .. }, &[labels]) => (dtype == wide && labels == (rows, DType::I64))
                .then_some(smallvec![dense(rows, wide)?, dense(rows.split_last()?.1, DType::I64)?]),
            (Self::Ctc, &[skips, lengths]) => {
                let (_, sequences) = rows.split_last()?;
                let fits = dtype == wide
                    && skips == (&joined(sequences, &[*len])[..], DType::Bool)
                    && lengths == (&joined(sequences, &[2])[..], DType::I64);
                fits.then_some(smallvec![dense(sequences, wide)?, dense(x, wide)?])
            }
            (Self::VarMean { .. }, []) => Some(smallvec![dense(rows, wide)?, dense(rows, wide)?]),
            (Self::ScatterProduct { len, .. }, &[index]) => (len > 0 && index == (x, DType::I64))
                .then_some(smallvec![dense(&joined(rows, &[len]), dtype)?]),
            (Self::ChannelMoments { groups }, []) => {
                let [examples @ .., _, channels, _] = x else { return None };
                let moments = dense(&joined(examples, &[groups]), wide)?;
                (!examples.is_empty() && channels.is_multiple_of(groups))
                    .then_some(smallvec![moments.clone(), moments])
            }
            (Self::ChannelNorm { .. }, &[weight, bias, mean, var]) => {
                let &[ref leading @ .., examples, _, channels, _] = x else { return None };
                let groups = *mean.0.last()?;
                let fits = [weight, bias] == [(&joined(leading, &[channels])[..], wide); 2]
                    && [mean, var] == [(&joined(leading, &[examples, groups])[..], wide); 2]
                    && channels.is_multiple_of(groups);
                fits.then_some(smallvec![dense(x, dtype)?])
            }
            (Self::RunningMoments { .. }, _) => (rows.is_empty()
                && rest == [(x, dtype), (x, wide), (x, wide), (rows, DType::I64)])
            .then_some(smallvec![dense(x, dtype)?, dense(x, dtype)?, dense(rows, DType::I64)?]),
            (Self::Rotary { .. }, &[cos, sin]) => {
                let (pairs, leading) = cos.0.split_last()?;
                (cos == sin && (leading, cos.1) == (rows, wide) && 2 * pairs <= *len)
                    .then_some(smallvec![dense(x, dtype)?])
            }
            (Self::GridSample { .. }, &[(grid, own)]) => {
                let &[ref leading @ .., points, axes @ (2 | 3)] = grid else { return None };
                (own == wide && rows.len() == leading.len() + axes && rows.starts_with(leading))
                    .then_some(smallvec![dense(&joined(leading, &[points, *len]), dtype)?])
            }
            (Self::Recurrent { cell, .. }, [weight, bias, states @ ..]) => {
                let &[ref leading @ .., batch, time] = rows else { return None };
                let hidden = len / cell.gates();
                let state = joined(leading, &[batch, hidden]);
                let fits = hidden * cell.gates() == *len
                    && *weight == (&joined(leading, &[*len, hidden])[..], dtype)
                    && *bias == (&joined(leading, &[*len])[..], dtype)
                    && states.len() == cell.states()
                    && states.iter().all(|own| *own == (&state[..], wide));
                let sequence = |width| dense(&joined(leading, &[batch, time, width]), wide);
                let (y, gates) = (sequence(hidden)?, sequence(4 * hidden)?);
                fits.then_some(match cell.states() {
                    1 => smallvec![y, gates],
                    _ => smallvec![y.clone(), dense(&state, wide)?, gates, y],
                })
            }
            (Self::Attention { scale, masks, dropout, .. }, &[k, v, ref rest @ ..]) => {
                let (&[batch, heads, queries, width], &[_, groups, keys, values]) = (x, v.0) else {
                    return None;
                };
                let (masks, draws) = rest.split_at_checked(masks.into())?;
                let is_mask = |&(shape, own): &ShapeAndDType| {
                    let covers = |(&len, whole): (&usize, usize)| len == whole || len == 1;
                    (shape.len() == 4 && shape[0] == batch)
                        && shape[1..].iter().zip([heads, queries, keys]).all(covers)
                        && (own == DType::Bool || own == wide)
                };
                let fits = k == (&[batch, groups, keys, width][..], dtype)
                    && v == (&[batch, groups, keys, values][..], dtype)
                    && heads.is_multiple_of(groups)
                    && masks.iter().all(is_mask)
                    && draws == dropout.map(|_| (&x[..1], DType::I64)).as_slice()
                    && (scale as f32).is_normal()
                    && scale > 0.0;
                let y = dense(&[batch, heads, queries, values], dtype)?;
                fits.then_some(smallvec![y, dense(rows, wide)?, dense(rows, wide)?])
            }
            _ => None,
        }
    }

    fn backward(&self, inputs: &[ShapeAndDType]) -> Option<Layouts> {
        let Schema { results, statistics, constants, saves, .. } = self.schema();
        if saves == Saves::Constants {
            let mut primals = SmallVec::<[_; 4]>::from_slice(inputs);
            primals.rotate_right(1);
            return self.forward(&primals);
        }
        let first_kept = if saves == Saves::Both { 0 } else { results };
        let count = inputs.len().checked_sub(2 * results + statistics - first_kept)?;
        let (primals, rest) = inputs.split_at(count);
        let outputs = self.forward(primals)?;
        let expected = outputs[first_kept..].iter().chain(&outputs[..results]);
        let fits =
            expected.map(|(layout, dtype)| (layout.shape(), *dtype)).eq(rest.iter().copied());
        let differentiable = (fits && count > constants).then(|| &primals[..count - constants])?;
        differentiable.iter().map(|&(shape, dtype)| Some((self.layout(shape)?, dtype))).collect()
    }

    /// Whether its kernels read an input of this layout. All take a contiguous one, from any offset.
    pub(crate) fn takes(&self, input: &Layout) -> bool {
        match (self, input.strides()) {
            (Self::Attention { .. }, [_, _, _, .., 1]) | (Self::Rotary { .. }, [.., 1]) => true,
            _ => input.is_contiguous(),
        }
    }

    /// How its kernels store an output.
    fn layout(&self, shape: &[usize]) -> Option<Layout> {
        match (self, shape.len()) {
            (Self::Attention { .. }, 4) => Layout::ordered(shape, &[0, 2, 1, 3]).ok(),
            _ => Layout::packed(shape).ok(),
        }
    }
}

fn joined(leading: &[usize], last: &[usize]) -> Shape {
    leading.iter().chain(last).copied().collect()
}
