//! The door through which the runtime reaches the kernels. Every op has finished when it returns.

use cantus_runtime::op::{Composite, ConvForm, Direction, Program};
use cantus_runtime::{
    Array, Backend, Capabilities, Device, Fence, Fusion, Launch, Layout, Op, Prologue, Residence,
    Result, TensorRef, TensorRefs,
};
use smallvec::SmallVec;

use crate::epilogue::with_epilogue;
use crate::map::FUSES_FROM;
use crate::strided::{Strided, all_strided};
use crate::{
    composite, copy, custom, fill, gather, linalg, map, place, pool, product, prologue, quantized,
    reduce, scan, scatter, sort,
};

/// A product is held back for an epilogue only if it has at most this many terms in a sum, or this many
/// in all. Beside any other an epilogue saves little, and the wait could cost much.
const SHORT_SUM: usize = 256;
const SHORT_PRODUCT: usize = 1 << 28;

/// The back end of a CPU device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

/// Starts a CPU device. All of them share one set of [`threads`](crate::threads).
pub fn spawn(name: &str) -> Device {
    let capabilities = Capabilities {
        has_kernel,
        on_caller: Some(|launch| Cpu.launch(launch)),
        stand_in: None,
        channels_last: |form, _| form != ConvForm::Weight,
    };
    Device::spawn(name, Residence::Host, || Box::new(Cpu)).with_capabilities(capabilities)
}

/// See [`Capabilities::has_kernel`].
pub fn has_kernel(op: &Op, inputs: &[Array], len: usize, fusion: Fusion) -> bool {
    match (fusion, op) {
        (Fusion::None, Op::Composite(Composite::GridSample { .. }, _)) => {
            composite::can_sample(inputs)
        }
        (Fusion::None, _) => !matches!(op, Op::Composite(Composite::RunningMoments { .. }, _)),
        (Fusion::Prologue(0), _) => !inputs.is_empty() && prologue::takes_prologue(op, inputs),
        (
            Fusion::Epilogue,
            Op::Map(_) | Op::Composite(Composite::ChannelNorm { .. }, Direction::Forward),
        ) => len >= FUSES_FROM,
        (Fusion::Epilogue, Op::Matmul { .. } | Op::Conv(_))
            if let Some(terms) = op.terms(inputs) =>
        {
            len >= FUSES_FROM && (terms <= SHORT_SUM || len.saturating_mul(terms) <= SHORT_PRODUCT)
        }
        _ => false,
    }
}

/// Out of line, so that a tiny map does not pay for its frame.
#[inline(never)]
fn dispatch(launch: &Launch) -> Result<()> {
    let Launch { op, scratch, .. } = *launch;
    // Filled where they lie, since moving the lists would show in a tiny reduction.
    let mut inputs = SmallVec::<[Strided; 6]>::new();
    let mut outputs = SmallVec::<[Strided; 6]>::new();
    launch.inputs.iter().for_each(|input| inputs.push(Strided::of(input)));
    launch.outputs.iter().for_each(|output| outputs.push(Strided::of(output)));
    let (inputs, output) = (&inputs[..], outputs[0]);
    if let Some(Prologue { map, output, is_stored, .. }) = launch.prologue {
        return prologue::run_after(op, map, (output, is_stored), inputs, &outputs, scratch);
    }
    match op {
        Op::Fill(fill, ..) => fill::run(fill, output),
        Op::Copy => copy::run(inputs[0], output),
        Op::Bitcast(_) => {
            let packed = Layout::packed(inputs[0].shape)?;
            copy::run(inputs[0], Strided::within(output.at, &packed, inputs[0].dtype));
        }
        Op::Place(place) => place::run(place, inputs, output, scratch)?,
        Op::Map(program) => map::run(program, inputs, &outputs)?,
        Op::Reduce(reduction, axes) => {
            reduce::run(*reduction, *axes, inputs[0], output, scratch)?;
        }
        Op::Scan(scan, axis) => scan::run(*scan, *axis, inputs, output, scratch)?,
        Op::ArgSort { axis, descending, .. } => {
            sort::run(*axis, *descending, inputs[0], output, scratch)?;
        }
        Op::Matmul { .. } | Op::Conv(_) => product::run(launch, inputs, output)?,
        Op::Dequantize(_) | Op::QuantizedMatmul => quantized::run(inputs, output, scratch)?,
        Op::Pool(pooling, window) => pool::run(*pooling, window, inputs, output, scratch)?,
        Op::Gather(axis) => gather::run(*axis, inputs[0], inputs[1], output)?,
        Op::Scatter(write, axis) => scatter::run(*write, *axis, inputs, output, scratch)?,
        Op::Linalg(routine) => linalg::run(*routine, inputs, &outputs, scratch)?,
        Op::Fft(fft) => linalg::fft(*fft, inputs[0], output, scratch)?,
        Op::Composite(op, direction) => with_epilogue(launch, false, |finished| {
            composite::run(op, *direction, inputs, &outputs, scratch, finished)
        })?,
        Op::Custom(kernel) => custom::run(kernel, inputs, &outputs)?,
    }
    Ok(())
}

impl Backend for Cpu {
    fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        if let (Op::Map(program), &[output]) = (launch.op, launch.outputs)
            && map::run_tiny(program, launch.inputs, output)
        {
            return Ok(());
        }
        dispatch(launch)
    }

    fn update_all(
        &mut self,
        program: &Program,
        lists: &[TensorRefs<'_>],
        condition: Option<TensorRef<'_>>,
    ) -> Result<()> {
        // SAFETY: a condition is one `bool`.
        if condition.is_some_and(|flag| unsafe { Strided::of(&flag).at.read::<u8>() } == 0) {
            return Ok(());
        }
        lists.iter().try_for_each(|operands| {
            let operands = all_strided(operands);
            map::run(program, &operands, &operands[..program.results().len()])
        })
    }

    fn upload(&mut self, source: TensorRef<'_>, target: TensorRef<'_>) -> Result<()> {
        copy::run(Strided::of(&source), Strided::of(&target));
        Ok(())
    }

    fn download(&mut self, source: TensorRef<'_>, target: TensorRef<'_>) -> Result<()> {
        self.upload(source, target)
    }

    fn fence(&mut self) -> Option<Fence> {
        None
    }
}
