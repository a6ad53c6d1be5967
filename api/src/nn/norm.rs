//! Layers that normalise each example by its own statistics.

use cantus_runtime::ensure;

use super::{NormOptions, init};
use crate::args::{Creation, Ints, List};
use crate::options::Norm;
use crate::tensor::{composed, serve};
use crate::{DType, Forward, Module, Param, Result, Tensor};

impl NormOptions {
    /// A weight of ones and a bias of zeros, as far as they are wanted.
    pub(super) fn params(
        &self,
        shape: &[i64],
        usual_bias: bool,
        creation: &Creation,
    ) -> Result<[Option<Param>; 2]> {
        let is_shape = !shape.is_empty() && shape.iter().all(|&len| len >= 0);
        ensure!(is_shape, Argument, "the normalised shape cannot be {shape:?}");
        let eps = self.eps.unwrap_or(0.0);
        ensure!((0.0..f64::INFINITY).contains(&eps), Argument, "`eps` cannot be {eps}");
        let dtype = creation.dtype_or(DType::F32);
        ensure!(dtype.is_float(), DType, "a floating-point dtype is needed, not {dtype}");
        let has_bias = self.affine && self.bias.unwrap_or(usual_bias);
        Ok([
            self.affine.then(|| init::param(Tensor::ones(shape, creation))).transpose()?,
            has_bias.then(|| init::param(Tensor::zeros(shape, creation))).transpose()?,
        ])
    }
}

/// The running mean and variance of `channels` and the count of batches, if they are `wanted`.
pub(super) fn running_statistics(
    wanted: bool,
    channels: usize,
    momentum: f64,
    creation: &Creation,
) -> Result<[Option<Param>; 3]> {
    ensure!((0.0..=1.0).contains(&momentum), Argument, "the momentum cannot be {momentum}");
    if !wanted {
        return Ok([None, None, None]);
    }
    Ok([
        init::buffer(Tensor::zeros(channels, creation))?,
        init::buffer(Tensor::ones(channels, creation))?,
        init::buffer(Tensor::zeros((), creation.of(DType::I64)))?,
    ]
    .map(Some))
}

#[track_caller]
pub(super) fn for_op(weight: &Option<Param>, bias: &Option<Param>, eps: Option<f64>) -> Norm {
    let (weight, bias) = (weight.as_ref().map(Param::tensor), bias.as_ref().map(Param::tensor));
    Norm { weight, bias, eps, ..Norm::new() }
}

/// A layer without parameters would otherwise take any number of channels.
pub(super) fn check_channels(shape: &[usize], channels: usize) -> Result<()> {
    let fits = shape.get(1) == Some(&channels);
    ensure!(fits, Shape, "expected [batch, {channels}, ..], found {shape:?}");
    Ok(())
}

macro_rules! over_last_axes {
    ($($(#[$doc:meta])* $name:ident $op:ident $usual_bias:literal,)*) => {$(
        $(#[$doc])*
        #[derive(Module, Clone, Debug)]
        pub struct $name {
            /// Of the normalised shape. It starts as ones.
            pub weight: Option<Param>,
            /// Of the normalised shape. It starts as zeros.
            pub bias: Option<Param>,
            #[module(skip)]
            shape: List,
            eps: Option<f64>,
        }

        impl $name {
            /// A layer for inputs whose last axes have `shape`.
            #[track_caller]
            pub fn new(shape: impl Ints, creation: impl Into<Creation>) -> Result<Self> {
                Self::new_with(shape, NormOptions::new(), creation)
            }

            /// [`new`](Self::new), with options.
            #[track_caller]
            pub fn new_with(
                shape: impl Ints,
                options: NormOptions,
                creation: impl Into<Creation>,
            ) -> Result<Self> {
                serve(concat!(stringify!($name), "::new"), &[], || {
                    let shape = shape.to_list();
                    let [weight, bias] = options.params(&shape, $usual_bias, &creation.into())?;
                    Ok(Self { weight, bias, shape, eps: options.eps })
                })
            }
        }

        impl Forward for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                x.$op(&self.shape[..], for_op(&self.weight, &self.bias, self.eps))
            }
        }
    )*};
}

over_last_axes! {
    /// [`Tensor::layer_norm`], with a learned weight and bias.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let layer = nn::LayerNorm::new(2, &Device::cpu(0))?;
    /// assert_eq!(Tensor::from([1f32, 5.0]).apply(&layer).round().to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    LayerNorm layer_norm_with true,
    /// [`Tensor::rms_norm`], with a learned weight.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let layer = nn::RmsNorm::new_with(2, nn::NormOptions::new().eps(1e-6), &Device::cpu(0))?;
    /// assert_eq!(Tensor::from([5f32, 5.0]).apply(&layer).round().to_vec::<f32>()?, [1.0, 1.0]);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    RmsNorm rms_norm_with false,
}

/// [`Tensor::group_norm`], with a learned weight and bias for each channel.
///
/// ```
/// # use cantus::prelude::*;
/// let cpu = Device::cpu(0);
/// let layer = nn::GroupNorm::new(2, 6, &cpu)?;
/// assert_eq!(Tensor::randn([1, 6, 4, 4], &cpu).apply(&layer).shape()?, [1, 6, 4, 4]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Module, Clone, Debug)]
pub struct GroupNorm {
    /// Of shape `[channels]`. It starts as ones.
    pub weight: Option<Param>,
    /// Of shape `[channels]`. It starts as zeros.
    pub bias: Option<Param>,
    groups: usize,
    channels: usize,
    eps: Option<f64>,
}

impl GroupNorm {
    /// A layer for `[batch, channels, ..]`, whose channels fall into `groups`.
    #[track_caller]
    pub fn new(groups: usize, channels: usize, creation: impl Into<Creation>) -> Result<Self> {
        Self::new_with(groups, channels, NormOptions::new(), creation)
    }

    /// [`new`](Self::new), with options.
    #[track_caller]
    pub fn new_with(
        groups: usize,
        channels: usize,
        options: NormOptions,
        creation: impl Into<Creation>,
    ) -> Result<Self> {
        serve("GroupNorm::new", &[], || {
            let divides = groups > 0 && channels.is_multiple_of(groups);
            ensure!(divides, Argument, "{channels} channels do not make {groups} groups");
            let [weight, bias] = options.params(&channels.to_list(), true, &creation.into())?;
            Ok(Self { weight, bias, groups, channels, eps: options.eps })
        })
    }
}

impl Forward for GroupNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        composed("group_norm", [x], |[x]| {
            check_channels(x.shape(), self.channels)?;
            Ok(x.group_norm_with(self.groups, for_op(&self.weight, &self.bias, self.eps)))
        })
    }
}
