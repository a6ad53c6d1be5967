//! Muon: momentum, orthogonalised by a Newton-Schulz iteration.

use cantus_autograd::Primitive;
use cantus_runtime::{Op, bail, ensure};

use super::custom::InOps;
use super::engine::Engine;
use super::method::check_size;
use super::surface::optimizer;
use super::{Rule, Update};
use crate::tensor::values_of;
use crate::{DType, Result, Tensor};

/// Muon, with PyTorch's formula and defaults. It moves a matrix along its momentum with the singular values set to
/// about one, which it computes in `bf16`. Weight decay shrinks the parameters, as in `AdamW`.
///
/// A step fails for a parameter that is no matrix. Give those to a second optimizer, usually with the embeddings and
/// the head. A matrix that is sharded or split is gathered for its update. Like a [`Custom`](super::Custom) optimizer,
/// a step needs room for a second copy of the parameters and their momentum.
///
/// ```
/// # use cantus::prelude::*;
/// let layer = nn::Linear::new(8, 4, &Device::cpu(0))?;
/// let (matrices, rest): (Vec<_>, Vec<_>) = layer.params().into_iter().partition(|p| p.shape().len() == 2);
/// let (mut muon, mut adam) = (optim::Muon::new(matrices, 0.02), optim::AdamW::new(rest, 1e-3));
/// let gradients = Tensor::randn([5, 8], &Device::cpu(0)).apply(&layer).square().mean_all().backward()?;
/// muon.step(&gradients)?;
/// adam.step(&gradients)?;
/// # Ok::<(), cantus::Error>(())
/// ```
#[must_use]
pub struct Muon(Engine<InOps<NewtonSchulz>>);

optimizer!(Muon);

/// The factor by which [`Muon`] multiplies the rate of a matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AdjustLr {
    /// `√max(1, rows / columns)`.
    #[default]
    Original,
    /// `0.2 √max(rows, columns)`, with which the rate and weight decay of `AdamW` carry over.
    MatchRmsAdamW,
}

impl Muon {
    /// How much of the mean gradient each step keeps. Default: 0.95.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.0.edit(move |settings| settings.rule.0.momentum = momentum);
        self
    }

    /// Whether the momentum is Nesterov's. Default: yes.
    pub fn nesterov(mut self, nesterov: bool) -> Self {
        self.0.edit(move |settings| settings.rule.0.nesterov = nesterov);
        self
    }

    /// The iteration takes each singular value `s` to `a s + b s³ + c s⁵`. Default: 3.4445, -4.775 and 2.0315.
    pub fn ns_coefficients(mut self, a: f64, b: f64, c: f64) -> Self {
        self.0.edit(move |settings| settings.rule.0.coefficients = [a, b, c]);
        self
    }

    /// How often it does so, below 100. Default: 5.
    pub fn ns_steps(mut self, steps: usize) -> Self {
        self.0.edit(move |settings| settings.rule.0.steps = steps);
        self
    }

    /// The least that the momentum is divided by, in place of its norm. Default: 1e-7.
    pub fn eps(mut self, eps: f64) -> Self {
        self.0.edit(move |settings| settings.rule.0.eps = eps);
        self
    }

    /// How the rate depends on a matrix's shape. Default: [`AdjustLr::Original`].
    pub fn adjust_lr(mut self, adjust: AdjustLr) -> Self {
        self.0.edit(move |settings| settings.rule.0.adjust = adjust);
        self
    }
}

#[derive(Clone)]
struct NewtonSchulz {
    momentum: f64,
    nesterov: bool,
    coefficients: [f64; 3],
    steps: usize,
    eps: f64,
    adjust: AdjustLr,
}

impl Default for NewtonSchulz {
    fn default() -> Self {
        let (coefficients, adjust) = ([3.4445, -4.775, 2.0315], AdjustLr::Original);
        Self { momentum: 0.95, nesterov: true, coefficients, steps: 5, eps: 1e-7, adjust }
    }
}

/// `beta · bias + alpha · a b` of `bf16` matrices, rounded once.
fn addmm(beta: f64, bias: &Tensor, alpha: f64, factors: [&Tensor; 2]) -> Result<Tensor> {
    let factors = values_of(&factors)?;
    let product = Tensor::of(Primitive::Op(Op::Matmul { wide: true }).apply_one(factors)?);
    Ok((product * alpha + bias.cast(DType::F32) * beta).cast(DType::BF16))
}

impl NewtonSchulz {
    fn check(&self) -> Result<()> {
        let Self { coefficients, steps, .. } = self;
        let are_finite = coefficients.iter().all(|coefficient| coefficient.is_finite());
        ensure!(are_finite, Argument, "the coefficients cannot be {coefficients:?}");
        ensure!(*steps < 100, Argument, "the iteration cannot take {steps} steps");
        check_size("momentum", self.momentum)?;
        check_size("epsilon", self.eps)
    }

    /// The products are smaller if `x` has no more rows than columns.
    fn orthogonalized(&self, x: &Tensor) -> Result<Tensor> {
        let ([a, b, c], mut x) = (self.coefficients, x.cast(DType::BF16));
        x = &x / x.norm(..).clamp_min(self.eps);
        for _ in 0..self.steps {
            let gram = x.matmul(&x.t());
            x = addmm(a, &x, 1.0, [&addmm(b, &gram, c, [&gram, &gram])?, &x])?;
        }
        Ok(x)
    }
}

impl Rule for NewtonSchulz {
    const NAME: &str = "Muon";
    const STATES: &[&str] = &["momentum_buffer"];
    const WEIGHT_DECAY: f64 = 0.1;

    fn update(&self, Update { param, state, gradient, lr, .. }: &mut Update) -> Result<()> {
        self.check()?;
        let (dtype, gradient) = (param.dtype()?, &*gradient);
        ensure!(dtype.is_float(), DType, "it needs real parameters, not {dtype}");
        let &[rows, columns] = param.shape()? else {
            bail!(
                Shape,
                "it updates only matrices; give the other parameters to a second optimizer"
            )
        };
        let mean = &state[0] + (gradient - &state[0]) * (1.0 - self.momentum);
        let ahead = if self.nesterov {
            gradient + (&mean - gradient) * self.momentum
        } else {
            mean.clone()
        };
        let direction = if rows > columns {
            self.orthogonalized(&ahead.t())?.t()
        } else {
            self.orthogonalized(&ahead)?
        };
        let factor = match self.adjust {
            AdjustLr::Original => (rows as f64 / columns as f64).max(1.0).sqrt(),
            AdjustLr::MatchRmsAdamW => 0.2 * (rows.max(columns) as f64).sqrt(),
        };
        *param -= direction.cast(dtype) * (*lr * factor);
        state[0] = mean;
        Ok(())
    }
}
