//! Instance normalisation.

use cantus_runtime::ensure;

use super::norm::{check_channels, for_op, running_statistics};
use super::{InstanceNormOptions, NormOptions};
use crate::args::{Creation, Ints};
use crate::tensor::{Valid, composed, serve};
use crate::{Forward, Module, Param, Result, Tensor};

/// Normalises each channel of each example of `[batch, channels, ..]`, over one or more further axes.
///
/// By default it has no parameters, and works alike in training and in evaluation. If it keeps running statistics,
/// evaluation uses those. An input that has failed, or that would make one infinite or NaN, leaves them as they were.
///
/// ```
/// # use cantus::prelude::*;
/// let layer = nn::InstanceNorm::new(1, &Device::cpu(0))?;
/// let x = Tensor::from([[[9f32, 11.0]], [[5.0, 1.0]]]);
/// assert_eq!(x.apply(&layer).round().to_vec::<f32>()?, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Module, Clone, Debug)]
pub struct InstanceNorm {
    /// Of shape `[channels]`. It starts as ones.
    pub weight: Option<Param>,
    /// Of shape `[channels]`. It starts as zeros.
    pub bias: Option<Param>,
    /// A buffer of shape `[channels]`. It starts as zeros.
    pub running_mean: Option<Param>,
    /// A buffer of shape `[channels]`. It starts as ones.
    pub running_var: Option<Param>,
    /// A buffer of one `i64`, which PyTorch saves with the running statistics and never changes.
    pub num_batches_tracked: Option<Param>,
    channels: usize,
    eps: f64,
    momentum: f64,
    #[module(training)]
    training: bool,
}

impl InstanceNorm {
    /// A layer for this many channels.
    #[track_caller]
    pub fn new(channels: usize, creation: impl Into<Creation>) -> Result<Self> {
        Self::new_with(channels, InstanceNormOptions::new(), creation)
    }

    /// [`new`](Self::new), with options.
    #[track_caller]
    pub fn new_with(
        channels: usize,
        options: InstanceNormOptions,
        creation: impl Into<Creation>,
    ) -> Result<Self> {
        let InstanceNormOptions { affine, eps, momentum, track_running_stats } = options;
        let creation = creation.into();
        serve("InstanceNorm::new", &[], || {
            let options = NormOptions::new().affine(affine).eps(eps);
            let [weight, bias] = options.params(&channels.to_list(), true, &creation)?;
            let [running_mean, running_var, num_batches_tracked] =
                running_statistics(track_running_stats, channels, momentum, &creation)?;
            Ok(Self {
                weight,
                bias,
                running_mean,
                running_var,
                num_batches_tracked,
                channels,
                eps,
                momentum,
                training: true,
            })
        })
    }

    /// Moves the running statistics toward the average of the examples' means and unbiased variances.
    fn track(&self, x: Valid<'_>, [mean, variance]: [&Param; 2]) -> Result<()> {
        let [variances, means] = x.to_wide()?.detach().flatten(2, -1).var_mean(-1);
        let blend = |old: &Param, new: Tensor| -> Result<Tensor> {
            let kept = old.tensor().detach().valid()?.to_wide()? * (1.0 - self.momentum);
            Ok((kept + new.mean(0) * self.momentum).cast(old.dtype()))
        };
        let new = [blend(mean, means)?, blend(variance, variances)?];
        let finite = new[0].isfinite().logical_and(&new[1].isfinite()).all(..);
        Param::update_all_if(&finite, &[(mean, &new[0]), (variance, &new[1])])
    }
}

impl Forward for InstanceNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        composed("instance_norm", [x], |[x]| {
            check_channels(x.shape(), self.channels)?;
            ensure!(
                x.rank() > 2,
                Shape,
                "an axis is needed after those of the batch and the channels"
            );
            let options = for_op(&self.weight, &self.bias, Some(self.eps));
            let running = self.running_mean.as_ref().zip(self.running_var.as_ref());
            if let Some((mean, variance)) = running.filter(|_| !self.training) {
                return Ok(x.batch_norm_with(&mean.tensor(), &variance.tensor(), options));
            }
            let y = x.instance_norm_with(options).0?;
            running.map_or(Ok(()), |running| self.track(x, running.into()))?;
            Ok(Tensor::of(y))
        })
    }
}
