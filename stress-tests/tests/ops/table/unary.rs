//! Pointwise functions of one tensor.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LN_10, PI};

use cantus::{DType, Tensor, c128};

use crate::harness::*;

type Method = fn(&Tensor) -> Tensor;

fn sigmoid(x: Num) -> Num {
    num(1.0) / ((-x).exp() + 1.0)
}

fn softplus(x: Num) -> Num {
    if x.re() > 20.0 { x } else { x.exp().through(f64::ln_1p) }
}

fn relu(x: Num) -> Num {
    if x.re() <= 0.0 { num(0.0) } else { x }
}

/// Library functions, which make integers `f32`.
fn functions(table: &mut Table) {
    macro_rules! rows {
        ($($name:ident $low:literal $high:literal $real:expr $(, $complex:expr)?;)*) => {$(
            let complex: &[fn(c128) -> c128] = &[$($complex)?];
            let complex = complex.first().copied();
            function(table, stringify!($name), Tensor::$name, [$low, $high], $real, complex);
        )*};
    }
    fn function(
        table: &mut Table,
        name: &'static str,
        method: Method,
        [low, high]: [f64; 2],
        real: fn(f64) -> f64,
        complex: Option<fn(c128) -> c128>,
    ) {
        table.op(name, if complex.is_some() { NUMBER } else { REAL }, move |g| {
            let shape = g.shape(0);
            let x = g.within(&shape, low, high);
            let y = match complex.filter(|_| g.dtype.is_complex()) {
                Some(complex) => x.map(|z| z.through_complex(complex)),
                None => x.map(|x| x.through(real)),
            };
            case(move |t| method(&t[0]), y.of(g.fractional()))
        });
    }
    rows! {
        sqrt 0.25 9.0 f64::sqrt, c128::sqrt;
        rsqrt 0.25 9.0 |x| x.sqrt().recip(), |z| z.sqrt().inv();
        reciprocal 0.25 9.0 f64::recip, |z| z.inv();
        exp -4.0 4.0 f64::exp, c128::exp;
        exp2 -4.0 4.0 f64::exp2, |z| (z * LN_2).exp();
        expm1 -2.0 2.0 f64::exp_m1, |z| z.exp() - 1.0;
        log 0.25 9.0 f64::ln, c128::ln;
        log2 0.25 9.0 f64::log2, |z| z.ln() / LN_2;
        log10 0.25 9.0 f64::log10, |z| z.ln() / LN_10;
        log1p -0.75 4.0 f64::ln_1p, |z| (z + 1.0).ln();
        sin -4.0 4.0 f64::sin, c128::sin;
        cos -4.0 4.0 f64::cos, c128::cos;
        tan -1.25 1.25 f64::tan, c128::tan;
        asin -0.75 0.75 f64::asin, c128::asin;
        acos -0.75 0.75 f64::acos, c128::acos;
        atan -4.0 4.0 f64::atan;
        atan -0.75 0.75 f64::atan, c128::atan;
        sinh -3.0 3.0 f64::sinh, c128::sinh;
        cosh -3.0 3.0 f64::cosh, c128::cosh;
        tanh -1.25 1.25 f64::tanh, c128::tanh;
        asinh -4.0 4.0 libm::asinh;
        asinh -0.75 0.75 libm::asinh, c128::asinh;
        acosh 1.25 9.0 libm::acosh, c128::acosh;
        atanh -0.75 0.75 libm::atanh, c128::atanh;
        erf -3.0 3.0 libm::erf;
        erfc -3.0 3.0 libm::erfc;
        sigmoid -8.0 8.0 |x| 1.0 / (1.0 + (-x).exp());
        sigmoid -2.0 2.0 |x| 1.0 / (1.0 + (-x).exp()), |z| ((-z).exp() + 1.0).inv();
    }
}

/// Functions that keep the dtype, on values up to `reach` either side of zero.
fn formulas(table: &mut Table) {
    let mut formula = |name, traits, reach: f64, method: Method, reference: fn(Num) -> Num| {
        table.op(name, traits, move |g| {
            let shape = g.shape(0);
            case(move |t| method(&t[0]), g.within(&shape, -reach, reach).map(reference))
        });
    };
    formula("neg", NUMBER, 4.0, |x| -x, |x| -x);
    formula("square", NUMBER, 4.0, Tensor::square, |x| x * x);
    formula("conj", NUMBER, 4.0, Tensor::conj, |x| num(x.value.conj()));
    formula("sign", REAL, 2.0, Tensor::sign, |x| num(x.re() > 0.0) - (x.re() < 0.0));
    formula("floor", REAL, 4.0, Tensor::floor, |x| num(x.re().floor()));
    formula("ceil", REAL, 4.0, Tensor::ceil, |x| num(x.re().ceil()));
    formula("round", REAL, 4.0, Tensor::round, |x| num(x.re().round_ties_even()));
    formula("trunc", REAL, 4.0, Tensor::trunc, |x| num(x.re().trunc()));
    formula("bitwise_not", INT, 100.0, |x| !x, |x| -x - 1.0);
    formula("relu apply", REAL, 2.0, |x| x.apply(&Tensor::relu), relu);
    formula("relu2", REAL, 2.0, Tensor::relu2, |x| relu(x) * x);
    formula("relu6", REAL, 8.0, Tensor::relu6, |x| num(x.re().clamp(0.0, 6.0)));
    formula("silu", FLOAT, 8.0, Tensor::silu, |x| x * sigmoid(x));
    formula("softplus", FLOAT, 30.0, Tensor::softplus, softplus);
    formula("mish", FLOAT, 8.0, Tensor::mish, |x| x * softplus(x).through(f64::tanh));
    formula("gelu", FLOAT, 5.0, Tensor::gelu, |x| {
        x * 0.5 * ((x * FRAC_1_SQRT_2).through(libm::erf) + 1.0)
    });
    formula("gelu_tanh", FLOAT, 5.0, Tensor::gelu_tanh, |x| {
        x * 0.5 * (((x + x * x * x * 0.044715) * (2.0 / PI).sqrt()).through(f64::tanh) + 1.0)
    });
    formula("contiguous", ANY, 4.0, Tensor::contiguous, |x| x);
    formula("detach", ANY | NO_SLOPE, 4.0, Tensor::detach, |x| x);
}

pub fn fill(table: &mut Table) {
    functions(table);
    formulas(table);

    let mut part = |name, traits, method: Method, reference: fn(Num) -> Num| {
        table.op(name, traits, move |g| {
            let shape = g.shape(0);
            // At zero an angle depends on the zero's sign.
            let x = if name == "angle" { g.divisors(&shape) } else { g.values(&shape) };
            case(move |t| method(&t[0]), x.map(reference).of(g.dtype.to_real()))
        });
    };
    part("abs", NUMBER, Tensor::abs, Num::abs);
    part("real", NUMBER, Tensor::real, |z| num(z.re()));
    part("imag", COMPLEX, Tensor::imag, |z| num(z.value.im));
    part("angle", INEXACT, Tensor::angle, |z| Num::computed((z.value.im + 0.0).atan2(z.re())));

    let mut test = |name, method: Method, holds: fn(c128) -> bool| {
        table.op(name, ANY, move |g| {
            let shape = g.shape(0);
            case(
                move |t| method(&t[0]),
                g.spiked(&shape).map(|x| num(holds(x.value))).of(DType::Bool),
            )
        });
    };
    test("isnan", Tensor::isnan, c128::is_nan);
    test("isinf", Tensor::isinf, c128::is_infinite);
    test("isfinite", Tensor::isfinite, c128::is_finite);
    test("logical_not", Tensor::logical_not, |z| z == c128::ZERO);

    table.op("leaky_relu", FLOAT, |g| {
        let slope = g.pick(&[0.01, 0.3, -1.5]);
        case(
            move |t| t[0].leaky_relu(slope),
            g.tensor(0).map(|x| if x.re() > 0.0 { x } else { x * slope }),
        )
    });
    table.op("elu", FLOAT, |g| {
        let alpha = g.pick(&[1.0, 0.3]);
        let y = g.tensor(0).map(|x| if x.re() > 0.0 { x } else { x.through(f64::exp_m1) * alpha });
        case(move |t| t[0].elu(alpha), y)
    });
    table.op("cast", ANY | NO_SLOPE, |g| {
        let (x, dtype) = (g.tensor(0), g.pick(&[DType::Bool, DType::I16, DType::F32, DType::C64]));
        let y = x.map(|x| match dtype {
            DType::Bool => num(x.is_set()),
            DType::I16 => num(x.re().trunc()),
            DType::F32 => num(f64::from(x.re() as f32)),
            _ => num(c128::new((x.re() as f32).into(), (x.value.im as f32).into())),
        });
        case(move |t| t[0].cast(dtype), y.of(dtype))
    });
    table.op("cast", ANY, |g| case(|t| t[0].cast(DType::C128), g.tensor(0).of(DType::C128)));
    table.op("to", ANY, |g| {
        let there_and_back = |t: &[Tensor]| {
            let home = t[0].device().unwrap();
            let away =
                if home == cantus::Device::meta() { home.clone() } else { cantus::Device::cpu(1) };
            t[0].to(&away).contiguous().to(&home)
        };
        case(there_and_back, g.tensor(0))
    });
}
