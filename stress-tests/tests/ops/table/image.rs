//! Convolution, pooling and resampling. The references see `[batch, channels, height, width]`.

use cantus::prelude::*;

use crate::harness::*;

/// How windows slide along one axis.
#[derive(Clone, Copy)]
struct Slide {
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Slide {
    const STILL: Self = Self { kernel: 1, stride: 1, padding: 0, dilation: 1 };

    /// One for the height and one for the width. The defaults have a stride of `stride(kernel)`.
    fn pair(g: &mut Draw, spatial: usize, defaults: Option<fn(usize) -> usize>) -> [Self; 2] {
        [spatial == 2, true].map(|moves| {
            let kernel = g
                .int(1..=if g.size == Size::Smooth { 2 } else { 3 })
                .max(2 * usize::from(g.is_large()));
            match defaults {
                _ if !moves => Self::STILL,
                Some(stride) => Self { kernel, stride: stride(kernel), ..Self::STILL },
                None => Self {
                    kernel,
                    stride: g.int(1..=2),
                    padding: g.int(0..=kernel / 2),
                    dilation: g.int(1..=2),
                },
            }
        })
    }

    fn extent(self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// Where a tap of a window falls, unless that is outside `0..len`.
    fn tap(self, window: usize, tap: usize, len: usize) -> Option<usize> {
        (window * self.stride + tap * self.dilation)
            .checked_sub(self.padding)
            .filter(|&position| position < len)
    }

    fn windows(self, len: usize, partial: bool) -> usize {
        let whole = (len + 2 * self.padding - self.extent()) / self.stride + 1;
        let is_covered = (whole - 1) * self.stride + self.extent() >= len + 2 * self.padding;
        whole + usize::from(partial && !is_covered && whole * self.stride < len + self.padding)
    }
}

/// How the call spells images: with or without a height and a batch axis.
#[derive(Clone, Copy)]
struct Form {
    spatial: usize,
    batch: Option<usize>,
}

impl Form {
    fn draw(g: &mut Draw, spatial: usize) -> Self {
        Self { spatial, batch: (g.is_large() || g.int(0..=3) > 0).then(|| g.len(2).min(2)) }
    }

    fn sizes(self, pair: [usize; 2]) -> Vec<usize> {
        pair[2 - self.spatial..].to_vec()
    }

    fn full(self, channels: usize, [height, width]: [usize; 2]) -> [usize; 4] {
        [self.batch.unwrap_or(1), channels, height, width]
    }

    fn spelled(self, full: &[usize]) -> Vec<usize> {
        [&full[usize::from(self.batch.is_none())..2], &full[4 - self.spatial..]].concat()
    }

    fn images(
        self,
        g: &mut Draw,
        channels: usize,
        size: [usize; 2],
        sampler: fn(&mut Draw, &[usize]) -> Grid,
    ) -> Grid {
        let full = self.full(channels, size);
        sampler(g, &self.spelled(&full)).reshaped(&full)
    }

    /// A size in which a window fits. With 8 channels a large one crosses the thresholds.
    fn size(self, g: &mut Draw, slides: [Slide; 2]) -> [usize; 2] {
        let mut len = |axis: usize, large| {
            slides[axis].extent() - 1
                + g.filled_len(large).min(if g.size == Size::Smooth { 2 } else { large.max(5) + 9 })
        };
        if self.spatial == 1 { [1, len(1, 4201)] } else { [len(0, 65), len(1, 65)] }
    }

    fn result(self, y: Grid) -> Grid {
        y.reshaped(&self.spelled(&y.shape))
    }
}

type Plain = fn(&Tensor, &Tensor) -> Tensor;
type WithOptions = fn(&Tensor, &Tensor, Conv) -> Tensor;

fn convolution(
    g: &mut Draw,
    spatial: usize,
    transposed: bool,
    plain: Plain,
    with: WithOptions,
) -> Case {
    let (form, is_default) = (Form::draw(g, spatial), !g.is_large() && g.int(0..=5) == 0);
    let same_size = !is_default && g.int(0..=4) == 0;
    let mut slides = Slide::pair(g, spatial, is_default.then_some(|_| 1));
    let groups = if is_default { 1 } else { g.int(1..=2) };
    let [inner, outer] = [(); 2].map(|()| {
        if g.is_large() { 8 / groups } else { g.filled_len(0).min(if groups > 1 { 2 } else { 3 }) }
    });
    let size = form.size(g, slides);
    let extra = slides.map(|slide| {
        if transposed && !same_size { g.int(0..=slide.stride.max(slide.dilation) - 1) } else { 0 }
    });
    let each_axis = |f: fn(Slide) -> usize, slides: [Slide; 2]| form.sizes(slides.map(f));
    let mut options =
        Conv::new().groups(groups).dilation(each_axis(|slide| slide.dilation, slides));
    if same_size {
        slides =
            slides.map(|slide| Slide { stride: 1, padding: (slide.extent() - 1) / 2, ..slide });
        options = options.same_size(true);
    } else {
        options = options
            .stride(each_axis(|slide| slide.stride, slides))
            .padding(each_axis(|slide| slide.padding, slides));
        options = options.output_padding(form.sizes(extra));
    }
    let new_size = [0, 1].map(|axis| match slides[axis] {
        _ if same_size => size[axis],
        slide if transposed => {
            (size[axis] - 1) * slide.stride + slide.extent() + extra[axis] - 2 * slide.padding
        }
        slide => slide.windows(size[axis], false),
    });

    let kernel = slides.map(|slide| slide.kernel);
    let channels = if transposed { [groups * inner, outer] } else { [groups * outer, inner] };
    let x = form.images(g, groups * inner, size, Draw::values);
    let weight = g
        .values(&[&channels[..], &form.sizes(kernel)].concat())
        .reshaped(&[channels, kernel].concat());
    let bias = (!is_default && g.coin()).then(|| g.values(&[groups * outer]));
    let shape = form.full(groups * outer, new_size);
    let mut y = Grid::new(&shape, |i| bias.as_ref().map_or(num(0.0), |bias| bias.data[i[1]]));
    // The windows slide over the input of a convolution, and over the output of a transposed one.
    let (windows, covered) = if transposed { (size, new_size) } else { (new_size, size) };
    let mut masses = y.map(Num::abs);
    each(
        &[shape[0], groups, outer, inner, kernel[0], kernel[1], windows[0], windows[1]],
        &mut |i| {
            let (Some(row), Some(column)) =
                (slides[0].tap(i[6], i[4], covered[0]), slides[1].tap(i[7], i[5], covered[1]))
            else {
                return;
            };
            let (to, from) = (i[1] * outer + i[2], i[1] * inner + i[3]);
            let (place, term) = match transposed {
                true => (
                    [i[0], to, row, column],
                    x.at(&[i[0], from, i[6], i[7]]) * weight.at(&[from, i[2], i[4], i[5]]),
                ),
                false => (
                    [i[0], to, i[6], i[7]],
                    x.at(&[i[0], from, row, column]) * weight.at(&[to, i[3], i[4], i[5]]),
                ),
            };
            y.add(&place, term);
            masses.add(&place, num(term.size()));
        },
    );
    // The kernels add in another order.
    let y = y.zip(&masses, |y, mass| Num {
        error: mass.re() * (inner * kernel[0] * kernel[1] + 1) as f64,
        ..y
    });
    let call = move |t: &[Tensor]| match t.get(2) {
        _ if is_default => plain(&t[0], &t[1]),
        Some(bias) => with(&t[0], &t[1], options.clone().bias(bias)),
        None => with(&t[0], &t[1], options.clone()),
    };
    case(call, form.result(y))
}

fn pooling(
    g: &mut Draw,
    spatial: usize,
    is_max: bool,
    plain: fn(&Tensor, Vec<usize>) -> Tensor,
    with: fn(&Tensor, Vec<usize>, Pool) -> Tensor,
) -> Case {
    let (form, is_default) = (Form::draw(g, spatial), g.int(0..=4) == 0);
    let slides = Slide::pair(g, spatial, is_default.then_some(|kernel| kernel));
    let slides = slides.map(|slide| if is_max { slide } else { Slide { dilation: 1, ..slide } });
    let (size, channels) =
        (form.size(g, slides), g.filled_len(8).min(if g.is_large() { 9 } else { 2 }));
    let (partial, counts_padding) = (!is_default && g.coin(), is_default || g.coin());
    let x = form.images(g, channels, size, if is_max { Draw::spiked } else { Draw::values });
    let y = Grid::new(
        &form.full(channels, [0, 1].map(|axis| slides[axis].windows(size[axis], partial))),
        |i| {
            let taps = |axis: usize, slide: Slide, len| {
                (0..slide.kernel)
                    .filter_map(|tap| slide.tap(i[2 + axis], tap, len))
                    .collect::<Vec<_>>()
            };
            let [rows, columns] = [0, 1].map(|axis| taps(axis, slides[axis], size[axis]));
            let values = rows
                .iter()
                .flat_map(|&row| columns.iter().map(move |&column| [i[0], i[1], row, column]))
                .map(|place| x.at(&place));
            if is_max {
                return values.fold(num(f64::NEG_INFINITY), |best, x| {
                    if x.re() > best.re() || x.re().is_nan() { x } else { best }
                });
            }
            let padded = |axis: usize| {
                taps(
                    axis,
                    Slide { padding: 0, ..slides[axis] },
                    size[axis] + 2 * slides[axis].padding,
                )
                .len()
            };
            sum(values)
                / if counts_padding { padded(0) * padded(1) } else { rows.len() * columns.len() }
        },
    );
    let each_axis = |f: fn(Slide) -> usize| form.sizes(slides.map(f));
    let options = Pool::new()
        .stride(each_axis(|slide| slide.stride))
        .padding(each_axis(|slide| slide.padding));
    let options = options
        .dilation(each_axis(|slide| slide.dilation))
        .ceil_mode(partial)
        .count_include_pad(counts_padding);
    let kernel = each_axis(|slide| slide.kernel);
    case(
        move |t| {
            if is_default {
                plain(&t[0], kernel.clone())
            } else {
                with(&t[0], kernel.clone(), options.clone())
            }
        },
        form.result(y),
    )
}

/// Images, a new size, and the images with `resize(lane, new length, position)` along both axes.
fn resampled(
    g: &mut Draw,
    form: Form,
    resize: &dyn Fn(&[Num], usize, usize) -> Num,
) -> (Vec<usize>, Grid) {
    let [old, new] = [(); 2].map(|()| form.size(g, [Slide::STILL; 2]));
    let (new, channels) =
        ([new[0], new[1] + g.int(0..=2)], g.filled_len(8).min(if g.is_large() { 9 } else { 2 }));
    let x = form.images(g, channels, old, Draw::values);
    let y = [0, 1].iter().fold(x, |x, &axis| {
        x.along(2 + axis, new[axis], &|lane| {
            (0..new[axis]).map(|i| resize(lane, new[axis], i)).collect()
        })
    });
    (form.sizes(new), form.result(y))
}

pub fn fill(table: &mut Table) {
    macro_rules! rows {
        ($($draw:ident $plain:ident $with:ident $spatial:literal $variant:literal $traits:expr;)*) => {$(
            table.op(stringify!($plain $with), $traits, |g| {
                $draw(g, $spatial, $variant, Tensor::$plain, Tensor::$with)
            });
        )*};
    }
    rows! {
        convolution conv1d conv1d_with 1 false FLOAT | STEPWISE;
        convolution conv2d conv2d_with 2 false FLOAT | STEPWISE;
        convolution conv_transpose1d conv_transpose1d_with 1 true FLOAT | STEPWISE;
        convolution conv_transpose2d conv_transpose2d_with 2 true FLOAT | STEPWISE;
        pooling max_pool1d max_pool1d_with 1 true FLOAT;
        pooling max_pool2d max_pool2d_with 2 true FLOAT;
        pooling avg_pool1d avg_pool1d_with 1 false FLOAT;
        pooling avg_pool2d avg_pool2d_with 2 false FLOAT;
    }

    table.op("adaptive_avg_pool2d", FLOAT, |g| {
        let form = Form::draw(g, 2);
        let (size, y) = resampled(g, form, &|lane, new, i| {
            let window = &lane[i * lane.len() / new..((i + 1) * lane.len()).div_ceil(new)];
            sum(window.iter().copied()) / window.len()
        });
        case(move |t| t[0].adaptive_avg_pool2d(&size), y)
    });
    table.op("upsample_nearest", ANY, |g| {
        let form = Form { spatial: g.int(1..=2), batch: Some(g.len(2).min(2)) };
        // PyTorch chooses the pixel in `f32`.
        let (size, y) = resampled(g, form, &|lane, new, i| {
            lane[((i as f32 * (lane.len() as f32 / new as f32)) as usize).min(lane.len() - 1)]
        });
        case(move |t| t[0].upsample_nearest(&size), y)
    });
    table.op("upsample_bilinear2d upsample_bilinear2d_with", FLOAT, |g| {
        let (form, aligned) = (Form::draw(g, 2), g.coin());
        let (size, y) = resampled(g, form, &|lane, new, i| {
            let last = lane.len() - 1;
            let source = if aligned {
                num(i) * last / (new - 1).max(1)
            } else {
                (num(i) + 0.5) * lane.len() / new - 0.5
            };
            let left = source.index().min(last);
            let share = if source.re() < 0.0 { num(0.0) } else { source - left };
            // Rounding can move a source that is exactly on a pixel toward the pixel before.
            let slip = source.error * lane[left.saturating_sub(1)].size();
            let y = lane[left] * (num(1.0) - share) + lane[(left + 1).min(last)] * share;
            Num { error: y.error + slip, ..y }
        });
        let options = Bilinear::new().align_corners(true);
        case(
            move |t| {
                if aligned {
                    t[0].upsample_bilinear2d_with(&size, options.clone())
                } else {
                    t[0].upsample_bilinear2d(&size)
                }
            },
            y,
        )
    });
}
