//! Convolution of groups with one input channel, as multiples of one unfolded tap at a time.

use std::ops::Range;

use cantus_runtime::Element;
use cantus_runtime::op::ConvForm;

use super::Problem;
use super::taps::Tap;
use crate::number::Number;
use crate::parallel;
use crate::simd::vectorized;
use crate::strided::Ptr;
use crate::walk::pieces;

/// The most positions that are unfolded at once.
const LINE: usize = 1024;

impl<T: Number + Element> Problem<'_, T> {
    pub(super) fn depthwise(&self, form: ConvForm) {
        let slab_cost = (self.outs * self.positions).saturating_mul(self.taps);
        let (count, cost) = match form {
            ConvForm::Weight => (self.groups * self.outs, slab_cost.saturating_mul(self.images)),
            _ => (self.images * self.groups, slab_cost),
        };
        parallel::split(count, cost, 1, &|range| {
            let (line, mut reporter) = (&mut [T::ZERO; LINE], self.reporter());
            for item in range {
                // SAFETY: items write disjoint parts of the result, and only read the other two.
                unsafe {
                    match form {
                        ConvForm::Output => {
                            self.slab_output(item, line);
                            reporter.report(self.outputs(item, &(0..self.positions)));
                        }
                        ConvForm::Input => self.slab_input(item, line),
                        ConvForm::Weight => self.channel_weight(item, line),
                    }
                }
            }
            reporter.flush();
        });
    }

    fn kernel(&self, slab: usize, out: usize) -> Ptr {
        self.w.skip((slab % self.groups * self.outs + out) * self.taps * size_of::<T>())
    }

    /// Calls `visit` on each block of positions, with each tap and its weight for one output plane.
    ///
    /// # Safety
    /// The plane exists, and the weights are an input.
    #[inline(always)]
    unsafe fn each_tap(
        &self,
        slab: usize,
        out: usize,
        mut visit: impl FnMut(Range<usize>, Tap, T),
    ) {
        // SAFETY: the caller's promise.
        let weights = unsafe { self.kernel(slab, out).slice(self.taps) };
        vectorized(
            #[inline(always)]
            || {
                for block in pieces(0..self.positions, LINE) {
                    for (number, &weight) in weights.iter().enumerate() {
                        visit(block.clone(), Tap::new(self.window, number), weight);
                    }
                }
            },
        );
    }

    /// # Safety
    /// The item exists, and its part of the result is the caller's alone. The same holds below.
    unsafe fn slab_output(&self, slab: usize, line: &mut [T]) {
        for out in 0..self.outs {
            // SAFETY: the caller's promise.
            unsafe {
                let x = self.x_plane(slab, 0).slice(self.area);
                let y = self.y_plane(slab, out).slice_mut::<T>(self.positions);
                y.fill(T::ZERO);
                self.each_tap(
                    slab,
                    out,
                    #[inline(always)]
                    |block, tap, weight| {
                        tap.unfold(x, &block, &mut line[..block.len()]);
                        for (sum, &value) in y[block].iter_mut().zip(&*line) {
                            *sum = sum.plus(weight.times(value));
                        }
                    },
                );
            }
        }
    }

    unsafe fn slab_input(&self, slab: usize, line: &mut [T]) {
        // SAFETY: the caller's promise.
        unsafe {
            let x = self.x_plane(slab, 0).slice_mut::<T>(self.area);
            x.fill(T::ZERO);
            for out in 0..self.outs {
                let y = self.y_plane(slab, out).slice::<T>(self.positions);
                self.each_tap(
                    slab,
                    out,
                    #[inline(always)]
                    |block, tap, weight| {
                        for (product, &value) in line.iter_mut().zip(&y[block.clone()]) {
                            *product = weight.times(value);
                        }
                        tap.fold(x, &block, &mut line[..block.len()]);
                    },
                );
            }
        }
    }

    unsafe fn channel_weight(&self, channel: usize, line: &mut [T]) {
        let (group, out) = (channel / self.outs, channel % self.outs);
        // Sixteen taps at a time share one pass over the batch.
        for numbers in pieces(0..self.taps, 16) {
            let mut totals = [T::Wide::ZERO; 16];
            for slab in (0..self.images).map(|image| image * self.groups + group) {
                // SAFETY: the caller's promise.
                let (x, y) = unsafe {
                    (
                        self.x_plane(slab, 0).slice(self.area),
                        self.y_plane(slab, out).slice(self.positions),
                    )
                };
                for block in pieces(0..self.positions, LINE) {
                    for (total, number) in totals.iter_mut().zip(numbers.clone()) {
                        let line = &mut line[..block.len()];
                        Tap::new(self.window, number).unfold(x, &block, line);
                        *total = total.plus(dot(line, &y[block.clone()]).widen());
                    }
                }
            }
            // SAFETY: the caller's promise.
            let weights = unsafe { self.kernel(group, out).slice_mut::<T>(self.taps) };
            weights[numbers]
                .iter_mut()
                .zip(totals)
                .for_each(|(weight, total)| *weight = T::narrow(total));
        }
    }
}

fn dot<T: Number>(a: &[T], b: &[T]) -> T {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let lanes = vectorized(
        #[inline(always)]
        || {
            let mut lanes = [T::ZERO; 16];
            for (a, b) in a.iter().zip(b) {
                for i in 0..16 {
                    lanes[i] = lanes[i].plus(a[i].times(b[i]));
                }
            }
            lanes
        },
    );
    a_rest.iter().zip(b_rest).map(|(&a, &b)| a.times(b)).chain(lanes).fold(T::ZERO, T::plus)
}
