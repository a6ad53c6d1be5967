//! Lists in errors, cut to what a reader takes in, and what the names in them have in common.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

/// The most items of one list.
const SHOWN: usize = 12;

/// The first of `items`, and how many more there are.
pub(super) fn first_of(
    items: impl IntoIterator<Item: Display, IntoIter: ExactSizeIterator>,
    separator: &str,
) -> String {
    let items = items.into_iter();
    let more = items.len().saturating_sub(SHOWN);
    let mut shown = Vec::from_iter(items.take(SHOWN).map(|item| item.to_string()));
    shown.extend((more > 0).then(|| format!("and {more} more")));
    shown.join(separator)
}

/// Like `["a.x", "a.y", and 3 more], which all start with "a."`.
pub(super) fn names(names: &[impl AsRef<str>]) -> String {
    let names = Vec::from_iter(names.iter().map(AsRef::as_ref));
    let list = format!("[{}]", first_of(names.iter().map(|name| format!("{name:?}")), ", "));
    let [first, others @ ..] = &names[..] else { return list };
    let is_shared = |prefix: &&str| others.iter().all(|name| name.starts_with(prefix));
    match splits(first).map(|(prefix, _)| prefix).take_while(is_shared).last() {
        Some(prefix) if !others.is_empty() => format!("{list}, which all start with {prefix:?}"),
        _ => list,
    }
}

/// Advice, if one prefix is all that keeps at least half of the shorter list from matching the other.
pub(super) fn prefix_advice(missing: &[String], unexpected: &[String]) -> Option<String> {
    let needed = missing.len().min(unexpected.len()).div_ceil(2);
    let surplus = best_prefix(unexpected, missing).map(|found| (found, "remove", "from"));
    let lacking = best_prefix(missing, unexpected).map(|found| (found, "add", "to"));
    let ((count, prefix), verb, joint) = surplus.max(lacking).filter(|best| best.0.0 >= needed)?;
    Some(format!("{count} would match if you {verb} the prefix {prefix:?} {joint} the saved names"))
}

/// The prefix whose removal turns the most of `long` into names of `short`, and how many.
fn best_prefix<'a>(long: &'a [String], short: &[String]) -> Option<(usize, &'a str)> {
    let short: HashSet<&str> = short.iter().map(String::as_str).collect();
    let mut counts = HashMap::new();
    for (prefix, rest) in long.iter().flat_map(|name| splits(name)) {
        if short.contains(rest) {
            *counts.entry(prefix).or_insert(0) += 1;
        }
    }
    counts.into_iter().map(|(prefix, count)| (count, prefix)).max()
}

/// `name`, cut after each of its first few separators.
fn splits(name: &str) -> impl Iterator<Item = (&str, &str)> {
    name.match_indices(['.', '/']).take(SHOWN).map(|(at, _)| name.split_at(at + 1))
}
