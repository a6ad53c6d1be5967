//! Runs a program of plain `f32` arithmetic with its latest value in vector registers.
//!
//! An optimizer's update has a dozen cheap steps, a root and a quotient. As separate loops over a tile, they
//! take turns with the divider and with memory. Here a few vectors go through all steps, which are then
//! close enough for the processor to overlap them. Each step rounds as its loop would.

use std::ops::Range;

use cantus_runtime::DType;
use cantus_runtime::op::ScalarOp;
use pulp::Simd;
use smallvec::SmallVec;

use super::plan::{Home, Plan};
use crate::scratch::with_workspace;
use crate::simd::{self, Instructions};
use crate::strided::{Ptr, Strided};

const VECTORS: usize = 8;

/// The elements that the widest vectors take at once, and their bytes.
const BLOCK: usize = VECTORS * 16;
const BYTES: usize = BLOCK * size_of::<f32>();

/// What is done with the accumulator and an operand. The last two have the accumulator on the right.
#[derive(Clone, Copy)]
enum Action {
    Load,
    Store,
    Sqrt,
    Add,
    Mul,
    Sub,
    Div,
    SubFrom,
    DivInto,
}

pub struct Accumulator<'a> {
    /// Each with the position of its operand in `homes`.
    actions: SmallVec<[(Action, usize); 32]>,
    homes: SmallVec<[Home; 32]>,
    inputs: &'a [Strided<'a>],
    outputs: &'a [Strided<'a>],
}

impl<'a> Accumulator<'a> {
    /// `None` if the plan has other steps or operands, or the processor no wide vectors.
    pub fn new(plan: &Plan, inputs: &'a [Strided], outputs: &'a [Strided]) -> Option<Self> {
        if simd::instructions() == Instructions::Portable {
            return None;
        }
        let mut homes = SmallVec::from_slice(&plan.homes);
        let (mut actions, mut held) = (SmallVec::new(), None);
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
            match held {
                Some(value) if value == a => actions.push((action, b)),
                Some(value) if value == b => actions.push((reversed, a)),
                _ => actions.extend([(Action::Load, a), (action, b)]),
            }
            let result = *held.insert(instruction.result);
            // The next step finds one of its operands in the accumulator.
            let reads = plan.instructions[i + 1..].iter().enumerate().any(|(distance, later)| {
                let uses = later.args[..2].iter().filter(|&&arg| arg == result).count();
                uses > usize::from(distance == 0)
            });
            let is_stored = plan.stores.iter().any(|&(value, _)| value == result);
            if reads || is_stored || matches!(homes[result], Home::Output(_)) {
                actions.push((Action::Store, result));
            }
        }
        for &(value, output) in &plan.stores {
            actions.extend([(Action::Load, value), (Action::Store, homes.len())]);
            homes.push(Home::Output(output));
        }
        let suits = |home: &Home| match *home {
            Home::Input(i) => inputs[i].is_contiguous(),
            Home::Output(i) => outputs[i].dtype == DType::F32,
            Home::Repeated { .. } => false,
            Home::Uniform(_) | Home::Register(_) => true,
        };
        actions.iter().all(|&(_, value)| suits(&homes[value])).then_some(Self {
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
        let end = range.end - range.len() % BLOCK;
        // SAFETY: the caller's promise, and the workspace has a block for each home.
        let has_run = end > range.start
            && with_workspace(self.homes.len() * BYTES, |workspace| unsafe {
                let steps =
                    SmallVec::<[_; 32]>::from_iter(self.actions.iter().map(|&(action, value)| {
                        let own = workspace.skip(value * BYTES);
                        let (at, moves) = match self.homes[value] {
                            Home::Input(i) => (self.inputs[i].at, usize::MAX),
                            Home::Output(i) => (self.outputs[i].at, usize::MAX),
                            Home::Uniform(word) => {
                                own.slice_mut(BLOCK).fill(word.source().read::<f32>());
                                (own, 0)
                            }
                            _ => (own, 0),
                        };
                        Step { action, at, moves }
                    }));
                simd::with_wide_vectors(Blocks(&steps, range.start..end)).is_some()
            });
        if has_run { end..range.end } else { range }
    }
}

struct Step {
    action: Action,
    at: Ptr,
    /// A mask of the offset: all ones for a tensor, and zero for a block that serves every position.
    moves: usize,
}

/// The steps' operands are live for the range, and those that are stored to are this thread's alone.
struct Blocks<'a>(&'a [Step], Range<usize>);

impl pulp::WithSimd for Blocks<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(steps, range) = self;
        let mut held = [simd.splat_f32s(0.0); VECTORS];
        for start in range.step_by(size_of_val(&held) / size_of::<f32>()) {
            for step in steps {
                let at = step.at.skip((start * size_of::<f32>()) & step.moves).cast::<S::f32s>();
                macro_rules! each {
                    (|$own:tt, $other:tt| $value:expr) => {
                        for (i, own) in held.iter_mut().enumerate() {
                            // SAFETY: the type's invariant.
                            let ($own, $other) = (*own, unsafe { at.add(i).read_unaligned() });
                            *own = $value;
                        }
                    };
                }
                match step.action {
                    Action::Load => each!(|_, x| x),
                    Action::Store => {
                        for (i, &own) in held.iter().enumerate() {
                            // SAFETY: the type's invariant.
                            unsafe { at.add(i).write_unaligned(own) };
                        }
                    }
                    Action::Sqrt => each!(|x, _| simd.sqrt_f32s(x)),
                    Action::Add => each!(|x, y| simd.add_f32s(x, y)),
                    Action::Mul => each!(|x, y| simd.mul_f32s(x, y)),
                    Action::Sub => each!(|x, y| simd.sub_f32s(x, y)),
                    Action::Div => each!(|x, y| simd.div_f32s(x, y)),
                    Action::SubFrom => each!(|x, y| simd.sub_f32s(y, x)),
                    Action::DivInto => each!(|x, y| simd.div_f32s(y, x)),
                }
            }
        }
    }
}
