//! What L-BFGS remembers of its iterations, and the direction that follows from that.
//!
//! It is saved as `sizes`, `last.step` and `last.gradient`, and `N.step` and `N.change` for each pair, oldest first.

use std::collections::VecDeque;

use cantus_runtime::ensure;

use super::NAME;
use super::flat::{self, dot};
use crate::io::State;
use crate::io::saved::Saved;
use crate::maps::map_of;
use crate::optim::selection::gathered;
use crate::{Param, Result, Tensor};

/// A pair with less curvature would make the estimate of the Hessian nearly singular, or indefinite.
const LEAST_CURVATURE: f64 = 1e-10;

/// A step, and the change of the gradient over it.
#[derive(Clone)]
struct Pair {
    step: Tensor,
    change: Tensor,
    /// Their dot product.
    curvature: f64,
}

impl Pair {
    /// `None` if it is of no use.
    fn new(step: Tensor, change: Tensor) -> Result<Option<Self>> {
        let curvature: f64 = dot(&step, &change).item()?;
        Ok((curvature > LEAST_CURVATURE && curvature.is_finite()).then_some(Self {
            step,
            change,
            curvature,
        }))
    }
}

/// All of its tensors are computed and finite.
#[derive(Clone, Default)]
pub(super) struct History {
    /// Each parameter's share of the vectors.
    sizes: Vec<i64>,
    pairs: VecDeque<Pair>,
    /// The last step, and the gradient from before it.
    last: Option<[Tensor; 2]>,
}

impl History {
    /// It is empty unless the vectors have had these sizes.
    pub fn copy_for(&self, sizes: Vec<i64>) -> Self {
        if sizes == self.sizes { self.clone() } else { Self { sizes, ..Self::default() } }
    }

    pub fn is_empty(&self) -> bool {
        self.last.is_none()
    }

    pub fn note(&mut self, step: Tensor, gradient: &Tensor) -> Result<()> {
        ensure!(flat::largest(&step)?.is_finite(), Argument, "the step has overflowed");
        self.last = Some([step, gradient.clone()]);
        Ok(())
    }

    /// Learns from the `gradient` after the last step, and multiplies its negative by the estimate of the inverse
    /// Hessian, with the two-loop recursion.
    pub fn direction(&mut self, gradient: &Tensor, most_pairs: usize) -> Result<Tensor> {
        if let Some([step, before]) = self.last.take() {
            self.pairs.extend(Pair::new(step, gradient - before)?);
            self.pairs.drain(..self.pairs.len().saturating_sub(most_pairs));
        }
        let (mut direction, mut weights) = (-gradient, Vec::new());
        for Pair { step, change, curvature } in self.pairs.iter().rev() {
            let weight = dot(step, &direction) / *curvature;
            direction -= change * &weight;
            weights.push(weight);
        }
        if let Some(Pair { change, curvature, .. }) = self.pairs.back() {
            direction *= *curvature / dot(change, change);
        }
        for (Pair { step, change, curvature }, weight) in
            self.pairs.iter().zip(weights.iter().rev())
        {
            let correction = weight - dot(change, &direction) / *curvature;
            direction += step * correction;
        }
        Ok(direction)
    }

    /// `unused` are the sizes to save if it is empty.
    pub fn state(&self, unused: Vec<i64>) -> State {
        let Some([step, gradient]) = self.last.clone() else {
            return map_of([("sizes".into(), Tensor::from(unused))]);
        };
        let mut state = map_of([
            ("sizes".into(), Tensor::from(&self.sizes)),
            ("last.step".into(), step),
            ("last.gradient".into(), gradient),
        ]);
        for (number, pair) in self.pairs.iter().enumerate() {
            state.insert(format!("{number}.step"), pair.step.clone());
            state.insert(format!("{number}.change"), pair.change.clone());
        }
        state
    }

    /// Reads the rest of `saved`, which is a view of `state`.
    pub fn restored(mut saved: Saved<'_>, state: &State, params: &[Param]) -> Result<Self> {
        let (own, (device, dtype)) = (flat::sizes(params, |_| true), flat::home(params));
        let sizes = saved.list::<i64>("sizes").unwrap_or_else(|| own.clone());
        if sizes.len() != own.len()
            || sizes.iter().zip(&own).any(|(then, now)| *then != 0 && then != now)
        {
            saved.note(format!("its parameters have sizes {sizes:?}, not {own:?}"));
        }
        let len = sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size as usize));
        let mut vectors = Vec::new();
        if len > 0 {
            let count =
                (0..).take_while(|number| state.contains_key(&format!("{number}.step"))).count();
            let pairs = (0..count)
                .flat_map(|number| [format!("{number}.step"), format!("{number}.change")]);
            let names = ["last.step", "last.gradient"].map(str::to_owned).into_iter().chain(pairs);
            vectors.extend(names.filter_map(|name| saved.tensor(&name, dtype, &[len])));
        }
        saved.finish(NAME)?;

        let mut history = Self { sizes, ..Self::default() };
        for two in vectors.chunks_exact(2) {
            let [step, other] = [gathered(two[0])?.to(&device), gathered(two[1])?.to(&device)];
            let is_finite = flat::largest(&step)?.is_finite() && flat::largest(&other)?.is_finite();
            ensure!(is_finite, Argument, "the saved history of {NAME} is not finite");
            match history.last {
                None => history.last = Some([step, other]),
                Some(_) => history.pairs.extend(Pair::new(step, other)?),
            }
        }
        Ok(history)
    }
}
