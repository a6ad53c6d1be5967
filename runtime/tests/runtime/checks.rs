//! A bad index that a device finds only after it has published the output.

use std::sync::Arc;

use cantus_runtime::op::{Program, ScalarOp};
use cantus_runtime::{Array, Call, DType, Device, ErrorKind, Op, Update, Verdict, commit};

use crate::backend::{host, linked, remote};
use crate::ops::{Gate, eventually, full, plus, read, vector};

/// Two elements of `[10, 20, 30]`.
fn pick(indices: [i64; 2], device: Device) -> Array {
    pick_by(vector(&indices, device))
}

fn pick_by(indices: Array) -> Array {
    let device = indices.device();
    Array::submit(Op::Gather(0), [vector(&[10, 20, 30], device), indices].into(), device).unwrap()
}

fn sum(a: Array, b: Array) -> Array {
    let (add, device) = (Program::single(ScalarOp::Add, DType::I64, &[]).unwrap(), a.device());
    Array::submit(Op::Map(add), [a, b].into(), device).unwrap()
}

fn add_to<const N: usize>(states: &mut [Array; N], operands: [Array; N]) -> Verdict {
    let program = Arc::new(Program::single(ScalarOp::Add, DType::I64, &[]).unwrap());
    let update = |(state, operand)| Update {
        program: program.clone(),
        states: vec![state],
        operands: vec![operand],
    };
    commit(states.iter_mut().zip(operands).map(update).collect(), None).unwrap()
}

#[test]
fn dependents_launched_before_the_failure_get_its_error_and_its_line() {
    let device = remote();
    let (gate, _) = Gate::hold(device);
    let call = Call::current_or("lookup");
    let (bad, good) = (call.serve(|| pick([0, 7], device)), pick([2, 0], device));
    let dependent = sum(plus(good.clone(), 1), plus(bad, 1));
    eventually(|| dependent.is_ready());
    assert!(!dependent.has_failed());
    drop(gate);
    let error = read(&dependent).unwrap_err();
    assert_eq!((error.kind(), error.location()), (ErrorKind::Index, Some(call.site)));
    let expected = "index 7 is out of range (in `lookup` of i64[3], i64[2] on remote";
    assert!(error.to_string().starts_with(expected), "{error}");
    assert!(dependent.has_failed());
    assert_eq!(read(&good).unwrap(), [30, 10]);
    device.synchronize().unwrap();
}

#[test]
fn a_known_failure_fails_a_dependent_without_a_launch() {
    let device = remote();
    let bad = pick([0, 7], device);
    device.synchronize().unwrap();
    let before = device.allocator().stats().allocations;
    let (_gate, _) = Gate::hold(device);
    assert_eq!(read(&plus(bad.clone(), 1)).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(device.allocator().stats().allocations, before + 1, "only the gate's output");
}

#[test]
fn the_cause_is_reported_rather_than_what_its_bad_output_led_to() {
    let device = remote();
    let (gate, _) = Gate::hold(device);
    let first = pick([0, 7], device);
    let both = sum(pick_by(plus(first.clone(), 100)), first);
    eventually(|| both.is_ready());
    drop(gate);
    assert!(read(&both).unwrap_err().to_string().starts_with("index 7 "));
}

#[test]
fn a_call_gives_a_late_bad_index_its_meaning() {
    let call = Call { meaning: Some(&"a weight is negative"), ..Call::current_or("sample") };
    let error = read(&call.serve(|| pick([0, -1], remote()))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Argument);
    assert!(error.to_string().starts_with("a weight is negative (in `sample`"), "{error}");
}

#[test]
fn a_failure_crosses_to_other_devices() {
    for (from, to) in [(remote(), host()), (remote(), remote()), (linked(), linked())] {
        let moved = |indices| read(&plus(pick(indices, from).to(to).unwrap(), 1));
        assert_eq!(moved([0, 7]).unwrap_err().kind(), ErrorKind::Index);
        assert_eq!(moved([0, 1]).unwrap(), [11, 21]);
    }
}

#[test]
fn a_long_chain_fails_from_its_one_bad_link_on() {
    let device = remote();
    let mut total = full(2, 0, device);
    let mut before = total.clone();
    for step in 0..3000 {
        if step == 2000 {
            before = total.clone();
        }
        total = sum(total, pick([0, if step == 2000 { 3 } else { 1 }], device));
    }
    assert_eq!(read(&before).unwrap(), [20_000, 40_000]);
    assert_eq!(read(&total).unwrap_err().kind(), ErrorKind::Index);
}

#[test]
fn a_commit_waits_for_a_check_while_its_actor_goes_on() {
    for (index, expected) in [(1, [11, 22]), (7, [1, 2])] {
        let (near, far) = (host(), remote());
        let mut states = [vector(&[1, 2], near), vector(&[1, 2], far)];
        let (gate, _) = Gate::hold(far);
        let verdict = add_to(&mut states, [pick([0, 1], near), plus(pick([0, index], far), 0)]);
        let later = [near, far].map(|device| full(2, 0, device));
        eventually(|| later.iter().all(Array::is_ready));
        assert!(!states.iter().any(Array::is_ready));
        drop(gate);
        assert_eq!(states.each_ref().map(|state| read(state).unwrap()), [expected; 2]);
        let skipped = verdict.wait().err().map(|error| error.to_string());
        assert_eq!(skipped.is_some(), index == 7);
        assert!(skipped.iter().all(|text| text.starts_with("an update was skipped: index 7")));
        add_to(&mut states, [near, far].map(|device| full(2, 1, device))).wait().unwrap();
        assert_eq!(read(&states[1]).unwrap(), expected.map(|value| value + 1));
    }
}

#[test]
fn state_whose_own_check_fails_stays_failed() {
    for shared in [false, true] {
        let device = remote();
        let (gate, _) = Gate::hold(device);
        let mut states = [pick([0, 7], device)];
        let _other_handle = shared.then(|| states[0].clone());
        let verdict = add_to(&mut states, [full(2, 1, device)]);
        let later = full(2, 0, device);
        eventually(|| later.is_ready());
        drop(gate);
        assert_eq!(verdict.wait().unwrap_err().kind(), ErrorKind::Index);
        assert_eq!(read(&states[0]).unwrap_err().kind(), ErrorKind::Index);
    }
}
