//! Polling that gives up in time, and when the process exits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cantus_runtime::{Result, ensure};

/// A short collective ends within this, which a sleep would add to.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Relaxed: it guards no data.
static CANCELLED: AtomicBool = AtomicBool::new(false);

/// Makes every wait fail from now on.
pub fn cancel_all() {
    CANCELLED.store(true, Ordering::Relaxed);
}

#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { start: Instant::now(), limit }
    }

    pub fn poll(self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let (began, limit) = (Instant::now(), self.limit);
        while !is_done()? {
            ensure!(!CANCELLED.load(Ordering::Relaxed), Collective, "the process is exiting");
            ensure!(
                self.start.elapsed() < limit,
                Collective,
                "NCCL did not finish within {limit:?}: a member of the group has stalled or died; \
                 if it is only slow, raise CANTUS_TIMEOUT"
            );
            match began.elapsed() {
                waited if waited < SPIN => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 16).min(LONGEST_SLEEP)),
            }
        }
        Ok(())
    }
}
