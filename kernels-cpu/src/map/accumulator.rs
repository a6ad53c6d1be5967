//! Compiles a program of plain `f32` arithmetic and comparisons for an accumulator machine of a few vector registers.
//!
//! An optimizer's update, a loss or a piecewise activation has many cheap steps. As separate loops over a tile, they
//! take turns with the divider and with memory. Here a few vectors go through all steps, which are then
//! close enough for the processor to overlap them. Each step rounds as its loop would.
//!
//! The steps are scheduled from their dataflow alone, so the order in which a formula is written
//! changes neither the code nor its speed.

use std::cmp::Reverse;
use std::ops::Range;

use cantus_runtime::op::ScalarOp;
use cantus_runtime::{DType, sort_by_key};
use smallvec::SmallVec;

use super::bytecode::{Address, BLOCK, Bytecode, Opcode};
use super::plan::{Location, TilePlan};
use crate::scratch::with_workspace;
use crate::simd::{self, Instructions};
use crate::strided::Strided;

/// The tile loops finish a shorter tensor before this would have repaid compiling.
const MIN_LEN: usize = 8 * BLOCK;

/// A single loop overlaps with memory by itself.
const MIN_STEPS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum MemoryOperand {
    Input(u8),
    Output(u8),
    Constant(f32),
    /// What the opcode at this position has stored.
    Spill(u16),
}

type Code = SmallVec<[(Opcode, MemoryOperand); 32]>;

pub struct Accumulator<'a> {
    code: Code,
    bytecode: Bytecode,
    inputs: &'a [Strided<'a>],
    outputs: &'a [Strided<'a>],
}

impl<'a> Accumulator<'a> {
    /// `None` if the plan has other steps or operands, the tensors are short, or the processor has no
    /// wide vectors.
    pub fn new(plan: &TilePlan, inputs: &'a [Strided], outputs: &'a [Strided]) -> Option<Self> {
        if outputs[0].len() < MIN_LEN
            || plan.instructions.len() < MIN_STEPS
            || outputs.iter().any(|output| output.dtype != DType::F32)
            || simd::instructions() == Instructions::Portable
        {
            return None;
        }
        let code = compile(plan, inputs, outputs)?;
        Some(Self { bytecode: Bytecode::new(&code), code, inputs, outputs })
    }

    /// Computes the whole blocks of `range`, and returns the rest.
    ///
    /// # Safety
    /// `range` of the outputs is the caller's alone.
    pub unsafe fn run(&self, range: Range<usize>) -> Range<usize> {
        const BYTES: usize = BLOCK * size_of::<f32>();
        let end = range.end - range.len() % BLOCK;
        // SAFETY: the caller's promise, and the workspace has a block for each opcode.
        let has_run = end > range.start
            && with_workspace(self.code.len() * BYTES, |workspace| unsafe {
                let mut addresses =
                    SmallVec::<[_; 32]>::from_elem(Address::block(workspace), self.code.len());
                for (i, (address, &(opcode, operand))) in
                    addresses.iter_mut().zip(&self.code).enumerate()
                {
                    *address = match operand {
                        MemoryOperand::Input(i) => Address::tensor(self.inputs[usize::from(i)].at),
                        MemoryOperand::Output(i) => {
                            Address::tensor(self.outputs[usize::from(i)].at)
                        }
                        MemoryOperand::Spill(i) => {
                            Address::block(workspace.skip(usize::from(i) * BYTES))
                        }
                        MemoryOperand::Constant(value) => {
                            let own = workspace.skip(i * BYTES);
                            let len = if opcode.is_uniform() { 1 } else { BLOCK };
                            own.slice_mut(len).fill(value);
                            Address::block(own)
                        }
                    };
                }
                self.bytecode.run(&addresses, range.start..end)
            });
        if has_run { end..range.end } else { range }
    }
}

/// Sorts values by their dataflow. A collision of hashes leaves two in their written order, which
/// changes no result.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    /// The longest path to an operand: 0 for a constant and 1 for a tensor.
    height: u16,
    /// A hash of its ops and of how often each value is used, whichever operands they read.
    structure: u32,
    /// A hash of those operands.
    leaves: u32,
}

fn hash(a: u32, b: u32) -> u32 {
    ((u64::from(a) << 32 | u64::from(b)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

/// A value of the plan.
#[derive(Clone, Copy)]
struct DagNode {
    key: SortKey,
    /// What computes it if the accumulator has the first of `args`, and if it has the second.
    opcodes: (Opcode, Option<Opcode>),
    args: [u16; 3],
    arity: u8,
    /// The reads that are still to come, and the outputs that it has still to be stored to.
    uses: u16,
    is_result: bool,
    memory: Option<MemoryOperand>,
}

fn opcodes_of(op: ScalarOp) -> Option<(Opcode, Option<Opcode>)> {
    macro_rules! table {
        ($($op:ident $($reverse:ident)?,)*) => {
            match op {
                $(ScalarOp::$op => Some((Opcode::$op, None$(.or(Some(Opcode::$reverse)))?)),)*
                _ => None,
            }
        };
    }
    table! {
        Add Add, Mul Mul, Eq Eq, Ne Ne, Sub ReverseSub, Div ReverseDiv, Lt ReverseLt, Le ReverseLe,
        Max, Min, Sqrt, Neg, Abs, Sign, Relu, Relu6, Select,
    }
}

fn compile(plan: &TilePlan, inputs: &[Strided], outputs: &[Strided]) -> Option<Code> {
    let (key, opcodes, args) = (SortKey::default(), (Opcode::Load, None), [0; 3]);
    let blank = DagNode { key, opcodes, args, arity: 0, uses: 0, is_result: false, memory: None };
    let mut nodes = SmallVec::<[_; 64]>::from_elem(blank, plan.locations.len());
    let nodes = &mut nodes[..];
    for instruction in &plan.instructions {
        let (op, DType::F32) = instruction.op? else { return None };
        // A condition that is not computed here is a `bool`.
        if op == ScalarOp::Select && nodes[instruction.args[0]].arity == 0 {
            return None;
        }
        let node = &mut nodes[instruction.result];
        (node.opcodes, node.arity) = (opcodes_of(op)?, op.arity() as u8);
        instruction.args[..op.arity()].iter().for_each(|&arg| nodes[arg].uses += 1);
    }
    let mut results = SmallVec::<[(usize, usize); 4]>::from_slice(&plan.stores);
    for (value, (node, location)) in nodes.iter_mut().zip(&plan.locations).enumerate() {
        match *location {
            Location::Input(i) if node.uses > 0 && !inputs[i].is_contiguous() => return None,
            Location::Input(i) => {
                let structure = hash(node.uses.into(), (i < outputs.len()).into());
                node.key = SortKey { height: 1, structure, leaves: i as u32 };
                node.memory = Some(MemoryOperand::Input(i as u8));
            }
            Location::Uniform(word) | Location::Splat { word, .. } => {
                // SAFETY: a word has room for any element, and only those of `f32` are operands.
                let value = unsafe { word.source().read::<f32>() };
                node.key.leaves = value.to_bits();
                node.memory = Some(MemoryOperand::Constant(value));
            }
            Location::Output(output) => results.push((value, output)),
            Location::Register(_) => {}
        }
    }
    for &(value, _) in &results {
        nodes[value].uses += 1;
        nodes[value].is_result = true;
    }
    for instruction in &plan.instructions {
        let ([mut a, mut b, c], value) = (instruction.args, instruction.result);
        let commutes = nodes[value].opcodes.1 == Some(nodes[value].opcodes.0);
        if commutes && nodes[a].key < nodes[b].key {
            (a, b) = (b, a);
        }
        let (left, right) = (nodes[a].key, nodes[b].key);
        let third = nodes[c].key.height;
        let node = &mut nodes[value];
        let own = hash(node.opcodes.0 as u32, node.uses.into());
        node.args = [a, b, c].map(|arg| arg as u16);
        node.key = SortKey {
            height: left.height.max(right.height).max(third) + 1,
            structure: hash(hash(own, left.structure), right.structure),
            leaves: hash(left.leaves, right.leaves),
        };
    }
    // The tallest goes first, and computes the results that it depends on where it needs them.
    sort_by_key(&mut results, |&(value, output)| (Reverse(nodes[value].key), output));
    let pending = SmallVec::from_slice(&results);
    let mut emitter =
        Emitter { nodes, pending, inputs, outputs, accumulator: None, code: Code::new() };
    results.iter().for_each(|&(value, _)| emitter.compute(value));
    for (value, output) in std::mem::take(&mut emitter.pending) {
        emitter.load(value);
        emitter.code.push((Opcode::Store, MemoryOperand::Output(output as u8)));
    }
    Some(emitter.code)
}

struct Emitter<'a> {
    nodes: &'a mut [DagNode],
    /// The values that have still to be stored, each with its output.
    pending: SmallVec<[(usize, usize); 4]>,
    inputs: &'a [Strided<'a>],
    outputs: &'a [Strided<'a>],
    /// The value in the accumulator.
    accumulator: Option<usize>,
    code: Code,
}

impl Emitter<'_> {
    #[inline]
    fn compute(&mut self, value: usize) {
        if self.nodes[value].memory.is_none() && self.accumulator != Some(value) {
            self.emit(value);
        }
    }

    fn emit(&mut self, value: usize) {
        let DagNode { opcodes: (mut opcode, reverse), args, arity, .. } = self.nodes[value];
        let mut args = args.map(usize::from);
        // The taller operand comes last, so that the longest chain stays in the accumulator. If only the first can be
        // there, that comes last.
        let [a, b, _] = args;
        let is_in_order = reverse.is_some() && self.nodes[a].key <= self.nodes[b].key;
        let order = if is_in_order { [0, 1, 2] } else { [2, 1, 0] };
        for position in order.into_iter().filter(|&position| position < arity.into()) {
            self.compute(args[position]);
        }
        if let Some(reverse) = reverse
            && (self.accumulator == Some(b) || self.nodes[a].key.height == 0)
        {
            (opcode, args) = (reverse, [b, a, a]);
        }
        self.load(args[0]);
        if arity == 1 {
            // It reads no operand, so any will do.
            self.code.push((opcode, MemoryOperand::Spill(0)));
        }
        for (&arg, opcode) in args[1..arity.into()].iter().zip([opcode, Opcode::Otherwise]) {
            let operand = self.nodes[arg].memory.expect("`load` spills a value that has uses");
            self.code.push(match operand {
                MemoryOperand::Constant(value) => (opcode.with_constant(value), operand),
                _ => (opcode, operand),
            });
            self.nodes[arg].uses -= 1;
        }
        self.accumulator = Some(value);
        if self.nodes[value].is_result {
            self.store(value);
        }
    }

    /// Stores `value`, which is in the accumulator, to those of its outputs whose old value is dead.
    fn store(&mut self, value: usize) {
        let Self { nodes, pending, inputs, outputs, code, .. } = self;
        pending.retain(|&mut (result, output)| {
            let is_read = |(input, node): (&Strided, &DagNode)| {
                input.at == outputs[output].at && node.uses > 0
            };
            let waits = result != value || inputs.iter().zip(&**nodes).any(is_read);
            if !waits {
                let memory = *nodes[value].memory.insert(MemoryOperand::Output(output as u8));
                code.push((Opcode::Store, memory));
                nodes[value].uses -= 1;
            }
            waits
        });
    }

    /// Takes one use of `value` in the accumulator, after spilling what is there if that has others.
    #[inline(always)]
    fn load(&mut self, value: usize) {
        self.nodes[value].uses -= 1;
        if let Some(DagNode { uses: 1.., memory: memory @ None, .. }) =
            self.accumulator.map(|held| &mut self.nodes[held])
        {
            let spill = *memory.insert(MemoryOperand::Spill(self.code.len() as u16));
            self.code.push((Opcode::Store, spill));
        }
        if self.accumulator.replace(value) != Some(value) {
            let memory = self.nodes[value].memory.expect("a value that has uses was spilled");
            self.code.push((Opcode::Load, memory));
        }
    }
}

#[cfg(test)]
mod tests;
