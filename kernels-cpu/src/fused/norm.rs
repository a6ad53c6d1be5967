//! Layer norm and RMS norm.

use cantus_runtime::op::Reduction;
use cantus_runtime::{Allocator, Result};

use super::real::Real;
use super::row::{Rows, sum, update};
use crate::scratch::Temporary;
use crate::simd::widest;
use crate::strided::Strided;
use crate::walk::pieces;
use crate::{parallel, reduce};

const COST: usize = 3;

/// Short rows go through each step together, up to this many elements, so that their latencies overlap.
const TOGETHER: usize = 2048;

/// The gradients of weight and bias are summed over this many rows, and those sums pairwise.
const BAND: usize = 32;

pub struct Norm {
    pub centred: bool,
    pub eps: f64,
    pub has_weight: bool,
    pub has_bias: bool,
}

impl Norm {
    pub fn forward<T: Real>(&self, inputs: &[Strided], outputs: &[Strided]) {
        let [x, y, stats] = [inputs[0], outputs[0], outputs[1]].map(Rows::<T>::of);
        // SAFETY: inputs are only read.
        let row_of = |position: usize| unsafe { Rows::<T>::of(inputs[position]).get(0) };
        let weight = self.has_weight.then(|| row_of(1));
        let bias = self.has_bias.then(|| row_of(inputs.len() - 1));
        let count = T::of(x.len as f64);
        parallel::split(x.count, x.len * COST, 1, &|rows| {
            widest::<T, _>(
                #[inline(always)]
                || {
                    for rows in pieces(rows, (TOGETHER / x.len).max(1)) {
                        // SAFETY: here and below, ranges of rows are disjoint.
                        let parts = |row| unsafe { (x.get(row), stats.get_mut(row)) };
                        for (x, stats) in rows.clone().map(parts) {
                            stats[0] =
                                if self.centred { sum([x], |[x]| x) / count } else { T::ZERO };
                        }
                        for (x, stats) in rows.clone().map(parts) {
                            let mean = stats[0];
                            let variance = sum([x], |[x]| (x - mean) * (x - mean)) / count;
                            stats[1] = T::of((variance.into() + self.eps).sqrt().recip());
                        }
                        for row in rows {
                            // SAFETY: as above.
                            let ((x, stats), y) = (parts(row), unsafe { y.get_mut(row) });
                            let (mean, rstd) = (stats[0], stats[1]);
                            let unit = |x: T| (x - mean) * rstd;
                            match (weight, bias) {
                                (Some(w), Some(b)) => {
                                    update(y, [x, w, b], |_, [x, w, b]| unit(x) * w + b)
                                }
                                (Some(w), None) => update(y, [x, w], |_, [x, w]| unit(x) * w),
                                (None, Some(b)) => update(y, [x, b], |_, [x, b]| unit(x) + b),
                                (None, None) => update(y, [x], |_, [x]| unit(x)),
                            }
                        }
                    }
                },
            );
        });
    }

    pub fn backward<T: Real>(
        &self,
        inputs: &[Strided],
        outputs: &[Strided],
        scratch: &'static Allocator,
    ) -> Result<()> {
        let (last, affine) = (inputs.len() - 1, &outputs[1..]);
        let [x, stats, dy, dx] =
            [inputs[0], inputs[last - 1], inputs[last], outputs[0]].map(Rows::<T>::of);
        // SAFETY: inputs are only read.
        let weight = self.has_weight.then(|| unsafe { Rows::<T>::of(inputs[1]).get(0) });
        let (bands, count) = (x.count.div_ceil(BAND), T::of(x.len as f64));
        let sums =
            affine.iter().map(|output| Temporary::new(&[bands, x.len], output.dtype, scratch));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        let rows_of = |position: usize| Rows::<T>::of(sums[position].strided());
        let of_weight = self.has_weight.then(|| rows_of(0));
        let of_bias = self.has_bias.then(|| rows_of(sums.len() - 1));
        parallel::split(bands, BAND.min(x.count) * x.len * 2 * COST, 1, &|bands| {
            widest::<T, _>(
                #[inline(always)]
                || {
                    for band in bands {
                        // SAFETY: ranges of bands are disjoint.
                        let [mut dweight, mut dbias] =
                            [of_weight, of_bias].map(|sums| Some(unsafe { sums?.get_mut(band) }));
                        dweight.iter_mut().chain(&mut dbias).for_each(|sums| sums.fill(T::ZERO));
                        for row in band * BAND..x.count.min((band + 1) * BAND) {
                            // SAFETY: as above.
                            let (x, stats, dy, dx) = unsafe {
                                (x.get(row), stats.get(row), dy.get(row), dx.get_mut(row))
                            };
                            let (mean, rstd) = (stats[0], stats[1]);
                            let unit = |x: T| (x - mean) * rstd;
                            // First `dx` holds the gradient of the normalised row.
                            match weight {
                                Some(w) => update(dx, [dy, w], |_, [dy, w]| dy * w),
                                None => dx.copy_from_slice(dy),
                            }
                            let shift =
                                if self.centred { sum([dx], |[g]| g) / count } else { T::ZERO };
                            let slope = sum([dx, x], |[g, x]| g * unit(x)) / count;
                            if let Some(sums) = &mut dweight {
                                update(sums, [x, dy], |sum, [x, dy]| sum + unit(x) * dy);
                            }
                            if let Some(sums) = &mut dbias {
                                update(sums, [dy], |sum, [dy]| sum + dy);
                            }
                            update(dx, [x], |g, [x]| (g - shift - unit(x) * slope) * rstd);
                        }
                    }
                },
            );
        });
        let (shape, strides) = ([1, x.len], [x.len as isize, 1]);
        sums.iter().zip(affine).try_for_each(|(sums, &output)| {
            let output = Strided { shape: &shape, strides: &strides, ..output };
            reduce::run(Reduction::Sum, 1, sums.strided(), output, scratch)
        })
    }
}
