//! A sweep cancels the jobs whose results nobody can read, and no other.

use crate::explore;
use crate::toy::{Op, Queue, ROOMY, Writer, wait};

fn costly() -> Op {
    Op { is_costly: true, ..Op::default() }
}

#[test]
fn a_dropped_chain_is_cancelled_from_its_end() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let first = queue.post(costly().named("first"));
        let second = queue.post(Op::on([first]).named("second"));
        drop(queue.post(Op::on([second]).named("third")));
        let actor = queue.serve();
        assert_eq!(wait(&queue.post(Op::default().named("wanted"))), Ok(1));
        assert_eq!(actor.stop(), ["first", "wanted"]);
    });
}

#[test]
fn a_sweep_racing_a_post_spares_its_input() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let second = queue.post(Op::on([queue.post(costly())]));
        let actor = queue.serve();
        assert_eq!(wait(&queue.post(Op::on([second]))), Ok(3));
        actor.stop();
    });
}

#[test]
fn a_cancelled_parked_job_lets_go_of_its_input() {
    explore(3, || {
        let (queue, (writer, late)) = (Queue::new(ROOMY), Writer::new());
        drop(queue.post(Op::on([late])));
        let after_sweep = queue.post(Op::on([queue.post(costly())]));
        let actor = queue.serve();
        assert_eq!(wait(&after_sweep), Ok(2));
        assert!(writer.is_unread());
        drop(writer);
        assert_eq!(wait(&queue.post(Op { is_barrier: true, ..Op::default() })), Ok(1));
        actor.stop();
    });
}
