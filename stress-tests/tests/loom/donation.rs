//! A buffer is overwritten only when no other handle can read it, and always when it is moved in.

use loom::thread;

use crate::explore;
use crate::toy::{Handle, Op, Queue, ROOMY, Writer, fill, wait};

fn seven() -> Handle {
    let (writer, slot) = Writer::new();
    fill(writer, 7);
    slot
}

#[test]
fn donation_racing_a_drop_waits_for_the_last_read() {
    explore(4, || {
        let (queue, input) = (Queue::new(ROOMY), seven());
        let output = queue.post(Op::on([input.clone()]));
        let actor = queue.serve();
        assert_eq!(wait(&input), Ok(7));
        drop(input);
        assert_eq!(wait(&output), Ok(8));
        actor.stop();
    });
}

#[test]
fn donation_racing_a_clone_keeps_the_old_value() {
    explore(3, || {
        let (queue, input) = (Queue::new(ROOMY), seven());
        let output = queue.post(Op::on([input.clone()]));
        let actor = queue.serve();
        let clone = input.clone();
        let reader = thread::spawn(move || wait(&clone));
        drop(input);
        assert_eq!(wait(&output), Ok(8));
        assert_eq!(reader.join().unwrap(), Ok(7));
        actor.stop();
    });
}

#[test]
fn a_handle_that_is_moved_in_is_always_donated() {
    explore(3, || {
        let queue = Queue::new(ROOMY);
        let actor = queue.serve();
        let output = queue.post(Op::on([queue.post(Op::default())]));
        assert!(output.wait().as_ref().is_ok_and(|buffer| buffer.was_donated));
        assert_eq!(wait(&output), Ok(2));
        actor.stop();
    });
}
