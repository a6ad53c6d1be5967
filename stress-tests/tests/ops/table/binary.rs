//! Pointwise functions of several operands, which broadcast.

use std::ops::*;

use cantus::args::Operand;
use cantus::{DType, Tensor, c128};

use crate::harness::*;

type Method = fn(&Tensor, Operand) -> Tensor;
type Sampler = fn(&mut Draw, &[usize]) -> Grid;
type Reference = fn(Num, Num) -> Num;

const PLAIN: [Sampler; 2] = [Draw::values, Draw::values];
const SPIKED: [Sampler; 2] = [Draw::spiked, Draw::spiked];
const QUOTIENT: [Sampler; 2] = [Draw::values, Draw::divisors];

/// Two shapes that broadcast. One of them is whole, so that a large trial stays large.
fn shapes(g: &mut Draw) -> [Vec<usize>; 2] {
    let whole = g.shape(0);
    let mut pair = [g.part_of(&whole), if g.is_large() { whole } else { g.part_of(&whole) }];
    pair.rotate_left(g.int(0..=1));
    pair
}

fn power(a: Num, b: Num) -> Num {
    if a.value.im == 0.0 {
        return Num::computed(a.re().powf(b.re()));
    }
    // An error in the exponent is a relative error in the result.
    let exponent = a.through_complex(c128::ln) * b;
    let result = exponent.through_complex(c128::exp);
    Num { error: result.error + exponent.error * result.size(), ..result }
}

fn remainder(a: Num, b: Num) -> Num {
    let rest = num(a.re() % b.re());
    if rest.is_set() && (rest.re() < 0.0) != (b.re() < 0.0) { rest + b } else { rest }
}

fn larger(a: Num, b: Num) -> Num {
    if a.re().is_nan() || a.re() >= b.re() { a } else { b }
}

fn smaller(a: Num, b: Num) -> Num {
    -larger(-a, -b)
}

fn bits(a: Num, b: Num, f: fn(i64, i64) -> i64) -> Num {
    num(f(a.re() as i64, b.re() as i64) as f64)
}

/// Adds an entry with a tensor on the right, and one with a Rust number.
fn operator(
    table: &mut Table,
    name: &'static str,
    traits: Traits,
    samplers: [Sampler; 2],
    result: fn(&Draw) -> DType,
    method: Method,
    reference: Reference,
) {
    table.op(name, traits, move |g| {
        let [left, right] = shapes(g);
        let y = samplers[0](g, &left).zip(&samplers[1](g, &right), reference);
        case(move |t| method(&t[0], (&t[1]).into()), y.of(result(g)))
    });
    table.op(name, traits & !BOOL, move |g| {
        let shape = g.shape(0);
        let number = if g.dtype.is_int() {
            g.pick(&[1.0, 2.0, 3.0])
        } else {
            g.pick(&[0.5, 1.0, 2.0, 3.0, -1.5])
        };
        let operand: Operand =
            if g.dtype.is_int() { (number as i64).into() } else { number.into() };
        let y = samplers[0](g, &shape).map(|x| reference(x, num(number)));
        case(move |t| method(&t[0], operand.clone()), y.of(result(g)))
    });
}

fn operators(table: &mut Table) {
    let same: fn(&Draw) -> DType = |g| g.dtype;
    let truth: fn(&Draw) -> DType = |_| DType::Bool;
    let fractional = Draw::fractional;
    let wide: [Sampler; 2] = [|g, shape| g.within(shape, -100.0, 100.0); 2];
    let powers: [Sampler; 2] =
        [|g, shape| g.within(shape, 0.5, 3.0), |g, shape| g.within(shape, -0.25, 3.0)];
    macro_rules! rows {
        ($($name:ident $traits:expr, $samplers:ident $result:ident $reference:expr;)*) => {$(
            let method: Method = |a, b| a.$name(b);
            operator(table, stringify!($name), $traits, $samplers, $result, method, $reference);
        )*};
    }
    rows! {
        add NUMBER, PLAIN same |a, b| a + b;
        sub NUMBER, PLAIN same |a, b| a - b;
        mul NUMBER, PLAIN same |a, b| a * b;
        div NUMBER, QUOTIENT fractional |a, b| a / b;
        bitand INT | BOOL, wide same |a, b| bits(a, b, i64::bitand);
        bitor INT | BOOL, wide same |a, b| bits(a, b, i64::bitor);
        bitxor INT | BOOL, wide same |a, b| bits(a, b, i64::bitxor);
        pow NUMBER, powers same power;
        remainder REAL, QUOTIENT same remainder;
        floor_divide REAL, QUOTIENT same |a, b| num(((a - remainder(a, b)) / b).re().round()) * 1.0;
        maximum REAL | BOOL, SPIKED same larger;
        minimum REAL | BOOL, SPIKED same smaller;
        clamp_min REAL, SPIKED same larger;
        clamp_max REAL, SPIKED same smaller;
        atan2 REAL, QUOTIENT fractional |a, b| Num::computed(a.re().atan2(b.re()));
        hypot REAL, PLAIN fractional |a, b| Num::computed(a.re().hypot(b.re()));
        logaddexp FLOAT, SPIKED same |a, b| (a.exp() + b.exp()).ln();
        eq ANY, SPIKED truth |a, b| num(a.value == b.value);
        ne ANY, SPIKED truth |a, b| num(a.value != b.value);
        lt REAL | BOOL, SPIKED truth |a, b| num(a.re() < b.re());
        le REAL | BOOL, SPIKED truth |a, b| num(a.re() <= b.re());
        gt REAL | BOOL, SPIKED truth |a, b| num(a.re() > b.re());
        ge REAL | BOOL, SPIKED truth |a, b| num(a.re() >= b.re());
    }
    operator(
        table,
        "complex",
        WIDE,
        PLAIN,
        |g| g.dtype.to_complex(),
        |a, b| a.complex(b),
        |a, b| num(c128::new(a.re(), b.re())),
    );
}

fn assignments(table: &mut Table) {
    let mut assignment = |name, traits, method: fn(&mut Tensor, Tensor), reference: Reference| {
        table.op(name, traits, move |g| {
            let (x, shared) = (g.tensor(0), g.coin());
            let part = g.part_of(&x.shape);
            let y = x.zip(&g.divisors(&part), reference);
            // The old handle must keep its values, whether or not the buffer could be reused.
            let call = move |t: &[Tensor]| {
                let mut target = if shared { t[0].clone() } else { t[0].contiguous() };
                method(&mut target, t[1].clone());
                vec![target, t[0].clone()]
            };
            cases(call, vec![y, x])
        });
    };
    assignment("+=", NUMBER, Tensor::add_assign, |a, b| a + b);
    assignment("-=", NUMBER, Tensor::sub_assign, |a, b| a - b);
    assignment("*=", NUMBER, Tensor::mul_assign, |a, b| a * b);
    assignment("/=", INEXACT, Tensor::div_assign, |a, b| a / b);
    assignment("&=", INT, Tensor::bitand_assign, |a, b| bits(a, b, i64::bitand));
    assignment("|=", INT, Tensor::bitor_assign, |a, b| bits(a, b, i64::bitor));
    assignment("^=", INT, Tensor::bitxor_assign, |a, b| bits(a, b, i64::bitxor));
}

pub fn fill(table: &mut Table) {
    operators(table);
    assignments(table);

    let mut logic =
        |name, method: fn(&Tensor, &Tensor) -> Tensor, holds: fn(bool, bool) -> bool| {
            table.op(name, ANY, move |g| {
                let [a, b] = shapes(g).map(|shape| g.values(&shape));
                case(
                    move |t| method(&t[0], &t[1]),
                    a.zip(&b, |a, b| num(holds(a.is_set(), b.is_set()))).of(DType::Bool),
                )
            });
        };
    logic("logical_and", Tensor::logical_and, bool::bitand);
    logic("logical_or", Tensor::logical_or, bool::bitor);
    logic("logical_xor", Tensor::logical_xor, bool::bitxor);

    table.op("number_on_the_left", INEXACT, |g| {
        let shape = g.shape(0);
        let x = g.divisors(&shape);
        let expected = vec![
            x.map(|x| num(1.5) - x),
            x.map(|x| num(3.0) / x),
            x.map(|x| x * 0.1),
            x.map(|x| x + 2.0),
        ];
        cases(|t| vec![1.5 - &t[0], 3 / &t[0], 0.1 * &t[0], 2 + &t[0]], expected)
    });
    table.op("one_tensor_twice", NUMBER, |g| case(|t| &t[0] * &t[0], g.tensor(0).map(|x| x * x)));
    table.op("promotion", NUMBER, |g| {
        let x = g.tensor(0);
        let y = x.zip(&g.mask(&x.shape), |a, b| a * b);
        case(|t| &t[1] * &t[0], y)
    });
    table.op("isclose", REAL, |g| {
        let [a, b] = shapes(g).map(|shape| g.spiked(&shape));
        let near = |a: f64, b: f64| {
            a == b || ((a - b).is_finite() && (a - b).abs() <= 0.25 + 0.5 * b.abs())
        };
        case(
            |t| t[0].isclose(&t[1], 0.5, 0.25),
            a.zip(&b, |a, b| num(near(a.re(), b.re()))).of(DType::Bool),
        )
    });
    table.op("clamp", REAL, |g| {
        let x = g.tensor(0);
        let [low, high] = [(); 2].map(|()| g.part_of(&x.shape)).map(|shape| g.values(&shape));
        case(|t| t[0].clamp(&t[1], &t[2]), x.zip(&low, larger).zip(&high, smaller))
    });
    table.op("if_else", ANY, |g| {
        let whole = g.shape(0);
        let parts = [(); 2].map(|()| g.part_of(&whole));
        let (mask, yes, no) = (g.mask(&parts[0]), g.spiked(&whole), g.values(&parts[1]));
        let y = Grid::new(&whole, |i| if mask.at(i).is_set() { yes.at(i) } else { no.at(i) });
        case(|t| t[0].if_else(&t[1], &t[2]), y)
    });
    table.op("masked_fill", ANY, |g| {
        let x = g.tensor(0);
        let part = g.part_of(&x.shape);
        let (mask, value) = (g.mask(&part), g.values(&[]).data[0]);
        let filled = |value| x.zip(&mask, |x, mask| if mask.is_set() { value } else { x });
        cases(
            |t| vec![t[0].masked_fill(&t[1], &t[2]), t[0].masked_fill(&t[1], 1)],
            vec![filled(value), filled(num(1.0))],
        )
    });
}
