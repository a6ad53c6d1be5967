//! Seeded shapes, options and inputs. Each input's values come from a stream of their own, so the
//! examples of a batch share their shapes and options and differ only in the batched inputs.

use std::ops::RangeInclusive;

use cantus::args::{Index, span};
use cantus::{DType, Device, Tensor, bf16, c128, f16};

use super::{Grid, Num, each, num, replaced};

/// Above the 65,536 elements from which kernels use threads.
const LARGE: usize = 70_001;

pub fn round() -> u64 {
    std::env::var("OPS_ROUND").map_or(0, |round| round.parse().expect("OPS_ROUND is a number"))
}

/// SplitMix64.
#[derive(Clone)]
pub struct Rng(pub u64);

impl Rng {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.bits() % count as u64) as usize
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    pub fn permutation(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        (1..len).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// Tiny, and in general position: no ties, zeros or other kinks.
    Smooth,
    /// With ties, and with empty and length-one axes.
    Small,
    Large,
}

#[derive(Clone, Copy)]
pub struct Recipe {
    pub seed: u64,
    pub dtype: DType,
    pub size: Size,
    /// A bit for each input whose values depend on `example`.
    pub batched: u64,
    pub example: u64,
}

impl Recipe {
    pub fn new(seed: u64, dtype: DType, size: Size) -> Self {
        Self { seed, dtype, size, batched: 0, example: 0 }
    }
}

pub struct Input {
    pub grid: Grid,
    /// Whether the result's shape depends on its values.
    pub decides_shape: bool,
    /// An axis along which it is constant.
    repeated: Option<usize>,
    layout: Rng,
}

impl Input {
    /// Its values as a permuted, stepped, flipped, offset or broadcast view of a larger buffer.
    pub fn as_view(&self, device: &Device) -> Tensor {
        let (mut rng, dtype, rank) =
            (self.layout.clone(), self.grid.dtype.unwrap(), self.grid.rank());
        let shape = self
            .repeated
            .map_or(self.grid.shape.clone(), |axis| replaced(&self.grid.shape, axis, 1));
        let order = if rng.below(2) == 0 { rng.permutation(rank) } else { (0..rank).collect() };
        let [stepped, flipped, shifted] = [(); 3].map(|()| rng.below(2 * rank + 1));
        let step = |axis| 1 + usize::from(axis == stepped);
        let start = |axis| usize::from(axis == shifted);
        let room = |axis: usize| start(axis) + shape[axis] * step(axis);

        let stored: Vec<usize> = order.iter().map(|&axis| room(axis)).collect();
        let mut buffer = vec![c128::from(99.0); stored.iter().product()];
        each(&shape, &mut |index| {
            let turned = |axis: usize| {
                if axis == flipped { shape[axis] - 1 - index[axis] } else { index[axis] }
            };
            let offset = order.iter().fold(0, |offset, &axis| {
                offset * room(axis) + start(axis) + turned(axis) * step(axis)
            });
            buffer[offset] = self.grid.at(index).value;
        });
        let inverse: Vec<usize> =
            (0..rank).map(|axis| order.iter().position(|&own| own == axis).unwrap()).collect();
        let spans: Vec<Index> =
            (0..rank).map(|axis| span(start(axis), ..).step(step(axis)).into()).collect();
        let view =
            Tensor::from_vec(buffer, stored, (device, dtype)).permute(inverse).at(&spans[..]);
        view.flip(Vec::from_iter((flipped < rank).then_some(flipped)))
            .broadcast_to(&self.grid.shape)
    }
}

pub struct Draw {
    pub dtype: DType,
    pub size: Size,
    pub rng: Rng,
    recipe: Recipe,
    inputs: Vec<Input>,
}

impl Draw {
    pub(super) fn new(name: &str, recipe: Recipe) -> Self {
        let start = round() << 32 | recipe.seed << 8 | recipe.dtype as u64;
        let seed = name.bytes().fold(start, |hash, byte| Rng(hash).bits() ^ u64::from(byte));
        Self { dtype: recipe.dtype, size: recipe.size, rng: Rng(seed), recipe, inputs: Vec::new() }
    }

    pub(super) fn into_inputs(self) -> Vec<Input> {
        self.inputs
    }

    pub fn is_large(&self) -> bool {
        self.size == Size::Large
    }

    pub fn coin(&mut self) -> bool {
        self.rng.below(2) == 0
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        self.rng.pick(items)
    }

    pub fn int(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.rng.below(range.end() - range.start() + 1)
    }

    pub fn signed(&mut self, reach: usize) -> i64 {
        self.int(0..=2 * reach) as i64 - reach as i64
    }

    /// A position among `len`, spelled from either end.
    pub fn spell(&mut self, position: usize, len: usize) -> i64 {
        position as i64 - if self.coin() { len as i64 } else { 0 }
    }

    /// An axis, and a spelling of it.
    pub fn axis(&mut self, rank: usize) -> (usize, i64) {
        let axis = self.rng.below(rank);
        (axis, self.spell(axis, rank))
    }

    /// `count` different axes in any order, and spellings of them.
    pub fn axes(&mut self, count: usize, rank: usize) -> (Vec<usize>, Vec<i64>) {
        let axes = self.rng.permutation(rank)[..count].to_vec();
        let spelled = axes.iter().map(|&axis| self.spell(axis, rank)).collect();
        (axes, spelled)
    }

    /// Any number of axes in increasing order, and spellings of them in any order.
    pub fn some_axes(&mut self, rank: usize) -> (Vec<usize>, Vec<i64>) {
        let count = if self.rng.below(8) == 0 { 0 } else { self.int(rank.min(1)..=rank) };
        let (mut axes, spelled) = self.axes(count, rank);
        axes.sort_unstable();
        (axes, spelled)
    }

    /// A length above zero, which in a large trial is `large` or a little more.
    pub fn filled_len(&mut self, large: usize) -> usize {
        match self.size {
            Size::Smooth => self.pick(&[1, 2, 2, 3, 3]),
            Size::Small => self.int(1..=5),
            Size::Large => self.int(large..=large + large / 8),
        }
    }

    /// A length that may be zero.
    pub fn len(&mut self, large: usize) -> usize {
        if self.size == Size::Small && self.rng.below(10) == 0 { 0 } else { self.filled_len(large) }
    }

    fn shape_by(&mut self, least_rank: usize, len: fn(&mut Self, usize) -> usize) -> Vec<usize> {
        if !self.is_large() {
            let most = if self.size == Size::Smooth { least_rank + 1 } else { 4 };
            let rank =
                self.int(least_rank..=most).max(self.int(least_rank..=most.min(2).max(least_rank)));
            return (0..rank).map(|_| len(self, 0)).collect();
        }
        let mut shape = Vec::new();
        for _ in 1..self.int(least_rank.max(1)..=4) {
            let len = self.pick(&[1, 2, 3, 17, 33, 67, 257]);
            shape.push(if shape.iter().product::<usize>() * len < 10_000 { len } else { 2 });
        }
        let last = LARGE.div_ceil(shape.iter().product()) | 1;
        shape.insert(self.int(0..=shape.len()), last);
        shape
    }

    pub fn shape(&mut self, least_rank: usize) -> Vec<usize> {
        self.shape_by(least_rank, Self::len)
    }

    pub fn filled_shape(&mut self, least_rank: usize) -> Vec<usize> {
        self.shape_by(least_rank, Self::filled_len)
    }

    /// A shape that broadcasts to `shape`.
    pub fn part_of(&mut self, shape: &[usize]) -> Vec<usize> {
        let dropped = if self.rng.below(3) == 0 { self.int(0..=shape.len()) } else { 0 };
        shape[dropped..].iter().map(|&len| if self.rng.below(4) == 0 { 1 } else { len }).collect()
    }

    /// Adds an input.
    pub fn input(
        &mut self,
        shape: &[usize],
        dtype: DType,
        element: &dyn Fn(&mut Rng) -> Num,
    ) -> Grid {
        let Recipe { batched, example, .. } = self.recipe;
        let mut values =
            Rng(self.rng.bits() ^ Rng((batched >> self.inputs.len() & 1) * example).bits());
        let axis = self.rng.below(6 * shape.len() + 1);
        let repeated = (self.size != Size::Smooth && shape.get(axis) > Some(&0)).then_some(axis);
        let grid =
            match repeated {
                Some(axis) => Grid::new(&replaced(shape, axis, 1), |_| element(&mut values))
                    .picked(axis, shape[axis], |_| 0),
                None => Grid::new(shape, |_| element(&mut values)),
            };
        let layout = Rng(self.rng.bits());
        self.inputs.push(Input {
            grid: grid.clone().of(dtype),
            decides_shape: false,
            repeated,
            layout,
        });
        grid
    }

    /// Marks the last input as one whose values decide the result's shape.
    pub fn decides_shape(&mut self) {
        self.inputs.last_mut().unwrap().decides_shape = true;
    }

    /// Draws numbers that the dtype holds exactly. The bounds are multiples of a quarter.
    fn sampler(&mut self, low: f64, high: f64) -> impl Fn(&mut Rng) -> Num + use<> {
        let (dtype, ties) = (self.dtype, self.size != Size::Smooth && self.coin());
        let part = move |rng: &mut Rng| {
            let x = rng.between(low, high);
            let x = if ties { (x * 4.0).round() / 4.0 } else { x };
            match dtype.to_real() {
                DType::Bool => f64::from(rng.below(2) == 0),
                DType::F16 => f16::from_f64(x).to_f64(),
                DType::BF16 => bf16::from_f64(x).to_f64(),
                DType::F32 => f64::from(x as f32),
                DType::F64 => x,
                _ => x.round().clamp(low.ceil(), high.floor()) + 0.0,
            }
        };
        move |rng| num(c128::new(part(rng), if dtype.is_complex() { part(rng) } else { 0.0 }))
    }

    pub fn within(&mut self, shape: &[usize], low: f64, high: f64) -> Grid {
        let element = self.sampler(low, high);
        self.input(shape, self.dtype, &element)
    }

    pub fn values(&mut self, shape: &[usize]) -> Grid {
        self.within(shape, -2.0, 2.0)
    }

    /// Values of either sign, away from zero.
    pub fn divisors(&mut self, shape: &[usize]) -> Grid {
        let element = self.sampler(0.5, 3.0);
        self.input(shape, self.dtype, &|rng| {
            if rng.below(2) == 0 { element(rng) } else { -element(rng) }
        })
    }

    /// Values that, in some small floating-point trials, include NaN and infinities.
    pub fn spiked(&mut self, shape: &[usize]) -> Grid {
        let element = self.sampler(-2.0, 2.0);
        let spikes = self.size == Size::Small && self.dtype.is_float() && self.coin();
        self.input(shape, self.dtype, &|rng| match spikes && rng.below(4) == 0 {
            true => num(rng.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY])),
            false => element(rng),
        })
    }

    /// Values of any shape.
    pub fn tensor(&mut self, least_rank: usize) -> Grid {
        let shape = self.shape(least_rank);
        self.values(&shape)
    }

    pub fn mask(&mut self, shape: &[usize]) -> Grid {
        self.input(shape, DType::Bool, &|rng| num(rng.below(2) == 0))
    }

    /// Integers in `low..end`, of any dtype that holds them.
    pub fn integers(&mut self, shape: &[usize], low: i64, end: usize) -> Grid {
        let narrow = if low >= 0 && end < 256 { DType::U8 } else { DType::I32 };
        let (dtype, count) =
            (self.pick(&[DType::I64, DType::I32, narrow]), (end as i64 - low) as usize);
        self.input(shape, dtype, &|rng| num(low as f64 + rng.below(count) as f64))
    }

    /// The dtype of a sum.
    pub fn accumulator(&self) -> DType {
        if self.dtype.is_inexact() { self.dtype } else { DType::I64 }
    }

    /// The dtype of a result that is fractional.
    pub fn fractional(&self) -> DType {
        if self.dtype.is_inexact() { self.dtype } else { DType::F32 }
    }
}
