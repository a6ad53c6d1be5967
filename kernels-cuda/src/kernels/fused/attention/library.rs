//! Hands attention to cuDNN.
//!
//! Queries, keys and values go there as they lie, if they are aligned and their elements are apart. All
//! else goes in the layout of the outputs, by a copy if need be.

use cantus_runtime::op::Direction;
use cantus_runtime::{Allocator, Buffer, DType, Result};

use super::Attention;
use crate::kernels::copy;
use crate::kernels::strided::Strided;
use crate::kernels::walk::VECTOR_BYTES;
use crate::launcher::{Geometry, Launcher, Problem, Routine};

/// Each new shape costs cuDNN a compile, which decoding would pay for every token.
const FEWEST_POSITIONS: usize = 64;

/// What every cuDNN 9 takes in both directions, on every GPU that it has attention for.
const WIDEST: usize = 128;
const WIDTH_MULTIPLE: usize = 8;

pub fn suits(attention: Attention, inputs: &[Strided]) -> bool {
    let (q, v) = (&inputs[0], &inputs[2]);
    let (queries, keys) = (q.shape[2], v.shape[2]);
    let fits = |width: usize| width <= WIDEST && width.is_multiple_of(WIDTH_MULTIPLE);
    let largest = q.shape[0] * q.shape[1] * queries.max(keys) * q.shape[3].max(v.shape[3]);
    q.dtype.is_half()
        && fits(q.shape[3])
        && fits(v.shape[3])
        && queries.min(keys) >= FEWEST_POSITIONS
        && (!attention.causal || queries == keys)
        && largest <= i32::MAX as usize
}

/// The geometry of `x`, if cuDNN can read it in place.
fn in_place(x: &Strided) -> Option<Geometry> {
    let shape: [usize; 4] = std::array::from_fn(|axis| x.shape[axis]);
    let mut axes = [0, 1, 2];
    axes.sort_by_key(|&axis| (shape[axis] == 1, x.steps[axis]));
    let (mut strides, mut extent) = ([1; 4], shape[3]);
    for axis in axes {
        let own = usize::try_from(x.steps[axis]).ok()? / x.size();
        strides[axis] = if shape[axis] == 1 { extent } else { own };
        if strides[axis] < extent || !strides[axis].is_multiple_of(WIDTH_MULTIPLE) {
            return None;
        }
        extent = strides[axis] * shape[axis];
    }
    let fits = x.address.is_multiple_of(VECTOR_BYTES as u64) && extent <= i32::MAX as usize;
    fits.then_some(Geometry { shape, strides })
}

/// For inputs that start with `q`, `k` and `v`.
pub fn problem(attention: Attention, inputs: &[Strided]) -> Problem {
    let copied = |x: &Strided| Geometry::by_position(std::array::from_fn(|axis| x.shape[axis]));
    let Attention { scale, causal, direction, .. } = attention;
    Problem {
        routine: Routine::Attention { scale: (scale as f32).to_bits(), causal, direction },
        dtype: inputs[0].dtype,
        tensors: inputs[..3].iter().map(|x| in_place(x).unwrap_or_else(|| copied(x))).collect(),
    }
}

/// Returns false, with the outputs unwritten, if cuDNN refuses.
pub fn run(
    attention: Attention,
    launcher: &mut dyn Launcher,
    inputs: &[Strided],
    outputs: &[Strided],
) -> Result<bool> {
    let scratch = attention.scratch;
    let mut tensors = Vec::new();
    for (position, input) in inputs.iter().enumerate() {
        tensors.push(match input.shape.len() {
            _ if position < 3 && in_place(input).is_some() => (input.clone(), None),
            4 => copy::packed(launcher, &exchanged(input), scratch)?,
            _ => copy::packed(launcher, input, scratch)?,
        });
    }
    tensors.extend(outputs.iter().map(|output| (output.clone(), None)));
    if attention.direction == Direction::Backward {
        let (sums, buffer) = Strided::temporary(&inputs[4].shape, DType::F32, scratch)?;
        tensors.push((sums, Some(buffer)));
    }
    let addresses: Vec<u64> = tensors.iter().map(|(tensor, _)| tensor.address).collect();
    launcher.solve(&problem(attention, inputs), &addresses, scratch)
}

/// A tensor in scratch, laid out as the outputs are.
pub fn by_position(
    [batch, heads, positions, width]: [usize; 4],
    dtype: DType,
    scratch: &'static Allocator,
) -> Result<(Strided, Buffer)> {
    let (stored, buffer) = Strided::temporary(&[batch, positions, heads, width], dtype, scratch)?;
    Ok((exchanged(&stored), buffer))
}

/// With its heads and positions exchanged.
fn exchanged(tensor: &Strided) -> Strided {
    let mut view = tensor.clone();
    view.shape.swap(1, 2);
    view.steps.swap(1, 2);
    view
}
