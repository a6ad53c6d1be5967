//! One entry of a trace.

use std::ops::Range;
use std::panic::Location;
use std::time::Duration;

use crate::DType;

/// What sort of work an [`Event`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// A kernel, which may be several ops that were fused.
    Op,
    /// A copy to or from a device.
    Transfer,
    /// A collective that NCCL or MPI has carried out.
    Collective,
    /// One of the two halves of a change to parameters or optimizer state.
    Commit,
    /// The moment at which an error arose or an update was skipped. What depends on it does not run.
    Failure,
}

/// Something that has happened during a trace. Times count from the start of the recording.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// What sort of work it is.
    pub kind: EventKind,
    /// The op that you called, or those that ran as one kernel, as in `linear + relu`.
    pub name: String,
    /// Whether it belongs to the backward pass of that op.
    pub backward: bool,
    /// What the device ran for it, as in `matmul + add + max`.
    pub primitive: String,
    /// Your line that called it, or the first of its ops.
    pub location: &'static Location<'static>,
    /// The name of its device, or `host` if it has no single one.
    pub device: &'static str,
    /// `compute`, `upload` or `download`; `callers` for a tiny op that ran on the calling thread;
    /// `communication`; `failures`; or `launches` for what a GPU's actor did without the GPU.
    pub stream: &'static str,
    /// When it ran. On a GPU this comes from the GPU's clock.
    pub time: Range<Duration>,
    /// When the host launched it, if it ran on a GPU.
    pub launch: Option<Range<Duration>>,
    /// The dtypes and shapes of its first eight inputs.
    pub inputs: Vec<(DType, Vec<usize>)>,
    /// The dtypes and shapes of its first eight outputs.
    pub outputs: Vec<(DType, Vec<usize>)>,
    /// The bytes that a transfer has moved, or that each member of a collective has got.
    pub bytes: Option<usize>,
    /// The device that a transfer has come from, or `host`.
    pub source: Option<&'static str>,
    /// The positions in the trace of the events that made its inputs: the latest 64 at most.
    pub needs: Vec<usize>,
    /// The bytes in use on its device afterwards.
    pub memory: Option<usize>,
    /// The message of a failure.
    pub error: Option<String>,
}

impl Event {
    /// How long it took.
    pub fn duration(&self) -> Duration {
        self.time.end.saturating_sub(self.time.start)
    }
}
