//! The gathers and reduce-scatters of one pass over a sharded model.
//!
//! In one process a member fetches the shards that it needs by itself. Ranks must make the same collectives, though
//! they may read other parameters, have other numbers of micro-batches, or fail. So they go in rounds: each says
//! what it needs, and all make the collectives that any has asked for. A rank that is done goes on serving the
//! others until all are.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cantus_autograd::{Spec, Value};
use cantus_runtime::{Array, ensure, may_wait_for_room, sort_by};
use parking_lot::Mutex;

use super::window::{Pace, Read, Window};
use super::writes::MIXED;
use super::{Group, Sharded, Sharding, as_collective};
use crate::{DType, Param, Result, Tensor};

/// Gradients that are summed apart, since their factor is known only after the last forward pass.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Account {
    /// Those that have their factor.
    Final,
    /// Those of earlier micro-batches.
    Earlier,
    /// Those of one of their mean class losses.
    Mean((u64, u64)),
}

/// Where the gradients of a reverse pass go.
pub(crate) struct Sink<'a> {
    pub session: &'a Session,
    pub account: Account,
    /// On each member's device, the estimate that this rank has divided them by. Other ranks may have another, so it
    /// is multiplied back. The final account has none.
    pub divisors: &'a [Tensor],
}

/// A collective, as a rank asks for it: its kind, two words of details, and the parameter's position.
type Request = [u64; 4];

const GATHER: u64 = 0;

const SIGNATURE: &str = " of a sharded model";

fn gather_request((at, dtype): Read) -> Request {
    let number = DType::ALL.iter().position(|&own| own == dtype).unwrap_or_default();
    [GATHER, number as u64, 0, at as u64]
}

impl Account {
    fn request(self, at: usize) -> Request {
        match self {
            Self::Final => [1, 0, 0, at as u64],
            Self::Earlier => [2, 0, 0, at as u64],
            Self::Mean((site, repeat)) => [3, site, repeat, at as u64],
        }
    }

    fn of(request: Request) -> Self {
        match request {
            [1, ..] => Self::Final,
            [2, ..] => Self::Earlier,
            [_, site, repeat, _] => Self::Mean((site, repeat)),
        }
    }

    /// Sums that have not been divided yet could overflow a half type.
    fn dtype(self, own: DType) -> DType {
        if self == Self::Final { own } else { own.widened() }
    }
}

#[derive(Default)]
struct Sums {
    /// By account and position, the shards of the sums so far.
    shards: BTreeMap<Account, BTreeMap<usize, Vec<Value>>>,
    /// Whole ones that go with the next round.
    unsent: BTreeMap<Request, Value>,
}

impl Sums {
    fn add(&mut self, account: Account, at: usize, mut shards: Vec<Value>) -> Result<()> {
        let sums = self.shards.entry(account).or_default();
        if let Some(earlier) = sums.remove(&at) {
            let add = |(sum, shard): (Value, Value)| (Tensor::of(sum) + Tensor::of(shard)).0;
            shards = earlier.into_iter().zip(shards).map(add).collect::<Result<_>>()?;
        }
        sums.insert(at, shards);
        Ok(())
    }
}

pub(crate) struct Session {
    group: Arc<Group>,
    name: &'static str,
    /// The model's sharded cells as they were at the start, parameters first, and their positions by address.
    values: Vec<Arc<Sharded>>,
    positions: HashMap<usize, usize>,
    windows: Vec<Mutex<Window>>,
    /// Its lock also gives one thread at a time the rounds.
    gradients: Mutex<Sums>,
    /// That of the reduce-scatters, where no gathers hold the reverse pass back.
    pace: Pace,
}

impl Session {
    /// Begins the pass `name` over a model with these parameters, and then buffers.
    pub fn open(group: &Arc<Group>, name: &'static str, cells: &[Param]) -> Result<Arc<Self>> {
        let mut values = Vec::new();
        for cell in cells {
            let value = Sharded::of(&cell.array()).filter(|_| cell.is_sharded_over(group));
            ensure!(
                value.is_some() || cell.is_buffer(),
                Argument,
                "the sharded parameters were replaced; move or cast a module before wrapping it"
            );
            values.extend(value);
        }
        if group.spans_ranks() {
            let own = values.iter().flat_map(|value| value.partition.writes.take()).collect();
            let notes = group.world.share(name, SIGNATURE, Ok(own)).map_err(as_collective)?;
            let agrees = |(at, value): (usize, &Arc<Sharded>)| {
                value.partition.writes.agree(
                    notes
                        .iter()
                        .map(|note| note.as_chunks().0.get(at).copied().unwrap_or_default()),
                )
            };
            ensure!(
                values.iter().enumerate().filter(|&own| !agrees(own)).count() == 0,
                Argument,
                "{MIXED}"
            );
        }
        let window = |member| {
            Window::new(group.history.lock().get(&(name, member)).cloned().unwrap_or_default())
        };
        let session = Arc::new(Self {
            group: group.clone(),
            name,
            positions: values.iter().map(|value| Arc::as_ptr(value).addr()).zip(0..).collect(),
            values,
            windows: (0..group.devices.len()).map(window).map(Mutex::new).collect(),
            gradients: Mutex::default(),
            pace: Pace::default(),
        });
        // Passes that several threads make at once share the windows of the first.
        let mut current = group.session.lock();
        if current.strong_count() == 0 {
            *current = Arc::downgrade(&session);
        }
        drop(current);
        Ok(session)
    }

    /// The whole of `value` for `member`, if it is a current value of the model's.
    pub(super) fn read(
        &self,
        value: &Arc<Sharded>,
        member: usize,
        dtype: DType,
    ) -> Option<Result<Array>> {
        let at = *self.positions.get(&Arc::as_ptr(value).addr())?;
        // A window's holder may be waiting for a kernel, and that for a rayon pool.
        let may_wait = may_wait_for_room() && rayon_core::current_thread_index().is_none();
        (self.group.spans_ranks() || may_wait).then(|| self.fetch(member, (at, dtype)))
    }

    fn fetch(&self, member: usize, read: Read) -> Result<Array> {
        let (group, mut window) = (&self.group, self.windows[member].lock());
        let wanted = window.visit(read, self.values[read.0].bytes(), group.unit_bytes());
        let (mut missing, turn) = (Vec::new(), group.spans_ranks().then(|| self.gradients.lock()));
        for read @ (at, dtype) in wanted {
            match self.values[at].kept(member, dtype) {
                Some(kept) => drop(window.held.insert(read, kept)),
                None => missing.push(read),
            }
        }
        if !missing.is_empty() {
            if group.sharding == Sharding::Parameters {
                let bytes = missing.iter().map(|read| self.values[read.0].bytes()).sum();
                group.paces[member].admit(
                    &group.devices[member..=member],
                    bytes,
                    group.unit_bytes(),
                );
            }
            let wholes = match turn {
                Some(mut gradients) => {
                    self.round(&mut gradients, Some((member, &missing)), false)?.0
                }
                None => {
                    let gather = |&read: &Read| {
                        Ok((read, self.values[read.0].gather_to_keep(member, read.1)?))
                    };
                    missing.iter().map(gather).collect::<Result<_>>()?
                }
            };
            window.held.extend(wholes);
        }
        Ok(window.held[&read].clone())
    }

    /// Sends the gradients that are waiting, and serves the other ranks until all have called this.
    pub fn finish_phase(&self) -> Result<()> {
        while self.group.spans_ranks() && !self.round(&mut self.gradients.lock(), None, true)?.1 {}
        Ok(())
    }

    /// Makes the collectives that any rank asks for. Returns what a member has asked for, and whether all ranks
    /// are done.
    fn round(
        &self,
        gradients: &mut Sums,
        asked: Option<(usize, &[Read])>,
        is_done: bool,
    ) -> Result<(Vec<(Read, Array)>, bool)> {
        let ((member, reads), mut unsent) =
            (asked.unwrap_or_default(), std::mem::take(&mut gradients.unsent));
        let own = reads.iter().copied().map(gather_request).chain(unsent.keys().copied());
        let note = [is_done.into()].into_iter().chain(own.flatten()).collect();
        let notes =
            self.group.world.share(self.name, SIGNATURE, Ok(note)).map_err(as_collective)?;
        let mut wholes = Vec::new();
        let mut requests = Vec::<Request>::from_iter(
            notes.iter().flat_map(|note| note[1..].as_chunks().0).copied(),
        );
        // Gathers sort first. They need not wait for the device, as a reduce-scatter does.
        sort_by(&mut requests, Ord::cmp);
        requests.dedup();
        for request in requests {
            let (at, value) = (request[3] as usize, &self.values[request[3] as usize]);
            if request[0] == GATHER {
                let read = (at, DType::ALL[request[1] as usize]);
                let whole = value.gather_to_keep(member, read.1)?;
                wholes.extend(reads.contains(&read).then_some((read, whole)));
                continue;
            }
            let (account, device) = (Account::of(request), self.group.devices[0].0);
            let spec = Spec {
                shape: value.partition.shape.clone(),
                dtype: account.dtype(value.dtype),
                device,
            };
            let whole = unsent.remove(&request).map_or_else(|| Value::zeros(&spec), Ok);
            gradients.add(account, at, self.group.sum_of_ranks(whole)?)?;
        }
        Ok((wholes, notes.iter().all(|note| note[0] == 1)))
    }

    /// The accounts that have gradients, which are the same on all ranks at the end of a phase.
    pub fn accounts(&self) -> Vec<Account> {
        self.gradients.lock().shards.keys().copied().collect()
    }

    /// Moves the gradients of `account` to the final one, times `factor`, a single number on any device.
    pub fn settle(&self, account: Account, factor: &Tensor) -> Result<()> {
        let factors = Vec::from_iter(self.group.devices.iter().map(|device| factor.to(device)));
        let mut gradients = self.gradients.lock();
        for (at, shards) in gradients.shards.remove(&account).unwrap_or_default() {
            let shards =
                shards.into_iter().zip(&factors).map(|(shard, factor)| times(shard, factor));
            gradients.add(Account::Final, at, shards.collect::<Result<_>>()?)?;
        }
        Ok(())
    }

    /// Each parameter's position and gradient. `zeros` has a number for each member to add, if it may have failed.
    pub fn take_gradients(&self, zeros: &[Option<Tensor>]) -> Result<Vec<(usize, Tensor)>> {
        let sums = self.gradients.lock().shards.remove(&Account::Final).unwrap_or_default();
        let gradient = |(at, shards): (usize, Vec<Value>)| {
            let Sharded { partition, dtype, .. } = &*self.values[at];
            let finish = |(shard, zero): (Value, &Option<Tensor>)| {
                zero.iter().fold(Tensor::of(shard), |shard, zero| shard + zero).cast(*dtype).0
            };
            let shards = shards.into_iter().zip(zeros).map(finish).collect::<Result<_>>()?;
            Ok((at, Tensor::of(partition.beside("gradient").assemble(shards)?)))
        };
        sums.into_iter().map(gradient).collect()
    }
}

impl Sink<'_> {
    /// Takes the whole gradients that the members have found of the parameter at `at`, of which there is at least one.
    pub fn reduce(&self, at: usize, wholes: Vec<Option<Value>>) -> Result<()> {
        let Self { session: Session { group, values, gradients, pace, .. }, account, .. } = *self;
        let (value, mut gradients) = (&values[at], gradients.lock());
        let restored = |(member, sum): (usize, Value)| match self.divisors.get(member) {
            Some(divisor) => times(sum, divisor),
            None => Ok(sum),
        };
        if !group.spans_ranks() {
            let shards = group.sum_of_members(
                wholes,
                value.partition.shape.iter().product(),
                value.dtype,
            )?;
            gradients.add(
                account,
                at,
                shards.into_iter().enumerate().map(restored).collect::<Result<_>>()?,
            )?;
            if group.sharding == Sharding::Optimizer {
                pace.admit(&group.devices, value.bytes(), 4 * group.unit_bytes());
            }
            return Ok(());
        }
        // A round waits for the collectives of the one before it. So gradients go with the next gather if they can,
        // which leaves the device a unit's work meanwhile.
        let waiting: usize =
            gradients.unsent.keys().map(|request| values[request[3] as usize].bytes()).sum();
        if waiting >= group.unit_bytes().max(1) {
            self.session.round(&mut gradients, None, false)?;
        }
        let mut sum = restored((
            0,
            Value::sum_on(group.devices[0].0, wholes.into_iter().flatten().collect())?,
        ))?;
        if let Some(earlier) = gradients.unsent.remove(&account.request(at)) {
            sum = earlier.plus(sum)?;
        }
        gradients.unsent.insert(account.request(at), sum);
        Ok(())
    }
}

/// `x`, widened, times a single number on its device.
fn times(x: Value, factor: &Tensor) -> Result<Value> {
    let dtype = x.dtype().widened();
    (Tensor::of(x).cast(dtype) * factor.cast(dtype)).0
}

impl Drop for Session {
    fn drop(&mut self) {
        // CPU devices of one process gather on their own queues, where a prefetch would only take memory.
        if self.group.spans_ranks() || !self.group.devices.iter().all(|device| device.0.is_host()) {
            for (member, window) in self.windows.iter_mut().map(Mutex::get_mut).enumerate() {
                if !window.units.is_empty() {
                    self.group
                        .history
                        .lock()
                        .insert((self.name, member), std::mem::take(&mut window.units));
                }
            }
        }
    }
}
