//! The one way that state changes: all of it or none, across any number of devices.
//!
//! Each device runs two jobs, and both accept failed inputs. [`Prepare`] takes sole ownership of the
//! state, which is all the allocation there is, and gives the device's verdict. [`Apply`] waits for
//! the verdicts of all devices, and then either updates in place or passes the buffers on untouched.
//! A verdict is withheld while an input has unresolved checks, which parks `Apply` and not the actor.
//!
//! A state that is only assigned to may have failed: it gets a new buffer, and fails again if the
//! commit is skipped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::check::Checks;
use crate::collective::Ranks;
use crate::executor::Executor;
use crate::job::{BufferPromise, Job, Task};
use crate::op::{Arg, Program};
use crate::{
    Array, Arrays, Buffer, Call, DType, Device, Error, Layout, Op, Operand, Result, bail, ensure,
    waiting,
};

/// A pointwise change to some state.
pub struct Update<'a> {
    /// Takes the states and then the operands, and has one result for each state.
    pub program: Arc<Program>,
    /// Packed tensors of one shape on one device. A commit replaces these handles.
    pub states: Vec<&'a mut Array>,
    /// Other inputs, of the same shape and device.
    pub operands: Vec<Array>,
}

impl Update<'_> {
    fn check(&self) -> Result<Device> {
        let Some(first) = self.states.first() else { bail!(Argument, "an update needs a state") };
        let inputs: Vec<&Array> = self.states.iter().map(|s| &**s).chain(&self.operands).collect();
        for input in &inputs {
            input.check_device(first.device())?;
            let (own, wanted) = (input.shape(), first.shape());
            ensure!(own == wanted, Shape, "cannot update shape {wanted:?} from shape {own:?}");
        }
        let dtype_of = |i: usize| inputs.get(i).map(|input| input.dtype());
        self.program.check(dtype_of)?;
        let results =
            self.program.results().iter().map(|&arg| self.program.dtype_of(arg, dtype_of));
        let same = results.eq(self.states.iter().map(|state| Some(state.dtype())));
        ensure!(same, DType, "an update must keep the dtype of its state, {}", first.dtype());
        let packed = self.states.iter().all(|state| state.layout().is_packed());
        ensure!(packed, Argument, "the state of an update must be packed");
        Ok(first.device())
    }

    /// Whether every result is an operand, so that the old values do not matter.
    fn is_assignment(&self) -> bool {
        let is_operand =
            |arg: &Arg| matches!(*arg, Arg::Input(i) if usize::from(i) >= self.states.len());
        self.program.results().iter().all(is_operand)
    }
}

/// Queues `updates`, which all happen unless one of their inputs has failed, memory runs out, or
/// `condition`, a single `bool`, is false. On `Err` no state has changed.
pub fn commit(updates: Vec<Update<'_>>, condition: Option<&Array>) -> Result<Verdict> {
    let call = Call::current_or("commit");
    if let Some(condition) = condition {
        ensure!(condition.dtype() == DType::Bool, DType, "the condition must be bool");
        ensure!(condition.layout().len() == 1, Shape, "the condition must be a single element");
    }
    let mut shares: Vec<Share> = Vec::new();
    for update in updates {
        let device = update.check()?;
        match shares.iter_mut().find(|share| share.device == device) {
            Some(share) => share.updates.push(update),
            None => {
                let condition = condition.map(|flag| flag.clone().to(device)).transpose()?;
                shares.push(Share { device, updates: vec![update], condition });
            }
        }
    }
    let no_data = Layout::packed(&[0])?;
    let verdict_on = |device| Array::promised(device, no_data.clone(), DType::Bool);
    let mut prepared = Vec::new();
    for share in &mut shares {
        let (mut inputs, states) = share.swap_states();
        inputs.extend(share.needs());
        let (handle, output) = verdict_on(share.device);
        let task =
            Task::Prepare(Prepare { states, verdict: output.promise, assigned: share.assigned() });
        share.device.post(Job::new(task, inputs, call));
        prepared.push(handle);
    }
    let ranks = Ranks::agreeing();
    if let (Some(ranks), Some(share)) = (ranks, shares.first()) {
        prepared = vec![ranks.verdict(prepared, share.device)?];
    }
    let mut verdict =
        Verdict { parts: Vec::new(), reported: Arc::default(), spans_ranks: ranks.is_some() };
    for share in &mut shares {
        let (mut inputs, states) = share.swap_states();
        inputs.extend(share.needs().chain(prepared.iter().cloned()));
        let (handle, output) = verdict_on(share.device);
        let task = Task::Apply(Apply {
            states,
            verdict: output.promise,
            programs: share.updates.iter().map(|u| (u.program.clone(), u.operands.len())).collect(),
            has_condition: share.condition.is_some(),
            verdicts: prepared.len(),
            reported: verdict.reported.clone(),
        });
        share.device.post(Job::new(task, inputs, call));
        waiting::finish_if_synchronous(&handle.slot);
        verdict.parts.push(handle);
    }
    Ok(verdict)
}

/// One device's part of a commit.
struct Share<'a> {
    device: Device,
    updates: Vec<Update<'a>>,
    condition: Option<Array>,
}

impl Share<'_> {
    /// Moves the state handles out, so that a job can own them, and leaves promised ones behind.
    fn swap_states(&mut self) -> (Arrays, Vec<BufferPromise>) {
        let states = self.updates.iter_mut().flat_map(|update| &mut update.states);
        let swap = |state: &mut &mut Array| {
            let (next, output) =
                Array::promised(self.device, state.layout().clone(), state.dtype());
            (std::mem::replace(*state, next), output.promise)
        };
        states.map(swap).unzip()
    }

    /// For each state, whether a commit that goes through is sure to replace it unread.
    fn assigned(&self) -> Vec<bool> {
        let of = |update: &Update| {
            std::iter::repeat_n(
                self.condition.is_none() && update.is_assignment(),
                update.states.len(),
            )
        };
        self.updates.iter().flat_map(of).collect()
    }

    fn needs(&self) -> impl Iterator<Item = Array> {
        self.updates.iter().flat_map(|update| &update.operands).chain(&self.condition).cloned()
    }
}

fn first_failure(inputs: &[Array]) -> Result<()> {
    inputs.iter().try_for_each(|input| input.operand().map(drop))
}

/// Its inputs are the states, then all else that the device's updates need.
pub(crate) struct Prepare {
    pub states: Vec<BufferPromise>,
    pub verdict: BufferPromise,
    assigned: Vec<bool>,
}

impl Prepare {
    pub fn run(self, executor: &mut Executor, mut inputs: Arrays, call: Call) {
        let read =
            inputs.iter().enumerate().filter(|(at, _)| self.assigned.get(*at) != Some(&true));
        let checks = read.map(|(_, input)| input.operand().map(|_| Checks::of(input)));
        let mut outcome =
            checks.collect::<Result<Vec<_>>>().and_then(|all| Checks::merged(all.iter()));
        inputs.truncate(self.states.len());
        for (mut state, promise) in inputs.into_iter().zip(self.states) {
            if outcome.is_ok() {
                match Self::own(executor, &mut state, call) {
                    Ok(buffer) => {
                        promise.fill(Ok(buffer));
                        continue;
                    }
                    Err(error) => {
                        outcome = Err(executor.blame(error, call, std::slice::from_ref(&state)));
                    }
                }
            }
            promise.fill(Buffer::pass_on(state.slot));
        }
        match outcome {
            Ok(checks) => checks.then_publish(self.verdict, Buffer::empty()),
            Err(error) => self.verdict.fill(Err(error)),
        }
    }

    /// The state's own buffer, or a copy if other handles can still see it. One that has failed gets a
    /// blank buffer, which carries its error.
    fn own(executor: &mut Executor, state: &mut Array, call: Call) -> Result<Buffer> {
        let bytes = state.bytes();
        if let Some(buffer) = Buffer::claim(&mut state.slot, bytes) {
            return Ok(buffer);
        }
        let (_, output) = Array::promised(state.device(), state.layout().clone(), state.dtype());
        executor.compute(&Op::Copy, std::slice::from_mut(state), &output, call).or_else(|error| {
            let failure = state.failure().ok_or(error)?;
            let (_, mut blank) = executor.memory_for(&output, &mut [])?;
            blank.checks = Checks::failed(failure, call, executor.device);
            Ok(blank)
        })
    }
}

/// Its inputs are the prepared states, each update's operands, the condition, and the verdicts.
pub(crate) struct Apply {
    pub states: Vec<BufferPromise>,
    pub verdict: BufferPromise,
    /// Each update's program and its number of operands.
    programs: Vec<(Arc<Program>, usize)>,
    has_condition: bool,
    verdicts: usize,
    reported: Arc<AtomicBool>,
}

impl Apply {
    pub fn run(self, executor: &mut Executor, mut inputs: Arrays, call: Call) {
        let agreed = first_failure(&inputs[inputs.len() - self.verdicts..]);
        // A fault after writing has begun cannot be undone, so the state is lost with it.
        let written = match agreed {
            Ok(()) => self.write(executor, &inputs).map_err(|e| executor.blame(e, call, &[])),
            Err(_) => Ok(()),
        };
        inputs.truncate(self.states.len());
        for (state, promise) in inputs.into_iter().zip(self.states) {
            let buffer = written.clone().and_then(|()| Buffer::pass_on(state.slot));
            promise.fill(buffer.and_then(|mut buffer| {
                if agreed.is_ok() {
                    buffer.checks = Checks::default();
                }
                buffer.checks.failure().map_or(Ok(buffer), Err)
            }));
        }
        let outcome =
            agreed.map_err(|error| error.prefixed("an update was skipped: ")).and(written);
        if let Err(error) = &outcome {
            crate::trace::note_failure(error, call, Some(executor.device));
            executor.device.skipped().note(error, self.reported);
        }
        self.verdict.fill(outcome.map(|()| Buffer::empty()));
    }

    /// Only this job holds the prepared states, because their handles were moved into it.
    fn write(&self, executor: &mut Executor, inputs: &[Array]) -> Result<()> {
        let all = inputs.iter().map(Array::operand).collect::<Result<Vec<Operand>>>()?;
        let condition = self.has_condition.then(|| all[all.len() - self.verdicts - 1]);
        let (states, operands) = all.split_at(self.states.len());
        let (mut states, mut operands) = (states.iter().copied(), operands.iter().copied());
        let mut groups: Vec<(&Program, Vec<Vec<Operand>>)> = Vec::new();
        for (program, count) in &self.programs {
            let own = states.by_ref().take(program.results().len());
            let own: Vec<Operand> = own.chain(operands.by_ref().take(*count)).collect();
            if own[0].layout().is_empty() {
                continue;
            }
            // Each state has one owner, so updates are independent and need not keep their order.
            match groups.iter_mut().rfind(|(other, _)| is_same(program, other)) {
                Some((_, lists)) => lists.push(own),
                None => groups.push((program, vec![own])),
            }
        }
        groups.iter().try_for_each(|(program, lists)| {
            executor.call(|backend| backend.update_all(program, lists, condition))
        })
    }
}

/// Optimizers share their programs, but each plain assignment makes its own, without constants.
fn is_same(a: &Program, b: &Program) -> bool {
    let plain = a.constants().is_empty() && b.constants().is_empty();
    std::ptr::eq(a, b) || (plain && a.steps() == b.steps() && a.results() == b.results())
}

/// Whether a commit went through. A false condition is no failure.
#[derive(Clone)]
pub struct Verdict {
    parts: Vec<Array>,
    reported: Arc<AtomicBool>,
    /// Then it is reported even to one who knows. A step that reports does nothing, on all ranks alike.
    spans_ranks: bool,
}

impl Verdict {
    /// Takes this process's turn in a commit of all ranks that it could not queue, which skips it on all.
    pub fn refuse(cause: &Error, device: Device) -> Option<Self> {
        let ranks = Ranks::commit_together(Ranks::agreeing)?;
        let own = Array::failed(&[0], DType::Bool, device, cause).ok()?;
        let parts = vec![ranks.verdict(vec![own], device).ok()?];
        Some(Self { parts, reported: Arc::default(), spans_ranks: true })
    }

    /// Whether it went through, once that is known. Never waits.
    pub fn outcome(&self) -> Option<bool> {
        self.parts.iter().try_fold(true, |good, part| Some(part.slot.get()?.is_ok() && good))
    }

    /// Waits for the commit, and fails with the cause if it was skipped and nobody has been told.
    pub fn report(&self) -> Result<()> {
        waiting::check_may_wait()?;
        let Err(error) = first_failure(&self.parts) else { return Ok(()) };
        let is_known = self.reported.load(Ordering::Relaxed);
        for part in self.parts.iter().filter(|_| !is_known) {
            // Each device notes its skipped commit before it fills its part.
            let _ = part.slot.wait();
            part.device().skipped().dismiss_earlier(&error, &self.reported);
        }
        let is_news = !self.reported.swap(true, Ordering::Relaxed);
        if is_news || self.spans_ranks { Err(error) } else { Ok(()) }
    }
}

/// The skipped commits of a device, for `synchronize` to report.
#[derive(Default)]
pub(crate) struct Skipped(Mutex<Vec<(Error, Arc<AtomicBool>)>>);

impl Skipped {
    /// Beyond this many, a program that never asks would only grow the list.
    const KEPT: usize = 16;

    fn note(&self, error: &Error, reported: Arc<AtomicBool>) {
        let mut list = self.0.lock();
        list.retain(|(_, reported)| !reported.load(Ordering::Relaxed));
        if list.len() < Self::KEPT {
            list.push((error.clone(), reported));
        }
    }

    /// One failure can skip many commits, such as those of running statistics, and is reported once.
    fn dismiss_earlier(&self, cause: &Error, than: &Arc<AtomicBool>) {
        let list = self.0.lock();
        let earlier = list.iter().take_while(|(_, reported)| !Arc::ptr_eq(reported, than));
        earlier
            .filter(|(error, _)| error.has_cause_of(cause))
            .for_each(|(_, reported)| reported.store(true, Ordering::Relaxed));
    }

    pub fn take_unreported(&self) -> Option<Error> {
        let unreported =
            |(_, reported): &&(Error, Arc<AtomicBool>)| !reported.swap(true, Ordering::Relaxed);
        let error = self.0.lock().iter().find(unreported)?.0.clone();
        self.dismiss_earlier(&error, &Arc::default());
        Some(error)
    }
}
