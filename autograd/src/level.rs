//! One running transform.
//!
//! Levels are numbered as they open, so an inner transform has the higher number and [`apply`]
//! serves it first. That keeps the perturbations of nested derivatives apart. Level 0, always open,
//! records for plain `backward`, which therefore sees through every transform.
//!
//! [`apply`]: crate::apply

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use cantus_runtime::{Result, bail, ensure};

use crate::value::Trace;
use crate::{Leaf, LeafId, Node, Scope, Value};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// What random ops do inside `vmap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Randomness {
    /// They fail, so that neither of the others is chosen by accident.
    #[default]
    Error,
    /// Every example gets the same values.
    Same,
    /// Every example gets its own values.
    Different,
}

struct State {
    id: u64,
    /// Above zero while the transform runs, or a checkpoint made inside it is recomputed.
    open: AtomicUsize,
    batch: Option<(usize, Randomness)>,
    /// Whether it has met a read of one of its parameters that it did not see.
    has_stray: AtomicBool,
}

/// The identity of a running transform.
#[derive(Clone)]
pub struct Level(Option<Arc<State>>);

impl Level {
    pub(crate) const BASE: Self = Self(None);

    /// Runs `body` with a new level for derivatives, of either mode.
    pub fn differentiate<T>(body: impl FnOnce(&Self) -> T) -> T {
        Self::run(None, body)
    }

    /// Runs `body` with a new level for a batch of `size` examples.
    pub fn batched<T>(size: usize, randomness: Randomness, body: impl FnOnce(&Self) -> T) -> T {
        Self::run(Some((size, randomness)), body)
    }

    /// Makes `value` an input of reverse mode.
    pub fn track(&self, value: Value) -> (Value, LeafId) {
        let leaf = Leaf::new(value.spec());
        (value.traced(self, Trace::Reverse(leaf.node().clone())), leaf.id())
    }

    /// Splits an output of reverse mode. It has no node if no input reached it.
    pub fn untrack(&self, value: Value) -> Result<(Value, Option<Arc<Node>>)> {
        Ok(match self.leave(value)? {
            (value, Some(Trace::Reverse(node))) => (value, Some(node)),
            (value, _) => (value, None),
        })
    }

    /// Makes `value` an input of forward mode.
    pub fn with_tangent(&self, value: Value, tangent: Value) -> Result<Value> {
        value.spec().check("a tangent", &tangent)?;
        Ok(value.traced(self, Trace::Forward(tangent)))
    }

    /// Splits an output of forward mode. It has no tangent if no input reached it.
    pub fn split_tangent(&self, value: Value) -> Result<(Value, Option<Value>)> {
        Ok(match self.leave(value)? {
            (value, Some(Trace::Forward(tangent))) => (value, Some(tangent)),
            (value, _) => (value, None),
        })
    }

    /// Hides the first axis of `value`, which must have the batch's size.
    pub fn batch(&self, value: Value) -> Value {
        value.traced(self, Trace::Batched)
    }

    /// Shows the batch as the first axis again.
    pub fn unbatch(&self, value: Value) -> Result<Value> {
        match self.leave(value)? {
            (value, Some(_)) => Ok(value),
            (value, None) => value.repeat_front(self.batch_size()),
        }
    }

    pub(crate) fn next_id() -> u64 {
        NEXT_ID.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.0.as_ref().map_or(0, |state| state.id)
    }

    pub(crate) fn is_base(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.as_ref().is_none_or(|state| state.open.load(Ordering::Relaxed) > 0)
    }

    pub(crate) fn batching(&self) -> Option<(usize, Randomness)> {
        self.0.as_ref()?.batch
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batching().map_or(1, |(size, _)| size)
    }

    pub(crate) fn note_stray(&self) {
        if let Some(state) = &self.0 {
            state.has_stray.store(true, Ordering::Relaxed);
        }
    }

    /// Keeps the level open until the guard is dropped.
    pub(crate) fn hold_open(&self) -> Open {
        if let Some(state) = &self.0 {
            state.open.fetch_add(1, Ordering::Relaxed);
        }
        Open(self.clone())
    }

    fn run<T>(batch: Option<(usize, Randomness)>, body: impl FnOnce(&Self) -> T) -> T {
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (open, has_stray) = Default::default();
        let level = Self(Some(Arc::new(State { id, open, batch, has_stray })));
        let _open = level.hold_open();
        Scope::current().with_level(level.clone()).run(|| body(&level))
    }

    /// Peels this level, and first whatever inner transforms have left on a value that escaped them.
    fn leave(&self, mut value: Value) -> Result<(Value, Option<Trace>)> {
        let is_stray = value.base_node().is_some_and(|node| node.strays.contains(self))
            || self.0.as_ref().is_some_and(|state| state.has_stray.load(Ordering::Relaxed));
        ensure!(
            !is_stray,
            Autograd,
            "the function read a parameter on another thread, where the transform cannot follow it; take \
             `transform::Scope::current()` inside the function, and `run` that thread's work in it"
        );
        while let Some(tracer) = value.tracer().filter(|tracer| tracer.level.id() > self.id()) {
            if matches!(tracer.trace, Trace::Batched) {
                return escaped_batch();
            }
            value = tracer.inner.clone();
        }
        Ok(value.peel(self))
    }
}

pub(crate) fn escaped_batch<T>() -> Result<T> {
    bail!(Autograd, "a batched tensor escaped from `vmap`; return it from the closure instead")
}

pub(crate) struct Open(Level);

impl Drop for Open {
    fn drop(&mut self) {
        if let Some(state) = &self.0.0 {
            state.open.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
