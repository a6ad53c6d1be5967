//! Shares a fixed number of cores between any number of actors.
//!
//! Each thread inside a large kernel is counted. An actor always computes its own chunks, and waits
//! only when every core has an actor already. Helpers come from a pool of one thread fewer than the
//! cores; they are recruited for free cores only, and leave between chunks when an actor arrives. So
//! the count exceeds the cores for at most the rest of a chunk, and a recruit always finds a worker.
//!
//! An actor never waits for a recruit that has not begun, since the system may be slow to give it a
//! core. It calls the recruit off instead.
//!
//! The counts of cores only ration them, so they are relaxed. The count of a kernel's helpers publishes
//! what their chunks wrote.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rayon::{ThreadPool, ThreadPoolBuilder, Yield};

/// How long a worker stays awake for the next kernel. Waking it takes a good part of this.
const LINGER: Duration = Duration::from_micros(150);

/// How long an actor spins for its helpers' last chunks before it sleeps.
const PATIENCE: Duration = Duration::from_millis(2);

/// How long an actor keeps its core after a large kernel. It is then most likely running small ops or
/// spinning for its next input, and a helper would only compete with it.
const TENURE: Duration = Duration::from_micros(500);

thread_local! {
    /// Whether this thread is counted. Work that a chunk splits again stays on its thread.
    static COUNTED: Cell<bool> = const { Cell::new(false) };
    static LINGERING: Cell<bool> = const { Cell::new(false) };
}

pub struct Cores {
    threads: usize,
    /// Absent with one thread, or if the system refused to start more.
    pool: Option<ThreadPool>,
    /// Actors inside large kernels, and their helpers from the moment they are recruited.
    busy: Arc<AtomicUsize>,
    actors: Mutex<usize>,
    actor_left: Condvar,
    /// The actors that have left a large kernel lately, and when.
    between_kernels: Mutex<Vec<(ThreadId, Instant)>>,
}

/// The chunks of one kernel. The actor takes them from the front and helpers from the back, so that
/// successive kernels tend to find their data in the same core's cache.
struct Region {
    /// Borrowed from the actor, which does not return while `helpers` counts anyone.
    body: *const (dyn Fn(usize) + Sync),
    chunks: usize,
    claimed: AtomicUsize,
    from_back: AtomicUsize,
    /// The recruits that have neither left nor been called off, and those of them yet to begin.
    helpers: AtomicUsize,
    invited: AtomicUsize,
    /// The first panic of a helper. The lock also guards the actor's sleep.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    helper_left: Condvar,
}

// SAFETY: `body` points to something that is `Sync`, and is followed only while that is live.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    fn new(chunks: usize, body: &(dyn Fn(usize) + Sync)) -> Self {
        type Body<'a> = *const (dyn Fn(usize) + Sync + 'a);
        // SAFETY: only the lifetime in a raw pointer's type changes.
        let body = unsafe { std::mem::transmute::<Body<'_>, Body<'static>>(body) };
        let [claimed, from_back, helpers, invited] = [0; 4].map(AtomicUsize::new);
        let (panic, helper_left) = Default::default();
        Self { body, chunks, claimed, from_back, helpers, invited, panic, helper_left }
    }

    fn claim(&self) -> bool {
        self.claimed.fetch_add(1, Release) < self.chunks
    }

    /// A helper that has begun is counted by the chunk that it has claimed. That count is read first, so
    /// one that begins in between is missed rather than counted twice.
    fn wants_help(&self) -> bool {
        self.claimed.load(Acquire) + self.invited.load(Relaxed) < self.chunks
    }

    /// Takes chunks on a worker, unless it has been called off. Returns whether it may keep its core.
    fn help(&self, busy: &AtomicUsize, threads: usize) -> bool {
        if self.invited.fetch_update(Acquire, Relaxed, |count| count.checked_sub(1)).is_err() {
            return true;
        }
        COUNTED.set(true);
        let displaced = loop {
            let give_up = |busy| (busy > threads).then(|| busy - 1);
            if busy.fetch_update(Relaxed, Relaxed, give_up).is_ok() {
                break true;
            }
            if !self.claim() {
                busy.fetch_sub(1, Relaxed);
                break false;
            }
            let chunk = self.chunks - 1 - self.from_back.fetch_add(1, Relaxed);
            // SAFETY: this thread took an invitation, so `helpers` counts it.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.body)(chunk) })) {
                self.panic.lock().get_or_insert(panic);
            }
        };
        COUNTED.set(false);
        self.helpers.fetch_sub(1, Release);
        drop(self.panic.lock());
        self.helper_left.notify_one();
        !displaced
    }

    /// Calls off the recruits that have not begun, and waits for the others.
    fn close(&self, busy: &AtomicUsize) {
        let absent = self.invited.swap(0, Relaxed);
        busy.fetch_sub(absent, Relaxed);
        self.helpers.fetch_sub(absent, Relaxed);
        let (start, is_helped) = (Instant::now(), || self.helpers.load(Acquire) > 0);
        while is_helped() {
            if start.elapsed() < PATIENCE {
                std::thread::yield_now();
            } else {
                self.helper_left.wait_while(&mut self.panic.lock(), |_| is_helped());
            }
        }
    }
}

/// Keeps this worker looking for work, while a core is free for it.
fn linger(busy: &AtomicUsize, threads: usize) {
    if LINGERING.replace(true) {
        return;
    }
    let mut since = Instant::now();
    while since.elapsed() < LINGER && busy.load(Relaxed) <= threads {
        match rayon::yield_now() {
            Some(Yield::Executed) => since = Instant::now(),
            _ => std::thread::yield_now(),
        }
    }
    LINGERING.set(false);
}

/// Restores a count even if a chunk panics.
struct OnExit<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Cores {
    pub fn new(threads: usize) -> Self {
        let builder = ThreadPoolBuilder::new().thread_name(|i| format!("cantus worker {i}"));
        let pool = (threads > 1).then(|| builder.num_threads(threads - 1).build().ok()).flatten();
        Self {
            threads,
            pool,
            busy: Arc::default(),
            actors: Mutex::new(0),
            actor_left: Condvar::new(),
            between_kernels: Mutex::default(),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `body` once on each of `0..chunks`, in any order, and returns when all have finished.
    pub fn run(&self, chunks: usize, body: &(dyn Fn(usize) + Sync)) {
        if COUNTED.get() {
            return (0..chunks).for_each(body);
        }
        self.enter();
        let _leave = OnExit(|| self.leave());
        let Some(pool) = self.pool.as_ref().filter(|_| chunks > 1) else {
            return (0..chunks).for_each(body);
        };
        let region = Arc::new(Region::new(chunks, body));
        let close = OnExit(|| region.close(&self.busy));
        for chunk in (0..).take_while(|_| region.claim()) {
            while region.wants_help() && self.take_free_core() {
                region.helpers.fetch_add(1, Relaxed);
                // Whoever takes the invitation must find itself counted when it leaves.
                region.invited.fetch_add(1, Release);
                let (region, busy, threads) = (region.clone(), self.busy.clone(), self.threads);
                pool.spawn(move || {
                    if region.help(&busy, threads) {
                        linger(&busy, threads);
                    }
                });
            }
            body(chunk);
        }
        drop(close);
        if let Some(panic) = region.panic.lock().take() {
            resume_unwind(panic);
        }
    }

    fn enter(&self) {
        let mut actors = self.actors.lock();
        self.actor_left.wait_while(&mut actors, |actors| *actors >= self.threads);
        *actors += 1;
        self.busy.fetch_add(1, Relaxed);
        COUNTED.set(true);
        let own = std::thread::current().id();
        self.between_kernels.lock().retain(|&(actor, _)| actor != own);
    }

    fn leave(&self) {
        self.between_kernels.lock().push((std::thread::current().id(), Instant::now()));
        COUNTED.set(false);
        self.busy.fetch_sub(1, Relaxed);
        *self.actors.lock() -= 1;
        self.actor_left.notify_one();
    }

    fn take_free_core(&self) -> bool {
        if self.busy.load(Relaxed) >= self.threads {
            return false;
        }
        let mut between = self.between_kernels.lock();
        between.retain(|(_, left)| left.elapsed() < TENURE);
        let take = |busy| (busy + between.len() < self.threads).then_some(busy + 1);
        self.busy.fetch_update(Relaxed, Relaxed, take).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_actor_does_not_wait_for_a_recruit_that_has_not_begun() {
        let (cores, gate) = (Cores::new(2), Arc::new(std::sync::Barrier::new(2)));
        let held = gate.clone();
        cores.pool.as_ref().unwrap().spawn(move || (0..2).for_each(|_| _ = held.wait()));
        gate.wait();
        let runs = AtomicUsize::new(0);
        cores.run(5, &|_| _ = runs.fetch_add(1, Relaxed));
        assert_eq!((runs.into_inner(), cores.busy.load(Relaxed)), (5, 0));
        gate.wait();
    }

    #[test]
    fn an_actor_between_kernels_keeps_its_core_for_a_while() {
        let cores = Cores::new(2);
        std::thread::scope(|scope| drop(scope.spawn(|| cores.run(1, &|_| {}))));
        cores.enter();
        let other_left_at =
            |moment| cores.between_kernels.lock().push((std::thread::current().id(), moment));
        assert_eq!(std::mem::take(&mut *cores.between_kernels.lock()).len(), 1);
        // A moment still to come cannot expire, however slowly this test runs.
        other_left_at(Instant::now() + Duration::from_secs(3600));
        assert!(!cores.take_free_core());
        cores.between_kernels.lock().clear();
        other_left_at(Instant::now() - TENURE);
        assert!(cores.take_free_core());
    }
}
