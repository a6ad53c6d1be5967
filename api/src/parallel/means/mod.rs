//! Weights each share's mean class loss by its labels, so that the whole is the loss of one device.
//!
//! A share's loss is `slope * mean + rest`. The rest counts by the share's examples, and the mean by the
//! weight of its labels, whose total is known only after the last forward pass. So the last micro-batch
//! gives each mean a second cotangent that makes up the difference. Earlier ones have run their backward
//! passes by then, and so keep each mean's gradients apart from the rest, to be scaled at the end.

mod weighing;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use cantus_autograd::{Node, Pass, Slope, Value, interleaved_order, is_replaying, slopes};
use cantus_runtime::collective::Kind;
use cantus_runtime::{Array, Call};

pub(super) use weighing::Label;
use weighing::{Key, Role, Weighing};

use super::ledger::Ledger;
use super::{Replica, World};
use crate::tensor::Valid;
use crate::{DType, Device, Module, Result, Tensor};

/// The most means of a micro-batch whose gradients are kept apart. Each costs a backward pass and a copy
/// of the gradients.
const MOST_APART: usize = 4;

/// Weighs the means of GPUs. On `cpu:0` their backward passes would wait behind a loader's work.
static HOST: LazyLock<Device> = LazyLock::new(|| Device(cantus_cpu::spawn("cpu:weights")));

/// A mean class loss that a replica's code has computed.
pub(super) struct Mean {
    value: Value,
    weight: Tensor,
    labels: Array,
    /// The line that asked for it, which is the same on every rank.
    site: u64,
    is_of_one_example: bool,
}

/// `sum / weight`, the mean loss of `labels`. A replica's pass hears of it, and it is then zero rather than
/// NaN if no label counts, since other shares may have some.
pub(crate) fn class_mean(sum: &Tensor, weight: &Tensor, labels: Valid<'_>) -> Result<Tensor> {
    // Under `vmap` each example has a mean of its own.
    let is_recorded = |sum: &Value| sum.base_node().is_some() && sum.array().is_ok();
    let replica = Replica::current().filter(|own| own.weighs_means);
    let Some(replica) = replica.filter(|_| sum.0.as_ref().is_ok_and(is_recorded)) else {
        return Ok(sum / weight);
    };
    let value = (sum / weight.eq(0).if_else(1, weight)).0?;
    if let Some(means) = replica.means.lock().as_mut().filter(|_| !is_replaying()) {
        let mut site = DefaultHasher::new();
        Call::current_or("loss").site.hash(&mut site);
        means.push(Mean {
            value: value.clone(),
            weight: weight.clone(),
            labels: labels.value().storage().clone(),
            site: site.finish(),
            is_of_one_example: false,
        });
    }
    Ok(Tensor::of(value))
}

impl Mean {
    /// Notes whether its labels lie within one of the several examples of `batch`.
    pub fn locate_labels(&mut self, batch: &[Tensor]) {
        let layout = self.labels.layout();
        let axes = layout.shape().iter().zip(layout.strides());
        let reach: usize =
            axes.map(|(len, step)| len.saturating_sub(1) * step.unsigned_abs()).sum();
        let mut arrays = batch.iter().filter_map(|tensor| Some(tensor.0.as_ref().ok()?.storage()));
        self.is_of_one_example = arrays.any(|all| {
            all.shares_storage_with(&self.labels)
                && all.shape()[0] > 1
                && reach < all.layout().strides()[0].unsigned_abs()
        });
    }
}

/// A mean that the loss depends on linearly, in the round whose backward pass is still to come.
struct Open {
    position: usize,
    mean: Value,
    /// The loss's slope by it, times its weight.
    weighted_slope: Tensor,
}

/// The means of one step in this process.
pub(super) struct Means {
    host: Device,
    pub labels: Vec<Label>,
    /// For each label, the mean's weight, the loss's slope by it, and its value, as `f64` on the host.
    numbers: Vec<Tensor>,
    open: Vec<Open>,
    /// The gradients of earlier rounds, each times its mean's weight over the guessed total beside it.
    apart: BTreeMap<Key, (f64, Ledger)>,
}

/// What the weights of all shares come to.
pub(super) struct Corrections {
    /// Further cotangents, for the means of the last round.
    pub roots: Vec<(Value, Value)>,
    /// What to add to the loss, if anything.
    pub loss: Option<Tensor>,
}

impl Means {
    pub fn new(first: &Device) -> Self {
        let (labels, numbers, open, apart) = Default::default();
        Self { host: first.clone(), labels, numbers, open, apart }
    }

    /// Notes the means of a share of `examples`, in round `round` of `rounds`.
    pub fn note(
        &mut self,
        loss: &Value,
        mut means: Vec<Mean>,
        examples: usize,
        [round, rounds]: [usize; 2],
    ) -> Result<()> {
        let Some(root) = loss.node().filter(|_| !means.is_empty()) else { return Ok(()) };
        if !self.host.0.is_host() {
            self.host = HOST.clone();
        }
        let unit = Tensor::of(loss.clone()).valid()?.unit_cotangent()?;
        let nodes: Vec<&Node> =
            means.iter().filter_map(|m| Some(&**m.value.base_node()?)).collect();
        let slopes = slopes(root, unit, &nodes)?;
        let used = means.drain(..).zip(slopes).filter(|(_, slope)| !matches!(slope, Slope::Absent));
        let used: Vec<(Mean, Slope)> = used.collect();
        let (mut totals, mut so_far) = (HashMap::<_, usize>::new(), HashMap::<_, u64>::new());
        used.iter().for_each(|(mean, _)| *totals.entry(mean.site).or_default() += 1);
        let can_keep_apart = rounds == 1 || used.len() <= MOST_APART;
        for (mean, slope) in used {
            let repeats_by_example = examples > 1
                && totals[&mean.site] % examples == 0
                && mean.labels.shape().first() != Some(&examples);
            let number = |x: &Tensor| x.detach().cast(DType::F64);
            let (weight, value) = (number(&mean.weight), number(&Tensor::of(mean.value.clone())));
            let (role, slope) = match slope {
                _ if mean.is_of_one_example => (Role::OfOneExample, None),
                _ if repeats_by_example => (Role::Unclear, None),
                Slope::Constant(slope) if can_keep_apart && !mean.weight.is_tracked() => {
                    (Role::Linear, Some(number(&Tensor::of(slope))))
                }
                _ => (Role::Nonlinear, None),
            };
            let repeat = so_far.entry(mean.site).and_modify(|count| *count += 1).or_default();
            let (key, len) = ((mean.site, *repeat), mean.labels.layout().len());
            let (position, is_last) = (self.labels.len(), round + 1 == rounds);
            self.labels.push(Label { key, role, examples, len, is_last });
            let numbers = [&weight, slope.as_ref().unwrap_or(&value), &value];
            self.numbers.push(Tensor::stack(&numbers, 0).to(&self.host));
            if let Some(slope) = slope {
                self.open.push(Open { position, mean: mean.value, weighted_slope: slope * weight });
            }
        }
        Ok(())
    }

    /// `order`, without the means whose gradients [`pull_apart`](Self::pull_apart) finds.
    pub fn stop_at_means<'a>(&self, mut order: Vec<&'a Node>) -> Vec<&'a Node> {
        let nodes = self.open.iter().filter_map(|open| open.mean.base_node());
        let means: HashSet<_> = nodes.map(std::sync::Arc::as_ptr).collect();
        order.retain(|&node| !means.contains(&std::ptr::from_ref(node)));
        order
    }

    /// Runs the backward passes of the means of a round that is not the last. `examples` guesses the
    /// size of the whole batch, which keeps the gradients near their final size.
    pub fn pull_apart(&mut self, replicas: &[impl Module], examples: usize) -> Result<()> {
        let open = std::mem::take(&mut self.open);
        let mut roots = BTreeMap::<Key, Vec<(&Node, Value)>>::new();
        for Open { position, mean, weighted_slope } in &open {
            let label = &self.labels[*position];
            let guess = (label.len.max(1) * examples) as f64 / label.examples as f64;
            let (guess, _) =
                self.apart.entry(label.key).or_insert_with(|| (guess, Ledger::new(replicas)));
            let cotangent = (weighted_slope / *guess).cast(mean.dtype()).0?;
            roots.entry(label.key).or_default().extend(mean.base_node().map(|n| (&**n, cotangent)));
        }
        for (key, (_, ledger)) in &mut self.apart {
            let Some(roots) = roots.remove(key) else { continue };
            let order = interleaved_order(&Vec::from_iter(roots.iter().map(|root| root.0)));
            let pass = Pass { retain: true, only: None };
            pass.run_through(&order, roots, &mut |id, part| ledger.add(id, part).map(drop))?;
        }
        Ok(())
    }

    /// The gradients that are kept apart.
    pub fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.apart.values().map(|(_, ledger)| ledger)
    }

    /// Weighs the means of all ranks, whose `labels` are listed by rank, and adds the gradients that were
    /// kept apart to `ledger`. It waits only for a loss that needs its weights to be in proportion.
    pub fn settle(
        mut self,
        (world, labels): (World, &[Vec<Label>]),
        examples: usize,
        ledger: &mut Ledger,
    ) -> Result<Corrections> {
        let before: usize = labels[..world.rank()].iter().map(Vec::len).sum();
        let weighing = Weighing::new(labels.concat(), examples);
        let count = weighing.labels().len();
        if count == 0 {
            return Ok(Corrections { roots: Vec::new(), loss: None });
        }
        let host = if self.host.0.is_host() { &self.host } else { &*HOST };
        if world.size() > 1 {
            let zeros = |means: usize| Tensor::zeros(3 * means, (host, DType::F64));
            self.numbers.insert(0, zeros(before));
            self.numbers.push(zeros(count - before - self.labels.len()));
        }
        let mut numbers = Tensor::cat(&self.numbers, 0);
        if world.size() > 1 {
            numbers = Tensor::of(world.run(Kind::AllReduce, numbers.0)?);
        }
        let (is_regular, len) = (weighing.is_regular(), weighing.output_len());
        let scales: Vec<usize> = self.apart.keys().map(|key| weighing.scale_at(key)).collect();
        let weighed = Tensor::serial_kernel(&[numbers], len, DType::F64, move |inputs, output| {
            weighing.weigh(inputs[0].as_slice::<f64>()?.as_chunks().0, output.as_mut_slice()?)
        });
        if !is_regular {
            weighed.wait()?;
        }
        for ((guess, mut own), at) in self.apart.into_values().zip(scales) {
            own.rescale(&(weighed.at(at) * guess))?;
            ledger.absorb(own)?;
        }
        let root = |Open { position, mean, .. }| {
            let extra = weighed.at(before + position).cast(mean.dtype());
            Ok((mean.clone(), extra.to(&Device(mean.device())).0?))
        };
        let roots = self.open.into_iter().map(root).collect::<Result<_>>()?;
        Ok(Corrections { roots, loss: Some(weighed.at(-1)) })
    }
}
