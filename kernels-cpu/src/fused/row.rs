//! Loops over one row, written in whole vectors so that short rows vectorise too.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use crate::math::single;
use crate::strided::{Ptr, Strided};

const LANES: usize = 8;

/// Sums go on in `f64` after this many terms, so their error does not grow with the row.
const RUN: usize = 1024;

/// A type that fused kernels compute in.
pub trait Real:
    Copy
    + Send
    + Sync
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Into<f64>
    + 'static
{
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;

    fn of(x: f64) -> Self;
    fn exp(self) -> Self;
    fn ln(self) -> Self;
}

macro_rules! reals {
    ($($type:ty: $exp:path, $ln:path;)*) => {$(
        impl Real for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;

            #[inline(always)]
            fn of(x: f64) -> Self {
                x as Self
            }

            #[inline(always)]
            fn exp(self) -> Self {
                $exp(self)
            }

            #[inline(always)]
            fn ln(self) -> Self {
                $ln(self)
            }
        }
    )*};
}

reals! {
    f32: single::exp, single::log;
    f64: libm::exp, libm::log;
}

/// A contiguous tensor, as rows of `len` elements.
#[derive(Clone, Copy)]
pub struct Rows<T> {
    at: Ptr,
    pub count: usize,
    pub len: usize,
    element: PhantomData<T>,
}

impl<T> Rows<T> {
    /// The rows along the last axis.
    pub fn of(tensor: Strided) -> Self {
        Self::sized(tensor, tensor.shape[tensor.shape.len() - 1])
    }

    pub fn sized(tensor: Strided, len: usize) -> Self {
        assert_eq!(tensor.size(), size_of::<T>());
        Self { at: tensor.at, count: tensor.len() / len, len, element: PhantomData }
    }

    /// # Safety
    /// The tensor is live, and nobody writes this row meanwhile.
    #[inline(always)]
    pub unsafe fn get<'a>(&self, row: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { self.start(row).slice(self.len) }
    }

    /// # Safety
    /// The tensor is live, and this row is the caller's alone.
    #[inline(always)]
    pub unsafe fn get_mut<'a>(&self, row: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { self.start(row).slice_mut(self.len) }
    }

    #[inline(always)]
    fn start(&self, row: usize) -> Ptr {
        assert!(row < self.count);
        self.at.skip(row * self.len * size_of::<T>())
    }
}

/// The largest element that is not NaN.
#[inline(always)]
pub fn peak<T: Real>(row: &[T]) -> T {
    let larger = |best: T, x: T| if x > best { x } else { best };
    let (whole, rest) = row.as_chunks::<{ 2 * LANES }>();
    let mut lanes = [T::LOWEST; 2 * LANES];
    for chunk in whole {
        for i in 0..2 * LANES {
            lanes[i] = larger(lanes[i], chunk[i]);
        }
    }
    rest.iter().copied().fold(folded(lanes, larger), larger)
}

/// The sum of `term` over the positions of equally long rows.
#[inline(always)]
pub fn sum<T: Real, const N: usize>(rows: [&[T]; N], term: impl Fn([T; N]) -> T) -> T {
    let len = rows[0].len();
    assert!(rows.iter().all(|row| row.len() == len));
    // SAFETY: all positions below are less than `len`.
    let at = |position: usize| std::array::from_fn(|n| unsafe { *rows[n].get_unchecked(position) });
    let (whole, mut total) = (len - len % (2 * LANES), 0.0);
    for start in (0..whole).step_by(RUN) {
        let mut lanes = [T::ZERO; 2 * LANES];
        for chunk in 0..RUN.min(whole - start) / (2 * LANES) {
            for (i, lane) in lanes.iter_mut().enumerate() {
                *lane = *lane + term(at(start + chunk * 2 * LANES + i));
            }
        }
        total += folded(lanes, |a, b| a + b).into();
    }
    for position in whole..len {
        total += term(at(position)).into();
    }
    T::of(total)
}

/// Replaces each element of `target` by `value` of it and of the elements of equally long `rows`.
#[inline(always)]
pub fn update<T: Real, const N: usize>(
    target: &mut [T],
    rows: [&[T]; N],
    value: impl Fn(T, [T; N]) -> T,
) {
    assert!(rows.iter().all(|row| row.len() == target.len()));
    // SAFETY: all positions below are within `target`, and so within the rows.
    let at = |position: usize| std::array::from_fn(|n| unsafe { *rows[n].get_unchecked(position) });
    let (whole, rest) = target.as_chunks_mut::<LANES>();
    for (chunk, lanes) in whole.iter_mut().enumerate() {
        // Reading all before writing any lets the compiler ignore whether rows overlap.
        let mut next = *lanes;
        for (i, lane) in next.iter_mut().enumerate() {
            *lane = value(*lane, at(chunk * LANES + i));
        }
        *lanes = next;
        // Keeps the loop vectoriser from transposing chunks that are vectors already.
        std::hint::black_box(());
    }
    for (i, lane) in rest.iter_mut().enumerate() {
        *lane = value(*lane, at(whole.len() * LANES + i));
    }
}

#[inline(always)]
fn folded<T: Real>(mut lanes: [T; 2 * LANES], join: impl Fn(T, T) -> T) -> T {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = join(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}
