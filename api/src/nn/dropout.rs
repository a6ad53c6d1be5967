//! Dropout that follows the training mode.

use cantus_runtime::ensure;

use crate::tensor::serve;
use crate::{Forward, Module, Result, Tensor};

/// [`Tensor::dropout`] in training, and nothing in evaluation. It draws from the global generator.
///
/// ```
/// # use cantus::prelude::*;
/// let mut layer = nn::Dropout::new(1.0)?;
/// assert_eq!(Tensor::from(3.0).apply(&layer).item::<f64>()?, 0.0);
/// layer.set_training(false);
/// assert_eq!(Tensor::from(3.0).apply(&layer).item::<f64>()?, 3.0);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Module, Clone, Debug)]
pub struct Dropout {
    probability: f64,
    #[module(training)]
    training: bool,
}

impl Dropout {
    /// A layer that zeroes each element with this probability.
    #[track_caller]
    pub fn new(probability: f64) -> Result<Self> {
        serve("Dropout::new", &[], || {
            let in_range = (0.0..=1.0).contains(&probability);
            ensure!(in_range, Argument, "a probability cannot be {probability}");
            Ok(Self { probability, training: true })
        })
    }

    /// The probability in force, which is zero in evaluation. It suits
    /// [`Attention::dropout`](crate::options::Attention::dropout).
    pub fn active_probability(&self) -> f64 {
        if self.training { self.probability } else { 0.0 }
    }
}

impl Forward for Dropout {
    fn forward(&self, x: &Tensor) -> Tensor {
        if self.active_probability() == 0.0 { x.clone() } else { x.dropout(self.probability) }
    }
}
