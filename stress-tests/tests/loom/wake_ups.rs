//! Nobody sleeps through the event that they wait for.

use loom::thread;

use crate::explore;
use crate::toy::{Op, Queue, ROOMY, WakeCount, Writer, fill, wait};

#[test]
fn post_wakes_an_actor_that_is_going_to_sleep() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let actor = queue.serve();
        assert_eq!(wait(&queue.post(Op::default())), Ok(1));
        assert_eq!(wait(&queue.post(Op::default())), Ok(1));
        actor.stop();
    });
}

#[test]
fn racing_posts_both_run() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (actor, other) = (queue.serve(), queue.clone());
        let caller = thread::spawn(move || other.post(Op::default()));
        assert_eq!(wait(&queue.post(Op::default())), Ok(1));
        assert_eq!(wait(&caller.join().unwrap()), Ok(1));
        assert_eq!(actor.stop().len(), 2);
    });
}

#[test]
fn fill_wakes_a_blocked_waiter() {
    explore(5, || {
        let (writer, slot) = Writer::new();
        thread::spawn(move || fill(writer, 7));
        assert_eq!(wait(&slot), Ok(7));
    });
}

#[test]
fn a_pending_poll_is_woken_exactly_once() {
    explore(5, || {
        let (writer, slot) = Writer::new();
        let (wakes, waker) = WakeCount::new();
        let poller = thread::spawn(move || slot.poll(&waker).is_pending());
        fill(writer, 7);
        let was_pending = poller.join().unwrap();
        assert_eq!(wakes.get(), usize::from(was_pending));
    });
}

#[test]
fn fill_wakes_every_waiter() {
    explore(3, || {
        let (writer, slot) = Writer::new();
        let waiters = [slot.clone(), slot].map(|slot| thread::spawn(move || wait(&slot)));
        fill(writer, 7);
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [Ok(7); 2]);
    });
}
