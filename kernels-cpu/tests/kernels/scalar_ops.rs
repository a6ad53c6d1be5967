//! Each scalar op and cast, on each dtype that it takes.

use cantus_runtime::op::Program;
use cantus_runtime::op::ScalarOp::{self, *};
use cantus_runtime::{Array, DType, ErrorKind, Op, Scalar, c128};

use crate::sample::*;

pub fn apply(op: ScalarOp, inputs: &[&Array]) -> Array {
    submit(Op::Map(Program::single(op, inputs[inputs.len() - 1].dtype(), &[]).unwrap()), inputs)
}

fn on_integers(op: ScalarOp, a: i128, b: i128) -> i128 {
    let floor = || if b < 0 { (-a).div_euclid(-b) } else { a.div_euclid(b) };
    match op {
        Neg => -a,
        Abs => a.abs(),
        Sign => a.signum(),
        Relu => a.max(0),
        Relu6 => a.clamp(0, 6),
        Not => !a,
        Add => a + b,
        Sub => a - b,
        Mul => a.wrapping_mul(b),
        Pow if b < 0 && a.abs() != 1 => 0,
        Pow => {
            let (high, low) = ((b.abs() >> 32) as u32, b.unsigned_abs() as u32);
            a.wrapping_pow(high)
                .wrapping_pow(1 << 16)
                .wrapping_pow(1 << 16)
                .wrapping_mul(a.wrapping_pow(low))
        }
        FloorDiv => floor(),
        Rem => a - floor() * b,
        Fmod => a % b,
        // Results wrap to the dtype, which drops what is shifted beyond its width.
        Shl => a << if (0..64).contains(&b) { b } else { 64 },
        Shr => a >> if (0..64).contains(&b) { b } else { 64 },
        Max => a.max(b),
        Min => a.min(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Eq => (a == b).into(),
        Ne => (a != b).into(),
        Lt => (a < b).into(),
        Le => (a <= b).into(),
        _ => panic!("no reference for {op:?} on integers"),
    }
}

/// `erf` by its series, and `erfc` by its continued fraction.
fn error_functions(x: f64) -> (f64, f64) {
    let scale = (-x * x).exp() / std::f64::consts::PI.sqrt();
    if x.abs() < 1.0 {
        let erf = 2.0
            * x
            * scale
            * (1..40).rev().fold(1.0, |sum, n| 1.0 + sum * x * x / (f64::from(n) + 0.5));
        return (erf, 1.0 - erf);
    }
    let tail = scale / (1..400).rev().fold(x.abs(), |rest, n| x.abs() + f64::from(n) / 2.0 / rest);
    ((1.0 - tail).copysign(x), if x < 0.0 { 2.0 - tail } else { tail })
}

fn on_floats(op: ScalarOp, a: f64, b: f64) -> f64 {
    let rest = if b < 0.0 { -(-a).rem_euclid(-b) } else { a.rem_euclid(b) };
    match op {
        Neg => -a,
        Abs => a.abs(),
        Sign => {
            if a == 0.0 || a.is_nan() {
                0.0
            } else {
                a.signum()
            }
        }
        Relu | Max | Min if a.is_nan() || (op != Relu && b.is_nan()) => f64::NAN,
        Relu => a.max(0.0),
        Relu6 => a.clamp(0.0, 6.0),
        Max => a.max(b),
        Min => a.min(b),
        Floor => a.floor(),
        Ceil => a.ceil(),
        Round => a.round_ties_even(),
        Trunc => a.trunc(),
        Sqrt => a.sqrt(),
        Rsqrt => a.sqrt().recip(),
        Exp => a.exp(),
        Exp2 => 2f64.powf(a),
        Expm1 => a.exp_m1(),
        Log => a.ln(),
        Log2 => a.log(2.0),
        Log10 => a.log(10.0),
        Log1p => a.ln_1p(),
        Sin => a.sin(),
        Cos => a.cos(),
        Tan => a.sin() / a.cos(),
        Asin => a.asin(),
        Acos => a.acos(),
        Atan => a.atan(),
        Sinh => a.sinh(),
        Cosh => a.cosh(),
        Tanh => a.tanh(),
        Asinh => a.asinh(),
        Acosh => (a - 1.0 + (a - 1.0).sqrt() * (a + 1.0).sqrt()).ln_1p(),
        Atanh => (a.ln_1p() - (-a).ln_1p()) / 2.0,
        Erf => error_functions(a).0,
        Erfc => error_functions(a).1,
        Gelu => a * error_functions(-a / 2f64.sqrt()).1 / 2.0,
        GeluSlope => {
            let density = (-a * a / 2.0).exp() / std::f64::consts::TAU.sqrt();
            error_functions(-a / 2f64.sqrt()).1 / 2.0 + a * density
        }
        GeluTanh => {
            a / (1.0 + (-(8.0 / std::f64::consts::PI).sqrt() * (a + 0.044715 * a.powi(3))).exp())
        }
        Sigmoid => 1.0 / (1.0 + (-a).exp()),
        Silu => a / (1.0 + (-a).exp()),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powf(b),
        FloorDiv if b == 0.0 => a / b,
        FloorDiv if rest.is_infinite() => -1.0,
        FloorDiv => ((a - rest) / b).round(),
        Rem => rest,
        Fmod => a % b,
        Copysign => a.copysign(b),
        LeakyRelu if a > 0.0 => a,
        LeakyRelu => a * b,
        Atan2 => a.atan2(b),
        Hypot => a.hypot(b),
        Eq => (a == b).into(),
        Ne => (a != b).into(),
        Lt => (a < b).into(),
        Le => (a <= b).into(),
        _ => panic!("no reference for {op:?} on floats"),
    }
}

fn on_complex(op: ScalarOp, a: c128, b: c128) -> c128 {
    match op {
        Neg => -a,
        Sqrt => a.sqrt(),
        Rsqrt => a.sqrt().inv(),
        Exp => a.exp(),
        Exp2 => a.expf(2.0),
        Log => a.ln(),
        Log2 => a.log(2.0),
        Log10 => a.log(10.0),
        Sin => a.sin(),
        Cos => a.cos(),
        Tan => a.sin() / a.cos(),
        Sinh => a.sinh(),
        Cosh => a.cosh(),
        Tanh => a.sinh() / a.cosh(),
        Expm1 => a.exp() - 1.0,
        Log1p => (a + 1.0).ln(),
        Sigmoid => ((-a).exp() + 1.0).inv(),
        Asin => a.asin(),
        Acos => a.acos(),
        Atan => a.atan(),
        Asinh => a.asinh(),
        Acosh => a.acosh(),
        Atanh => a.atanh(),
        Real => a.re.into(),
        Imag => a.im.into(),
        Conj => a.conj(),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powc(b),
        Eq => f64::from(a == b).into(),
        Ne => f64::from(a != b).into(),
        _ => panic!("no reference for {op:?} on complex numbers"),
    }
}

fn reference(op: ScalarOp, args: &[Scalar]) -> Scalar {
    let (a, b) = (args[0], args[args.len() - 1]);
    match (op, a) {
        (Select, _) => {
            if a.to() {
                args[1]
            } else {
                b
            }
        }
        (Complex, _) => Scalar::Complex(c128::new(a.to(), b.to())),
        (Not, Scalar::Bool(a)) => Scalar::Bool(!a),
        (_, Scalar::Float(a)) => Scalar::Float(on_floats(op, a, b.to())),
        (_, Scalar::Complex(a)) => Scalar::Complex(on_complex(op, a, b.to())),
        _ => Scalar::Int(on_integers(op, whole(a).unwrap(), whole(b).unwrap()) as i64),
    }
}

/// Whether two results of `op` agree: exactly, unless it is one that IEEE 754 does not define.
fn agree(op: ScalarOp, dtype: DType) -> impl Fn(Scalar, Scalar) -> bool {
    let exact = matches!(
        op,
        Neg | Abs | Sign | Relu | Relu6 | Floor | Ceil | Round | Trunc | Add | Sub | Max | Min
    ) || matches!(op, Select | Complex | Real | Imag | Conj | Eq | Ne | Lt | Le)
        || (dtype.is_float() && matches!(op, Mul | Div | Sqrt | Fmod | Copysign));
    // The relative error, and the spacing of the subnormals. Double precision is as good as the references.
    let (error, least) = match dtype.to_real() {
        _ if exact => (0.0, 0.0),
        DType::F16 => (2f64.powi(-10), 2f64.powi(-24)),
        DType::BF16 => (2f64.powi(-7), 2f64.powi(-133)),
        DType::F32 => (2f64.powi(-22), 2f64.powi(-149)),
        DType::F64 => (1e-14, 0.0),
        _ => (0.0, 0.0),
    };
    move |a, b| {
        let (distance, size) = ((a.to::<c128>() - b.to::<c128>()).norm(), b.to::<c128>().norm());
        // A gate's tail is `x e^-u`, where one rounding of `u` is `u` roundings of the result.
        let is_tail = matches!(op, Gelu | GeluTanh | Silu) && !dtype.is_half();
        let (error, least) = match is_tail {
            true => (error * (2.0 - size.clamp(f64::MIN_POSITIVE, 1.0).ln()), 32.0 * least),
            // Its two terms, each below one, cancel near -0.75.
            false if op == GeluSlope => (error, error.min(2f64.powi(-22))),
            false => (error, least),
        };
        a == b
            || identical(a, b)
            || (error > 0.0 && size.is_finite() && distance <= error * size + least)
    }
}

fn draw(rng: &mut Rng, op: ScalarOp, position: usize, dtype: DType) -> Scalar {
    let dtype = op.operand(position, dtype);
    let value = rounded(rng.any(dtype), dtype);
    let divides = matches!(op, FloorDiv | Rem | Fmod) && position == 1 && whole(value) == Some(0);
    if divides { Scalar::Int(7) } else { value }
}

/// Runs `op` with the operands that are `Some` as constants.
fn check(rng: &mut Rng, op: ScalarOp, dtype: DType, shape: &[usize], constants: &[Option<Scalar>]) {
    let sample = |i| Sample::view(rng, shape, op.operand(i, dtype), |rng| draw(rng, op, i, dtype));
    let samples: Vec<_> = (0..op.arity()).map(sample).collect();
    let args = |at: usize| {
        Vec::from_iter((0..op.arity()).map(|i| constants[i].unwrap_or(samples[i].values[at])))
    };
    let expected: Vec<_> = (0..shape.iter().product()).map(|at| reference(op, &args(at))).collect();
    let inputs: Vec<_> =
        (0..op.arity()).filter(|&i| constants[i].is_none()).map(|i| &samples[i].array).collect();
    let found = submit(Op::Map(Program::single(op, dtype, constants).unwrap()), &inputs);
    assert_matches(&found, &expected, agree(op, dtype), (op, dtype, constants));
}

pub fn check_every_op(seed: u64) {
    let rng = &mut Rng(seed);
    for &op in ScalarOp::ALL.iter().filter(|op| !crate::special::covers(**op)) {
        for dtype in dtypes(|dtype| op.accepts(dtype)) {
            for shape in [&[][..], &[37], &[41, 59]] {
                check(rng, op, dtype, shape, &[None; 3]);
            }
            for position in (0..op.arity()).filter(|_| op.arity() > 1) {
                for shape in [&[19][..], &[30, 41]] {
                    let mut constants = [None; 3];
                    // A constant of one half is a square root, which differs at -0 and -infinity.
                    let value = draw(rng, op, position, dtype);
                    constants[position] =
                        Some(if value == Scalar::Float(0.5) { 1.5.into() } else { value });
                    check(rng, op, dtype, shape, &constants);
                }
            }
        }
    }
}

#[test]
fn every_op_on_every_dtype() {
    check_every_op(18);
}

#[test]
fn every_cast() {
    let rng = &mut Rng(19);
    for from in dtypes(|_| true) {
        let large = [300.7, -129.2, 7e4, 3e9, -3e9, 1e19, -1e19, 1e30, 1e-7];
        let draw = |rng: &mut Rng| if rng.flip() { rng.any(from) } else { rng.pick(&large).into() };
        for shape in [&[21][..], &[50, 45]] {
            let x = Sample::view(rng, shape, from, draw);
            for to in dtypes(|_| true) {
                assert_identical(&apply(Cast(to), &[&x.array]), &x.values, from);
            }
        }
    }
}

#[test]
fn constant_exponents() {
    let rng = &mut Rng(20);
    for dtype in dtypes(DType::is_inexact) {
        for exponent in [1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 0.0, 1.5] {
            let positive =
                |rng: &mut Rng| c128::new(rng.between(0.1, 9.0), rng.between(-3.0, 3.0)).into();
            let x = Sample::view(rng, &[700], dtype, positive);
            let expected: Vec<_> =
                x.values.iter().map(|&x| reference(Pow, &[x, exponent.into()])).collect();
            let program = Program::single(Pow, dtype, &[None, Some(exponent.into())]).unwrap();
            assert_matches(
                &submit(Op::Map(program), &[&x.array]),
                &expected,
                agree(Pow, dtype),
                exponent,
            );
        }
    }
}

#[test]
fn constants_stay_wide_only_in_half_arithmetic() {
    let x = Sample::packed(&[2], DType::F16, [2f64.powi(-10), 0.1].map(Scalar::Float)).array;
    let with = |op, value: f64| {
        submit(
            Op::Map(Program::single(op, DType::F16, &[None, Some(value.into())]).unwrap()),
            &[&x],
        )
    };
    assert_eq!(values(&with(Mul, 131_072.0))[0], Scalar::Float(128.0));
    assert_eq!(read::<bool>(&with(Eq, 0.1)), [false, true]);
}

#[test]
fn floats_divide_as_in_python() {
    let cases = [
        [1.0, 0.1, 9.0, 0.099_999_999_999_999_95],
        [-7.0, 2.0, -4.0, 1.0],
        [6.0, -3.0, -2.0, -0.0],
        [-0.0, 3.0, -0.0, 0.0],
        [-1.0, -3.0, 0.0, -1.0],
        [-1.0, f64::INFINITY, -1.0, f64::INFINITY],
    ];
    let [a, b, quotient, rest] =
        [0, 1, 2, 3].map(|i| Sample::packed(&[6], DType::F64, cases.map(|case| case[i].into())));
    assert_identical(&apply(FloorDiv, &[&a.array, &b.array]), &quotient.values, "quotient");
    assert_identical(&apply(Rem, &[&a.array, &b.array]), &rest.values, "remainder");
}

#[test]
fn integer_division_by_zero_is_an_error() {
    for dtype in dtypes(DType::is_int) {
        for (op, len) in [(FloorDiv, 1), (Rem, 9), (Fmod, 9), (FloorDiv, 9000)] {
            let x = Sample::packed(&[len], dtype, (1..=len).map(|i| Scalar::Bool(i < len))).array;
            assert_eq!(try_read(&apply(op, &[&x, &x])).unwrap_err().kind(), ErrorKind::Argument);
        }
    }
}

/// Every half value, and the `f32`s at and beside each tie between two of them.
#[test]
fn half_casts_round_as_the_half_crate_does() {
    macro_rules! check {
        ($T:ty, $dtype:expr) => {
            let halves = Vec::from_iter((0..=u16::MAX).chain(0..3).map(<$T>::from_bits));
            let wide = Vec::from_iter(halves.iter().map(|x| x.to_f32()));
            let ties = wide.windows(2).map(|pair| pair[0] / 2.0 + pair[1] / 2.0);
            let mut singles =
                Vec::from_iter(ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]));
            singles.extend([
                f32::MAX,
                f32::MIN,
                65520.0,
                f32::from_bits(0x7f80_0001),
                f32::from_bits(u32::MAX),
            ]);
            let narrow =
                Vec::from_iter(singles.iter().map(|&x| Scalar::from(<$T>::from_f32(x).to_f64())));
            let wide = Vec::from_iter(wide.into_iter().map(Scalar::from));
            let [halves, singles] = [
                Array::from_vec(halves, &[wide.len()], device()).unwrap(),
                Array::from_vec(singles, &[narrow.len()], device()).unwrap(),
            ];
            assert_identical(&apply(ScalarOp::Cast(DType::F32), &[&halves]), &wide, $dtype);
            assert_identical(&apply(ScalarOp::Cast($dtype), &[&singles]), &narrow, $dtype);
        };
    }
    check!(cantus_runtime::bf16, DType::BF16);
    check!(cantus_runtime::f16, DType::F16);
}
