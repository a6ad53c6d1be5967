//! Changing parameters: all of a commit's or none, and at most two updates ahead of the device.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cantus_autograd::{SharedCasts, is_replaying};
use cantus_runtime::op::{Arg, Binding, Expr, Program, ScalarOp};
use cantus_runtime::{
    Array, Span, Update, Verdict, View, commit, ensure, may_wait_for_room, sort_by_key,
    without_blocking,
};

use super::{Param, Receipt};
use crate::parallel::Replica;
use crate::shard::{Numbers, Sharded};
use crate::tensor::serve;
use crate::{DType, Device, Result, Tensor};

/// How many updates of a parameter may be queued before the outcome of the first is awaited.
pub(crate) const UPDATES_AHEAD: usize = 2;

/// One program's change to some cells of one shape.
pub(crate) struct Change {
    pub program: Arc<Program>,
    pub cells: Vec<Param>,
    pub operands: Vec<Array>,
    /// Whether it also writes the copy that autocast has made of the first cell. On a GPU that saves a launch.
    pub writes_copy: bool,
}

impl Change {
    /// The operands of each shard of its cells, or of the whole cells.
    fn operands_by_shard(&self, numbers: &mut Numbers) -> Result<Vec<Vec<Array>>> {
        let Some(partition) = self.cells[0].partition() else {
            return Ok(vec![
                self.operands.iter().cloned().map(Array::made).collect::<Result<_>>()?,
            ]);
        };
        let mut lists = vec![Vec::new(); partition.devices().len()];
        for operand in &self.operands {
            let shards = match operand.layout().distinct_len() {
                1 if operand.recipe().is_none() && !operand.layout().is_empty() => {
                    let corner =
                        View::Slice(operand.shape().iter().map(|_| Span::run(0, 1)).collect());
                    partition.filled(&operand.clone().view(&corner)?, numbers)?
                }
                _ => partition.shards_of(operand)?,
            };
            lists.iter_mut().zip(shards).for_each(|(list, shard)| list.push(shard));
        }
        Ok(lists)
    }
}

/// What has been done to a cell, by which a `DataParallel` tells that its replicas may differ.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Version {
    /// Grows with each write that is not known to be the same on all replicas. Later ones are larger.
    pub last_write: u64,
    /// Whether that write went to other replicas too.
    pub was_joint: bool,
    /// The steps that it has taken on gradients that were summed over replicas.
    pub shared_steps: u64,
    /// A hash of the rates and factors of the last of those.
    pub step_digest: u64,
}

/// A cell's updates.
#[derive(Default)]
pub(super) struct History {
    /// How many have been asked for.
    turns: usize,
    /// Those that may have a skip to report, each with its turn.
    open: Vec<(usize, Receipt)>,
}

impl Param {
    /// Queues a new value of the same shape, dtype and device. See [`update_all`](Self::update_all).
    ///
    /// It also repairs a parameter whose own value has failed.
    #[track_caller]
    pub fn set(&self, value: &Tensor) -> Result<()> {
        serve("Param::set", &[value], || Self::update_all(&[(self, value)]))
    }

    /// Queues new values for several parameters, on any devices: all of them change, or none. On `Err`
    /// nothing was changed.
    ///
    /// If a value turns out to have failed, the update is skipped and every parameter keeps its old value.
    /// The update after the next of any of them returns the cause, so like an optimizer's step it waits
    /// for the one before the last. A save of them or this thread's [`Device::synchronize`] returns it
    /// sooner, and if nothing does, it is printed when the program exits.
    ///
    /// An update of buffers alone, such as running statistics, neither waits nor fails for an earlier one.
    /// Under a [`Permit`](crate::Permit) no update waits, and a later one reports what is not known yet.
    #[track_caller]
    pub fn update_all(updates: &[(&Self, &Tensor)]) -> Result<()> {
        Self::update(updates, None)
    }

    /// [`update_all`](Self::update_all), unless `condition`, a single `bool`, turns out to be false.
    #[track_caller]
    pub fn update_all_if(condition: &Tensor, updates: &[(&Self, &Tensor)]) -> Result<()> {
        Self::update(updates, Some(condition))
    }

    #[track_caller]
    fn update(updates: &[(&Self, &Tensor)], condition: Option<&Tensor>) -> Result<()> {
        let inputs: Vec<&Tensor> = updates.iter().map(|update| update.1).chain(condition).collect();
        serve("Param::update_all", &inputs, || {
            let changes = updates.iter().map(|(param, value)| param.replacement(value));
            let changes = changes.collect::<Result<Vec<_>>>()?;
            // The first run of a checkpointed function has made this change already.
            if is_replaying() {
                return Ok(());
            }
            let params = || updates.iter().map(|update| update.0);
            Self::take_turn(params())?;
            Self::commit_and_file(changes, condition)?;
            let is_in_pass = Replica::current().is_some();
            Self::note_write(params().filter(|param| !(is_in_pass && param.is_buffer())));
            Ok(())
        })
    }

    /// The change that sets it to `value`.
    pub(crate) fn replacement(&self, value: &Tensor) -> Result<Change> {
        let (value, dtype) = (value.valid()?.value(), self.spec().dtype);
        if let Some(format) = self.format().filter(|_| value.dtype() != dtype) {
            cantus_runtime::bail!(
                DType,
                "it is quantised, so its new value must be blocks of {format}"
            );
        }
        self.spec().check("the new value", &value)?;
        let program =
            Expr::lower(&[(&Expr::variable(0), dtype)], &[Binding::Input(1, dtype)], dtype)?;
        // Many replacements may wait for one commit, and a device has room only for their shards.
        let operand = match self.partition() {
            Some(partition) => partition.scatter(value.array()?)?,
            None => value.array()?.clone(),
        };
        Ok(Change {
            program: program.into(),
            cells: vec![self.clone()],
            operands: vec![operand],
            writes_copy: false,
        })
    }

    /// Begins an update of `params`, and fails if one that is due was skipped and nobody has been told.
    pub(crate) fn take_turn<'a>(params: impl Iterator<Item = &'a Self>) -> Result<()> {
        let mut due: Vec<Receipt> = Vec::new();
        for param in params.filter(|param| !param.is_buffer()) {
            let mut history = param.0.history.lock();
            history.turns += 1;
            history.open.retain(|(_, receipt)| !receipt.is_settled());
            let old = history.open.iter().filter(|(turn, _)| turn + UPDATES_AHEAD <= history.turns);
            due.extend(old.map(|(_, receipt)| receipt.clone()));
        }
        due.dedup();
        due.retain(|receipt| may_wait_for_room() || receipt.verdict().outcome().is_some());
        due.iter().try_for_each(Receipt::report)
    }

    /// [`commit`](Self::commit), with a receipt that sees to it that a skip is reported.
    pub(crate) fn commit_and_file(
        changes: Vec<Change>,
        condition: Option<&Tensor>,
    ) -> Result<Receipt> {
        let cells = cells_of(&changes);
        let receipt = Receipt::file(Self::commit(changes, condition)?, &cells);
        // A step of several ranks is reported by the optimizer, on all of them at the same point.
        let owners = cells.iter().filter(|cell| !cell.is_buffer());
        for cell in owners.filter(|_| !receipt.verdict().spans_ranks()) {
            let mut history = cell.0.history.lock();
            let turn = history.turns;
            history.open.push((turn, receipt.clone()));
        }
        Ok(receipt)
    }

    /// Makes `changes` or none of them, and waits to say which. Earlier updates do not concern it.
    pub(crate) fn commit_and_wait(changes: Vec<Change>) -> Result<()> {
        let cells = cells_of(&changes);
        Self::commit(changes, None)?.wait()?;
        Self::note_write(cells.iter());
        Ok(())
    }

    /// Moves the cells' handles into one commit, under all their locks.
    pub(crate) fn commit(changes: Vec<Change>, condition: Option<&Tensor>) -> Result<Verdict> {
        let condition = condition.map(|flag| flag.valid()?.value().array().cloned()).transpose()?;
        let cells = cells_of(&changes);
        ensure!(
            cells.iter().all(|cell| cell.group().is_none()) || Replica::current().is_none(),
            Argument,
            "the replicas share a sharded parameter, so each would write it; write it between passes"
        );
        let (condition, mut numbers) =
            (condition.map(Array::made).transpose()?, Numbers::default());
        let operands = changes.iter().map(|change| change.operands_by_shard(&mut numbers));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        // Waiting for room under the locks would hold up every reader, and a kernel may be one.
        let mut devices = Vec::new();
        for device in cells.iter().flat_map(Self::devices_written) {
            devices.extend((!devices.contains(&device)).then_some(device));
        }
        devices.iter().for_each(|device| device.0.wait_for_room());
        // Locking in one order keeps two threads' commits from deadlocking.
        let mut order: Vec<usize> = (0..cells.len()).collect();
        sort_by_key(&mut order, |&position| cells[position].id());
        let distinct = order.windows(2).all(|pair| cells[pair[0]].id() != cells[pair[1]].id());
        ensure!(distinct, Argument, "a parameter is updated twice at once");
        let mut guards: Vec<_> =
            order.into_iter().map(|at| (at, cells[at].0.array.lock())).collect();
        sort_by_key(&mut guards, |(position, _)| *position);
        let copy_of = |change: &Change| {
            let casts = change.cells[0].0.casts.lock().clone();
            casts.filter(|_| change.writes_copy)?.take_used()
        };
        let mut copies = Vec::from_iter(changes.iter().map(copy_of));
        cells.iter().for_each(|cell| drop(cell.0.casts.lock().take()));
        let mut longer = HashMap::new();
        let program_of =
            |(Change { program, cells, operands, .. }, copy): (&Change, &Option<Array>)| {
                let Some(copy) = copy else { return Ok(program.clone()) };
                Ok(match longer.entry((Arc::as_ptr(program), copy.dtype())) {
                    Occupied(known) => Arc::clone(known.get()),
                    Vacant(unknown) => unknown
                        .insert(with_copy(program, operands.len(), cells[0].dtype(), copy.dtype())?)
                        .clone(),
                })
            };
        let programs = changes.iter().zip(&copies).map(program_of).collect::<Result<Vec<_>>>()?;
        let verdict =
            with_shards(guards.iter_mut().map(|(_, guard)| &mut **guard).collect(), |states| {
                let (mut states, mut updates) = (states.into_iter(), Vec::new());
                for ((change, copy), (program, operands)) in
                    changes.iter().zip(&mut copies).zip(programs.into_iter().zip(operands))
                {
                    let mut own = Vec::from_iter(
                        states.by_ref().take(change.cells.len()).map(<[Array]>::iter_mut),
                    );
                    let mut copy = copy.as_mut();
                    for operands in operands {
                        let states =
                            own.iter_mut().filter_map(Iterator::next).chain(copy.take()).collect();
                        updates.push(Update { program: program.clone(), states, operands });
                    }
                }
                without_blocking(|| commit(updates, condition.as_ref()))
            })?;
        if !verdict.spans_ranks() {
            let partitions =
                cells.iter().filter_map(Self::partition).filter(|own| own.spans_ranks());
            partitions.for_each(|own| own.writes.note(&verdict));
        }
        let mut first = 0;
        for (change, copy) in changes.iter().zip(copies) {
            if let Some(copy) = copy {
                change.cells[0]
                    .0
                    .casts
                    .lock()
                    .insert(SharedCasts::of(&guards[first].1))
                    .adopt(copy);
            }
            first += change.cells.len();
        }
        Ok(verdict)
    }

    /// Lets state that starts at zero start again, if it could not be allocated.
    pub(crate) fn zero_if_failed(&self) {
        self.devices_written().for_each(|device| device.0.wait_for_room());
        with_shards(vec![&mut *self.lock_for_writing()], |states| {
            without_blocking(|| states.into_iter().flatten().for_each(Array::zero_if_failed));
        });
    }

    fn devices_written(&self) -> impl Iterator<Item = Device> {
        let shards = self.partition().into_iter().flat_map(|partition| partition.devices());
        [self.device()].into_iter().chain(shards.cloned())
    }

    pub(crate) fn version(&self) -> Version {
        *self.0.version.lock()
    }

    /// Notes one write of `params` that their replicas may not have had.
    pub(crate) fn note_write<'a>(params: impl Iterator<Item = &'a Self> + Clone) {
        static WRITES: AtomicU64 = AtomicU64::new(1);
        let (write, mut replicas) = (WRITES.fetch_add(1, Ordering::Relaxed), HashMap::new());
        params.clone().for_each(|param| *replicas.entry(param.origin()).or_insert(0) += 1);
        for param in params {
            let mut version = param.0.version.lock();
            version.last_write = write;
            version.was_joint = replicas[&param.origin()] > 1;
        }
    }

    /// Notes a step that all its replicas in this process have taken alike.
    pub(crate) fn note_shared_step(&self, digest: u64) {
        self.partition().inspect(|own| own.writes.note_step(digest));
        let mut version = self.0.version.lock();
        (version.shared_steps, version.step_digest) = (version.shared_steps + 1, digest);
    }
}

/// Lets `write` replace the handles that make up each of `arrays`: its shards, or else itself.
fn with_shards<T>(mut arrays: Vec<&mut Array>, write: impl FnOnce(Vec<&mut [Array]>) -> T) -> T {
    let open = |array: &mut &mut Array| {
        let sharded = Sharded::of(array)?;
        Some((sharded.partition.clone(), sharded.take_shards(array)))
    };
    let mut opened = Vec::from_iter(arrays.iter_mut().map(open));
    let handles = arrays.iter_mut().zip(&mut opened).map(|(array, opened)| match opened {
        Some((_, shards)) => &mut shards[..],
        None => std::slice::from_mut(&mut **array),
    });
    let written = write(handles.collect());
    for (array, (partition, shards)) in
        arrays.into_iter().zip(opened).filter_map(|(array, own)| Some((array, own?)))
    {
        *array = partition.whole(shards, array.dtype());
    }
    written
}

/// An update's `program` with one more state, which gets the first one's new value, cast `from` its dtype.
fn with_copy(program: &Program, operands: usize, from: DType, to: DType) -> Result<Arc<Program>> {
    let (mut longer, states) = (Program::default(), program.results().len() as u8);
    let inputs =
        Vec::from_iter((0..states).chain(states + 1..=states + operands as u8).map(Arg::Input));
    let results = longer.append(program, &inputs)?;
    let copy = longer.push(ScalarOp::Cast(to), from, [results[0]; 3])?;
    results.into_iter().chain([copy]).for_each(|result| longer.push_result(result));
    Ok(longer.into())
}

fn cells_of(changes: &[Change]) -> Vec<Param> {
    changes.iter().flat_map(|change| &change.cells).cloned().collect()
}
