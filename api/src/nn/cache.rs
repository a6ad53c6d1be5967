//! The keys and values of earlier positions, in buffers that are written in place.
//!
//! The cache holds the only lasting handle to each buffer and moves it into the write. The views that
//! it gave out earlier belong to ops that were queued before, which let go of them as they run.

use cantus_runtime::ensure;

use crate::args::Ellipsis;
use crate::tensor::{Valid, serve, several};
use crate::{Device, Result, Tensor};

/// The least room that a growing cache reserves.
const LEAST_ROOM: usize = 64;

/// What one attention layer remembers while it decodes.
///
/// The first [`append`](Self::append) reserves all the capacity, unless the cache is
/// [`growing`](Self::growing), and later ones copy only the new
/// positions. That holds under [`no_grad`](crate::transform::no_grad), if the previous call's results
/// have been dropped. Where something still holds them, such as a graph or a clone of the cache, the
/// buffers are copied first, so values and gradients are right either way.
///
/// A clone is an independent branch. In cross-attention each call appends its `source`, so pass the
/// source once and an empty slice of it afterwards.
///
/// Attention reads the cache where it lies.
///
/// The rows of a batch, which is the first axis, may have different [`lengths`](Self::lengths). They all end at the
/// cache's last position, with padding before the shorter ones. See [`pad`](Self::pad).
///
/// ```
/// # use cantus::prelude::*;
/// let (cpu, mut cache) = (Device::cpu(0), nn::KvCache::new(64));
/// for length in [5, 1, 1] {
///     let [q, k, v] = Tensor::randn([1, 2, length, 24], &cpu).chunk(-1);
///     let [k, v] = cache.append(&k, &v);
///     q.attention_with(&k, &v, Attention::new().causal(true)).wait()?;
/// }
/// assert_eq!(cache.len(), 7);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache {
    /// Keys and values, each `[.., room, width]`.
    buffers: Option<[Tensor; 2]>,
    len: usize,
    /// `None` if it grows.
    capacity: Option<usize>,
    /// How many positions of each row are padding, in what it holds and in what comes next. Both are empty if none are.
    padding: Vec<usize>,
    next_padding: Vec<usize>,
    /// The caches of the heads on further devices, which have all else in common with this one.
    others: Vec<Self>,
}

/// The shape of `x`, with another length.
fn with_length(x: Valid<'_>, length: usize) -> Vec<usize> {
    let mut shape = x.shape().to_vec();
    shape[x.rank() - 2] = length;
    shape
}

fn room_for(len: usize) -> usize {
    len.saturating_add(len / 2).max(LEAST_ROOM)
}

/// Buffers that begin with `kept`.
fn with_room(kept: [Valid<'_>; 2], room: usize) -> Result<[Tensor; 2]> {
    let [keys, values] = kept.map(|x| {
        let mut buffer = Tensor::zeros(with_length(x, room), x.beside(x.dtype()));
        if x.numel() > 0 {
            buffer.set_at((Ellipsis, ..x.dim(-2)?, ..), x);
        }
        buffer.valid().map(|own| own.tensor())
    });
    Ok([keys?, values?])
}

/// Moves the first `len` positions of each row up over the padding that follows them.
fn close_gaps(buffer: &mut Tensor, len: usize, gaps: &[usize]) -> Result<()> {
    for (row, &gap) in gaps.iter().enumerate().filter(|(_, gap)| **gap > 0) {
        let held = buffer.at((row, Ellipsis, ..len, ..));
        buffer.set_at((row, Ellipsis, gap..gap + len, ..), &held);
    }
    buffer.valid().map(drop)
}

/// Empty if all are zero.
fn trimmed(padding: Vec<usize>) -> Vec<usize> {
    if padding.iter().any(|&own| own > 0) { padding } else { Vec::new() }
}

impl KvCache {
    /// An empty cache for at most `capacity` positions. It takes its other sizes, its dtype and its
    /// device from the first keys and values.
    pub fn new(capacity: usize) -> Self {
        Self { capacity: Some(capacity), ..Self::growing() }
    }

    /// An empty cache without a limit. Whenever it is full, it moves to buffers with room for half as much again.
    pub fn growing() -> Self {
        Self {
            buffers: None,
            len: 0,
            capacity: None,
            padding: Vec::new(),
            next_padding: Vec::new(),
            others: Vec::new(),
        }
    }

    /// How many positions it holds, padding included. Without padding that is also the position of the next.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no position.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most positions that it can hold.
    pub fn capacity(&self) -> usize {
        self.capacity.unwrap_or(usize::MAX)
    }

    /// How many real positions each row holds. It is empty before the first keys.
    pub fn lengths(&self) -> Vec<usize> {
        Vec::from_iter((0..self.rows()).map(|row| self.len - self.padding.get(row).unwrap_or(&0)))
    }

    /// Says that in the next [`append`](Self::append), each row starts with this many positions of padding.
    ///
    /// [`MultiheadAttention`](super::MultiheadAttention) then hides them, and counts each row's rotary positions
    /// without them. An attention layer of your own uses [`positions`](Self::positions) and
    /// [`key_mask`](Self::key_mask).
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let (cpu, mut cache) = (Device::cpu(0), nn::KvCache::growing());
    /// cache.pad(&[0, 2]); // prompts of three tokens and of one
    /// assert_eq!(cache.positions(3, &cpu).to_vec::<i64>()?, [0, 1, 2, 0, 0, 0]);
    /// let [q, k, v] = Tensor::randn([2, 4, 3, 24], &cpu).chunk(-1);
    /// let [k, v] = cache.append(&k, &v);
    /// let mask = cache.key_mask().expect("there is padding");
    /// q.attention_with(&k, &v, Attention::new().causal(true).key_mask(&mask)).wait()?;
    /// assert_eq!(cache.lengths(), [3, 1]);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    pub fn pad(&mut self, padding: &[usize]) {
        self.next_padding = trimmed(padding.to_vec());
        self.others.iter_mut().for_each(|other| other.pad(padding));
    }

    /// The `i64` positions within their rows of the next `count` keys: `[batch, count]`, or `[1, count]` without
    /// padding. Padding has its row's next position.
    #[track_caller]
    pub fn positions(&self, count: usize, device: &Device) -> Tensor {
        let steps = Tensor::positions(count, device).unsqueeze(0);
        let column = |padding: &[usize]| match padding {
            [] => Tensor::zeros((), (device, crate::DType::I64)),
            _ => Tensor::from_vec(
                Vec::from_iter(padding.iter().map(|&n| n as i64)),
                [padding.len(), 1],
                device,
            ),
        };
        match self.is_padded() {
            true => {
                (steps - column(&self.next_padding)).maximum(0) + self.len as i64
                    - column(&self.padding)
            }
            false => steps + self.len as i64,
        }
    }

    /// Which of the keys that it holds are real, as `[batch, len]`, unless all are.
    pub fn key_mask(&self) -> Option<Tensor> {
        let device =
            self.buffers.as_ref().filter(|_| !self.padding.is_empty())?[0].device().ok()?;
        let real = self.padding.iter().flat_map(|&first| (0..self.len).map(move |at| at >= first));
        Some(Tensor::from_vec(real.collect(), [self.padding.len(), self.len], &device))
    }

    /// Keeps these rows, in this order. One may be left out, or repeated as beam search needs. Padding that all of
    /// them have is dropped. On `Err` the cache is as it was.
    #[track_caller]
    pub fn select(&mut self, rows: &[usize]) -> Result<()> {
        serve("KvCache::select", &[], || {
            let (count, capacity) = (self.rows(), self.capacity);
            if let Some(row) = rows.iter().find(|&&row| row >= count) {
                cantus_runtime::bail!(
                    Index,
                    "row {row} is out of range for a cache of {count} rows"
                );
            }
            let Some(buffers) = &self.buffers else { return Ok(()) };
            let chosen = |all: &[usize]| {
                Vec::from_iter(rows.iter().filter_map(|&row| all.get(row).copied()))
            };
            let (padding, device) = (chosen(&self.padding), buffers[0].device()?);
            let common = padding.iter().copied().min().unwrap_or(0);
            let index = Tensor::from_vec(
                Vec::from_iter(rows.iter().map(|&row| row as i64)),
                rows.len(),
                &device,
            );
            let kept = buffers
                .each_ref()
                .map(|own| own.narrow(-2, common, self.len - common).index_select(0, &index));
            let buffers =
                with_room(Valid::all(kept.each_ref())?, capacity.unwrap_or(room_for(self.len)))?;
            let mut others = self.others.clone();
            others.iter_mut().try_for_each(|other| other.select(rows))?;
            (self.buffers, self.others) = (Some(buffers), others);
            self.next_padding = trimmed(chosen(&self.next_padding));
            (self.len, self.padding) =
                (self.len - common, trimmed(padding.iter().map(|own| own - common).collect()));
            Ok(())
        })
    }

    /// Adds keys and values of `[.., length, width]`, and returns all so far, in the dtypes given.
    ///
    /// If they exceed the capacity or do not match the earlier ones, the results fail and the cache is
    /// as it was. If they fail later, as from a bad token, so does the cache until it is cleared.
    #[track_caller]
    pub fn append(&mut self, keys: &Tensor, values: &Tensor) -> [Tensor; 2] {
        several("KvCache::append", [keys, values], |new| {
            let end = self.end_after(new)?;
            let room = self.capacity.unwrap_or(room_for(end));
            let buffers = match &mut self.buffers {
                Some(buffers) if buffers[0].dim(-2)? >= end => buffers,
                own => {
                    let kept = own.as_ref().map_or(new.map(|x| x.tensor().detach()), Clone::clone);
                    let kept = kept.map(|x| x.narrow(-2, 0, self.len));
                    own.insert(with_room(Valid::all(kept.each_ref())?, room)?)
                }
            };
            if end > self.len {
                for (buffer, new) in buffers.iter_mut().zip(new) {
                    buffer.set_at((Ellipsis, self.len..end, ..), new);
                }
            }
            let added = std::mem::take(&mut self.next_padding);
            if !added.is_empty() {
                if self.len > 0 {
                    buffers
                        .iter_mut()
                        .try_for_each(|buffer| close_gaps(buffer, self.len, &added))?;
                }
                self.padding.resize(added.len(), 0);
                self.padding.iter_mut().zip(added).for_each(|(own, added)| *own += added);
            }
            self.len = end;
            Ok([0, 1].map(|i| buffers[i].narrow(-2, 0, end).cast(new[i].dtype())))
        })
    }

    /// [`append`](Self::append), for heads that are split over devices: the keys and values of each device. Every call
    /// gives as many parts. If one does not fit, all results fail and the cache is as it was.
    #[track_caller]
    pub fn append_parts(&mut self, parts: &[[Tensor; 2]]) -> Vec<[Tensor; 2]> {
        if let ([[keys, values]], []) = (parts, &self.others[..]) {
            return vec![self.append(keys, values)];
        }
        let mut others = std::mem::take(&mut self.others);
        if self.is_empty() {
            self.buffers = None;
            others = vec![self.clone(); parts.len().saturating_sub(1)];
        }
        let checked =
            serve("KvCache::append_parts", &Vec::from_iter(parts.iter().flatten()), || {
                let (given, held) = (parts.len(), others.len() + 1);
                ensure!(
                    given == held,
                    Argument,
                    "the cache has {held} parts, and was given {given}"
                );
                let end = |(cache, part): (&Self, &[Tensor; 2])| {
                    cache.end_after(Valid::all(part.each_ref())?)
                };
                let ends = [&*self]
                    .into_iter()
                    .chain(&others)
                    .zip(parts)
                    .map(end)
                    .collect::<Result<Vec<_>>>()?;
                ensure!(
                    ends.iter().all(|&end| end == ends[0]),
                    Shape,
                    "the parts must have one length"
                );
                Ok(())
            });
        let appended = match checked {
            Ok(()) => {
                let caches = [&mut *self].into_iter().chain(&mut others).zip(parts);
                caches.map(|(cache, [keys, values])| cache.append(keys, values)).collect()
            }
            Err(error) => vec![[(); 2].map(|()| Tensor::failed(error.clone())); parts.len()],
        };
        self.others = if self.is_empty() { Vec::new() } else { others };
        appended
    }

    /// Forgets all but the first `len` positions.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.padding = trimmed(self.padding.iter().map(|&own| own.min(len)).collect());
        self.others.iter_mut().for_each(|other| other.truncate(len));
        if self.len == 0 {
            (self.buffers, self.others) = (None, Vec::new());
        }
    }

    /// Forgets everything and frees the buffers, so that the next keys may have another shape.
    pub fn clear(&mut self) {
        self.truncate(0);
        self.next_padding.clear();
    }

    pub(super) fn is_padded(&self) -> bool {
        !self.padding.is_empty() || self.awaits_padding()
    }

    pub(super) fn awaits_padding(&self) -> bool {
        !self.next_padding.is_empty()
    }

    fn rows(&self) -> usize {
        match self.buffers.as_ref().map(|own| own[0].shape()) {
            Some(Ok(&[rows, _, _, ..])) => rows,
            _ => 0,
        }
    }

    /// The length with `new` added. It checks all that a write does, since a failed one loses the buffer.
    fn end_after(&self, new @ [keys, values]: [Valid<'_>; 2]) -> Result<usize> {
        let parts = self.others.len() + 1;
        ensure!(parts == 1, Argument, "the cache has {parts} parts; use `append_parts`");
        for x in new {
            ensure!(x.rank() >= 2, Shape, "keys and values need a length and a width");
            let dtype = x.dtype();
            ensure!(dtype.is_float(), DType, "a floating-point tensor is needed, not {dtype}");
        }
        let (held, added, capacity) = (self.len, keys.dim(-2)?, self.capacity());
        ensure!(values.dim(-2)? == added, Shape, "keys and values must have one length");
        let padding = &self.next_padding;
        let has_rows = |x: Valid<'_>| x.rank() > 2 && x.shape()[0] == padding.len();
        let fits = padding.is_empty()
            || new.into_iter().all(has_rows) && padding.iter().all(|&own| own <= added);
        ensure!(
            fits,
            Shape,
            "the padding {padding:?} does not fit keys of {:?}: `pad` takes a count for each row of the next positions",
            keys.shape()
        );
        for (buffer, x) in self.buffers.iter().flatten().zip(new) {
            let buffer = buffer.valid()?;
            let (wanted, home) = (with_length(buffer, added), buffer.device());
            ensure!(
                x.shape() == wanted,
                Shape,
                "the cache needs {wanted:?}, not {:?}, to match the rows and heads that it holds",
                x.shape()
            );
            ensure!(x.device() == home, Device, "the cache is on {home}; move them with `.to()`");
        }
        ensure!(
            added <= capacity - held,
            Argument,
            "the cache holds {held} positions, and {added} more exceed its capacity of {capacity}"
        );
        Ok(held + added)
    }
}
