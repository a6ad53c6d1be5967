//! The innermost loops of reductions, for each operation and dtype.

use std::ops::Range;

use cantus_runtime::op::Reduction;
use cantus_runtime::{DType, Element};

use crate::number::{Number, larger, smaller, with_number};
use crate::simd::{keep_shape, prefers_one_stream, prefetch, vectorized};
use crate::strided::Ptr;
use crate::walk::pieces;

/// The most terms that a lane adds one after another before it starts afresh.
const CHAIN: usize = 16;

/// From this length on, a row may be prefetched while the one before it is read.
const STREAMED_BYTES: usize = 2048;

/// Rows of dense elements, with `step` bytes from one to the next.
#[derive(Clone, Copy)]
pub struct Rows {
    pub at: Ptr,
    pub step: isize,
    pub count: usize,
    pub len: usize,
}

impl Rows {
    pub fn one(at: Ptr, len: usize) -> Self {
        Self { at, step: 0, count: 1, len }
    }
}

/// Both are safe on live, non-empty rows of their dtype, with a target that is the caller's alone.
#[derive(Clone, Copy)]
pub struct Loops {
    /// Reduces each row to one element of the target.
    pub along: unsafe fn(Ptr, Rows),
    /// Merges all the rows, elementwise, into the one at the target.
    pub across: unsafe fn(Ptr, Rows),
}

macro_rules! loops {
    ($merge:expr) => {
        Loops {
            // SAFETY: the closure passes on its caller's promise.
            along: |target, rows| unsafe { along(target, rows, $merge) },
            // SAFETY: as above.
            across: |target, rows| unsafe { across(target, rows, $merge) },
        }
    };
}

/// `dtype` is no half type, and `reduction` gives no positions.
pub fn find(reduction: Reduction, dtype: DType) -> Loops {
    macro_rules! extreme {
        ($merge:ident) => {
            with_number!(@arms dtype, T, loops!($merge::<T>), Bool U8: u8, U16: u16, U32: u32, U64: u64,
                I8: i8, I16: i16, I32: i32, I64: i64, F32: f32, F64: f64)
        };
    }
    match reduction {
        Reduction::Sum => with_number!(dtype, T => loops!(T::plus)),
        Reduction::Prod => with_number!(dtype, T => loops!(T::times)),
        Reduction::Max | Reduction::ArgMax => extreme!(larger),
        Reduction::Min | Reduction::ArgMin => extreme!(smaller),
    }
}

#[inline(always)]
fn merged<T: Copy, const N: usize>(mut a: [T; N], b: &[T; N], merge: impl Fn(T, T) -> T) -> [T; N] {
    for i in 0..N {
        a[i] = merge(a[i], b[i]);
    }
    a
}

/// Merges non-empty `range` of each quarter of the groups, and prefetches as much of the `next` row in order.
#[inline(always)]
fn fold_quarters<T: Copy>(
    group: impl Fn(usize) -> [T; 8],
    quarter: usize,
    range: Range<usize>,
    next: Option<Ptr>,
    merge: impl Fn(T, T) -> T + Copy,
) -> [T; 8] {
    let bytes = 4 * size_of::<[T; 8]>();
    let fetch = |i: usize| {
        let Some(next) = next else { return };
        (0..bytes).step_by(64).for_each(|line| prefetch(next.skip(i * bytes + line)));
    };
    macro_rules! pair {
        ($at:expr) => {
            merged(group($at), &group($at + quarter), merge)
        };
    }
    fetch(range.start);
    let (mut left, mut right) = (pair!(range.start), pair!(range.start + 2 * quarter));
    for i in range.start + 1..range.end {
        fetch(i);
        left = merged(left, &pair!(i), merge);
        right = merged(right, &pair!(i + 2 * quarter), merge);
        keep_shape();
    }
    merged(left, &right, merge)
}

/// Merges a row of `len` elements, which also come in groups of eight.
///
/// It reads the four quarters side by side, which most memory serves faster than one stream. There are eight lanes on
/// every processor, since their number decides the rounding.
#[inline(always)]
fn fold<T: Copy>(
    len: usize,
    element: impl Fn(usize) -> T,
    group: impl Fn(usize) -> [T; 8] + Copy,
    next: Option<Ptr>,
    merge: impl Fn(T, T) -> T + Copy,
) -> T {
    let (groups, quarter) = (len / 8, len / 32);
    let (mut lanes, done) = match groups {
        0 => return (1..len).map(&element).fold(element(0), merge),
        _ if quarter == 0 => (group(0), 1),
        _ => {
            let mut lanes = group(0);
            for range in pieces(0..quarter, CHAIN) {
                let own = fold_quarters(group, quarter, range.clone(), next, merge);
                lanes = if range.start == 0 { own } else { merged(lanes, &own, merge) };
            }
            (lanes, 4 * quarter)
        }
    };
    for i in done..groups {
        lanes = merged(lanes, &group(i), merge);
    }
    // Otherwise the compiler shapes the loops above after this tree, in narrow vectors.
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(lanes);
    let mut total = merge(merge(merge(a, e), merge(c, g)), merge(merge(b, f), merge(d, h)));
    for i in 0..len % 8 {
        total = merge(total, element(8 * groups + i));
    }
    total
}

/// The sum of the products of two rows, with the bits that [`Loops::along`] gives for those products.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let (left, right) = (a.as_chunks::<8>().0, b.as_chunks::<8>().0);
    vectorized(
        #[inline(always)]
        move || {
            fold(
                a.len(),
                |i| a[i] * b[i],
                #[inline(always)]
                // SAFETY: `fold` asks only for whole groups.
                |i| unsafe { merged(*left.get_unchecked(i), right.get_unchecked(i), f32::times) },
                None,
                f32::plus,
            )
        },
    )
}

#[inline(always)]
unsafe fn along<T: Element>(target: Ptr, rows: Rows, merge: impl Fn(T, T) -> T + Copy) {
    let bytes = rows.len * size_of::<T>();
    // A single row is likely to be a piece of a longer one.
    let step = if rows.count > 1 { rows.step } else { bytes as isize };
    let is_streamed = bytes >= STREAMED_BYTES && prefers_one_stream();
    vectorized(
        #[inline(always)]
        move || {
            // SAFETY: the caller's promise.
            for (i, total) in unsafe { target.slice_mut(rows.count) }.iter_mut().enumerate() {
                let row = rows.at.nth(i, rows.step);
                let next = is_streamed.then(|| row.step(step));
                // SAFETY: the caller's promise.
                let values = unsafe { row.slice::<T>(rows.len) };
                // Integers give the same in any order, so the compiler may choose it.
                *total = if const {
                    matches!(T::DTYPE, DType::F32 | DType::F64 | DType::C64 | DType::C128)
                } {
                    // SAFETY: `fold` stays within the length.
                    unsafe {
                        let element = |i| *values.get_unchecked(i);
                        fold(rows.len, element, |i| *row.cast::<[T; 8]>().add(i), next, merge)
                    }
                } else {
                    values[1..].iter().copied().fold(values[0], merge)
                };
            }
        },
    );
}

#[inline(always)]
unsafe fn across<T: Copy>(target: Ptr, rows: Rows, merge: impl Fn(T, T) -> T + Copy) {
    vectorized(
        #[inline(always)]
        move || {
            // SAFETY: the caller's promise.
            let totals = unsafe { target.slice_mut::<T>(rows.len) };
            // SAFETY: the caller's promise.
            let row = |i| unsafe { rows.at.nth(i, rows.step).slice::<T>(rows.len) };
            for i in 0..rows.count / 4 {
                let (a, b, c, d) = (row(4 * i), row(4 * i + 1), row(4 * i + 2), row(4 * i + 3));
                for j in 0..rows.len {
                    totals[j] = merge(totals[j], merge(merge(a[j], b[j]), merge(c[j], d[j])));
                }
            }
            for i in rows.count / 4 * 4..rows.count {
                for (total, &next) in totals.iter_mut().zip(row(i)) {
                    *total = merge(*total, next);
                }
            }
        },
    );
}
