//! Records what all devices do, while somebody asks for that.
//!
//! Whoever runs work asks `is_on`, which is all that it costs otherwise. A recording holds no tensor,
//! so it changes no donation and no fusion: it knows results by the addresses of their slots.

mod event;
mod log;
mod work;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

pub use event::{Event, EventKind};
pub use log::{Recorded, Timed};
pub(crate) use work::{Work, note_failure};

use crate::{Device, Result, collective, ensure, registry, waiting};
use log::Log;

static ON: AtomicBool = AtomicBool::new(false);
static LOG: Mutex<Option<Arc<Log>>> = Mutex::new(None);

/// Relaxed: work that is posted after a change sees it through its mailbox's lock.
#[inline]
pub(crate) fn is_on() -> bool {
    ON.load(Ordering::Relaxed)
}

/// Runs `body`, and gives the first `limit` events of the work that it queues.
pub fn record<T>(limit: usize, body: impl FnOnce() -> T) -> Result<(T, Recorded)> {
    let turn = Turn::take()?;
    wait_for_all();
    let log = Arc::new(Log::new(limit));
    *LOG.lock() = Some(log.clone());
    ON.store(true, Ordering::Relaxed);
    let value = body();
    wait_for_all();
    drop(turn);
    Ok((value, log.finish()))
}

/// The right to record. Dropping it ends the recording, also in a panic.
struct Turn;

static TAKEN: AtomicBool = AtomicBool::new(false);

impl Turn {
    fn take() -> Result<Self> {
        waiting::check_may_wait()?;
        let is_free = !TAKEN.swap(true, Ordering::Acquire);
        ensure!(
            is_free,
            Argument,
            "a trace is already being recorded, and covers the whole process"
        );
        Ok(Self)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        ON.store(false, Ordering::Relaxed);
        *LOG.lock() = None;
        TAKEN.store(false, Ordering::Release);
    }
}

/// A device that is lost has nothing to wait for, and says so to whoever uses it next.
fn wait_for_all() {
    registry::devices().into_iter().map(Device::synchronize).for_each(drop);
    collective::wait_for_lines();
}
