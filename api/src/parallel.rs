//! Data parallelism: a replica of the model on each device, and a share of each batch.

use cantus_runtime::{Call, bail, ensure};

use crate::module::replace;
use crate::options::Backward;
use crate::tensor::{backward_from, serve};
use crate::transform::no_grad;
use crate::{Device, Gradients, Module, Param, Result, Tensor};

/// Trains one model on several devices.
///
/// Every replica gets the same summed gradients and its own optimizer state, so the replicas stay
/// bit-identical. A step changes all of them or none.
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
pub struct DataParallel<M> {
    replicas: Vec<Replica<M>>,
}

struct Replica<M> {
    module: M,
    device: Device,
    /// In the same order on every replica.
    params: Vec<Param>,
    buffers: Vec<Param>,
}

impl<M: Module> DataParallel<M> {
    /// Moves `module` to the first device, and copies it to the others.
    #[track_caller]
    pub fn new(module: M, devices: &[Device]) -> Result<Self>
    where
        M: Clone,
    {
        serve("DataParallel::new", &[], || {
            ensure!(!devices.is_empty(), Argument, "at least one device is needed");
            let mut module = module;
            module.move_to(&devices[0])?;
            let replica = |(position, device): (usize, &Device)| {
                let mut module = module.clone();
                if position > 0 {
                    replace(&mut module, |param| param.replica_on(device))?;
                }
                let buffers =
                    module.named_buffers().into_iter().map(|(_, buffer)| buffer).collect();
                Ok(Replica { params: module.params(), buffers, module, device: device.clone() })
            };
            Ok(Self { replicas: devices.iter().enumerate().map(replica).collect::<Result<_>>()? })
        })
    }

    /// The replica on the first device, for evaluating or saving. Freezing one of its parameters
    /// freezes it on all replicas, but [`Param::set`] changes this replica alone.
    pub fn module(&self) -> &M {
        &self.replicas[0].module
    }

    /// Every replica, in the order of the devices.
    pub fn replicas(&self) -> impl Iterator<Item = &M> {
        self.replicas.iter().map(|replica| &replica.module)
    }

    /// The parameters of all replicas, for the optimizer.
    pub fn params(&self) -> Vec<Param> {
        self.replicas.iter().flat_map(|replica| replica.params.clone()).collect()
    }

    /// [`params`](Self::params), with their names. A name stands once for each replica.
    pub fn named_params(&self) -> Vec<(String, Param)> {
        self.replicas().flat_map(Module::named_params).collect()
    }

    /// Tells every replica whether it is being trained or evaluated.
    pub fn set_training(&mut self, training: bool) {
        self.replicas.iter_mut().for_each(|replica| replica.module.set_training(training));
    }

    /// Runs each replica on its share of the first axis of `batch`, and joins the results on the first
    /// device. It is for inference; train with [`backward`](Self::backward).
    #[track_caller]
    pub fn forward<const N: usize>(
        &self,
        batch: [&Tensor; N],
        run: impl Fn(&M, [&Tensor; N]) -> Tensor,
    ) -> Tensor {
        Tensor(serve("DataParallel::forward", &batch, || {
            let outputs = no_grad(|| self.run_shares(batch, run))?;
            let first = &self.replicas[0].device;
            Tensor::cat(&outputs.iter().map(|(_, output)| output.to(first)).collect::<Vec<_>>(), 0)
                .0
        }))
    }

    /// The loss of the whole batch and its gradients, for every replica.
    ///
    /// `loss` gets a replica and its share of the first axis of `batch`, and must return the mean over
    /// those examples. The shares' losses are weighted by their sizes, so the batch need not divide
    /// evenly, and may have fewer examples than there are devices. If examples count unequally, as with
    /// ignored labels or class weights, use [`backward_weighted`](Self::backward_weighted).
    ///
    /// Afterwards every replica has the first one's buffers.
    #[track_caller]
    pub fn backward<const N: usize>(
        &self,
        batch: [&Tensor; N],
        loss: impl Fn(&M, [&Tensor; N]) -> Tensor,
    ) -> Result<(Tensor, Gradients)> {
        serve("DataParallel::backward", &batch, || {
            let means = self.run_shares(batch, loss)?;
            self.finish(means.into_iter().map(|(fraction, mean)| mean * fraction).collect())
        })
    }

    /// [`backward`](Self::backward), where `loss` returns the sum over its share and the total weight of
    /// its terms. The loss is all the sums over all the weights.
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
    pub fn backward_weighted<const N: usize>(
        &self,
        batch: [&Tensor; N],
        loss: impl Fn(&M, [&Tensor; N]) -> [Tensor; 2],
    ) -> Result<(Tensor, Gradients)> {
        serve("DataParallel::backward_weighted", &batch, || {
            let parts = self.run_shares(batch, loss)?;
            let total = self.sum_on_first(parts.iter().map(|(_, [_, weight])| weight));
            let share = |(_, [sum, _]): &(f64, [Tensor; 2])| Ok(sum / total.to(&sum.device()?));
            self.finish(parts.iter().map(share).collect::<Result<_>>()?)
        })
    }

    /// What `run` gives for each share, with that share's fraction of the batch.
    fn run_shares<T, const N: usize>(
        &self,
        batch: [&Tensor; N],
        run: impl Fn(&M, [&Tensor; N]) -> T,
    ) -> Result<Vec<(f64, T)>> {
        self.freeze_alike();
        let run = |(replica, fraction, share): Share<'_, M, N>| {
            (fraction, Call::suspend(|| run(&replica.module, share.each_ref())))
        };
        Ok(self.shares(batch)?.into_iter().map(run).collect())
    }

    /// One reverse pass serves all replicas, since the batch itself may have a graph behind it.
    fn finish(&self, losses: Vec<Tensor>) -> Result<(Tensor, Gradients)> {
        let mut gradients = backward_from(&losses.iter().collect::<Vec<_>>(), Backward::new())?;
        self.all_reduce(&mut gradients);
        self.share_buffers()?;
        Ok((self.sum_on_first(losses.iter()), gradients))
    }

    fn sum_on_first<'a>(&self, parts: impl Iterator<Item = &'a Tensor>) -> Tensor {
        let first = &self.replicas[0].device;
        let sum = parts.map(|part| part.detach().to(first)).reduce(|sum, part| sum + part);
        sum.unwrap_or_else(|| Tensor::zeros((), first))
    }

    fn share_buffers(&self) -> Result<()> {
        let mut copies = Vec::new();
        for replica in &self.replicas[1..] {
            for (buffer, first) in replica.buffers.iter().zip(&self.replicas[0].buffers) {
                copies.push((buffer, first.tensor().to(&replica.device)));
            }
        }
        Param::update_all(&copies.iter().map(|(buffer, copy)| (*buffer, copy)).collect::<Vec<_>>())
    }

    fn freeze_alike(&self) {
        for replica in &self.replicas[1..] {
            for (param, first) in replica.params.iter().zip(&self.replicas[0].params) {
                param.set_trainable(first.is_trainable());
            }
        }
    }

    /// Each replica that has examples, with their fraction of the batch, and the examples.
    fn shares<const N: usize>(&self, batch: [&Tensor; N]) -> Result<Vec<Share<'_, M, N>>> {
        let Some(first) = batch.first() else {
            bail!(Argument, "a batch needs at least one tensor")
        };
        let (examples, count) = (first.dim(0)?, self.replicas.len());
        ensure!(examples > 0, Shape, "the batch is empty");
        for tensor in batch {
            ensure!(
                tensor.dim(0)? == examples,
                Shape,
                "the tensors of a batch must have one length"
            );
        }
        let start =
            |position: usize| position * (examples / count) + position.min(examples % count);
        let share = |(position, replica)| {
            let (replica, len): (&Replica<M>, _) = (replica, start(position + 1) - start(position));
            let tensors =
                batch.map(|tensor| tensor.narrow(0, start(position), len).to(&replica.device));
            (replica, len as f64 / examples as f64, tensors)
        };
        Ok(self.replicas.iter().enumerate().take(examples).map(share).collect())
    }

    /// Sums each parameter's gradients on one replica, in a fixed order, and hands the sum to all. That
    /// replica is the one that has had the least to sum so far.
    fn all_reduce(&self, gradients: &mut Gradients) {
        let mut summed = vec![0; self.replicas.len()];
        for (position, param) in self.replicas[0].params.iter().enumerate() {
            let idlest = (0..summed.len()).min_by_key(|&replica| summed[replica]).unwrap_or(0);
            summed[idlest] += param.shape().iter().product::<usize>();
            let owner = &self.replicas[idlest].device;
            let parts = self
                .replicas
                .iter()
                .filter_map(|replica| gradients.take(replica.params[position].id()));
            let Some(sum) = parts.map(|part| part.to(owner)).reduce(|sum, part| sum + part) else {
                continue;
            };
            for replica in &self.replicas {
                gradients.insert_replica(
                    replica.params[position].id(),
                    param.id(),
                    sum.to(&replica.device),
                );
            }
        }
    }
}

type Share<'a, M, const N: usize> = (&'a Replica<M>, f64, [Tensor; N]);
