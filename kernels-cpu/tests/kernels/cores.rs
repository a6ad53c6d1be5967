//! The sharing of cores, on private instances. Chunks wait for each other rather than for the clock.

#[allow(unsafe_code)]
#[path = "../../src/parallel/cores.rs"]
mod source;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{current, scope, sleep};
use std::time::{Duration, Instant};

use source::Cores;

const MOMENT: Duration = Duration::from_micros(300);

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        sleep(MOMENT);
    }
}

fn on_helper() -> bool {
    current().name().is_some_and(|name| name.starts_with("cantus worker"))
}

/// Runs a chunk on every thread at once.
fn occupy(cores: &Cores, body: impl Fn() + Sync) {
    let inside = AtomicUsize::new(0);
    cores.run(cores.threads(), &|_| {
        inside.fetch_add(1, SeqCst);
        wait_until(|| inside.load(SeqCst) == cores.threads());
        body();
    });
}

#[test]
fn each_chunk_runs_once_even_when_nested() {
    for (threads, chunks) in [(1, 5), (2, 1), (2, 300), (4, 3), (4, 300)] {
        let (cores, runs) =
            (Cores::new(threads), Vec::from_iter((0..2 * chunks).map(|_| AtomicUsize::new(0))));
        cores.run(chunks, &|i| cores.run(2, &|j| _ = runs[2 * i + j].fetch_add(1, SeqCst)));
        assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
    }
}

#[test]
fn actors_never_outnumber_the_cores() {
    let (cores, inside, most) = (Cores::new(2), AtomicUsize::new(0), AtomicUsize::new(0));
    let chunk = |_| {
        most.fetch_max(inside.fetch_add(1, SeqCst) + 1, SeqCst);
        wait_until(|| most.load(SeqCst) >= 2);
        sleep(MOMENT);
        inside.fetch_sub(1, SeqCst);
    };
    scope(|scope| {
        (0..5).for_each(|_| _ = scope.spawn(|| (0..20).for_each(|_| cores.run(1, &chunk))))
    });
    assert_eq!(most.into_inner(), 2);
}

#[test]
fn a_helper_yields_to_another_actor_and_comes_back() {
    let cores = Cores::new(2);
    let (helped, own, finished) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    scope(|scope| {
        scope.spawn(|| {
            cores.run(1 << 20, &|_| {
                if !finished.load(SeqCst) {
                    if on_helper() { &helped } else { &own }.fetch_add(1, SeqCst);
                    sleep(MOMENT);
                }
            });
        });
        wait_until(|| helped.load(SeqCst) > 0);
        let mut counts = [0; 2].map(AtomicUsize::new);
        cores.run(30, &|i| {
            assert!(!on_helper(), "no core is free");
            counts[usize::from(i > 0)].store(helped.load(SeqCst), SeqCst);
            let before = own.load(SeqCst);
            wait_until(|| own.load(SeqCst) > before);
        });
        let [first, last] = counts.each_mut().map(|count| *count.get_mut());
        wait_until(|| helped.load(SeqCst) > last + 1);
        finished.store(true, SeqCst);
        assert!(last <= first + 1, "the helper may only finish the chunk that it had claimed");
    });
}

#[test]
fn a_panic_reaches_the_actor_and_frees_the_cores() {
    let cores = Cores::new(3);
    for culprit in [true, false] {
        let run = || occupy(&cores, || assert!(on_helper() != culprit, "on purpose"));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
        occupy(&cores, || {});
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_worker_sleeps() {
    let (cores, task) = (Cores::new(2), std::sync::OnceLock::new());
    occupy(&cores, || {
        if on_helper() {
            task.set(std::fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
        }
    });
    let status = || std::fs::read_to_string(task.get().unwrap().join("status")).unwrap();
    let activity = || {
        status()
            .lines()
            .filter(|line| line.starts_with("State") || line.contains("ctxt"))
            .collect::<String>()
    };
    wait_until(|| {
        let before = activity();
        sleep(Duration::from_millis(50));
        before.contains("sleeping") && activity() == before
    });
}
