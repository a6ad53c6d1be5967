//! The items of the runtime's `sync`, built on loom and promising no more than the real ones.

use std::ops::{Deref, DerefMut};

use loom::cell::UnsafeCell;
pub use loom::sync::Arc;
pub use loom::sync::atomic::{AtomicBool, AtomicU8, Ordering};

/// Nothing may depend on the spin, so the models go without.
pub fn spin_until(_done: impl Fn() -> bool) {}

pub struct CachePadded<T>(T);

impl<T> CachePadded<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub struct Mutex<T>(loom::sync::Mutex<T>);

/// Empty only inside `Condvar::wait`, since loom takes the guard by value.
pub struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap()))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

pub struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = Some(self.0.wait(guard.0.take().unwrap()).unwrap());
    }

    /// Nothing but sweeping may depend on the time limit, so the models never reach it.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, _limit: std::time::Duration) {
        self.wait(guard);
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }
}

/// Like std's, it publishes with Release and reads with Acquire, so `get` may miss a value that is
/// set. Unlike std's it does not arbitrate between writers: loom reports two as a race.
pub struct OnceLock<T> {
    is_set: AtomicBool,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: the value is written before `is_set` and only read after it, which loom verifies.
unsafe impl<T: Send + Sync> Sync for OnceLock<T> {}

impl<T> OnceLock<T> {
    pub fn new() -> Self {
        Self { is_set: AtomicBool::new(false), value: UnsafeCell::new(None) }
    }

    pub fn get(&self) -> Option<&T> {
        if !self.is_set.load(Ordering::Acquire) {
            return None;
        }
        // SAFETY: once set, the value changes only through `&mut self`.
        self.value.with(|value| unsafe { (*value).as_ref() })
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: `self` is borrowed exclusively.
        self.value.with_mut(|value| unsafe { (*value).as_mut() })
    }

    pub fn set(&self, new: T) -> Result<(), T> {
        // SAFETY: loom panics here if any other access is concurrent.
        if self.value.with(|value| unsafe { (*value).is_some() }) {
            return Err(new);
        }
        // SAFETY: as above, and no reference was handed out while it was empty.
        self.value.with_mut(|value| unsafe { *value = Some(new) });
        self.is_set.store(true, Ordering::Release);
        Ok(())
    }
}

/// Loom reports by panicking, so here a waker's panic is not caught.
pub fn wake(waker: std::task::Waker) {
    waker.wake();
}
