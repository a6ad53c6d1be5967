//! Runs pointwise programs, for `Map` and for updates in place.
//!
//! The program is interpreted a tile at a time, so that its intermediate values stay in the L1 cache
//! and memory is crossed once. Plain arithmetic keeps them in vector registers instead. Either way an element gets the
//! same bits wherever it lies.

mod accumulator;
mod bytecode;
mod halves;
mod plan;
mod prefetch;
mod reader;
mod table;
mod tile;

use std::mem::MaybeUninit;
use std::ops::Range;

use cantus_runtime::op::{Arg, Program, ScalarOp};
use cantus_runtime::{Result, TensorRef};
use smallvec::SmallVec;

use crate::scratch::with_workspace;
use crate::simd::{Instructions, instructions};
use crate::strided::{Ptr, Strided, Word};
use crate::walk::pieces;
use crate::{copy, parallel};
use accumulator::Accumulator;
use plan::{Location, TilePlan};
use prefetch::TilePrefetcher;
use reader::{PANEL, TileReader};
pub use table::find;
pub use tile::TileFn;

/// Smaller tensors stay in the cache between ops, so fusing them would only delay them.
pub const FUSES_FROM: usize = 1 << 14;

/// An op on more bytes than this streams from main memory.
const STREAMING_BYTES: usize = 16 << 20;

/// The most bytes of an output that needs no plan.
const TINY_BYTES: usize = 4096;

/// Computes a single step on a few contiguous elements at once, and tells whether it was one.
#[inline]
pub fn run_tiny(program: &Program, inputs: &[TensorRef], output: TensorRef) -> bool {
    let (Some(step), len) = (program.single_step(), output.layout().len()) else { return false };
    let bytes = len * output.dtype().size();
    if bytes > TINY_BYTES || step.op.can_fail(step.dtype) {
        return false;
    }
    let (mut args, mut constant, mut uniform) = ([Ptr::NULL; 3], Word::default(), None);
    for (position, &arg) in step.args().iter().enumerate() {
        args[position] = match arg {
            Arg::Input(i) if inputs[usize::from(i)].layout().is_contiguous() => {
                Strided::of(&inputs[usize::from(i)]).at
            }
            Arg::Constant(i) if uniform.is_none() && step.op != ScalarOp::Pow => {
                constant = Word::new(program.constants()[usize::from(i)], step.dtype);
                uniform = Some(position);
                Ptr::NULL
            }
            _ => return false,
        };
    }
    let tile = match uniform {
        Some(position) => {
            args[position] = constant.source();
            table::with_uniform(step.op, step.dtype, position)
        }
        None => table::find(step.op, step.dtype),
    };
    let (Some(tile), target) = (tile, Ptr::exposed(output.address())) else { return false };
    let mut register = MaybeUninit::<[Word; TINY_BYTES / size_of::<Word>()]>::uninit();
    let register = Ptr::new(register.as_mut_ptr());
    // SAFETY: the operands are dense and have the step's dtype. Only a donated input overlaps the
    // output, and then the result goes through the register, which is initialised first.
    unsafe {
        if args.contains(&target) {
            register.cast::<u8>().write_bytes(0, bytes);
            tile(register, &args, len);
            target.copy_from(register, bytes);
        } else {
            tile(target, &args, len);
        }
    }
    true
}

/// Writes result `i` to packed output `i`, which may be the very tensor that an input is.
pub fn run(program: &Program, inputs: &[Strided], outputs: &[Strided]) -> Result<()> {
    if outputs[0].len() == 0 {
        return Ok(());
    }
    with_interpreter(program, inputs, outputs, false, |interpreter| {
        let accumulator = Accumulator::new(interpreter.plan, inputs, outputs);
        // SAFETY: chunks are disjoint.
        interpreter.split(&|range| unsafe {
            let rest = accumulator.as_ref().map_or(range.clone(), |fast| fast.run(range));
            if rest.is_empty() { Ok(()) } else { interpreter.run(rest) }
        })
    })
}

/// [`run`], on the ranges that `kernel` reports, for a program that cannot fail on its data. The kernel
/// may meanwhile be writing the other elements of a dense input.
pub fn run_behind(
    program: &Program,
    inputs: &[Strided],
    outputs: &[Strided],
    kernel: impl FnOnce(&(dyn Fn(Range<usize>) + Sync)) -> Result<()>,
) -> Result<()> {
    // A plan reads an input of one element when it is made.
    if outputs[0].len() == 1 {
        return kernel(&|_| {}).and_then(|()| run(program, inputs, outputs));
    }
    with_interpreter(program, inputs, outputs, true, |interpreter| {
        // SAFETY: finished ranges are disjoint, and the kernel has done with them.
        kernel(&|range| unsafe { interpreter.run(range) }.expect("the program cannot fail"))
    })
}

/// [`run`], for a program that cannot fail on its data, a block of at most `block` elements at a time.
/// `consumer` then gets the block's range, and where its elements of output `read` lie. Unless `is_stored`,
/// that output has no memory. Each element costs the consumer `cost`.
pub fn run_ahead(
    program: &Program,
    inputs: &[Strided],
    outputs: &[Strided],
    (read, is_stored): (usize, bool),
    [block, cost]: [usize; 2],
    consumer: &(dyn Fn(Range<usize>, Ptr) -> Result<()> + Sync),
) -> Result<()> {
    let size = outputs[read].size();
    with_interpreter(program, inputs, outputs, false, |interpreter| {
        parallel::try_split(outputs[0].len(), interpreter.plan.cost + cost, block, &|range| {
            with_workspace(if is_stored { 0 } else { block * size }, |workspace| {
                let mut outputs = SmallVec::<[Strided; 4]>::from_slice(outputs);
                pieces(range, block).try_for_each(|range| {
                    let start = range.start * size;
                    if !is_stored {
                        outputs[read].at = workspace.step(-(start as isize));
                    }
                    // SAFETY: blocks are disjoint, and only this one of the moved output is touched.
                    unsafe {
                        Interpreter { outputs: &outputs, ..*interpreter }.run(range.clone())?
                    };
                    consumer(range, outputs[read].at.skip(start))
                })
            })
        })
    })
}

fn with_interpreter(
    program: &Program,
    inputs: &[Strided],
    outputs: &[Strided],
    piecemeal: bool,
    body: impl FnOnce(&Interpreter) -> Result<()>,
) -> Result<()> {
    let mut plan = TilePlan::default();
    plan.build(program, inputs, outputs)?;
    let streams = outputs[0].len() * plan.widest > STREAMING_BYTES && !piecemeal;
    let register_bytes = register_bytes(&plan, streams);
    let (tile, registers_end) = (register_bytes / plan.widest, plan.registers * register_bytes);
    let mut readers = SmallVec::<[TileReader; 4]>::new();
    for location in &plan.locations[..inputs.len()] {
        if let Location::Input(i) = *location {
            let is_stepwise = plan.stepwise.contains(&i);
            readers.push(TileReader::new(
                i,
                inputs[i],
                tile,
                registers_end,
                &readers,
                piecemeal,
                is_stepwise,
            ));
        }
    }
    let bytes = readers.last().map_or(registers_end, |reader| reader.buffer.end);
    let dense = readers
        .iter()
        .filter_map(TileReader::dense)
        .chain(outputs.iter().map(|y| (y.at, y.size())));
    let prefetcher = TilePrefetcher::new(dense.filter(|_| streams), tile, plan.instructions.len());
    body(&Interpreter {
        plan: &plan,
        readers: &readers,
        prefetcher: &prefetcher,
        outputs,
        tile,
        run: readers.iter().filter_map(TileReader::run).min(),
        panel: readers.iter().find_map(TileReader::panel),
        bytes,
    })
}

/// Long tiles spread the cost of interpreting. Short ones keep many values in the L1 cache, and let
/// loads from main memory overlap with the arithmetic of other steps.
fn register_bytes(plan: &TilePlan, streams: bool) -> usize {
    match plan.instructions.len() {
        0 | 1 => 8192,
        _ if streams && instructions() == Instructions::Avx512 => 1024,
        _ if streams => 512,
        _ if plan.registers <= 3 => 4096,
        _ => 2048,
    }
}

/// `range` in pieces of at most `len`, which also end at each multiple of `run`.
fn pieces_within(
    mut range: Range<usize>,
    len: usize,
    run: Option<usize>,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let len = run.map_or(len, |run| len.min(run - range.start % run));
        let piece = pieces(range.clone(), len).next()?;
        range.start = piece.end;
        Some(piece)
    })
}

struct Interpreter<'a> {
    plan: &'a TilePlan,
    readers: &'a [TileReader],
    prefetcher: &'a TilePrefetcher,
    outputs: &'a [Strided<'a>],
    /// The elements of a tile.
    tile: usize,
    /// The shortest of the readers' runs, which no tile may leave. The others are multiples of it.
    run: Option<usize>,
    /// The elements that are transposed at once, if any input is.
    panel: Option<usize>,
    /// The workspace that the registers and the readers' buffers take.
    bytes: usize,
}

impl Interpreter<'_> {
    /// Calls `body` on chunks that cover the outputs.
    fn split(&self, body: &(dyn Fn(Range<usize>) -> Result<()> + Sync)) -> Result<()> {
        let align = self.panel.unwrap_or(self.tile);
        parallel::try_split(self.outputs[0].len(), self.plan.cost.max(1), align, body)
    }

    /// # Safety
    /// `range` of the outputs is the caller's alone.
    unsafe fn run(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise, and the workspace has the size that the plan needs.
        with_workspace(self.bytes, |workspace| unsafe { self.run_in(range, workspace) })
    }

    /// # Safety
    /// The workspace is large enough, and it and `range` of the outputs are the caller's alone.
    unsafe fn run_in(&self, range: Range<usize>, workspace: Ptr) -> Result<()> {
        let Self { plan, readers, outputs, tile, run, .. } = *self;
        let mut addresses = SmallVec::<[Ptr; 64]>::from_elem(Ptr::NULL, plan.locations.len());
        let mut direct = SmallVec::<[(usize, usize); 4]>::new();
        let at = &mut addresses[..];
        for (value, location) in plan.locations.iter().enumerate() {
            match location {
                Location::Uniform(word) => at[value] = word.source(),
                Location::Register(register) => {
                    at[value] = workspace.skip(register * tile * plan.widest)
                }
                Location::Splat { word, size, register } => {
                    at[value] = workspace.skip(register * tile * plan.widest);
                    // SAFETY: a register holds a tile of the widest dtype.
                    unsafe { copy::repeat(at[value], word.source(), tile.min(range.len()), *size) };
                }
                Location::Output(output) => direct.push((value, *output)),
                Location::Input(_) => {}
            }
        }
        for panel in pieces(range.clone(), self.panel.unwrap_or(PANEL)) {
            for reader in readers {
                // SAFETY: the caller's promise.
                unsafe {
                    reader.prepare(workspace, panel.clone(), tile, panel.start == range.start)
                };
            }
            for tile in pieces_within(panel.clone(), tile, run) {
                let place =
                    |output: usize| outputs[output].at.skip(tile.start * outputs[output].size());
                direct.iter().for_each(|&(value, output)| at[value] = place(output));
                // SAFETY: every address is good for this tile. The plan gives no instruction a result
                // that overlaps an operand, and stores only values that are in no overwritten input.
                unsafe {
                    for reader in readers {
                        at[reader.input] = reader.tile(workspace, panel.start, tile.clone());
                    }
                    let mut next = tile.end..range.end.min(tile.end + self.tile);
                    for instruction in &plan.instructions {
                        self.prefetcher.advance(&mut next);
                        let [a, b, c] = instruction.args;
                        instruction.run(
                            at[instruction.result],
                            &[at[a], at[b], at[c]],
                            tile.len(),
                        )?;
                    }
                    for &(value, output) in &plan.stores {
                        place(output).copy_from(at[value], tile.len() * outputs[output].size());
                    }
                }
            }
        }
        Ok(())
    }
}
