use std::collections::HashSet;

use ScalarOp::*;
use cantus_runtime::DType::F32;
use cantus_runtime::Layout;
use cantus_runtime::op::{Arg, Binding, Expr, Program};

use super::*;
use crate::map;
use crate::strided::Ptr;

/// The states come first. Whole blocks and a remainder.
const OPERANDS: usize = 4;
const LEN: usize = MIN_LEN + 3;

type Tensors = [[f32; LEN]; OPERANDS];

fn below(seed: &mut u64, bound: usize) -> usize {
    *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (((*seed >> 32) * bound as u64) >> 32) as usize
}

/// Variable `i`, and result `i` if there is one, go to position `order[i]`.
fn lower(formulas: &[Expr], order: [usize; OPERANDS]) -> Program {
    let mut results = Vec::from_iter(formulas.iter().zip(order));
    results.sort_by_key(|&(_, position)| position);
    let results = Vec::from_iter(results.into_iter().map(|(formula, _)| (formula, F32)));
    Expr::lower(&results, &order.map(|i| Binding::Input(i as u8, F32)), F32).unwrap()
}

/// The formulas of `program`, with the operands of about half of its commutative steps exchanged.
fn commuted(program: &Program, seed: &mut u64) -> Vec<Expr> {
    let formula = |arg, steps: &[Expr]| match arg {
        Arg::Input(i) => Expr::variable(i.into()),
        Arg::Constant(i) => program.constants()[usize::from(i)].to::<f64>().into(),
        Arg::Step(i) => steps[usize::from(i)].clone(),
    };
    let mut steps = Vec::new();
    for step in program.steps() {
        let args = Vec::from_iter(step.args().iter().map(|&arg| formula(arg, &steps)));
        steps.push(match step.op {
            Sqrt => args[0].unary(Sqrt),
            Add | Mul if below(seed, 2) == 0 => args[1].binary(step.op, &args[0]),
            op => args[0].binary(op, &args[1]),
        });
    }
    program.results().iter().map(|&arg| formula(arg, &steps)).collect()
}

/// Updates `tensors` with the accumulator or with the tile loops, and returns the code for their
/// positions before `order`.
fn run(formulas: &[Expr], order: [usize; OPERANDS], tensors: &mut Tensors, compiled: bool) -> Code {
    let (program, layout) = (lower(formulas, order), Layout::packed(&[LEN]).unwrap());
    let before = |position: u8| order.iter().position(|&own| own == position.into()).unwrap();
    let starts = tensors.each_mut().map(|tensor| Ptr::new(tensor.as_mut_ptr()));
    let inputs = [0, 1, 2, 3].map(|i| Strided::within(starts[before(i)], &layout, F32));
    let (outputs, mut plan) = (&inputs[..formulas.len()], TilePlan::default());
    match compiled {
        true => map::run(&program, &inputs, outputs),
        false => map::run_behind(&program, &inputs, outputs, |finished| {
            finished(0..LEN);
            Ok(())
        }),
    }
    .unwrap();
    plan.build(&program, &inputs, outputs).unwrap();
    let mut code = compile(&plan, &inputs, outputs).unwrap();
    for (_, operand) in &mut code {
        if let MemoryOperand::Input(i) | MemoryOperand::Output(i) = operand {
            *i = before(*i) as u8;
        }
    }
    code
}

fn bits(tensors: Tensors) -> [[Option<u32>; LEN]; OPERANDS] {
    tensors.map(|own| own.map(|x| (!x.is_nan()).then(|| x.to_bits())))
}

/// Checks that rewritings have the same code and the tile loops' bits, and returns that code.
fn check(formulas: &[Expr], reorders: bool, seed: &mut u64) -> Code {
    let old: Tensors =
        [[0; LEN]; OPERANDS].map(|tensor| tensor.map(|_| 0.1 + below(seed, 1 << 20) as f32 / 1e6));
    let (mut expected, mut order) = (old, [0, 1, 2, 3]);
    let (code, program) = (run(formulas, order, &mut expected, false), lower(formulas, order));
    for _ in 0..30 {
        if reorders {
            order.swap(below(seed, formulas.len()), below(seed, formulas.len()));
        }
        let mut found = old;
        assert_eq!(run(&commuted(&program, seed), order, &mut found, true), code, "{program:?}");
        assert!(bits(found) == bits(expected), "{program:?}");
    }
    code
}

#[test]
fn rewritten_optimizers_compile_to_the_same_superinstructions() {
    let [param, first, second, gradient] = &[0, 1, 2, 3].map(Expr::variable);
    let penalized = &(gradient + param * 0.01);
    let mean_square = |old: &Expr, gradient: &Expr| old * 0.99 + gradient * gradient * 0.01;
    let adam = |param: &Expr, gradient: &Expr| {
        let (mean, square) = (first + (gradient - first) * 0.1, mean_square(second, gradient));
        vec![param - 0.7 * (&mean / (square.unary(Sqrt) * 1.3 + 1e-3)), mean, square]
    };
    let (velocity, square) = (first * 0.9 + gradient, mean_square(first, gradient));
    let direction = gradient / (square.unary(Sqrt) + 1e-3);
    let momentum = second * 0.9 + &direction;
    let cases = [
        ("Adam", adam(param, gradient), 3),
        ("Adam with decay", adam(param, penalized), 10),
        ("AdamW", adam(&(param * 0.99), gradient), 4),
        ("SGD", vec![param - gradient * 0.1], 4),
        ("momentum", vec![param - &velocity * 0.1, velocity.clone()], 7),
        ("Nesterov", vec![param - (gradient + &velocity * 0.9) * 0.1, velocity], 9),
        ("RMSprop", vec![param - direction * 0.1, square.clone()], 7),
        ("RMSprop with momentum", vec![param - &momentum * 0.1, square, momentum], 10),
    ];
    for (name, formulas, dispatches) in cases {
        let code = check(&formulas, true, &mut 1);
        let bytecode = Bytecode::new(&code);
        assert_eq!(bytecode.dispatches(), dispatches, "{name}: {code:?}");
    }
}

#[test]
fn commuting_operands_never_changes_the_code() {
    let seed = &mut 2;
    for _ in 0..300 {
        let mut parts = Vec::from_iter((0..OPERANDS).map(Expr::variable));
        // Two copies of one subexpression have no order of their own.
        let mut seen = HashSet::new();
        while parts.len() < OPERANDS + 12 {
            let [a, b] = [0; 2].map(|_| below(seed, parts.len()));
            let op = [Add, Mul, Add, Mul, Sub, Div, Sqrt][below(seed, 7)];
            let b = if op == Sqrt { a } else { b };
            if seen.insert((op, a.min(b), a.max(b))) {
                parts.push(match op {
                    Sqrt => parts[a].unary(Sqrt),
                    _ if below(seed, 4) == 0 => parts[a].binary(op, parts.len() as f64),
                    _ => parts[a].binary(op, &parts[b]),
                });
            }
        }
        check(&[0; 3].map(|_| parts[OPERANDS + below(seed, 12)].clone()), false, seed);
    }
}

#[test]
fn piecewise_formulas_give_the_bits_of_the_tile_loops() {
    const VALUES: [f32; 10] =
        [0.0, -0.0, 1.0, -1.0, 0.3, 6.0, 7.5, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let (seed, order) = (&mut 3, [0, 1, 2, 3]);
    for _ in 0..500 {
        let mut parts = Vec::from_iter((0..OPERANDS).map(Expr::variable));
        while parts.len() < OPERANDS + 8 {
            let own = parts[below(seed, parts.len())].clone();
            let [other, yes, no] = [0; 3].map(|_| match below(seed, 4) {
                0 => f64::from(VALUES[below(seed, 7)]).into(),
                _ => parts[below(seed, parts.len())].clone(),
            });
            let (a, b) = if below(seed, 2) == 0 { (&own, &other) } else { (&other, &own) };
            parts.push(match below(seed, 3) {
                0 => own.unary([Neg, Abs, Sign, Relu, Relu6][below(seed, 5)]),
                1 => a.binary([Max, Min, Add, Sub, Mul][below(seed, 5)], b),
                _ => a.binary([Eq, Ne, Lt, Le][below(seed, 4)], b).select(yes, no),
            });
        }
        let formulas = [0; 3].map(|_| parts[OPERANDS + below(seed, 8)].clone());
        let mut expected = [[0; LEN]; OPERANDS].map(|own| own.map(|_| VALUES[below(seed, 10)]));
        let mut found = expected;
        run(&formulas, order, &mut expected, false);
        let code = run(&formulas, order, &mut found, true);
        assert!(bits(found) == bits(expected), "{code:?}");
    }
}
