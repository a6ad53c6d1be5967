//! How much the tests do, and from which seed.

use std::ops::Range;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}

/// Whether `CANTUS_STRESS` asks for more than the quick run.
pub fn is_long() -> bool {
    scaled(1) > 1
}

/// `quick`, times `CANTUS_STRESS`.
pub fn scaled(quick: u64) -> u64 {
    quick * setting("CANTUS_STRESS").unwrap_or(1).max(1)
}

/// The seeds of a test that tries `quick` of them by default.
pub fn seeds(quick: u64) -> Range<u64> {
    let first = setting("CANTUS_SEED").unwrap_or(0);
    first..first + scaled(quick)
}
