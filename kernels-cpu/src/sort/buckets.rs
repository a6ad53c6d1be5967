//! Sorts a long lane by dealing it into buckets by the leading bits of its keys, and then sorting each.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Sorter;
use super::keys::Entry;
use crate::parallel;
use crate::strided::Ptr;

impl Sorter {
    fn each_key(&self, from: isize, range: Range<usize>, mut visit: impl FnMut(u64, usize)) {
        self.each_piece(from, range, |piece, keys| {
            keys.iter().zip(piece).for_each(|(&key, position)| visit(key, position));
            u64::MAX
        });
    }

    /// Puts the whole lane into a power of two of buckets. Threads share it, each with a row of counters. The last row
    /// is left with the ends of the buckets.
    pub(super) fn distribute<E: Entry>(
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
pub fn sort_buckets<E: Entry>(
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
