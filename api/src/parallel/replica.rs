//! What the user's code finds in its scope while it runs as one replica of a pass.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cantus_autograd::Scope;
use parking_lot::Mutex;

use super::draws::Lane;
use super::means::Mean;

pub(crate) struct Replica {
    /// The thread that has called the pass.
    caller: ThreadId,
    /// Absent for a lone replica, and once the pass is over.
    pub(super) lane: Mutex<Option<Lane>>,
    /// Whether the pass weights its class losses by their labels.
    pub(super) weighs_means: bool,
    /// Those of the micro-batch that is running, if one is.
    pub(super) means: Mutex<Option<Vec<Mean>>>,
}

impl Replica {
    pub(super) fn new(lane: Option<Lane>, weighs_means: bool) -> Arc<Self> {
        let (caller, lane) = (Self::calling_thread(), Mutex::new(lane));
        Arc::new(Self { caller, lane, weighs_means, means: Mutex::default() })
    }

    pub fn current() -> Option<Arc<Self>> {
        Scope::replica()?.downcast().ok()
    }

    /// This thread, or for a replica's code the thread on whose behalf it runs.
    pub fn calling_thread() -> ThreadId {
        Self::current().map_or_else(|| thread::current().id(), |replica| replica.caller)
    }

    /// Runs one micro-batch under `scope`, and returns the class losses that it has computed too.
    pub(super) fn run<T>(
        self: &Arc<Self>,
        scope: Scope,
        body: impl FnOnce() -> T,
    ) -> (T, Vec<Mean>) {
        *self.means.lock() = Some(Vec::new());
        let output = scope.in_replica(self.clone()).run(body);
        (output, self.means.lock().take().unwrap_or_default())
    }
}
