//! The positions that sort an axis.
//!
//! Each element becomes one integer: a key that orders like its value, above its position. No two are
//! equal, so a sort that is unstable, and allocates nothing, gives the stable order. When only the first
//! few are wanted, elements that cannot be among them are dropped as they are read. When all of a long
//! lane are, they first go into buckets by the leading bits of their keys.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cantus_runtime::{Allocator, Result, bf16, f16};

use crate::number::with_ordered;
use crate::parallel;
use crate::scratch::Scratch;
use crate::simd::vectorized;
use crate::strided::{Ptr, Strided, split_off};
use crate::walk::{Axis, Walk, pieces};

/// The elements whose keys are made at once.
const PIECE: usize = 64;

/// The least length of a lane that repays buckets.
const LONG: usize = 4096;

/// The least part of a lane that repays a thread.
const SHARE: usize = 1 << 14;

/// A value with an unsigned key of its own width. All NaNs share the largest, and both zeros one.
trait Keyed: Copy {
    fn key(self) -> u64;
}

macro_rules! keyed {
    ($($type:ty),* => |$x:ident| $key:expr) => {$(
        impl Keyed for $type {
            #[inline(always)]
            fn key(self) -> u64 {
                let $x = self;
                $key
            }
        }
    )*};
}

keyed!(u8, u16, u32, u64 => |x| x as _);
keyed!(i8, i16, i32, i64 => |x| x.abs_diff(Self::MIN) as _);
keyed!(f16, bf16, f32, f64 => |x| {
    let (bits, sign) = (x.to_bits(), 1 << (8 * size_of::<Self>() - 1));
    let magnitude = bits & !sign;
    let key = select_unpredictable(bits == magnitude, sign + magnitude, sign - magnitude);
    select_unpredictable(magnitude > Self::INFINITY.to_bits(), sign | !sign, key) as _
});

/// Writes the keys, with the bits of `flip` changed, of elements `step` bytes apart. Returns whether any is
/// at most `bound`.
///
/// # Safety
/// They are live, and of `T`.
unsafe fn keys_at<T: Keyed>(
    at: Ptr,
    step: isize,
    [flip, bound]: [u64; 2],
    keys: &mut [u64],
) -> bool {
    vectorized(
        #[inline(always)]
        || {
            macro_rules! read {
                ($step:expr) => {
                    for (i, key) in keys.iter_mut().enumerate() {
                        // SAFETY: the caller's promise.
                        *key = unsafe { at.nth(i, $step).read::<T>() }.key() ^ flip;
                    }
                };
            }
            if step == size_of::<T>() as isize {
                read!(size_of::<T>() as isize)
            } else {
                read!(step)
            }
            bound == u64::MAX || keys.iter().fold(false, |any, &key| any | (key <= bound))
        },
    )
}

/// A key in the upper half, and a position in the lower.
trait Entry: Ord + Copy + Sync {
    fn new(key: u64, position: usize) -> Self;
    fn key(self) -> u64;
    fn position(self) -> i64;
}

impl Entry for u64 {
    fn new(key: u64, position: usize) -> Self {
        key << 32 | position as u64
    }

    fn key(self) -> u64 {
        self >> 32
    }

    fn position(self) -> i64 {
        (self as u32).into()
    }
}

impl Entry for u128 {
    fn new(key: u64, position: usize) -> Self {
        u128::from(key) << 64 | position as u128
    }

    fn key(self) -> u64 {
        (self >> 64) as u64
    }

    fn position(self) -> i64 {
        self as i64
    }
}

struct Sorter {
    input: Ptr,
    output: Ptr,
    along: Axis<2>,
    lanes: Walk<2>,
    /// How many positions are wanted.
    count: usize,
    keys_at: unsafe fn(Ptr, isize, [u64; 2], &mut [u64]) -> bool,
    /// A key of all ones, to reverse the keys, which leaves equal elements in their order.
    flip: u64,
}

pub fn run(
    axis: usize,
    descending: bool,
    input: Strided,
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    let (along, lanes) = split_off([input, output], axis);
    let keys_at = with_ordered!(input.dtype, T => keys_at::<T> as _);
    let flip = if descending { u64::MAX >> (64 - 8 * input.size()) } else { 0 };
    let count = output.shape[axis];
    let sorter = Sorter { input: input.at, output: output.at, along, lanes, count, keys_at, flip };
    let narrow = input.size() <= 4 && u32::try_from(along.len).is_ok();
    let sort = |range| match narrow {
        true => sorter.sort::<u64>(range, scratch),
        false => sorter.sort::<u128>(range, scratch),
    };
    let cost = along.len.saturating_add(count.saturating_mul(32)).saturating_mul(2);
    match sorter.lanes.len() {
        // The threads share its elements instead.
        1 => sort(0..1),
        lanes => parallel::try_split(lanes, cost, 1, &sort),
    }
}

impl Sorter {
    fn sort<E: Entry>(&self, lanes: Range<usize>, scratch: &'static Allocator) -> Result<()> {
        let Axis { len, steps: [_, to_step] } = self.along;
        let room = len.min(2 * self.count + 2 * PIECE);
        let buckets = if room == len && len >= LONG { 1 << (len / 4).ilog2().min(14) } else { 0 };
        let memory = Scratch::new(room, size_of::<E>(), scratch)?;
        let shares =
            if self.lanes.len() == 1 { (len / SHARE).clamp(1, parallel::threads()) } else { 1 };
        let counters = Scratch::new(shares * buckets, size_of::<usize>(), scratch)?;
        // SAFETY: the blocks are ours and large enough, and any bytes make an integer.
        let (entries, counters) = unsafe {
            (memory.at().slice_mut::<E>(room), counters.at().slice_mut(shares * buckets))
        };
        for lane in lanes {
            let [from, to] = self.lanes.offsets(lane);
            let write = |first: usize, sorted: &[E]| {
                for (i, entry) in (first..self.count).zip(sorted) {
                    // SAFETY: the element is in the lane, and each is written once.
                    unsafe { self.output.step(to).nth(i, to_step).write(entry.position()) };
                }
            };
            if buckets == 0 {
                self.select(from, entries);
                write(0, entries);
            } else {
                self.distribute(from, entries, counters, buckets);
                sort_buckets(entries, &counters[(shares - 1) * buckets..], self.count, &write);
            }
        }
        Ok(())
    }

    /// Calls `visit` on each piece of `range` of the lane at offset `from`, with its keys. That returns a bound, and pieces whose
    /// keys are all above it are passed over.
    fn each_piece(
        &self,
        from: isize,
        range: Range<usize>,
        mut visit: impl FnMut(Range<usize>, &[u64]) -> u64,
    ) {
        let (step, mut keys, mut bound) = (self.along.steps[0], [0; PIECE], u64::MAX);
        for piece in pieces(range, PIECE) {
            let (keys, first) =
                (&mut keys[..piece.len()], self.input.step(from).nth(piece.start, step));
            // SAFETY: the elements are in the lane, and `keys_at` is for its dtype.
            if unsafe { (self.keys_at)(first, step, [self.flip, bound], keys) } {
                bound = visit(piece, keys);
            }
        }
    }

    fn each_key(&self, from: isize, range: Range<usize>, mut visit: impl FnMut(u64, usize)) {
        self.each_piece(from, range, |piece, keys| {
            keys.iter().zip(piece).for_each(|(&key, position)| visit(key, position));
            u64::MAX
        });
    }

    /// Leaves the wanted entries at the front, in order.
    fn select<E: Entry>(&self, from: isize, entries: &mut [E]) {
        let (count, mut kept, mut last) = (self.count, 0, None);
        self.each_piece(from, 0..self.along.len, |piece, keys| {
            if kept + piece.len() > entries.len() {
                last = Some(*entries[..kept].select_nth_unstable(count - 1).1);
                kept = count;
            }
            for (&key, position) in keys.iter().zip(piece) {
                entries[kept] = E::new(key, position);
                kept += usize::from(last.is_none_or(|last| entries[kept] < last));
            }
            // A later element with the same key loses the tie.
            last.map_or(u64::MAX, |last| last.key().saturating_sub(1))
        });
        if kept > count {
            entries[..kept].select_nth_unstable(count - 1);
        }
        entries[..count].sort_unstable();
    }

    /// Puts the whole lane into a power of two of buckets. Threads share it, each with a row of counters. The last row
    /// is left with the ends of the buckets.
    fn distribute<E: Entry>(
        &self,
        from: isize,
        entries: &mut [E],
        counters: &mut [usize],
        buckets: usize,
    ) {
        let (len, shares) = (entries.len(), counters.len() / buckets);
        let in_shares =
            |counters: &mut [usize], body: &(dyn Fn(Range<usize>, &mut [usize]) + Sync)| {
                let rows = Ptr::new(counters.as_mut_ptr());
                parallel::split(shares, 8 * len / shares, 1, &|own| {
                    for share in own {
                        // SAFETY: each share has its own row.
                        let row = unsafe {
                            rows.skip(share * buckets * size_of::<usize>()).slice_mut(buckets)
                        };
                        body(share * len / shares..(share + 1) * len / shares, row);
                    }
                });
            };
        let (least, most) = (AtomicU64::new(u64::MAX), AtomicU64::new(0));
        in_shares(counters, &|range, _| {
            let (mut low, mut high) = (u64::MAX, 0);
            self.each_key(from, range, |key, _| (low, high) = (low.min(key), high.max(key)));
            least.fetch_min(low, Relaxed);
            most.fetch_max(high, Relaxed);
        });
        let (low, high) = (least.into_inner(), most.into_inner());
        let shift = (u64::BITS - (high - low).leading_zeros()).saturating_sub(buckets.ilog2());
        let bucket = move |key: u64| ((key - low) >> shift) as usize;
        in_shares(counters, &|range, counts| {
            counts.fill(0);
            self.each_key(from, range, move |key, _| counts[bucket(key)] += 1);
        });
        let mut start = 0;
        for at in
            (0..buckets).flat_map(|bucket| (0..shares).map(move |share| share * buckets + bucket))
        {
            start += std::mem::replace(&mut counters[at], start);
        }
        let all = Ptr::new(entries.as_mut_ptr());
        in_shares(counters, &|range, ends| {
            self.each_key(from, range, move |key, position| {
                let end = &mut ends[bucket(key)];
                // SAFETY: the counts gave each share its own places in each bucket.
                unsafe { all.skip(*end * size_of::<E>()).write(E::new(key, position)) };
                *end += 1;
            });
        });
    }
}

/// Sorts the buckets that hold the first `count` entries, and gives `write` runs of them, each after its start.
fn sort_buckets<E: Entry>(
    entries: &mut [E],
    ends: &[usize],
    count: usize,
    write: &(dyn Fn(usize, &[E]) + Sync),
) {
    let (cost, all) = (32 * entries.len() / ends.len(), Ptr::new(entries.as_mut_ptr()));
    parallel::split(ends.partition_point(|&end| end < count) + 1, cost, 1, &|buckets| {
        let first = buckets.start.checked_sub(1).map_or(0, |before| ends[before]);
        // SAFETY: buckets are disjoint parts of the entries.
        let own = unsafe {
            all.skip(first * size_of::<E>()).slice_mut::<E>(ends[buckets.end - 1] - first)
        };
        let mut start = 0;
        for end in ends[buckets].iter().map(|end| end - first) {
            sort_bucket(&mut own[std::mem::replace(&mut start, end)..end]);
        }
        write(first, own);
    });
}

/// A few entries go straight to their ranks, which takes no branch on their order.
fn sort_bucket<E: Entry>(entries: &mut [E]) {
    let mut copy = [E::new(0, 0); 12];
    let Some(copy) = copy.get_mut(..entries.len()) else { return entries.sort_unstable() };
    copy.copy_from_slice(entries);
    for &entry in &*copy {
        entries[copy.iter().filter(|&&other| other < entry).count()] = entry;
    }
}
