//! Loss functions.

use std::cell::LazyCell;

use cantus_runtime::ensure;
use cantus_runtime::op::Composite;

use super::composite::{composite, defined};
use super::precision::precise;
use super::{Valid, composed, require};
use crate::args::keep;
use crate::linalg::{Tangent, with_rule};
use crate::options::{Bce, ClassLoss, Huber, KlDiv, Reduction, SmoothL1};
use crate::parallel::class_mean;
use crate::{DType, Result, Tensor};

pub(super) fn reduce(losses: Tensor, reduction: Reduction) -> Tensor {
    match reduction {
        Reduction::Mean => losses.mean_all(),
        Reduction::Sum => losses.sum_all(),
        Reduction::None => losses,
        Reduction::BatchMean => {
            losses.sum_all() / losses.shape().map_or(1, |own| own.first().map_or(1, |&len| len))
        }
    }
}

/// A loss on each pair of elements. Unlike PyTorch, it refuses to broadcast: a `[n, 1]` output against
/// `[n]` targets is almost always a mistake.
fn paired(
    sides: [Valid<'_>; 2],
    reduction: Reduction,
    loss: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (dtype, [x, target]) = widened_pair(sides)?;
    Ok(reduce(loss(&x, &target)?, reduction).cast(precise(dtype)))
}

/// The dtype that they meet in, and both in the one that it is computed in.
fn widened_pair([x, target]: [Valid<'_>; 2]) -> Result<(DType, [Tensor; 2])> {
    ensure!(x.shape() == target.shape(), Shape, "the target must have the input's shape");
    let dtype = x.dtype().promote(target.dtype());
    ensure!(dtype.is_float(), DType, "a floating-point tensor is needed, not {dtype}");
    Ok((dtype, [x, target].map(|side| side.cast(dtype.widened()))))
}

/// Half the square of `gap` up to a size of `turn`, and linear beyond.
fn huber(gap: &Tensor, turn: f64) -> Result<Tensor> {
    let forward = move |[gap]: [Tensor; 1]| {
        let size = gap.abs();
        let clipped = size.clamp_max(turn);
        Ok([(size - &clipped * 0.5) * clipped])
    };
    let rule = move |[gap]: [Tensor; 1], _, [tangent]: [Tangent; 1]| {
        Ok([tangent.times(&gap.abs().ge(turn).if_else(gap.sign() * turn, &gap))])
    };
    with_rule("huber", [gap], forward, rule).map(|[loss]| loss)
}

/// `log(p)`, or `log(1 - p)` for the `complement`. As in PyTorch, the value is at least -100 and the
/// slope at most 1e12, so that a saturated prediction has a finite loss and gradient.
fn bounded_log(p: &Tensor, complement: bool) -> Tensor {
    let log = |p: &Tensor| if complement { (-p).log1p() } else { p.log() };
    let share = if complement { 1 - p } else { p.clone() };
    let is_tiny = share.lt(1e-12);
    let line = log(&p.detach()).maximum(-100) + (&share - share.detach()) * 1e12;
    is_tiny.if_else(line, log(&is_tiny.if_else(0.5, p)))
}

/// The binary cross-entropies `losses`, each times its weight.
fn weighted(losses: Tensor, options: &Bce) -> Result<Tensor> {
    let Some(weight) = &options.weight else { return Ok(losses) };
    Ok(weight.cast(losses.dtype()?).broadcast_to(losses.shape()?) * losses)
}

/// The axis of the classes: the second, or the only one.
fn class_axis(x: Valid<'_>) -> Result<usize> {
    x.axis(usize::from(x.rank() > 1))
}

/// The loss of each label that is `counted`, given log-probabilities along `axis`.
fn label_losses(
    log_p: &Tensor,
    axis: usize,
    labels: &Tensor,
    counted: &Tensor,
    smoothing: f64,
) -> Result<Tensor> {
    let mut gains = log_p.gather(axis, &counted.if_else(labels, 0).unsqueeze(axis)).squeeze(axis);
    if smoothing > 0.0 {
        gains = gains * (1.0 - smoothing) + log_p.sum(axis) * (smoothing / log_p.dim(axis)? as f64);
    }
    Ok(counted.if_else(-gains, 0))
}

/// The loss of each row of logits.
fn cross_entropy(x: &Tensor, labels: &Tensor, ignored: i64, smoothing: f64) -> Result<Tensor> {
    let definition = defined(move |inputs| {
        let (x, axis) = (inputs[0].valid()?.to_wide()?, inputs[0].rank()? - 1);
        let peak = x.valid()?.peak(&[axis]);
        let shifted = x - &peak;
        let log_total = shifted.exp().sum(keep(axis)).log();
        let (log_p, labels) = (shifted - &log_total, &inputs[1]);
        let losses = label_losses(&log_p, axis, labels, &labels.ne(ignored), smoothing)?;
        Ok([losses, Tensor::cat(&[peak, log_total], axis)])
    });
    let op = Composite::CrossEntropy { ignored, smoothing };
    composite(op, &[x, labels], definition, None).map(|[losses]| losses)
}

/// The loss of each row of log-probabilities that no derivative follows, and how many labels count. For the usual
/// batch, each op of the definition takes longer to queue than to run.
fn constant_nll(log_p: &Tensor, labels: &Tensor, ignored: i64) -> Result<[Tensor; 2]> {
    let definition = defined(move |inputs| {
        let (axis, counted) = (inputs[0].rank()? - 1, inputs[1].ne(ignored));
        Ok([label_losses(&inputs[0], axis, &inputs[1], &counted, 0.0)?, counted.sum(-1)])
    });
    composite(Composite::NllLoss { ignored }, &[log_p, labels], definition, None)
}

/// The loss of logits, or else of log-probabilities.
fn class_loss(
    x: Valid<'_>,
    are_logits: bool,
    target: Valid<'_>,
    options: &ClassLoss,
) -> Result<Tensor> {
    x.check_float()?;
    let (axis, smoothing) = (class_axis(x)?, options.label_smoothing);
    let classes = x.shape()[axis];
    ensure!((0.0..=1.0).contains(&smoothing), Argument, "label smoothing cannot be {smoothing}");
    let weight = options.weight.as_ref().map(|weight| weight.cast(x.dtype().widened()));
    if let Some(weight) = &weight {
        ensure!(
            weight.shape()? == [classes],
            Shape,
            "each of the {classes} classes needs one weight"
        );
    }
    let weighted_log_p = || {
        let wide = x.cast(x.dtype().widened());
        let log_p = if are_logits { wide.log_softmax(axis) } else { wide };
        weight
            .iter()
            .fold(log_p, |log_p, weight| log_p * weight.broadcast_trailing(&x.shape()[axis + 1..]))
    };
    if target.dtype().is_float() {
        let fits = target.shape() == x.shape();
        ensure!(
            fits,
            Shape,
            "a floating-point target is taken as probabilities, which must have the input's shape; labels must be integers"
        );
        ensure!(options.ignore_index < 0, Argument, "probabilities have no label to ignore");
        let shares =
            target.cast(x.dtype().widened()) * (1.0 - smoothing) + smoothing / classes as f64;
        return Ok(reduce(-(weighted_log_p() * shares).sum(axis), options.reduction));
    }

    let wanted = [&x.shape()[..axis], &x.shape()[axis + 1..]].concat();
    ensure!(
        target.shape() == wanted,
        Shape,
        "with classes on axis {axis}, the labels must have shape {wanted:?}"
    );
    let labels = target.to_positions()?;
    let counted = LazyCell::new(|| labels.ne(options.ignore_index));
    // The kernel would need a copy of `x` for each batch of labels under `vmap`.
    let is_constant_table = || {
        let [table, labels] = [x, target].map(|own| own.value().storage().layout().clone());
        x.rank() == 2
            && labels.shape().len() == 1
            && table.is_contiguous()
            && !x.is_differentiated()
    };
    let (losses, count) = if are_logits && weight.is_none() {
        (cross_entropy(&x.movedim(axis, -1), &labels, options.ignore_index, smoothing)?, None)
    } else if weight.is_none() && smoothing == 0.0 && is_constant_table() {
        let [losses, count] = constant_nll(&weighted_log_p(), &labels, options.ignore_index)?;
        (losses, Some(count))
    } else {
        (label_losses(&weighted_log_p(), axis, &labels, &counted, smoothing)?, None)
    };
    if options.reduction != Reduction::Mean {
        return Ok(reduce(losses, options.reduction));
    }
    let total_weight = match &weight {
        Some(weight) => counted.if_else(weight.at(counted.if_else(&labels, 0)), 0).sum_all(),
        None => count.unwrap_or_else(|| counted.sum_all()),
    };
    class_mean(&losses.sum_all(), &total_weight, target)
}

macro_rules! defaults {
    ($($(#[$doc:meta])* $name:ident $with:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, target: &Self) -> Self {
            self.$with(target, Default::default())
        }
    )*};
}

/// # Losses
///
/// Each is the mean over its elements, unless its `_with` form says otherwise.
impl Tensor {
    defaults! {
        /// The cross-entropy of logits of `[batch, classes, ..]` or `[classes]`. The target is integer
        /// labels, without the class axis, or probabilities of the same shape.
        #[doc = example!([[0.0, 0.0]].cross_entropy(&Tensor::from([1])) => 0.693)]
        cross_entropy cross_entropy_with,
        /// [`cross_entropy`](Self::cross_entropy) of log-probabilities rather than logits.
        #[doc = example!([[-1.0, -2.0]].nll_loss(&Tensor::from([1])) => 2.0)]
        nll_loss nll_loss_with,
        /// The squared difference from a target of the same shape.
        #[doc = example!([1.0, 2.0].mse_loss(&Tensor::from([1.0, 5.0])) => 4.5)]
        mse_loss mse_loss_with,
        /// The absolute difference from a target of the same shape.
        #[doc = example!([1.0, 2.0].l1_loss(&Tensor::from([1.0, 5.0])) => 1.5)]
        l1_loss l1_loss_with,
        /// Half the squared difference up to a distance of one, and linear beyond.
        #[doc = example!([0.0].huber_loss(&Tensor::from([3.0])) => 2.5)]
        huber_loss huber_loss_with,
        /// The binary cross-entropy of logits, against probabilities of the same shape.
        #[doc = example!([0.0].bce_with_logits(&Tensor::from([1.0])) => 0.693)]
        bce_with_logits bce_with_logits_with,
        /// The binary cross-entropy of probabilities, against others of the same shape. Each logarithm
        /// is at least -100. [`bce_with_logits`](Self::bce_with_logits) is more accurate after a sigmoid.
        #[doc = example!([0.5].binary_cross_entropy(&Tensor::from([1.0])) => 0.693)]
        binary_cross_entropy binary_cross_entropy_with,
        /// [`huber_loss`](Self::huber_loss), scaled so that its slope far from the target is one.
        #[doc = example!([0.0].smooth_l1_loss(&Tensor::from([3.0])) => 2.5)]
        smooth_l1_loss smooth_l1_loss_with,
        /// The terms of the Kullback-Leibler divergence of log-probabilities from a target of
        /// probabilities: `target * (log(target) - self)`.
        #[doc = example!([-1.0, -2.0].kl_div(&Tensor::from([1.0, 0.0])) => 0.5)]
        kl_div kl_div_with,
    }

    /// [`cross_entropy`](Self::cross_entropy), with options.
    #[doc = example!([[0.0, 0.0], [9.0, 0.0]].cross_entropy_with(&Tensor::from([0, 1]), ClassLoss::new().ignore_index(1)) => 0.693)]
    #[track_caller]
    pub fn cross_entropy_with(&self, target: &Self, options: ClassLoss) -> Self {
        composed("cross_entropy", [self, target], |[x, target]| {
            Ok(class_loss(x, true, target, &options)?.cast(precise(x.dtype())))
        })
    }

    /// [`nll_loss`](Self::nll_loss), with options.
    #[track_caller]
    pub fn nll_loss_with(&self, target: &Self, options: ClassLoss) -> Self {
        composed("nll_loss", [self, target], |[x, target]| {
            Ok(class_loss(x, false, target, &options)?.cast(precise(x.dtype())))
        })
    }

    /// [`mse_loss`](Self::mse_loss), with another reduction.
    #[doc = example!([1.0, 2.0].mse_loss_with(&Tensor::from([1.0, 5.0]), Reduction::None) => [0.0, 9.0])]
    #[track_caller]
    pub fn mse_loss_with(&self, target: &Self, reduction: Reduction) -> Self {
        composed("mse_loss", [self, target], |pair| {
            paired(pair, reduction, |x, y| Ok((x - y).square()))
        })
    }

    /// [`l1_loss`](Self::l1_loss), with another reduction.
    #[track_caller]
    pub fn l1_loss_with(&self, target: &Self, reduction: Reduction) -> Self {
        composed("l1_loss", [self, target], |pair| {
            paired(pair, reduction, |x, y| Ok((x - y).abs()))
        })
    }

    /// [`huber_loss`](Self::huber_loss), with options.
    #[track_caller]
    pub fn huber_loss_with(&self, target: &Self, options: Huber) -> Self {
        let Huber { delta, reduction } = options;
        composed("huber_loss", [self, target], |pair| {
            ensure!(delta > 0.0, Argument, "delta must be positive, not {delta}");
            paired(pair, reduction, |x, y| huber(&(x - y), delta))
        })
    }

    /// [`smooth_l1_loss`](Self::smooth_l1_loss), with options.
    #[doc = example!([0.0].smooth_l1_loss_with(&Tensor::from([1.0]), SmoothL1::new().beta(2.0)) => 0.25)]
    #[track_caller]
    pub fn smooth_l1_loss_with(&self, target: &Self, options: SmoothL1) -> Self {
        let SmoothL1 { beta, reduction } = options;
        composed("smooth_l1_loss", [self, target], |pair| {
            ensure!((0.0..f64::INFINITY).contains(&beta), Argument, "beta cannot be {beta}");
            paired(pair, reduction, |x, y| {
                Ok(if beta == 0.0 { (x - y).abs() } else { huber(&(x - y), beta)? / beta })
            })
        })
    }

    /// [`kl_div`](Self::kl_div), with options.
    #[doc = example!([[-1.0, -2.0]].kl_div_with(&Tensor::from([[1.0, 0.0]]), KlDiv::new().reduction(Reduction::BatchMean)) => 1.0)]
    #[track_caller]
    pub fn kl_div_with(&self, target: &Self, options: KlDiv) -> Self {
        composed("kl_div", [self, target], |pair| {
            paired(pair, options.reduction, |x, y| {
                Ok(if options.log_target { y.exp() * (y - x) } else { y.xlogy(y) - y * x })
            })
        })
    }

    /// [`binary_cross_entropy`](Self::binary_cross_entropy), with options.
    #[doc = example!([0.5].binary_cross_entropy_with(&Tensor::from([1.0]), Bce::new().weight(&Tensor::from(2.0))) => 1.386)]
    #[track_caller]
    pub fn binary_cross_entropy_with(&self, target: &Self, options: Bce) -> Self {
        composed("binary_cross_entropy", [self, target], |pair| {
            paired(pair, options.reduction, |p, y| {
                let are_shares = p.ge(0) & p.le(1) & y.ge(0) & y.le(1);
                let p = require(p, &are_shares, &"an input or a target is not from 0 to 1")?;
                let mut positive = y * bounded_log(&p, false);
                if let Some(weight) = &options.pos_weight {
                    positive *= weight.cast(p.dtype()?);
                }
                weighted((y - 1) * bounded_log(&p, true) - positive, &options)
            })
        })
    }

    /// [`bce_with_logits`](Self::bce_with_logits), with options.
    #[track_caller]
    pub fn bce_with_logits_with(&self, target: &Self, options: Bce) -> Self {
        composed("bce_with_logits", [self, target], |pair| {
            paired(pair, options.reduction, |x, y| {
                // The loss of a positive target, `-log(sigmoid(x))`.
                let mut surprise = (-x).logaddexp(0);
                if let Some(weight) = &options.pos_weight {
                    surprise *= (weight.cast(x.dtype()?) - 1) * y + 1;
                }
                weighted((1.0 - y) * x + surprise, &options)
            })
        })
    }
}
