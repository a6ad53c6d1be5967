//! Rotary positions: pairs of features turn by angles that grow with the position.

use cantus_runtime::ensure;

use crate::options::builder;
use crate::tensor::{Valid, composed};
use crate::{DType, Result, Tensor};

/// Which features turn together. Weights work only with the pairing that they were trained with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// Feature `i` of the first half with feature `i` of the second, as in GPT-NeoX.
    Halves,
    /// Features `2i` and `2i + 1`, as in GPT-J.
    Adjacent,
}

builder! {
    /// Rotary positions. Pair `i` of `n` turns by `position / base^(i / n)`.
    Rotary {
        /// Default: 10,000.
        base(base: f64): f64 = 10_000.0 => base;
        /// Default: halves.
        pairing(pairing: Pairing): Pairing = Pairing::Halves => pairing;
        /// How many leading features turn, an even number. Default: all.
        features(count: usize): Option<usize> = None => Some(count);
    }
}

impl Rotary {
    /// Turns queries or keys of `[.., length, width]`, of which the first is at position `start`.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let turned = nn::Rotary::new().rotate(&Tensor::from([[1.0, 0.0]]), 3).to_vec::<f64>()?;
    /// assert!((turned[0] - 3f64.cos()).abs() < 1e-12 && (turned[1] - 3f64.sin()).abs() < 1e-12);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    #[track_caller]
    pub fn rotate(&self, x: &Tensor, start: usize) -> Tensor {
        composed("Rotary::rotate", [x], |[x]| self.turn(x, &self.waves(x, start)?))
    }

    /// How many pairs turn in a head of this width.
    pub(super) fn pairs(&self, width: usize) -> Result<usize> {
        let (base, count) = (self.base, self.features.unwrap_or(width));
        ensure!(base > 0.0 && base.is_finite(), Argument, "the rotary base cannot be {base}");
        let fits = count > 0 && count <= width && count.is_multiple_of(2);
        ensure!(fits, Argument, "{count} of {width} features cannot turn in pairs");
        Ok(count / 2)
    }

    /// The cosines and sines for `x`, each `[length, pairs]`.
    pub(super) fn waves(&self, x: Valid<'_>, start: usize) -> Result<[Tensor; 2]> {
        ensure!(x.rank() >= 2, Shape, "queries and keys need a length and a width");
        let pairs = self.pairs(x.dim(-1)?)?;
        // In `f32`, the angles of late positions would keep only a few digits after the point.
        let count = |len: usize| Tensor::positions(len, &x.device()).cast(DType::F64);
        let speeds = (count(pairs) * (-self.base.ln() / pairs as f64)).exp();
        let angles = (count(x.dim(-2)?) + start as f64).outer(&speeds);
        Ok([angles.cos(), angles.sin()].map(|wave| wave.cast(x.dtype().widened())))
    }

    pub(super) fn turn(&self, x: Valid<'_>, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
        let (width, pairs) = (x.dim(-1)?, cos.dim(-1)?);
        x.widened(|x| {
            let (axis, sizes) = match self.pairing {
                Pairing::Halves => (-2, [2, pairs]),
                Pairing::Adjacent => (-1, [pairs, 2]),
            };
            let paired = x.narrow(-1, 0, 2 * pairs).unflatten(-1, sizes);
            let (a, b) = (paired.select(axis, 0), paired.select(axis, 1));
            let turned = [&a * cos - &b * sin, a * sin + b * cos];
            let turned = Tensor::stack(&turned, axis).flatten(-2, -1);
            Ok(match width - 2 * pairs {
                0 => turned,
                rest => Tensor::cat(&[turned, x.narrow(-1, 2 * pairs, rest)], -1),
            })
        })
    }
}
