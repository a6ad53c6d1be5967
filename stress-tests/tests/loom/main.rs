//! Loom models of the real scheduler, which is compiled here against a `sync` built on loom.
//!
//! A lost wake-up shows as a deadlock, and a missing ordering as a race on a buffer.
//! `scripts/plant-bugs.py` checks that every model fails on a broken scheduler.

#![allow(unsafe_code)]

#[expect(dead_code, unused_imports, reason = "some of it serves only the runtime")]
#[path = "../../../runtime/src/sched/mod.rs"]
mod sched;
mod sync;
mod toy;

mod cancellation;
mod collectives;
mod dependencies;
mod donation;
mod failure;
mod hold;
mod pool;
mod room;
mod shutdown;
mod wake_ups;

/// Runs `model` in every schedule with at most `preemptions`, or `LOOM_MAX_PREEMPTIONS` if set.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}
