//! Passes over `[examples, outer, channels, inner]`, with a few coefficients for each example's channels.
//!
//! A long inner axis gives runs of one channel. Otherwise runs cross the channels, and the coefficients
//! are laid out to lie beside them, with a *slot* for each element of a run.

use std::marker::PhantomData;
use std::ops::Range;

use cantus_runtime::{Allocator, Result};

use crate::composite::real::Real;
use crate::matmul::finish::Finished;
use crate::parallel;
use crate::scratch::{Scratch, with_workspace};
use crate::simd::{in_chunks, widest};
use crate::strided::{Ptr, Strided};
use crate::walk::pieces;
use crate::widen::Widener;

/// The shortest inner axis that makes runs of its own.
const LONG: usize = 32;

/// The most elements of a run, and the fewest that are worth starting one for.
const RUN: usize = 1024;
const SHORT_RUN: usize = 256;

/// The sums of a slot go on in `f64` after this many terms.
const TERMS: usize = 64;

/// How many elements are finished together.
const FINISHED: usize = 4096;

pub struct Channels {
    pub examples: usize,
    pub count: usize,
    outer: usize,
    inner: usize,
    /// Those of one example. With runs of one channel, each channel has one.
    slots: usize,
    widener: Widener,
    scratch: &'static Allocator,
}

/// `K` coefficients for each slot, as `[examples, K, slots]`.
pub struct Table<T, const K: usize> {
    memory: Scratch,
    slots: usize,
    element: PhantomData<T>,
}

impl<T: Real, const K: usize> Table<T, K> {
    /// `coefficients` are those of each channel of each example.
    pub fn new(
        channels: &Channels,
        mut coefficients: impl Iterator<Item = [T; K]>,
    ) -> Result<Self> {
        let Channels { examples, count, slots, .. } = *channels;
        let memory = Scratch::new(examples * K * slots, size_of::<T>(), channels.scratch)?;
        // SAFETY: the memory is ours, and any bytes make a float.
        let all = unsafe { memory.at().slice_mut::<T>(examples * K * slots) };
        let each = channels.slots_together();
        for rows in all.chunks_exact_mut(K * slots) {
            for (channel, values) in (0..count).zip(&mut coefficients) {
                for (k, value) in values.into_iter().enumerate() {
                    rows[k * slots + channel * each..][..each].fill(value);
                }
            }
            for row in rows.chunks_exact_mut(slots) {
                (count * each..slots).for_each(|slot| row[slot] = row[slot - count * each]);
            }
        }
        Ok(Self { memory, slots, element: PhantomData })
    }

    #[inline(always)]
    fn at(&self, example: usize, slot: usize) -> [Ptr; K] {
        std::array::from_fn(|k| {
            self.memory.at().skip(((example * K + k) * self.slots + slot) * size_of::<T>())
        })
    }
}

/// Two sums for each channel of each example.
pub struct Sums(Scratch, usize);

impl Sums {
    pub fn get(&self) -> &[[f64; 2]] {
        // SAFETY: the memory is its own, and has this many.
        unsafe { self.0.at().slice(self.1) }
    }

    pub fn get_mut(&mut self) -> &mut [[f64; 2]] {
        // SAFETY: as above.
        unsafe { self.0.at().slice_mut(self.1) }
    }
}

/// Element `i` of each of `lines`.
///
/// # Safety
/// They have it.
#[inline(always)]
unsafe fn column<T: Copy, const N: usize>(lines: [Ptr; N], i: usize) -> [T; N] {
    // SAFETY: the caller's promise.
    std::array::from_fn(|n| unsafe { lines[n].skip(i.wrapping_mul(size_of::<T>())).read() })
}

impl Channels {
    pub fn of(x: Strided, scratch: &'static Allocator) -> Self {
        let &[ref leading @ .., outer, count, inner] = x.shape else {
            unreachable!("it has four axes")
        };
        let slots = match count * inner {
            _ if inner >= LONG => count,
            period => period * SHORT_RUN.div_ceil(period).min(outer),
        };
        Self {
            examples: leading.iter().product(),
            count,
            outer,
            inner,
            slots,
            widener: Widener::of(x.dtype),
            scratch,
        }
    }

    /// How many values each example has in a channel.
    pub fn values(&self) -> usize {
        self.outer * self.inner
    }

    /// One of those.
    pub fn value<T: Real>(&self, x: Strided, example: usize, channel: usize, number: usize) -> T {
        let plane = (example * self.outer + number / self.inner) * self.count + channel;
        let (at, mut wide) =
            (x.at.skip((plane * self.inner + number % self.inner) * x.size()), T::ZERO);
        // SAFETY: the element is in `x`.
        unsafe { self.widener.read(at, 1, Ptr::new(&raw mut wide)).read() }
    }

    fn len(&self) -> usize {
        self.values() * self.count
    }

    #[inline(always)]
    fn has_planes(&self) -> bool {
        self.inner >= LONG
    }

    /// How many neighbouring slots belong to one channel.
    fn slots_together(&self) -> usize {
        if self.has_planes() { 1 } else { self.inner }
    }

    /// Calls `visit` on the runs of `range`, with their example and first slot. It gets the wide values
    /// of `inputs`, for which `buffer` has room.
    #[inline(always)]
    fn runs<const N: usize>(
        &self,
        range: Range<usize>,
        inputs: [Strided; N],
        buffer: Ptr,
        mut visit: impl FnMut(Range<usize>, [usize; 2], [Ptr; N]),
    ) {
        let (len, size, mut start) = (self.len(), self.widener.dtype.size(), range.start);
        while start < range.end {
            let (example, offset) = (start / len, start % len);
            let (slot, left) = match self.has_planes() {
                true => (offset / self.inner % self.count, self.inner - offset % self.inner),
                false => (offset % self.slots, self.slots - offset % self.slots),
            };
            let run = start..range.end.min(start + left.min(len - offset).min(RUN));
            // SAFETY: the run is in the inputs, and each has its own part of the buffer.
            let lines = std::array::from_fn(|n| unsafe {
                let room = buffer.skip(n * self.widener.bytes(RUN));
                self.widener.read(inputs[n].at.skip(start * size), run.len(), room)
            });
            start = run.end;
            visit(run, [example, slot], lines);
        }
    }

    /// Sets each element of `output`, which may be one of the inputs, to `value` of theirs and of its
    /// coefficients.
    pub fn map<T: Real, const N: usize, const K: usize>(
        &self,
        output: Strided,
        inputs: [Strided; N],
        table: &Table<T, K>,
        finished: Finished,
        value: impl Fn([T; N], [T; K]) -> T + Sync,
    ) {
        parallel::split(output.len(), N + 1, FINISHED, &|range| {
            with_workspace(self.widener.bytes((N + 1) * RUN), |buffer| {
                for piece in pieces(range, FINISHED) {
                    widest::<T, _>(
                        #[inline(always)]
                        || {
                            self.runs(
                                piece.clone(),
                                inputs,
                                buffer.skip(self.widener.bytes(RUN)),
                                #[inline(always)]
                                |run, [example, slot], lines| {
                                    let (line, own) = (
                                        output.at.skip(run.start * output.size()),
                                        table.at(example, slot),
                                    );
                                    let wide = self.widener.room(line, buffer);
                                    // SAFETY: chunks are disjoint, and each element is read before it is written.
                                    unsafe {
                                        if self.has_planes() {
                                            let same = column::<T, K>(own, 0);
                                            write_each(wide, run.len(), |i| {
                                                value(column(lines, i), same)
                                            });
                                        } else {
                                            write_each(wide, run.len(), |i| {
                                                value(column(lines, i), column(own, i))
                                            });
                                        }
                                        self.widener.write(line, run.len(), wide);
                                    }
                                },
                            );
                        },
                    );
                    finished(piece);
                }
            });
        });
    }

    /// Sums both `terms` over each channel. Fixed parts of an example are summed apart, and then in order.
    pub fn sums<T: Real, const N: usize>(
        &self,
        inputs: [Strided; N],
        table: &Table<T, 1>,
        terms: impl Fn([T; N], [T; 1]) -> [T; 2] + Sync,
    ) -> Result<Sums> {
        let (len, slots) = (self.len(), self.slots);
        let tasks =
            parallel::worthwhile_chunks(self.examples * len * N).min(4 * parallel::threads());
        let parts = tasks.div_ceil(self.examples).min(len / (16 * slots)).max(1);
        let (each, tasks) = (len.div_ceil(parts).next_multiple_of(slots), self.examples * parts);
        let partial = Scratch::new(tasks * 2 * slots, size_of::<f64>(), self.scratch)?;
        parallel::try_split(tasks, each * N, 1, &|tasks| {
            let memory = Scratch::new(2 * slots + N * RUN, size_of::<T>(), self.scratch)?;
            for task in tasks {
                let [start, end] =
                    [0, 1].map(|side| task / parts * len + len.min((task % parts + side) * each));
                // SAFETY: each task has its own totals, and each chunk its own memory.
                unsafe {
                    let totals =
                        partial.at().skip(task * 2 * slots * size_of::<f64>()).slice_mut(2 * slots);
                    self.sum_part(start..end, inputs, table, &terms, totals, memory.at());
                }
            }
            Ok(())
        })?;
        let count = self.examples * self.count;
        let mut sums = Sums(Scratch::new(count, size_of::<[f64; 2]>(), self.scratch)?, count);
        // SAFETY: the tasks are done.
        let partial = unsafe { partial.at().slice::<f64>(tasks * 2 * slots) };
        let each = self.slots_together();
        for (sums, parts) in
            sums.get_mut().chunks_exact_mut(self.count).zip(partial.chunks_exact(parts * 2 * slots))
        {
            sums.fill([0.0; 2]);
            for (row, totals) in parts.chunks_exact(slots).enumerate() {
                for period in totals.chunks_exact(self.count * each) {
                    for (sum, own) in sums.iter_mut().zip(period.chunks_exact(each)) {
                        sum[row % 2] += own.iter().sum::<f64>();
                    }
                }
            }
        }
        Ok(sums)
    }

    /// Sets `totals`, of `[2, slots]`, to the sums over `range`.
    ///
    /// # Safety
    /// `memory` is the caller's own, and holds as many of `T`, and a run of each input.
    unsafe fn sum_part<T: Real, const N: usize>(
        &self,
        range: Range<usize>,
        inputs: [Strided; N],
        table: &Table<T, 1>,
        terms: &impl Fn([T; N], [T; 1]) -> [T; 2],
        totals: &mut [f64],
        memory: Ptr,
    ) {
        let slots = self.slots;
        let (sums, buffer) = (memory, memory.skip(2 * slots * size_of::<T>()));
        totals.fill(0.0);
        widest::<T, _>(
            #[inline(always)]
            || {
                if self.has_planes() {
                    return self.runs(
                        range,
                        inputs,
                        buffer,
                        #[inline(always)]
                        |run, [example, slot], lines| {
                            // SAFETY: the table has the slot, and the lines have the run.
                            let same = unsafe { column(table.at(example, slot), 0) };
                            // SAFETY: as above.
                            let terms = |i| terms(unsafe { column(lines, i) }, same);
                            // Apart, the sums of the last few leave the others in whole vectors.
                            let (mut lanes, mut rest) = ([[T::ZERO; 16]; 2], [[T::ZERO]; 2]);
                            in_chunks!(run.len(), [16], |start, W| add_each(
                                &mut lanes,
                                |i| terms(start + i)
                            ));
                            (run.len() / 16 * 16..run.len())
                                .for_each(|i| add_each(&mut rest, |_| terms(i)));
                            for (row, lanes) in std::hint::black_box(lanes).into_iter().enumerate()
                            {
                                let four: [T; 4] = std::array::from_fn(|i| {
                                    (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12])
                                });
                                totals[row * slots + slot] +=
                                    ((four[0] + four[2]) + (four[1] + four[3]) + rest[row][0])
                                        .into();
                            }
                        },
                    );
                }
                for piece in pieces(range, TERMS * slots) {
                    // SAFETY: here and below, the caller's promise.
                    unsafe { sums.slice_mut::<T>(2 * slots).fill(T::ZERO) };
                    self.runs(
                        piece,
                        inputs,
                        buffer,
                        #[inline(always)]
                        |run, [example, slot], lines| {
                            let own = table.at(example, slot);
                            // SAFETY: as above, and the table and the lines have the run.
                            in_chunks!(run.len(), [16, 1], |start, W| unsafe {
                                let rows = [0, slots]
                                    .map(|row| sums.skip((row + slot + start) * size_of::<T>()));
                                let mut lanes = [rows[0].read::<[T; W]>(), rows[1].read()];
                                add_each(&mut lanes, |i| {
                                    terms(column(lines, start + i), column(own, start + i))
                                });
                                rows[0].write(lanes[0]);
                                rows[1].write(lanes[1]);
                            });
                        },
                    );
                    // SAFETY: as above.
                    let sums = unsafe { sums.slice::<T>(2 * slots) };
                    totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += sum.into());
                }
            },
        );
    }
}

/// Writes `value` of each position. A vector of them is computed first, so `line` may be what they read.
///
/// # Safety
/// The line has `len` elements, and is the caller's own.
#[inline(always)]
unsafe fn write_each<T: Real>(line: Ptr, len: usize, value: impl Fn(usize) -> T) {
    in_chunks!(len, [16, 1], |start, W| {
        let mut lanes = [T::ZERO; W];
        for (i, lane) in lanes.iter_mut().enumerate() {
            *lane = value(start + i);
        }
        // SAFETY: the caller's promise.
        unsafe { line.skip(start * size_of::<T>()).write(lanes) };
    });
}

/// Adds both `terms` of each lane to its sums.
#[inline(always)]
fn add_each<T: Real, const W: usize>(
    [first, second]: &mut [[T; W]; 2],
    terms: impl Fn(usize) -> [T; 2],
) {
    for i in 0..W {
        let [a, b] = terms(i);
        (first[i], second[i]) = (first[i] + a, second[i] + b);
    }
}
