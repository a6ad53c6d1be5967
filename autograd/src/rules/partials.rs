//! The partial derivatives of the scalar ops, stated once for both modes.
//!
//! Each formula is `t` times the partial derivative, in the operands `a`, `b` and `c` and the result
//! `y`. A node saves only the variables that its formulas name.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};
use std::sync::LazyLock;

use cantus_runtime::op::{Expr, GELU_TANH, NORMAL_PEAK, ScalarOp};
use rustc_hash::FxHashMap;

/// The variable that stands for the result. The operands come before it.
pub const RESULT: usize = 3;
/// The variable that stands for the tangent or cotangent.
pub const TANGENT: usize = 4;

static TABLE: LazyLock<FxHashMap<ScalarOp, Vec<Expr>>> =
    LazyLock::new(|| ScalarOp::ALL.iter().map(|&op| (op, formulas(op))).collect());

/// The formula for one operand of `op`. Ops that change the dtype have none: they are linear, or
/// their result is `bool`.
pub fn partial(op: ScalarOp, operand: usize) -> Option<Expr> {
    TABLE.get(&op)?.get(operand).cloned()
}

/// The formula for `a` in `pow(a, exponent)`, which is cheaper when the exponent is known.
pub fn power_partial(exponent: f64) -> Expr {
    let (a, t) = (Expr::variable(0), Expr::variable(TANGENT));
    match exponent {
        0.0 => 0.0.into(),
        1.0 => t,
        2.0 => t * (a * 2.0),
        _ => t * (a.binary(ScalarOp::Pow, exponent - 1.0) * exponent),
    }
}

/// The formula for `a` in `leaky_relu(a, slope)` with a known slope that is not negative. It reads the sign from the
/// result, which the next op usually saves anyway.
pub fn leaky_partial(slope: f64) -> Expr {
    let (y, t) = (Expr::variable(RESULT), Expr::variable(TANGENT));
    Expr::from(0.0).binary(ScalarOp::Lt, y).select(&t, &t * slope)
}

/// The formula for `acosh` of a complex number, where the root of a product may be on another branch.
pub fn complex_acosh_partial() -> Expr {
    let (a, t) = (Expr::variable(0), Expr::variable(TANGENT));
    t * (&a - 1.0).unary(ScalarOp::Rsqrt) * (a + 1.0).unary(ScalarOp::Rsqrt)
}

fn formulas(op: ScalarOp) -> Vec<Expr> {
    use ScalarOp::*;
    let [a, b, _, y, t] = &std::array::from_fn(Expr::variable);
    let zero = || Expr::from(0.0);
    let is_zero = |x: &Expr| x.binary(Eq, 0.0);
    // For a divisor that is zero only where the dividend is.
    let nonzero = |x: &Expr| is_zero(x).select(1.0, x);
    // Ties share evenly.
    let unless = |loses: Expr| a.binary(Eq, b).select(t * 0.5, loses.select(0.0, t));
    match op {
        Neg => vec![-t],
        Abs => vec![t * a.unary(Sign)],
        Sign | Floor | Ceil | Round | Trunc => vec![zero()],
        Relu => vec![y.binary(Le, 0.0).select(0.0, t)],
        Relu6 => vec![y.binary(Le, 0.0).select(0.0, Expr::from(6.0).binary(Le, y).select(0.0, t))],
        LeakyRelu => {
            let is_positive = zero().binary(Lt, a);
            vec![is_positive.select(t, t * b), is_positive.select(0.0, t * a)]
        }
        Sqrt => vec![t / (y * 2.0)],
        Rsqrt => vec![t * (y * y * y * -0.5)],
        Exp => vec![t * y],
        Exp2 => vec![t * y * LN_2],
        Expm1 => vec![t * (y + 1.0)],
        Log => vec![t / a],
        Log2 => vec![t / (a * LN_2)],
        Log10 => vec![t / (a * LN_10)],
        Log1p => vec![t / (a + 1.0)],
        Sin => vec![t * a.unary(Cos)],
        Cos => vec![t * -a.unary(Sin)],
        Tan => vec![t * (y * y + 1.0)],
        Asin => vec![t * (1.0 - a * a).unary(Rsqrt)],
        Acos => vec![t * -(1.0 - a * a).unary(Rsqrt)],
        Atan => vec![t / (a * a + 1.0)],
        Sinh => vec![t * a.unary(Cosh)],
        Cosh => vec![t * a.unary(Sinh)],
        Tanh => vec![t * (1.0 - y * y)],
        Asinh => vec![t * (a * a + 1.0).unary(Rsqrt)],
        Acosh => vec![t * (a * a - 1.0).unary(Rsqrt)],
        Atanh => vec![t / (1.0 - a * a)],
        Erf => vec![t * ((-(a * a)).unary(Exp) * FRAC_2_SQRT_PI)],
        Erfc => vec![t * ((-(a * a)).unary(Exp) * -FRAC_2_SQRT_PI)],
        Erfcx => vec![t * (a * y * 2.0 - FRAC_2_SQRT_PI)],
        Erfinv => vec![t * ((y * y).unary(Exp) / FRAC_2_SQRT_PI)],
        Ndtri => vec![t * ((y * y * 0.5).unary(Exp) / NORMAL_PEAK)],
        Lgamma => vec![t * zero().binary(Polygamma, a)],
        Polygamma => vec![zero(), t * (a + 1.0).binary(Polygamma, b)],
        BesselIe => {
            let [lower, higher] = [a - 1.0, a + 1.0].map(|order| order.binary(BesselIe, b));
            vec![zero(), t * ((lower + higher) * 0.5 - b.unary(Sign) * y)]
        }
        Sigmoid => vec![t * (1.0 - y) * y],
        Silu => {
            let gate = a.unary(Sigmoid);
            vec![t * (&gate * (a * (1.0 - &gate) + 1.0))]
        }
        Gelu => vec![t * a.unary(GeluSlope)],
        GeluSlope => {
            let density = (a * a * -0.5).unary(Exp) * NORMAL_PEAK;
            vec![t * (density * (2.0 - a * a))]
        }
        GeluTanh => {
            let ([linear, cubic], square) = (GELU_TANH, a * a);
            let gate = (a * (&square * cubic + linear)).unary(Sigmoid);
            vec![t * (&gate + a * (&gate * (1.0 - &gate)) * (square * (3.0 * cubic) + linear))]
        }
        Add => vec![t.clone(), t.clone()],
        Sub => vec![t.clone(), -t],
        Mul => vec![t * b, t * a],
        Div => vec![t / b, -t * (y / b)],
        Pow => {
            // At a base of zero both limits are zero. The operands are changed, not the results, so
            // that no infinity reaches a higher derivative either.
            let lowered = is_zero(b).select(is_zero(a).select(0.0, b - 1.0), b - 1.0);
            let base = is_zero(a).select(y.binary(Eq, f64::INFINITY).select(a, 1.0), a);
            vec![t * (b * a.binary(Pow, lowered)), t * (y * base.unary(Log))]
        }
        FloorDiv => vec![zero(), zero()],
        Rem => vec![t.clone(), -t * a.binary(FloorDiv, b)],
        Fmod => vec![t.clone(), -t * ((a - y) / b).unary(Round)],
        Copysign => vec![t * (a.unary(Sign) * y.unary(Sign)), zero()],
        Max => vec![unless(a.binary(Lt, b)), unless(b.binary(Lt, a))],
        Min => vec![unless(b.binary(Lt, a)), unless(a.binary(Lt, b))],
        Atan2 => vec![t * b / nonzero(&(a * a + b * b)), -t * a / nonzero(&(a * a + b * b))],
        Hypot => vec![t * (a / nonzero(y)), t * (b / nonzero(y))],
        Select => vec![zero(), a.select(t, 0.0), a.select(0.0, t)],
        Real | Imag | Conj | Complex | Cast(_) => vec![],
        Not | And | Or | Xor | Shl | Shr | Eq | Ne | Lt | Le => vec![],
    }
}
