//! Turns a program into the tile loops that compute it.
//!
//! Steps whose operands are all uniform are computed here, once, by the same loops. A step on a half
//! type becomes a widening, the step in `f32`, and a rounding. Each remaining value gets a home: a
//! register, which is reused when its value dies, or the output itself if nothing still reads there.

use cantus_runtime::op::{Arg, Program, ScalarOp, Step};
use cantus_runtime::{DType, Result, Scalar, ensure, error};
use smallvec::SmallVec;

use super::table;
use super::tile::Tile;
use crate::strided::{Ptr, Strided, Word};

/// Where a value lies while a tile is computed.
#[derive(Clone, Copy)]
pub enum Home {
    /// In the input with this position, or in a copy of its tile.
    Input(usize),
    /// One element that stands for all.
    Uniform(Word),
    /// In a register that is filled with one element before the first tile.
    Repeated {
        word: Word,
        size: usize,
        register: usize,
    },
    Register(usize),
    Output(usize),
}

/// One loop. Values are positions in [`Plan::homes`].
#[derive(Clone, Copy)]
pub struct Instruction {
    pub tile: Tile,
    pub result: usize,
    pub args: [usize; 3],
    /// The element size of the second operand, if that is an integer divisor.
    pub divisor: Option<u8>,
    /// The op, if the loop is that of the table for `f32`.
    pub single: Option<ScalarOp>,
}

impl Instruction {
    /// # Safety
    /// That of [`Tile`].
    #[inline]
    pub unsafe fn run(&self, out: Ptr, args: &[Ptr; 3], len: usize) -> Result<()> {
        if let Some(size) = self.divisor.map(usize::from) {
            // SAFETY: the caller's promise.
            let mut divisors = unsafe { args[1].slice::<u8>(len * size) }.chunks_exact(size);
            let valid = divisors.all(|bytes| bytes.iter().any(|&byte| byte != 0));
            ensure!(valid, Argument, "integer division by zero");
        }
        // SAFETY: the caller's promise.
        unsafe { (self.tile)(out, args, len) };
        Ok(())
    }
}

#[derive(Default)]
pub struct Plan {
    pub homes: SmallVec<[Home; 16]>,
    pub instructions: SmallVec<[Instruction; 8]>,
    /// The values that are copied to outputs after the last instruction, each with its output.
    pub stores: SmallVec<[(usize, usize); 4]>,
    pub registers: usize,
    /// The largest element in any tile.
    pub widest: usize,
    /// The cost of one element.
    pub cost: usize,
}

impl Plan {
    /// Input `i` is value `i`. An output may be at the address of an input.
    pub fn build(
        &mut self,
        program: &Program,
        inputs: &[Strided],
        outputs: &[Strided],
    ) -> Result<()> {
        self.widest = outputs.iter().map(Strided::size).max().unwrap_or(1);
        for (i, input) in inputs.iter().enumerate() {
            self.homes.push(match input.is_uniform() {
                // SAFETY: the input is not empty.
                true => Home::Uniform(Word::from_bytes(unsafe { input.at.slice(input.size()) })),
                false => Home::Input(i),
            });
        }
        let mut values = SmallVec::<[usize; 32]>::new();
        for step in program.steps() {
            values.push(self.lower(step, program.constants(), &values)?);
        }
        let mut results = SmallVec::<[usize; 4]>::new();
        for (&result, output) in program.results().iter().zip(outputs) {
            let value = match result {
                Arg::Step(i) => values[usize::from(i)],
                // A copy, because the input may be overwritten before this result is stored.
                Arg::Input(i) => {
                    self.emit(ScalarOp::Cast(output.dtype), output.dtype, &[i.into()])?
                }
                Arg::Constant(_) => unreachable!("a result is never a constant"),
            };
            results.push(self.as_tile(value, output.size()));
        }
        self.assign_homes(&results, inputs, outputs);
        Ok(())
    }

    fn add(&mut self, home: Home) -> usize {
        self.homes.push(home);
        self.homes.len() - 1
    }

    fn lower(&mut self, step: &Step, constants: &[Scalar], values: &[usize]) -> Result<usize> {
        let Step { op, dtype, .. } = *step;
        let exact = op == ScalarOp::Select || op == ScalarOp::Cast(dtype);
        let computed = if exact { dtype } else { dtype.widened() };
        let mut args = [0; 3];
        for (position, &arg) in step.args().iter().enumerate() {
            let mut own = op.operand(position, dtype);
            let value = match arg {
                Arg::Input(i) => i.into(),
                Arg::Step(i) => values[usize::from(i)],
                Arg::Constant(i) => {
                    own = if op.keeps_wide_constants() { computed } else { own };
                    self.add(Home::Uniform(Word::new(constants[usize::from(i)], own)))
                }
            };
            args[position] = self.convert(value, own, op.operand(position, computed))?;
        }
        if exact {
            return self.emit(op, dtype, &args[..op.arity()]);
        }
        let value = match (op, step.args()) {
            (ScalarOp::Cast(target), _) => self.convert(args[0], computed, target.widened())?,
            (ScalarOp::Pow, &[_, Arg::Constant(i)])
                if let Some(tile) = table::with_exponent(constants[usize::from(i)], computed) =>
            {
                self.schedule(tile, ScalarOp::Div, computed, [args[0]; 3])?
            }
            _ => self.emit(op, computed, &args[..op.arity()])?,
        };
        self.convert(value, step.result().widened(), step.result())
    }

    fn convert(&mut self, value: usize, from: DType, to: DType) -> Result<usize> {
        if from == to { Ok(value) } else { self.emit(ScalarOp::Cast(to), from, &[value]) }
    }

    fn is_uniform(&self, value: usize) -> bool {
        matches!(self.homes[value], Home::Uniform(_))
    }

    /// `value`, or a register full of it if it is uniform.
    fn as_tile(&mut self, value: usize, size: usize) -> usize {
        let Home::Uniform(word) = self.homes[value] else { return value };
        self.registers += 1;
        self.add(Home::Repeated { word, size, register: self.registers - 1 })
    }

    fn emit(&mut self, op: ScalarOp, dtype: DType, operands: &[usize]) -> Result<usize> {
        let missing = || error!(DType, "the CPU has no `{}` of {dtype}", op.name());
        let mut tile = table::find(op, dtype).ok_or_else(missing)?;
        let mut args = [operands[0]; 3];
        args[..operands.len()].copy_from_slice(operands);
        if let Some(position) = operands.iter().position(|&value| self.is_uniform(value))
            && !operands.iter().all(|&value| self.is_uniform(value))
        {
            match table::with_uniform(op, dtype, position) {
                Some(special) => tile = special,
                None => {
                    for (position, &value) in operands.iter().enumerate() {
                        args[position] = self.as_tile(value, op.operand(position, dtype).size());
                    }
                }
            }
        }
        let value = self.schedule(tile, op, dtype, args)?;
        if let Some(last) = self.instructions.last_mut().filter(|last| last.result == value) {
            last.single = (dtype == DType::F32).then_some(op);
        }
        Ok(value)
    }

    /// Runs `tile` now if all its operands are uniform. `op` tells its cost and its result's dtype.
    fn schedule(
        &mut self,
        tile: Tile,
        op: ScalarOp,
        dtype: DType,
        args: [usize; 3],
    ) -> Result<usize> {
        let divisor = op.can_fail(dtype).then_some(dtype.size() as u8);
        let instruction =
            Instruction { tile, result: self.homes.len(), args, divisor, single: None };
        if let [Home::Uniform(a), Home::Uniform(b), Home::Uniform(c)] = args.map(|i| &self.homes[i])
        {
            let mut word = Word::default();
            // SAFETY: each word holds one element, of the dtype that the loop was chosen for.
            unsafe { instruction.run(word.target(), &[a.source(), b.source(), c.source()], 1)? };
            return Ok(self.add(Home::Uniform(word)));
        }
        self.widest = self.widest.max(dtype.size()).max(op.result(dtype).size());
        self.cost += table::cost(op, dtype);
        self.instructions.push(instruction);
        Ok(self.add(Home::Register(usize::MAX)))
    }

    fn assign_homes(&mut self, results: &[usize], inputs: &[Strided], outputs: &[Strided]) {
        // For each value, how many instructions must have run before it is dead.
        let mut lives = SmallVec::<[usize; 32]>::from_elem(0, self.homes.len());
        for (i, instruction) in self.instructions.iter().enumerate() {
            instruction.args.iter().for_each(|&arg| lives[arg] = i + 1);
        }
        for (position, (&value, output)) in results.iter().zip(outputs).enumerate() {
            let written = self.instructions.iter().position(|own| own.result == value);
            let overwritten = inputs.iter().position(|input| input.at == output.at);
            let in_time =
                written.is_some_and(|i| overwritten.is_none_or(|input| lives[input] <= i));
            if in_time && matches!(self.homes[value], Home::Register(_)) {
                self.homes[value] = Home::Output(position);
            } else {
                self.stores.push((value, position));
            }
        }
        self.stores.iter().for_each(|&(value, _)| lives[value] = usize::MAX);
        let mut free = SmallVec::<[usize; 16]>::new();
        for (i, instruction) in self.instructions.iter().enumerate() {
            if let Home::Register(register) = &mut self.homes[instruction.result] {
                *register = free.pop().unwrap_or(self.registers);
                self.registers = self.registers.max(*register + 1);
            }
            for arg in instruction.args {
                if let Home::Register(register) = self.homes[arg]
                    && lives[arg] == i + 1
                {
                    lives[arg] = 0;
                    free.push(register);
                }
            }
        }
    }
}
