//! Collectives between processes.
//!
//! Each is one job on one line, and begins with an exchange of [`Header`]s. If a rank has failed, that
//! collective fails on all and the next one can run. If the ranks are out of step or one does not
//! answer, nothing says any more what pairs with what, so all later collectives fail too.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::exchange::{self, Exchange, Memory, Part};
use super::header::{Header, check_paired};
use super::line::Line;
use super::{Kind, Library, PROVIDER, timeout};
use crate::sched::Promise;
use crate::trace::{self, Work};
use crate::{Array, Buffer, Call, DType, Device, Error, ErrorKind, Layout, Result, error, waiting};

/// Where a process stands among those that were started together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its number, from zero.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Its number among those on its machine.
    pub local_rank: usize,
}

/// A library that connects all ranks, and reads and writes host memory.
pub trait Transport: Library {
    /// The message of every rank. It waits for at most `limit`.
    fn gather(&self, message: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>>;

    /// Shuts the library down, together with the other ranks, unless a call is stuck in it.
    fn finish(&self);
}

/// The processes that were started together. There are at least two.
pub struct Ranks {
    place: Place,
    transport: Arc<dyn Transport>,
    line: Line,
    /// For each device that has tried to, the library that joins it to the other ranks' devices.
    direct: Mutex<HashMap<Device, Option<Arc<dyn Library>>>>,
    broken: OnceLock<Error>,
}

static RANKS: OnceLock<Ranks> = OnceLock::new();

thread_local! {
    static TOGETHER: Cell<bool> = const { Cell::new(false) };
}

impl Ranks {
    /// Those of this process, which has one transport for life.
    pub fn start(place: Place, transport: Arc<dyn Transport>) -> &'static Self {
        crate::note_new_library();
        let (direct, broken) = Default::default();
        RANKS.get_or_init(|| Self { place, transport, line: Line::start("ranks"), direct, broken })
    }

    /// Runs `body`, each of whose commits happens on all ranks or on none. All must make them.
    pub fn commit_together<T>(body: impl FnOnce() -> T) -> T {
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                TOGETHER.set(self.0);
            }
        }
        let _restore = Restore(TOGETHER.replace(true));
        body()
    }

    /// The ranks that a commit on this thread must agree with.
    pub(crate) fn agreeing() -> Option<&'static Self> {
        RANKS.get().filter(|_| TOGETHER.get())
    }

    /// Where this process stands.
    pub fn place(&self) -> Place {
        self.place
    }

    /// Queues a collective with one operand in each process.
    pub fn submit(&'static self, kind: Kind, operand: Array) -> Result<Array> {
        let device = operand.device();
        let known = self.direct.lock().get(&device).cloned();
        let direct = match known {
            Some(direct) => direct,
            None if device.is_host() || !device.has_data() => None,
            // This takes the collective's name, so that it pairs with a rank that has withdrawn.
            None => self.connect(kind.name(), device)?,
        };
        let (memory, route) = match direct {
            Some(_) => (Memory::Device, "between GPUs"),
            None => (Memory::Host, "in host memory"),
        };
        let root =
            if let Kind::Broadcast(root) = kind { format!(" from {root}") } else { "".into() };
        let signature = format!(" of {}{:?}{root} {route}", operand.dtype(), operand.shape());
        let part = Part::new(kind, (self.place.rank, self.place.size), operand, memory)
            .inspect_err(|error| self.withdraw(kind, error.clone()))?;
        let library = direct.unwrap_or_else(|| self.transport.clone());
        let library = Arc::new(Watched(self, library));
        let agree = move |number, status: Result<()>| {
            let status = status.map(|()| Vec::new());
            self.agree(Header { number, name: kind.name().into(), signature, status }).map(drop)
        };
        let result = exchange::post(&self.line, kind, vec![part], library, agree).remove(0);
        if memory == Memory::Host { exchange::from_host(result) } else { Ok(result) }
    }

    /// Takes this rank's turn in a collective that it has no operand for, and so fails it on all.
    pub fn withdraw(&'static self, kind: Kind, cause: Error) {
        self.line.post(Vec::new(), move |number, _| {
            let (name, signature) = (kind.name().into(), String::new());
            drop(self.agree(Header { number, name, signature, status: Err(cause) }));
        });
    }

    /// Waits for the `note` of every rank, which comes after all collectives queued so far. Fails on
    /// all ranks if one has no note, or their `name`s or `signature`s differ.
    pub fn share(
        &'static self,
        name: &str,
        signature: &str,
        note: Result<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>> {
        waiting::check_may_wait()?;
        let (name, signature) = (name.to_owned(), signature.to_owned());
        let (promise, notes) = Promise::new();
        self.line.post(Vec::new(), move |number, _| {
            promise.fill(self.agree(Header { number, name, signature, status: note }));
        });
        waiting::wait(&notes).cloned()
    }

    /// A verdict on `device` that is good if all `verdicts` are, on every rank.
    pub(crate) fn verdict(&'static self, verdicts: Vec<Array>, device: Device) -> Result<Array> {
        let (handle, output) = Array::promised(device, Layout::packed(&[0])?, DType::Bool);
        let call = Call::current_or("commit");
        self.line.post(verdicts, move |number, verdicts| {
            let open = trace::is_on()
                .then(|| Work::begin_collective("verdict", call, &verdicts, [&output]));
            let own = verdicts.iter().try_for_each(|verdict| verdict.operand().map(drop));
            let (name, signature) = (call.name.into(), String::new());
            let status = own.map(|()| Vec::new());
            let agreed = self.agree(Header { number, name, signature, status });
            if let Some(Some(open)) = open {
                open.end(None);
            }
            output.promise.fill(agreed.map(|_| Buffer::empty()));
        });
        Ok(handle)
    }

    /// Tries to join `device` directly to one device of each other rank, which all call this.
    pub fn connect(&'static self, name: &str, device: Device) -> Result<Option<Arc<dyn Library>>> {
        const UNABLE: u8 = 0;
        const ABLE: u8 = 1;
        const JOINED: u8 = 2;
        let (provider, known) = (PROVIDER.get(), self.direct.lock().get(&device).cloned());
        let ticket = provider.filter(|_| !matches!(known, Some(None)));
        let note = match ticket.and_then(|provider| provider.ticket(device, self.place)) {
            Some(ticket) => [vec![if known.is_some() { JOINED } else { ABLE }], ticket].concat(),
            None => vec![UNABLE],
        };
        let notes = self.share(name, " on a device that is new to the ranks", Ok(note))?;
        let state = notes.iter().filter_map(|note| note.first().copied()).min();
        let direct = match (state, provider) {
            (Some(JOINED), _) => known.flatten(),
            (Some(ABLE), Some(provider)) => {
                let joined = provider.join(device, self.place, &notes[0][1..]);
                let status = joined.as_ref().map(|_| Vec::new()).map_err(Error::clone);
                let agreed = self.share(name, " after a check of the group", status);
                self.check_unbroken()?;
                if let (Err(error), 0) = (&agreed, self.place.rank) {
                    eprintln!(
                        "cantus: warning: the ranks' GPUs will talk through the host: {error}"
                    );
                }
                agreed.and(joined).ok()
            }
            _ => None,
        };
        self.direct.lock().insert(device, direct.clone());
        Ok(direct)
    }

    fn agree(&self, own: Header) -> Result<Vec<Vec<u8>>> {
        let headers = self.pair(&own, timeout())?;
        let blame = |rank: usize, error: Error| error.prefixed(&format!("rank {rank}: "));
        // A rank's own error still knows its op and line.
        own.status.map_err(|error| blame(self.place.rank, error))?;
        let notes = headers.into_iter().enumerate();
        notes.map(|(rank, header)| header.status.map_err(|error| blame(rank, error))).collect()
    }

    fn pair(&self, own: &Header, limit: Duration) -> Result<Vec<Header>> {
        self.check_unbroken()?;
        let paired = self.transport.gather(own.encode(), limit).and_then(|messages| {
            let headers = messages.iter().map(|message| Header::decode(message));
            let headers = headers.collect::<Option<Vec<_>>>();
            let headers =
                headers.ok_or_else(|| error!(Collective, "a rank runs another program"))?;
            check_paired(&headers).map(|()| headers)
        });
        paired.map_err(|error| self.break_off(error))
    }

    fn check_unbroken(&self) -> Result<()> {
        self.broken.get().cloned().map_or(Ok(()), Err)
    }

    fn break_off(&self, cause: Error) -> Error {
        let prefix = format!("rank {} has lost the others: ", self.place.rank);
        self.broken.get_or_init(|| cause.with_kind(ErrorKind::Collective).prefixed(&prefix)).clone()
    }
}

/// A library whose failure ends all collectives, since other ranks may not have seen it.
struct Watched(&'static Ranks, Arc<dyn Library>);

impl Library for Watched {
    fn run(&self, exchange: Exchange) -> Result<Exchange> {
        self.1.run(exchange).map_err(|error| self.0.break_off(error))
    }
}

/// Runs the collectives that are still queued, since other ranks need them, and tells those ranks that
/// no more will come. The launcher ends all if one leaves early, so it then waits for them to exit.
pub(crate) fn leave_at_exit() {
    let Some(ranks) = RANKS.get() else { return };
    let (progress, stages) = channel();
    crate::without_blocking(|| {
        ranks.line.post(Vec::new(), move |number, _| {
            let _ = progress.send(());
            let (name, signature) = ("exit".into(), String::new());
            let farewell = Header { number, name, signature, status: Ok(Vec::new()) };
            drop(ranks.pair(&farewell, Duration::MAX));
            ranks.transport.finish();
        });
    });
    if stages.recv_timeout(timeout()).is_ok() {
        let _ = stages.recv();
    }
}
