//! Callers wait while the mailbox is full, and no longer.

use std::task::Poll;

use loom::future::block_on;
use loom::thread;

use crate::explore;
use crate::sched::Load;
use crate::toy::{Op, Queue, ROOMY, Writer, fill, wait};

const ONE_OP: Load = Load { ops: 1, ..ROOMY };

fn upload() -> Op {
    Op { brings: ROOMY.bytes, ..Op::default() }
}

/// Starts the actor, and makes `call` on two threads.
fn serve_two_callers(queue: &Queue, call: fn(&Queue)) {
    let (actor, other) = (queue.serve(), queue.clone());
    let caller = thread::spawn(move || call(&other));
    call(queue);
    caller.join().unwrap();
    actor.stop();
}

fn poll_for_room(queue: &Queue, brings_bytes: bool) {
    let poll = |context: &mut std::task::Context| queue.0.poll_room(brings_bytes, context.waker());
    block_on(std::future::poll_fn(poll));
}

#[test]
fn post_blocks_at_the_op_limit() {
    explore(3, || {
        let queue = Queue::new(ONE_OP);
        let first = queue.post(Op::default());
        let actor = queue.serve();
        let second = queue.post(Op::default());
        assert!(first.get().is_some());
        assert_eq!(wait(&second), Ok(1));
        actor.stop();
    });
}

#[test]
fn post_blocks_at_the_byte_limit() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let first = queue.post(upload());
        let actor = queue.serve();
        let second = queue.post(upload());
        assert!(first.get().is_some());
        assert_eq!(wait(&second), Ok(1));
        actor.stop();
    });
}

#[test]
fn two_blocked_callers_share_one_place() {
    explore(3, || {
        let queue = Queue::new(ONE_OP);
        queue.post(Op::default());
        serve_two_callers(&queue, |queue| {
            queue.post(Op::default());
            assert!(queue.0.load().ops <= 1);
        });
    });
}

#[test]
fn two_blocked_uploads_do_not_both_pass_the_byte_limit() {
    explore(2, || {
        let queue = Queue::new(ROOMY);
        queue.post(upload());
        serve_two_callers(&queue, |queue| {
            queue.post(upload());
            assert!(queue.0.load().bytes <= ROOMY.bytes);
        });
    });
}

#[test]
fn a_woken_caller_wakes_the_next() {
    explore(3, || {
        let queue = Queue::new(ONE_OP);
        queue.post(Op::default());
        serve_two_callers(&queue, |queue| queue.0.wait_for_room());
    });
}

#[test]
fn a_poll_for_room_is_woken() {
    for (limit, brings) in [(ONE_OP, 0), (ROOMY, ROOMY.bytes)] {
        explore(4, move || {
            let queue = Queue::new(limit);
            queue.post(Op { brings, ..Op::default() });
            let actor = queue.serve();
            poll_for_room(&queue, brings > 0);
            assert_eq!(queue.0.load(), Load::default());
            actor.stop();
        });
    }
}

#[test]
fn a_permit_holder_enters_a_full_mailbox() {
    explore(3, || {
        let queue = Queue::new(ONE_OP);
        let (_never, late) = Writer::new();
        queue.post(Op::on([late]));
        let actor = queue.serve();
        assert_eq!(wait(&queue.post_without_blocking(Op::default())), Ok(1));
        actor.stop();
    });
}

#[test]
fn room_is_handed_out_while_most_jobs_stay_parked() {
    explore(3, || {
        let queue = Queue::new(Load { ops: 4, ..ROOMY });
        let (_never, late) = Writer::new();
        for _ in 0..3 {
            queue.post(Op::on([late.clone()]));
        }
        queue.post(Op::default());
        let actor = queue.serve();
        assert_eq!(wait(&queue.post(Op::default())), Ok(1));
        actor.stop();
    });
}

#[test]
fn launched_work_holds_its_room_until_it_finishes() {
    explore(3, || {
        let queue = Queue::new(ONE_OP);
        let (signal, fence) = Writer::new();
        let launched = queue.post(Op { fence: Some(fence), ..Op::default() });
        let actor = queue.serve();
        assert_eq!(wait(&launched), Ok(1));
        assert_eq!(queue.0.poll_room(false, std::task::Waker::noop()), Poll::Pending);
        fill(signal, 0);
        poll_for_room(&queue, false);
        actor.stop();
    });
}

#[test]
fn an_actor_that_lingers_for_mail_still_hears_of_finished_work() {
    explore(3, || {
        let queue = Queue::new(ONE_OP);
        let (signal, fence) = Writer::new();
        queue.post(Op { fence: Some(fence), ..Op::default() });
        let actor = queue.serve();
        assert_eq!(wait(&queue.post_without_blocking(Op::default())), Ok(1));
        fill(signal, 0);
        poll_for_room(&queue, false);
        actor.stop();
    });
}
