//! Updates in place, through `commit`.

use std::sync::Arc;

use cantus_runtime::op::{Binding, Expr, Program, ScalarOp};
use cantus_runtime::{Array, DType, Scalar, Update, View, commit};

use crate::map::{random_formulas, step_by_step};
use crate::sample::*;

/// The first inputs are the states.
fn check(program: Program, inputs: &[&Sample], condition: Option<bool>) {
    let (states, operands) = inputs.split_at(program.results().len());
    let expected = match condition {
        Some(false) => states.iter().map(|state| state.values.clone()).collect(),
        _ => step_by_step(&program, inputs),
    };
    let mut states: Vec<_> =
        states.iter().map(|state| state.array.clone().packed().unwrap()).collect();
    let operands = operands.iter().map(|operand| operand.array.clone()).collect();
    let update = Update {
        program: Arc::new(program.clone()),
        states: states.iter_mut().collect(),
        operands,
    };
    let condition = condition.map(|flag| Array::from_vec(vec![flag], &[], device()).unwrap());
    commit(vec![update], condition.as_ref()).unwrap().report().unwrap();
    for (state, expected) in states.iter().zip(expected) {
        assert_identical(state, &expected, &program);
    }
}

#[test]
fn every_result_sees_the_old_values() {
    let rng = &mut Rng(22);
    for dtype in dtypes(|_| true) {
        for _ in 0..30 {
            let (formulas, shape) = (random_formulas(rng, dtype), rng.shape(0));
            let results: Vec<_> = (0..2 + rng.below(2))
                .map(|_| (&formulas[rng.below(formulas.len())], dtype))
                .collect();
            let program =
                Expr::lower(&results, &[0, 1, 2].map(|i| Binding::Input(i, dtype)), dtype).unwrap();
            let inputs = [0; 3].map(|_| Sample::any(rng, &shape, dtype));
            check(program, &inputs.each_ref(), rng.pick(&[None, None, Some(true), Some(false)]));
        }
    }
}

#[test]
fn an_optimizer_step_equals_its_steps() {
    let (rng, shape) = (&mut Rng(23), [211, 199]);
    let [weight, mean, square, gradient, count] = [0, 1, 2, 3, 4].map(Expr::variable);
    let correction = |beta: f64| 1.0 - Expr::from(beta).binary(ScalarOp::Pow, &count);
    let (mean, square) =
        (mean * 0.9 + &gradient * 0.1, square * 0.999 + &gradient * &gradient * 0.001);
    let scale = (&square / correction(0.999)).unary(ScalarOp::Sqrt) + 1e-8;
    let weight = weight * 0.9999 - 1e-3 / correction(0.9) * &mean / scale;
    for dtype in [DType::F32, DType::BF16] {
        let mut bindings = Vec::from_iter((0..4).map(|i| Binding::Input(i, dtype)));
        bindings.push(Binding::Converted(4, DType::F64));
        let program =
            Expr::lower(&[(&weight, dtype), (&mean, dtype), (&square, dtype)], &bindings, dtype);
        let [a, b, c, d] =
            [0; 4].map(|_| Sample::view(rng, &shape, dtype, |rng| rng.between(0.0, 1.0).into()));
        let count = Array::from_vec(vec![3f64], &[1, 1], device()).unwrap();
        let array = count.view(&View::Broadcast(shape[..].into())).unwrap();
        let count = Sample { array, values: vec![Scalar::Float(3.0); a.values.len()] };
        check(program.unwrap(), &[&a, &b, &c, &d, &count], None);
    }
}
