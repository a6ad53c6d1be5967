//! Draws numbers, texts and tensors. Any value can come, but most are sound, so that an absurd one gets
//! past the checks of the others. A draw of zero always picks the plainest choice.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::Debug;

use cantus::args::Creation;
use cantus::prelude::*;
use cantus::{Scalar, c128};

use super::Log;
use crate::harness::Rng;

const EDGES: [i64; 8] = [i64::MIN, i64::MAX, 1 << 62, 1 << 59, 1 << 58, 1 << 32, 1 << 31, 64];
const FLOAT_EDGES: [f64; 8] =
    [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::MIN, f64::MAX, 5e-324, -1.0, 1e18];

pub struct Arguments {
    rng: RefCell<Rng>,
    draws: Cell<usize>,
    /// The draws that are replaced by zero.
    plain: BTreeSet<usize>,
    /// So is any other but one in this many, or a call with many arguments would never be accepted.
    calm: usize,
    pub device: Device,
    pub dtype: DType,
    /// The length of most axes.
    pub len: usize,
    /// A zero that a transform follows, to be added to each operand.
    zero: RefCell<Option<Tensor>>,
    log: Log,
}

impl Arguments {
    pub fn new(call: &str, seed: u64, plain: &BTreeSet<usize>, device: &Device, log: &Log) -> Self {
        let mut rng = Rng(call.bytes().fold(seed, |hash, byte| Rng(hash).bits() ^ u64::from(byte)));
        Self {
            dtype: rng.pick(&[DType::F32, DType::F32, DType::F64, DType::BF16, DType::I32]),
            len: rng.pick(&[1, 2, 2, 3]),
            calm: rng.pick(&[1, 1, 2, 4]),
            rng: RefCell::new(rng),
            draws: Cell::new(0),
            plain: plain.clone(),
            device: device.clone(),
            zero: RefCell::new(None),
            log: log.clone(),
        }
    }

    pub fn draws(&self) -> usize {
        self.draws.get()
    }

    pub fn adding<T>(&self, zero: &Tensor, body: impl FnOnce() -> T) -> T {
        self.zero.replace(Some(zero.clone()));
        let result = body();
        self.zero.take();
        result
    }

    pub fn bits(&self) -> u64 {
        let (mut rng, draw) = (self.rng.borrow_mut(), self.draws.replace(self.draws() + 1));
        let (bits, is_calm) = (rng.bits(), rng.below(self.calm) > 0);
        if is_calm || self.plain.contains(&draw) { 0 } else { bits }
    }

    pub fn below(&self, count: usize) -> usize {
        (self.bits() % count as u64) as usize
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    pub fn logged<T: Debug>(&self, value: T) -> T {
        *self.log.lock().unwrap() += &format!(" {value:?}");
        value
    }

    fn one_in(&self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn flag(&self) -> bool {
        self.logged(self.one_in(2))
    }

    fn int_among(&self, sound: &[i64]) -> i64 {
        match self.below(10) {
            8 => self.pick(&EDGES).wrapping_add(self.pick(&[0, -1, 1])),
            9 => self.bits() as i64 >> self.below(64),
            _ => self.pick(sound),
        }
    }

    pub fn int(&self) -> i64 {
        self.logged(self.int_among(&[0, 1, 1, 2, -1]))
    }

    pub fn size(&self) -> usize {
        let len = self.len as i64;
        self.logged(self.int_among(&[len, len, len, 1, 2, 0]) as usize)
    }

    /// A size to which the caller's own work is proportional: small, or beyond every such limit.
    pub fn count(&self) -> usize {
        let huge = || (self.bits() >> self.below(32) | 1 << 25) as usize;
        self.logged(if self.one_in(4) { huge() } else { self.pick(&[1, 2, 3, 0]) })
    }

    pub fn list(&self, sound_len: usize) -> Vec<i64> {
        let len = if self.one_in(8) { self.pick(&[0, 1, 2, 3, 4, 64, 65]) } else { sound_len };
        self.logged((0..len).map(|_| self.int_among(&[1, 0, 1, 2, 2, 3, -1])).collect())
    }

    pub fn float(&self) -> f64 {
        self.logged(match self.below(8) {
            6 => self.pick(&FLOAT_EDGES),
            7 => f64::from_bits(self.bits()),
            _ => self.pick(&[0.5, 0.5, 0.0, 1.0, 2.0]),
        })
    }

    pub fn number(&self) -> Scalar {
        match self.below(8) {
            0..3 => self.int().into(),
            3..5 => self.float().into(),
            5 => self.size().into(),
            6 => self.flag().into(),
            _ => c128::new(self.float(), self.float()).into(),
        }
    }

    /// One of the `sound` texts, or a jumble of their characters and others.
    pub fn text(&self, sound: &[&str]) -> String {
        let letters = Vec::from_iter(sound.concat().chars().chain(" \0é東9-".chars()));
        let mut text = Vec::from_iter(self.pick(sound).chars());
        for _ in 0..self.pick(&[0, 0, 1, 2, 20]) {
            let at = self.below(text.len() + 1);
            let end = text.len().min(at + self.below(2));
            text.splice(at..end, vec![self.pick(&letters); self.pick(&[1, 0, 1, 3, 70])]);
        }
        self.logged(String::from_iter(text))
    }

    pub fn any_dtype(&self) -> DType {
        self.logged(self.pick(DType::ALL))
    }

    pub fn creation(&self) -> Creation {
        (&self.device, if self.one_in(4) { self.any_dtype() } else { self.dtype }).into()
    }

    /// A huge one is empty unless the device is the meta device, where going through it costs nothing.
    fn any_shape(&self, rank: usize) -> Vec<usize> {
        let rank = if self.one_in(8) { self.pick(&[0, 1, 2, 3, 4, 5, 63, 64]) } else { rank };
        let mut shape = vec![if rank > 5 { 1 } else { self.len }; rank];
        while rank > 0 && self.one_in(4) {
            shape[self.below(rank)] = self.pick(&[0, 0, 1, 4, 5]);
        }
        while rank > 0 && (shape.contains(&0) || self.device == Device::meta()) && self.one_in(3) {
            let axis = self.below(rank);
            if shape[axis] > 0 {
                shape[axis] = (self.bits() >> (5 + self.below(32)) | 1 << 23) as usize;
            }
        }
        shape
    }

    /// A broadcast number, or a view of many; now and then failed, or on another device.
    fn of(&self, rank: usize, dtype: DType, value: Scalar) -> Tensor {
        let dtype = if self.one_in(8) { self.pick(DType::ALL) } else { dtype };
        let (shape, dtype, form) = self.logged((self.any_shape(rank), dtype, self.below(32)));
        let device = if form == 31 { &Device::meta() } else { &self.device };
        let mut x = Tensor::full((), value, device).cast(dtype);
        if (16..30).contains(&form) && shape.iter().all(|&len| len < 8) {
            let (reversed, axes) = (shape.iter().rev().copied(), 0..shape.len());
            let creation = (device, &Generator::new(form as u64));
            let noise = Tensor::randint(Vec::from_iter(reversed), 0..2, creation).cast(dtype);
            x = (noise * x).permute(Vec::from_iter(axes.clone().rev())).flip(Vec::from_iter(axes));
        } else if form == 30 {
            x = x.unsqueeze(0).at(Tensor::new(7, device));
        }
        if dtype.is_inexact() {
            x = x.requires_grad();
        }
        let followed = self.zero.borrow().iter().fold(x, |x, zero| x + zero.cast(dtype));
        followed.broadcast_to(shape)
    }

    pub fn x(&self, rank: usize) -> Tensor {
        self.of(rank, self.dtype, if self.one_in(4) { self.float().into() } else { 1.into() })
    }

    /// For what needs `f64` or a complex dtype.
    pub fn x_of(&self, rank: usize, dtype: DType) -> Tensor {
        self.of(rank, dtype, 1.into())
    }

    pub fn ids(&self, rank: usize) -> Tensor {
        self.of(rank, DType::I64, self.int().into())
    }

    pub fn mask(&self, rank: usize) -> Tensor {
        self.of(rank, DType::Bool, 1.into())
    }

    /// Up to three tensors, or a great many.
    pub fn several(&self, rank: usize) -> Vec<Tensor> {
        match self.one_in(8) {
            true => vec![self.x(rank); 300],
            false => (0..self.pick(&[2, 1, 3, 0])).map(|_| self.x(rank)).collect(),
        }
    }

    /// `options` after up to three of `setters`.
    pub fn set<T>(&self, options: T, setters: &[fn(T, &Self) -> T]) -> T {
        let one = |options, _| setters[self.logged(self.below(setters.len()))](options, self);
        (0..self.below(4)).fold(options, one)
    }
}
