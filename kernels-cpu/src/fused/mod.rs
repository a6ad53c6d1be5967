//! The fast paths. Each passes over a row, or a block of scores, while that is in the cache.

mod attention;
mod cross_entropy;
mod norm;
mod real;
mod row;
mod softmax;

use cantus_runtime::op::{Direction, Fused};
use cantus_runtime::{Allocator, Result};

use crate::number::with_float;
use crate::scratch::all_widened;
use crate::strided::Strided;
use real::Real;

pub fn run(
    op: &Fused,
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
    scratch: &'static Allocator,
) -> Result<()> {
    all_widened(
        inputs,
        outputs,
        scratch,
        &|inputs, outputs| with_float!(inputs[0].dtype, T => typed::<T>(op, direction, inputs, outputs, scratch)),
    )
}

fn typed<T: Real>(
    op: &Fused,
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
    scratch: &'static Allocator,
) -> Result<()> {
    use Direction::{Backward, Forward};
    match (*op, direction) {
        (Fused::Softmax { log }, Forward) => softmax::forward::<T>(log, inputs[0], outputs[0]),
        (Fused::Softmax { log }, Backward) => softmax::backward::<T>(log, inputs, outputs[0]),
        (Fused::Norm { centred, eps, has_weight, has_bias }, _) => {
            let norm = norm::Norm { centred, eps, has_weight, has_bias };
            match direction {
                Forward => norm.forward::<T>(inputs, outputs),
                Backward => norm.backward::<T>(inputs, outputs, scratch)?,
            }
        }
        (Fused::CrossEntropy { ignored, smoothing }, Forward) => {
            cross_entropy::forward::<T>(ignored, smoothing, inputs, outputs)?;
        }
        (Fused::CrossEntropy { ignored, smoothing }, Backward) => {
            cross_entropy::backward::<T>(ignored, smoothing, inputs, outputs[0]);
        }
        (Fused::Attention { scale, causal }, _) => {
            let attention = attention::Attention::<T>::new(scale, causal, inputs);
            match direction {
                Forward => attention.forward(outputs),
                Backward => attention.backward(&inputs[3..], outputs),
            }
        }
    }
    Ok(())
}
