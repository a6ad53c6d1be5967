//! Stochastic gradient descent.

use cantus_runtime::ensure;
use cantus_runtime::op::Expr;

use super::engine::{Engine, Inputs, Rule, check_size, optimizer};
use crate::{Param, Result};

/// Gradient descent, with PyTorch's momentum and weight decay.
///
/// ```
/// # use cantus::prelude::*;
/// let x = Param::new(Tensor::from(3f32))?;
/// let mut optimizer = optim::Sgd::new([x.clone()], 0.25).momentum(0.9);
/// optimizer.step(&x.tensor().square().backward()?)?;
/// assert_eq!(x.tensor().item::<f32>()?, 1.5);
/// # Ok::<(), cantus::Error>(())
/// ```
#[must_use]
pub struct Sgd {
    engine: Engine,
    rule: Settings,
}

struct Settings {
    lr: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// Plain descent with this learning rate.
    pub fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
        Self {
            engine: Engine::new(params),
            rule: Settings { lr, momentum: 0.0, nesterov: false, weight_decay: 0.0 },
        }
    }

    /// How much of the last step's direction is kept. Default: 0.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Whether the momentum is Nesterov's. Default: no.
    pub fn nesterov(mut self, nesterov: bool) -> Self {
        self.rule.nesterov = nesterov;
        self
    }

    /// Adds this multiple of each parameter to its gradient. Default: 0.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.rule.weight_decay = weight_decay;
        self
    }
}

optimizer!(Sgd);

impl Rule for Settings {
    fn check(&self) -> Result<()> {
        check_size("learning rate", self.lr)?;
        check_size("momentum", self.momentum)?;
        ensure!(!self.nesterov || self.momentum > 0.0, Argument, "`nesterov` needs a momentum");
        check_size("weight decay", self.weight_decay)
    }

    fn update(
        &self,
        Inputs { param, gradient, state: [velocity, _], .. }: &Inputs,
    ) -> Result<Vec<Expr>> {
        let gradient = if self.weight_decay == 0.0 {
            gradient.clone()
        } else {
            gradient + param * self.weight_decay
        };
        if self.momentum == 0.0 {
            return Ok(vec![param - gradient * self.lr]);
        }
        let velocity = velocity * self.momentum + &gradient;
        let direction =
            if self.nesterov { gradient + &velocity * self.momentum } else { velocity.clone() };
        Ok(vec![param - direction * self.lr, velocity])
    }
}
