//! Fuses pointwise ops. Large `Map`s are held on their device until something else needs the device or
//! their values, and those that feed each other then run as one program.
//!
//! A held op refers to an earlier one by position, not by handle. So if its promise is the only handle
//! to its slot, nobody can ever read that value, and it is not written.

mod epilogue;
mod run;

use std::sync::Arc;

use smallvec::SmallVec;

pub use epilogue::Epilogue;

use crate::job::{Job, Output, Task};
use crate::op::{Arg, Program};
use crate::{Array, Arrays, Call, Device, Layout, Op, waiting};

/// The most ops, steps and input tensors that a device holds. They bound a kernel's size and arguments.
const MOST_OPS: usize = 32;
const MOST_STEPS: usize = 96;
const MOST_INPUTS: usize = 32;
const MOST_AXES: usize = 8;

/// An operand of a link.
#[derive(Clone, Copy)]
enum Source {
    /// An input of the job, or while it is held, one of its own.
    Input(u8),
    /// The result of an earlier link.
    Link(u8),
}

/// One `Map` of a chain.
struct Link {
    program: Program,
    sources: SmallVec<[Source; 4]>,
    /// Absent if no handle is left.
    output: Option<Output>,
    call: Call,
}

/// A link that waits for others, with its tensors.
pub(crate) struct Held {
    link: Link,
    inputs: Arrays,
}

/// Links of one shape, each after those that it uses.
pub(crate) struct Chain(Vec<Link>);

impl Link {
    fn earlier(&self) -> impl Iterator<Item = usize> {
        self.sources.iter().filter_map(|source| match *source {
            Source::Link(position) => Some(position.into()),
            Source::Input(_) => None,
        })
    }

    /// Forgets its output if nobody can read that.
    fn drop_unread_output(&mut self) {
        self.output.take_if(|output| output.promise.is_unread());
    }
}

fn size(program: &Program) -> usize {
    program.steps().len().max(program.constants().len())
}

/// A bit for each link that has an output, or that such a link depends on.
fn needed<'a>(links: impl DoubleEndedIterator<Item = &'a Link> + ExactSizeIterator) -> u64 {
    links.enumerate().rev().fold(0, |bits, (position, link)| {
        match link.output.is_some() || bits >> position & 1 == 1 {
            true => link.earlier().fold(bits | 1 << position, |bits, used| bits | 1 << used),
            false => bits,
        }
    })
}

impl Chain {
    /// Whether `device` holds this op back. One that can fail on its data runs alone, so that the
    /// failure is its own.
    #[inline]
    pub fn takes(program: &Program, layout: &Layout, device: Device) -> bool {
        device.tuning().chains_from.is_some_and(|least| layout.len() >= least.max(1))
            && layout.shape().len() <= MOST_AXES
            && size(program) <= MOST_STEPS
            && matches!(program.results(), [Arg::Step(_)])
            && !program.steps().iter().any(|step| step.op.can_fail(step.dtype))
            && !waiting::is_synchronous()
    }

    /// Holds an op that a chain [`takes`](Self::takes).
    pub fn hold(program: Program, inputs: Arrays, output: Output, call: Call, device: Device) {
        device.wait_for_room();
        device.hold().edit(|held| {
            let maker = |held: &[Held], input: &Array| {
                let makes = |output: &Output| output.promise.fills(&input.slot);
                held.iter().position(|own| own.link.output.as_ref().is_some_and(makes))
            };
            // Only a result that is used as it lies has its elements in step with the chain's.
            let is_viewed = |input: &Array| {
                let made = maker(held, input).and_then(|at| held[at].link.output.as_ref());
                made.is_some_and(|made| made.layout != *input.layout())
            };
            let total = |count: fn(&Held) -> usize| held.iter().map(count).sum::<usize>();
            if held.len() == MOST_OPS
                || total(|own| size(&own.link.program)) + size(&program) > MOST_STEPS
                || total(|own| own.inputs.len()) + inputs.len() > MOST_INPUTS
                || inputs.iter().any(is_viewed)
            {
                Self::post_all(held, device);
            }
            let (mut own, mut sources) = (Arrays::new(), SmallVec::new());
            for input in inputs {
                sources.push(match maker(held, &input) {
                    Some(position) => Source::Link(position as u8),
                    None => {
                        own.push(input);
                        Source::Input(own.len() as u8 - 1)
                    }
                });
            }
            let link = Link { program, sources, output: Some(output), call };
            held.push(Held { link, inputs: own });
        });
    }

    /// Posts a job for each set of connected links, so that unrelated work waits for nothing new.
    pub fn post_all(held: &mut Vec<Held>, device: Device) {
        held.iter_mut().for_each(|own| own.link.drop_unread_output());
        let needed = needed(held.iter().map(|own| &own.link));
        // For each link, the last link that is connected to it.
        let mut last: [usize; MOST_OPS] = std::array::from_fn(|position| position);
        for (position, own) in held.iter().enumerate().filter(|(at, _)| needed >> at & 1 == 1) {
            for used in own.link.earlier() {
                let joined = last[used];
                last.iter_mut().filter(|last| **last == joined).for_each(|last| *last = position);
            }
        }
        let mut jobs = SmallVec::<[(usize, Vec<Link>, Arrays); 2]>::new();
        let mut places = [0; MOST_OPS];
        for (position, Held { mut link, inputs }) in held.drain(..).enumerate() {
            if needed >> position & 1 == 0 {
                continue;
            }
            let open = jobs.iter().position(|job| job.0 == last[position]);
            if open.is_none()
                && last[position] == position
                && let Some(output) = link.output
            {
                let task = Task::Compute(Op::Map(link.program), output);
                device.post_held(Job::new(task, inputs, link.call));
                continue;
            }
            let open = open.unwrap_or_else(|| {
                let count = last.iter().filter(|&&own| own == last[position]).count();
                jobs.push((last[position], Vec::with_capacity(count), Arrays::new()));
                jobs.len() - 1
            });
            let (_, links, shared) = &mut jobs[open];
            let own: SmallVec<[u8; 8]> = inputs.into_iter().map(|x| share(shared, x)).collect();
            for source in &mut link.sources {
                *source = match *source {
                    Source::Input(at) => Source::Input(own[usize::from(at)]),
                    Source::Link(at) => Source::Link(places[usize::from(at)]),
                };
            }
            let call = link.call;
            places[position] = links.len() as u8;
            links.push(link);
            if last[position] == position {
                let (_, links, inputs) = jobs.swap_remove(open);
                device.post_held(Job::new(Task::Chain(Self(links)), inputs, call));
            }
        }
    }

    /// The call and the primitive of each link, and its output if that is still wanted.
    pub fn links(&self) -> impl Iterator<Item = (Call, &'static str, Option<&Output>)> {
        self.0.iter().map(|link| {
            let primitive = link.program.single_step().map_or("map", |step| step.op.name());
            (link.call, primitive, link.output.as_ref())
        })
    }

    /// Whether nobody can read any of its results.
    pub fn is_unread(&self) -> bool {
        self.0.iter().flat_map(|link| &link.output).all(|output| output.promise.is_unread())
    }

    /// The outputs that are still to be made.
    pub fn into_outputs(self) -> impl Iterator<Item = Output> {
        self.0.into_iter().filter_map(|link| link.output)
    }
}

/// The position of `input`, which is added unless it is there. One handle alone can be donated.
fn share(inputs: &mut Arrays, input: Array) -> u8 {
    let same = |own: &Array| Arc::ptr_eq(&own.slot, &input.slot) && own.layout() == input.layout();
    let position = inputs.iter().position(same).unwrap_or_else(|| {
        inputs.push(input);
        inputs.len() - 1
    });
    position as u8
}
