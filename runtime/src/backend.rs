//! What a device must provide.
//!
//! A back end may only launch work and finish it later, provided that it runs launches in order.
//! An output is published as soon as it is launched, since later launches on the device come after
//! it, and freed buffers are reused in that same order. Whatever leaves the device waits for a
//! [`Fence`]. Bad data that a kernel meets after `launch` has returned is reported by a [`Check`].

use std::sync::Arc;

use crate::op::{Direction, Fused, Program};
use crate::sched::{Promise, Slot};
use crate::trace::Timed;
use crate::{Allocator, Check, DType, Device, Epilogue, Error, Layout, Op, Result, bail};

/// A tensor as a kernel sees it. Only the runtime makes one, and every element that its layout
/// reaches lies in a live buffer.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(crate) address: usize,
    pub(crate) layout: &'a Layout,
    pub(crate) dtype: DType,
}

impl<'a> Operand<'a> {
    /// The start of its buffer, which the layout's offset counts from. On the host this is a pointer
    /// with exposed provenance, aligned for the dtype.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// Where its elements lie.
    #[inline]
    pub fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// The lengths of its axes.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.layout.shape()
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

/// The kernels of a device. It is made and used on the actor's thread alone. Arguments have passed
/// the runtime's checks, and a panic fails only the op at hand.
pub trait Backend {
    /// Computes `op` into `output`, which is packed and holds arbitrary bytes. It may be empty, but
    /// only for ops that must still check their indices or run the user's code.
    ///
    /// For `Map` any one input, and for `Place` and `Scatter` the base, may have been donated: it then
    /// has the output's address, layout and dtype. No other input overlaps the output.
    fn launch(
        &mut self,
        op: &Op,
        inputs: &[Operand<'_>],
        output: Operand<'_>,
        scratch: &'static Allocator,
    ) -> Result<()>;

    /// Writes result `i` of `program`, which cannot fail on its data, to packed output `i`. All operands
    /// have one non-empty shape. An output may be a donated input, as for `Map`. Only a device whose
    /// [`Tuning`](crate::Tuning) asks for chains gets any.
    fn launch_chain(
        &mut self,
        _program: &Program,
        _inputs: &[Operand<'_>],
        _outputs: &[Operand<'_>],
    ) -> Result<()> {
        bail!(Device, "this device does not fuse pointwise ops")
    }

    /// Launches a product or convolution, and then a chain that reads it. A host device can run the chain
    /// on each part of `output` as that is finished.
    fn launch_then(
        &mut self,
        op: &Op,
        inputs: &[Operand<'_>],
        output: Operand<'_>,
        chain: Epilogue<'_>,
        scratch: &'static Allocator,
    ) -> Result<()> {
        self.launch(op, inputs, output, scratch)?;
        self.launch_chain(chain.program, chain.inputs, chain.outputs)
    }

    /// Runs one kernel of an op that the device [offers](Device::offering). The outputs hold arbitrary
    /// bytes, and overlap nothing.
    fn launch_fused(
        &mut self,
        op: &Fused,
        _direction: Direction,
        _inputs: &[Operand<'_>],
        _outputs: &[Operand<'_>],
        _scratch: &'static Allocator,
    ) -> Result<()> {
        bail!(Device, "this device has no kernel for `{}`", op.name())
    }

    /// Hands over a check that the last launch left, until there is none. Each must be resolved
    /// without a further call of the back end. A [`Host`](crate::Residence::Host) device is not asked.
    fn take_check(&mut self) -> Option<Check> {
        None
    }

    /// Runs `program` on each element of each list of operands, which have one non-empty shape, and
    /// overwrites operand `i` with result `i`. All results see the old values. The overwritten operands
    /// are packed and overlap nothing, so the lists may run in any order. They may differ in shape, and
    /// in the dtypes that `program` leaves open. If `condition`, one `bool`, is false, nothing is written.
    ///
    /// It must not need device memory: a commit has allocated all that it may.
    fn update_all(
        &mut self,
        program: &Program,
        lists: &[Vec<Operand<'_>>],
        condition: Option<Operand<'_>>,
    ) -> Result<()>;

    /// Copies contiguous, non-empty `source` in host memory to packed `target` on the device.
    fn upload(&mut self, source: Operand<'_>, target: Operand<'_>) -> Result<()>;

    /// Copies contiguous, non-empty `source` on the device to packed `target` in host memory.
    fn download(&mut self, source: Operand<'_>, target: Operand<'_>) -> Result<()>;

    /// Copies contiguous, non-empty `source` on `peer`, a device of the same
    /// [family](crate::Residence::Linked), to packed `target`. The peer has finished writing it.
    fn fetch(&mut self, peer: Device, _source: Operand<'_>, _target: Operand<'_>) -> Result<()> {
        bail!(Device, "this device cannot read the memory of {peer}")
    }

    /// While a trace is recorded, this comes before the launches or the copy of each job.
    fn start_timing(&mut self) {}

    /// Comes after them. A device that finishes late reports when they ran, before it reaches a later
    /// fence. If it does not, the trace shows when they were launched.
    fn stop_timing(&mut self, _timed: Timed) {}

    /// A fence behind all that was launched so far, or `None` if that has finished.
    fn fence(&mut self) -> Option<Fence>;

    /// Signals the fences and checks that the device has reached, without waiting. An idle actor calls
    /// this for a while, only to hear of them sooner.
    fn poll(&mut self) {}
}

/// A point in a device's work.
pub struct Fence(pub(crate) Arc<Slot<(), Error>>);

/// Reports, from any thread, that a device has reached a [`Fence`].
pub struct FenceSignal(Promise<(), Error>);

impl Fence {
    /// A fence that has not been reached, and the means to say when it has.
    pub fn new() -> (Self, FenceSignal) {
        let (promise, slot) = Promise::new();
        (Self(slot), FenceSignal(promise))
    }
}

impl FenceSignal {
    /// An error means that the device is lost: all later ops on it fail with that error, as a
    /// [`DeviceLost`](crate::ErrorKind::DeviceLost).
    pub fn reached(self, outcome: Result<()>) {
        self.0.fill(outcome);
    }
}
