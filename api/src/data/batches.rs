//! One epoch's workers, and the iterator that collects from them.
//!
//! Batches are dealt to the workers in turn, and each has a bounded channel of its own. Reading those
//! in turn gives the batches in order, with nothing to sort and no worker far ahead.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};
use std::thread;

use cantus_runtime::{ensure, error};
use crossbeam_channel::{Receiver, bounded};
use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::loader::Cursor;
use super::order::Order;
use super::{Dataset, Loader, Position, Selection};
use crate::transform::{Tree, tensors_of};
use crate::{Device, Result};

/// Threads and channels are made at once, and running out of room for either aborts the process.
const MOST_WORKERS: usize = 1024;
const MOST_AHEAD: usize = 1024;

/// The indices that the workers hold are outside every memory limit.
const MOST_IN_HAND: usize = 1 << 25;

/// Runs the datasets of loaders that are iterated in rayon tasks. A dataset may use rayon too, and the
/// global pool's workers may all be waiting for batches.
static OWN_POOL: LazyLock<Result<ThreadPool>> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().thread_name(|i| format!("cantus-data-pool-{i}"));
    builder.build().map_err(|cause| error!(Dataset, "cannot start a worker: {cause}"))
});

/// The rest of an epoch, from [`Loader::batches`].
///
/// A batch whose dataset failed or panicked comes as an error and counts as handed out, so ranks stay
/// in step and the loop may go on. A dataset's own error keeps its kind, and a panic has the kind
/// [`Dataset`](crate::ErrorKind::Dataset). Dropping the iterator does not wait: each worker ends after
/// the batch that it is on.
#[must_use]
pub struct Batches<T> {
    /// The next batch comes from the first.
    workers: VecDeque<Receiver<Result<T>>>,
    left: usize,
    order: Order,
    cursor: Arc<Mutex<Cursor>>,
    turn: u64,
}

impl<T: Tree + Send + 'static> Batches<T> {
    pub(super) fn start<D: Dataset<Item = T>>(loader: &Loader<D>) -> Result<Self> {
        let (order, mut cursor) = (loader.order, loader.cursor.lock());
        let Position { epoch, batch: first } = cursor.next;
        let left = order.batches() - first;
        let count = loader.workers.min(left);
        let ahead = loader.prefetch.min(left);
        ensure!(
            count <= MOST_WORKERS,
            Argument,
            "{count} workers are over the limit of {MOST_WORKERS}"
        );
        ensure!(
            ahead <= MOST_AHEAD,
            Argument,
            "a prefetch of {ahead} is over the limit of {MOST_AHEAD}"
        );
        let each = order.batch_size.min(order.examples);
        ensure!(
            count * each <= MOST_IN_HAND,
            Argument,
            "{count} workers with {each} examples each are over the limit of {MOST_IN_HAND} in all"
        );
        let pool = rayon_core::current_thread_index().map(|_| OWN_POOL.as_ref());
        let pool = pool.transpose().map_err(Clone::clone)?;
        let spawn = |worker: usize| {
            // The batch in a worker's hands is one of those that it is ahead.
            let (sender, receiver) = bounded(ahead - 1);
            let (dataset, device) = (loader.dataset.clone(), loader.device.clone());
            let work = move || {
                for batch in (first + worker..order.batches()).step_by(count) {
                    let selection = order.select(Position { epoch, batch });
                    let fetch = || load(&*dataset, &selection, device.as_ref());
                    let loaded = pool
                        .map_or_else(fetch, |pool| pool.install(fetch))
                        .map_err(|e| e.prefixed(&format!("batch {batch} of epoch {epoch}: ")));
                    if sender.send(loaded).is_err() {
                        break;
                    }
                }
            };
            let started = thread::Builder::new().name(format!("cantus-data-{worker}")).spawn(work);
            started.map(|_| receiver).map_err(|e| error!(Dataset, "cannot start a worker: {e}"))
        };
        let workers = (0..count).map(spawn).collect::<Result<_>>()?;
        cursor.turn += 1;
        Ok(Self { workers, left, order, cursor: loader.cursor.clone(), turn: cursor.turn })
    }
}

fn load<D: Dataset>(
    dataset: &D,
    selection: &Selection,
    device: Option<&Device>,
) -> Result<D::Item> {
    let fetch = || {
        let mut batch = dataset.batch(selection)?;
        if let Some(device) = device {
            batch = batch.map_tensors(&mut |tensor| tensor.to(device));
        }
        tensors_of(&batch).iter().try_for_each(|tensor| tensor.valid().map(drop))?;
        Ok(batch)
    };
    catch_unwind(AssertUnwindSafe(fetch)).unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let text = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(error!(Dataset, "the dataset panicked: {text}"))
    })
}

impl<T> Iterator for Batches<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        self.left = self.left.checked_sub(1)?;
        let worker = self.workers.pop_front()?;
        let batch = worker.recv().unwrap_or_else(|_| Err(error!(Dataset, "a worker has died")));
        self.workers.push_back(worker);
        let mut cursor = self.cursor.lock();
        if cursor.turn != self.turn {
            (self.left, self.workers) = (0, VecDeque::new());
            let why = "the loader was moved, restored or iterated anew since these batches began";
            return Some(Err(error!(Argument, "{why}")));
        }
        let [whole, share] = self.order.places(cursor.next.batch);
        cursor.fraction = share.len() as f64 / whole.len() as f64;
        cursor.next = self.order.after(cursor.next);
        Some(batch)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left.min(1), Some(self.left))
    }
}

impl<T> fmt::Debug for Batches<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batches({} left)", self.left)
    }
}
