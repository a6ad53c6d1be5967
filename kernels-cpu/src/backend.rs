//! The door through which the runtime reaches the kernels. Every op has finished when it returns.

use cantus_runtime::op::{Direction, Fused, Program};
use cantus_runtime::{
    Allocator, Backend, Device, Epilogue, Fence, Op, Operand, Residence, Result, Tuning,
};
use smallvec::SmallVec;

use crate::strided::Strided;
use crate::{
    conv, copy, custom, fill, fused, gather, map, matmul, place, pool, reduce, scan, scatter, sort,
};

/// Smaller tensors stay in the cache between ops, so fusing them would only delay them.
const CHAINS_FROM: usize = 1 << 14;

/// The back end of a CPU device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

/// Starts a CPU device. All of them share one set of [`threads`](crate::threads).
pub fn spawn(name: &str) -> Device {
    Device::spawn(name, Residence::Host, || Box::new(Cpu)).offering(Box::new(|_, _| true)).tuned(
        Tuning {
            chains_from: Some(CHAINS_FROM),
            on_caller: Some(|op, inputs, output, scratch| Cpu.launch(op, inputs, output, scratch)),
        },
    )
}

fn all_strided<'a>(operands: &[Operand<'a>]) -> SmallVec<[Strided<'a>; 6]> {
    operands.iter().map(Strided::of).collect()
}

impl Backend for Cpu {
    fn launch(
        &mut self,
        op: &Op,
        inputs: &[Operand<'_>],
        output: Operand<'_>,
        scratch: &'static Allocator,
    ) -> Result<()> {
        if let Op::Map(program) = op
            && map::run_tiny(program, inputs, output)
        {
            return Ok(());
        }
        let inputs = all_strided(inputs);
        let (inputs, output) = (&inputs[..], Strided::of(&output));
        match op {
            Op::Fill(fill, ..) => fill::run(fill, output),
            Op::Copy => copy::run(inputs[0], output),
            Op::Place(place) => place::run(place, inputs, output, scratch)?,
            Op::Map(program) => map::run(program, inputs, &[output])?,
            Op::Reduce(reduction, axes) => {
                reduce::run(*reduction, *axes, inputs[0], output, scratch)?;
            }
            Op::Scan(scan, axis) => scan::run(*scan, *axis, inputs, output, scratch)?,
            Op::ArgSort { axis, descending } => {
                sort::run(*axis, *descending, inputs[0], output, scratch)?;
            }
            Op::Matmul => matmul::run(inputs, output, scratch, &|_| {})?,
            Op::Conv(conv) => conv::run(conv, inputs, output, scratch, &|_| {})?,
            Op::Pool(pooling, window) => pool::run(*pooling, window, inputs, output, scratch)?,
            Op::Gather(axis) => gather::run(*axis, inputs[0], inputs[1], output)?,
            Op::Scatter(write, axis) => scatter::run(*write, *axis, inputs, output, scratch)?,
            Op::Custom(kernel) => custom::run(kernel, inputs, output)?,
        }
        Ok(())
    }

    fn launch_chain(
        &mut self,
        program: &Program,
        inputs: &[Operand<'_>],
        outputs: &[Operand<'_>],
    ) -> Result<()> {
        map::run(program, &all_strided(inputs), &all_strided(outputs))
    }

    fn launch_then(
        &mut self,
        op: &Op,
        inputs: &[Operand<'_>],
        output: Operand<'_>,
        chain: Epilogue<'_>,
        scratch: &'static Allocator,
    ) -> Result<()> {
        let (inputs, output) = (all_strided(inputs), Strided::of(&output));
        let [operands, results] = [chain.inputs, chain.outputs].map(all_strided);
        map::run_behind(chain.program, &operands, &results, |finished| match op {
            Op::Conv(conv) => conv::run(conv, &inputs, output, scratch, finished),
            _ => matmul::run(&inputs, output, scratch, finished),
        })
    }

    fn launch_fused(
        &mut self,
        op: &Fused,
        direction: Direction,
        inputs: &[Operand<'_>],
        outputs: &[Operand<'_>],
        scratch: &'static Allocator,
    ) -> Result<()> {
        fused::run(op, direction, &all_strided(inputs), &all_strided(outputs), scratch)
    }

    fn update_all(
        &mut self,
        program: &Program,
        lists: &[Vec<Operand<'_>>],
        condition: Option<Operand<'_>>,
    ) -> Result<()> {
        // SAFETY: a condition is one `bool`.
        if condition.is_some_and(|flag| unsafe { Strided::of(&flag).at.read::<u8>() } == 0) {
            return Ok(());
        }
        lists.iter().try_for_each(|operands| map::update(program, &all_strided(operands)))
    }

    fn upload(&mut self, source: Operand<'_>, target: Operand<'_>) -> Result<()> {
        copy::run(Strided::of(&source), Strided::of(&target));
        Ok(())
    }

    fn download(&mut self, source: Operand<'_>, target: Operand<'_>) -> Result<()> {
        self.upload(source, target)
    }

    fn fence(&mut self) -> Option<Fence> {
        None
    }
}
