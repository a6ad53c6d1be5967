//! The vectorised `f32` functions beside double precision, over all exponents.

use cantus_runtime::Array;
use cantus_runtime::op::ScalarOp::{self, *};

use crate::sample::*;
use crate::scalar_ops::apply;

/// An op, its reference, and its largest error in units of the last place.
pub type Bound = (ScalarOp, fn(f64) -> f64, f64);

pub const BOUNDS: [Bound; 9] = [
    (Exp, f64::exp, 1.5),
    (Expm1, f64::exp_m1, 2.0),
    (Log, f64::ln, 1.5),
    (Log1p, f64::ln_1p, 2.0),
    (Tanh, f64::tanh, 2.0),
    (Sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 2.5),
    (Erf, libm::erf, 1.5),
    (Sin, f64::sin, 1.0),
    (Cos, f64::cos, 1.0),
];

/// Evenly spaced bit patterns, evenly spaced small numbers, and the neighbours of each threshold.
pub fn arguments() -> Vec<f32> {
    let mut all: Vec<f32> = (0..=u32::MAX).step_by(40_009).map(f32::from_bits).collect();
    all.extend((-50_000..50_000).map(|i| i as f32 * 2.1e-4));
    let edges = [
        0.0,
        f32::MIN_POSITIVE,
        1e-8,
        0.625,
        1.0,
        4.0,
        10.0,
        20.0,
        87.336_55,
        88.722_84,
        103.972_08,
        1e8,
        1e9,
        f32::INFINITY,
    ];
    let zeros = (1..200).map(|i| i as f32 * std::f32::consts::FRAC_PI_2);
    for bits in edges.into_iter().chain(zeros).map(f32::to_bits) {
        all.extend((bits.saturating_sub(4)..bits + 4).map(f32::from_bits).flat_map(|x| [x, -x]));
    }
    all
}

#[test]
fn errors_stay_within_their_bounds() {
    let arguments = arguments();
    let x = Array::from_vec(arguments.clone(), &[arguments.len()], device()).unwrap();
    for (op, reference, bound) in BOUNDS {
        for (&x, found) in arguments.iter().zip(read::<f32>(&apply(op, &[&x]))) {
            let exact = reference(x.into());
            let nearest = exact as f32;
            if !nearest.is_finite() || exact == 0.0 {
                assert!(identical(found.into(), nearest.into()), "{op:?}({x:e}) is {found:e}");
                continue;
            }
            let unit = f64::from(nearest.abs().next_up() - nearest.abs()).min(2f64.powi(104));
            let error = (f64::from(found) - exact).abs() / unit;
            assert!(error <= bound, "{op:?}({x:e}) is {found:e}, {error} units from {exact:e}");
        }
    }
}
