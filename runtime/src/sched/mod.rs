//! The scheduler: slots, mailboxes, the dependency tracker, the actor's loop and its memory pool.
//!
//! It is generic over jobs and buffers, has no statics, and takes all synchronisation from
//! `crate::sync`, so that the loom models can include these very files.

mod actor;
mod hold;
mod mailbox;
mod pool;
mod sequence;
mod signal;
mod slot;
mod tracker;

pub use actor::{Job, Worker, run_actor};
pub use hold::Hold;
pub use mailbox::{Load, Mailbox};
pub use pool::{ALIGNMENT, Memory, MemoryStats, Pool};
pub use sequence::run_in_order;
pub use slot::{Failure, Promise, Slot};
