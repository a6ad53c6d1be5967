//! Turns a program into the tile loops that compute it.
//!
//! Steps whose operands are all uniform are computed here, once, by the same loops. A step on a half
//! type becomes a widening, the step in `f32`, and a rounding. Each remaining value gets a location: a
//! register, which is reused when its value dies, or the output itself if nothing still reads there.

use cantus_runtime::op::{Arg, Program, ScalarOp, Step};
use cantus_runtime::{DType, Result, Scalar, c128, ensure, error};
use smallvec::SmallVec;

use super::reader::LONG_RUN;
use super::table;
use super::tile::TileFn;
use crate::strided::{Ptr, Strided, Word};

/// In a plan of few loops, runs of this length for each are long enough.
const RUN_PER_LOOP: usize = 128;

/// Where a value lies while a tile is computed.
#[derive(Clone, Copy)]
pub enum Location {
    /// In the input with this position, or in a copy of its tile.
    Input(usize),
    /// One element that stands for all.
    Uniform(Word),
    /// In a register that is filled with one element before the first tile.
    Splat {
        word: Word,
        size: usize,
        register: usize,
    },
    Register(usize),
    Output(usize),
}

/// One loop. Values are positions in [`TilePlan::locations`].
#[derive(Clone, Copy)]
pub struct Instruction {
    pub tile: TileFn,
    pub result: usize,
    pub args: [usize; 3],
    /// The element size of the second operand, if that is an integer divisor.
    pub divisor: Option<u8>,
    /// The op and the dtype of its operands, if the loop is the table's for those.
    pub op: Option<(ScalarOp, DType)>,
}

impl Instruction {
    /// # Safety
    /// That of [`TileFn`].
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
pub struct TilePlan {
    pub locations: SmallVec<[Location; 16]>,
    pub instructions: SmallVec<[Instruction; 8]>,
    /// The values that are copied to outputs after the last instruction, each with its output.
    pub stores: SmallVec<[(usize, usize); 4]>,
    pub registers: usize,
    /// The largest element in any tile.
    pub widest: usize,
    /// The cost of one element.
    pub cost: usize,
    /// The inputs of which the loops read one element for a whole tile.
    pub stepwise: SmallVec<[usize; 2]>,
}

impl TilePlan {
    /// Input `i` is value `i`. An output may be at the address of an input.
    pub fn build(
        &mut self,
        program: &Program,
        inputs: &[Strided],
        outputs: &[Strided],
    ) -> Result<()> {
        self.widest = outputs.iter().map(Strided::size).max().unwrap_or(1);
        for (i, input) in inputs.iter().enumerate() {
            self.locations.push(match input.is_uniform() {
                true => {
                    // SAFETY: the input is not empty.
                    Location::Uniform(Word::from_bytes(unsafe { input.at.slice(input.size()) }))
                }
                false => Location::Input(i),
            });
        }
        let mut values = SmallVec::<[usize; 32]>::new();
        for step in program.steps() {
            values.push(self.lower(step, program.constants(), &values)?);
        }
        let mut results = SmallVec::<[usize; 4]>::new();
        for (&result, output) in program.results().iter().zip(outputs) {
            let mut value = match result {
                Arg::Step(i) => values[usize::from(i)],
                Arg::Input(i) => i.into(),
                Arg::Constant(_) => unreachable!("a result is never a constant"),
            };
            // A copy, because the input may be overwritten before this result is stored.
            if value < inputs.len() {
                value = self.emit(ScalarOp::Cast(output.dtype), output.dtype, &[value])?;
            }
            results.push(self.as_tile(value, output.size()));
        }
        self.assign_locations(&results, inputs, outputs);
        inputs.iter().enumerate().for_each(|(value, input)| self.read_stepwise(value, input));
        Ok(())
    }

    /// Spares an input that is broadcast along long runs its copies, if every loop that reads it can do without.
    fn read_stepwise(&mut self, value: usize, input: &Strided) {
        let axes = input.shape.iter().zip(input.strides).rev();
        let repeated = axes.take_while(|&(&len, &stride)| stride == 0 || len == 1);
        let run: usize = repeated.map(|(len, _)| len).product();
        if run < LONG_RUN.min(RUN_PER_LOOP * self.instructions.len().max(1))
            || self.is_uniform(value)
        {
            return;
        }
        let is_tile =
            |arg: usize| arg != value && !self.is_uniform(arg) && !self.stepwise.contains(&arg);
        let tile_of = |own: &Instruction| match (own.args, own.op) {
            (args, _) if !args.contains(&value) => Some(own.tile),
            ([a, b, _], Some((op, dtype))) if is_tile(a) || is_tile(b) => {
                table::with_uniform(op, dtype, usize::from(b == value))
            }
            _ => None,
        };
        let tiles: Option<SmallVec<[_; 8]>> = self.instructions.iter().map(tile_of).collect();
        if let Some(tiles) = tiles {
            self.instructions.iter_mut().zip(tiles).for_each(|(own, tile)| own.tile = tile);
            self.stepwise.push(value);
        }
    }

    fn add(&mut self, location: Location) -> usize {
        self.locations.push(location);
        self.locations.len() - 1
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
                    self.add(Location::Uniform(Word::new(constants[usize::from(i)], own)))
                }
            };
            args[position] = self.convert(value, own, op.operand(position, computed))?;
        }
        if let (ScalarOp::Select, Location::Uniform(flag)) = (op, self.locations[args[0]]) {
            // SAFETY: the word holds a `bool`.
            return Ok(if unsafe { flag.source().read::<u8>() } != 0 { args[1] } else { args[2] });
        }
        if exact {
            return self.emit(op, dtype, &args[..op.arity()]);
        }
        let value = match (op, step.args()) {
            (ScalarOp::Cast(target), _) => self.convert(args[0], computed, target.widened())?,
            (ScalarOp::Pow, &[_, Arg::Constant(i)])
                if constants[usize::from(i)].to::<c128>() == 2.0.into()
                    && computed.is_inexact() =>
            {
                self.emit(ScalarOp::Mul, computed, &[args[0]; 2])?
            }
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
        matches!(self.locations[value], Location::Uniform(_))
    }

    /// `value`, or a register full of it if it is uniform.
    fn as_tile(&mut self, value: usize, size: usize) -> usize {
        let Location::Uniform(word) = self.locations[value] else { return value };
        self.registers += 1;
        self.add(Location::Splat { word, size, register: self.registers - 1 })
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
            last.op = Some((op, dtype));
        }
        Ok(value)
    }

    /// Runs `tile` now if all its operands are uniform. `op` tells its cost and its result's dtype.
    fn schedule(
        &mut self,
        tile: TileFn,
        op: ScalarOp,
        dtype: DType,
        args: [usize; 3],
    ) -> Result<usize> {
        let divisor = op.can_fail(dtype).then_some(dtype.size() as u8);
        let instruction =
            Instruction { tile, result: self.locations.len(), args, divisor, op: None };
        if let [Location::Uniform(a), Location::Uniform(b), Location::Uniform(c)] =
            args.map(|i| &self.locations[i])
        {
            let mut word = Word::default();
            // SAFETY: each word holds one element, of the dtype that the loop was chosen for.
            unsafe { instruction.run(word.target(), &[a.source(), b.source(), c.source()], 1)? };
            return Ok(self.add(Location::Uniform(word)));
        }
        self.widest = self.widest.max(dtype.size()).max(op.result(dtype).size());
        self.cost += table::cost(op, dtype);
        self.instructions.push(instruction);
        Ok(self.add(Location::Register(usize::MAX)))
    }

    fn assign_locations(&mut self, results: &[usize], inputs: &[Strided], outputs: &[Strided]) {
        // For each value, how many instructions must have run before it is dead.
        let mut last_use = SmallVec::<[usize; 32]>::from_elem(0, self.locations.len());
        for (i, instruction) in self.instructions.iter().enumerate() {
            instruction.args.iter().for_each(|&arg| last_use[arg] = i + 1);
        }
        for (position, (&value, output)) in results.iter().zip(outputs).enumerate() {
            let written = self.instructions.iter().position(|own| own.result == value);
            let overwritten = inputs.iter().position(|input| input.at == output.at);
            let in_time =
                written.is_some_and(|i| overwritten.is_none_or(|input| last_use[input] <= i));
            if in_time && matches!(self.locations[value], Location::Register(_)) {
                self.locations[value] = Location::Output(position);
            } else {
                self.stores.push((value, position));
            }
        }
        self.stores.iter().for_each(|&(value, _)| last_use[value] = usize::MAX);
        let mut free = SmallVec::<[usize; 16]>::new();
        for (i, instruction) in self.instructions.iter().enumerate() {
            if let Location::Register(register) = &mut self.locations[instruction.result] {
                *register = free.pop().unwrap_or(self.registers);
                self.registers = self.registers.max(*register + 1);
            }
            for arg in instruction.args {
                if let Location::Register(register) = self.locations[arg]
                    && last_use[arg] == i + 1
                {
                    last_use[arg] = 0;
                    free.push(register);
                }
            }
        }
    }
}
