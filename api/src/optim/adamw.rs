//! Adam with decoupled weight decay.

use cantus_runtime::ensure;
use cantus_runtime::op::{Expr, ScalarOp};

use super::engine::{Engine, Inputs, Rule, check_size, optimizer};
use crate::{Param, Result};

/// AdamW, with PyTorch's formula and defaults. The moments of half-precision parameters are `f32`.
///
/// ```
/// # use cantus::prelude::*;
/// let x = Param::new(Tensor::from(3f32))?;
/// let mut optimizer = optim::AdamW::new([x.clone()], 0.5).weight_decay(0.0);
/// optimizer.step(&x.tensor().square().backward()?)?;
/// assert!((x.tensor().item::<f32>()? - 2.5).abs() < 1e-6);
/// # Ok::<(), cantus::Error>(())
/// ```
#[must_use]
pub struct AdamW {
    engine: Engine,
    rule: Settings,
}

struct Settings {
    lr: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// AdamW with this learning rate.
    pub fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
        Self {
            engine: Engine::new(params),
            rule: Settings { lr, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 },
        }
    }

    /// How much of the mean gradient, and of its mean square, each step keeps. Default: 0.9 and 0.999.
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        self.rule.betas = [first, second];
        self
    }

    /// Added to the root of the mean square. Default: 1e-8.
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.eps = eps;
        self
    }

    /// Each step shrinks the parameters by this times the learning rate. Default: 0.01.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.rule.weight_decay = weight_decay;
        self
    }
}

optimizer!(AdamW);

impl Rule for Settings {
    fn check(&self) -> Result<()> {
        let betas = self.betas;
        ensure!(
            betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            Argument,
            "the betas cannot be {betas:?}"
        );
        check_size("learning rate", self.lr)?;
        check_size("epsilon", self.eps)?;
        check_size("weight decay", self.weight_decay)
    }

    fn update(
        &self,
        Inputs { param, gradient, step, state: [mean, square], dtype }: &Inputs,
    ) -> Result<Vec<Expr>> {
        ensure!(dtype.is_float(), DType, "AdamW needs real parameters, not {dtype}");
        let [first, second] = self.betas;
        let mean = mean + (gradient - mean) * (1.0 - first);
        let square = square * second + gradient * gradient * (1.0 - second);
        // These depend on the step alone, so a kernel computes them once, in `f64`.
        let correction = |beta: f64| 1.0 - Expr::from(beta).binary(ScalarOp::Pow, step);
        let rate = (self.lr / correction(first)).unary(ScalarOp::Cast(*dtype));
        let scale = correction(second).unary(ScalarOp::Rsqrt).unary(ScalarOp::Cast(*dtype));
        let deviation = square.unary(ScalarOp::Sqrt) * scale + self.eps;
        Ok(vec![
            param * (1.0 - self.lr * self.weight_decay) - rate * (&mean / deviation),
            mean,
            square,
        ])
    }
}
