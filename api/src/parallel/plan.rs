//! What the replicas of all ranks agree on before the last reverse pass of a step.

use std::hash::{DefaultHasher, Hash, Hasher};

use cantus_runtime::{ensure, sort_by_key};

use super::World;
use super::means::Label;
use crate::{DType, Param, Result};

pub(super) struct Plan {
    pub examples: usize,
    pub loss_dtype: DType,
    /// For each parameter, how many gradients a replica finds up to and including this one, at most.
    /// Zero if it gets none.
    pub arrivals: Vec<usize>,
    /// The positions of the parameters that a rank has written by itself.
    pub written: Vec<usize>,
    /// Equal on ranks whose last steps had the same settings. If not, all parameters count as written.
    pub step_digest: u64,
    /// The mean class losses of each rank.
    pub means: Vec<Vec<Label>>,
}

impl Plan {
    /// The plan of all ranks, from this one's. If one has failed, all do.
    pub fn agree(own: Result<Self>, world: World, signature: &str) -> Result<Self> {
        let params = own.as_ref().map_or(0, |own| own.arrivals.len());
        let encode = |Self { examples, loss_dtype, arrivals, written, step_digest, means }| {
            let dtype = DType::ALL.iter().position(|&dtype| dtype == loss_dtype).unwrap_or(0);
            let written = (0..params).map(|at| written.binary_search(&at).is_ok().into());
            let words = [examples, dtype].into_iter().chain(arrivals).chain(written);
            words
                .map(|word| word as u64)
                .chain([step_digest])
                .chain(means.iter().flatten().flat_map(Label::encode))
                .collect()
        };
        let notes = world.share("DataParallel::backward", signature, own.map(encode))?;
        let column = |at: usize| notes.iter().map(move |note| note[at] as usize);
        let examples = column(0).sum();
        ensure!(examples > 0, Shape, "the batch is empty");
        let dtype = column(0).zip(column(1)).find(|&(examples, _)| examples > 0);
        let labels = |note: &Vec<u64>| {
            note[3 + 2 * params..].as_chunks().0.iter().map(Label::decode).collect()
        };
        let step_digest = notes[0][2 + 2 * params];
        let stepped_alike = notes.iter().all(|note| note[2 + 2 * params] == step_digest);
        let is_written = |at: &usize| !stepped_alike || column(2 + params + at).any(|is| is > 0);
        Ok(Self {
            examples,
            loss_dtype: DType::ALL[dtype.map_or(0, |(_, at)| at)],
            arrivals: (0..params).map(|at| column(2 + at).max().unwrap_or(0)).collect(),
            written: (0..params).filter(is_written).collect(),
            step_digest,
            means: notes.iter().map(labels).collect(),
        })
    }

    /// The parameters that get gradients, in buckets of about `bytes`, in the order of their arrival.
    pub fn buckets(&self, params: &[Param], bytes: usize) -> Vec<Vec<usize>> {
        /// A small first bucket gets the traffic going early.
        const FIRST_BYTES: usize = 1 << 20;
        let mut order: Vec<usize> = (0..params.len()).filter(|&at| self.arrivals[at] > 0).collect();
        sort_by_key(&mut order, |&at| self.arrivals[at]);
        let (mut buckets, mut open, mut filled) = (Vec::new(), Vec::new(), 0);
        for at in order {
            open.push(at);
            filled += params[at].shape().iter().product::<usize>() * params[at].dtype().size();
            if filled >= if buckets.is_empty() { bytes.min(FIRST_BYTES) } else { bytes } {
                buckets.push(std::mem::take(&mut open));
                filled = 0;
            }
        }
        buckets.extend((!open.is_empty()).then_some(open));
        buckets
    }
}

/// Words for an error, which are equal on ranks whose `params` are alike.
pub(super) fn signature(params: &[Param]) -> String {
    let mut hasher = DefaultHasher::new();
    params.iter().for_each(|p| (p.shape(), p.dtype(), p.is_trainable()).hash(&mut hasher));
    let trainable = params.iter().filter(|param| param.is_trainable()).count();
    format!(
        " of {} tensors, {trainable} trainable, with layout {:x}",
        params.len(),
        hasher.finish()
    )
}
