//! The composite primitives, as `Composite` describes them. Each op has a few kernels for a dtype and a direction:
//! its options and the length of its rows are arguments.

mod attention;
pub mod channel_norm;
mod ctc;
mod norm;
mod recurrent;
mod rotary;
mod row;

use cantus_runtime::op::{Composite, Direction};
use cantus_runtime::{Array, Fusion, Launch, Result, error};

use crate::kernels::index::gather::{INDEX, reported};
use crate::kernels::map::{Attached, Call};
use crate::kernels::shared::kernel::{GENERATED, NUMBER, PACK, WARP_SHUFFLE};
use crate::kernels::shared::strided::{Operands, Strided, bytes};
use crate::launcher::Launcher;
use attention::Attention;
use norm::Norm;
use row::{ROW, Rows};

/// A row never gets more than one block. So at most this many rows of at least this many bytes run as their
/// definitions, whose reductions spread over the GPU.
const FEW_ROWS: usize = 16;
const LONG_ROW: usize = 256 << 10;

pub fn has_kernel(op: &Composite, direction: Direction, inputs: &[Array], fusion: Fusion) -> bool {
    use Direction::{Backward, Forward};
    match (fusion, *op, direction) {
        (Fusion::None, Composite::Attention { causal, masks, dropout, .. }, _) => {
            attention::has_kernel(direction, causal, (masks.into(), dropout.is_some()), inputs)
        }
        (
            Fusion::None,
            Composite::Softmax { .. } | Composite::Norm { .. } | Composite::VarMean { .. },
            _,
        ) => {
            let (x, len) = (&inputs[0], inputs[0].shape().last().copied().unwrap_or(1));
            len * x.dtype().size() < LONG_ROW || x.layout().len() > FEW_ROWS * len
        }
        (Fusion::None, Composite::Recurrent { .. }, _) => inputs[0].shape().len() == 3,
        (
            Fusion::None,
            Composite::GridSample { .. }
            | Composite::NllLoss { .. }
            | Composite::ScatterProduct { .. },
            _,
        ) => false,
        (Fusion::None, ..)
        | (Fusion::Prologue(0), Composite::Softmax { .. } | Composite::Norm { .. }, Forward)
        | (Fusion::Prologue(5), Composite::ChannelNorm { .. }, Backward)
        | (Fusion::Epilogue, Composite::Norm { .. }, _)
        | (Fusion::Epilogue, Composite::ChannelNorm { .. }, Forward) => true,
        _ => false,
    }
}

/// The operands are those of `launch`.
pub fn run(
    launcher: &mut dyn Launcher,
    op: &Composite,
    direction: Direction,
    [inputs, outputs]: [&[Strided]; 2],
    launch: &Launch,
) -> Result<()> {
    let scratch = launch.scratch;
    match *op {
        Composite::Softmax { log } => {
            let (inputs, maps) = after_prologue(launcher, inputs, outputs, launch)?;
            softmax(launcher, log, direction, &maps, &inputs, &outputs[0])
        }
        Composite::Norm { centred, eps, has_weight, has_bias } => {
            let (inputs, maps) = after_prologue(launcher, inputs, outputs, launch)?;
            Norm { centred, eps, has_weight, has_bias }.run(
                launcher,
                direction,
                maps,
                [&inputs, outputs],
                launch,
            )
        }
        Composite::CrossEntropy { ignored, smoothing } => {
            cross_entropy(launcher, ignored, smoothing, direction, inputs, outputs)
        }
        Composite::Ctc => ctc::run(launcher, direction, inputs, outputs),
        Composite::VarMean { divisor } => var_mean(launcher, divisor, direction, inputs, outputs),
        Composite::ChannelMoments { groups } => {
            channel_norm::moments(launcher, groups, &inputs[0], outputs, scratch)
        }
        Composite::ChannelNorm { eps, own_moments } => match direction {
            Direction::Forward => {
                channel_norm::forward(launcher, eps, inputs, &outputs[0], launch.epilogue)
            }
            Direction::Backward => {
                channel_norm::backward(launcher, (eps, own_moments), [inputs, outputs], launch)
            }
        },
        Composite::RunningMoments { momentum, correction } => {
            channel_norm::running(launcher, momentum, correction, inputs, outputs)
        }
        Composite::Rotary { adjacent } => {
            rotary::run(launcher, adjacent, direction, inputs, &outputs[0])
        }
        Composite::GridSample { .. }
        | Composite::NllLoss { .. }
        | Composite::ScatterProduct { .. } => {
            unreachable!("it runs as its definition")
        }
        Composite::Attention { scale, causal, masks, dropout } => {
            Attention { scale, causal, direction, scratch }.run(
                launcher,
                (masks.into(), dropout),
                inputs,
                outputs,
            )
        }
        Composite::Recurrent { cell, reverse } => {
            recurrent::run(launcher, (cell, reverse), direction, [inputs, outputs], scratch)
        }
    }
}

/// The inputs of a kernel that runs its prologue by rows. It may write its first output over its first input.
fn after_prologue<'a>(
    launcher: &mut dyn Launcher,
    inputs: &[Strided],
    outputs: &[Strided],
    launch: &Launch<'a>,
) -> Result<(Operands, Attached<'a>)> {
    let (mut inputs, mut maps) = (Operands::from(inputs), Attached::default());
    if let Some(prologue) = launch.prologue {
        let call = Call::Rows(inputs[0].shape[inputs[0].shape.len() - 1]);
        maps.prologue(launcher, prologue, call, &mut inputs[0], &outputs[0])?;
    }
    Ok((inputs, maps))
}

fn softmax(
    launcher: &mut dyn Launcher,
    log: bool,
    direction: Direction,
    maps: &Attached,
    inputs: &[Strided],
    output: &Strided,
) -> Result<()> {
    const PARTS: &[&str] =
        &[NUMBER, WARP_SHUFFLE, PACK, GENERATED, ROW, include_str!("softmax.cu")];
    let (rows, dy) = (Rows::of(output, inputs), inputs.get(1).map_or(0, |dy| dy.address));
    let kernel = maps
        .add_to(rows.kernel("softmax", PARTS, direction))
        .words([log.into(), inputs[0].address, dy, output.address])
        .moves(bytes(&inputs[maps.has_prologue().into()..]), output.bytes());
    maps.launch(launcher, kernel, rows.blocks())
}

fn cross_entropy(
    launcher: &mut dyn Launcher,
    ignored: i64,
    smoothing: f64,
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
) -> Result<()> {
    const PARTS: &[&str] =
        &[NUMBER, WARP_SHUFFLE, INDEX, PACK, ROW, include_str!("cross_entropy.cu")];
    let rows = Rows::of(&inputs[0], &inputs[..1]);
    let classes = rows.len;
    let (status, stats, losses, dx) = match direction {
        Direction::Forward => {
            let status = launcher.status(Box::new(move |words| {
                error!(Index, "label {} is out of range for {classes} classes", reported(words))
            }))?;
            (status, &outputs[1], &outputs[0], 0)
        }
        Direction::Backward => (0, &inputs[2], &inputs[3], outputs[0].address),
    };
    rows.kernel("cross-entropy", PARTS, direction)
        .words([ignored as u64, smoothing.to_bits(), status, classes as u64])
        .words([inputs[0].address, inputs[1].address, stats.address, losses.address, dx])
        .moves(bytes(inputs), bytes(outputs))
        .launch_blocks(launcher, rows.blocks())
}

fn var_mean(
    launcher: &mut dyn Launcher,
    divisor: f64,
    direction: Direction,
    inputs: &[Strided],
    outputs: &[Strided],
) -> Result<()> {
    const PARTS: &[&str] = &[NUMBER, WARP_SHUFFLE, PACK, ROW, include_str!("var_mean.cu")];
    let rows = Rows::of(&inputs[0], &inputs[..1]);
    // Forward, the operands are the first three of the six.
    let addresses = inputs.iter().chain(outputs).map(|tensor| tensor.address);
    rows.kernel("var-mean", PARTS, direction)
        .words([divisor.to_bits()])
        .words(addresses.chain([0; 3]).take(6))
        .moves(bytes(inputs), bytes(outputs))
        .launch_blocks(launcher, rows.blocks())
}
