//! What an optimizer keeps beside each parameter.
//!
//! Steps are counted on the device, so that a skipped one does not count. Parameters of one device
//! that have always stepped together share a counter, which is split when they first part ways.
//!
//! State that could not be allocated has never been updated, so it can start again at zero. The next
//! step may be queued before that failure is known, so it leaves the decision to the device.

use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use cantus_runtime::Verdict;
use cantus_runtime::op::{Program, ScalarOp};

use super::method::Method;
use crate::param::Change;
use crate::{DType, Param, Result, Tensor};

/// Whether an entry's state has its memory.
enum Allocation {
    Unknown,
    /// It has, if this step goes through.
    OnTrial(Verdict),
    Proven,
}

pub(super) struct Entry {
    pub param: Param,
    pub group: usize,
    pub states: BTreeMap<&'static str, Param>,
    /// The steps that it has taken, as `f64`. `None` until it has had a gradient.
    pub counter: Option<Param>,
    allocation: Allocation,
}

impl Entry {
    pub fn new(param: Param, group: usize) -> Self {
        Self {
            param,
            group,
            states: BTreeMap::new(),
            counter: None,
            allocation: Allocation::Unknown,
        }
    }

    /// Notes a step that it has taken part in.
    pub fn note_step(&mut self, verdict: &Verdict) {
        self.allocation = match &self.allocation {
            Allocation::Proven => return,
            Allocation::OnTrial(earlier) => match earlier.outcome() {
                None => return,
                Some(Ok(())) => Allocation::Proven,
                Some(Err(_)) => Allocation::OnTrial(verdict.clone()),
            },
            Allocation::Unknown => Allocation::OnTrial(verdict.clone()),
        };
    }

    /// Proven state fails only with its parameter, in a fault while both are written.
    fn renew(&self, cell: &Param) {
        if !matches!(self.allocation, Allocation::Proven) || cell.array().has_failed() {
            cell.zero_if_failed();
        }
    }

    /// The parameter and then the states of `method`, ready for a step.
    pub fn cells(&mut self, method: &impl Method) -> Result<Vec<Param>> {
        let (param, dtype) = (&self.param, self.param.dtype().widened());
        let mut cells = vec![param.clone()];
        for &name in method.states() {
            if let Some(state) = self.states.get(name) {
                self.renew(state);
            } else {
                self.allocation = Allocation::Unknown;
                let shape = method.state_shape(name, param.shape());
                self.states.insert(name, param.zeros_beside(name, &shape, dtype)?);
            }
            cells.push(self.states[name].clone());
        }
        Ok(cells)
    }
}

/// Gives the entries that are `stepping` counters which no other entry has, and returns the changes
/// that add one to those.
pub(super) fn count_step(
    entries: &mut [Entry],
    stepping: &dyn Fn(&Entry) -> bool,
) -> Result<Vec<Change>> {
    let resting = entries.iter().filter(|entry| !stepping(entry));
    let resting: HashSet<_> =
        resting.filter_map(|entry| Some(entry.counter.as_ref()?.id())).collect();
    let program = Arc::new(Program::single(ScalarOp::Add, DType::F64, &[None, Some(1.0.into())])?);
    let (mut successors, mut changes) = (HashMap::<_, Param>::new(), Vec::new());
    for entry in entries.iter_mut().filter(|entry| stepping(entry)) {
        let device = entry.param.device();
        let old = entry.counter.as_ref();
        entry.counter = Some(match successors.entry((old.map(Param::id), device.clone())) {
            Occupied(known) => known.get().clone(),
            Vacant(unknown) => {
                old.inspect(|old| entry.renew(old));
                let counter = match old {
                    Some(old) if resting.contains(&old.id()) => old.like(&old.stored())?,
                    Some(old) => old.clone(),
                    None => Param::buffer(Tensor::zeros((), (&device, DType::F64)))?,
                };
                let cells = vec![counter.clone()];
                changes.push(Change {
                    program: program.clone(),
                    cells,
                    operands: Vec::new(),
                    writes_copy: false,
                });
                unknown.insert(counter).clone()
            }
        });
    }
    Ok(changes)
}
