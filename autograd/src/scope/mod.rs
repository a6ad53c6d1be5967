//! What surrounds the code on this thread: `no_grad`, running transforms, and checkpoints.
//!
//! A scope is only ever set for the length of a closure, so it cannot leak into another async task.
//! [`stealing`] keeps it from the tasks that rayon runs inside that closure.

mod stealing;

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use cantus_runtime::DType;
use rustc_hash::FxHashMap;

use crate::checkpoint::Frame;
use crate::{LeafId, Level, Value};

/// The settings that a closure runs under.
#[derive(Clone, Default)]
pub struct Scope {
    /// Levels below this one do not record. So a transform inside `no_grad` still works.
    records_from: u64,
    pub(crate) levels: Vec<Level>,
    /// Outermost first. Only the first can be a replay.
    pub(crate) frames: Vec<Frame>,
    substitutes: Option<Arc<FxHashMap<LeafId, Value>>>,
    autocast: Option<DType>,
    /// What the data-parallel pass that runs this code keeps for its replica.
    replica: Option<Arc<dyn Any + Send + Sync>>,
    /// Which entry of a scope this is, on a rayon worker.
    guard: Option<stealing::Guard>,
}

thread_local! {
    static CURRENT: RefCell<Scope> = RefCell::default();
}

/// Makes this the thread's scope again when it is dropped.
struct Restore(Scope);

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| std::mem::swap(&mut *current.borrow_mut(), &mut self.0));
    }
}

impl Scope {
    /// The scope of the calling thread.
    pub fn current() -> Self {
        Self::inspect(Clone::clone)
    }

    /// The same, but the transforms running now, and plain `backward`, record nothing.
    pub fn without_grad(self) -> Self {
        Self { records_from: Level::next_id(), ..self }
    }

    /// The same, but products are asked to run in `dtype`, or in that of their operands.
    pub fn autocasting(self, dtype: Option<DType>) -> Self {
        Self { autocast: dtype, ..self }
    }

    /// What [`autocasting`](Self::autocasting) has set on this thread.
    #[inline]
    pub fn autocast() -> Option<DType> {
        Self::inspect(|scope| scope.autocast)
    }

    /// Whether a `vmap` is running on this thread.
    pub fn has_batches() -> bool {
        Self::inspect(|scope| scope.levels.iter().any(|level| level.batching().is_some()))
    }

    /// Runs `body` under the current scope, but with no autocast.
    pub fn without_autocast<T>(body: impl FnOnce() -> T) -> T {
        let _restore = Self::leave_autocast();
        body()
    }

    fn leave_autocast() -> Option<Restore> {
        Self::autocast().and_then(|_| Self::current().autocasting(None).enter())
    }

    /// The same, but as the code of `replica`.
    pub fn in_replica(self, replica: Arc<dyn Any + Send + Sync>) -> Self {
        Self { replica: Some(replica), ..self }
    }

    /// What [`in_replica`](Self::in_replica) has set on this thread.
    pub fn replica() -> Option<Arc<dyn Any + Send + Sync>> {
        Self::inspect(|scope| scope.replica.clone())
    }

    /// The same, for any number of threads at once. A checkpoint cannot count their ops, so those save
    /// their values as usual.
    pub fn forked(mut self) -> Self {
        if !self.frames.is_empty() {
            self.frames = vec![Frame::Fork(self.frames.into())];
        }
        self
    }

    /// The same, but these parameters read as the given values.
    pub fn substituting(mut self, values: impl IntoIterator<Item = (LeafId, Value)>) -> Self {
        Arc::make_mut(self.substitutes.get_or_insert_default()).extend(values);
        self
    }

    /// What the parameter `id` reads as on this thread, if not as itself.
    pub fn substitute(id: LeafId) -> Option<Value> {
        Self::inspect(|scope| scope.substitutes.as_ref()?.get(&id).cloned())
    }

    /// Runs `body` under this scope.
    pub fn run<T>(self, body: impl FnOnce() -> T) -> T {
        struct Forget;
        impl Drop for Forget {
            fn drop(&mut self) {
                crate::casts::forget_latest();
            }
        }
        let _forget = self.autocast.map(|_| Forget);
        Self { guard: stealing::Guard::post(), ..self }.set(body)
    }

    fn set<T>(self, body: impl FnOnce() -> T) -> T {
        let _restore = self.enter();
        body()
    }

    fn enter(self) -> Option<Restore> {
        CURRENT.try_with(|current| Restore(current.replace(self))).ok()
    }

    pub(crate) fn with_level(mut self, level: Level) -> Self {
        self.levels.push(level);
        self
    }

    pub(crate) fn without_level(mut self, level: &Level) -> Self {
        self.levels.retain(|other| other.id() != level.id());
        self
    }

    /// Whether the code on this thread is inside the transform of `level`.
    pub(crate) fn runs(level: &Level) -> bool {
        Self::inspect(|scope| scope.levels.iter().any(|own| own.id() == level.id()))
    }

    pub(crate) fn has_no_grad() -> bool {
        Self::inspect(|scope| scope.records_from > 0)
    }

    pub(crate) fn records(level: &Level) -> bool {
        level.is_open() && Self::inspect(|scope| level.id() >= scope.records_from)
    }

    /// `look` must not run ops. While the thread shuts down it sees the default scope.
    pub(crate) fn inspect<T>(look: impl Fn(&Self) -> T) -> T {
        CURRENT
            .try_with(|current| look(&current.borrow()))
            .unwrap_or_else(|_| look(&Self::default()))
    }
}
