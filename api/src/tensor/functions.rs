//! Pointwise functions beyond the elementary ones. Where a branch is chosen by a mask, the other is
//! fed harmless values, so that no infinity turns its zero gradient into NaN.

use std::f64::consts::PI;

use cantus_runtime::ensure;
use cantus_runtime::op::{MAX_POLYGAMMA_ORDER, ScalarOp};

use super::composed;
use super::pointwise::{pointwise, widened_operands};
use crate::args::{Int, Operand};
use crate::options::NanToNum;
use crate::{DType, Tensor, bf16, f16};

/// The largest finite number of a floating-point dtype.
fn largest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::MAX.into(),
        DType::BF16 => bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

/// # More pointwise functions
///
/// Where the result is fractional, integers become `f32`. The module [`special`](crate::special) has
/// others.
impl Tensor {
    /// The derivative of [`lgamma`](Self::lgamma).
    #[doc = example!([1.0, 2.0].digamma() => [-0.577, 0.423])]
    #[track_caller]
    pub fn digamma(&self) -> Self {
        pointwise("digamma", ScalarOp::Polygamma, [0.into(), self.into()])
    }

    /// A derivative of [`digamma`](Self::digamma), of an order from 0 to 170.
    #[doc = example!([1.0].polygamma(1) => [1.645])]
    #[track_caller]
    pub fn polygamma(&self, order: impl Int) -> Self {
        composed("polygamma", [self], |[x]| {
            let (order, most) = (order.to_i64(), i64::from(MAX_POLYGAMMA_ORDER));
            ensure!(
                (0..=most).contains(&order),
                Argument,
                "the order {order} is not from 0 to {most}"
            );
            Ok(pointwise("polygamma", ScalarOp::Polygamma, [order.into(), x.into()]))
        })
    }

    /// `sin(πx) / (πx)`, and one at zero.
    #[doc = example!([0.0, 0.5].sinc() => [1.0, 0.637])]
    #[track_caller]
    pub fn sinc(&self) -> Self {
        composed("sinc", [self], |[x]| {
            let x = x.to_fractional();
            let angle = x.cast(x.dtype()?.widened()) * PI;
            // Near zero the derivatives of the quotient cancel, and those of the series do not.
            let is_near = angle.detach().abs().lt(0.5);
            let (square, far) = (is_near.if_else(&angle, 0).square(), is_near.if_else(1, &angle));
            let divisor = |k: i32| f64::from(-2 * k * (2 * k + 1));
            let last = &square / divisor(7) + 1;
            let series = (1..7).rev().fold(last, |rest, k| rest * &square / divisor(k) + 1);
            Ok(is_near.if_else(series, far.sin() / &far).cast(x.dtype()?))
        })
    }

    /// `log(x / (1 - x))`, the inverse of [`sigmoid`](Self::sigmoid).
    #[doc = example!([0.5, 0.75].logit() => [0.0, 1.099])]
    #[track_caller]
    pub fn logit(&self) -> Self {
        composed("logit", [self], |[x]| {
            x.to_fractional().valid()?.widened(|x| Ok((x / (1 - &*x)).log()))
        })
    }

    /// [`logit`](Self::logit) of the values clamped to `eps..=1 - eps`.
    #[doc = example!([0.0, 1.0].logit_with(0.25) => [-1.099, 1.099])]
    #[track_caller]
    pub fn logit_with(&self, eps: f64) -> Self {
        composed("logit", [self], |[x]| {
            ensure!((0.0..=0.5).contains(&eps), Argument, "eps must be from 0 to 0.5, not {eps}");
            x.to_fractional().valid()?.widened(|x| Ok(x.clamp(eps, 1.0 - eps).logit()))
        })
    }

    /// `self * log(other)`, and zero where `self` is zero, unless `other` is NaN.
    #[doc = example!([0.0, 2.0].xlogy(Tensor::from([0.0, 2.0])) => [0.0, 1.386])]
    #[track_caller]
    pub fn xlogy(&self, other: impl Into<Operand>) -> Self {
        composed("xlogy", [self], |[x]| {
            let (dtype, [x, y]) = widened_operands(x, [x.into(), other.into()])?;
            let vanishes = x.eq(0) & (y.le(0) | y.isinf());
            Ok((x * vanishes.if_else(1, y).log()).cast(dtype))
        })
    }

    /// `self + weight * (end - self)`, which is exactly `end` at a weight of one.
    #[doc = example!([0.0, 2.0].lerp(10.0, 0.25) => [2.5, 4.0])]
    #[track_caller]
    pub fn lerp(&self, end: impl Into<Operand>, weight: impl Into<Operand>) -> Self {
        composed("lerp", [self], |[x]| {
            let (dtype, [start, end, weight]) =
                widened_operands(x, [x.into(), end.into(), weight.into()])?;
            let is_early = weight.detach().abs().lt(0.5);
            let step = is_early.if_else(&weight, &weight - 1) * (&end - &start);
            Ok((is_early.if_else(start, end) + step).cast(dtype))
        })
    }

    /// The complex numbers with these magnitudes and angles.
    #[doc = example!([2f32].polar(1.5708) => [c64::new(0.0, 2.0)])]
    #[track_caller]
    pub fn polar(&self, angle: impl Into<Operand>) -> Self {
        composed("polar", [self], |[x]| {
            let (dtype, [size, angle]) = widened_operands(x, [x.into(), angle.into()])?;
            ensure!(dtype.is_float(), DType, "real tensors are needed, not {dtype}");
            Ok((&size * angle.cos()).complex(size * angle.sin()))
        })
    }

    /// Replaces NaN by zero, and each infinity by the dtype's last finite number on its side.
    #[doc = example!([1.0, f64::NAN].nan_to_num() => [1.0, 0.0])]
    #[track_caller]
    pub fn nan_to_num(&self) -> Self {
        self.nan_to_num_with(NanToNum::new())
    }

    /// [`nan_to_num`](Self::nan_to_num), with other numbers. Each part of a complex number is replaced
    /// by itself.
    #[doc = example!([f64::NAN, f64::INFINITY].nan_to_num_with(NanToNum::new().nan(1.0).posinf(9.0)) => [1.0, 9.0])]
    #[track_caller]
    pub fn nan_to_num_with(&self, options: NanToNum) -> Self {
        composed("nan_to_num", [self], |[x]| {
            let most = largest(x.dtype().to_real());
            // Without a gradient, clamping takes fewer steps.
            let clamps = options.posinf.or(options.neginf).is_none()
                && options.nan.abs() <= most
                && !x.is_differentiated();
            let replaced = |x: &Self| {
                let y = x.isnan().if_else(options.nan, x);
                if clamps {
                    return y.clamp(-most, most);
                }
                let y = x.eq(f64::INFINITY).if_else(options.posinf.unwrap_or(most), y);
                x.eq(f64::NEG_INFINITY).if_else(options.neginf.unwrap_or(-most), y)
            };
            Ok(match x.dtype() {
                dtype if dtype.is_complex() => replaced(&x.real()).complex(replaced(&x.imag())),
                dtype if dtype.is_float() => replaced(&x),
                _ => x.tensor(),
            })
        })
    }
}
