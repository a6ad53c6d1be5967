//! Work that waits on a device, ahead of its mailbox, for more work to join it.
//!
//! Whoever flushes returns only once all that was held before has been posted, by itself or by another
//! thread. So a job never enters the mailbox ahead of one that it depends on.

use crate::sync::{AtomicBool, Mutex, Ordering};

/// The held items of one device, oldest first.
pub struct Hold<T> {
    items: Mutex<Vec<T>>,
    /// Lets a flush of nothing skip the lock. It is cleared only after the items are posted.
    occupied: AtomicBool,
}

impl<T> Hold<T> {
    /// It holds nothing.
    pub fn new() -> Self {
        Self { items: Mutex::new(Vec::new()), occupied: AtomicBool::new(false) }
    }

    /// Lets `change` add items, and post those that it removes. It must not wait.
    pub fn edit(&self, change: impl FnOnce(&mut Vec<T>)) {
        let mut items = self.items.lock();
        change(&mut items);
        // Release: a flush that skips the lock must post its own job after those posted here.
        self.occupied.store(!items.is_empty(), Ordering::Release);
    }

    /// Has `post` remove and post all items, if there may be any.
    #[inline]
    pub fn flush(&self, post: impl FnOnce(&mut Vec<T>)) {
        if self.occupied.load(Ordering::Acquire) {
            self.edit(post);
        }
    }
}
