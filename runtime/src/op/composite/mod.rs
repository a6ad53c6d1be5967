//! Composite primitives: common compositions as one kernel forward and one backward.
//!
//! A back end need not have any. `apply` is given each one's definition in other primitives, which runs
//! where there is no kernel.
//!
//! The forward kernel gives the results, and then statistics that only the backward kernel reads. That
//! one takes what is [saved](Saves), the statistics and a cotangent for each result, and gives a gradient
//! for each input but the *constants*, which come last. All operands can take further leading axes
//! together, which is how `vmap` batches them.
//!
//! No operand is empty. `x` is of a floating-point dtype, and *wide* means that dtype widened to `f32`.
//! Kernels compute in the wide dtype and round once. A *row* is the last axis of `x`.

mod shape;

/// An op that a back end may run as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Composite {
    /// Forward `[x] → [y]`, and backward `[y, dy] → [dx]`. A row that holds NaN or `+inf`, or only
    /// `-inf`, becomes NaN.
    Softmax {
        /// Whether `y` is the logarithm.
        log: bool,
    },
    /// `y = (x - mean) * rstd * weight + bias`, with `rstd = 1 / √(mean((x - mean)²) + eps)`.
    ///
    /// Forward `[x, weight?, bias?] → [y, stats]`, and backward
    /// `[x, weight?, bias?, stats, dy] → [dx, dweight?, dbias?]`. `stats` holds the wide pair
    /// `(mean, rstd)` of each row. Weight and bias are wide, with one shape `[groups.., len]`. `groups..`
    /// is a prefix of the shape of `x`, and each group of rows has its own row of them.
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
    /// The loss `y = -row[label]` of each row of wide log-probabilities, and how many labels are not ignored.
    ///
    /// Forward `[x, labels] → [y, count]`, for `x` of `[examples, classes]`, which is a constant. The labels are as in
    /// `CrossEntropy`, and `count` is an `i64`.
    NllLoss {
        /// The label whose rows have a loss of zero.
        ignored: i64,
    },
    /// Connectionist temporal classification: `y = -log Σ exp(Σₜ x[t, sₜ])`, over the paths `s` that start in one
    /// of the first two states, end in one of the last two, and move on by none, one or two at each step.
    ///
    /// Forward `[x, skips, lengths] → [y, alphas]`, and backward `[x, skips, lengths, y, alphas, dy] → [dx]`. `x` is
    /// wide and `[time, states]`. `skips` is a `bool` for each state: whether a move by two may end there, which is false for even ones. `lengths`
    /// is the `i64` pair of the steps and states in use, which kernels clamp. `alphas` has the logarithm of the sum
    /// over the paths up to each element of `x`. Without a path, `y` is infinite and `dx` is zero.
    Ctc,
    /// The wide mean of each row, and `var = Σ (x - mean)² / divisor`. Both are measured from the row's
    /// first element, so that a constant row has a variance of exactly zero.
    ///
    /// Forward `[x] → [var, mean]`, and backward `[x, var, mean, dvar, dmean] → [dx]`.
    VarMean {
        /// The length of a row, less the correction.
        divisor: f64,
    },
    /// Each of the `len` elements of a row of `y` is the product of those of `x` whose `index` names it, or one.
    ///
    /// Forward `[x, index] → [y]`, and backward `[x, index, dy] → [dx]`, which divides by no element. `index` is of
    /// `i64` and has the shape of `x`. One out of range is an [`Index`](crate::ErrorKind::Index) error of both kernels.
    ScatterProduct {
        /// The length of a row of `y`.
        len: usize,
        /// The user's axis, which that error names.
        axis: usize,
    },
    /// The wide mean and biased variance of each example's groups of neighbouring channels, for `x` of
    /// `[examples, outer, channels, inner]`. Batch norm has one example, and a group for each channel.
    ///
    /// Forward `[x] → [mean, var]`, each `[examples, groups]`. `x` is a constant.
    ChannelMoments {
        /// It divides the channels.
        groups: usize,
    },
    /// `y = (x - mean) / √(var + eps) * weight + bias`, for `x`, `mean` and `var` as in `ChannelMoments`,
    /// and a wide weight and bias of `[channels]`. The moments are an op of their own, so that running
    /// statistics can be updated before this one, which then fuses with the activation after it.
    ///
    /// Forward `[x, weight, bias, mean, var] → [y]`, and backward `[x, weight, bias, mean, var, dy] →
    /// [dx, dweight, dbias]`.
    ChannelNorm {
        /// Added under the root.
        eps: f64,
        /// Whether `mean` and `var` are the moments of `x`, so that `dx` includes their dependence on it.
        own_moments: bool,
    },
    /// Batch norm's running statistics after one more batch. They stay as they were unless all new ones are
    /// finite.
    ///
    /// Forward `[running mean, running var, mean, var, batches] → [running mean, running var, batches]`. The
    /// first two are `[channels]`, the next two are that and wide, and `batches` is one `i64`. All are constants.
    RunningMoments {
        /// The batch's share. Without it, that is one over the new count of batches.
        momentum: Option<f64>,
        /// It multiplies the batch's variance.
        correction: f64,
    },
    /// Turns pairs of the leading features of each row by the angles whose wide cosines and sines are
    /// given, in a row of one for each pair. Inputs have dense last axes and any other strides.
    ///
    /// Forward `[x, cos, sin] → [y]`, and backward `[cos, sin, dy] → [dx]`.
    Rotary {
        /// Whether pair `i` is features `2i` and `2i + 1`. Otherwise it is `i` and `i + pairs`.
        adjacent: bool,
    },
    /// Linear interpolation of `x`, which is `[height, width, channels]` or `[depth, height, width, channels]`,
    /// at the points of a wide `grid` of `[points, 2 or 3]`. Their coordinates begin with that along the
    /// width, and go from -1 to 1 across `x`. A point with a NaN gives NaN, and adds nothing to `dx`.
    ///
    /// Forward `[x, grid] → [y]` of `[points, channels]`, and backward `[x, grid, dy] → [dx, dgrid]`.
    GridSample {
        /// What lies outside `x`.
        border: Border,
        /// Whether -1 and 1 are the centres of the outer pixels. Otherwise they are their outer edges.
        align_corners: bool,
    },
    /// One direction of a recurrent layer, with PyTorch's gates. `x` is the projected input, of `[batch,
    /// time, gates · hidden]`, and `weight` and `bias`, of its dtype, project the hidden state. States are
    /// wide and `[batch, hidden]`, and `y` is the wide hidden state at each time. `gates` holds four wide
    /// values for each element of `y`, and `cells` one.
    ///
    /// An LSTM's forward is `[x, weight, bias, h, c] → [y, last c, gates, cells]`, and a GRU's
    /// `[x, weight, bias, h] → [y, gates]`.
    Recurrent {
        /// What a step computes.
        cell: Cell,
        /// Whether it begins at the last time.
        reverse: bool,
    },
    /// `y = dropout(softmax(scale q·kᵀ + masks))·v`, for `q` of `[batch, heads, queries, width]`, `k` of
    /// `[batch, groups, keys, width]` and `v` of `[batch, groups, keys, values]`. Head `h` uses group
    /// `h / (heads / groups)`. A query that sees no key gets zeros.
    ///
    /// Forward `[q, k, v, masks.., draws?] → [y, lse, rest]`, and backward from all those and `dy` to
    /// `[dq, dk, dv]`. A mask is `[batch, heads, queries, keys]`, where all but the batch may have length
    /// one. It is `bool` and true for a visible key, or wide and added to the scores. `lse` is the packed,
    /// wide `[batch, heads, queries]` of `log Σ exp(score)`, and `rest` is what that lost in rounding,
    /// which matters for large scores. Inputs have dense last axes and any other strides. `y` and the
    /// gradients are stored with their two middle axes exchanged, so that joining the heads copies
    /// nothing. As in flash attention, the backward kernel may rely on `y` as it was rounded.
    Attention {
        /// Finite and positive.
        scale: f64,
        /// Whether query `i` sees only keys up to `i + keys - queries`.
        causal: bool,
        /// How many masks there are.
        masks: u8,
        /// With it, there are `draws`.
        dropout: Option<Dropout>,
    },
}

/// What [sampling](Composite::GridSample) finds outside an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Border {
    /// Zeros.
    Zeros,
    /// The nearest pixel. From the centre of that on, a coordinate has no gradient.
    Clamp,
    /// The image, mirrored at -1 and 1 again and again.
    Mirror,
}

/// The kind of a [recurrent layer](Composite::Recurrent).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// Input, forget, candidate and output gates, and a cell state beside the hidden one.
    Lstm,
    /// Reset, update and candidate gates.
    Gru,
}

impl Cell {
    /// How many gates it has.
    pub fn gates(self) -> usize {
        2 + self.states()
    }

    /// How many states it has.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }
}

/// Dropout of [attention](Composite::Attention)'s weights. A weight is kept where a uniform `f32`
/// [draw](super::Fill::Random) of `[examples, heads, queries, keys]` is at least `probability`. The input
/// `draws`, an `i64` of `[batch]`, says which of those examples each of the batch is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// Above zero, and at most one.
    pub probability: f64,
    /// The generator's seed.
    pub key: u64,
    /// Which of the generator's draws this is.
    pub stream: u64,
}

/// Which of a composite's two kernels is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the inputs to the results and the statistics.
    Forward,
    /// From the cotangents to the gradients.
    Backward,
}

/// What a backward kernel takes before the statistics.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Saves {
    /// The inputs of the forward kernel.
    Inputs,
    /// Its results, which have the shapes and dtypes of its inputs.
    Results,
    /// The inputs, and then the results.
    Both,
    /// The constants. The op is linear in its first input, which is like its result.
    Constants,
}

/// All that the runtime and the transforms know of a composite, beside its shapes.
#[derive(Clone, Copy)]
pub struct Schema {
    /// Its name in graphs and traces.
    pub name: &'static str,
    /// How many of its outputs are results.
    pub results: usize,
    /// How many statistics follow them.
    pub statistics: usize,
    /// How many of its last inputs have no gradient.
    pub constants: usize,
    /// What its backward kernel needs.
    pub saves: Saves,
    /// Whether its kernels have a single batch axis, to which `vmap` must join its own.
    pub has_one_batch_axis: bool,
}

impl Composite {
    /// Its schema.
    #[inline]
    pub fn schema(&self) -> Schema {
        let rows = |name, results, statistics, saves| Schema {
            name,
            results,
            statistics,
            constants: 0,
            saves,
            has_one_batch_axis: false,
        };
        match self {
            Self::Softmax { log: false } => rows("fused softmax", 1, 0, Saves::Results),
            Self::Softmax { log: true } => rows("fused log_softmax", 1, 0, Saves::Results),
            Self::Norm { centred: true, .. } => rows("fused layer_norm", 1, 1, Saves::Inputs),
            Self::Norm { centred: false, .. } => rows("fused rms_norm", 1, 1, Saves::Inputs),
            Self::CrossEntropy { .. } => {
                Schema { constants: 1, ..rows("fused cross_entropy", 1, 1, Saves::Inputs) }
            }
            Self::NllLoss { .. } => {
                Schema { constants: 2, ..rows("fused nll_loss", 2, 0, Saves::Inputs) }
            }
            Self::Ctc => Schema { constants: 2, ..rows("fused ctc", 1, 1, Saves::Both) },
            Self::VarMean { .. } => rows("fused var_mean", 2, 0, Saves::Both),
            Self::ScatterProduct { .. } => {
                Schema { constants: 1, ..rows("fused scatter_product", 1, 0, Saves::Inputs) }
            }
            Self::ChannelMoments { .. } => {
                Schema { constants: 1, ..rows("fused channel_moments", 2, 0, Saves::Inputs) }
            }
            Self::ChannelNorm { .. } => {
                Schema { constants: 2, ..rows("fused channel_norm", 1, 0, Saves::Inputs) }
            }
            Self::RunningMoments { .. } => {
                Schema { constants: 5, ..rows("fused running_moments", 3, 0, Saves::Inputs) }
            }
            Self::Rotary { .. } => {
                Schema { constants: 2, ..rows("fused rotary", 1, 0, Saves::Constants) }
            }
            Self::GridSample { .. } => rows("fused grid_sample", 1, 0, Saves::Inputs),
            Self::Recurrent { cell: Cell::Lstm, .. } => rows("fused lstm", 2, 2, Saves::Both),
            Self::Recurrent { cell: Cell::Gru, .. } => rows("fused gru", 1, 1, Saves::Both),
            Self::Attention { masks, dropout, .. } => Schema {
                constants: usize::from(*masks) + usize::from(dropout.is_some()),
                has_one_batch_axis: true,
                ..rows("fused attention", 1, 2, Saves::Both)
            },
        }
    }
}
