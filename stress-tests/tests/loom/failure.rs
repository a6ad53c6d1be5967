//! A failure reaches every dependent and nothing else.

use loom::thread;

use crate::explore;
use crate::sched::Load;
use crate::toy::{Fault, Op, Queue, ROOMY, Writer, wait};

#[test]
fn a_failure_crosses_actors_and_spares_other_work() {
    explore(3, || {
        let (left, right) = (Queue::new(ROOMY), Queue::new(ROOMY));
        let (writer, source) = Writer::new();
        let dependent = right.post(Op::on([left.post(Op::on([source]))]));
        let unrelated = right.post(Op::default().named("unrelated"));
        writer.fill(Err(Fault::Kernel));
        let (left, right) = (left.serve(), right.serve());
        assert_eq!(wait(&dependent), Err(Fault::Kernel));
        assert_eq!(wait(&unrelated), Ok(1));
        assert_eq!([left.stop(), right.stop()].concat(), ["unrelated"]);
    });
}

#[test]
fn a_failed_job_gives_its_room_back() {
    explore(3, || {
        let queue = Queue::new(Load { ops: 1, ..ROOMY });
        let (writer, source) = Writer::new();
        queue.post(Op::on([source]));
        let actor = queue.serve();
        writer.fill(Err(Fault::Kernel));
        assert_eq!(wait(&queue.post(Op::default())), Ok(1));
        actor.stop();
    });
}

#[test]
fn a_job_that_accepts_failure_still_runs() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (writer, source) = Writer::new();
        let commit = queue.post(Op { accepts_failure: true, ..Op::on([source]) });
        let actor = queue.serve();
        writer.fill(Err(Fault::Kernel));
        assert_eq!(wait(&commit), Ok(1));
        actor.stop();
    });
}

#[test]
fn a_dropped_promise_fails_its_waiter() {
    explore(5, || {
        let (writer, slot) = Writer::new();
        thread::spawn(move || drop(writer));
        assert_eq!(wait(&slot), Err(Fault::Abandoned));
    });
}
