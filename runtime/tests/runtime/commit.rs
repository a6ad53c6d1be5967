//! A commit changes the state on both of two devices, or on neither.

use std::sync::Arc;

use cantus_runtime::op::{Program, ScalarOp};
use cantus_runtime::{
    Array, DType, Device, ErrorKind, Result, Update, Verdict, commit, have_one_cause,
};

use crate::backend::{host, remote};
use crate::memory::CACHES;
use crate::ops::{Gate, address, failed, full, read, vector};

/// The same state on a host device and on a remote one.
struct Replicas {
    devices: [Device; 2],
    states: [Array; 2],
}

impl Replicas {
    fn new() -> Self {
        let devices = [host(), remote()];
        let states = devices.map(|device| vector(&[1, 2], device));
        devices.iter().for_each(|device| device.synchronize().unwrap());
        Self { devices, states }
    }

    fn tens(&self) -> [Array; 2] {
        self.devices.map(|device| full(2, 10, device))
    }

    fn add(&mut self, operands: [Array; 2], condition: Option<&Array>) -> Result<Verdict> {
        let program = Arc::new(Program::single(ScalarOp::Add, DType::I64, &[])?);
        let update = |(state, operand)| Update {
            program: program.clone(),
            states: vec![state],
            operands: vec![operand],
        };
        commit(self.states.iter_mut().zip(operands).map(update).collect(), condition)
    }

    fn add_with_a_failed_operand(&mut self, replica: usize) -> Verdict {
        let mut operands = self.tens();
        operands[replica] = failed(self.devices[0]).to(self.devices[replica]).unwrap();
        self.add(operands, None).unwrap()
    }

    #[track_caller]
    fn assert_are(&self, expected: [i64; 2]) {
        assert_eq!(self.states.each_ref().map(|state| read(state).unwrap()), [expected; 2]);
    }
}

#[test]
fn state_that_is_not_shared_is_updated_in_place() {
    let mut replicas = Replicas::new();
    let (before, tens) = (address(&replicas.states[0]), replicas.tens());
    for _ in 0..1000 {
        replicas.add(tens.clone(), None).unwrap();
    }
    replicas.assert_are([10_001, 10_002]);
    assert_eq!(address(&replicas.states[0]), before);
    assert_eq!(replicas.devices.map(|device| device.allocator().stats().allocations), [2; 2]);
}

#[test]
fn shared_state_keeps_its_old_value() {
    let mut replicas = Replicas::new();
    let old = Replicas { devices: replicas.devices, states: replicas.states.clone() };
    replicas.add(old.states.clone(), None).unwrap().wait().unwrap();
    replicas.assert_are([2, 4]);
    old.assert_are([1, 2]);
}

#[test]
fn several_updates_on_a_device_get_their_own_operands() {
    let device = host();
    let mut states = [vector(&[1], device), vector(&[], device), vector(&[2, 3], device)];
    let program = Arc::new(Program::single(ScalarOp::Add, DType::I64, &[]).unwrap());
    let updates = states.iter_mut().zip([10, 20, 30]).map(|(state, amount)| Update {
        program: program.clone(),
        operands: vec![full(state.shape()[0], amount, device)],
        states: vec![state],
    });
    commit(updates.collect(), None).unwrap().wait().unwrap();
    assert_eq!(states.map(|state| read(&state).unwrap()), [vec![11], vec![], vec![32, 33]]);
}

#[test]
fn a_failed_operand_on_either_device_changes_nothing() {
    for replica in 0..2 {
        let mut replicas = Replicas::new();
        let verdict = replicas.add_with_a_failed_operand(replica);
        assert_eq!(verdict.wait().unwrap_err().kind(), ErrorKind::Index);
        replicas.assert_are([1, 2]);
        replicas.add(replicas.tens(), None).unwrap().wait().unwrap();
        replicas.assert_are([11, 12]);
    }
}

#[test]
fn state_that_was_shared_across_skipped_commits_is_not_overwritten_later() {
    let mut replicas = Replicas::new();
    let old = Replicas { devices: replicas.devices, states: replicas.states.clone() };
    for _ in 0..3 {
        replicas.add_with_a_failed_operand(0);
    }
    replicas.add(replicas.tens(), None).unwrap().wait().unwrap();
    replicas.assert_are([11, 12]);
    old.assert_are([1, 2]);
}

#[test]
fn running_out_of_memory_on_either_device_changes_nothing() {
    let _turn = CACHES.lock();
    for replica in 0..2 {
        let mut replicas = Replicas::new();
        let (device, tens) = (replicas.devices[replica], replicas.tens());
        device.synchronize().unwrap();
        device.allocator().set_limit(device.allocator().stats().reserved);
        let _needs_a_copy = replicas.states[replica].clone();
        let verdict = replicas.add(tens, None).unwrap();
        assert_eq!(verdict.wait().unwrap_err().kind(), ErrorKind::OutOfMemory);
        replicas.assert_are([1, 2]);
    }
}

#[test]
fn a_condition_on_either_device_decides_for_both() {
    for (replica, flag) in [(0, false), (1, false), (0, true), (1, true)] {
        let mut replicas = Replicas::new();
        let condition = Array::from_vec(vec![flag], &[], replicas.devices[replica]).unwrap();
        replicas.add(replicas.tens(), Some(&condition)).unwrap().wait().unwrap();
        replicas.assert_are(if flag { [11, 12] } else { [1, 2] });
    }
}

#[test]
fn an_invalid_update_queues_nothing() {
    let mut replicas = Replicas::new();
    let [near, far] = replicas.devices;
    let operands = [full(2, 10, near), full(3, 10, far)];
    assert_eq!(replicas.add(operands, None).err().unwrap().kind(), ErrorKind::Shape);
    assert!(replicas.states.iter().all(Array::is_ready));
    replicas.assert_are([1, 2]);
}

#[test]
fn a_stopped_replica_leaves_the_other_unchanged() {
    let mut replicas = Replicas::new();
    replicas.devices[1].stop();
    let verdict = replicas.add(replicas.tens(), None).unwrap();
    assert_eq!(verdict.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(read(&replicas.states[0]).unwrap(), [1, 2]);
}

#[test]
fn waiting_for_a_verdict_does_not_stall_compute() {
    let mut replicas = Replicas::new();
    let [near, far] = replicas.devices;
    let (gate, _) = Gate::hold(near);
    replicas.add(replicas.tens(), None).unwrap();
    assert_eq!(read(&full(1, 4, far)).unwrap(), [4]);
    assert!(!replicas.states[1].is_ready());
    drop(gate);
    replicas.assert_are([11, 12]);
}

#[test]
fn a_verdict_names_the_cause_of_a_skip() {
    let verdict = Replicas::new().add_with_a_failed_operand(1);
    let error = verdict.wait().unwrap_err();
    assert!(error.to_string().starts_with("an update was skipped: a planted"), "{error}");
    assert!(have_one_cause(&verdict.outcome().unwrap().unwrap_err(), &error));
}
