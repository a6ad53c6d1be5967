//! Layer norm and RMS norm. The gradients of weight and bias are summed over bands of rows, and then
//! over the bands by an ordinary reduction.

use cantus_runtime::op::{Direction, Reduction};
use cantus_runtime::{Allocator, Result};

use super::row::{ROW, Rows};
use crate::kernels::kernel::{Kernel, NUMBER, WARP_SHUFFLE};
use crate::kernels::reduce;
use crate::kernels::strided::Strided;
use crate::kernels::walk::VECTOR_BYTES;
use crate::launcher::Launcher;

const BAND: usize = 32;

pub struct Norm {
    pub centred: bool,
    pub eps: f64,
    pub has_weight: bool,
    pub has_bias: bool,
}

impl Norm {
    pub fn run(
        &self,
        launcher: &mut dyn Launcher,
        direction: Direction,
        inputs: &[Strided],
        outputs: &[Strided],
        scratch: &'static Allocator,
    ) -> Result<()> {
        let (x, last, rows) = (&inputs[0], inputs.len() - 1, Rows::of(&inputs[0]));
        let address = |has: bool, position: usize| if has { inputs[position].address } else { 0 };
        let [bias, stats, dy] = match direction {
            Direction::Forward => [address(self.has_bias, last), outputs[1].address, 0],
            Direction::Backward => [0, inputs[last - 1].address, inputs[last].address],
        };
        rows.kernel("norm", &[NUMBER, WARP_SHUFFLE, ROW, include_str!("norm.cu")], direction)
            .words([
                self.centred.into(),
                self.eps.to_bits(),
                x.address,
                address(self.has_weight, 1),
            ])
            .words([bias, stats, dy, outputs[0].address])
            .launch_blocks(launcher, rows.blocks())?;
        match direction {
            Direction::Backward if outputs.len() > 1 => {
                self.affine(launcher, x, [stats, dy], &outputs[1..], scratch)
            }
            _ => Ok(()),
        }
    }

    fn affine(
        &self,
        launcher: &mut dyn Launcher,
        x: &Strided,
        [stats, dy]: [u64; 2],
        gradients: &[Strided],
        scratch: &'static Allocator,
    ) -> Result<()> {
        let Rows { count, len, .. } = Rows::of(x);
        let (bands, packs) = (count.div_ceil(BAND), len.div_ceil(VECTOR_BYTES / x.size()));
        let sums =
            gradients.iter().map(|wide| Strided::temporary(&[bands, len], wide.dtype, scratch));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        let address = |has: bool, position: usize| if has { sums[position].0.address } else { 0 };
        Kernel::new("affine", &[NUMBER, WARP_SHUFFLE, ROW, include_str!("affine.cu")])
            .dtype("T", x.dtype)
            .constant("BAND", BAND)
            .counts([count, len, bands * packs])
            .divisor(packs)
            .words([x.address, stats, dy])
            .words([address(self.has_weight, 0), address(self.has_bias, sums.len() - 1)])
            .launch_threads(launcher, bands * packs)?;
        sums.iter().zip(gradients).try_for_each(|((sums, _), gradient)| {
            reduce::run(launcher, Reduction::Sum, 1, sums, gradient, scratch)
        })
    }
}
