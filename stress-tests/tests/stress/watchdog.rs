//! Turns a hang into a failure that says what was running.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

/// Enough for the double to compile a few dozen kernels on a busy machine.
const PATIENCE: Duration = Duration::from_secs(200);

/// Runs `body`, and names `what` if that panics. If it hangs, the process ends.
pub fn watch<T>(what: &str, body: impl FnOnce() -> T) -> T {
    struct Blame<'a>(&'a str);
    impl Drop for Blame<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("this failed: {}", self.0);
            }
        }
    }
    let (running, ended) = channel::<()>();
    std::thread::scope(|threads| {
        let _guards = (running, Blame(what));
        threads.spawn(move || {
            if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                eprintln!("this hangs: {what}");
                std::process::abort();
            }
        });
        body()
    })
}
