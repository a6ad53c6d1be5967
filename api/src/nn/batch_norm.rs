//! Batch normalisation, whose running statistics change together or not at all.

use cantus_runtime::ensure;

use super::norm::{check_channels, for_op, running_statistics};
use super::{BatchNormOptions, NormOptions};
use crate::args::{Creation, Ints};
use crate::tensor::{Batch, composed, serve};
use crate::{DType, Forward, Module, Param, Result, Tensor};

/// Normalises each channel of `[batch, channels, ..]`, with any number of further axes.
///
/// Training uses the batch's statistics and updates the running ones, which evaluation uses. An input
/// that has failed, or that would make one of them infinite or NaN, leaves them all as they were.
///
/// ```
/// # use cantus::prelude::*;
/// let mut layer = nn::BatchNorm::new(1, &Device::cpu(0))?;
/// let x = Tensor::from([[9f32], [11.0]]);
/// assert_eq!(x.apply(&layer).round().to_vec::<f32>()?, [-1.0, 1.0]);
/// layer.set_training(false); // the running mean has moved from 0 to 1
/// assert_eq!(x.apply(&layer).round().to_vec::<f32>()?, [8.0, 10.0]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Module, Clone, Debug)]
pub struct BatchNorm {
    /// Of shape `[channels]`. It starts as ones.
    pub weight: Option<Param>,
    /// Of shape `[channels]`. It starts as zeros.
    pub bias: Option<Param>,
    /// A buffer of shape `[channels]`. It starts as zeros.
    pub running_mean: Option<Param>,
    /// A buffer of shape `[channels]`. It starts as ones.
    pub running_var: Option<Param>,
    /// A buffer of one `i64`, which counts the training passes.
    pub num_batches_tracked: Option<Param>,
    channels: usize,
    eps: f64,
    momentum: Option<f64>,
    #[module(training)]
    training: bool,
}

impl BatchNorm {
    /// A layer for this many channels.
    #[track_caller]
    pub fn new(channels: usize, creation: impl Into<Creation>) -> Result<Self> {
        Self::new_with(channels, BatchNormOptions::new(), creation)
    }

    /// [`new`](Self::new), with options.
    #[track_caller]
    pub fn new_with(
        channels: usize,
        options: BatchNormOptions,
        creation: impl Into<Creation>,
    ) -> Result<Self> {
        let BatchNormOptions { affine, eps, momentum, track_running_stats } = options;
        let creation = creation.into();
        serve("BatchNorm::new", &[], || {
            let options = NormOptions::new().affine(affine).eps(eps);
            let [weight, bias] = options.params(&channels.to_list(), true, &creation)?;
            let [running_mean, running_var, num_batches_tracked] = running_statistics(
                track_running_stats,
                channels,
                momentum.unwrap_or(0.0),
                &creation,
            )?;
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
}

impl Forward for BatchNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        composed("batch_norm", [x], |[x]| {
            check_channels(x.shape(), self.channels)?;
            let options = for_op(&self.weight, &self.bias, Some(self.eps));
            let (Some(mean), Some(variance)) = (&self.running_mean, &self.running_var) else {
                return Batch::new(x, &options)?.normalized();
            };
            if !self.training {
                return Ok(x.batch_norm_with(&mean.tensor(), &variance.tensor(), options));
            }
            let (batch, counter) = (Batch::new(x, &options)?, self.num_batches_tracked.as_ref());
            let has_share = self.momentum.is_some() || counter.is_some();
            ensure!(
                has_share,
                Argument,
                "without a momentum, batch norm needs `num_batches_tracked`"
            );
            let batches =
                counter.map_or_else(|| Tensor::zeros((), x.beside(DType::I64)), Param::tensor);
            let new = batch.tracked([mean.tensor(), variance.tensor(), batches], self.momentum)?;
            Param::update_all(&Vec::from_iter(
                [mean, variance].into_iter().chain(counter).zip(&new),
            ))?;
            batch.normalized()
        })
    }
}
