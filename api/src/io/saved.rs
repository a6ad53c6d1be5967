//! Reading a saved state, so that all that does not fit is reported at once.

use std::collections::HashSet;
use std::fmt::Debug;

use cantus_runtime::ensure;

use super::{State, listing};
use crate::{DType, Element, Result, Tensor};

pub(crate) struct Saved<'a> {
    state: &'a State,
    asked: HashSet<String>,
    problems: Vec<String>,
}

impl<'a> Saved<'a> {
    pub fn new(state: &'a State) -> Self {
        Self { state, asked: HashSet::new(), problems: Vec::new() }
    }

    pub fn note(&mut self, problem: String) {
        self.problems.push(problem);
    }

    /// What `read` makes of the tensor with this name.
    fn read<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&'a Tensor) -> Result<T, String>,
    ) -> Option<T> {
        self.asked.insert(name.to_owned());
        let found = self.state.get(name).ok_or_else(|| "is missing".to_owned());
        found.and_then(read).map_err(|why| self.note(format!("`{name}` {why}"))).ok()
    }

    pub fn tensor(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Option<&'a Tensor> {
        self.read(name, |tensor| {
            let found = tensor.valid().map_err(|error| format!("has failed: {error}"))?;
            match (found.dtype(), found.shape()) {
                own if own == (dtype, shape) => Ok(tensor),
                (own, lengths) => Err(format!("is {own}{lengths:?}, not {dtype}{shape:?}")),
            }
        })
    }

    pub fn list<T: Element>(&mut self, name: &str) -> Option<Vec<T>> {
        self.read(name, |tensor| tensor.to_vec().map_err(|error| format!("is unreadable: {error}")))
    }

    /// A number that is `valid`.
    pub fn number<T: Element + Debug>(
        &mut self,
        name: &str,
        valid: impl Fn(T) -> bool,
    ) -> Option<T> {
        self.tensor(name, T::DTYPE, &[])?;
        self.read(name, |tensor| match tensor.item::<T>() {
            Ok(number) if valid(number) => Ok(number),
            Ok(number) => Err(format!("cannot be {number:?}")),
            Err(error) => Err(format!("is unreadable: {error}")),
        })
    }

    pub fn count(&mut self, name: &str) -> Option<usize> {
        self.number(name, |count: i64| count >= 0).map(|count| count as usize)
    }

    /// Notes a setting that was not as it is now.
    pub fn expect<T: Element + Debug + PartialEq>(&mut self, name: &str, now: T) {
        if let Some(then) = self.number(name, |_: T| true).filter(|then| *then != now) {
            self.note(format!("`{name}` was {then:?} and is now {now:?}"));
        }
    }

    /// Fails if anything was noted, or never asked for.
    pub fn finish(mut self, owner: &str) -> Result<()> {
        let unexpected = self.state.keys().filter(|name| !self.asked.contains(*name));
        self.problems.extend(unexpected.map(|name| format!("`{name}` is unexpected")));
        let problems = listing::first_of(&self.problems, "; ");
        ensure!(problems.is_empty(), Argument, "the saved state does not fit {owner}: {problems}");
        Ok(())
    }
}
