//! Trading memory for time: nodes made inside a checkpoint save nothing, and the function is run again
//! when the first of them needs its values.
//!
//! The graph itself is the ordinary one, so captured tensors and every transform work unchanged. The
//! second run is matched to the first by counting nodes. Whatever may have changed between the two
//! (random draws, parameters) goes through [`remember`].

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cantus_runtime::{Call, Result, bail};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::node::{Saved, Store};
use crate::{LeafId, Level, Scope};

type Memory = Arc<dyn Any + Send + Sync>;

pub(crate) struct Recording {
    rerun: Box<dyn Fn() -> Result<()> + Send + Sync>,
    scope: Scope,
    /// Transforms that begin inside the function also end there, so their nodes save as usual.
    first_inner_level: u64,
    nodes: AtomicUsize,
    memories: Mutex<Vec<Memory>>,
    /// The first value of each parameter that a [`Frame::Fork`] has read.
    forked_reads: Mutex<FxHashMap<LeafId, Memory>>,
    /// What the last replay saved and no node has taken yet.
    recomputed: Mutex<Vec<Option<(&'static str, Saved)>>>,
}

pub(crate) struct Replay {
    recording: Arc<Recording>,
    /// Only the level whose reverse pass asked needs its values now.
    level: u64,
    memories_used: AtomicUsize,
    saved: Mutex<Vec<Option<(&'static str, Saved)>>>,
}

#[derive(Clone)]
pub(crate) enum Frame {
    Recording(Arc<Recording>),
    Replay(Arc<Replay>),
    /// Code that the functions of these frames have handed to other threads, to run in no fixed order.
    Fork(Arc<[Frame]>),
}

impl Frame {
    fn is_replay(&self) -> bool {
        match self {
            Self::Recording(_) => false,
            Self::Replay(_) => true,
            Self::Fork(frames) => frames[0].is_replay(),
        }
    }

    /// What a fork of this frame reads for the parameter `id`, whose value is now `memory`.
    fn forked_read(&self, id: LeafId, memory: Memory) -> Memory {
        match self {
            Self::Recording(recording) => {
                recording.forked_reads.lock().entry(id).or_insert_with(|| memory.clone());
                memory
            }
            Self::Replay(replay) => {
                replay.recording.forked_reads.lock().get(&id).cloned().unwrap_or(memory)
            }
            Self::Fork(frames) => {
                frames.iter().fold(memory, |memory, own| own.forked_read(id, memory))
            }
        }
    }
}

/// A node's claim on values that a replay will make.
#[derive(Clone)]
pub(crate) struct Deferred {
    recording: Arc<Recording>,
    position: usize,
    level: u64,
    primitive: &'static str,
}

/// Runs `first` without saving values for the reverse pass, which calls `rerun` for them. Both must
/// run the same ops.
pub fn checkpoint<T>(
    first: impl FnOnce() -> T,
    rerun: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> T {
    let mut scope = Scope::current();
    let frames = std::mem::take(&mut scope.frames);
    let recording = Recording {
        rerun: Box::new(rerun),
        scope: scope.clone(),
        first_inner_level: Level::next_id(),
        nodes: AtomicUsize::new(0),
        memories: Mutex::default(),
        forked_reads: Mutex::default(),
        recomputed: Mutex::default(),
    };
    scope.frames = frames;
    scope.frames.push(Frame::Recording(Arc::new(recording)));
    scope.run(first)
}

/// Whether a checkpoint is being recomputed. State must not be updated a second time then.
pub fn is_replaying() -> bool {
    Scope::inspect(|scope| scope.frames.first().is_some_and(Frame::is_replay))
}

/// Whether this code is part of a checkpointed function.
pub fn is_in_checkpoint() -> bool {
    Scope::inspect(|scope| !scope.frames.is_empty())
}

/// Whether a checkpoint will run this code again without being able to [`remember`] for it.
pub fn is_forked_checkpoint() -> bool {
    Scope::inspect(|scope| matches!(scope.frames.first(), Some(Frame::Fork(_))))
}

/// The result of `make`; or, when a checkpoint is recomputed, what it was the first time.
pub fn remember<T: Any + Clone + Send + Sync>(make: impl FnOnce() -> T) -> Result<T> {
    let frames = Scope::inspect(|scope| scope.frames.clone());
    let value = match frames.first() {
        None => return Ok(make()),
        Some(Frame::Recording(_) | Frame::Fork(_)) => make(),
        Some(Frame::Replay(replay)) => {
            let position = replay.memories_used.fetch_add(1, Ordering::Relaxed);
            let memories = replay.recording.memories.lock();
            match memories.get(position).and_then(|memory| memory.downcast_ref::<T>()) {
                Some(value) => value.clone(),
                None => return diverged(),
            }
        }
    };
    for frame in &frames {
        if let Frame::Recording(recording) = frame {
            recording.memories.lock().push(Arc::new(value.clone()));
        }
    }
    Ok(value)
}

/// [`remember`], for the value of the parameter `id`, which also works in a fork.
pub fn remember_param<T: Any + Clone + Send + Sync>(id: LeafId, read: impl Fn() -> T) -> Result<T> {
    remember(|| {
        let is_fork = |frame: &Frame| matches!(frame, Frame::Fork(_));
        let fork = Scope::inspect(|scope| scope.frames.first().filter(|own| is_fork(own)).cloned());
        let known =
            fork.and_then(|fork| fork.forked_read(id, Arc::new(read())).downcast_ref().cloned());
        known.unwrap_or_else(&read)
    })
}

/// Decides where a new node keeps its values.
pub(crate) fn store(level: &Level, primitive: &'static str, saved: Saved) -> Store {
    let level = level.id();
    match Scope::inspect(|scope| scope.frames.last().cloned()) {
        Some(Frame::Recording(recording)) if level < recording.first_inner_level => {
            let position = recording.nodes.fetch_add(1, Ordering::Relaxed);
            return Store::Deferred(Deferred { recording, position, level, primitive });
        }
        Some(Frame::Replay(replay)) if level < replay.recording.first_inner_level => {
            replay.saved.lock().push((level == replay.level).then(|| (primitive, saved.clone())));
        }
        _ => {}
    }
    Store::Kept(Box::new(saved))
}

impl Deferred {
    pub fn recompute(&self) -> Result<Saved> {
        let take = |all: &mut Vec<Option<_>>| all.get_mut(self.position).and_then(Option::take);
        let mut found = take(&mut self.recording.recomputed.lock());
        if found.is_none() {
            let mut all = self.replay()?;
            found = take(&mut all);
            *self.recording.recomputed.lock() = all;
        }
        match found {
            Some((primitive, saved)) if primitive == self.primitive => Ok(saved),
            _ => diverged(),
        }
    }

    fn replay(&self) -> Result<Vec<Option<(&'static str, Saved)>>> {
        let recording = &self.recording;
        let is_own =
            |frame: &Frame| matches!(frame, Frame::Recording(own) if Arc::ptr_eq(own, recording));
        if Scope::inspect(|scope| scope.frames.iter().any(is_own)) {
            bail!(
                Autograd,
                "inside `checkpoint`, differentiate with `grad` rather than `backward`"
            );
        }
        let replay = Arc::new(Replay {
            recording: recording.clone(),
            level: self.level,
            memories_used: AtomicUsize::new(0),
            saved: Mutex::default(),
        });
        let mut scope = recording.scope.clone();
        scope.frames.push(Frame::Replay(replay.clone()));
        // The transforms around the first run may have returned since.
        let _open: Vec<_> = scope.levels.iter().map(Level::hold_open).collect();
        Call::suspend(|| scope.run(&recording.rerun))?;
        let saved = std::mem::take(&mut *replay.saved.lock());
        let same = saved.len() == recording.nodes.load(Ordering::Relaxed)
            && replay.memories_used.load(Ordering::Relaxed) == recording.memories.lock().len();
        if same { Ok(saved) } else { diverged() }
    }
}

fn diverged<T>() -> Result<T> {
    bail!(Autograd, "the function given to `checkpoint` ran other ops when it was recomputed")
}
