//! One stable sort for bookkeeping. The standard library's is compiled again for each element type and key, which
//! takes about a quarter of a second each time.

use std::cmp::Ordering;

use smallvec::SmallVec;

/// [`slice::sort_by`].
pub fn sort_by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    if items.len() > 1 {
        let partners = swaps(items.len(), &|a, b| compare(&items[a], &items[b]));
        partners.iter().enumerate().for_each(|(at, &partner)| items.swap(at, partner));
    }
}

/// [`slice::sort_by_key`].
pub fn sort_by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    sort_by(items, |a, b| key(a).cmp(&key(b)));
}

/// The position that each one, from the first, is swapped with.
#[inline(never)]
fn swaps(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> SmallVec<[usize; 8]> {
    let mut sources = SmallVec::from_iter(0..len);
    sources.sort_by(|&a, &b| compare(a, b));
    for at in 0..len {
        // An earlier swap may have moved the item on.
        while sources[at] < at {
            sources[at] = sources[sources[at]];
        }
    }
    sources
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_equals_the_standard_sort_for_every_short_list() {
        for len in 0..=6 {
            for number in 0..5usize.pow(len) {
                let digits = (0..len).map(|at| (number / 5usize.pow(at) % 5, at));
                let (mut found, mut expected) =
                    (Vec::from_iter(digits.clone()), Vec::from_iter(digits));
                sort_by_key(&mut found, |item| item.0);
                expected.sort_by_key(|item| item.0);
                assert_eq!(found, expected);
            }
        }
    }
}
