//! The tensor handle. Its ops are in the files beside this one, a family each.

mod activation;
mod attention;
mod autograd;
mod channel_norm;
mod compare;
mod composite;
mod contract;
mod create;
mod ctc;
mod cuda_kernel;
mod custom;
mod display;
mod einsum;
mod frame;
mod functions;
mod gather;
mod image;
mod index;
mod join;
mod loss;
mod math;
mod matrix;
mod ndarray;
mod norm;
mod operators;
mod pointwise;
mod precision;
mod quantized;
mod random;
mod read;
mod recurrent;
mod reduce;
mod reinterpret;
mod rotary;
mod rotary_tables;
mod search;
mod shape;
mod sliding;
mod sort;
mod statistics;
mod valid;
mod values;

use cantus_autograd::Value;
use cantus_runtime::error;

pub(crate) use channel_norm::Batch;
pub(crate) use contract::contract;
pub use cuda_kernel::{CudaKernel, CudaLaunch};
pub use custom::{CustomOp, CustomOutput};
pub(crate) use frame::{composed, op, primitive, serve, several};
pub(crate) use pointwise::{broadcast_shapes, expand, pointwise};
pub(crate) use random::require;
pub(crate) use rotary_tables::{Frequencies, forget_rotary_tables, rotary_waves};
pub(crate) use valid::Valid;
pub(crate) use values::{all_tensors, first_tensors, outputs_of, values_of};

use crate::args::Int;
use crate::{DType, Device, Error, Forward, Result};

/// A handle to an array of numbers on a device. It is cheap to clone, and `Send` and `Sync`.
///
/// **Ops return at once.** They are queued on the device, and only reading ([`item`](Self::item),
/// [`to_vec`](Self::to_vec), [`read`](Self::read), printing) waits, for that value alone.
///
/// **Tensors are values.** `x += y` rebinds `x`, and clones and views keep the old value. The buffer is
/// reused when nobody else holds it.
///
/// **Ops do not panic.** One that cannot run gives a failed tensor, and so does every op that uses it.
/// Whatever looks at a tensor returns the error, which names the op and the line that called it.
///
/// ```
/// # use cantus::prelude::*;
/// let cpu = Device::cpu(0);
/// let x = Tensor::new([[1f32, 2.], [3., 4.]], &cpu);
/// assert_eq!((&x * 2.0 + 1.0).sum(0).to_vec::<f32>()?, [10., 14.]);
///
/// let wrong = x.matmul(&Tensor::ones([3, 3], &cpu)).relu();
/// assert_eq!(wrong.shape().unwrap_err().op(), Some("matmul"));
/// # Ok::<(), cantus::Error>(())
/// ```
///
/// # Differences from PyTorch
///
/// The manual's page "Coming from PyTorch" has the common ones. These are the rarer ones.
///
/// ## Dtypes
///
/// - `u16`, `u32` and `u64` are ordinary integers. Signed with unsigned gives the smallest signed type
///   that holds both, at most `i64`. Sums of `u64` are `u64`; all other integers sum to `i64`, as in
///   PyTorch.
/// - `f16` with a complex number gives `c64`, and `any` and `all` of `u8` give `bool`. `einsum` of
///   integers keeps their dtype, even for a lone sum such as `"i->"`.
/// - A float that is out of an integer's range saturates to 64 bits, with 0 for NaN, and then wraps.
/// - A number outside an integer dtype is compared by its true value, so with `u8`, `x > -1` is true.
///   `+ - * & | ^` wrap it. Other integer ops, and `full`, refuse it.
/// - `masked_fill` rounds a number outside `f16` to infinity, where PyTorch fails.
/// - `arange` of fractions to an integer dtype truncates the results, not the arguments.
/// - `autocast` runs one list of ops in `f32` on all devices, close to that of PyTorch on CUDA.
/// - Complex dtypes are refused by `silu`, `logaddexp`, `logcumsumexp`, `logit`, `rms_norm`, `l1_loss`,
///   convolutions, `Adam`, `AdamW` and `RmsProp`, and integers by convolutions and pooling. `bool` is
///   refused by `sign`, by `pow` of two `bool`s, and by the few forms of `einsum`, `tensordot` and
///   `linear` that PyTorch runs.
///
/// ## Shapes and results
///
/// - A `u8` tensor as an index holds positions. Only `bool` is a mask.
/// - Ties in `sort`, `topk` and `median` are always stable.
/// - `searchsorted` takes NaN as the largest value in the sorted rows too.
/// - `dropout` turns a dropped infinity into 0, not NaN.
/// - `multinomial` without replacement fails if too few weights are positive, where PyTorch can draw a
///   class of weight 0.
/// - These are errors: a `[0]` tensor of the wrong rank in `cat`, an empty index of the wrong rank in
///   `gather` or `scatter`, summed axes that broadcast in `tensordot`, and a size of 0 in
///   adaptive pooling.
///
/// Cantus accepts some calls that PyTorch refuses:
///
/// - Negative steps, which give a view.
/// - A number as the second operand of `maximum`, `minimum`, `atan2` and `complex`.
/// - `complex` and `isclose` of any real dtypes, subtraction with one `bool` operand, and `topk` of
///   `bool`.
/// - `masked_fill` with a value that broadcasts, and `nll_loss` of probabilities.
/// - Attention with both a mask and `causal`, with an integer mask, or with fewer key heads and no
///   `enable_gqa`.
/// - Reflection padding at any rank, and negative padding that cuts into the other side's padding.
/// - Max-pooling of zero channels, and `group_norm` of a single value.
///
/// ## Derivatives
///
/// - Of several `scatter` writes to one place, only the last gets a gradient.
/// - The derivative of `floor_divide` is zero, not an error.
/// - `unique` has a derivative. That of `binary_cross_entropy` is the true one where the input equals a
///   target of 0 or 1, where PyTorch gives 0.
/// - `requires_grad` always gives a new leaf, like `detach().requires_grad_()`.
/// - Under `no_grad`, an op with nothing to do, such as `to` the same device, gives a result that does
///   not require grad.
/// - In `clamp` below equal tensor bounds, `min` gets the gradient. In PyTorch neither bound does.
/// - The gradients of `logsumexp` sum to one even for values near 1e200.
/// - The second derivative of `elu` at 0 is that of the left side, like the first. The mixed one of
///   `pow(a, b)` at `b = 0` is the true value, `1 / a`. PyTorch gives 0 for both.
/// - Some gradients of NaN results differ; see [`transform`](crate::transform).
#[derive(Clone)]
#[must_use = "ops return a new tensor and change nothing"]
pub struct Tensor(pub(crate) Result<Value>);

impl Tensor {
    /// A tensor that has failed with `error`.
    pub fn failed(error: Error) -> Self {
        Self(Err(error))
    }

    /// Lets code that returns a tensor use `?`: an error becomes a failed tensor.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// fn merge_heads(x: &Tensor) -> Tensor {
    ///     Tensor::attempt(|| {
    ///         let [batch, _, time, _] = x.dims()?;
    ///         Ok(x.transpose(1, 2).reshape((batch, time, -1)))
    ///     })
    /// }
    /// assert!(merge_heads(&Tensor::from([1, 2])).shape().is_err());
    /// ```
    pub fn attempt(body: impl FnOnce() -> Result<Self>) -> Self {
        body().unwrap_or_else(Self::failed)
    }

    /// The lengths of its axes. This and the other descriptions never wait, and fail only with errors
    /// that were known when the ops were called.
    pub fn shape(&self) -> Result<&[usize]> {
        Ok(self.valid()?.shape())
    }

    /// The lengths of its axes, which must number `N`: `let [batch, width] = x.dims()?;`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        op("dims", [self], |[x]| {
            x.shape().try_into().map_err(|_| error!(Shape, "expected {N} axes, found {}", x.rank()))
        })
    }

    /// The length of one axis.
    #[track_caller]
    pub fn dim(&self, axis: impl Int) -> Result<usize> {
        op("dim", [self], |[x]| Ok(x.shape()[x.axis(axis)?]))
    }

    /// The number of its axes.
    pub fn rank(&self) -> Result<usize> {
        Ok(self.valid()?.rank())
    }

    /// The number of its elements.
    pub fn numel(&self) -> Result<usize> {
        Ok(self.valid()?.numel())
    }

    /// The step in memory between neighbours along each axis, in elements. It is zero along a broadcast
    /// axis, negative along a flipped one, and means nothing along one of length one. Ops choose the
    /// layouts of their results, which may differ from PyTorch's.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// assert_eq!(Tensor::from([[1, 2, 3], [4, 5, 6]]).t().strides()?, [1, 3]);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    pub fn strides(&self) -> Result<&[isize]> {
        let value = self.0.as_ref().map_err(Error::clone)?;
        let strides = value.storage().layout().strides();
        Ok(&strides[strides.len() - value.rank()..])
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Result<DType> {
        Ok(self.valid()?.dtype())
    }

    /// The device that holds it.
    pub fn device(&self) -> Result<Device> {
        Ok(self.valid()?.device())
    }

    /// The same values on `device`, copied once they are computed. Gradients flow back the same way.
    #[doc = example!([1, 2].to(&Device::cpu(1)).to(&cpu) => [1, 2])]
    #[track_caller]
    pub fn to(&self, device: &Device) -> Self {
        primitive("to", [self], |[x]| x.value().to(device.0))
    }

    /// Runs a layer on it, so that layers chain from left to right.
    #[doc = example!([-1.0, 2.0].apply(&Tensor::relu) => [0.0, 2.0])]
    #[track_caller]
    pub fn apply(&self, layer: &(impl Forward + ?Sized)) -> Self {
        layer.forward(self)
    }

    pub(crate) fn of(value: Value) -> Self {
        Self(Ok(value))
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Self {
        self
    }
}
