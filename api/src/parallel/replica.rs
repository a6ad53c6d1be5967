//! What the user's code finds in its scope while it runs as one replica of a pass.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cantus_autograd::Scope;
use cantus_runtime::Array;
use parking_lot::Mutex;

use super::draws::Lane;
use crate::tensor::Valid;

pub(crate) struct Replica {
    /// The thread that has called the pass.
    caller: ThreadId,
    /// Absent for a lone replica, and once the pass is over.
    pub(super) lane: Mutex<Option<Lane>>,
    /// Whether the pass weights its class losses by their labels.
    pub(super) weighs_means: bool,
    /// While a micro-batch runs, the tensors of one row that its code has taken that row from.
    taken: Mutex<Option<Vec<Array>>>,
}

impl Replica {
    pub(super) fn new(lane: Option<Lane>, weighs_means: bool) -> Arc<Self> {
        let (caller, lane) = (Self::calling_thread(), Mutex::new(lane));
        Arc::new(Self { caller, lane, weighs_means, taken: Mutex::default() })
    }

    pub fn current() -> Option<Arc<Self>> {
        Scope::replica()?.downcast().ok()
    }

    /// This thread, or for a replica's code the thread on whose behalf it runs.
    pub fn calling_thread() -> ThreadId {
        Self::current().map_or_else(|| thread::current().id(), |replica| replica.caller)
    }

    /// Notes that `x` is indexed by a position along `axis`. That is all that tells a loop over a share of one
    /// example from code for the whole share.
    pub fn note_indexed(x: Valid<'_>, axis: usize) {
        if axis == 0
            && x.shape()[0] == 1
            && let Some(replica) = Self::current().filter(|own| own.weighs_means)
            && let Some(taken) = &mut *replica.taken.lock()
        {
            taken.push(x.value().storage().clone());
        }
    }

    /// Runs one micro-batch under `scope`, and also returns what was [indexed](Self::note_indexed).
    pub(super) fn run<T>(
        self: &Arc<Self>,
        scope: Scope,
        body: impl FnOnce() -> T,
    ) -> (T, Vec<Array>) {
        *self.taken.lock() = Some(Vec::new());
        let output = scope.in_replica(self.clone()).run(body);
        (output, self.taken.lock().take().unwrap_or_default())
    }
}
