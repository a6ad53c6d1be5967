//! Reports each skipped commit once, to whoever asks first: its maker, or a `synchronize`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::first_failure;
use crate::collective::Ranks;
use crate::{Array, DType, Device, Error, Result, waiting};

/// Whether a commit went through. A false condition is no failure.
#[derive(Clone)]
pub struct Verdict {
    pub(super) parts: Vec<Array>,
    pub(super) reported: Arc<AtomicBool>,
    /// Then it is reported even to one who knows. A step that reports does nothing, on all ranks alike.
    pub(super) spans_ranks: bool,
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

    pub(super) fn note(&self, error: &Error, reported: Arc<AtomicBool>) {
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
