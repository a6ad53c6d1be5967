//! Convolution of groups with one input channel, as shifted multiples of whole rows.

use cantus_runtime::Element;
use cantus_runtime::op::ConvForm;

use super::Problem;
use super::taps::{Tap, add_scaled};
use crate::number::Number;
use crate::parallel;
use crate::simd::vectorized;
use crate::strided::Ptr;

impl<T: Number + Element> Problem<'_, T> {
    pub(super) fn depthwise(&self, form: ConvForm) {
        let slab_cost = (self.outs * self.positions).saturating_mul(self.taps);
        let (count, cost) = match form {
            ConvForm::Weight => (self.groups, slab_cost.saturating_mul(self.images)),
            _ => (self.images * self.groups, slab_cost),
        };
        parallel::split(count, cost, 1, &|range| {
            for item in range {
                // SAFETY: items write disjoint parts of the result, and only read the other two.
                unsafe {
                    match form {
                        ConvForm::Output => self.slab_output(item),
                        ConvForm::Input => self.slab_input(item),
                        ConvForm::Weight => self.group_weight(item),
                    }
                }
            }
        });
    }

    fn kernel(&self, slab: usize, out: usize) -> Ptr {
        self.w.skip((slab % self.groups * self.outs + out) * self.taps * size_of::<T>())
    }

    /// # Safety
    /// The slab exists, and its part of the result is the caller's alone. The same holds below.
    unsafe fn slab_output(&self, slab: usize) {
        let (all, step) = (0..self.positions, self.window.stride[1]);
        for out in 0..self.outs {
            // SAFETY: the caller's promise.
            let (x, w, y) = unsafe {
                let y = self.y_plane(slab, out).slice_mut::<T>(self.positions);
                (self.x_plane(slab, 0).slice(self.area), self.kernel(slab, out).slice(self.taps), y)
            };
            y.fill(T::ZERO);
            for (number, &weight) in w.iter().enumerate() {
                let tap = Tap::new(self.window, number);
                vectorized(
                    #[inline(always)]
                    || {
                        tap.stretches(
                            &all,
                            #[inline(always)]
                            |stretch, first| {
                                add_scaled(&mut y[stretch], 1, &x[first..], step, Some(weight))
                            },
                        );
                    },
                );
            }
        }
    }

    unsafe fn slab_input(&self, slab: usize) {
        let (all, step) = (0..self.positions, self.window.stride[1]);
        // SAFETY: the caller's promise.
        let x = unsafe { self.x_plane(slab, 0).slice_mut::<T>(self.area) };
        x.fill(T::ZERO);
        for out in 0..self.outs {
            // SAFETY: the caller's promise.
            let (w, y) = unsafe {
                (
                    self.kernel(slab, out).slice(self.taps),
                    self.y_plane(slab, out).slice(self.positions),
                )
            };
            for (number, &weight) in w.iter().enumerate() {
                let tap = Tap::new(self.window, number);
                vectorized(
                    #[inline(always)]
                    || {
                        tap.stretches(
                            &all,
                            #[inline(always)]
                            |stretch, first| {
                                add_scaled(&mut x[first..], step, &y[stretch], 1, Some(weight))
                            },
                        );
                    },
                );
            }
        }
    }

    unsafe fn group_weight(&self, group: usize) {
        let (all, step) = (0..self.positions, self.window.stride[1]);
        for out in 0..self.outs {
            // SAFETY: the caller's promise.
            let w = unsafe { self.kernel(group, out).slice_mut::<T>(self.taps) };
            for (number, weight) in w.iter_mut().enumerate() {
                let (tap, mut total) = (Tap::new(self.window, number), T::Wide::ZERO);
                for slab in (0..self.images).map(|image| image * self.groups + group) {
                    // SAFETY: the caller's promise.
                    let (x, y) = unsafe {
                        (
                            self.x_plane(slab, 0).slice(self.area),
                            self.y_plane(slab, out).slice(self.positions),
                        )
                    };
                    tap.stretches(&all, |stretch, first| {
                        total = total.plus(dot::<T>(&y[stretch], &x[first..], step));
                    });
                }
                *weight = T::narrow(total);
            }
        }
    }
}

/// The sum of the products of `dense` with every `step`th element of `spaced`.
#[inline(always)]
fn dot<T: Number>(dense: &[T], spaced: &[T], step: usize) -> T::Wide {
    let mut lanes = [T::Wide::ZERO; 4];
    let mut done = 0;
    if step == 1 {
        for (a, b) in dense.as_chunks::<4>().0.iter().zip(spaced.as_chunks::<4>().0) {
            lanes = std::array::from_fn(|i| lanes[i].plus(a[i].times(b[i]).widen()));
            done += 4;
        }
    }
    let total = lanes[0].plus(lanes[2]).plus(lanes[1].plus(lanes[3]));
    (done..dense.len()).fold(total, |total, i| total.plus(dense[i].times(spaced[i * step]).widen()))
}
