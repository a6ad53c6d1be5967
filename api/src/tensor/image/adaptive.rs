//! Pooling to a given size. Output `i` has the inputs from `floor(i * old / new)` up to
//! `ceil((i + 1) * old / new)`.

use cantus_runtime::checked_len;

use super::resample::{Resize, resample};
use super::window::per_axis;
use crate::args::{Ints, keep};
use crate::tensor::{Valid, composed};
use crate::{Device, Result, Tensor};

const MANY_CHANNELS: usize = 16;

/// The lengths of the shortest and the longest window.
fn lengths(Resize { old, new, .. }: Resize) -> [usize; 2] {
    // Before rounding, windows start at all multiples of `1 / new` times the greatest common divisor.
    let (mut divisor, mut rest) = (new, old % new);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    [old.div_ceil(new), (old + new - divisor).div_ceil(new)]
}

/// Where each window starts and ends, and `[new, taps]` of positions from its start to its end or beyond.
fn spans(resize @ Resize { old, new, .. }: Resize, device: &Device) -> [Tensor; 3] {
    let scaled = Tensor::positions(new, device) * old;
    let (starts, ends) = (scaled.floor_divide(new), (&scaled + old + (new - 1)).floor_divide(new));
    let taps = starts.unsqueeze(1) + Tensor::positions(lengths(resize)[1], device);
    [starts, ends, taps]
}

pub fn means(x: Valid<'_>, resize @ Resize { axis, old, new }: Resize) -> Tensor {
    if old.is_multiple_of(new) {
        return x.unflatten(axis, (new, old / new)).mean(axis + 1);
    }
    let [starts, ends, taps] = spans(resize, &x.device());
    let [shortest, longest] = lengths(resize);
    if shortest == longest {
        return resize.windows(x, &taps).mean(axis + 1);
    }
    let values = resize.windows(x, &taps.minimum(old - 1));
    let is_inside = resize.along(taps.lt(ends.unsqueeze(1)), x);
    is_inside.if_else(values, 0).sum(axis + 1) / resize.along(ends - starts, x)
}

/// The first maximum of each window, and its position along the axis.
fn maxima(x: Valid<'_>, resize @ Resize { axis, old, new }: Resize) -> [Tensor; 2] {
    let [starts, ends, taps] = spans(resize, &x.device());
    let values = match old.is_multiple_of(new) {
        true => x.unflatten(axis, (new, old / new)),
        false => resize.windows(x, &taps.minimum(ends.unsqueeze(1) - 1)),
    };
    let [peaks, within] = values.max_with_index(axis + 1);
    [peaks, within + resize.along(starts, x)]
}

/// The same values. If windows have to be gathered, the channels lie last, so that each step moves and reduces many.
fn for_windows(x: Valid<'_>, size: &[usize]) -> Result<Tensor> {
    let gathers = Resize::all(x, size)?.iter().any(|own| !own.old.is_multiple_of(own.new));
    Ok(match gathers && x.shape()[1] >= MANY_CHANNELS {
        true => x.movedim(1, -1).contiguous().movedim(-1, 1),
        false => x.tensor(),
    })
}

fn avg_pool(x: Valid<'_>, size: &[usize]) -> Result<Tensor> {
    x.widened(|x| match size.iter().all(|&len| len == 1) && !x.shape()[2..].contains(&0) {
        true => Ok(x.mean(keep(Vec::from_iter(2..x.rank())))),
        false => resample(for_windows(x, size)?.valid()?, size, means),
    })
}

/// From the last axis to the first, which finds the first maximum in row-major order. One gather then takes the
/// values, so that the gradient is one scatter.
fn max_pool(x: Valid<'_>, size: &[usize]) -> Result<Tensor> {
    x.check_float()?;
    let (axes, image) = (Resize::all(x, size)?, &x.shape()[2..]);
    let mut peaks = for_windows(x.detach().valid()?, size)?;
    let mut steps = Vec::new();
    for resize in axes.into_iter().rev() {
        let [values, positions] = maxima(peaks.valid()?, resize);
        steps.push((resize.axis, positions));
        peaks = values;
    }
    if !x.is_differentiated() {
        return Ok(peaks);
    }
    let pixels = Tensor::positions(checked_len(image)?, &x.device()).reshape(image);
    let follow =
        |places: Tensor, (axis, positions): &(usize, Tensor)| places.gather(*axis, positions);
    let places = steps.iter().fold(pixels.broadcast_to(x.shape()), follow);
    Ok(x.flatten(2, -1).gather(2, &places.flatten(2, -1)).reshape(peaks.shape()?))
}

macro_rules! poolings {
    ($($(#[$doc:meta])* $name:ident $spatial:literal $function:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, size: impl Ints) -> Self {
            composed(stringify!($name), [self], |[x]| {
                let size = per_axis("size", &size.to_list(), $spatial, 1)?;
                x.through_batch($spatial + 2, |x| $function(x, &size[3 - $spatial..]))
            })
        }
    )*};
}

/// # Adaptive pooling
///
/// The input is `[batch, channels, ..size]`, and the batch axis may be left out. The new size is one number
/// for all spatial axes, or one for each. The windows cover the input evenly, and may overlap.
impl Tensor {
    poolings! {
        /// The mean of each window along the width.
        #[doc = example!([[1.0, 2.0, 4.0]].adaptive_avg_pool1d(2) => [[1.5, 3.0]])]
        adaptive_avg_pool1d 1 avg_pool,
        /// The mean of each window of height and width.
        #[doc = example!([[[1.0, 2.0, 4.0]]].adaptive_avg_pool2d([1, 2]) => [[[1.5, 3.0]]])]
        adaptive_avg_pool2d 2 avg_pool,
        /// The mean of each window of depth, height and width.
        #[doc = example!([[[[1.0, 2.0]], [[4.0, 5.0]]]].adaptive_avg_pool3d(1) => [[[[3.0]]]])]
        adaptive_avg_pool3d 3 avg_pool,
        /// The first maximum of each window along the width. NaN wins.
        #[doc = example!([[1.0, 2.0, 4.0]].adaptive_max_pool1d(2) => [[2.0, 4.0]])]
        adaptive_max_pool1d 1 max_pool,
        /// The first maximum of each window of height and width. NaN wins.
        #[doc = example!([[[1.0, 2.0, 4.0]]].adaptive_max_pool2d([1, 2]) => [[[2.0, 4.0]]])]
        adaptive_max_pool2d 2 max_pool,
        /// The first maximum of each window of depth, height and width. NaN wins.
        #[doc = example!([[[[1.0, 2.0]], [[5.0, 4.0]]]].adaptive_max_pool3d(1) => [[[[5.0]]]])]
        adaptive_max_pool3d 3 max_pool,
    }
}
