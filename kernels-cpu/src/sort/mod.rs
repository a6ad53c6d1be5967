//! The positions that sort an axis.
//!
//! Each element becomes one integer: a key that orders like its value, above its position. No two are
//! equal, so a sort that is unstable, and allocates nothing, gives the stable order. When only the first
//! few are wanted, elements that cannot be among them are dropped as they are read. When all of a long
//! lane are, they first go into buckets by the leading bits of their keys.

mod buckets;
mod keys;

use std::ops::Range;

use cantus_runtime::{Allocator, Result};

use crate::number::with_ordered;
use crate::parallel;
use crate::scratch::Scratch;
use crate::strided::{Ptr, Strided, split_off};
use crate::walk::{Axis, Walk, pieces};
use buckets::sort_buckets;
use keys::{Entry, keys_at};

/// The elements whose keys are made at once.
const PIECE: usize = 64;

/// The least length of a lane that repays buckets.
const LONG: usize = 4096;

/// The least part of a lane that repays a thread.
const SHARE: usize = 1 << 14;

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
}
