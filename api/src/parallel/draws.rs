//! Random draws inside replicas, which run at the same time and must neither race nor repeat each other.
//!
//! While they run, a generator stands still. Each replica draws with a key made of that state and its
//! own number, and counts for itself. Afterwards the generator moves on by one draw.

use super::Replica;
use crate::Generator;
use crate::generator::split_mix;

/// The draws of one replica during one call.
pub(super) struct Lane {
    number: u64,
    draws: u64,
    used: Vec<Generator>,
    /// Made by the replica's own code, so that nobody else draws from them.
    private: Vec<Generator>,
}

impl Lane {
    /// `number` counts the replicas of all ranks.
    pub fn new(number: usize) -> Self {
        // Made here, or the first replica to ask for it would count it as its own.
        Generator::global();
        Self { number: number as u64, draws: 0, used: Vec::new(), private: Vec::new() }
    }

    /// Moves on the generators that `lanes` have used, and `also`.
    pub fn finish(lanes: impl Iterator<Item = Self>, also: Option<Generator>) {
        let mut moved: Vec<Generator> = Vec::new();
        for generator in lanes.flat_map(|lane| lane.used).chain(also) {
            if !moved.iter().any(|other| other.is(&generator)) {
                let [seed, count] = generator.position();
                generator.set_position([seed, count.wrapping_add(1)]);
                moved.push(generator);
            }
        }
    }
}

/// The key and stream of a draw from `generator`, if this thread runs a replica.
pub(crate) fn reserve(generator: &Generator) -> Option<[u64; 2]> {
    with_lane(|lane| {
        if lane.private.iter().any(|own| own.is(generator)) {
            return None;
        }
        if !lane.used.iter().any(|used| used.is(generator)) {
            lane.used.push(generator.clone());
        }
        let [seed, count] = generator.position();
        let key =
            [seed, count, lane.number].into_iter().fold(0, |key, word| split_mix(key ^ word, 0));
        lane.draws += 1;
        Some([key, lane.draws])
    })
}

/// Notes that this thread has just made `generator`.
pub(crate) fn note_new(generator: &Generator) {
    with_lane(|lane| {
        lane.private.push(generator.clone());
        Some(())
    });
}

fn with_lane<T>(body: impl FnOnce(&mut Lane) -> Option<T>) -> Option<T> {
    body(Replica::current()?.lane.lock().as_mut()?)
}
