//! Complex functions on their cuts and at the ends of the range.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, PI};

use cantus_runtime::op::ScalarOp::{self, *};
use cantus_runtime::{Array, c64, c128};

use crate::sample::*;
use crate::scalar_ops::apply;

const INF: f64 = f64::INFINITY;

#[track_caller]
fn check(op: ScalarOp, args: &[[f64; 2]], expected: [f64; 2]) {
    let array =
        |&[re, im]: &[f64; 2]| Array::from_vec(vec![c128::new(re, im)], &[], device()).unwrap();
    let inputs: Vec<_> = args.iter().map(array).collect();
    let found = read::<c128>(&apply(op, &Vec::from_iter(&inputs)))[0];
    let near = |a: f64, b: f64| a.to_bits() == b.to_bits() || (a / b - 1.0).abs() < 1e-14;
    assert!(
        near(found.re, expected[0]) && near(found.im, expected[1]),
        "{op:?}{args:?} is {found:?}"
    );
}

#[test]
fn the_sign_of_zero_picks_the_side_of_a_cut() {
    for sign in [1.0, -1.0] {
        let zero = 0.0 * sign;
        check(Sqrt, &[[-4.0, zero]], [0.0, 2.0 * sign]);
        check(Sqrt, &[[-0.0, zero]], [0.0, zero]);
        check(Sqrt, &[[-INF, sign]], [0.0, INF * sign]);
        check(Log, &[[-1.0, zero]], [0.0, PI * sign]);
        check(Log, &[[-0.0, zero]], [-INF, PI * sign]);
        check(Exp, &[[0.0, zero]], [1.0, zero]);
        check(Tanh, &[[zero, zero]], [zero, zero]);
        check(Sin, &[[zero, zero]], [zero, zero]);
        let (acosh_of_2, atanh_of_half) = ((2.0 + 3f64.sqrt()).ln(), 3f64.ln() / 2.0);
        check(Asin, &[[2.0, zero]], [FRAC_PI_2, acosh_of_2 * sign]);
        check(Acos, &[[-2.0, zero]], [PI, -acosh_of_2 * sign]);
        check(Acosh, &[[-2.0, zero]], [acosh_of_2, PI * sign]);
        check(Asinh, &[[zero, 2.0]], [acosh_of_2 * sign, FRAC_PI_2]);
        check(Atanh, &[[2.0, zero]], [atanh_of_half, FRAC_PI_2 * sign]);
        check(Atan, &[[zero, 2.0]], [FRAC_PI_2 * sign, atanh_of_half]);
        check(Log1p, &[[-2.0, zero]], [0.0, PI * sign]);
        check(Pow, &[[-8.0, zero], [1.0 / 3.0, 0.0]], [1.0, 3f64.sqrt() * sign]);
    }
    check(Pow, &[[0.0, 0.0], [0.0, 0.0]], [1.0, 0.0]);
    check(Pow, &[[0.0, 0.0], [2.0, 1.0]], [0.0, 0.0]);
}

#[test]
fn nothing_overflows_or_cancels_needlessly() {
    let (max, least) = (f64::MAX, f64::from_bits(1));
    check(Div, &[[max, max], [max, max]], [1.0, 0.0]);
    check(Div, &[[least, 2.0 * least], [3.0 * least, 4.0 * least]], [0.44, 0.08]);
    check(Div, &[[1.0, -1.0], [0.0, 0.0]], [INF, -INF]);
    check(Sqrt, &[[0.0, max]], [(max / 2.0).sqrt(); 2]);
    check(Sqrt, &[[0.0, 2.0 * least]], [least.sqrt(); 2]);
    check(Log, &[[max, max]], [max.ln() + LN_2 / 2.0, FRAC_PI_4]);
    check(Log, &[[1.0, 1e-10]], [5e-21, 1e-10]);
    for op in [Expm1, Log1p, Asin, Atan, Asinh, Atanh] {
        check(op, &[[1e-20, -2e-20]], [1e-20, -2e-20]);
    }
    check(Asinh, &[[1e200, -1e200]], [1e200f64.ln() + 1.5 * LN_2, -FRAC_PI_4]);
    check(Atanh, &[[1e200, -1e200]], [5e-201, -FRAC_PI_2]);
    check(Sigmoid, &[[-1000.0, 0.0]], [0.0, 0.0]);
    let root = 355f64.exp();
    check(Exp, &[[710.0, 0.8]], [root * 0.8f64.cos() * root, root * 0.8f64.sin() * root]);
    check(Exp, &[[800.0, 0.0]], [INF, 0.0]);
    check(Cosh, &[[-710.0, 0.0]], [root / 2.0 * root, -0.0]);
    check(Tanh, &[[1000.0, 1.0]], [1.0, 0.0]);
    check(Tan, &[[1.0, -1000.0]], [0.0, -1.0]);
    let large = Array::from_vec(vec![c64::new(3e38, 3e38)], &[1], device()).unwrap();
    assert_eq!(read::<c64>(&apply(Div, &[&large, &large])), [c64::new(1.0, 0.0)]);
}
