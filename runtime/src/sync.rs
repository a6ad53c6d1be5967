//! All the synchronisation that `sched` uses. The loom models supply a module with the same items.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::time::{Duration, Instant};

pub use crossbeam_utils::CachePadded;
pub use parking_lot::{Condvar, Mutex, MutexGuard};
pub use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
pub use std::sync::{Arc, OnceLock};

/// Long enough to bridge the gap between two ops of a busy caller: a sleep and a wake-up cost about
/// as much.
const SPIN: Duration = Duration::from_micros(40);

/// A waker may be the user's code, whose panic must neither end an actor nor strand other waiters.
pub fn wake(waker: Waker) {
    let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
}

/// Spins briefly until `done`. Nothing may depend on it: the caller then checks for itself.
pub fn spin_until(done: impl Fn() -> bool) {
    spin_for(SPIN, done);
}

/// The same, for up to `limit`.
#[inline]
pub fn spin_for(limit: Duration, done: impl Fn() -> bool) {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if done() {
                return;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > limit {
            return;
        }
        // The thread that we wait for may need this very core.
        std::thread::yield_now();
    }
}
