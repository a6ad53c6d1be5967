//! Keeps a scope away from the tasks that rayon runs in the middle of it.
//!
//! A worker that waits, as in a nested parallel iterator, runs other tasks on the same thread meanwhile,
//! and rayon has no hook for that. But it looks for them in a fixed order: its own queue, newest first,
//! then the jobs that were broadcast to it, and only then other workers' queues. So a scope puts a job
//! of its own in front of the older tasks in each of the first two. When such a job runs, the worker is
//! waiting. The job sets the scope aside, runs the other tasks itself, and queues itself again.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use rayon_core::Yield;

use super::Scope;

/// A stand-in cannot see that the wait has ended, so it returns after an eighth of the wait so far,
/// within these bounds. Each return costs every worker a broadcast job.
const SHORTEST_TURN: Duration = Duration::from_micros(20);
const LONGEST_TURN: Duration = Duration::from_millis(10);

/// Two turns that are further apart than this belong to different waits.
const SAME_WAIT: Duration = Duration::from_micros(5);

/// A sleep takes at least about this long.
const NAP: Duration = Duration::from_micros(100);

thread_local! {
    static ENTRIES: Cell<u64> = const { Cell::new(0) };
    /// Whether a broadcast job is on its way to this worker. One serves all its scopes.
    static IS_BROADCAST: Cell<bool> = const { Cell::new(false) };
    /// When the last wait began, and when its last turn ended.
    static WAIT: Cell<Option<[Instant; 2]>> = const { Cell::new(None) };
}

/// One entry of a scope by one worker.
#[derive(Clone, Copy)]
pub(super) struct Guard {
    worker: usize,
    entry: u64,
}

impl Guard {
    /// Guards a scope that this thread is about to enter, if it is a rayon worker.
    #[inline]
    pub fn post() -> Option<Self> {
        let worker = rayon_core::current_thread_index()?;
        let guard = Self { worker, entry: ENTRIES.replace(ENTRIES.get() + 1) };
        guard.queue_jobs(guard.entry);
        Some(guard)
    }

    fn current() -> Option<Self> {
        Scope::inspect(|scope| scope.guard)
    }

    /// The job in the worker's own queue serves this scope, and those around it from entry `outermost` on.
    fn queue_jobs(self, outermost: u64) {
        if rayon_core::current_thread_has_pending_tasks() == Some(true) {
            // Thieves take the oldest task, so if one takes this job, those behind it are gone too.
            rayon_core::spawn(move || {
                let is_served = |current: &Self| {
                    current.worker == self.worker
                        && (outermost..=self.entry).contains(&current.entry)
                };
                Self::current().filter(is_served).inspect(|guard| guard.stand_in());
            });
        }
        if !IS_BROADCAST.replace(true) {
            rayon_core::spawn_broadcast(move |context| {
                if context.index() == self.worker {
                    IS_BROADCAST.set(false);
                    Self::current().inspect(|guard| guard.stand_in());
                }
            });
        }
    }

    /// Does for one turn what the waiting worker would, outside any scope.
    fn stand_in(self) {
        let now = Instant::now();
        let same_wait = WAIT.get().filter(|[_, ended]| now - *ended < SAME_WAIT);
        let began = same_wait.map_or(now, |[began, _]| began);
        let end = now + ((now - began) / 8).clamp(SHORTEST_TURN, LONGEST_TURN);
        Scope::default().set(|| {
            loop {
                let is_idle = rayon_core::yield_now() != Some(Yield::Executed);
                match end.checked_duration_since(Instant::now()) {
                    None => break,
                    Some(left) if is_idle && left > NAP => thread::sleep(left.min(10 * NAP)),
                    Some(_) if is_idle => thread::yield_now(),
                    Some(_) => {}
                }
            }
        });
        // The jobs of enclosing scopes may have run meanwhile, to no effect.
        self.queue_jobs(0);
        WAIT.set(Some([began, Instant::now()]));
    }
}
