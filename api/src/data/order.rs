//! Which examples make up a batch, as a pure function of the settings and the position.
//!
//! Checkpoints store positions in this order, so neither the shuffle nor the seeds may ever change.

use std::ops::Range;

use cantus_runtime::ensure;

use super::Position;
use crate::generator::split_mix;
use crate::{Generator, Result};

/// In a batch, whose list of indices is in no device's memory.
const MOST_EXAMPLES: usize = 1 << 24;

/// The examples of one batch, and the randomness that belongs to them.
#[derive(Clone, Debug)]
pub struct Selection {
    indices: Vec<usize>,
    /// From the seed and the epoch.
    key: u64,
    /// The place of the first example in the epoch's order.
    start: usize,
}

impl Selection {
    /// The examples, in the order of the batch.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// A new generator for the batch as a whole. It differs by seed, epoch, batch and rank.
    pub fn generator(&self) -> Generator {
        Generator::new(split_mix(split_mix(self.key, 1), self.start as u64))
    }

    /// A new generator for the example with this index. It differs by seed, epoch and index, so it is
    /// the same with any batch size and any number of ranks.
    pub fn generator_of(&self, index: usize) -> Generator {
        Generator::new(split_mix(split_mix(self.key, 2), index as u64))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Order {
    pub examples: usize,
    /// Of all ranks together.
    pub batch_size: usize,
    pub shuffle: bool,
    pub drop_last: bool,
    pub seed: u64,
    pub rank: usize,
    pub ranks: usize,
}

impl Order {
    pub fn check(&self) -> Result<()> {
        let Self { examples, batch_size, rank, ranks, .. } = *self;
        ensure!(rank < ranks, Argument, "there is no rank {rank} among {ranks}");
        ensure!(batch_size > 0, Argument, "the batch size cannot be 0");
        ensure!(examples > 0, Argument, "the dataset is empty");
        let size = batch_size.min(examples);
        ensure!(
            size <= MOST_EXAMPLES,
            Argument,
            "a batch has at most {MOST_EXAMPLES} examples, not {size}"
        );
        ensure!(size >= ranks, Argument, "{ranks} ranks cannot share a batch of {size}");
        ensure!(
            self.batches() > 0,
            Argument,
            "`drop_last` leaves no batch of {batch_size} from {examples} examples"
        );
        Ok(())
    }

    /// The batches of an epoch. A tail with too few examples for the ranks joins the batch before it.
    pub fn batches(&self) -> usize {
        let Some(full) = self.examples.checked_div(self.batch_size) else { return 0 };
        full + usize::from(!self.drop_last && self.examples % self.batch_size >= self.ranks.max(1))
    }

    pub fn after(&self, Position { epoch, batch }: Position) -> Position {
        match batch + 1 < self.batches() {
            true => Position { epoch, batch: batch + 1 },
            false => Position { epoch: epoch.saturating_add(1), batch: 0 },
        }
    }

    /// The places in the epoch's order of a whole batch, and of this rank's share.
    pub fn places(&self, batch: usize) -> [Range<usize>; 2] {
        let start = batch * self.batch_size;
        let takes_the_rest = !self.drop_last && batch + 1 == self.batches();
        let len = if takes_the_rest { self.examples - start } else { self.batch_size };
        let edge = |rank: usize| start + rank * (len / self.ranks) + rank.min(len % self.ranks);
        [start..start + len, edge(self.rank)..edge(self.rank + 1)]
    }

    pub fn select(&self, Position { epoch, batch }: Position) -> Selection {
        let (key, [_, share]) =
            (split_mix(split_mix(0, self.seed), epoch as u64), self.places(batch));
        let example = |place: usize| match self.shuffle {
            true => permute(place as u64, self.examples as u64, split_mix(key, 0)) as usize,
            false => place,
        };
        Selection { start: share.start, indices: share.map(example).collect(), key }
    }
}

/// A permutation of `0..len` that needs no table, however large the dataset: a Feistel network on the
/// next even number of bits, applied until the result is in range. Fewer than 8 bits would mix poorly.
fn permute(mut place: u64, len: u64, key: u64) -> u64 {
    let half = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(4);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (place >> half, place & mask);
        for round in 0..8 {
            (left, right) = (right, left ^ (split_mix(split_mix(key, round), right) & mask));
        }
        place = left << half | right;
        if place < len {
            return place;
        }
    }
}
