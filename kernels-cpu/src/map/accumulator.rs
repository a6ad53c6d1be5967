//! Turns a program of plain `f32` arithmetic into [`Action`]s on a few vector registers.
//!
//! An optimizer's update has a dozen cheap steps, a root and a quotient. As separate loops over a tile, they
//! take turns with the divider and with memory. Here a few vectors go through all steps, which are then
//! close enough for the processor to overlap them. Each step rounds as its loop would.

use std::ops::Range;

use cantus_runtime::DType;
use cantus_runtime::op::ScalarOp;
use smallvec::SmallVec;

use super::actions::{Action, BLOCK, Place, Script};
use super::plan::{Home, Plan};
use crate::scratch::with_workspace;
use crate::simd::{self, Instructions};
use crate::strided::Strided;

pub struct Accumulator<'a> {
    /// Each with the position of its operand in `homes`.
    actions: SmallVec<[(Action, usize); 32]>,
    script: Script,
    homes: SmallVec<[Home; 32]>,
    inputs: &'a [Strided<'a>],
    outputs: &'a [Strided<'a>],
}

impl<'a> Accumulator<'a> {
    /// `None` if the plan has other steps or operands, the tensors no whole block, or the processor no
    /// wide vectors.
    pub fn new(plan: &Plan, inputs: &'a [Strided], outputs: &'a [Strided]) -> Option<Self> {
        if outputs[0].len() < BLOCK || simd::instructions() == Instructions::Portable {
            return None;
        }
        let mut homes = SmallVec::from_slice(&plan.homes);
        // Unlike a loop, the accumulator may store over an operand of the very step that made the value.
        let mut stores = plan.stores.clone();
        stores.retain(|&mut (value, output)| {
            let is_overwritten = |&arg: &usize| {
                matches!(plan.homes[arg], Home::Input(i) if inputs[i].at == outputs[output].at)
            };
            let mut later = plan.instructions.iter().skip_while(|own| own.result != value).skip(1);
            let is_direct = matches!(homes[value], Home::Register(_))
                && !later.any(|instruction| instruction.args.iter().any(is_overwritten));
            if is_direct {
                homes[value] = Home::Output(output);
            }
            !is_direct
        });
        let (mut actions, mut held) = (SmallVec::<[(Action, usize); 32]>::new(), None);
        for (i, instruction) in plan.instructions.iter().enumerate() {
            let [a, b, _] = instruction.args;
            let [action, reversed] = match instruction.single? {
                ScalarOp::Sqrt => [Action::Sqrt; 2],
                ScalarOp::Add => [Action::Add; 2],
                ScalarOp::Mul => [Action::Mul; 2],
                ScalarOp::Sub => [Action::Sub, Action::SubFrom],
                ScalarOp::Div => [Action::Div, Action::DivInto],
                _ => return None,
            };
            let is_uniform = |value: usize| matches!(homes[value], Home::Uniform(_));
            let (action, first, second) = match held == Some(b) && a != b || is_uniform(a) {
                true => (reversed, b, a),
                false => (action, a, b),
            };
            if held != Some(first) {
                actions.push((Action::Load, first));
            }
            let scales = action == Action::Mul && is_uniform(second);
            actions.push((if scales { Action::Scale } else { action }, second));
            let result = *held.insert(instruction.result);
            // The next step finds one of its operands in the accumulator.
            let reads = plan.instructions[i + 1..].iter().enumerate().any(|(distance, later)| {
                let uses = later.args[..2].iter().filter(|&&arg| arg == result).count();
                uses > usize::from(distance == 0)
            });
            let is_stored = stores.iter().any(|&(value, _)| value == result);
            if reads || is_stored || matches!(homes[result], Home::Output(_)) {
                actions.push((Action::Store, result));
            }
        }
        for (value, output) in stores {
            actions.extend([(Action::Load, value), (Action::Store, homes.len())]);
            homes.push(Home::Output(output));
        }
        let suits = |home: &Home| match *home {
            Home::Input(i) => inputs[i].is_contiguous(),
            Home::Output(i) => outputs[i].dtype == DType::F32,
            Home::Repeated { .. } => false,
            Home::Uniform(_) | Home::Register(_) => true,
        };
        actions.iter().all(|&(_, value)| suits(&homes[value])).then(|| Self {
            script: Script::new(&SmallVec::<[_; 32]>::from_iter(actions.iter().map(|own| own.0))),
            actions,
            homes,
            inputs,
            outputs,
        })
    }

    /// Computes the whole blocks of `range`, and returns the rest.
    ///
    /// # Safety
    /// `range` of the outputs is the caller's alone.
    pub unsafe fn run(&self, range: Range<usize>) -> Range<usize> {
        const BYTES: usize = BLOCK * size_of::<f32>();
        let end = range.end - range.len() % BLOCK;
        // SAFETY: the caller's promise, and the workspace has a block for each home.
        let has_run = end > range.start
            && with_workspace(self.homes.len() * BYTES, |workspace| unsafe {
                let mut places =
                    SmallVec::<[_; 32]>::from_elem(Place::block(workspace), self.actions.len());
                for (place, &(action, value)) in places.iter_mut().zip(&self.actions) {
                    let own = workspace.skip(value * BYTES);
                    *place = match self.homes[value] {
                        Home::Input(i) => Place::tensor(self.inputs[i].at),
                        Home::Output(i) => Place::tensor(self.outputs[i].at),
                        Home::Uniform(word) => {
                            let len = if action == Action::Scale { 1 } else { BLOCK };
                            own.slice_mut(len).fill(word.source().read::<f32>());
                            Place::block(own)
                        }
                        _ => Place::block(own),
                    };
                }
                self.script.run(&places, range.start..end)
            });
        if has_run { end..range.end } else { range }
    }
}
