//! Collectives all run, in the order of posting, and hold up nothing but later collectives.

use loom::thread;

use crate::explore;
use crate::sched::Load;
use crate::toy::{Fault, Op, Queue, ROOMY, Writer, fill, wait};

#[test]
fn racing_callers_get_one_order_with_a_number_each() {
    explore(2, || {
        let line = Queue::new(ROOMY);
        let (other, thread) = (line.clone(), line.serve_in_order());
        let racer = thread::spawn(move || other.post(Op::default()));
        let own = [line.post(Op::default()), line.post(Op::default())];
        let mut numbers = [&own[0], &own[1], &racer.join().unwrap()].map(|x| wait(x).unwrap());
        assert!(numbers[0] < numbers[1]);
        numbers.sort_unstable();
        assert_eq!(numbers, [0, 1, 2]);
        thread.stop();
    });
}

#[test]
fn a_ready_collective_does_not_overtake_one_that_waits() {
    explore(4, || {
        let line = Queue::new(ROOMY);
        let (writer, late) = Writer::new();
        let waiting = line.post(Op::on([late]).named("waiting"));
        let ready = line.post(Op::default().named("ready"));
        let thread = line.serve_in_order();
        fill(writer, 10);
        assert_eq!([wait(&waiting), wait(&ready)], [Ok(10), Ok(1)]);
        assert_eq!(thread.stop(), ["waiting", "ready"]);
    });
}

#[test]
fn a_collective_on_failed_input_runs_and_takes_its_number() {
    explore(4, || {
        let line = Queue::new(ROOMY);
        let (writer, source) = Writer::new();
        let failing = line.post(Op::on([source]).named("failing"));
        let next = line.post(Op::default().named("next"));
        let thread = line.serve_in_order();
        writer.fill(Err(Fault::Kernel));
        assert_eq!([wait(&failing), wait(&next)], [Err(Fault::Kernel), Ok(1)]);
        assert_eq!(thread.stop(), ["failing", "next"]);
    });
}

#[test]
fn collectives_and_a_device_can_wait_for_each_other_with_full_queues() {
    explore(2, || {
        let [line, device] = [(); 2].map(|()| Queue::new(Load { ops: 1, ..ROOMY }));
        let (writer, source) = Writer::new();
        let computed = device.post(Op::on([line.post(Op::on([source]))]));
        fill(writer, 10);
        let threads = [line.serve_in_order(), device.serve()];
        assert_eq!(wait(&line.post(Op::on([computed]))), Ok(12));
        threads.into_iter().for_each(|thread| drop(thread.stop()));
    });
}
