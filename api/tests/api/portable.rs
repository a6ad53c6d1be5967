//! The fused kernels with fewer of x86's extensions or none, as other processors run them. The kernels' own tests do
//! the same for each primitive.

use cantus::prelude::*;
use cantus_cpu::Instructions;

use crate::fixtures::{random, values};
use crate::trace::alone;

type Op = fn(&Tensor) -> Tensor;

/// The result and its gradient.
fn both_passes(op: Op) -> Vec<f64> {
    let x = random(&[4, 67, 75], 1).cast(DType::F32).requires_grad();
    let y = op(&x);
    [values(&y), values(&y.sin().sum_all().backward().unwrap().wrt(&x))].concat()
}

#[test]
fn the_portable_loops_agree_with_the_fast_ones() {
    // Only products are summed in another order.
    let ops: [(Op, f64); 6] = [
        (|x| (x.gelu() * x + 1.0).tanh(), 0.0),
        (|x| x.softmax(-1) + x.log_softmax(-1), 0.0),
        (|x| x.layer_norm(75) * x.rms_norm(75), 0.0),
        (|x| x.flatten(0, 1).cross_entropy(&x.flatten(0, 1).argmin(-1)), 0.0),
        (|x| x.attention_with(x, x, Attention::new().causal(true)), 1e-4),
        (|x| (x.matmul(&x.t()) / 75.0).tanh(), 1e-4),
    ];
    alone(|| {
        let fast = ops.map(|(op, _)| both_passes(op));
        for narrower in [Instructions::Avx2, Instructions::Portable] {
            cantus_cpu::limit_instructions(narrower);
            for (number, ((op, tolerance), fast)) in ops.into_iter().zip(&fast).enumerate() {
                for (got, want) in both_passes(op).into_iter().zip(fast) {
                    assert!(
                        (got - want).abs() <= tolerance,
                        "op {number}, {narrower:?}: {got} is not {want}"
                    );
                }
            }
        }
    });
}
