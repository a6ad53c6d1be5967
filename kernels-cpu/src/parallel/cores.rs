//! Shares a fixed number of cores between any number of actors.
//!
//! Each thread inside a large kernel is counted. An actor always computes its own chunks, and waits
//! only when every core has an actor already. Helpers come from a pool of one thread fewer than the
//! cores; they are recruited for free cores only, and leave between chunks when an actor arrives. So
//! the count exceeds the cores for at most the rest of a chunk, and a recruit always finds a worker.
//!
//! The counters only ration cores, so they are relaxed: the scope's end publishes what chunks wrote.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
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
struct Region<'a> {
    body: &'a (dyn Fn(usize) + Sync),
    chunks: usize,
    claimed: AtomicUsize,
    from_back: AtomicUsize,
    helpers: AtomicUsize,
}

impl Region<'_> {
    fn claim(&self) -> bool {
        self.claimed.fetch_add(1, Relaxed) < self.chunks
    }

    fn wants_help(&self) -> bool {
        self.claimed.load(Relaxed) + self.helpers.load(Relaxed) < self.chunks
    }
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
        let [claimed, from_back, helpers] = [0; 3].map(AtomicUsize::new);
        let region = &Region { body, chunks, claimed, from_back, helpers };
        pool.in_place_scope(|scope| {
            for chunk in (0..).take_while(|_| region.claim()) {
                while region.wants_help() && self.take_free_core() {
                    region.helpers.fetch_add(1, Relaxed);
                    scope.spawn(move |_| self.help(region));
                }
                body(chunk);
            }
            let start = Instant::now();
            while region.helpers.load(Relaxed) > 0 && start.elapsed() < PATIENCE {
                std::thread::yield_now();
            }
            // The last helper needs a moment more to close the scope, which would put us to sleep.
            (0..16).for_each(|_| std::hint::spin_loop());
        });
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

    fn give_up_contested_core(&self) -> bool {
        let give = |busy| (busy > self.threads).then(|| busy - 1);
        self.busy.fetch_update(Relaxed, Relaxed, give).is_ok()
    }

    fn help(&self, region: &Region) {
        let displaced = Cell::new(false);
        COUNTED.set(true);
        let _leave = OnExit(|| {
            COUNTED.set(false);
            if !displaced.get() {
                self.busy.fetch_sub(1, Relaxed);
                self.linger();
            }
            region.helpers.fetch_sub(1, Relaxed);
        });
        loop {
            displaced.set(self.give_up_contested_core());
            if displaced.get() || !region.claim() {
                return;
            }
            (region.body)(region.chunks - 1 - region.from_back.fetch_add(1, Relaxed));
        }
    }

    /// Keeps this worker looking for work once it has left the scope, while a core is free for it.
    fn linger(&self) {
        let Some(pool) = self.pool.as_ref().filter(|_| !LINGERING.get()) else { return };
        let (busy, threads) = (self.busy.clone(), self.threads);
        pool.spawn(move || {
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
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
