//! Collectives between distinct GPUs, by NCCL.
//!
//! One thread makes all calls, and waits for each collective to end before it starts the next. So no two
//! communicators ever compete for a GPU, which is how NCCL deadlocks.

mod clique;
mod library;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use cantus_runtime::collective::{Delegate, Exchange, Library, Place, Provider, timeout};
use cantus_runtime::{Device, Error, Result, error, note_new_library};
use parking_lot::Mutex;

use crate::driver::Context;
use crate::inventory::unless_missing;
use crate::link::Link;
use crate::open::gpu_of;
use clique::Clique;
pub use library::library;
use library::{Nccl, UniqueId};

/// The GPUs of one machine start well within this, or never do.
const LOCAL_START: Duration = Duration::from_secs(120);

static THREAD: LazyLock<Delegate> = LazyLock::new(|| Delegate::start("NCCL"));

/// NCCL, unless the GPUs must do without.
fn installed() -> Option<&'static Nccl> {
    unless_missing("GPUs exchange data without NCCL", library())
}

/// Makes NCCL groups for the runtime.
pub struct Groups;

impl Provider for Groups {
    fn group(&self, devices: &[Device]) -> Option<Arc<dyn Library>> {
        type Known = HashMap<Vec<i32>, Option<Arc<dyn Library>>>;
        static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
        let context = |&device: &Device| Some(gpu_of(device)?.context);
        let contexts: Vec<Context> = devices.iter().map(context).collect::<Option<_>>()?;
        let ordinals: Vec<i32> = contexts.iter().map(Context::ordinal).collect();
        if (1..ordinals.len()).any(|at| ordinals[..at].contains(&ordinals[at])) {
            return None;
        }
        let nccl = installed()?;
        let start = || {
            let group = check_links(&contexts).and_then(|()| {
                start(timeout().min(LOCAL_START), move || Clique::local(nccl, &contexts))
            });
            let warn = |cause: &Error| {
                eprintln!("cantus: warning: {devices:?} will use plain copies, not NCCL: {cause}");
            };
            group.inspect_err(warn).ok()
        };
        KNOWN.lock().entry(ordinals).or_insert_with(start).clone()
    }

    fn ticket(&self, device: Device, place: Place) -> Option<Vec<u8>> {
        let (context, nccl) = (gpu_of(device)?.context, installed()?);
        let make = move || {
            let mut id = UniqueId([0; 128]);
            context.bind()?;
            // SAFETY: it writes one identifier.
            nccl.check("start", unsafe { (nccl.unique_id)(&mut id) }).map(|()| id.0.to_vec())
        };
        let warn = |cause: &Error| {
            eprintln!("cantus: warning: the ranks' GPUs will talk through the host: {cause}");
        };
        if place.rank == 0 {
            THREAD.run(timeout(), make).inspect_err(warn).ok()
        } else {
            Some(Vec::new())
        }
    }

    fn join(&self, device: Device, place: Place, ticket: &[u8]) -> Result<Arc<dyn Library>> {
        let context =
            gpu_of(device).ok_or_else(|| error!(Device, "{device} is not a GPU"))?.context;
        let id =
            ticket.try_into().map_err(|_| error!(Collective, "rank 0 sent no NCCL identifier"))?;
        let nccl = library()?;
        // A rank that fails at once waits for the others to give up, and must not time out first.
        start(timeout() / 4, move || Clique::across(nccl, context, place, UniqueId(id)))
    }
}

/// NCCL uses peer access wherever the driver offers it.
fn check_links(contexts: &[Context]) -> Result<()> {
    for (at, &a) in contexts.iter().enumerate() {
        for &b in &contexts[..at] {
            if let Link::ThroughHost(cause) | Link::Broken(cause) = Link::between(a, b)? {
                return Err(cause);
            }
        }
    }
    Ok(())
}

fn start(
    limit: Duration,
    make: impl FnOnce() -> Result<Clique> + Send + 'static,
) -> Result<Arc<dyn Library>> {
    let clique = THREAD.run(limit, make);
    note_new_library();
    let group = Group { clique: Arc::new(clique?), failure: OnceLock::new() };
    let clique = group.clique.clone();
    THREAD.run(limit, move || clique.check()).inspect_err(|error| group.give_up(error))?;
    Ok(Arc::new(group))
}

struct Group {
    clique: Arc<Clique>,
    /// After an error a communicator can only be aborted.
    failure: OnceLock<Error>,
}

impl Library for Group {
    fn run(&self, exchange: Exchange) -> Result<Exchange> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let clique = self.clique.clone();
        let outcome = THREAD.run(timeout(), move || {
            let (kind, dtype, count) = (exchange.kind(), exchange.dtype(), exchange.count());
            // SAFETY: the exchange owns memory of those sizes, and is leaked after an error.
            match unsafe { clique.run(kind, dtype, count, exchange.ends()) } {
                Ok(()) => Ok(exchange),
                Err(error) => {
                    std::mem::forget(exchange);
                    Err(error)
                }
            }
        });
        outcome.inspect_err(|error| self.give_up(error))
    }
}

impl Group {
    fn give_up(&self, cause: &Error) {
        if self.failure.set(cause.clone()).is_ok() {
            let clique = self.clique.clone();
            // SAFETY: `failure` keeps later collectives away. It gets a thread since it may block too.
            let _ = std::thread::Builder::new().spawn(move || unsafe { clique.abort() });
        }
    }
}
