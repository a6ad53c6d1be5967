// The scalar ops, each under its name in `ScalarOp`. A template serves the types that have no
// overload of their own. An integer divisor is never zero here.

namespace op {

#define FLOAT_UNARY(Name, function)                    \
    INLINE f32 Name(f32 x) { return function##f(x); } \
    INLINE f64 Name(f64 x) { return function(x); }
#define FLOAT_BINARY(Name, function)                             \
    INLINE f32 Name(f32 a, f32 b) { return function##f(a, b); } \
    INLINE f64 Name(f64 a, f64 b) { return function(a, b); }

FLOAT_UNARY(Abs, fabs)
FLOAT_UNARY(Floor, floor)
FLOAT_UNARY(Ceil, ceil)
FLOAT_UNARY(Round, rint)
FLOAT_UNARY(Trunc, trunc)
FLOAT_UNARY(Sqrt, sqrt)
FLOAT_UNARY(Exp, exp)
FLOAT_UNARY(Exp2, exp2)
FLOAT_UNARY(Expm1, expm1)
FLOAT_UNARY(Log, log)
FLOAT_UNARY(Log2, log2)
FLOAT_UNARY(Log10, log10)
FLOAT_UNARY(Log1p, log1p)
FLOAT_UNARY(Sin, sin)
FLOAT_UNARY(Cos, cos)
FLOAT_UNARY(Tan, tan)
FLOAT_UNARY(Asin, asin)
FLOAT_UNARY(Acos, acos)
FLOAT_UNARY(Atan, atan)
FLOAT_UNARY(Sinh, sinh)
FLOAT_UNARY(Cosh, cosh)
FLOAT_UNARY(Tanh, tanh)
FLOAT_UNARY(Asinh, asinh)
FLOAT_UNARY(Acosh, acosh)
FLOAT_UNARY(Atanh, atanh)
FLOAT_UNARY(Erf, erf)
FLOAT_UNARY(Erfc, erfc)
FLOAT_BINARY(Pow, pow)
FLOAT_BINARY(Atan2, atan2)
FLOAT_BINARY(Hypot, hypot)
FLOAT_BINARY(Copysign, copysign)
FLOAT_BINARY(Fmod, fmod)

template <class T> INLINE T Neg(T x) {
    if constexpr (Traits<T>::complex) return {-x.re, -x.im};
    else if constexpr (Traits<T>::real) return -x;
    else return T(0 - u64(x));
}

template <class T> INLINE T Sub(T a, T b) {
    if constexpr (Traits<T>::complex) return {a.re - b.re, a.im - b.im};
    else if constexpr (Traits<T>::real) return a - b;
    else return T(u64(a) - u64(b));
}

template <class T> INLINE bool Eq(T a, T b) {
    if constexpr (Traits<T>::complex) return a.re == b.re && a.im == b.im;
    else return a == b;
}

template <class T> INLINE bool Ne(T a, T b) { return !Eq(a, b); }
template <class T> INLINE bool Lt(T a, T b) { return a < b; }
template <class T> INLINE bool Le(T a, T b) { return a <= b; }
template <class T> INLINE T Add(T a, T b) { return plus(a, b); }
template <class T> INLINE T Mul(T a, T b) { return times(a, b); }
template <class T> INLINE T Div(T a, T b) { return a / b; }
template <class T> INLINE T Max(T a, T b) { return larger(a, b); }
template <class T> INLINE T Min(T a, T b) { return smaller(a, b); }
template <class T> INLINE T And(T a, T b) { return T(a & b); }
template <class T> INLINE T Or(T a, T b) { return T(a | b); }
template <class T> INLINE T Xor(T a, T b) { return T(a ^ b); }
template <class T> INLINE T Not(T x) { return T(~x); }
INLINE bool Not(bool x) { return !x; }
template <class T> INLINE T Select(bool condition, T a, T b) { return condition ? a : b; }

template <class T> INLINE T Abs(T x) { return Lt(x, T(0)) ? Neg(x) : x; }
template <class T> INLINE T Sign(T x) { return T(int(Lt(T(0), x)) - int(Lt(x, T(0)))); }
template <class T> INLINE T Relu(T x) { return Lt(x, T(0)) ? T(0) : x; }
template <class T> INLINE T Relu6(T x) { return Lt(T(6), x) ? T(6) : Relu(x); }
template <class T> INLINE T LeakyRelu(T a, T b) { return Lt(T(0), a) ? a : Mul(a, b); }
template <class T> INLINE T Rsqrt(T x) { return T(1) / Sqrt(x); }

template <class T> INLINE T Sigmoid(T x) {
    const T small = Exp(-Abs(x));
    return (x < T(0) ? small : T(1)) / (T(1) + small);
}

template <class T> INLINE T Silu(T x) { return x * Sigmoid(x); }

template <class T> INLINE T NormalBelow(T x) { return Erfc(x * T(-0.7071067811865476)) * T(0.5); }
template <class T> INLINE T Gelu(T x) { return NormalBelow(x) * x; }

template <class T> INLINE T GeluSlope(T x) {
    return NormalBelow(x) + x * T(0.3989422804014327) * Exp(x * x * T(-0.5));
}

template <class T> INLINE T GeluTanh(T x) {
    return x * Sigmoid(x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x));
}

template <class T> INLINE Cartesian<T> Complex(T re, T im) { return {re, im}; }
template <class T> INLINE Cartesian<T> Conj(Cartesian<T> z) { return {z.re, -z.im}; }
template <class T> INLINE T Real(Cartesian<T> z) { return z.re; }
template <class T> INLINE T Imag(Cartesian<T> z) { return z.im; }

// Powers with special constant exponents.
template <class T> INLINE T Identity(T x) { return x; }
template <class T> INLINE T Square(T x) { return times(x, x); }
template <class T> INLINE T Cube(T x) { return times(times(x, x), x); }
template <class T> INLINE T Recip(T x) { return T(1) / x; }
template <class T> INLINE T RecipSquare(T x) { return T(1) / (x * x); }

template <class T> INLINE T Pow(T base, T exponent) {
    const bool inverts = Lt(exponent, T(0));
    if (inverts && base != T(1) && base != T(-1)) return T(0);
    T product = 1;
    for (u64 rest = inverts ? 0 - u64(exponent) : u64(exponent); rest > 0; rest >>= 1) {
        if (rest & 1) product = times(product, base);
        base = times(base, base);
    }
    return product;
}

// The quotient rounded down, and the remainder with the divisor's sign.
template <class T> struct Division { T quotient, rest; };

template <class T> INLINE Division<T> divide_down(T a, T b) {
    if constexpr (Traits<T>::real) {
        // The quotient comes from the exact remainder, since `a / b` may round up.
        const f64 x = a, y = b, rest = fmod(x, y);
        const bool crossed = rest != 0 && (rest < 0) != (y < 0);
        f64 quotient = round((x - rest) / y - f64(crossed));
        if (y == 0) quotient = x / y;
        else if (quotient == 0) quotient = copysign(0.0, x / y);
        return {T(quotient), T(crossed ? rest + y : copysign(rest, y))};
    } else {
        // The least integer over -1 would overflow.
        if (Lt(b, T(0)) && b == T(-1)) return {Neg(a), T(0)};
        const T quotient = T(a / b), rest = T(a % b);
        if (rest != 0 && Lt(rest, T(0)) != Lt(b, T(0))) return {T(quotient - 1), T(rest + b)};
        return {quotient, rest};
    }
}

template <class T> INLINE T FloorDiv(T a, T b) { return divide_down(a, b).quotient; }
template <class T> INLINE T Rem(T a, T b) { return divide_down(a, b).rest; }
template <class T> INLINE T Fmod(T a, T b) { return Lt(b, T(0)) && b == T(-1) ? T(0) : T(a % b); }

template <class T> INLINE T Shl(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0); }
template <class T> INLINE T Shr(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(-int(Lt(a, T(0)))); }

}  // namespace op
