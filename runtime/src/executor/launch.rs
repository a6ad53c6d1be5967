//! Finds memory for a job's outputs, and calls the back end.

use smallvec::SmallVec;

use super::Executor;
use crate::check::Checks;
use crate::fused::Launch;
use crate::job::Output;
use crate::{Allocator, Array, Buffer, Call, Op, Result};

/// Which way a copy crosses the edge of the device.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Upload,
    Download,
    Fetch,
}

impl Executor {
    /// Runs `op`. The result carries its own checks and those of its inputs.
    #[inline]
    pub fn compute(
        &mut self,
        op: &Op,
        inputs: &mut [Array],
        output: &Output,
        call: Call,
    ) -> Result<Buffer> {
        if !self.late {
            return self.launch(op, inputs, output);
        }
        let checks = Checks::inherited(inputs)?;
        let launched = self.launch(op, inputs, output);
        let checks = self.with_new_checks(checks, call, inputs);
        let mut buffer = launched?;
        buffer.checks = checks;
        Ok(buffer)
    }

    pub(super) fn compute_fused(
        &mut self,
        launch: &Launch,
        inputs: &[Array],
        call: Call,
    ) -> Result<SmallVec<[Buffer; 3]>> {
        let (checks, allocator) = (Checks::inherited(inputs)?, self.device.allocator());
        let buffers = launch.outputs.iter().map(|output| self.allocate(allocator, output.bytes()));
        let mut buffers = buffers.collect::<Result<SmallVec<[Buffer; 3]>>>()?;
        let operands = Array::operands(inputs, None)?;
        let targets: SmallVec<[_; 3]> = launch
            .outputs
            .iter()
            .zip(&buffers)
            .map(|(output, buffer)| output.within(buffer))
            .collect();
        let launched = self.call(|backend| {
            backend.launch_fused(&launch.op, launch.direction, &operands, &targets, allocator)
        });
        let checks = self.with_new_checks(checks, call, inputs);
        buffers.iter_mut().for_each(|buffer| buffer.checks = checks.clone());
        launched.map(|()| buffers)
    }

    /// `checks`, and those that the last launch has left.
    fn with_new_checks(&mut self, mut checks: Checks, call: Call, inputs: &[Array]) -> Checks {
        while self.late
            && let Some(check) = self.backend.take_check()
        {
            checks.add(check, call, inputs, self.device);
        }
        checks
    }

    /// Launches `op` into a donated input or a new buffer.
    fn launch(&mut self, op: &Op, inputs: &mut [Array], output: &Output) -> Result<Buffer> {
        let (bytes, allocator) = (output.bytes(), self.device.allocator());
        if bytes == 0 && !matches!(op, Op::Scatter(..) | Op::Custom(_)) {
            return Ok(Buffer::empty());
        }
        let donors = op.donors().min(inputs.len());
        let (donor, buffer) = self.memory_for(output, &mut inputs[..donors])?;
        let operands = Array::operands(inputs, donor.map(|at| (at, buffer.address())))?;
        let target = output.within(&buffer);
        self.call(|backend| backend.launch(op, &operands, target, allocator))?;
        Ok(buffer)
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
            None => Ok((None, self.allocate(self.device.allocator(), bytes)?)),
        }
    }

    pub(super) fn cross(
        &mut self,
        source: &Array,
        output: &Output,
        route: Route,
    ) -> Result<Buffer> {
        let checks = Checks::inherited(std::slice::from_ref(source))?;
        let allocator = match route {
            Route::Upload | Route::Fetch => self.device.allocator(),
            Route::Download => self.device.host_allocator(),
        };
        let mut buffer = self.allocate(allocator, output.bytes())?;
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
    fn allocate(&mut self, allocator: &'static Allocator, bytes: usize) -> Result<Buffer> {
        allocator.allocate(bytes).or_else(|error| {
            if bytes > allocator.stats().limit {
                return Err(error);
            }
            self.drain();
            // A lost device refuses memory too, and that is the cause to report.
            self.lost.clone().map_or_else(|| allocator.allocate(bytes), Err)
        })
    }
}
