//! Queues the two kernels of a [`Fused`] op, which unlike primitives have several outputs.

use smallvec::SmallVec;

use crate::job::{Job, Output, Task};
use crate::op::{Direction, Fused};
use crate::{Array, Arrays, Call, Result, ensure, waiting};

/// Whether a device runs both kernels of an op, given forward inputs that fit it. It is asked on the
/// caller's thread, and must answer by shapes and dtypes, the same way each time.
pub type Offer = dyn Fn(&Fused, &[Array]) -> bool + Send + Sync;

/// A kernel that is still to run.
pub(crate) struct Launch {
    pub op: Fused,
    pub direction: Direction,
    pub outputs: SmallVec<[Output; 3]>,
}

/// What the backward kernel needs of a forward pass: its inputs but for `dy`.
#[derive(Clone)]
pub struct Residuals(Arrays);

impl Fused {
    /// Whether the device of `inputs` has this fast path for them.
    pub fn is_offered(&self, inputs: &[Array]) -> bool {
        self.fits(inputs) && inputs[0].device().offers(self, inputs)
    }

    /// Queues the forward kernel, and returns `y`.
    pub fn forward(self, inputs: Arrays) -> Result<(Array, Residuals)> {
        ensure!(self.fits(&inputs), Argument, "these are not the inputs of `{}`", self.name());
        let mut kept = inputs.into_iter().map(|x| self.prepared(x)).collect::<Result<Arrays>>()?;
        let mut outputs = self.queue(Direction::Forward, kept.clone())?;
        let y = outputs.remove(0);
        match self {
            Self::Softmax { .. } => kept[0] = y.clone(),
            Self::Norm { has_weight, .. } => kept.truncate(1 + usize::from(has_weight)),
            Self::CrossEntropy { .. } => {}
            Self::Attention { .. } => kept.push(y.clone()),
        }
        kept.extend(outputs);
        Ok((y, Residuals(kept)))
    }

    /// Queues the backward kernel, and returns a gradient for each input that is not a label.
    pub fn backward(self, Residuals(mut inputs): Residuals, dy: Array) -> Result<Arrays> {
        let (x, stats) = (&inputs[0], &inputs[inputs.len() - 1]);
        let (shape, dtype) = match self {
            Self::Softmax { .. } | Self::Norm { .. } => (x.shape(), x.dtype()),
            Self::CrossEntropy { .. } => (inputs[1].shape(), stats.dtype()),
            Self::Attention { .. } => (inputs[3].shape(), x.dtype()),
        };
        dy.check_device(x.device())?;
        let fits = (dy.shape(), dy.dtype()) == (shape, dtype);
        ensure!(fits, Argument, "the cotangent of `{}` must be {dtype}{shape:?}", self.name());
        inputs.push(self.prepared(dy)?);
        self.queue(Direction::Backward, inputs)
    }

    fn prepared(&self, input: Array) -> Result<Array> {
        if self.takes(input.layout()) { Ok(input) } else { input.contiguous() }
    }

    fn queue(self, direction: Direction, inputs: Arrays) -> Result<Arrays> {
        let device = inputs[0].device();
        let promised = |(layout, dtype)| Array::promised(device, layout, dtype);
        let (handles, outputs): (Arrays, _) =
            self.outputs(direction, &inputs)?.into_iter().map(promised).unzip();
        let task = Task::Fused(Box::new(Launch { op: self, direction, outputs }));
        device.post(Job::new(task, inputs, Call::current_or(self.name())));
        waiting::finish_if_synchronous(&handles[0].slot);
        Ok(handles)
    }
}
