// Elementary functions of `c128`, by the same formulas as on the CPU. `c64` goes through them too,
// and rounds once.
//
// A result overflows only if its true value does. Cuts lie on the axes, where the sign of a zero part
// picks the side, as in C.

namespace op {

#define FUNCTION __device__ inline

constexpr f64 LN_2 = 0.6931471805599453;
constexpr f64 LN_10 = 2.302585092994046;
constexpr f64 LARGEST = 0x1.fffffffffffffp1023;
// Above this, `e^x` is about to overflow.
constexpr f64 EXP_LIMIT = 709.0;

INLINE f64 infinity() { return __longlong_as_double(0x7ff0000000000000ll); }
INLINE f64 not_a_number() { return __longlong_as_double(0x7ff8000000000000ll); }
INLINE bool is_finite(f64 x) { return fabs(x) <= LARGEST; }
INLINE bool is_infinite(f64 x) { return fabs(x) > LARGEST; }
INLINE bool is_zero(c128 z) { return z.re == 0 && z.im == 0; }

INLINE c128 scaled(c128 z, f64 factor) { return {z.re * factor, z.im * factor}; }
INLINE c128 divided(c128 z, f64 divisor) { return {z.re / divisor, z.im / divisor}; }
INLINE c128 shifted(c128 z, f64 term) { return {z.re + term, z.im}; }
INLINE c128 times_i(c128 z) { return {-z.im, z.re}; }
INLINE c128 over_i(c128 z) { return {z.im, -z.re}; }

// An even power of two that brings `z` away from both ends of the range.
INLINE f64 safe_scale(c128 z) {
    const f64 size = fmax(fabs(z.re), fabs(z.im));
    return size > LARGEST / 4 ? 0.25 : size < 0x1p-968 ? 0x1p108 : 1.0;
}

// `factor * e^x`, which may be finite although `e^x` is not.
FUNCTION f64 scaled_exp(f64 factor, f64 x) {
    const bool large = x > EXP_LIMIT;
    const f64 power = exp(large ? x / 4 : x);
    return large ? factor * power * power * power * power : factor * power;
}

// Smith's method, which never squares a part.
FUNCTION c128 Div(c128 a, c128 b) {
    if (is_zero(b)) return scaled(a, infinity());
    const f64 up = safe_scale(a), down = safe_scale(b);
    a = scaled(a, up);
    b = scaled(b, down);
    c128 quotient;
    if (fabs(b.re) >= fabs(b.im)) {
        const f64 ratio = b.im / b.re;
        quotient = divided({a.re + a.im * ratio, a.im - a.re * ratio}, b.re + b.im * ratio);
    } else {
        const f64 ratio = b.re / b.im;
        quotient = divided({a.re * ratio + a.im, a.im * ratio - a.re}, b.re * ratio + b.im);
    }
    return scaled(quotient, down / up);
}

FUNCTION c128 Recip(c128 z) { return Div(c128{1, 0}, z); }
FUNCTION c128 RecipSquare(c128 z) { return Square(Recip(z)); }

FUNCTION c128 Sqrt(c128 z) {
    if (is_infinite(z.im)) return {infinity(), z.im};
    if (is_zero(z)) return {0, z.im};
    const f64 scale = safe_scale(z), x = z.re * scale, y = z.im * scale;
    const f64 large = sqrt((fabs(x) + hypot(x, y)) / 2) / sqrt(scale);
    const f64 small = fabs(z.im) / (2 * large);
    if (z.re >= 0) return {large, copysign(small, z.im)};
    return {small, copysign(large, z.im)};
}

FUNCTION c128 Rsqrt(c128 z) { return Recip(Sqrt(z)); }

FUNCTION c128 Exp(c128 z) {
    if (z.im == 0) return {exp(z.re), z.im};
    if (is_infinite(z.re) && !is_finite(z.im)) {
        return z.re < 0 ? c128{0, 0} : c128{z.re, not_a_number()};
    }
    return {scaled_exp(cos(z.im), z.re), scaled_exp(sin(z.im), z.re)};
}

FUNCTION c128 Exp2(c128 z) {
    // Multiplying the real part by ln 2 would magnify its rounding.
    const bool moderate = fabs(z.re) < 1000;
    const c128 power = Exp(c128{moderate ? 0 : z.re * LN_2, z.im * LN_2});
    return moderate ? scaled(power, exp2(z.re)) : power;
}

FUNCTION c128 Log(c128 z) {
    const f64 scale = safe_scale(z), size = hypot(z.re * scale, z.im * scale);
    const f64 angle = atan2(z.im, z.re);
    if (size >= 0.7 && size < 1.4) {
        const f64 large = fmax(fabs(z.re), fabs(z.im)), small = fmin(fabs(z.re), fabs(z.im));
        return {log1p(fma(large - 1, large + 1, small * small)) / 2, angle};
    }
    return {log(size) - log(scale), angle};
}

FUNCTION c128 Log2(c128 z) { return divided(Log(z), LN_2); }
FUNCTION c128 Log10(c128 z) { return divided(Log(z), LN_10); }

FUNCTION c128 Pow(c128 a, c128 b) {
    if (is_zero(b)) return {1, 0};
    if (is_zero(a) && b.re > 0) return {0, 0};
    return Exp(times(b, Log(a)));
}

// `p cosh x + i q sinh x`. An exact zero stays one, even beside an infinity.
FUNCTION c128 hyperbolic(f64 x, f64 p, f64 q) {
    const f64 sign = copysign(1.0, x);
    const c128 parts = fabs(x) > EXP_LIMIT
                           ? c128{scaled_exp(p / 2, fabs(x)), scaled_exp(q / 2 * sign, fabs(x))}
                           : c128{p * cosh(x), q * sinh(x)};
    return {p == 0 ? p : parts.re, q == 0 ? q * sign : parts.im};
}

FUNCTION c128 Sinh(c128 z) {
    const c128 swapped = hyperbolic(z.re, sin(z.im), cos(z.im));
    return {swapped.im, swapped.re};
}

FUNCTION c128 Cosh(c128 z) { return hyperbolic(z.re, cos(z.im), sin(z.im)); }

FUNCTION c128 Tanh(c128 z) {
    if (z.im == 0) return {tanh(z.re), z.im};
    if (is_infinite(z.re) && !is_finite(z.im)) return {copysign(1.0, z.re), 0};
    const f64 sine = sin(z.im), cosine = cos(z.im);
    if (fabs(z.re) > 20 && is_finite(z.im)) {
        return {copysign(1.0, z.re), 4 * sine * cosine * exp(-2 * fabs(z.re))};
    }
    // This form of cosh 2x + cos 2y has no cancellation near the poles.
    const f64 odd = sinh(z.re);
    return divided({odd * cosh(z.re), sine * cosine}, odd * odd + cosine * cosine);
}

FUNCTION c128 Sin(c128 z) { return over_i(Sinh(times_i(z))); }
FUNCTION c128 Cos(c128 z) { return Cosh(times_i(z)); }
FUNCTION c128 Tan(c128 z) { return over_i(Tanh(times_i(z))); }

FUNCTION c128 Expm1(c128 z) {
    if (fabs(z.re) >= 1) return shifted(Exp(z), -1);
    return {expm1(z.re) * cos(z.im) - 2 * Square(sin(z.im / 2)), exp(z.re) * sin(z.im)};
}

FUNCTION c128 Log1p(c128 z) {
    if (hypot(z.re, z.im) >= 0.5) return Log(shifted(z, 1));
    return {log1p(fma(z.re, 2 + z.re, z.im * z.im)) / 2, atan2(z.im, 1 + z.re)};
}

FUNCTION c128 Sigmoid(c128 z) {
    const c128 small = Exp(z.re >= 0 ? Neg(z) : z);
    return Div(z.re >= 0 ? c128{1, 0} : small, shifted(small, 1));
}

// Kahan's formulas are in `sqrt(1 - z)` and `sqrt(1 + z)`, and inherit their cuts.
FUNCTION c128 Asin(c128 z) {
    const c128 below = Sqrt(shifted(Neg(z), 1)), above = Sqrt(shifted(z, 1));
    return {atan2(z.re, times(below, above).re), asinh(times(Conj(below), above).im)};
}

FUNCTION c128 Acos(c128 z) {
    const c128 below = Sqrt(shifted(Neg(z), 1)), above = Sqrt(shifted(z, 1));
    return {2 * atan2(below.re, above.re), asinh(times(Conj(above), below).im)};
}

FUNCTION c128 Asinh(c128 z) { return over_i(Asin(times_i(z))); }

FUNCTION c128 Acosh(c128 z) {
    const c128 angle = Acos(z);
    return {fabs(angle.im), copysign(angle.re, z.im)};
}

FUNCTION c128 Atanh(c128 z) {
    const f64 distance = hypot(1 - fabs(z.re), z.im);
    const f64 excess = is_infinite(distance) ? 0 : fabs(z.re) / distance / distance * 4;
    const f64 angle = atan2(z.im, 1 + z.re) + atan2(z.im, 1 - z.re);
    return {copysign(log1p(excess) / 4, z.re), angle / 2};
}

FUNCTION c128 Atan(c128 z) { return over_i(Atanh(times_i(z))); }

INLINE c64 Div(c64 a, c64 b) { return cast<c64>(Div(cast<c128>(a), cast<c128>(b))); }
INLINE c64 Pow(c64 a, c64 b) { return cast<c64>(Pow(cast<c128>(a), cast<c128>(b))); }

#define THROUGH_C128(Name) \
    INLINE c64 Name(c64 z) { return cast<c64>(Name(cast<c128>(z))); }

THROUGH_C128(Recip)
THROUGH_C128(RecipSquare)
THROUGH_C128(Sqrt)
THROUGH_C128(Rsqrt)
THROUGH_C128(Exp)
THROUGH_C128(Exp2)
THROUGH_C128(Expm1)
THROUGH_C128(Log)
THROUGH_C128(Log2)
THROUGH_C128(Log10)
THROUGH_C128(Log1p)
THROUGH_C128(Sin)
THROUGH_C128(Cos)
THROUGH_C128(Tan)
THROUGH_C128(Asin)
THROUGH_C128(Acos)
THROUGH_C128(Atan)
THROUGH_C128(Sinh)
THROUGH_C128(Cosh)
THROUGH_C128(Tanh)
THROUGH_C128(Asinh)
THROUGH_C128(Acosh)
THROUGH_C128(Atanh)
THROUGH_C128(Sigmoid)

}  // namespace op
