//! Activation functions. Where a branch is chosen by a mask, the other branch is fed harmless values,
//! so that no infinity turns its zero gradient into NaN.

use cantus_runtime::ensure;
use cantus_runtime::op::{Composite, ScalarOp};

use super::composite::{composite, defined};
use super::pointwise::pointwise;
use super::{Valid, composed, primitive};
use crate::args::{Int, Operand, keep};
use crate::linalg::{Tangent, with_rule};
use crate::{Result, Tensor};

/// The factors of SELU's negative side and of its whole.
const SELU: [f64; 2] = [1.673_263_242_354_377_2, 1.050_700_987_355_480_5];

fn composed_softmax(x: Valid<'_>, axis: usize, log: bool) -> Result<Tensor> {
    x.widened(|x| {
        let shifted = x - x.peak(&[axis]);
        if log {
            let total = shifted.exp().sum(keep(axis));
            return Ok(shifted - total.log());
        }
        let powers = shifted.exp();
        let total = powers.sum(keep(axis));
        Ok(powers / total)
    })
}

fn softmax_gradient(y: Valid<'_>, dy: Valid<'_>, log: bool) -> Result<Tensor> {
    let dy = dy.to_wide()?;
    y.widened(|y| match log {
        true => Ok(&dy - y.exp() * dy.sum(keep(-1))),
        false => Ok(y * (&dy - (y * &dy).sum(keep(-1)))),
    })
}

fn softmax(x: Valid<'_>, axis: usize, log: bool) -> Result<Tensor> {
    if axis + 1 != x.rank() {
        return composed_softmax(x, axis, log);
    }
    let forward = defined(move |x| Ok([composed_softmax(x[0].valid()?, x[0].rank()? - 1, log)?]));
    let backward = defined(move |x| Ok([softmax_gradient(x[0].valid()?, x[1].valid()?, log)?]));
    composite(Composite::Softmax { log }, &[&x], forward, Some(backward)).map(|[y]| y)
}

fn leaky(x: Valid<'_>, slope: impl Into<Operand>) -> Tensor {
    pointwise("leaky_relu", ScalarOp::LeakyRelu, [x.into(), slope.into()])
}

/// # Activations
impl Tensor {
    /// `relu(x)²`.
    #[doc = example!([-1.0, 3.0].relu2() => [0.0, 9.0])]
    #[track_caller]
    pub fn relu2(&self) -> Self {
        composed("relu2", [self], |[x]| Ok(x.relu().square()))
    }

    /// `min(relu(x), 6)`.
    #[doc = example!([-1.0, 3.0, 8.0].relu6() => [0.0, 3.0, 6.0])]
    #[track_caller]
    pub fn relu6(&self) -> Self {
        primitive("relu6", [self], |[x]| x.value().unary(ScalarOp::Relu6))
    }

    /// `x` where it is positive, else `slope * x`.
    #[doc = example!([-1.0, 3.0].leaky_relu(0.01) => [-0.01, 3.0])]
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Self {
        composed("leaky_relu", [self], |[x]| x.check_float().map(|()| leaky(x, slope)))
    }

    /// [`leaky_relu`](Self::leaky_relu) with learned slopes: one for all, or one for each position of the
    /// second axis. The result has this tensor's dtype.
    #[doc = example!([[-1.0, -1.0], [3.0, -2.0]].prelu(&Tensor::from([0.1, 0.5])) => [[-0.1, -0.5], [3.0, -1.0]])]
    #[track_caller]
    pub fn prelu(&self, weight: &Self) -> Self {
        composed("prelu", [self, weight], |[x, weight]| {
            let (channels, slopes) = (x.shape().get(1).copied().unwrap_or(1), weight.numel());
            ensure!(
                weight.rank() <= 1 && [1, channels].contains(&slopes),
                Shape,
                "the weight must be one slope, or a list of one for each of the {channels} channels"
            );
            weight.check_float()?;
            let shape =
                Vec::from_iter((0..x.rank()).map(|axis| if axis == 1 { slopes } else { 1 }));
            x.widened(|x| Ok(leaky(x, weight.cast(x.dtype()).reshape(shape))))
        })
    }

    /// `x` where it is positive, else `alpha * (exp(x) - 1)`.
    #[doc = example!([-1.0, 3.0].elu(1.0) => [-0.632, 3.0])]
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Self {
        composed("elu", [self], |[x]| {
            x.widened(|x| {
                let curved = x.le(0);
                Ok(curved.if_else(curved.if_else(x, 0).expm1() * alpha, x))
            })
        })
    }

    /// [`elu`](Self::elu), scaled so that it keeps a mean of zero and a variance of one.
    #[doc = example!([-1.0, 1.0].selu() => [-1.111, 1.051])]
    #[track_caller]
    pub fn selu(&self) -> Self {
        composed("selu", [self], |[x]| x.widened(|x| Ok(x.elu(SELU[0]) * SELU[1])))
    }

    /// `relu6(x + 3) / 6`.
    #[doc = example!([-4.0, 0.0, 4.0].hardsigmoid() => [0.0, 0.5, 1.0])]
    #[track_caller]
    pub fn hardsigmoid(&self) -> Self {
        composed("hardsigmoid", [self], |[x]| x.widened(|x| Ok((x + 3).relu6() * (1.0 / 6.0))))
    }

    /// `x * hardsigmoid(x)`.
    #[doc = example!([-4.0, 1.0, 4.0].hardswish() => [0.0, 0.667, 4.0])]
    #[track_caller]
    pub fn hardswish(&self) -> Self {
        // With a rule, it saves only its input, and each direction is one pass.
        let slope = |x: &Self| x.le(-3).if_else(0, x.ge(3).if_else(1, x * (1.0 / 3.0) + 0.5));
        let wide = |x: Valid<'_>| {
            let rule = move |[x]: [Self; 1], _, [dx]: [Tangent; 1]| Ok([dx.times(&slope(&x))]);
            with_rule("hardswish", [&*x], |[x]| Ok([x.hardsigmoid() * x]), rule).map(|[y]| y)
        };
        composed("hardswish", [self], |[x]| x.widened(wide))
    }

    /// `log(sigmoid(x))`, without its underflow.
    #[doc = example!([-1000.0, 0.0].logsigmoid() => [-1000.0, -0.693])]
    #[track_caller]
    pub fn logsigmoid(&self) -> Self {
        composed("logsigmoid", [self], |[x]| x.widened(|x| Ok(-(-&*x).logaddexp(0))))
    }

    /// The first half of an axis, times the sigmoid of the second.
    #[doc = example!([4.0, 0.0].glu(-1) => [2.0])]
    #[track_caller]
    pub fn glu(&self, axis: impl Int) -> Self {
        composed("glu", [self], |[x]| {
            let len = x.dim(axis)?;
            ensure!(len.is_multiple_of(2), Shape, "an axis of length {len} has no two halves");
            x.widened(|x| {
                let [value, gate] = x.split([len / 2; 2], axis);
                Ok(value * gate.sigmoid())
            })
        })
    }

    /// `x * sigmoid(x)`.
    #[doc = example!([1.0].silu() => [0.731])]
    #[track_caller]
    pub fn silu(&self) -> Self {
        primitive("silu", [self], |[x]| x.value().unary(ScalarOp::Silu))
    }

    /// `log(1 + exp(x))`, and `x` itself above 20.
    #[doc = example!([0.0, 30.0].softplus() => [0.693, 30.0])]
    #[track_caller]
    pub fn softplus(&self) -> Self {
        composed("softplus", [self], |[x]| {
            x.widened(|x| {
                let large = x.gt(20);
                Ok(large.if_else(x, large.if_else(0, x).exp().log1p()))
            })
        })
    }

    /// `x * tanh(softplus(x))`.
    #[doc = example!([1.0].mish() => [0.865])]
    #[track_caller]
    pub fn mish(&self) -> Self {
        composed("mish", [self], |[x]| x.widened(|x| Ok(x.softplus().tanh() * x)))
    }

    /// `x` times the normal distribution function of `x`.
    #[doc = example!([1.0].gelu() => [0.841])]
    #[track_caller]
    pub fn gelu(&self) -> Self {
        primitive("gelu", [self], |[x]| x.value().unary(ScalarOp::Gelu))
    }

    /// [`gelu`](Self::gelu) in its approximation by `tanh`, which GPT-2 uses.
    #[doc = example!([1.0].gelu_tanh() => [0.841])]
    #[track_caller]
    pub fn gelu_tanh(&self) -> Self {
        primitive("gelu_tanh", [self], |[x]| x.value().unary(ScalarOp::GeluTanh))
    }

    /// `exp(x)`, scaled to sum to one along an axis.
    #[doc = example!([0.0, 1.0].softmax(-1) => [0.269, 0.731])]
    #[track_caller]
    pub fn softmax(&self, axis: impl Int) -> Self {
        composed("softmax", [self], |[x]| softmax(x.to_precise().valid()?, x.axis(axis)?, false))
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    #[doc = example!([0.0, 1.0].log_softmax(-1) => [-1.313, -0.313])]
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Int) -> Self {
        composed("log_softmax", [self], |[x]| softmax(x.to_precise().valid()?, x.axis(axis)?, true))
    }
}
