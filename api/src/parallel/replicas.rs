//! Data parallelism: a replica of the model on each device, and a share of each batch.

use std::fmt;
use std::sync::Arc;

use cantus_runtime::{ensure, sort_by_key};
use parking_lot::Mutex;

use super::World;
use super::agreement::Agreement;
use super::buckets::Team;
use super::construction::state;
use super::shares::{Purpose, Shares};
use super::step::ParallelPass;
use crate::param::Change;
use crate::shard::{Group, Session, Sharding};
use crate::tensor::serve;
use crate::transform::{Outcome, no_grad};
use crate::{Device, Gradients, Module, Param, Result, Tensor};

/// Trains one model on several devices, and on every rank of the [`World`].
///
/// Every replica gets the same summed gradients and its own optimizer state, so replicas on devices of
/// one kind stay bit-identical. A step changes all of them or none. What is set or loaded on some replicas
/// is copied to the others by the next pass, which fails if they were given different values.
///
/// ```
/// # use cantus::prelude::*;
/// let devices = [Device::cpu(0), Device::cpu(1)];
/// let model = DataParallel::new(nn::Linear::new(4, 3, &devices[0])?, &devices)?;
/// let mut optimizer = optim::Sgd::new(model.params(), 0.1);
///
/// let (x, labels) = (Tensor::randn([5, 4], &devices[0]), Tensor::from([0, 1, 2, 1, 0]));
/// let (loss, gradients) = model.backward([&x, &labels], |net, [x, labels]| net.forward(x).cross_entropy(labels))?;
/// optimizer.step(&gradients)?;
/// assert!(loss.item::<f32>()? > 0.0);
/// # Ok::<(), cantus::Error>(())
/// ```
///
/// As a [`Module`] it has the parameters of all replicas, under the names of one. So a checkpoint is that
/// of the plain model, and loads into any number of replicas.
///
/// - Any devices will do, even the same one twice. Ties are kept, and the first replica's
///   `set_trainable` applies to all.
/// - A replica that did not use a parameter contributes zero. If none did, it has no gradient.
/// - A step fails unless all replicas' gradients were edited alike. Put penalties in the loss.
/// - After conflicting writes to a parameter, passes fail until it is written again. A save takes the
///   last value written.
/// - Each replica's random numbers derive from the generator's state and the replica's index. A pass
///   advances the global generator by one draw. A single replica draws as the plain model does.
/// - If one replica fails, all skip the step, and the error names its device.
///
/// Among ranks, a parameter outside the wrapped module gets only this rank's gradient. `step` refuses
/// that unless you `insert` another. `clip_norm` and `unscale` always refuse it, because the ranks
/// would disagree on the factor.
pub struct DataParallel<M> {
    pub(super) modules: Vec<M>,
    pub(super) devices: Vec<Device>,
    pub(super) world: World,
    /// Present if it is sharded.
    pub(super) group: Option<Arc<Group>>,
    /// How many replicas the lower ranks have.
    pub(super) first_replica: usize,
    pub(super) bucket_bytes: usize,
    pub(super) micro_batch: Option<usize>,
    pub(super) agreement: Mutex<Agreement>,
    pub(super) crew: super::crew::Crew,
}

impl<M: Module + Sync> DataParallel<M> {
    /// Lets a replica run at most this many examples at a time, to save memory. Their gradients
    /// accumulate on its device, and are still summed among the replicas only once, unless it is sharded.
    ///
    /// Adding the results of several `backward` calls also works, but sums each among the replicas.
    /// Batch norm uses the statistics of each micro-batch.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// # let (net, devices) = (nn::Linear::new(4, 1, &Device::cpu(0))?, [Device::cpu(0), Device::cpu(1)]);
    /// let model = DataParallel::new(net, &devices)?.micro_batch(8);
    /// model.backward([&Tensor::ones([64, 4], &devices[0])], |net, [x]| {
    ///     assert_eq!(x.dim(0)?, 8);
    ///     Ok(net.forward(x).mean_all())
    /// })?;
    /// # Ok::<(), cantus::Error>(())
    /// ```
    #[must_use]
    pub fn micro_batch(self, examples: usize) -> Self {
        Self { micro_batch: Some(examples), ..self }
    }

    /// Sets how many bytes of gradients are summed together, while the backward pass goes on. It is
    /// 25 MiB at first. The first bucket is closed at 1 MiB, if that is less.
    ///
    /// A [sharded](Self::sharded) model gathers its parameters in units of this many bytes, or of a 32nd of the model
    /// if that is less. A unit has at least one parameter.
    #[must_use]
    pub fn bucket_bytes(self, bytes: usize) -> Self {
        if let Some(group) = &self.group {
            let size = |cell: &Param| {
                cell.spec().shape.iter().product::<usize>() * cell.spec().dtype.size()
            };
            group.set_unit_bytes(
                bytes.min(state(self.module()).iter().map(size).sum::<usize>() / 32),
            );
        }
        Self { bucket_bytes: bytes, ..self }
    }

    /// The replica on the first device, for evaluating. What is frozen, set or loaded here holds for
    /// all replicas from the next pass on.
    pub fn module(&self) -> &M {
        &self.modules[0]
    }

    /// What it has divided among its devices, if it is [sharded](Self::sharded).
    pub fn sharding(&self) -> Option<Sharding> {
        self.group.as_ref().map(|group| group.sharding)
    }

    /// Every replica of this process, in the order of the devices.
    pub fn replicas(&self) -> impl Iterator<Item = &M> {
        self.modules.iter()
    }

    /// Runs each replica on its share of the first axis of `batch`, and joins the results on the first
    /// device. It is for inference. `run` returns a tensor or a `Result` of one.
    ///
    /// It involves no other rank, unless the model is [sharded](Self::sharded). Then all must call it. One with an
    /// empty batch serves the others, and gets a failed tensor.
    #[track_caller]
    pub fn forward<const N: usize, O: Outcome<Tree = Tensor>>(
        &self,
        batch: [&Tensor; N],
        run: impl Fn(&M, [&Tensor; N]) -> O + Sync,
    ) -> Tensor {
        let run = |module: &M, share: [&Tensor; N]| or_failed(run(module, share));
        let all = || {
            self.restore_agreement()?;
            let (shares, mut pieces) = (Shares::new(self, batch, Purpose::Inference)?, Vec::new());
            ensure!(shares.examples > 0, Shape, "the batch is empty");
            for round in 0..shares.rounds {
                pieces.extend(shares.run(round, &run)?);
            }
            sort_by_key(&mut pieces, |piece| piece.replica);
            let outputs = pieces.iter().map(|piece| piece.output.to(&self.devices[0]));
            Tensor::cat(&outputs.collect::<Vec<_>>(), 0).0
        };
        const NAME: &str = "DataParallel::forward";
        // A failed batch must not keep this rank from serving the others.
        Tensor(serve(NAME, &[], || self.open_session(NAME)).and_then(|session| {
            let output = serve(NAME, &batch, || no_grad(all));
            serve(NAME, &[], || session.map_or(Ok(()), |session| session.finish_phase()))
                .and(output)
        }))
    }

    /// The loss of the whole batch and its gradients, for every replica. Each rank passes its own part
    /// of the batch, which may be empty, and all get the loss and gradients of the whole.
    ///
    /// `loss` gets a replica and its share of the first axis of `batch`, on a thread for each replica,
    /// and must return the mean over those examples. The shares' losses are weighted by their sizes, so
    /// the batch need not divide evenly, and may have fewer examples than there are devices.
    ///
    /// The mean of a [`cross_entropy`](Tensor::cross_entropy) or [`nll_loss`](Tensor::nll_loss) is weighted
    /// by its labels instead, so ignored labels and class weights count as on one device. It may be scaled,
    /// and added to other terms. If it is used in another way while the shares' labels weigh unequally,
    /// the loss fails. For that, and for a weighted mean of your own, use
    /// [`backward_weighted`](Self::backward_weighted).
    ///
    /// `loss` may return a `Result`. An `Err` counts as a failed tensor does: every rank returns it.
    ///
    /// Afterwards every replica has the first one's buffers.
    ///
    /// `loss` runs under the caller's `autocast`, and sequentially if the caller is a rayon task. A
    /// replica with no examples is not called. If `loss` applies a loss scaler, the returned loss is
    /// scaled.
    ///
    /// After the forward pass, a rank waits for the others to queue theirs, and for the previous step's
    /// collectives. The host is therefore about one step ahead of the device.
    ///
    /// # Weighted means
    ///
    /// A share with no labels has a mean class loss of zero, though on other threads only within the
    /// closure's [`Scope`](crate::transform::Scope). A mean over one example's labels, as in
    /// `labels.at(i)`, counts as that example. These losses cannot be reweighted, so they fail unless
    /// each share's weight is proportional to its size:
    ///
    /// - One that takes the root of a mean class loss, say, or omits it for some shares.
    /// - A weighted mean of your own, whether it divides by a tensor or a number, multiplies by a
    ///   reciprocal, or is a mean over `masked_select`.
    /// - With micro-batches, one with more than four mean class losses. Up to four work, at the cost of
    ///   a backward pass and a copy of the gradients for each mean, and one for the remaining terms.
    ///
    /// Cantus cannot see a count that is equal in shares of different sizes, a line that runs several
    /// times in a share, or `mean / mean` whose mask is not the last thing applied to the terms. It
    /// treats those as means over the examples.
    #[track_caller]
    pub fn backward<const N: usize, O: Outcome<Tree = Tensor>>(
        &self,
        batch: [&Tensor; N],
        loss: impl Fn(&M, [&Tensor; N]) -> O + Sync,
    ) -> Result<(Tensor, Gradients)> {
        // A failed batch must not return before the other ranks have been told.
        serve("DataParallel::backward", &[], || {
            ParallelPass::new(self, Purpose::MeanLoss)
                .run(batch, |module, share| (or_failed(loss(module, share)), None))
        })
    }

    /// [`backward`](Self::backward), where `loss` returns the sum over its share and the total weight of
    /// its terms. The loss is all the sums over all the weights.
    ///
    /// For several weighted means, compute each weight over the whole batch first, and return `sum *
    /// batch_size / (share_size * weight)` from the closure of `backward`.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// # let model = DataParallel::new(nn::Linear::new(4, 3, &Device::cpu(0))?, &[Device::cpu(0), Device::cpu(1)])?;
    /// let (x, labels) = (Tensor::ones([4, 4], &Device::cpu(0)), Tensor::from([0, 1, -100, -100]));
    /// let (loss, _) = model.backward_weighted([&x, &labels], |net, [x, labels]| {
    ///     let summed = ClassLoss::new().reduction(Reduction::Sum);
    ///     [net.forward(x).cross_entropy_with(labels, summed), labels.ne(-100).sum_all()]
    /// })?;
    /// assert!(loss.item::<f32>()?.is_finite());
    /// # Ok::<(), cantus::Error>(())
    /// ```
    #[track_caller]
    pub fn backward_weighted<const N: usize, O: Outcome<Tree = [Tensor; 2]>>(
        &self,
        batch: [&Tensor; N],
        loss: impl Fn(&M, [&Tensor; N]) -> O + Sync,
    ) -> Result<(Tensor, Gradients)> {
        serve("DataParallel::backward_weighted", &[], || {
            ParallelPass::new(self, Purpose::WeightedLoss).run(batch, |module, share| {
                match loss(module, share).into_result() {
                    Ok([sum, weight]) => (sum, Some(weight)),
                    Err(error) => (Tensor::failed(error), None),
                }
            })
        })
    }

    /// Fails unless `params`, those of each replica, are still copies of each other.
    pub(super) fn check_replicas(&self, params: &[Vec<Param>]) -> Result<()> {
        let is_intact = |(own, device): (&Vec<Param>, &Device)| {
            let origins = params[0].iter().map(Param::origin);
            own.iter().map(Param::origin).eq(origins) && own.iter().all(|p| p.device() == *device)
        };
        ensure!(
            params.iter().zip(&self.devices).all(is_intact),
            Argument,
            "the replicas' parameters were replaced; move or cast a module before wrapping it"
        );
        Ok(())
    }

    pub(super) fn is_alone(&self) -> bool {
        self.modules.len() == 1 && self.world.size() == 1
    }

    pub(super) fn restore_agreement(&self) -> Result<()> {
        if self.is_alone() { Ok(()) } else { self.agreement.lock().restore(&self.modules) }
    }

    pub(super) fn share_buffers(&self, team: &Team<'_>) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        let buffers: Vec<Vec<Param>> = self.modules.iter().map(buffers).collect();
        Param::commit_and_file(self.copies_of_first(team, &buffers)?, None).map(drop)
    }

    /// The gathers and reduce-scatters of the pass `name`, if the model is sharded.
    pub(super) fn open_session(&self, name: &'static str) -> Result<Option<Arc<Session>>> {
        self.group
            .as_ref()
            .map(|group| Session::open(group, name, &state(self.module())))
            .transpose()
    }

    /// The changes that give each replica's `params` the values of the first rank's first replica.
    pub(super) fn copies_of_first(
        &self,
        team: &Team<'_>,
        params: &[Vec<Param>],
    ) -> Result<Vec<Change>> {
        let skipped = usize::from(self.world.rank() == 0);
        let copies = team.copies_of_first(&params[0])?.into_iter().skip(skipped);
        let pairs = params[skipped..].iter().flatten().zip(copies.flatten().flatten());
        pairs.map(|(param, copy)| param.replacement(&Tensor::of(copy))).collect()
    }
}

fn buffers(module: &impl Module) -> Vec<Param> {
    // No pass writes quantised weights.
    module
        .named_buffers()
        .into_iter()
        .map(|(_, buffer)| buffer)
        .filter(|own| own.format().is_none())
        .collect()
}

impl<M: Module> Module for DataParallel<M> {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        self.modules.iter().for_each(|module| module.visit(path, visitor));
    }

    fn visit_mut(&mut self, visitor: &mut dyn FnMut(&mut Param)) {
        self.modules.iter_mut().for_each(|module| module.visit_mut(visitor));
    }

    fn set_training(&mut self, training: bool) {
        self.modules.iter_mut().for_each(|module| module.set_training(training));
    }
}

impl<M> fmt::Debug for DataParallel<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DataParallel(on {:?}, in {:?})", self.devices, self.world)
    }
}

fn or_failed(outcome: impl Outcome<Tree = Tensor>) -> Tensor {
    outcome.into_result().unwrap_or_else(Tensor::failed)
}
