//! Runs a chain as one kernel. Each output succeeds or fails as it would have by itself.

use smallvec::SmallVec;

use super::{Chain, Epilogue, Link, Source, needed};
use crate::check::Checks;
use crate::executor::Executor;
use crate::job::Output;
use crate::op::{Arg, Program};
use crate::{Array, Arrays, Buffer, Call, Operand, Result};

/// An output with its memory, and the input that gave that up, if one did.
struct Target {
    buffer: Buffer,
    donor: Option<usize>,
}

/// What became of each output.
pub(super) struct Results(SmallVec<[(Output, Result<Buffer>); 4]>);

impl Results {
    pub fn publish(self) {
        self.0.into_iter().for_each(|(output, result)| output.promise.fill(result));
    }
}

impl Chain {
    pub fn run(self, executor: &mut Executor, inputs: Arrays, call: Call) {
        let results = self.compute(executor, inputs, call, |executor, chain| match chain.outputs {
            [] => Ok(()),
            _ => executor
                .call(|backend| backend.launch_chain(chain.program, chain.inputs, chain.outputs)),
        });
        results.publish();
    }

    /// Finds memory, and has `launch` run the program. That may have no outputs.
    pub(super) fn compute(
        mut self,
        executor: &mut Executor,
        mut inputs: Arrays,
        call: Call,
        launch: impl FnOnce(&mut Executor, Epilogue) -> Result<()>,
    ) -> Results {
        // More handles are gone by now. A device that compiles programs must not depend on that timing.
        if executor.device.is_host() {
            self.0.iter_mut().for_each(Link::drop_unread_output);
        }
        let (targets, mut results) = self.find_memory(executor, &mut inputs);
        let launched = self.joined(&inputs, &targets, |chain| launch(executor, chain));
        let launched = launched.map_err(|error| executor.blame(error, call, &inputs));
        let outcomes = targets.into_iter().map(|target| launched.clone().map(|()| target.buffer));
        results.0.extend(self.into_outputs().zip(outcomes));
        results
    }

    /// Gives each output a buffer, or else takes it out of the chain with its error.
    fn find_memory(
        &mut self,
        executor: &mut Executor,
        inputs: &mut [Array],
    ) -> (SmallVec<[Target; 4]>, Results) {
        let (mut targets, mut failed) = (SmallVec::<[Target; 4]>::new(), Results(SmallVec::new()));
        // Noted first, because a donor's checks leave with its buffer.
        let checks: SmallVec<[Checks; 8]> = inputs.iter().map(Checks::of).collect();
        // For each link, a bit for each input that it depends on.
        let mut reaches = SmallVec::<[Result<u64>; 16]>::new();
        for link in &mut self.0 {
            let mut reach = link.sources.iter().try_fold(0, |bits, source| match *source {
                Source::Input(at) => inputs[usize::from(at)].operand().map(|_| bits | 1 << at),
                Source::Link(at) => reaches[usize::from(at)].clone().map(|more| bits | more),
            });
            if let (Some(output), Ok(bits)) = (&link.output, &reach) {
                let own = checks.iter().enumerate().filter(|(at, _)| bits >> at & 1 == 1);
                let target = Checks::merged(own.map(|(_, checks)| checks)).and_then(|checks| {
                    let found = executor.memory_for(output, inputs);
                    let (donor, mut buffer) =
                        found.map_err(|e| executor.blame(e, link.call, &[]))?;
                    buffer.checks = checks;
                    Ok(Target { buffer, donor })
                });
                reach = target.map(|target| targets.push(target)).and(reach);
            }
            if let Err(error) = &reach {
                failed.0.extend(link.output.take().map(|output| (output, Err(error.clone()))));
            }
            reaches.push(reach);
        }
        (targets, failed)
    }

    /// Joins the programs that the outputs need, and gives that to `launch`.
    fn joined(
        &self,
        inputs: &[Array],
        targets: &[Target],
        launch: impl FnOnce(Epilogue) -> Result<()>,
    ) -> Result<()> {
        let (needed, mut program) = (needed(self.0.iter()), Program::default());
        let mut operands = SmallVec::<[Operand; 8]>::new();
        let mut places = SmallVec::<[Option<Arg>; 16]>::from_elem(None, inputs.len());
        let mut results = SmallVec::<[Arg; 16]>::from_elem(Arg::Step(0), self.0.len());
        for (position, link) in self.0.iter().enumerate().filter(|(at, _)| needed >> at & 1 == 1) {
            let arg = |source: &Source| match *source {
                Source::Link(at) => Ok(results[usize::from(at)]),
                Source::Input(at) if let Some(known) = places[usize::from(at)] => Ok(known),
                Source::Input(at) => {
                    let (at, arg) = (usize::from(at), Arg::Input(operands.len() as u8));
                    operands.push(match targets.iter().find(|target| target.donor == Some(at)) {
                        Some(target) => inputs[at].operand_at(target.buffer.address()),
                        None => inputs[at].operand()?,
                    });
                    Ok(*places[at].insert(arg))
                }
            };
            let args = link.sources.iter().map(arg).collect::<Result<SmallVec<[Arg; 8]>>>()?;
            results[position] = program.append(&link.program, &args)?;
            if link.output.is_some() {
                program.push_result(results[position]);
            }
        }
        let outputs = self.0.iter().filter_map(|link| link.output.as_ref());
        let outputs: SmallVec<[Operand; 4]> =
            outputs.zip(targets).map(|(output, target)| output.within(&target.buffer)).collect();
        launch(Epilogue { program: &program, inputs: &operands, outputs: &outputs })
    }
}
