//! The numbers of the references. Each carries a first-order bound on the rounding error of the formula
//! that made it, so a tolerance follows from the formula, the lengths and the dtype. A number that was
//! only moved has a bound of zero.

use std::ops::{Add, Div, Mul, Neg, Sub};

use cantus::c128;

/// What a library function may be off by, in units in the last place.
const FUNCTION_ULPS: f64 = 4.0;

#[derive(Clone, Copy, Debug)]
pub struct Num {
    pub value: c128,
    /// In multiples of the dtype's epsilon.
    pub error: f64,
}

pub fn num(value: impl Into<Num>) -> Num {
    value.into()
}

/// The bound holds for any order of adding.
pub fn sum(terms: impl IntoIterator<Item = Num>) -> Num {
    let (mut total, mut mass, mut count) = (num(0.0), 0.0, 0.0);
    for term in terms {
        total = Num { value: total.value + term.value, error: total.error + term.error };
        mass += term.size();
        count += 1.0;
    }
    Num { error: total.error + count * mass, ..total }
}

impl Num {
    pub fn re(self) -> f64 {
        self.value.re
    }

    pub fn index(self) -> usize {
        self.value.re as usize
    }

    pub fn is_set(self) -> bool {
        self.value != c128::ZERO
    }

    pub fn size(self) -> f64 {
        self.value.l1_norm()
    }

    fn is_real(self) -> bool {
        self.value.im == 0.0
    }

    fn rounded(value: c128, inherited: f64, ulps: f64) -> Self {
        Self { value, error: inherited + ulps * value.l1_norm() }
    }

    /// The result of a library function of exact arguments.
    pub fn computed(value: f64) -> Self {
        Self::rounded(value.into(), 0.0, FUNCTION_ULPS)
    }

    /// A real function, which magnifies the error so far by its slope.
    pub fn through(self, f: impl Fn(f64) -> f64) -> Self {
        let (x, y) = (self.re(), f(self.re()));
        let over = |step: f64| ((f(x + step) - y) / step).abs();
        // Near zero a relative step vanishes in `exp`, and an absolute one is too coarse for a root.
        let slope = if self.error == 0.0 { 0.0 } else { over(x * 1e-6).max(over(1e-12)) };
        Self::rounded(
            y.into(),
            if y == 0.0 && x.is_infinite() { 0.0 } else { slope * self.error },
            FUNCTION_ULPS,
        )
    }

    /// A complex function of an exact argument. Its parts come from several real functions of about
    /// unit size, so their errors do not shrink with the result.
    pub fn through_complex(self, f: impl Fn(c128) -> c128) -> Self {
        Self::rounded(f(self.value), 2.0 * FUNCTION_ULPS, 2.0 * FUNCTION_ULPS)
    }

    pub fn abs(self) -> Self {
        Self::rounded(
            self.value.norm().into(),
            self.error,
            if self.is_real() { 0.0 } else { FUNCTION_ULPS },
        )
    }

    pub fn exp(self) -> Self {
        self.through(f64::exp)
    }

    pub fn ln(self) -> Self {
        self.through(f64::ln)
    }

    pub fn sqrt(self) -> Self {
        self.through(f64::sqrt)
    }
}

macro_rules! conversions {
    ($($type:ty, |$x:ident| $value:expr;)*) => {$(
        impl From<$type> for Num {
            fn from($x: $type) -> Self {
                Self { value: $value.into(), error: 0.0 }
            }
        }
    )*};
}

conversions! {
    c128, |z| z;
    f64, |x| x;
    usize, |n| n as f64;
    bool, |truth| f64::from(truth);
}

impl Neg for Num {
    type Output = Self;

    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

impl<T: Into<Num>> Add<T> for Num {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        Self::rounded(self.value + other.value, self.error + other.error, 1.0)
    }
}

impl<T: Into<Num>> Sub<T> for Num {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(other.into().neg())
    }
}

impl<T: Into<Num>> Mul<T> for Num {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        let inherited = self.error * other.size() + other.error * self.size();
        // A complex product would turn a real infinity into NaN.
        match self.is_real() && other.is_real() {
            true => Self::rounded((self.re() * other.re()).into(), inherited, 1.0),
            false => Self::rounded(self.value * other.value, inherited, 2.0),
        }
    }
}

impl<T: Into<Num>> Div<T> for Num {
    type Output = Self;

    fn div(self, other: T) -> Self {
        let other = other.into();
        let (value, ulps) = match self.is_real() && other.is_real() {
            true => ((self.re() / other.re()).into(), 1.0),
            false => (self.value / other.value, FUNCTION_ULPS),
        };
        Self::rounded(value, (self.error + other.error * value.l1_norm()) / other.size(), ulps)
    }
}
