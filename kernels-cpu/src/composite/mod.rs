//! The kernels of the composite primitives. Each passes over a row, or a block of scores,
//! while that is in the cache.

mod attention;
mod channel_norm;
mod cross_entropy;
mod ctc;
mod grid_sample;
mod norm;
mod real;
mod recurrent;
mod rotary;
mod row;
mod scatter_product;
mod softmax;
mod var_mean;

use cantus_runtime::op::{Composite, Direction};
use cantus_runtime::{Allocator, Result};

use crate::matmul::finish::Finished;
use crate::number::with_float;
use crate::strided::Strided;
use crate::widen::all_widened;
pub use grid_sample::can_sample;
use real::Real;

/// Only a kernel that takes an epilogue calls `finished`.
pub fn run(
    op: &Composite,
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
    scratch: &'static Allocator,
    finished: Finished,
) -> Result<()> {
    let kernel = |inputs: &[Strided], outputs: &[Strided]| with_float!(inputs[0].dtype.widened(), T => typed::<T>(op, direction, inputs, outputs, scratch, finished));
    match op {
        // These widen half types themselves, a piece at a time.
        Composite::Attention { .. }
        | Composite::ChannelMoments { .. }
        | Composite::ChannelNorm { .. }
        | Composite::Rotary { .. } => kernel(inputs, outputs),
        _ => all_widened(inputs, outputs, scratch, &kernel),
    }
}

fn typed<T: Real>(
    op: &Composite,
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
    scratch: &'static Allocator,
    finished: Finished,
) -> Result<()> {
    use Direction::{Backward, Forward};
    match (*op, direction) {
        (Composite::Softmax { log }, Forward) => softmax::forward::<T>(log, inputs[0], outputs[0]),
        (Composite::Softmax { log }, Backward) => softmax::backward::<T>(log, inputs, outputs[0]),
        (Composite::Norm { centred, eps, has_weight, has_bias }, _) => {
            let norm = norm::Norm { centred, eps, has_weight, has_bias };
            match direction {
                Forward => norm.forward::<T>(inputs, outputs),
                Backward => norm.backward::<T>(inputs, outputs, scratch)?,
            }
        }
        (Composite::CrossEntropy { ignored, smoothing }, Forward) => {
            cross_entropy::forward::<T>(ignored, smoothing, inputs, outputs)?;
        }
        (Composite::CrossEntropy { ignored, smoothing }, Backward) => {
            cross_entropy::backward::<T>(ignored, smoothing, inputs, outputs[0]);
        }
        (Composite::NllLoss { ignored }, _) => cross_entropy::nll::<T>(ignored, inputs, outputs)?,
        (Composite::Ctc, Forward) => ctc::forward::<T>(inputs, outputs, scratch)?,
        (Composite::Ctc, Backward) => ctc::backward::<T>(inputs, outputs[0], scratch)?,
        (Composite::VarMean { divisor }, Forward) => {
            var_mean::forward::<T>(divisor, inputs[0], outputs)
        }
        (Composite::VarMean { divisor }, Backward) => {
            var_mean::backward::<T>(divisor, inputs, outputs[0])
        }
        (Composite::ScatterProduct { axis, .. }, Forward) => {
            scatter_product::forward::<T>(axis, inputs, outputs[0])?
        }
        (Composite::ScatterProduct { axis, .. }, Backward) => {
            scatter_product::backward::<T>(axis, inputs, outputs[0], scratch)?
        }
        (Composite::ChannelMoments { groups }, _) => {
            channel_norm::moments::<T>(groups, inputs[0], outputs, scratch)?
        }
        (Composite::ChannelNorm { eps, .. }, Forward) => {
            channel_norm::forward::<T>(eps, inputs, outputs[0], scratch, finished)?
        }
        (Composite::ChannelNorm { eps, own_moments }, Backward) => {
            channel_norm::backward::<T>(eps, own_moments, inputs, outputs, scratch)?
        }
        (Composite::RunningMoments { .. }, _) => unreachable!("it runs as its definition"),
        (Composite::Rotary { adjacent }, Forward) => {
            rotary::turn(adjacent, T::ONE, [outputs[0], inputs[0], inputs[1], inputs[2]])
        }
        (Composite::Rotary { adjacent }, Backward) => {
            rotary::turn(adjacent, T::of(-1.0), [outputs[0], inputs[2], inputs[0], inputs[1]])
        }
        (Composite::GridSample { border, align_corners }, _) => {
            grid_sample::run::<T>((border, align_corners), direction, inputs, outputs, scratch)?
        }
        (Composite::Recurrent { cell, reverse }, _) => {
            recurrent::run::<T>((cell, reverse), direction, inputs, outputs, scratch)?
        }
        (Composite::Attention { scale, causal, masks, dropout }, _) => {
            let attention =
                attention::Attention::<T>::new(scale, causal, masks.into(), dropout, inputs);
            match direction {
                Forward => attention.forward(outputs, scratch)?,
                Backward => attention.backward(&inputs[inputs.len() - 4..], outputs, scratch)?,
            }
        }
    }
    Ok(())
}
