//! Elementary functions of `c128`. `c64` goes through them too, and rounds once.
//!
//! A result overflows only if its true value does. Cuts lie on the axes, where the sign of a zero
//! part picks the side, as in C.

use std::f64::consts::{LN_2, LN_10};

use cantus_runtime::c128;

/// Above this, `e^x` is about to overflow.
const EXP_LIMIT: f64 = 709.0;
const HUGE: f64 = f64::MAX / 4.0;
const TINY: f64 = f64::MIN_POSITIVE * (1u64 << 54) as f64;

/// An even power of two that brings `z` away from both ends of the range.
fn safe_scale(z: c128) -> f64 {
    match z.re.abs().max(z.im.abs()) {
        size if size > HUGE => 0.25,
        size if size < TINY => (1u128 << 108) as f64,
        _ => 1.0,
    }
}

fn times_i(z: c128) -> c128 {
    c128::new(-z.im, z.re)
}

fn over_i(z: c128) -> c128 {
    c128::new(z.im, -z.re)
}

/// `factor * e^x`, which may be finite although `e^x` is not.
fn scaled_exp(factor: f64, x: f64) -> f64 {
    if x <= EXP_LIMIT || x.is_nan() {
        return factor * x.exp();
    }
    let root = (x / 4.0).exp();
    factor * root * root * root * root
}

/// Smith's method, which never squares a part.
pub fn div(a: c128, b: c128) -> c128 {
    if b.re == 0.0 && b.im == 0.0 {
        return c128::new(a.re / 0.0, a.im / 0.0);
    }
    let (up, down) = (safe_scale(a), safe_scale(b));
    let (a, b) = (a * up, b * down);
    let quotient = if b.re.abs() >= b.im.abs() {
        let ratio = b.im / b.re;
        c128::new(a.re + a.im * ratio, a.im - a.re * ratio) / (b.re + b.im * ratio)
    } else {
        let ratio = b.re / b.im;
        c128::new(a.re * ratio + a.im, a.im * ratio - a.re) / (b.re * ratio + b.im)
    };
    quotient * (down / up)
}

pub fn recip(z: c128) -> c128 {
    div(c128::new(1.0, 0.0), z)
}

pub fn recip_square(z: c128) -> c128 {
    let recip = recip(z);
    recip * recip
}

pub fn sqrt(z: c128) -> c128 {
    if z.im.is_infinite() {
        return c128::new(f64::INFINITY, z.im);
    }
    if z.re == 0.0 && z.im == 0.0 {
        return c128::new(0.0, z.im);
    }
    let scale = safe_scale(z);
    let (x, y) = (z.re * scale, z.im * scale);
    let large = ((x.abs() + x.hypot(y)) / 2.0).sqrt() / scale.sqrt();
    let small = z.im.abs() / (2.0 * large);
    let (re, im) = if z.re >= 0.0 { (large, small) } else { (small, large) };
    c128::new(re, im.copysign(z.im))
}

pub fn rsqrt(z: c128) -> c128 {
    recip(sqrt(z))
}

pub fn exp(z: c128) -> c128 {
    if z.im == 0.0 {
        return c128::new(z.re.exp(), z.im);
    }
    if z.re.is_infinite() && !z.im.is_finite() {
        return if z.re < 0.0 { c128::new(0.0, 0.0) } else { c128::new(z.re, f64::NAN) };
    }
    let (sin, cos) = z.im.sin_cos();
    c128::new(scaled_exp(cos, z.re), scaled_exp(sin, z.re))
}

pub fn exp2(z: c128) -> c128 {
    // Multiplying the real part by ln 2 would magnify its rounding.
    if z.re.abs() < 1000.0 { exp(c128::new(0.0, z.im * LN_2)) * z.re.exp2() } else { exp(z * LN_2) }
}

pub fn log(z: c128) -> c128 {
    let scale = safe_scale(z);
    let size = (z.re * scale).hypot(z.im * scale);
    let re = if (0.7..1.4).contains(&size) {
        let (large, small) = (z.re.abs().max(z.im.abs()), z.re.abs().min(z.im.abs()));
        (large - 1.0).mul_add(large + 1.0, small * small).ln_1p() / 2.0
    } else {
        size.ln() - scale.ln()
    };
    c128::new(re, z.im.atan2(z.re))
}

pub fn log2(z: c128) -> c128 {
    log(z) / LN_2
}

pub fn log10(z: c128) -> c128 {
    log(z) / LN_10
}

pub fn pow(a: c128, b: c128) -> c128 {
    let zero = c128::new(0.0, 0.0);
    match () {
        () if b == zero => c128::new(1.0, 0.0),
        () if a == zero && b.re > 0.0 => zero,
        () => exp(b * log(a)),
    }
}

/// `p cosh x` and `q sinh x`. An exact zero stays one, even beside an infinity.
fn hyperbolic(x: f64, p: f64, q: f64) -> (f64, f64) {
    let (even, odd) = match x.abs() > EXP_LIMIT {
        true => (scaled_exp(p / 2.0, x.abs()), scaled_exp(q / 2.0 * x.signum(), x.abs())),
        false => (p * x.cosh(), q * x.sinh()),
    };
    (if p == 0.0 { p } else { even }, if q == 0.0 { q * 1f64.copysign(x) } else { odd })
}

pub fn sinh(z: c128) -> c128 {
    let (im, re) = hyperbolic(z.re, z.im.sin(), z.im.cos());
    c128::new(re, im)
}

pub fn cosh(z: c128) -> c128 {
    let (re, im) = hyperbolic(z.re, z.im.cos(), z.im.sin());
    c128::new(re, im)
}

pub fn tanh(z: c128) -> c128 {
    if z.im == 0.0 {
        return c128::new(z.re.tanh(), z.im);
    }
    if z.re.is_infinite() && !z.im.is_finite() {
        return c128::new(z.re.signum(), 0.0);
    }
    let (sin, cos) = z.im.sin_cos();
    if z.re.abs() > 20.0 && z.im.is_finite() {
        return c128::new(z.re.signum(), 4.0 * sin * cos * (-2.0 * z.re.abs()).exp());
    }
    // This form of cosh 2x + cos 2y has no cancellation near the poles.
    let sinh = z.re.sinh();
    c128::new(sinh * z.re.cosh(), sin * cos) / (sinh * sinh + cos * cos)
}

pub fn sin(z: c128) -> c128 {
    over_i(sinh(times_i(z)))
}

pub fn cos(z: c128) -> c128 {
    cosh(times_i(z))
}

pub fn tan(z: c128) -> c128 {
    over_i(tanh(times_i(z)))
}

pub fn expm1(z: c128) -> c128 {
    if z.re.abs() >= 1.0 {
        return exp(z) - 1.0;
    }
    let (sin, cos) = z.im.sin_cos();
    c128::new(z.re.exp_m1() * cos - 2.0 * (z.im / 2.0).sin().powi(2), z.re.exp() * sin)
}

pub fn log1p(z: c128) -> c128 {
    if z.norm() >= 0.5 {
        return log(z + 1.0);
    }
    c128::new(z.re.mul_add(2.0 + z.re, z.im * z.im).ln_1p() / 2.0, z.im.atan2(1.0 + z.re))
}

pub fn sigmoid(z: c128) -> c128 {
    if z.re >= 0.0 { recip(exp(-z) + 1.0) } else { div(exp(z), exp(z) + 1.0) }
}

/// `sqrt(1 - z)` and `sqrt(1 + z)`. Kahan's formulas for the inverse functions are in these, and
/// inherit their cuts.
fn roots_beside_one(z: c128) -> (c128, c128) {
    (sqrt(-z + 1.0), sqrt(z + 1.0))
}

pub fn asin(z: c128) -> c128 {
    let (below, above) = roots_beside_one(z);
    c128::new(z.re.atan2((below * above).re), libm::asinh((below.conj() * above).im))
}

pub fn acos(z: c128) -> c128 {
    let (below, above) = roots_beside_one(z);
    c128::new(2.0 * below.re.atan2(above.re), libm::asinh((above.conj() * below).im))
}

pub fn asinh(z: c128) -> c128 {
    over_i(asin(times_i(z)))
}

pub fn acosh(z: c128) -> c128 {
    let angle = acos(z);
    c128::new(angle.im.abs(), angle.re.copysign(z.im))
}

pub fn atanh(z: c128) -> c128 {
    let distance = (1.0 - z.re.abs()).hypot(z.im);
    let excess = if distance.is_infinite() { 0.0 } else { z.re.abs() / distance / distance * 4.0 };
    let angle = z.im.atan2(1.0 + z.re) + z.im.atan2(1.0 - z.re);
    c128::new((excess.ln_1p() / 4.0).copysign(z.re), angle / 2.0)
}

pub fn atan(z: c128) -> c128 {
    over_i(atanh(times_i(z)))
}
