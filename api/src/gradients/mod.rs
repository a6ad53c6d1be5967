//! What a reverse pass returns.

mod shards;
mod size;

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::AddAssign;

use cantus_autograd::LeafId;
use cantus_runtime::{ensure, error};

pub use size::GradNorm;

use crate::maps::map_of;
use crate::tensor::{composed, op};
use crate::transform::Tree;
use crate::{Param, Result, Tensor};

/// The identity that a gradient is filed under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GradId(pub(crate) LeafId);

/// Something that can have a gradient: a [`Param`], or a tensor from [`Tensor::requires_grad`].
pub trait HasGrad {
    /// Its identity. Fails for a tensor that is not a leaf.
    fn grad_id(&self) -> Result<GradId>;
}

impl HasGrad for GradId {
    fn grad_id(&self) -> Result<GradId> {
        Ok(*self)
    }
}

impl HasGrad for Param {
    fn grad_id(&self) -> Result<GradId> {
        Ok(GradId(self.id()))
    }
}

impl HasGrad for Tensor {
    fn grad_id(&self) -> Result<GradId> {
        let leaf = self.valid()?.value().node().and_then(|node| node.leaf());
        leaf.map(GradId).ok_or_else(|| {
            error!(Autograd, "only parameters and `requires_grad` tensors have gradients")
        })
    }
}

impl<T: HasGrad> HasGrad for &T {
    fn grad_id(&self) -> Result<GradId> {
        T::grad_id(self)
    }
}

/// The gradients of one loss, by parameter or leaf.
///
/// An absent gradient means that the loss does not depend on that parameter, or that it was frozen.
/// Optimizers leave such a parameter, and its state, as they are. Nothing accumulates by itself: add
/// `Gradients` with `+=`.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    by_leaf: BTreeMap<LeafId, Tensor>,
    /// For a gradient that only repeats another replica's, whose that is.
    repeats: BTreeMap<LeafId, LeafId>,
    /// For a gradient that is a sum over replicas, how often it has been changed by itself since.
    edits: BTreeMap<LeafId, usize>,
    /// Once a loss scaler has unscaled them: whether all were finite, which a step depends on.
    finite: Option<Tensor>,
    /// Whether they are sums over several processes, which then take a step together or not at all.
    pub(crate) spans_ranks: bool,
    /// Then, the leaves outside the wrapped module that still have only this rank's part of a gradient.
    partial: HashSet<LeafId>,
    /// A hash of the numbers that they were scaled and clipped by, which each rank has chosen for itself.
    digest: u64,
}

impl Gradients {
    /// No gradients.
    pub fn new() -> Self {
        Self::default()
    }

    /// The gradient of `leaf`, if it has one.
    pub fn get(&self, leaf: &impl HasGrad) -> Option<&Tensor> {
        self.by_leaf.get(&leaf.grad_id().ok()?.0)
    }

    /// The gradient with respect to `leaf`, or a failed tensor if it has none.
    #[track_caller]
    pub fn wrt(&self, leaf: &impl HasGrad) -> Tensor {
        composed("wrt", [], |[]| {
            let found = self.by_leaf.get(&leaf.grad_id()?.0).cloned();
            found.ok_or_else(|| {
                error!(
                    Autograd,
                    "there is no such gradient: it is frozen, or the loss does not depend on it"
                )
            })
        })
    }

    /// Sets the gradient of `leaf`, and returns the one that it had.
    #[track_caller]
    pub fn insert(&mut self, leaf: &impl HasGrad, gradient: Tensor) -> Result<Option<Tensor>> {
        op("insert", [], |[]| {
            let id = leaf.grad_id()?.0;
            self.partial.remove(&id);
            self.edits.entry(id).and_modify(|count| *count += 1);
            Ok(self.by_leaf.insert(id, gradient))
        })
    }

    /// Every gradient, in the order in which the parameters were made.
    pub fn iter(&self) -> impl Iterator<Item = (GradId, &Tensor)> {
        self.by_leaf.iter().map(|(&id, gradient)| (GradId(id), gradient))
    }

    /// The number of gradients.
    pub fn len(&self) -> usize {
        self.by_leaf.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.by_leaf.is_empty()
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) {
        self.digest = self.digest_with(&[factor]);
        for gradient in self.by_leaf.values_mut() {
            shards::edit(gradient, |_, own| *own *= factor);
        }
    }

    /// Whether all were finite when a [`LossScaler`](crate::optim::LossScaler) unscaled them, as a single
    /// `bool` that may not be computed yet. It is `None` if no scaler has.
    ///
    /// An update of your own that is no [`Rule`](crate::optim::Rule) passes it to
    /// [`Param::update_all_if`](crate::Param::update_all_if), and so skips a step that has overflowed
    /// without waiting to learn of it. Keep its state in `Param`s too, and update them in the same call.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// fn descend(weight: &Param, gradients: &Gradients) -> Result<()> {
    ///     let next = no_grad(|| weight.tensor() - gradients.wrt(weight) * 0.5);
    ///     match gradients.finite() {
    ///         Some(finite) => Param::update_all_if(finite, &[(weight, &next)]),
    ///         None => Param::update_all(&[(weight, &next)]),
    ///     }
    /// }
    ///
    /// let weight = Param::new(Tensor::from(1f32))?;
    /// let mut scaler = optim::LossScaler::new(&Device::cpu(0))?;
    /// let mut gradients = scaler.scale(&(weight.tensor() * 1e38)).backward()?;
    /// scaler.unscale(&mut gradients)?;
    /// descend(&weight, &gradients)?;
    /// assert_eq!(weight.tensor().item::<f32>()?, 1.0);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    pub fn finite(&self) -> Option<&Tensor> {
        self.finite.as_ref()
    }

    pub(crate) fn from_leaves(leaves: impl IntoIterator<Item = (LeafId, Tensor)>) -> Self {
        Self { by_leaf: map_of(leaves), ..Self::default() }
    }

    pub(crate) fn insert_replica(&mut self, id: LeafId, first: LeafId, gradient: Tensor) {
        self.by_leaf.insert(id, gradient);
        self.edits.insert(id, 0);
        self.repeats.extend((id != first).then_some((id, first)));
    }

    /// Notes that the replicas' gradients are sums over all ranks, and so that the others are not.
    pub(crate) fn mark_summed_over_ranks(&mut self) {
        self.spans_ranks = true;
        self.partial =
            self.by_leaf.keys().filter(|id| !self.edits.contains_key(id)).copied().collect();
    }

    /// Fails if a step on this gradient would differ between the ranks, without anybody's having asked.
    pub(crate) fn check_whole(&self, param: &Param) -> Result<()> {
        ensure!(
            param.further_leaves().all(|leaf| !self.by_leaf.contains_key(&leaf)),
            Argument,
            "the replicas of {param:?} have gradients of their own; take them from its model's \
             `DataParallel::backward`"
        );
        ensure!(
            self.spans_ranks || !param.partition().is_some_and(|own| own.spans_ranks()),
            Argument,
            "{param:?} is sharded over ranks, and this gradient is one rank's alone; take it from \
             `DataParallel::backward`"
        );
        ensure!(
            !self.partial.contains(&param.id()),
            Argument,
            "{param:?} is outside the wrapped module, so each rank has only its own part of the gradient; \
             move it into the module, or `insert` the gradient that this rank should step on"
        );
        Ok(())
    }

    /// Whether each parameter's replicas are all among `updated` and were edited alike, or none is there.
    pub(crate) fn keeps_replicas_alike(&self, updated: &HashSet<LeafId>) -> bool {
        let treatment = |id| updated.contains(id).then(|| self.edits_of(id));
        self.repeats.iter().all(|(id, first)| treatment(id) == treatment(first))
    }

    /// A hash of what has been done to all of them, and of further `settings`.
    pub(crate) fn digest_with(&self, settings: &[f64]) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.digest.hash(&mut hasher);
        settings.iter().for_each(|setting| setting.to_bits().hash(&mut hasher));
        hasher.finish()
    }

    /// Whether this gradient is a sum over replicas that all of them still have.
    pub(crate) fn is_shared(&self, id: LeafId) -> bool {
        self.edits.get(&id) == Some(&0)
    }

    /// A gradient that is no sum over replicas counts as one edit when it is added to such a sum.
    fn edits_of(&self, id: &LeafId) -> usize {
        self.edits.get(id).copied().unwrap_or(self.by_leaf.contains_key(id).into())
    }

    /// Fails if a number that is computed from all gradients could differ between ranks.
    fn check_same_on_all_ranks(&self) -> Result<()> {
        ensure!(
            !self.spans_ranks || self.by_leaf.keys().all(|id| self.edits.contains_key(id)),
            Argument,
            "each rank has its own gradient of a leaf outside the wrapped module, so the ranks \
             would drift apart; move that parameter into the module, or detach it"
        );
        Ok(())
    }
}

/// Adds the gradients of the same parameters, and takes over the others.
impl AddAssign for Gradients {
    #[track_caller]
    fn add_assign(&mut self, other: Self) {
        let summed = self.edits.keys().chain(other.edits.keys());
        self.edits = map_of(summed.map(|id| (*id, self.edits_of(id) + other.edits_of(id))));
        self.repeats.extend(other.repeats);
        self.partial.extend(other.partial);
        self.digest = self.digest.wrapping_add(other.digest);
        self.spans_ranks = self.spans_ranks || other.spans_ranks;
        self.finite = match (self.finite.take(), other.finite) {
            (Some(own), Some(other)) => {
                Some(Tensor::attempt(|| Ok(own.logical_and(&other.to(&own.device()?)))))
            }
            (own, other) => own.or(other),
        };
        for (id, gradient) in other.by_leaf {
            match self.by_leaf.get_mut(&id) {
                Some(own) => shards::add(own, gradient),
                None => drop(self.by_leaf.insert(id, gradient)),
            }
        }
    }
}

impl Tree for Gradients {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        let by_leaf = map_of(self.by_leaf.iter().map(|(&id, gradient)| (id, f(gradient))));
        let edits = map_of(self.edits.iter().map(|(&id, count)| (id, count + 1)));
        let (repeats, partial) = (self.repeats.clone(), self.partial.clone());
        Self { by_leaf, repeats, edits, partial, finite: self.finite.clone(), ..*self }
    }
}
