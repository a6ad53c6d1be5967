//! Runs a row kernel on each block of rows as soon as pointwise ops have made it, while it is in the cache.
//! A row is computed alike in any block, so no bit changes.

use cantus_runtime::op::{Arg, Composite, Direction, Program, Reduction, ScalarOp};
use cantus_runtime::{Allocator, Array, DType, Op, Pointwise, Result};
use smallvec::SmallVec;

use crate::map::FUSES_FROM;
use crate::strided::{Strided, all_strided};
use crate::{composite, map, parallel, reduce};

/// The cost of an element to a row kernel.
const COST: usize = 4;

/// Shorter rows are summed side by side, in an order that depends on how many there are.
const SHORTEST_SUM: usize = 8;

/// The most elements of a block. That is too little work for a kernel to split again.
const BLOCK: usize = 8192;

/// The kernel must not fail on its data, or it would take the results of the pointwise ops with it.
pub fn takes_prologue(op: &Op, inputs: &[Array]) -> bool {
    let Some((&len, rows)) = inputs[0].shape().split_last() else { return false };
    let is_of_rows = match *op {
        Op::Composite(Composite::Softmax { .. } | Composite::Norm { .. }, Direction::Forward) => {
            true
        }
        Op::Reduce(Reduction::Sum, axes) => axes == 1 << rows.len() && len >= SHORTEST_SUM,
        _ => false,
    };
    is_of_rows
        && len <= BLOCK
        && inputs[0].layout().len() >= FUSES_FROM
        && inputs[1..].iter().all(|row| row.shape().len() == 1)
}

/// `read` is the output of `map` that is the first input, and whether that is stored.
pub fn run_after(
    op: &Op,
    map: Pointwise,
    read: (usize, bool),
    inputs: &[Strided],
    outputs: &[Strided],
    scratch: &'static Allocator,
) -> Result<()> {
    let width = |tensor: &Strided| tensor.shape[tensor.shape.len() - 1];
    let len = width(&inputs[0]);
    let (operands, results) = (all_strided(map.inputs), all_strided(map.outputs));
    if let (Op::Reduce(..), false, Some(factors)) = (op, read.1, factors(map.program, &operands)) {
        dots(factors, len, outputs[0]);
        return Ok(());
    }
    let sizes = [BLOCK / len * len, COST];
    map::run_ahead(map.program, &operands, &results, read, sizes, &|range, x| {
        let (first, rows) = (range.start / len, range.len() / len);
        let layouts: SmallVec<[_; 3]> = inputs[..1]
            .iter()
            .chain(outputs)
            .map(|tensor| ([rows, width(tensor)], [width(tensor) as isize, 1]))
            .collect();
        let mut inputs = SmallVec::<[Strided; 3]>::from_slice(inputs);
        inputs[0] = Strided { at: x, shape: &layouts[0].0, strides: &layouts[0].1, ..inputs[0] };
        let blocks = outputs.iter().zip(&layouts[1..]).map(|(whole, (shape, strides))| {
            let at = whole.at.skip(first * width(whole) * whole.size());
            Strided { at, shape, strides, dtype: whole.dtype }
        });
        let blocks = SmallVec::<[_; 2]>::from_iter(blocks);
        match op {
            Op::Composite(op, direction) => {
                composite::run(op, *direction, &inputs, &blocks, scratch, &|_| {})
            }
            _ => reduce::run(Reduction::Sum, 0b10, inputs[0], blocks[0], scratch),
        }
    })
}

/// The two contiguous `f32` tensors whose product is all that `program` computes. They are one for a square.
fn factors<'a>(program: &Program, operands: &[Strided<'a>]) -> Option<[Strided<'a>; 2]> {
    let step = program.single_step().filter(|step| step.dtype == DType::F32)?;
    let positions = match (step.op, step.args()) {
        (ScalarOp::Mul, &[Arg::Input(a), Arg::Input(b)]) => [a, b],
        (ScalarOp::Pow, &[Arg::Input(a), Arg::Constant(exponent)])
            if program.constants()[usize::from(exponent)].to::<f64>() == 2.0 =>
        {
            [a, a]
        }
        _ => return None,
    };
    Some(positions.map(|at| operands[usize::from(at)]))
        .filter(|both| both.iter().all(Strided::is_contiguous))
}

/// Sums each `len` products, none of which then leaves the registers.
fn dots(factors: [Strided; 2], len: usize, output: Strided) {
    parallel::split(output.len(), len, 1, &|rows| {
        for row in rows {
            // SAFETY: the row is in both factors, and ranges of rows are disjoint.
            unsafe {
                let [a, b] = factors.map(|x| x.at.skip(row * len * size_of::<f32>()).slice(len));
                output.at.skip(row * size_of::<f32>()).write(reduce::dot(a, b));
            }
        }
    });
}
