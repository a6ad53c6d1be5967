//! Finds parameter reads that a transform over a module has missed.
//!
//! Such a transform replaces the parameters in its own scope. Another thread that reads one meanwhile
//! gets the ordinary value, which is right for work of its own, and wrong if the result flows into the
//! transform. So that read is marked, the mark follows the graph of plain `backward`, and the transform
//! fails if it meets one. Marks change no edge of a graph, and so no bit of any gradient.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Level, Scope};

/// The transforms that a value depends on a parameter of, without their knowing.
#[derive(Clone, Default)]
pub(crate) struct Strays(Option<Arc<Vec<Level>>>);

impl Strays {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn contains(&self, level: &Level) -> bool {
        self.levels().any(|own| own.id() == level.id())
    }

    pub fn merge(&mut self, other: &Self) {
        if self.is_empty() && other.levels().all(Level::is_open) {
            return self.clone_from(other);
        }
        for level in other.levels().filter(|level| level.is_open()) {
            if !self.contains(level) {
                Arc::make_mut(self.0.get_or_insert_default()).push(level.clone());
            }
        }
    }

    /// The graph ends here, as under an outer `no_grad`. Tells the transforms that would have gone on.
    #[inline]
    pub fn report_if_wanted(&self) {
        for level in self.levels() {
            if Scope::runs(level) && Scope::records(level) {
                level.note_stray();
            }
        }
    }

    fn levels(&self) -> impl Iterator<Item = &Level> {
        self.0.iter().flat_map(|levels| levels.iter())
    }
}

/// The running transforms that have replaced one parameter.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<Vec<Level>>);

impl Watchers {
    pub fn add(&self, level: &Level) {
        let mut levels = self.0.lock();
        levels.retain(Level::is_open);
        levels.push(level.clone());
    }

    /// The mark for a read that none of them has seen.
    #[inline]
    pub fn strays(&self) -> Strays {
        let mut levels = self.0.lock();
        levels.retain(Level::is_open);
        Strays((!levels.is_empty()).then(|| Arc::new(levels.clone())))
    }
}
