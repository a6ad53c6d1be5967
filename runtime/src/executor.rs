//! What the actor does with a ready job: find it memory, call the back end, publish the result.
//!
//! Inputs are dropped before an output is published, so whoever sees the output also sees their
//! memory freed. Whatever crosses the edge of a device that finishes late is held until a fence.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Poll, Waker};

use smallvec::SmallVec;

use crate::chain::Chain;
use crate::check::Checks;
use crate::fused::Launch;
use crate::job::{BufferPromise, Job, Output, Task};
use crate::op::Fill;
use crate::sched::{Job as _, Worker};
use crate::trace::{self, Work};
use crate::{
    Allocator, Array, Arrays, Backend, Buffer, Call, Device, Error, Fence, Op, Operand, Result,
    error, waiting,
};

/// Jobs that were launched before a fence.
struct InFlight {
    fence: Fence,
    jobs: usize,
    /// Memory that the device may still be reading.
    sources: Arrays,
    /// A result that others may see only after the fence, and after its buffer's checks.
    withheld: Option<(BufferPromise, Buffer)>,
}

/// Which way a copy crosses the edge of the device.
#[derive(Clone, Copy)]
enum Route {
    Upload,
    Download,
    Fetch,
}

pub(crate) struct Executor {
    pub device: Device,
    backend: Box<dyn Backend>,
    /// Whether the back end may finish late, so that buffers may carry checks.
    late: bool,
    in_flight: VecDeque<InFlight>,
    /// Jobs run since the last fence.
    unfenced: usize,
    /// Finished jobs that the actor has not been told of.
    finished: usize,
    lost: Option<Error>,
}

impl Worker<Job> for Executor {
    fn run(&mut self, job: Job) {
        if trace::is_on() { self.execute_traced(job) } else { self.execute(job) }
    }

    #[inline]
    fn pairs(&self, job: &Job, next: &Job) -> bool {
        !self.late && self.lost.is_none() && Chain::follows(job, next)
    }

    fn run_pair(&mut self, job: Job, next: Job) {
        let open = trace::is_on().then(|| Work::begin_jobs(&[&job, &next], self.device)).flatten();
        match Chain::run_after(self, job, next) {
            None => {
                self.unfenced += 2;
                if let Some(open) = open {
                    open.end(Some(self.device));
                }
            }
            Some(apart) => (*apart).into_iter().for_each(|job| self.run(job)),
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
        let (late, in_flight) = (!device.is_host(), VecDeque::new());
        Self { device, backend, late, in_flight, unfenced: 0, finished: 0, lost: None }
    }

    fn execute(&mut self, job: Job) {
        if let Some(error) = &self.lost {
            job.fail(error.clone());
            self.unfenced += 1;
            return;
        }
        let Job { task, mut inputs, call } = job;
        let mut withheld = None;
        let reads_outside = matches!(task, Task::Upload(_) | Task::Download(_) | Task::Fetch(_));
        match task {
            Task::Compute(op, output) => {
                let result = self.compute(&op, &mut inputs, &output, call);
                let result = result.map_err(|error| self.blame(error, call, &inputs));
                inputs.clear();
                match result {
                    Ok(buffer) if self.late && waiting::is_synchronous() => {
                        withheld = Some((output.promise, buffer));
                    }
                    result => output.promise.fill(result),
                }
            }
            Task::Fused(launch) => {
                let result = self.compute_fused(&launch, &inputs, call);
                let result = result.map_err(|error| self.blame(error, call, &inputs));
                inputs.clear();
                let promises = launch.outputs.into_iter().map(|output| output.promise);
                match result {
                    Ok(buffers) => {
                        let mut results = promises.zip(buffers);
                        if self.late && waiting::is_synchronous() {
                            withheld = results.next();
                        }
                        results.for_each(|(promise, buffer)| promise.fill(Ok(buffer)));
                    }
                    Err(error) => promises.for_each(|promise| promise.fill(Err(error.clone()))),
                }
            }
            Task::Chain(chain) => chain.run(self, std::mem::take(&mut inputs), call),
            Task::Adopt(data, output) => {
                let result = self.device.host_allocator().adopt(data);
                output.promise.fill(result.map_err(|error| self.blame(error, call, &[])));
            }
            Task::Upload(output) => {
                let result = self.cross(&inputs[0], &output, Route::Upload);
                let result = result.map_err(|error| self.blame(error, call, &inputs));
                if self.device.is_host() {
                    inputs.clear();
                }
                output.promise.fill(result);
            }
            Task::Download(output) => match self.cross(&inputs[0], &output, Route::Download) {
                Ok(buffer) => withheld = Some((output.promise, buffer)),
                Err(error) => output.promise.fill(Err(self.blame(error, call, &inputs))),
            },
            Task::Lend(output) => match Buffer::pass_on(inputs.remove(0).slot) {
                Ok(buffer) => withheld = Some((output.promise, buffer)),
                Err(error) => output.promise.fill(Err(error)),
            },
            Task::Fetch(output) => {
                let result = self.cross(&inputs[0], &output, Route::Fetch);
                output.promise.fill(result.map_err(|error| self.blame(error, call, &inputs)));
            }
            Task::Renew(output) => {
                let result = Buffer::pass_on(inputs.remove(0).slot).or_else(|_| {
                    let shape = output.layout.shape().into();
                    let zeros = Op::Fill(Fill::Constant(0.into()), shape, output.dtype);
                    self.compute(&zeros, &mut [], &output, call)
                });
                output.promise.fill(result.map_err(|error| self.blame(error, call, &[])));
            }
            Task::Prepare(prepare) => prepare.run(self, std::mem::take(&mut inputs), call),
            Task::Apply(apply) => apply.run(self, std::mem::take(&mut inputs), call),
            Task::Barrier(promise) => withheld = Some((promise, Buffer::empty())),
        }
        self.unfenced += 1;
        if reads_outside || withheld.is_some() {
            self.fence(inputs, withheld);
        }
    }

    #[cold]
    fn execute_traced(&mut self, job: Job) {
        let open = self.lost.is_none().then(|| Work::begin_jobs(&[&job], self.device));
        let Some(open) = open.flatten() else { return self.execute(job) };
        let reaches_backend = !matches!(job.task, Task::Adopt(..));
        if reaches_backend {
            self.backend.start_timing();
        }
        self.execute(job);
        let timed = open.end(Some(self.device));
        if reaches_backend {
            self.backend.stop_timing(timed);
        }
    }

    /// Calls the back end, turning a panic into an error.
    pub fn call(&mut self, kernel: impl FnOnce(&mut dyn Backend) -> Result<()>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| kernel(&mut *self.backend)))
            .unwrap_or_else(|panic| Err(panicked(&*panic)))
    }

    pub fn blame(&self, error: Error, call: Call, inputs: &[Array]) -> Error {
        error.during(call, inputs.iter().map(Array::describe), Some(self.device))
    }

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
        let mut checks = Checks::inherited(inputs)?;
        let launched = self.launch(op, inputs, output);
        while let Some(check) = self.backend.take_check() {
            checks.add(check, call, inputs, self.device);
        }
        let mut buffer = launched?;
        buffer.checks = checks;
        Ok(buffer)
    }

    fn compute_fused(
        &mut self,
        launch: &Launch,
        inputs: &[Array],
        call: Call,
    ) -> Result<SmallVec<[Buffer; 3]>> {
        let (mut checks, allocator) = (Checks::inherited(inputs)?, self.device.allocator());
        let buffers = launch.outputs.iter().map(|output| self.allocate(allocator, output.bytes()));
        let mut buffers = buffers.collect::<Result<SmallVec<[Buffer; 3]>>>()?;
        let operands = inputs.iter().map(Array::operand).collect::<Result<SmallVec<[_; 6]>>>()?;
        let targets: SmallVec<[_; 3]> = launch
            .outputs
            .iter()
            .zip(&buffers)
            .map(|(output, buffer)| output.within(buffer))
            .collect();
        let launched = self.call(|backend| {
            backend.launch_fused(&launch.op, launch.direction, &operands, &targets, allocator)
        });
        while self.late
            && let Some(check) = self.backend.take_check()
        {
            checks.add(check, call, inputs, self.device);
        }
        buffers.iter_mut().for_each(|buffer| buffer.checks = checks.clone());
        launched.map(|()| buffers)
    }

    /// Launches `op` into a donated input or a new buffer.
    fn launch(&mut self, op: &Op, inputs: &mut [Array], output: &Output) -> Result<Buffer> {
        let (bytes, allocator) = (output.bytes(), self.device.allocator());
        if bytes == 0 && !matches!(op, Op::Scatter(..) | Op::Custom(_)) {
            return Ok(Buffer::empty());
        }
        let donors = op.donors().min(inputs.len());
        let (donor, buffer) = self.memory_for(output, &mut inputs[..donors])?;
        let mut operands = SmallVec::<[Operand; 4]>::new();
        for (i, input) in inputs.iter().enumerate() {
            let donated = donor == Some(i);
            operands.push(if donated {
                input.operand_at(buffer.address())
            } else {
                input.operand()?
            });
        }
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
        let claim =
            |(i, donor): (usize, &mut Array)| Some((Some(i), donor.claim(output.dtype, bytes)?));
        match donors.iter_mut().enumerate().find_map(claim) {
            Some(donated) => Ok(donated),
            None => Ok((None, self.allocate(self.device.allocator(), bytes)?)),
        }
    }

    fn cross(&mut self, source: &Array, output: &Output, route: Route) -> Result<Buffer> {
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
            self.fence(Arrays::new(), None);
            self.retire(|fence| Poll::Ready(fence.0.wait().clone()));
            // A lost device refuses memory too, and that is the cause to report.
            self.lost.clone().map_or_else(|| allocator.allocate(bytes), Err)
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
        let Some((promise, mut buffer)) = withheld else { return };
        match &self.lost {
            Some(error) => promise.fill(Err(error.clone())),
            None => std::mem::take(&mut buffer.checks).then_publish(promise, buffer),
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

pub(crate) fn panicked(panic: &(dyn Any + Send)) -> Error {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    error!(Kernel, "a kernel panicked: {text}")
}
