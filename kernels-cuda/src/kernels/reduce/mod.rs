//! Sums, products, extremes and their positions, over any set of axes.

pub mod columns;
pub mod reducer;

use std::cmp::Reverse;

use cantus_runtime::op::Reduction;
use cantus_runtime::{Allocator, Result, sort_by_key};

use crate::kernels::shared::strided::{PerAxis, Strided};
use crate::kernels::shared::walk::{Axis, VECTOR_BYTES, Walk};
use crate::launcher::Launcher;
use reducer::{Reads, Reducer, reach};

pub fn run(
    launcher: &mut dyn Launcher,
    reduction: Reduction,
    axes: u64,
    input: &Strided,
    output: &Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    let is_reduced = |axis: usize| axes >> axis & 1 == 1;
    let kept = Walk::over(&[input], |axis| !is_reduced(axis));
    let chosen = (0..input.shape.len()).filter(|&axis| is_reduced(axis));
    let mut reduced: PerAxis<Axis> = chosen.map(|axis| Axis::of(&[input], axis)).collect();
    sort_by_key(&mut reduced, |axis| Reverse(reach(axis)));
    let mut reduced = Walk::new(1, reduced);

    if reduction == Reduction::Sum && columns::suits(input, &kept, &reduced) {
        return columns::sum(launcher, input, &reduced, output, scratch);
    }
    let width = VECTOR_BYTES / input.size();
    let in_packs = reduced.has_aligned_rows(0, input, VECTOR_BYTES)
        && reduced.inner().len.is_multiple_of(width)
        && kept.axes.iter().all(|axis| axis.steps[0] % VECTOR_BYTES as isize == 0);
    if in_packs {
        reduced.bundle(width);
    }
    let reads = if in_packs { Reads::Pack } else { Reads::Element };
    let reducer = Reducer { reduction, dtype: input.dtype, output: output.address, scratch };
    reducer.stage(launcher, reads, input.address, &kept, &reduced)
}
