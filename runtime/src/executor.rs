//! What the actor does with a ready job: find it memory, call the back end, publish the result.
//!
//! Inputs are dropped before an output is published, so whoever sees the output also sees their
//! memory freed. Whatever crosses the edge of a device that finishes late is held until a fence.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Poll, Waker};

use smallvec::SmallVec;

use crate::job::{BufferPromise, Job, Output, Task};
use crate::sched::{Job as _, Worker};
use crate::{
    Allocator, Array, Arrays, Backend, Buffer, Call, Device, Error, Fence, Op, Operand, Result,
    error,
};

/// Jobs that were launched before a fence.
struct InFlight {
    fence: Fence,
    jobs: usize,
    /// Memory that the device may still be reading.
    sources: Arrays,
    /// A result that the host may see only after the fence.
    withheld: Option<(BufferPromise, Buffer)>,
}

pub(crate) struct Executor {
    pub device: Device,
    backend: Box<dyn Backend>,
    in_flight: VecDeque<InFlight>,
    /// Jobs run since the last fence.
    unfenced: usize,
    /// Finished jobs that the actor has not been told of.
    finished: usize,
    lost: Option<Error>,
}

impl Worker<Job> for Executor {
    fn run(&mut self, job: Job) {
        if let Some(error) = &self.lost {
            job.fail(error.clone());
            self.unfenced += 1;
            return;
        }
        let Job { task, mut inputs, call } = job;
        let mut withheld = None;
        let crosses_edge = matches!(task, Task::Upload(_) | Task::Download(_) | Task::Barrier(_));
        match task {
            Task::Compute(op, output) => {
                let result = self.compute(&op, &mut inputs, &output);
                let result = result.map_err(|error| self.blame(error, call, &inputs));
                inputs.clear();
                output.promise.fill(result);
            }
            Task::Adopt(data, output) => {
                let result = self.device.host_allocator().adopt(data);
                output.promise.fill(result.map_err(|error| self.blame(error, call, &[])));
            }
            Task::Upload(output) => {
                let result = self.cross(&inputs[0], &output, true);
                let result = result.map_err(|error| self.blame(error, call, &inputs));
                if self.device.is_host() {
                    inputs.clear();
                }
                output.promise.fill(result);
            }
            Task::Download(output) => match self.cross(&inputs[0], &output, false) {
                Ok(buffer) => withheld = Some((output.promise, buffer)),
                Err(error) => output.promise.fill(Err(self.blame(error, call, &inputs))),
            },
            Task::Prepare(prepare) => prepare.run(self, std::mem::take(&mut inputs), call),
            Task::Apply(apply) => apply.run(self, std::mem::take(&mut inputs), call),
            Task::Barrier(promise) => withheld = Some((promise, Buffer::empty())),
        }
        self.unfenced += 1;
        if crosses_edge {
            self.fence(inputs, withheld);
        }
    }

    fn poll_finished(&mut self, waker: &Waker) -> usize {
        if self.unfenced > 0 {
            self.fence(Arrays::new(), None);
        }
        self.retire(|fence| fence.0.poll(waker).map(Clone::clone));
        std::mem::take(&mut self.finished)
    }

    fn bytes_in_use(&self) -> usize {
        self.device.allocator().stats().in_use
    }
}

impl Executor {
    pub fn new(device: Device, backend: Box<dyn Backend>) -> Self {
        Self { device, backend, in_flight: VecDeque::new(), unfenced: 0, finished: 0, lost: None }
    }

    /// Calls the back end, turning a panic into an error.
    pub fn call(&mut self, kernel: impl FnOnce(&mut dyn Backend) -> Result<()>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| kernel(&mut *self.backend)))
            .unwrap_or_else(|panic| Err(error!(Kernel, "a kernel panicked: {}", text_of(&*panic))))
    }

    pub fn blame(&self, error: Error, call: Call, inputs: &[Array]) -> Error {
        error.during(call, inputs.iter().map(Array::describe), Some(self.device))
    }

    /// Runs `op` into a donated input or a new buffer.
    pub fn compute(&mut self, op: &Op, inputs: &mut [Array], output: &Output) -> Result<Buffer> {
        let (bytes, allocator) = (output.bytes(), self.device.allocator());
        if bytes == 0 && !matches!(op, Op::Scatter(..) | Op::Custom(_)) {
            return Ok(Buffer::empty());
        }
        let donated = inputs.iter_mut().enumerate().take(op.donors()).find_map(|(i, input)| {
            let alike = input.dtype() == output.dtype && input.layout().is_packed();
            alike.then(|| Buffer::claim(&mut input.slot, bytes))?.map(|buffer| (Some(i), buffer))
        });
        let (donor, buffer) = match donated {
            Some(donated) => donated,
            None => (None, self.allocate(allocator, bytes)?),
        };
        let mut operands = SmallVec::<[Operand; 4]>::new();
        for (i, input) in inputs.iter().enumerate() {
            let donated = donor == Some(i);
            operands.push(if donated {
                input.operand_at(buffer.address())
            } else {
                input.operand()?
            });
        }
        let target =
            Operand { address: buffer.address(), layout: &output.layout, dtype: output.dtype };
        self.call(|backend| backend.launch(op, &operands, target, allocator))?;
        Ok(buffer)
    }

    fn cross(&mut self, source: &Array, output: &Output, inward: bool) -> Result<Buffer> {
        let allocator = if inward { self.device.allocator() } else { self.device.host_allocator() };
        let buffer = self.allocate(allocator, output.bytes())?;
        let source = source.operand()?;
        let target =
            Operand { address: buffer.address(), layout: &output.layout, dtype: output.dtype };
        if output.bytes() > 0 {
            self.call(|backend| match inward {
                true => backend.upload(source, target),
                false => backend.download(source, target),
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
            self.fence(Arrays::new(), None);
            self.retire(|fence| Poll::Ready(fence.0.wait().clone()));
            allocator.allocate(bytes)
        })
    }

    fn fence(&mut self, sources: Arrays, withheld: Option<(BufferPromise, Buffer)>) {
        let jobs = std::mem::take(&mut self.unfenced);
        if let Some(fence) = self.backend.fence() {
            self.in_flight.push_back(InFlight { fence, jobs, sources, withheld });
            return;
        }
        drop(sources);
        // Everything has finished, but the signals of earlier fences may still be on their way.
        self.retire(|fence| Poll::Ready(fence.0.wait().clone()));
        self.finish(jobs, withheld);
    }

    fn retire(&mut self, reached: impl Fn(&Fence) -> Poll<Result<()>>) {
        while let Some(Poll::Ready(outcome)) =
            self.in_flight.front().map(|next| reached(&next.fence))
            && let Some(InFlight { jobs, sources, withheld, .. }) = self.in_flight.pop_front()
        {
            drop(sources);
            self.lost = self.lost.take().or(outcome.err());
            self.finish(jobs, withheld);
        }
    }

    fn finish(&mut self, jobs: usize, withheld: Option<(BufferPromise, Buffer)>) {
        self.finished += jobs;
        if let Some((promise, buffer)) = withheld {
            promise.fill(self.lost.clone().map_or(Ok(buffer), Err));
        }
    }
}

/// A stopped device fails its reads at once, but may still be copying to or from host memory.
impl Drop for Executor {
    fn drop(&mut self) {
        let withheld = self.in_flight.iter_mut().filter_map(|work| work.withheld.take());
        let _targets: Vec<Buffer> = withheld.map(|(_abandoned, buffer)| buffer).collect();
        for work in &self.in_flight {
            work.fence.0.wait();
        }
    }
}

fn text_of(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
