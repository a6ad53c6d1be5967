//! The tracker runs a job after its inputs, and lets others past it within a bound.

use crate::explore;
use crate::toy::{Op, Queue, ROOMY, Writer, fill, wait};

fn oversized() -> Op {
    Op { allocates: ROOMY.bytes + 1, ..Op::default() }.named("oversized")
}

#[test]
fn a_value_crosses_to_another_actor_and_back() {
    explore(3, || {
        let (left, right) = (Queue::new(ROOMY), Queue::new(ROOMY));
        let there = right.post(Op::on([left.post(Op::default())]));
        let back = left.post(Op::on([there]));
        let actors = [left.serve(), right.serve()];
        assert_eq!(wait(&back), Ok(3));
        assert_eq!(actors.map(|actor| actor.stop().len()), [2, 1]);
    });
}

#[test]
fn a_job_waits_for_all_of_its_inputs() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let ((first, a), (second, b)) = (Writer::new(), Writer::new());
        let sum = queue.post(Op::on([a, b]));
        let actor = queue.serve();
        fill(second, 20);
        fill(first, 10);
        assert_eq!(wait(&sum), Ok(31));
        actor.stop();
    });
}

#[test]
fn a_ready_job_overtakes_a_parked_one() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (writer, late) = Writer::new();
        let parked = queue.post(Op::on([late]).named("parked"));
        let actor = queue.serve();
        assert_eq!(wait(&queue.post(Op::default().named("ready"))), Ok(1));
        fill(writer, 1);
        assert_eq!(wait(&parked), Ok(2));
        assert_eq!(actor.stop(), ["ready", "parked"]);
    });
}

#[test]
fn overtaking_pauses_at_the_byte_limit() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (writer, late) = Writer::new();
        queue.post(Op::on([late]).named("parked"));
        let overtaker = queue.post(oversized());
        let held = queue.post(Op::default().named("held"));
        let actor = queue.serve();
        assert_eq!(wait(&overtaker), Ok(1));
        fill(writer, 1);
        assert_eq!(wait(&held), Ok(1));
        assert_eq!(actor.stop(), ["oversized", "parked", "held"]);
    });
}

#[test]
fn only_the_oldest_job_runs_while_overtaking_is_paused() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let ((for_oldest, a), (for_younger, b)) = (Writer::new(), Writer::new());
        queue.post(Op::on([a]).named("oldest"));
        let younger = queue.post(Op::on([b]).named("younger"));
        let overtaker = queue.post(oversized());
        let actor = queue.serve();
        assert_eq!(wait(&overtaker), Ok(1));
        fill(for_younger, 1);
        fill(for_oldest, 1);
        assert_eq!(wait(&younger), Ok(2));
        assert_eq!(actor.stop(), ["oversized", "oldest", "younger"]);
    });
}

#[test]
fn a_barrier_waits_for_a_parked_job() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let (writer, late) = Writer::new();
        queue.post(Op::on([late]).named("parked"));
        let actor = queue.serve();
        let barrier = queue.post(Op { is_barrier: true, ..Op::default() }.named("barrier"));
        fill(writer, 1);
        assert_eq!(wait(&barrier), Ok(1));
        assert_eq!(actor.stop(), ["parked", "barrier"]);
    });
}
