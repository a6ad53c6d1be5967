//! Special functions, an element at a time. `special.cuh` has the same methods for GPUs.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2, TAU};

use cantus_runtime::op::MAX_POLYGAMMA_ORDER;

use super::double;

/// `B(2k) / (2k)!` for the Bernoulli numbers `B`, from `k = 1`.
const BERNOULLI: [f64; 8] = [
    1.0 / 12.0,
    -1.0 / 720.0,
    1.0 / 30_240.0,
    -1.0 / 1_209_600.0,
    1.0 / 47_900_160.0,
    -691.0 / 1_307_674_368_000.0,
    1.0 / 74_724_249_600.0,
    -3617.0 / 10_670_622_842_880_000.0,
];

/// What Euler and Maclaurin's formula adds to the integral from one over `inverse` on.
#[inline(always)]
fn corrections(order: f64, inverse: f64) -> f64 {
    let (mut sum, step) = (0.0, inverse * inverse);
    let (mut term, mut factor) = ((order + 1.0) * step, order + 2.0);
    for coefficient in BERNOULLI {
        sum += coefficient * term;
        term *= factor * (factor + 1.0) * step;
        factor += 2.0;
    }
    0.5 * inverse + sum
}

/// `n! ζ(n + 1, x)` for positive `x`, and `-digamma(x)` for `n = 0`: the first terms of the sum, and
/// Euler and Maclaurin's formula for the rest.
fn zeta(n: i32, x: f64) -> f64 {
    // The terms are in units of `n! / xⁿ`, whose two parts would overflow sooner.
    let (order, unit) = (f64::from(n), (1..=n).fold(1.0, |unit, k| unit * (f64::from(k) / x)));
    let (mut at, mut power, mut head) = (x, 1.0, 0.0);
    while at < 10.0 + 2.0 * order {
        head += power / at;
        at += 1.0;
        power = (x / at).powi(n);
    }
    let integral = if n == 0 { -at.ln() } else { order.recip() };
    unit * (head + power * (integral + corrections(order, at.recip())))
}

/// Derivative `order` of the digamma function.
pub fn polygamma(order: f64, x: f64) -> f64 {
    if !(0.0..=f64::from(MAX_POLYGAMMA_ORDER)).contains(&order) || order.fract() != 0.0 {
        return f64::NAN;
    }
    let n = order as i32;
    let sign = if n % 2 == 0 { -1.0 } else { 1.0 };
    sign * match x {
        0.0 if n == 0 => x.recip(),
        _ if x > 0.0 => zeta(n, x),
        _ if x == x.floor() && n == 0 => f64::NAN,
        _ if x == x.floor() => f64::INFINITY,
        // The terms below zero are a stretch of another such sum.
        _ => zeta(n, x - x.floor()) + sign * zeta(n, x.ceil() - x) - sign * zeta(n, 1.0 - x),
    }
}

/// Whether [`low_polygamma`] is right for these.
#[inline(always)]
pub fn is_ordinary(order: f64, x: f64) -> bool {
    ((order == 0.0) | (order == 1.0)) & (x > 1e-100) & (x < 1e12)
}

/// [`polygamma`] in a form that vectorises: always twelve terms, added as one fraction.
#[inline(always)]
pub fn low_polygamma(order: f64, x: f64) -> f64 {
    let (mut above, mut below) = (0.0, 1.0);
    for k in 0..12 {
        let at = x + f64::from(k);
        let power = if order == 0.0 { at } else { at * at };
        (above, below) = (above * power + below, below * power);
    }
    let (head, inverse) = (above / below, (x + 12.0).recip());
    let rest = corrections(order, inverse);
    if order == 0.0 { double::log(x + 12.0) - rest - head } else { head + inverse * (1.0 + rest) }
}

/// `exp(x²) erfc(x)`.
pub fn erfcx(x: f64) -> f64 {
    if x > 25.0 {
        let step = 0.5 / (x * x);
        let series = (0..8).rev().fold(1.0, |rest, k| 1.0 - f64::from(2 * k + 1) * step * rest);
        return 0.5 * FRAC_2_SQRT_PI / x * series;
    }
    if x < -27.0 {
        return f64::INFINITY;
    }
    // The exponential would magnify the rounding error of the square.
    let square = x * x;
    square.exp() * (1.0 + x.mul_add(x, -square)) * libm::erfc(x)
}

/// Winitzki's estimate of `erfinv(y)` from `log(1 - y²)`, which is good to 0.4%.
fn estimate(log: f64) -> f64 {
    const A: f64 = 0.147;
    let half = 2.0 / (PI * A) + log / 2.0;
    ((half * half - log / A).sqrt() - half).sqrt()
}

/// `erfinv(y)` for `y` of at most one half either side of zero, by Halley's method.
fn central(y: f64) -> f64 {
    let line = y / FRAC_2_SQRT_PI;
    (0..2).fold(line * (1.0 + line * line / 3.0), |x, _| {
        let newton = (libm::erf(x) - y) / FRAC_2_SQRT_PI * (x * x).exp();
        x - newton / (1.0 + x * newton)
    })
}

/// Where `erfc` is `q`, which is at most one half. It solves for the logarithm, which is nearly a
/// parabola and cannot underflow.
fn tail(q: f64) -> f64 {
    if q == 0.0 {
        return f64::INFINITY;
    }
    let log = q.ln();
    (0..2).fold(estimate(log + (2.0 - q).ln()), |x, _| {
        let scaled = erfcx(x);
        let slope = FRAC_2_SQRT_PI / scaled;
        let newton = (x * x + log - scaled.ln()) / slope;
        x - newton / (1.0 + newton * (x - slope / 2.0))
    })
}

pub fn erfinv(y: f64) -> f64 {
    if y.abs() <= 0.5 { central(y) } else { tail(1.0 - y.abs()).copysign(y) }
}

/// The quantile of the standard normal distribution.
pub fn ndtri(p: f64) -> f64 {
    SQRT_2 * if p < 0.25 { -tail(2.0 * p) } else { erfinv(2.0 * p - 1.0) }
}

/// `exp(-|x|) I(x)`, for the modified Bessel function of a whole `order`: its power series, or far
/// from zero its asymptotic one.
pub fn bessel_ie(order: f64, x: f64) -> f64 {
    let (n, size) = (order.abs(), x.abs());
    let whole = n as u32;
    if whole > 32 || f64::from(whole) != n {
        return f64::NAN;
    }
    let is_small = size < 20.0 + n * n / 2.0;
    let (mut sum, mut term, mut k) = (1.0, 1f64, 0.0);
    while term.abs() > sum * (f64::EPSILON / 4.0) {
        k += 1.0;
        term *= match is_small {
            true => size * size / (4.0 * k * (k + n)),
            false => ((2.0 * k - 1.0) * (2.0 * k - 1.0) - 4.0 * n * n) / (8.0 * k * size),
        };
        sum += term;
    }
    let value = match is_small {
        true => (1..=whole).fold(sum * (-size).exp(), |y, k| y * size / f64::from(2 * k)),
        false => sum / TAU.sqrt() / size.sqrt(),
    };
    if whole % 2 == 1 { value.copysign(x) } else { value }
}

/// Whether [`near_bessel_ie`] is right for these.
#[inline(always)]
pub fn is_near(order: f64, x: f64) -> bool {
    let n = order.abs();
    ((n == 0.0) | (n == 1.0) | (n == 2.0)) & (x.abs() < 20.0)
}

/// [`bessel_ie`] in a form that vectorises: always 36 terms of the power series, added as one fraction.
#[inline(always)]
pub fn near_bessel_ie(order: f64, x: f64) -> f64 {
    let (n, half) = (order.abs(), 0.5 * x);
    let (mut above, mut below) = (1.0, 1.0);
    macro_rules! terms {
        ($($first:literal)*) => {$(
            for k in ($first..$first + 6).rev().map(f64::from) {
                below *= k.mul_add(n, k * k);
                above = (half * half).mul_add(above, below);
            }
        )*};
    }
    // A single loop would be too long to unroll.
    terms!(31 25 19 13 7 1);
    let leading = if n == 0.0 {
        1.0
    } else if n == 1.0 {
        half
    } else {
        0.5 * half * half
    };
    above / below * double::exp(-x.abs()) * leading
}
