//! The runtime's tensor: a layout over a slot on a device, with no gradient.

pub mod deferred;
pub mod read;
mod submit;

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::executor::job::{Job, Output, Task};
use crate::memory::{BufferSlot, HostData};
use crate::sched::Promise;
use crate::{
    Buffer, Call, DType, Device, Element, Error, Layout, Op, Result, Span, TensorRef, View, ensure,
    waiting,
};

/// The inputs of an op.
pub type Arrays = SmallVec<[Array; 2]>;

/// A handle to a value that is computed, or will be.
#[derive(Clone)]
pub struct Array {
    pub(crate) slot: Arc<BufferSlot>,
    pub(crate) layout: Layout,
    dtype: DType,
    /// The bits of the element count of the largest tensor that it is a slice of, or zero.
    sliced_from: u8,
    /// Then its slot holds a [`Recipe`](deferred::Recipe), and no kernel may see it.
    is_deferred: bool,
    device: Device,
}

impl Array {
    /// A tensor of `data`, in row-major order. A host device keeps the `Vec` itself.
    pub fn from_vec<T: Element>(data: Vec<T>, shape: &[usize], device: Device) -> Result<Self> {
        Self::from_host(HostData::new(data), shape, device)
    }

    /// The same, for a `Vec` of any type.
    pub fn from_host(data: HostData, shape: &[usize], device: Device) -> Result<Self> {
        let layout = Layout::packed(shape)?;
        let (dtype, given, needed) = (data.dtype(), data.count(), layout.len());
        ensure!(given == needed, Shape, "shape {shape:?} needs {needed} elements, not {given}");
        let on_host =
            Self::queue(device, layout, dtype, Arrays::new(), |output| Task::Adopt(data, output));
        if device.is_host() { Ok(on_host) } else { on_host.copied_by(device, Task::Upload) }
    }

    /// A tensor whose op has failed with `error`, as if on its device.
    pub fn failed(shape: &[usize], dtype: DType, device: Device, error: &Error) -> Result<Self> {
        let (array, output) = Self::promised(device, Layout::packed(shape)?, dtype);
        output.promise.fill(Err(error.clone()));
        Ok(array)
    }

    /// The same elements seen through `view`. Only a reshape that strides cannot express copies.
    pub fn view(mut self, view: &View) -> Result<Self> {
        if matches!(view, View::Slice(_) | View::Diagonal) {
            let bits = usize::BITS - self.layout.distinct_len().leading_zeros();
            self.sliced_from = self.sliced_from.max(bits as u8);
        }
        match view.apply(&self.layout)? {
            Some(layout) => Ok(Self { layout, ..self }),
            None => self.copy()?.view(view),
        }
    }

    /// The same values on `device`.
    pub fn to(self, device: Device) -> Result<Self> {
        if device == self.device {
            return Ok(self);
        }
        if device.is_peer_of(self.device) {
            return self.exported()?.copied_by(device, Task::Fetch);
        }
        self.on_host()?.copied_by(device, Task::Upload)
    }

    /// As [`to`](Self::to), but host devices share the buffer, which stays in its owner's pool.
    pub fn shared_with(self, device: Device) -> Result<Self> {
        if device == self.device || !device.is_host() || !self.device.is_host() {
            return self.to(device);
        }
        let own = self.made()?;
        // The new handle no longer knows which device may be holding its op back.
        own.flush();
        Ok(Self { device, ..own })
    }

    /// A contiguous handle that is filled only once its device has finished writing it.
    pub(crate) fn exported(self) -> Result<Self> {
        let source = self.made()?.contiguous()?;
        let (home, layout, dtype) = (source.device, source.layout.clone(), source.dtype);
        Ok(Self::queue(home, layout, dtype, smallvec![source], Task::Export))
    }

    /// The same values in row-major order, copied only if they are not.
    pub fn contiguous(self) -> Result<Self> {
        if self.layout.is_contiguous() { Ok(self) } else { self.copy() }
    }

    /// The same values in row-major order from the start of a buffer, as a commit needs its state.
    pub fn packed(self) -> Result<Self> {
        if self.layout.is_packed() { Ok(self) } else { self.copy() }
    }

    /// At least how many elements the tensor has that it is a slice of, and so keeps alive.
    #[inline]
    pub fn sliced_from(&self) -> usize {
        1 << self.sliced_from >> 1
    }

    /// The same values in a buffer of their own. Broadcast axes stay broadcast.
    pub fn compacted(self) -> Result<Self> {
        let stretch = View::Broadcast(self.shape().into());
        let spans = self.layout.distinct_shape().map(|len| Span::run(0, len)).collect();
        self.view(&View::Slice(spans))?.copy()?.view(&stretch)
    }

    /// What `self`, which is packed, shows in the places that `view`, another view of the same result,
    /// shows of that. `None` if those are not all there.
    pub fn seen_as(&self, view: &Self) -> Option<Self> {
        let axes = view.shape().iter().zip(view.layout.strides());
        let reach: usize =
            axes.map(|(&len, &step)| len.saturating_sub(1) * step.max(0) as usize).sum();
        (view.layout.offset() + reach < self.layout.len())
            .then(|| Self { layout: view.layout.clone(), ..self.clone() })
    }

    /// Equal for the live views of one result, and for no others.
    pub fn storage_id(&self) -> usize {
        Arc::as_ptr(&self.slot).addr()
    }

    /// Whether the op that makes it has run or failed. Never waits.
    pub fn is_ready(&self) -> bool {
        self.sources().iter().all(|source| {
            source.flush();
            source.slot.get().is_some()
        })
    }

    /// Whether the op that makes it is known to have failed. Never waits.
    pub fn has_failed(&self) -> bool {
        self.sources().iter().any(|source| source.failure().is_some())
    }

    /// Replaces this packed handle with one to the same values, or to zeros if the op that makes it
    /// cannot run. The device decides, so it does not matter whether that is known yet.
    pub fn zero_if_failed(&mut self) {
        let (next, output) = Self::promised(self.device, self.layout.clone(), self.dtype);
        let inputs = smallvec![std::mem::replace(self, next)];
        self.device.post(Job::new(
            Task::ZeroIfFailed(output),
            inputs,
            Call::current_or("a primitive"),
        ));
        waiting::finish_if_synchronous(&self.slot);
    }

    /// The same values in the same memory, which fail if `other`, on this device, does.
    pub fn after(self, other: Self) -> Result<Self> {
        other.check_device(self.device)?;
        let (own, other) = (self.made()?, other.made()?);
        let (device, layout, dtype, sliced_from) =
            (own.device, own.layout.clone(), own.dtype, own.sliced_from);
        Ok(Self {
            sliced_from,
            ..Self::queue(device, layout, dtype, smallvec![own, other], Task::After)
        })
    }

    /// Whether both are views of one result.
    pub fn shares_storage_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.slot, &other.slot)
    }

    /// Where its elements lie.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The lengths of its axes.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds it.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        match self.slot.get()? {
            Ok(buffer) => buffer.checks.failure(),
            Err(error) => Some(error.clone()),
        }
    }

    #[inline]
    pub(crate) fn check_device(&self, device: Device) -> Result<()> {
        let own = self.device;
        ensure!(own == device, Device, "tensors are on {device} and {own}; move one with `.to()`");
        Ok(())
    }

    /// Keeps its op from waiting any longer to be fused.
    #[inline]
    pub(crate) fn flush(&self) {
        if self.slot.get().is_none() {
            self.device.flush();
        }
    }

    /// Takes for a packed output the first buffer that fits and that nobody else can see, and gives
    /// its donor's position.
    #[inline]
    pub(crate) fn claim_any(
        donors: &mut [Self],
        dtype: DType,
        bytes: usize,
    ) -> Option<(usize, Buffer)> {
        let fits = |(_, donor): &(_, &mut Self)| donor.dtype == dtype && donor.layout.is_packed();
        let claim =
            |(at, donor): (_, &mut Self)| Some((at, Buffer::claim(&mut donor.slot, bytes)?));
        donors.iter_mut().enumerate().filter(fits).find_map(claim)
    }

    /// How a kernel sees `inputs`, of which one may have given up its buffer at an address.
    #[inline]
    pub(crate) fn operands<const INLINE: usize>(
        inputs: &[Self],
        donated: Option<(usize, usize)>,
    ) -> Result<SmallVec<[TensorRef<'_>; INLINE]>> {
        let mut operands = SmallVec::new();
        for (at, input) in inputs.iter().enumerate() {
            operands.push(match donated {
                Some((donor, address)) if donor == at => input.operand_at(address),
                _ => input.operand()?,
            });
        }
        Ok(operands)
    }

    /// A handle whose slot holds the values contiguously in host memory. For a remote device it is
    /// good only for reading and uploading.
    pub(crate) fn on_host(mut self) -> Result<Self> {
        let device = self.device;
        ensure!(device.has_data(), Device, "a tensor on the {device} device has no data");
        self.make()?;
        self.flush();
        let contiguous = self.contiguous()?;
        if device.is_host() { Ok(contiguous) } else { contiguous.copied_by(device, Task::Download) }
    }

    /// A handle that is filled through the returned output.
    #[inline]
    pub(crate) fn promised(device: Device, layout: Layout, dtype: DType) -> (Self, Output) {
        let (promise, slot) = Promise::new();
        let handle = Self {
            slot,
            layout: layout.clone(),
            dtype,
            sliced_from: 0,
            is_deferred: false,
            device,
        };
        (handle, Output { promise, layout, dtype })
    }

    /// A handle to what `output` will hold.
    pub(crate) fn of(output: &Output, device: Device) -> Self {
        let Output { promise, layout, dtype } = output;
        Self {
            slot: promise.handle(),
            layout: layout.clone(),
            dtype: *dtype,
            sliced_from: 0,
            is_deferred: false,
            device,
        }
    }

    /// How a kernel sees it, once its slot is filled.
    #[inline]
    pub(crate) fn operand(&self) -> Result<TensorRef<'_>> {
        assert!(!self.is_deferred, "a deferred tensor is made before it is queued");
        let buffer =
            self.slot.get().unwrap_or_else(|| self.slot.wait()).as_ref().map_err(Error::clone)?;
        Ok(self.operand_at(buffer.address()))
    }

    #[inline]
    pub(crate) fn operand_at(&self, address: usize) -> TensorRef<'_> {
        TensorRef { address, layout: &self.layout, dtype: self.dtype }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.layout.len() * self.dtype.size()
    }

    pub(crate) fn describe(&self) -> (DType, &[usize], Device) {
        (self.dtype, self.shape(), self.device)
    }

    fn copy(self) -> Result<Self> {
        let device = self.device;
        Self::submit(Op::Copy, smallvec![self], device)
    }

    pub(crate) fn copied_by(self, device: Device, task: fn(Output) -> Task) -> Result<Self> {
        let (layout, dtype) = (Layout::packed(self.shape())?, self.dtype);
        Ok(Self::queue(device, layout, dtype, smallvec![self], task))
    }

    #[inline]
    fn queue(
        device: Device,
        layout: Layout,
        dtype: DType,
        inputs: Arrays,
        task: impl FnOnce(Output) -> Task,
    ) -> Self {
        let (array, output) = Self::promised(device, layout, dtype);
        device.post(Job::new(task(output), inputs, Call::current_or("a primitive")));
        waiting::finish_if_synchronous(&array.slot);
        array
    }
}
