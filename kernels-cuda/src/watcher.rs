//! The thread that waits for a device, so that its actor never does.
//!
//! It takes events in the order given, so whatever follows one event also follows all earlier ones,
//! on any stream. A host callback would need no thread, but never runs once a context is lost.

use std::sync::mpsc::{Sender, channel};

use cantus_runtime::{Error, Result, error};

use crate::driver::{Context, Event};

type Sequel = Box<dyn FnOnce(Result<()>) + Send>;

pub struct Watcher(Sender<(Result<Event>, Sequel)>);

impl Watcher {
    /// Starts the thread of the device `name`. It ends with the watcher.
    pub fn start(name: &str, context: Context) -> Result<Self> {
        let (sender, queue) = channel::<(Result<Event>, Sequel)>();
        let thread = std::thread::Builder::new().name(format!("watch {name}"));
        let name = name.to_owned();
        let watch = move || {
            let mut state = context.bind().map_err(|cause| lost(&name, &cause));
            for (event, sequel) in queue {
                if state.is_ok() {
                    state = event.and_then(|event| event.wait()).map_err(|c| lost(&name, &c));
                    if state.is_err() {
                        // If the context has survived, its copies must end before memory is freed.
                        let _ = context.synchronize();
                    }
                }
                sequel(state.clone());
            }
        };
        thread.spawn(watch).map_err(|cause| error!(Device, "cannot start a thread: {cause}"))?;
        Ok(Self(sender))
    }

    /// Calls `sequel` once `event` is reached, or with an error if the device is lost. An event that
    /// could not be recorded loses it, since nothing then says when its work has ended.
    pub fn after(&self, event: Result<Event>, sequel: impl FnOnce(Result<()>) + Send + 'static) {
        // If the thread has died, dropping the sequel fails whatever it was to signal.
        let _ = self.0.send((event, Box::new(sequel)));
    }

    /// Blocks until `event` is reached and all earlier sequels have run.
    pub fn wait(&self, event: Result<Event>) -> Result<()> {
        let (sender, outcome) = channel();
        self.after(event, move |state| drop(sender.send(state)));
        outcome.recv().unwrap_or_else(|_| Err(error!(Device, "the device's watcher has died")))
    }
}

fn lost(name: &str, cause: &Error) -> Error {
    error!(Device, "{name} is lost, with all its tensors, until the program restarts: {cause}")
}
