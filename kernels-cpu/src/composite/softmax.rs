//! Softmax and its logarithm, along the last axis.

use std::ops::Range;

use super::real::Real;
use super::row::{Rows, peak, powers, sum, update};
use crate::parallel;
use crate::simd::{keep_shape, widest};
use crate::strided::Strided;

/// The cost of an element that goes through `exp`.
pub const COST: usize = 4;

/// Rows of at most this many elements are taken this many at a time, with a lane for each.
const SHORT: usize = 40;
const BAND: usize = 16;

/// Gives the largest element of each row, and the logarithm of the sum of the powers of the row less that.
pub struct Statistics<T> {
    rows: Rows<T>,
    room: [[T; BAND]; SHORT],
    /// The short rows that were taken last, and their statistics.
    band: Range<usize>,
    known: [[T; BAND]; 2],
}

impl<T: Real> Statistics<T> {
    /// # Safety
    /// Nobody writes the rows during its use.
    pub unsafe fn new(rows: Rows<T>) -> Self {
        Self { rows, room: [[T::ZERO; BAND]; SHORT], band: 0..0, known: [[T::ZERO; BAND]; 2] }
    }

    #[inline(always)]
    pub fn of(&mut self, row: usize) -> [T; 2] {
        if self.rows.len <= SHORT {
            if !self.band.contains(&row) {
                self.take_band(row..self.rows.count.min(row + BAND));
            }
            return [self.known[0][row - self.band.start], self.known[1][row - self.band.start]];
        }
        self.of_long(row)
    }

    #[inline(never)]
    fn of_long(&mut self, row: usize) -> [T; 2] {
        // SAFETY: the promise of `new`.
        let (x, room) = (unsafe { self.rows.get(row) }, self.room.as_flattened_mut());
        widest::<T, _>(
            #[inline(always)]
            || {
                let (peak, mut total) = (peak(x), 0.0);
                for part in x.chunks(room.len()) {
                    total += powers(&mut room[..part.len()], [part], |_, [x]| x - peak).into();
                }
                [peak, T::of(total).ln()]
            },
        )
    }

    #[inline(always)]
    fn take_band(&mut self, band: Range<usize>) {
        let columns = &mut self.room[..self.rows.len];
        for (lane, row) in band.clone().enumerate() {
            // SAFETY: the promise of `new`.
            columns
                .iter_mut()
                .zip(unsafe { self.rows.get(row) })
                .for_each(|(column, &x)| column[lane] = x);
        }
        let (mut peaks, mut totals) = ([T::LOWEST; BAND], [T::ZERO; BAND]);
        for column in &*columns {
            for lane in 0..BAND {
                peaks[lane] = if column[lane] > peaks[lane] { column[lane] } else { peaks[lane] };
            }
            keep_shape();
        }
        for column in &*columns {
            let powers =
                T::exp_each::<BAND>(std::array::from_fn(|lane| column[lane] - peaks[lane]));
            for lane in 0..BAND {
                totals[lane] = totals[lane] + powers[lane];
            }
            keep_shape();
        }
        for total in &mut totals {
            *total = total.ln();
        }
        (self.band, self.known) = (band, [peaks, totals]);
    }
}

pub fn forward<T: Real>(log: bool, x: Strided, y: Strided) {
    let [x, y] = [x, y].map(Rows::<T>::of);
    parallel::split(x.count, x.len * COST, 1, &|rows| {
        widest::<T, _>(
            #[inline(always)]
            || {
                // SAFETY: inputs are only read.
                let mut statistics = unsafe { Statistics::new(x) };
                for row in rows {
                    // SAFETY: ranges of rows are disjoint.
                    let (x, y) = unsafe { (x.get(row), y.get_mut(row)) };
                    if log {
                        let [peak, log_total] = statistics.of(row);
                        update(y, [x], |_, [x]| x - peak - log_total);
                    } else {
                        let peak = peak(x);
                        let share = T::ONE / powers(y, [x], |_, [x]| x - peak);
                        update(y, [], |y, []| y * share);
                    }
                }
            },
        );
    });
}

pub fn backward<T: Real>(log: bool, inputs: &[Strided], dx: Strided) {
    let [y, dy, dx] = [inputs[0], inputs[1], dx].map(Rows::<T>::of);
    parallel::split(y.count, y.len * COST, 1, &|rows| {
        widest::<T, _>(
            #[inline(always)]
            || {
                for row in rows {
                    // SAFETY: ranges of rows are disjoint.
                    let (y, dy, dx) = unsafe { (y.get(row), dy.get(row), dx.get_mut(row)) };
                    if log {
                        let total = sum([dy], |[dy]| dy);
                        powers(dx, [y], |_, [y]| y);
                        update(dx, [dy], |share, [dy]| dy - share * total);
                    } else {
                        let mean = sum([y, dy], |[y, dy]| y * dy);
                        update(dx, [y, dy], |_, [y, dy]| y * (dy - mean));
                    }
                }
            },
        );
    });
}
