//! Reductions that are composed from sums: means, spreads and norms.

use cantus_runtime::ensure;
use cantus_runtime::op::Composite;

use super::composite::{composite, defined};
use super::reduce::Over;
use super::{Valid, composed, several};
use crate::args::{Axes, AxisSet, keep};
use crate::options::Variance;
use crate::{Result, Tensor};

/// A power of values that are not negative. The gradient at zero is zero, not infinite.
fn guarded_power(x: &Tensor, exponent: f64) -> Tensor {
    let is_zero = x.eq(0);
    is_zero.if_else(0f64.powf(exponent), is_zero.if_else(1, x).pow(exponent))
}

/// `|x|²`, which is real.
fn squared_magnitude(x: &Tensor) -> Result<Tensor> {
    Ok(if x.dtype()?.is_complex() { x.real().square() + x.imag().square() } else { x.square() })
}

impl Valid<'_> {
    /// Runs a reduction of floating-point or complex values, in `f32` for the half types.
    pub(super) fn statistic(
        self,
        axes: &AxisSet,
        body: impl FnOnce(Valid<'_>, &Over) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (dtype, over) = (self.dtype(), Over::new(self, axes)?);
        ensure!(
            dtype.is_inexact(),
            DType,
            "a floating-point or complex tensor is needed, not {dtype}"
        );
        let result = body(self.cast(dtype.widened()).valid()?, &over)?.reshape(&over.shape[..]);
        Ok(if dtype.is_half() { result.cast(dtype) } else { result })
    }

    fn variance(self, over: &Over, correction: f64) -> Result<Tensor> {
        let axes = &over.axes[..];
        // Measured from one of the values, a constant has a variance of exactly zero.
        let origin = || axes.iter().fold(self.detach(), |x, &axis| x.narrow(axis, 0, 1));
        let x = if over.count == 0 { self.tensor() } else { self - origin() };
        let deviations = &x - x.mean(keep(axes));
        Ok(squared_magnitude(&deviations)?.sum(axes) / (over.count as f64 - correction).max(0.0))
    }
}

fn mean(x: Valid<'_>, over: &Over) -> Result<Tensor> {
    Ok(x.sum(keep(&over.axes[..])) / over.count)
}

fn norm(x: Valid<'_>, over: &Over, order: f64) -> Result<Tensor> {
    let axes = &over.axes[..];
    let defined = order >= 0.0 || over.count > 0;
    ensure!(defined, Shape, "an empty axis has no norm of order {order}");
    Ok(match order {
        2.0 => {
            // The squares are not stored if their handle is gone before the next op.
            let total = squared_magnitude(&x)?.sum(axes);
            guarded_power(&total, 0.5)
        }
        1.0 => x.abs().sum(axes),
        0.0 => x.isnan().if_else(1, x.abs().sign()).sum(axes),
        f64::INFINITY => x.abs().amax(axes),
        f64::NEG_INFINITY => x.abs().amin(axes),
        _ => guarded_power(&guarded_power(&x.abs(), order).sum(axes), order.recip()),
    })
}

/// The variance and the mean of real values.
fn var_mean(x: Valid<'_>, over: &Over, correction: f64) -> Result<[Tensor; 2]> {
    let (joined, axis) = over.as_one_axis(x)?;
    let (rows, count) = (Tensor::of(joined).movedim(axis, -1), over.count);
    let divisor = (count as f64 - correction).max(0.0);
    let definition = defined(move |inputs| {
        let x = inputs[0].valid()?.to_wide()?;
        let (origin, last) = (x.detach().narrow(-1, 0, count.min(1)).sum(keep(-1)), x.rank()? - 1);
        let offset = (&x - &origin).mean(keep(last));
        let squares = (x - &origin - &offset).square().sum(last);
        Ok([squares / divisor, (origin + offset).squeeze(last)])
    });
    let results: [Tensor; 2] =
        composite(Composite::VarMean { divisor }, &[&rows], definition, None)?;
    Ok(results.map(|result| result.cast(x.dtype()).reshape(&over.shape[..])))
}

/// # Statistics
impl Tensor {
    /// The mean, of floating-point or complex values.
    #[doc = example!([[1.0, 2.0], [3.0, 4.0]].mean(0) => [2.0, 3.0])]
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Self {
        composed("mean", [self], |[x]| x.statistic(&axes.to_set(), mean))
    }

    /// The mean of all elements: `mean(..)`.
    #[doc = example!([[1.0, 2.0], [3.0, 4.0]].mean_all() => 2.5)]
    #[track_caller]
    pub fn mean_all(&self) -> Self {
        self.mean(..)
    }

    /// The unbiased variance.
    #[doc = example!([1.0, 2.0, 3.0].var(..) => 1.0)]
    #[track_caller]
    pub fn var(&self, axes: impl Axes) -> Self {
        self.var_with(axes, Variance::new())
    }

    /// The variance.
    #[doc = example!([1.0, 3.0].var_with(0, Variance::new().correction(0.0)) => 1.0)]
    #[track_caller]
    pub fn var_with(&self, axes: impl Axes, options: Variance) -> Self {
        composed("var", [self], |[x]| {
            x.statistic(&axes.to_set(), |x, over| x.variance(over, options.correction))
        })
    }

    /// The unbiased variance and the mean, of floating-point values, from one kernel.
    #[doc = example!(Tensor::stack(&Tensor::from([1.0, 2.0, 6.0]).var_mean(0), 0) => [7.0, 3.0])]
    #[track_caller]
    pub fn var_mean(&self, axes: impl Axes) -> [Self; 2] {
        self.var_mean_with(axes, Variance::new())
    }

    /// The variance and the mean.
    #[doc = example!(Tensor::stack(&Tensor::from([1.0, 3.0]).var_mean_with(0, Variance::new().correction(0.0)), 0) => [1.0, 2.0])]
    #[track_caller]
    pub fn var_mean_with(&self, axes: impl Axes, options: Variance) -> [Self; 2] {
        several("var_mean", [self], |[x]| {
            var_mean(x, &Over::new(x, &axes.to_set())?, options.correction)
        })
    }

    /// The root of the unbiased variance. For constant values its gradient is zero.
    #[doc = example!([1.0, 3.0, 5.0].std(..) => 2.0)]
    #[track_caller]
    pub fn std(&self, axes: impl Axes) -> Self {
        self.std_with(axes, Variance::new())
    }

    /// The standard deviation.
    #[doc = example!([1.0, 5.0].std_with(0, Variance::new().correction(0.0)) => 2.0)]
    #[track_caller]
    pub fn std_with(&self, axes: impl Axes, options: Variance) -> Self {
        composed("std", [self], |[x]| {
            x.statistic(&axes.to_set(), |x, over| {
                Ok(guarded_power(&x.variance(over, options.correction)?, 0.5))
            })
        })
    }

    /// The Euclidean norm. At zero its gradient is zero.
    #[doc = example!([3.0, 4.0].norm(..) => 5.0)]
    #[track_caller]
    pub fn norm(&self, axes: impl Axes) -> Self {
        self.norm_with(axes, 2.0)
    }

    /// The vector norm of any order. Infinity gives the largest magnitude, and zero counts the
    /// elements that are not zero.
    #[doc = example!([3.0, -4.0].norm_with(.., 1.0) => 7.0)]
    #[track_caller]
    pub fn norm_with(&self, axes: impl Axes, order: f64) -> Self {
        composed("norm", [self], |[x]| x.statistic(&axes.to_set(), |x, over| norm(x, over, order)))
    }

    /// `log(sum(exp(x)))`, without overflow.
    #[doc = example!([1000.0, 1000.0].logsumexp(0) => 1000.693)]
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Self {
        composed("logsumexp", [self], |[x]| {
            x.to_fractional().valid()?.statistic(&axes.to_set(), |x, over| {
                let peak = x.real().valid()?.peak(&over.axes);
                let shift = peak.isinf().if_else(0, &peak);
                Ok((x - &shift).exp().sum(keep(&over.axes[..])).log() + shift)
            })
        })
    }
}
