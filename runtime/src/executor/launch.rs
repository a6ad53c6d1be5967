//! Finds memory for a job's outputs, and calls the back end.

use smallvec::SmallVec;

use super::Executor;
use super::job::Output;
use crate::backend::check::Checks;
use crate::sched::ALIGNMENT;
use crate::{
    Allocator, Array, Buffer, Call, Epilogue, Launch, Op, Prologue, Result, TensorRef, with_element,
};

/// One for each output of a launch.
pub type Buffers = SmallVec<[Buffer; 5]>;

/// Which way a copy crosses the edge of the device.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Upload,
    Download,
    Fetch,
}

impl Executor {
    /// Runs `op`, and adds the buffer of each output to `buffers`. Each carries the launch's own checks
    /// and those of the inputs.
    #[inline]
    pub fn compute(
        &mut self,
        op: &Op,
        inputs: &mut [Array],
        outputs: &[Output],
        buffers: &mut Buffers,
        call: Call,
    ) -> Result<()> {
        if !self.late {
            return self.launch_alone(op, inputs, outputs, buffers);
        }
        let mut checks = Checks::inherited(&*inputs)?;
        let launched = self.launch_alone(op, inputs, outputs, buffers);
        while let Some(check) = self.backend.take_check() {
            checks.add(check, call, inputs, self.device);
        }
        buffers.iter_mut().for_each(|buffer| buffer.checks = checks.clone());
        launched
    }

    /// [`compute`](Self::compute), for an op with one output.
    pub fn compute_one(
        &mut self,
        op: &Op,
        inputs: &mut [Array],
        output: &Output,
        call: Call,
    ) -> Result<Buffer> {
        let mut buffers = Buffers::new();
        self.compute(op, inputs, std::slice::from_ref(output), &mut buffers, call)?;
        Ok(buffers.swap_remove(0))
    }

    /// Launches `op` into a donated input and new buffers.
    fn launch_alone(
        &mut self,
        op: &Op,
        inputs: &mut [Array],
        outputs: &[Output],
        buffers: &mut Buffers,
    ) -> Result<()> {
        let is_empty = outputs.iter().all(|output| output.layout.is_empty());
        if is_empty && !matches!(op, Op::Scatter(..) | Op::Custom(_)) {
            buffers.extend(outputs.iter().map(|_| Buffer::empty()));
            return Ok(());
        }
        let (mut donors, mut donated) = (op.donors(inputs.len()), None);
        let mut targets = SmallVec::<[TensorRef; 5]>::new();
        for output in outputs {
            let first = donors.start;
            let (donor, buffer) =
                self.memory_for(output, &mut inputs[std::mem::take(&mut donors)])?;
            donated = donated.or(donor.map(|at| (first + at, buffer.address())));
            targets.push(output.within(&buffer));
            buffers.push(buffer);
        }
        self.launch(op, &Array::operands::<10>(inputs, donated)?, &targets, (None, None))
    }

    /// The one way from a job to a kernel.
    #[inline]
    pub fn launch(
        &mut self,
        op: &Op,
        inputs: &[TensorRef],
        outputs: &[TensorRef],
        (prologue, epilogue): (Option<Prologue>, Option<Epilogue>),
    ) -> Result<()> {
        let scratch = self.device.allocator();
        self.call(|backend| {
            backend.launch(&Launch { op, inputs, outputs, prologue, epilogue, scratch })
        })
    }

    /// The buffer of one of `donors` with that one's position, or else a new buffer.
    #[inline]
    pub fn memory_for(
        &mut self,
        output: &Output,
        donors: &mut [Array],
    ) -> Result<(Option<usize>, Buffer)> {
        let bytes = output.bytes();
        match Array::claim_any(donors, output.dtype, bytes) {
            Some((donor, buffer)) => Ok((Some(donor), buffer)),
            None => Ok((None, self.allocate(self.device.allocator(), bytes, ALIGNMENT)?)),
        }
    }

    pub(super) fn cross(
        &mut self,
        source: &Array,
        output: &Output,
        route: Route,
    ) -> Result<Buffer> {
        let checks = Checks::inherited(std::slice::from_ref(source))?;
        let (allocator, alignment) = match route {
            Route::Upload | Route::Fetch => (self.device.allocator(), ALIGNMENT),
            // Its reader may take it as a `Vec`.
            Route::Download => {
                (self.device.host_allocator(), with_element!(output.dtype, T => align_of::<T>()))
            }
        };
        let mut buffer = self.allocate(allocator, output.bytes(), alignment)?;
        buffer.checks = checks;
        let (home, source) = (source.device(), source.operand()?);
        let target = output.within(&buffer);
        if output.bytes() > 0 {
            self.call(|backend| match route {
                Route::Upload => backend.upload(source, target),
                Route::Download => backend.download(source, target),
                Route::Fetch => backend.fetch(home, source, target),
            })?;
        }
        Ok(buffer)
    }

    /// When memory runs out: drains the work in flight, which holds buffers, and tries once more.
    fn allocate(
        &mut self,
        allocator: &'static Allocator,
        bytes: usize,
        alignment: usize,
    ) -> Result<Buffer> {
        allocator.allocate_aligned(bytes, alignment).or_else(|error| {
            if bytes > allocator.stats().limit {
                return Err(error);
            }
            self.drain();
            // A lost device refuses memory too, and that is the cause to report.
            self.lost.clone().map_or_else(|| allocator.allocate_aligned(bytes, alignment), Err)
        })
    }
}
