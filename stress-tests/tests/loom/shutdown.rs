//! Closing a mailbox ends its actor and leaves nobody waiting.

use loom::thread;

use crate::explore;
use crate::sched::Load;
use crate::toy::{Fault, Op, Queue, ROOMY, Writer, fill, wait};

#[test]
fn close_ends_an_actor_that_is_going_to_sleep() {
    explore(5, || assert!(Queue::new(ROOMY).serve().stop().is_empty()));
}

#[test]
fn a_post_racing_close_runs_or_fails() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (actor, other) = (queue.serve(), queue.clone());
        let caller = thread::spawn(move || other.post(Op::default()));
        let ran = actor.stop().len() == 1;
        let outcome = wait(&caller.join().unwrap());
        assert_eq!(outcome, if ran { Ok(1) } else { Err(Fault::Abandoned) });
    });
}

#[test]
fn close_releases_a_blocked_caller() {
    explore(5, || {
        let queue = Queue::new(Load { ops: 1, ..ROOMY });
        let (queued, other) = (queue.post(Op::default()), queue.clone());
        let caller = thread::spawn(move || other.post(Op::default()));
        queue.0.close();
        assert_eq!(wait(&caller.join().unwrap()), Err(Fault::Abandoned));
        assert_eq!(wait(&queued), Err(Fault::Abandoned));
    });
}

#[test]
fn close_fails_a_parked_job_and_wakes_its_waiter() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (_never, late) = Writer::new();
        let parked = queue.post(Op::on([late]));
        let actor = queue.serve();
        let waiter = thread::spawn(move || wait(&parked));
        assert!(actor.stop().is_empty());
        assert_eq!(waiter.join().unwrap(), Err(Fault::Abandoned));
    });
}

#[test]
fn an_input_racing_close_leaves_its_job_run_or_failed() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (writer, late) = Writer::new();
        let parked = queue.post(Op::on([late]));
        let actor = queue.serve();
        let producer = thread::spawn(move || fill(writer, 1));
        let ran = actor.stop().len() == 1;
        producer.join().unwrap();
        assert_eq!(wait(&parked), if ran { Ok(2) } else { Err(Fault::Abandoned) });
    });
}
