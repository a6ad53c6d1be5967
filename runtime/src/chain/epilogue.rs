//! Runs a chain on each part of a product as soon as that part is finished, while it is in the cache.
//!
//! The actor does this when it finds the two next to each other in its mail. That depends on timing,
//! which no value does, so it is for devices that compile nothing.

use smallvec::SmallVec;

use super::{Chain, Link, Source};
use crate::executor::Executor;
use crate::job::{Job, Output, Task};
use crate::op::Program;
use crate::sched::Slot;
use crate::{Array, Buffer, Op, Operand, Result};

/// The arguments of [`launch_chain`](crate::Backend::launch_chain), for a chain that reads a product.
pub struct Epilogue<'a> {
    /// What to compute for each element.
    pub program: &'a Program,
    /// Each is complete, or is the product in row-major order.
    pub inputs: &'a [Operand<'a>],
    /// One of them may be the product too.
    pub outputs: &'a [Operand<'a>],
}

impl Chain {
    /// Whether `next` is a chain that needs nothing but the product that `job` makes, as that lies.
    pub(crate) fn follows(job: &Job, next: &Job) -> bool {
        let Task::Compute(Op::Matmul | Op::Conv(_), product) = &job.task else { return false };
        let is_product = |input: &Array| {
            let layout = input.layout();
            product.promise.fills(&input.slot)
                && layout.is_packed()
                && layout.len() == product.layout.len()
        };
        let Some(at) = next.inputs.iter().position(is_product) else { return false };
        let is_chain = match &next.task {
            Task::Compute(Op::Map(program), output) => {
                Self::takes(program, &output.layout, next.inputs[at].device())
            }
            Task::Chain(chain) => chain.depends_wholly_on(at),
            _ => false,
        };
        let is_there = |input: &Array| matches!(input.slot.get(), Some(Ok(_)));
        is_chain && next.inputs.iter().enumerate().all(|(own, input)| own == at || is_there(input))
    }

    /// Whether every output would fail anyway if this input did.
    fn depends_wholly_on(&self, input: usize) -> bool {
        let mut reached = 0u64;
        self.0.iter().enumerate().all(|(position, link)| {
            let depends = link.sources.iter().any(|source| match *source {
                Source::Input(at) => usize::from(at) == input,
                Source::Link(at) => reached >> at & 1 == 1,
            });
            reached |= u64::from(depends) << position;
            depends || link.output.is_none()
        })
    }

    /// Runs two jobs of which the second [`follows`](Self::follows) the first, or gives them back if
    /// there is no memory for the product.
    pub(crate) fn run_after(
        executor: &mut Executor,
        job: Job,
        mut next: Job,
    ) -> Option<Box<[Job; 2]>> {
        let allocator = executor.device.allocator();
        let Task::Compute(_, product) = &job.task else { return Some(Box::new([job, next])) };
        let at = next.inputs.iter().position(|input| product.promise.fills(&input.slot));
        let (Some(at), Ok(buffer)) = (at, allocator.allocate(product.bytes())) else {
            return Some(Box::new([job, next]));
        };
        // The chain sees the buffer through a slot of its own, so that nobody else sees it unfinished.
        let address = buffer.address();
        next.inputs[at].slot = Slot::filled(Ok(buffer));
        let Job { task: Task::Compute(op, product), inputs: factors, call } = job else {
            return None;
        };
        let kept = (!product.promise.is_unread()).then(|| next.inputs[at].slot.clone());
        let Output { promise, layout, dtype } = product;
        let mut outcome = None;
        let mut multiply = |executor: &mut Executor, epilogue: Option<Epilogue>| {
            let operands =
                factors.iter().map(Array::operand).collect::<Result<SmallVec<[_; 2]>>>()?;
            let target = Operand { address, layout: &layout, dtype };
            let launched = executor.call(|backend| match epilogue {
                Some(epilogue) => backend.launch_then(&op, &operands, target, epilogue, allocator),
                None => backend.launch(&op, &operands, target, allocator),
            });
            outcome.insert(launched.map_err(|error| executor.blame(error, call, &factors))).clone()
        };
        let chain = match next.task {
            Task::Compute(Op::Map(program), output) => {
                let sources = (0..next.inputs.len() as u8).map(Source::Input).collect();
                Self(vec![Link { program, sources, output: Some(output), call: next.call }])
            }
            Task::Chain(chain) => chain,
            _ => return None,
        };
        let results = chain.compute(executor, next.inputs, next.call, |executor, epilogue| {
            match epilogue.outputs.is_empty() {
                true if kept.is_none() => Ok(()),
                true => multiply(executor, None),
                false => multiply(executor, Some(epilogue)),
            }
        });
        drop(factors);
        if let (Some(slot), Some(outcome)) = (kept, outcome) {
            promise.fill(outcome.and_then(|()| Buffer::pass_on(slot)));
        }
        results.publish();
        None
    }
}
