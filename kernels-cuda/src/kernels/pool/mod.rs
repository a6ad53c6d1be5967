//! Slides a window over planes, with a thread for each element of the result.

use cantus_runtime::op::{Fill, Pooling, Window};
use cantus_runtime::{Result, sort_by_key};

use crate::kernels::fill;
use crate::kernels::shared::kernel::{Kernel, NUMBER};
use crate::kernels::shared::strided::{PerAxis, Strided};
use crate::kernels::shared::walk::{Axis, Walk};
use crate::launcher::Launcher;

pub fn run(
    launcher: &mut dyn Launcher,
    pooling: Pooling,
    window: &Window,
    input: &Strided,
    output: &Strided,
) -> Result<()> {
    if input.len() == 0 {
        let blank = if pooling == Pooling::Max { f64::NEG_INFINITY } else { 0.0 };
        return fill::run(launcher, &Fill::Constant(blank.into()), output);
    }
    let row = input.shape.len() - 2;
    let planes = (0..row).map(|axis| Axis::new(input.shape[axis], &[input.steps[axis], 0, 0]));
    let coordinates =
        [Axis::new(output.shape[row], &[0, 1, 0]), Axis::new(output.shape[row + 1], &[0, 0, 1])];
    // A thread's number is the place in memory of its element.
    let mut axes = PerAxis::from_iter(output.steps.iter().zip(planes.chain(coordinates)));
    sort_by_key(&mut axes, |(step, _)| std::cmp::Reverse(**step));
    let walk = Walk::new(3, axes.into_iter().map(|(_, axis)| axis));
    let kind = match pooling {
        Pooling::ArgMax => 0,
        Pooling::Sum => 1,
        Pooling::Spread => 2,
        Pooling::Max => 3,
    };
    let mut kernel = Kernel::new("pool", &[NUMBER, include_str!("pool.cu")])
        .dtype("T", input.dtype)
        .constant("POOLING", kind)
        .words([input.address, output.address]);
    for i in 0..2 {
        kernel = kernel
            .counts([window.input[i], window.output[i], window.kernel[i], window.padding[i]])
            .divisor(window.stride[i])
            .divisor(window.dilation[i])
            .steps([input.steps[row + i]]);
    }
    kernel
        .walk("RANK", &walk)
        .moves(input.bytes(), output.bytes())
        .launch_threads(launcher, walk.len())
}
