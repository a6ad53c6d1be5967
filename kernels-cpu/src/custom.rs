//! Runs the user's kernel. It stays on the actor and is not counted against the cores, because it may
//! block or start threads of its own.

use cantus_runtime::Result;
use cantus_runtime::op::Kernel;

use crate::copy;
use crate::strided::{Strided, Word};

pub fn run(kernel: &Kernel, inputs: &[Strided], output: Strided) -> Result<()> {
    copy::fill(Word::default().source(), output);
    let elements = inputs.iter().map(|input| {
        // SAFETY: a custom kernel's inputs are contiguous, and none is donated.
        let bytes = unsafe { input.at.slice(input.len() * input.size()) };
        cantus_runtime::elements(bytes, input.shape, input.dtype)
    });
    // SAFETY: the output is packed, and this op's alone.
    let bytes = unsafe { output.at.slice_mut(output.len() * output.size()) };
    let mut output = cantus_runtime::elements_mut(bytes, output.shape, output.dtype);
    (kernel.run)(&elements.collect::<Vec<_>>(), &mut output)
}
