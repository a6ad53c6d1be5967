//! The events of one recording, and which of them made which result.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Event;
use crate::{Device, sort_by};

const MOST_NEEDS: usize = 64;

/// A finished recording.
pub struct Recorded {
    /// In the order in which the host began them.
    pub events: Vec<Event>,
    /// How many came after the limit was reached.
    pub dropped: usize,
    /// How long it lasted.
    pub duration: Duration,
}

pub(super) struct Log {
    origin: Instant,
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with whether it has ended.
    events: Vec<(Event, bool)>,
    /// The event that fills the slot at an address. Every good result gets an entry before it is
    /// published, which replaces that of an earlier slot at the same address.
    makers: HashMap<usize, usize>,
    /// When each stream of a GPU finished its last event.
    reached: HashMap<(&'static str, &'static str), Duration>,
    dropped: usize,
}

impl Log {
    pub fn new(limit: usize) -> Self {
        Self { origin: Instant::now(), limit, state: Mutex::default() }
    }

    /// Starts the clock of `event`, which reads and fills the slots at these addresses.
    pub fn begin(
        self: Arc<Self>,
        mut event: Event,
        reads: &[usize],
        fills: &[usize],
    ) -> Option<Open> {
        let mut state = self.state.lock();
        let position = state.events.len();
        if position >= self.limit {
            state.dropped += 1;
            return None;
        }
        let mut needs = Vec::from_iter(reads.iter().filter_map(|at| state.makers.get(at).copied()));
        sort_by(&mut needs, Ord::cmp);
        needs.dedup();
        event.needs = needs[needs.len().saturating_sub(MOST_NEEDS)..].to_vec();
        state.makers.extend(fills.iter().map(|&slot| (slot, position)));
        event.time.start = self.origin.elapsed();
        event.time.end = event.time.start;
        state.events.push((event, false));
        drop(state);
        Some(Open { log: self, position })
    }

    /// Notes that the slot at `to` gets the result that is at `from`.
    pub fn pass_on(&self, from: usize, to: usize) {
        let mut state = self.state.lock();
        match state.makers.get(&from).copied().filter(|_| state.dropped == 0) {
            Some(maker) => state.makers.insert(to, maker),
            None => state.makers.remove(&to),
        };
    }

    /// Leaves out what has not ended, which other threads have begun since the devices were idle.
    pub fn finish(&self) -> Recorded {
        let State { events: all, dropped, .. } = std::mem::take(&mut *self.state.lock());
        let (mut events, mut places) = (Vec::<Event>::new(), Vec::<Option<usize>>::new());
        for (mut event, has_ended) in all {
            places.push(has_ended.then_some(events.len()));
            if !has_ended {
                continue;
            }
            event.needs = event.needs.iter().filter_map(|&at| places[at]).collect();
            // A thread that publishes a result often yields to its reader before it looks at the clock.
            let begun = event.launch.as_ref().unwrap_or(&event.time).start;
            for &at in &event.needs {
                if let Event { launch: None, time, .. } = &mut events[at] {
                    time.end = time.end.min(begun);
                }
            }
            events.push(event);
        }
        let ends = events.iter().map(|event| event.time.end);
        let duration = ends.fold(self.origin.elapsed(), Duration::max);
        Recorded { events, dropped, duration }
    }
}

/// An event that is under way. It is left out of the trace unless it is ended.
pub(crate) struct Open {
    log: Arc<Log>,
    position: usize,
}

impl Open {
    /// Notes one more slot that it fills.
    pub fn fills(&self, slot: usize) {
        self.log.state.lock().makers.insert(slot, self.position);
    }

    /// Ends it on the host, with the memory of `device`. That device may yet say when it ran there.
    pub fn end(self, device: Option<Device>) -> Timed {
        let end = self.log.origin.elapsed();
        let memory = device.map(|device| device.allocator().stats().in_use);
        if let Some((event, has_ended)) = self.log.state.lock().events.get_mut(self.position) {
            (event.time.end, event.memory, *has_ended) = (end, memory, true);
        }
        Timed(self)
    }

    /// Ends it at the moment at which it began.
    pub fn mark(self) {
        if let Some((_, has_ended)) = self.log.state.lock().events.get_mut(self.position) {
            *has_ended = true;
        }
    }
}

/// Takes the time at which a device that finishes late really did some work.
pub struct Timed(Open);

impl Timed {
    /// The work ran on `stream` during `time`. The reports of one stream come in order.
    pub fn report(self, stream: &'static str, time: Range<Instant>) {
        let Open { log, position } = self.0;
        let State { events, reached, .. } = &mut *log.state.lock();
        let Some((event, _)) = events.get_mut(position) else { return };
        // The two clocks agree only to some microseconds, which must not reverse what is known.
        let reached = reached.entry((event.device, stream)).or_default();
        let start = time.start.duration_since(log.origin).max(event.time.start).max(*reached);
        *reached = start + time.end.duration_since(time.start);
        event.launch = Some(std::mem::replace(&mut event.time, start..*reached));
        event.stream = stream;
    }
}
