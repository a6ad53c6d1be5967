//! Fast paths: common compositions as one kernel forward and one backward.
//!
//! A back end need not have any. Each stands beside a composed definition, which is its test oracle,
//! reports bad arguments, and serves the transforms.
//!
//! No operand is empty. `x` is of a floating-point dtype, and *wide* means that dtype widened to `f32`.
//! Kernels compute in the wide dtype and round once. But for attention, every operand is contiguous
//! (from any offset), and a *row* is the last axis of `x`. `dy` has the shape and dtype of `y`.

use smallvec::{SmallVec, smallvec};

use crate::{Array, DType, Layout, Result, Shape, View};

/// An op that a back end may run as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fused {
    /// Forward `[x] → [y]`, and backward `[y, dy] → [dx]`. A row that holds NaN or `+inf`, or only
    /// `-inf`, becomes NaN.
    Softmax {
        /// Whether `y` is the logarithm.
        log: bool,
    },
    /// `y = (x - mean) * rstd * weight + bias`, with `rstd = 1 / √(mean((x - mean)²) + eps)`.
    ///
    /// Forward `[x, weight?, bias?] → [y, stats]`, and backward
    /// `[x, weight?, stats, dy] → [dx, dweight?, dbias?]`. Weight, bias and their gradients are wide
    /// rows, and `stats` holds the wide pair `(mean, rstd)` of each row.
    Norm {
        /// Layer norm. Otherwise it is RMS norm, whose mean counts as zero.
        centred: bool,
        /// Added under the root.
        eps: f64,
        /// Whether there is a weight.
        has_weight: bool,
        /// Whether there is a bias.
        has_bias: bool,
    },
    /// With `p = log_softmax(row)`, a row's wide loss is `y = -(1 - smoothing) p[label] - smoothing
    /// mean(p)`. Without smoothing the second term is left out, since it may be infinite.
    ///
    /// Forward `[x, labels] → [y, stats]`, and backward `[x, labels, stats, dy] → [dx]`. Each row has one
    /// `i64` label, and in `stats` the wide pair `(max, log Σ exp(x - max))`. A label that is neither
    /// ignored nor in the row is an [`Index`](crate::ErrorKind::Index) error of the forward kernel.
    CrossEntropy {
        /// The label whose rows have a loss and a gradient of zero.
        ignored: i64,
        /// From zero to one.
        smoothing: f64,
    },
    /// `y = softmax(scale q·kᵀ)·v`, for `q` of `[batch, heads, queries, width]`, `k` of `[batch, groups,
    /// keys, width]` and `v` of `[batch, groups, keys, values]`. Head `h` uses group `h / (heads / groups)`.
    ///
    /// Forward `[q, k, v] → [y, stats]`, and backward `[q, k, v, y, stats, dy] → [dq, dk, dv]`. `stats` is
    /// the packed, wide `[batch, heads, queries]` of `log Σ exp(score)`. Inputs have dense last axes and
    /// any other strides. `y` and the gradients are stored with their two middle axes exchanged, so that
    /// joining the heads copies nothing. As in flash attention, the backward kernel may rely on `y` and
    /// `stats` as they were rounded.
    Attention {
        /// Finite and positive.
        scale: f64,
        /// Whether query `i` sees only keys up to `i + keys - queries`. Then `queries <= keys`.
        causal: bool,
    },
}

/// Which of a fused op's two kernels is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the inputs to `y`, and to what the backward kernel needs.
    Forward,
    /// From `dy` to the gradients.
    Backward,
}

type Outputs = SmallVec<[(Layout, DType); 3]>;

impl Fused {
    /// Its name in graphs and traces.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Softmax { log: false } => "fused softmax",
            Self::Softmax { log: true } => "fused log_softmax",
            Self::Norm { centred: true, .. } => "fused layer_norm",
            Self::Norm { centred: false, .. } => "fused rms_norm",
            Self::CrossEntropy { .. } => "fused cross_entropy",
            Self::Attention { .. } => "fused attention",
        }
    }

    /// Whether these are inputs of the forward kernel, up to their strides.
    pub(crate) fn fits(&self, inputs: &[Array]) -> bool {
        let [x, rest @ ..] = inputs else { return false };
        let [rows @ .., len] = x.shape() else { return false };
        let usable = |input: &Array| input.device() == x.device() && !input.layout().is_empty();
        let has = |input: &Array, shape, dtype| input.shape() == shape && input.dtype() == dtype;
        let fits = match (*self, rest) {
            (Self::Softmax { .. }, []) => true,
            (Self::Norm { has_weight, has_bias, .. }, _) => {
                let row = std::slice::from_ref(len);
                rest.len() == usize::from(has_weight) + usize::from(has_bias)
                    && rest.iter().all(|input| has(input, row, x.dtype().widened()))
            }
            (Self::CrossEntropy { smoothing, .. }, [labels]) => {
                (0.0..=1.0).contains(&smoothing) && has(labels, rows, DType::I64)
            }
            (Self::Attention { scale, causal }, [k, v]) => match (x.shape(), v.shape()) {
                (&[batch, heads, queries, width], &[other, groups, keys, _]) => {
                    (k.dtype(), v.dtype()) == (x.dtype(), x.dtype())
                        && other == batch
                        && k.shape() == [batch, groups, keys, width]
                        && heads.is_multiple_of(groups)
                        && (!causal || queries <= keys)
                        && (scale as f32).is_normal()
                        && scale > 0.0
                }
                _ => false,
            },
            _ => false,
        };
        fits && x.dtype().is_float() && inputs.iter().all(usable)
    }

    /// Whether a kernel can take `input` as it lies.
    pub(crate) fn takes(&self, input: &Layout) -> bool {
        let dense_rows = input.strides().last() == Some(&1);
        input.is_contiguous() || (matches!(self, Self::Attention { .. }) && dense_rows)
    }

    /// The layout and dtype of each output.
    pub(crate) fn outputs(&self, direction: Direction, inputs: &[Array]) -> Result<Outputs> {
        let (x, dtype) = (inputs[0].shape(), inputs[0].dtype());
        let (rows, row) = x.split_at(x.len() - 1);
        let wide = |shape: &[usize]| Layout::packed(shape).map(|layout| (layout, dtype.widened()));
        let pairs = || wide(&rows.iter().copied().chain([2]).collect::<Shape>());
        let like_x = || Layout::packed(x).map(|layout| (layout, dtype));
        let by_position = |shape: &[usize], width: usize| -> Result<_> {
            let stored = Layout::packed(&[shape[0], shape[2], shape[1], width])?;
            let seen = View::Permute(smallvec![0, 2, 1, 3]).apply(&stored)?;
            Ok((seen.unwrap_or(stored), dtype))
        };
        match (*self, direction) {
            (Self::Softmax { .. }, _) | (Self::CrossEntropy { .. }, Direction::Backward) => {
                Ok(smallvec![like_x()?])
            }
            (Self::Norm { .. }, Direction::Forward) => Ok(smallvec![like_x()?, pairs()?]),
            (Self::Norm { has_weight, has_bias, .. }, Direction::Backward) => {
                let affine = [has_weight, has_bias].into_iter().filter(|&has| has);
                std::iter::once(like_x()).chain(affine.map(|_| wide(row))).collect()
            }
            (Self::CrossEntropy { .. }, Direction::Forward) => Ok(smallvec![wide(rows)?, pairs()?]),
            (Self::Attention { .. }, Direction::Forward) => {
                Ok(smallvec![by_position(x, inputs[2].shape()[3])?, wide(rows)?])
            }
            (Self::Attention { .. }, Direction::Backward) => {
                inputs[..3].iter().map(|x| by_position(x.shape(), x.shape()[3])).collect()
            }
        }
    }
}
