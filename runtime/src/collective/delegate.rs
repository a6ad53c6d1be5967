//! A bound on the time of library calls that cannot be interrupted.
//!
//! They run on a thread of their own, one at a time. When one takes too long its caller gives up, and
//! the call keeps whatever it owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use parking_lot::Mutex;

use crate::{Result, bail, ensure};

/// Long enough for one rank to evaluate or save while the others wait.
static TIMEOUT: Mutex<Duration> = Mutex::new(Duration::from_secs(600));

/// How long a collective waits for the other members of its group.
pub fn timeout() -> Duration {
    *TIMEOUT.lock()
}

/// Sets [`timeout`] for collectives that have not begun.
pub fn set_timeout(limit: Duration) {
    *TIMEOUT.lock() = limit;
}

/// The thread that makes all calls of one library.
pub struct Delegate {
    library: &'static str,
    calls: Sender<Box<dyn FnOnce() + Send>>,
    stuck: Arc<AtomicBool>,
}

impl Delegate {
    /// Starts the thread. If that fails, so does every call.
    pub fn start(library: &'static str) -> Self {
        let (calls, queue) = channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new().name(format!("cantus {library}"));
        let stuck = Arc::new(AtomicBool::new(false));
        let given_up = stuck.clone();
        // A call whose caller has given up must not begin: what it works on may have been aborted.
        let wanted = queue.into_iter().filter(move |_| !given_up.load(Ordering::Relaxed));
        let _ = thread.spawn(move || wanted.for_each(|call| call()));
        Self { library, calls, stuck }
    }

    /// Runs `call`, and waits for it for at most `limit`. Once a call has run out of time, all fail.
    pub fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let library = self.library;
        ensure!(!self.is_stuck(), Collective, "an earlier call of {library} has not returned");
        let (reply, outcome) = channel();
        let _ = self.calls.send(Box::new(move || drop(reply.send(call()))));
        match outcome.recv_timeout(limit) {
            Ok(result) => result,
            Err(RecvTimeoutError::Disconnected) if !self.is_stuck() => {
                bail!(Collective, "the thread of {library} has died")
            }
            Err(_) => {
                self.stuck.store(true, Ordering::Relaxed);
                bail!(
                    Collective,
                    "{library} did not finish within {limit:?}: a member of the group has stalled or \
                     died; if it is only slow, raise CANTUS_TIMEOUT"
                )
            }
        }
    }

    /// Whether a call has run out of time.
    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_was_given_up_in_the_queue_never_begins() {
        let delegate = Delegate::start("a library");
        let ((began, has_begun), (release, released)) = (channel(), channel::<()>());
        let (ran, has_run) = channel();
        let hang = move || {
            began.send(()).unwrap();
            Ok(released.recv())
        };
        std::thread::scope(|scope| {
            scope.spawn(|| delegate.run(Duration::from_secs(60), hang));
            has_begun.recv().unwrap();
            assert!(delegate.run(Duration::ZERO, move || Ok(ran.send(()))).is_err());
            drop(release);
        });
        assert!(has_run.recv().is_err());
    }
}
