//! The one error type. It is cheap to clone, because every dependent of a failed op shares it.

pub mod call;

use std::fmt::{self, Write};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sched::Failure;
use crate::{Call, DType, Device, Outlined};

/// A result whose error is a Cantus [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or axes do not fit the op.
    Shape,
    /// The op does not take this dtype.
    DType,
    /// Devices were mixed in one op, or one is unknown, has no data or cannot do what was asked. The
    /// device goes on working.
    Device,
    /// A device has failed or stopped for good, and its tensors are gone. Restart from a checkpoint.
    DeviceLost,
    /// A group of GPUs or processes could not start or has broken up: a member has stalled or died, the
    /// ranks are out of step, or NCCL or MPI has failed. Restart from a checkpoint.
    ///
    /// A collective that fails because of its operand has that operand's kind instead.
    Collective,
    /// An index is out of range.
    Index,
    /// Some other argument or value is invalid.
    Argument,
    /// The device's memory limit was reached.
    OutOfMemory,
    /// A kernel panicked, or tried to wait for a tensor.
    Kernel,
    /// A derivative or transform cannot be computed.
    Autograd,
    /// A file could not be opened, read or written.
    Io,
    /// A file is damaged, or is not in a format that can be read.
    Format,
    /// A dataset panicked, or a worker of its loader could not start or has died.
    Dataset,
}

/// Why an op failed, with the op, its operands, its device and the line that called it.
///
/// It is cheap to clone. Match on its [`kind`](Self::kind): the text is for people, and may change.
#[derive(Clone)]
pub struct Error(Outlined<Arc<Details>>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    origin: Option<Origin>,
    /// Stays the same when the error is passed on with more detail.
    serial: u64,
}

#[derive(Clone)]
struct Origin {
    call: Call,
    operands: String,
}

impl Error {
    /// An error of your own, for a custom op or a failed tensor.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Self(Outlined::new(Arc::new(Details {
            kind,
            message: message.into(),
            origin: None,
            serial,
        })))
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the op that failed first.
    pub fn op(&self) -> Option<&'static str> {
        self.0.origin.as_ref().map(|origin| origin.call.name)
    }

    /// Where that op was called.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.origin.as_ref().map(|origin| origin.call.site)
    }

    /// Names the op that failed, unless the error comes from an earlier one.
    #[doc(hidden)]
    #[cold]
    pub fn during<'a>(
        mut self,
        call: Call,
        operands: impl IntoIterator<Item = (DType, &'a [usize], Device)>,
        device: Option<Device>,
    ) -> Self {
        if self.0.origin.is_some() {
            return self;
        }
        let mut operands: Vec<_> = operands.into_iter().collect();
        let device = device.or(operands.first().map(|operand| operand.2));
        let details = Arc::make_mut(&mut self.0);
        if let (Some(meaning), ErrorKind::Index) = (call.meaning, details.kind) {
            (details.kind, details.message) = (ErrorKind::Argument, (*meaning).to_owned());
            // These belong to the check, and the user never made them.
            operands.clear();
        }
        let mut text = String::new();
        for (position, (dtype, shape, home)) in operands.iter().enumerate().take(8) {
            let _ = write!(text, "{}{dtype}{shape:?}", if position == 0 { " of " } else { ", " });
            if Some(*home) != device {
                let _ = write!(text, " from {home}");
            }
        }
        if operands.len() > 8 {
            let _ = write!(text, " and {} more", operands.len() - 8);
        }
        if let Some(device) = device {
            let _ = write!(text, " on {device}");
        }
        details.origin = Some(Origin { call, operands: text });
        crate::trace::note_failure(&self, call, device);
        self
    }

    #[cold]
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// The same error, with `prefix` before its message. Its kind, op and line stay.
    #[must_use]
    pub fn prefixed(mut self, prefix: &str) -> Self {
        Arc::make_mut(&mut self.0).message.insert_str(0, prefix);
        self
    }
}

/// Whether both come from one failure, whatever has been added to them since. It is no method, since users
/// of `cantus` could call that.
pub fn have_one_cause(a: &Error, b: &Error) -> bool {
    a.0.serial == b.0.serial
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if let Some(Origin { call, operands }) = &self.0.origin {
            let pass = if call.backward { "the backward pass of " } else { "" };
            write!(f, " (in {pass}`{}`{operands}, at {})", call.name, call.site)?;
        }
        Ok(())
    }
}

// `main` and `unwrap` print this form, so it is meant for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// It has the kind [`ErrorKind::Io`], so that a dataset can read files with `?`.
impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, cause.to_string())
    }
}

impl Failure for Error {
    fn abandoned() -> Self {
        Self::new(ErrorKind::DeviceLost, "the device was stopped before this op finished")
    }
}

/// Builds an [`Error`] from a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`Error`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    }};
}
