//! Failures that a device finds only after it has published an output.
//!
//! A buffer carries the checks that it depends on and that had not passed when it was made. Nothing
//! leaves a device, and no commit goes through, before those are resolved. Checks are looked at oldest
//! first, since a later one may have failed only because of an earlier one's bad output.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake, Waker};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::executor::job::BufferPromise;
use crate::sched::{Promise, Slot};
use crate::{Array, Buffer, Call, DType, Device, Error, Result, Shape, sort_by_key};

/// Whether the data of a launched op was good, which the device will say later.
pub struct Check(Arc<Slot<(), Error>>);

/// Resolves a [`Check`], from any thread.
pub struct CheckSignal(Promise<(), Error>);

impl Check {
    /// An unresolved check, and the means to resolve it.
    pub fn new() -> (Self, CheckSignal) {
        let (promise, slot) = Promise::new();
        (Self(slot), CheckSignal(promise))
    }
}

impl CheckSignal {
    /// An error fails the op's output and all that depends on it. The device stays usable.
    pub fn resolve(self, outcome: Result<()>) {
        self.0.fill(outcome);
    }
}

/// A check, with what is needed to blame its op.
struct Pending {
    check: Check,
    /// Greater than that of every check that the op depends on.
    serial: u64,
    call: Call,
    operands: SmallVec<[(DType, Shape); 3]>,
    device: Device,
    /// Made once, so that a trace shows one failure however many see it.
    blamed: OnceLock<Error>,
}

impl Pending {
    fn outcome(&self) -> Option<&Result<()>> {
        self.check.0.get()
    }

    fn blame(&self, error: &Error) -> Error {
        let operands = self.operands.iter().map(|(dtype, shape)| (*dtype, &shape[..], self.device));
        self.blamed
            .get_or_init(|| error.clone().during(self.call, operands, Some(self.device)))
            .clone()
    }
}

/// Distinct checks, oldest first. It is one word, which is null on a device that finishes at once.
#[derive(Clone, Default)]
pub(crate) struct Checks(Option<Arc<Vec<Arc<Pending>>>>);

impl Checks {
    /// Those of `inputs` that have not passed. Fails if the oldest of them is known to have failed.
    pub fn inherited<'a>(
        inputs: impl IntoIterator<Item = &'a Array, IntoIter: Clone>,
    ) -> Result<Self> {
        let buffers = inputs.into_iter().filter_map(|input| input.slot.get()?.as_ref().ok());
        Self::merged(buffers.map(|buffer| &buffer.checks))
    }

    /// One that has failed with `error`.
    pub fn failed(error: Error, call: Call, device: Device) -> Self {
        let mut checks = Self::default();
        checks.add(Check(Slot::filled(Err(error))), call, &[], device);
        checks
    }

    /// Those of one input, passed or not.
    pub fn of(input: &Array) -> Self {
        let buffer = input.slot.get().and_then(|result| result.as_ref().ok());
        buffer.map(|buffer| buffer.checks.clone()).unwrap_or_default()
    }

    /// As [`inherited`](Self::inherited), from the checks themselves.
    pub fn merged<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Result<Self> {
        let is_open = |pending: &&Arc<Pending>| !matches!(pending.outcome(), Some(Ok(())));
        let open = all.clone().flat_map(Self::list).filter(is_open);
        // Usually one of them has all that are open, and no others.
        let is_complete = |own: &&Self| {
            let has = |pending: &Arc<Pending>| {
                own.list().binary_search_by_key(&pending.serial, |known| known.serial).is_ok()
            };
            own.0.is_some() && own.list().iter().all(|own| is_open(&own)) && open.clone().all(has)
        };
        let checks = all
            .clone()
            .max_by_key(|own| own.list().len())
            .filter(is_complete)
            .cloned()
            .unwrap_or_else(|| {
                let mut open = Vec::from_iter(open.clone().cloned());
                sort_by_key(&mut open, |pending| pending.serial);
                open.dedup_by_key(|pending| pending.serial);
                Self((!open.is_empty()).then(|| Arc::new(open)))
            });
        checks.failure().map_or(Ok(checks), Err)
    }

    /// Adds the check of an op that has just been launched.
    pub fn add(&mut self, check: Check, call: Call, inputs: &[Array], device: Device) {
        // Relaxed: an op is launched after those that it depends on, and the counter only grows.
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let operands = inputs.iter().map(|input| (input.dtype(), input.shape().into())).collect();
        let pending =
            Arc::new(Pending { check, serial, call, operands, device, blamed: OnceLock::new() });
        Arc::make_mut(self.0.get_or_insert_default()).push(pending);
    }

    /// The error that these end in, if that is known.
    pub fn failure(&self) -> Option<Error> {
        for pending in self.list() {
            if let Err(error) = pending.outcome()? {
                return Some(pending.blame(error));
            }
        }
        None
    }

    /// Fills `promise` with `buffer` once all have passed, or with the first failure. Never waits: the
    /// thread that resolves the deciding check does it.
    pub fn then_publish(self, promise: BufferPromise, buffer: Buffer) {
        if self.0.is_none() {
            return promise.fill(Ok(buffer));
        }
        Arc::new(Withheld { checks: self, result: Mutex::new(Some((promise, buffer))) }).wake();
    }

    fn list(&self) -> &[Arc<Pending>] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// A result that watches one unresolved check at a time. Every slot is filled in the end, which
/// drops its wakers, so the cycle through the watched check does not last.
struct Withheld {
    checks: Checks,
    result: Mutex<Option<(BufferPromise, Buffer)>>,
}

impl Wake for Withheld {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(self.clone());
        for pending in self.checks.list() {
            match pending.check.0.poll(&waker) {
                Poll::Pending => return,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => break,
            }
        }
        let result = self.result.lock().take();
        if let Some((promise, buffer)) = result {
            promise.fill(self.checks.failure().map_or(Ok(buffer), Err));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    #[test]
    fn an_op_inherits_each_open_check_once_and_none_that_has_passed() {
        let (device, mut checks) = (Device::spawn_meta(), Checks::default());
        let [first, _second, third] = [(); 3].map(|()| {
            let (check, signal) = Check::new();
            checks.add(check, Call::current_or("op"), &[], device);
            signal
        });
        let (array, output) = Array::promised(device, Layout::packed(&[0]).unwrap(), DType::Bool);
        let mut buffer = Buffer::empty();
        buffer.checks = checks;
        output.promise.fill(Ok(buffer));
        let inherited = || Checks::inherited(&[array.clone(), array.clone()]).unwrap().list().len();
        assert_eq!(inherited(), 3);
        [first, third].into_iter().for_each(|signal| signal.resolve(Ok(())));
        assert_eq!(inherited(), 1);
    }
}
