//! An optimizer's state as named tensors.
//!
//! Parameters are numbered in the order in which they were given, and replicas share a number. One
//! that has had a gradient has `N.step` and its rule's tensors, such as `N.exp_avg`.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};

use super::engine::Engine;
use super::entry::Entry;
use super::method::Method;
use crate::io::saved::Saved;
use crate::io::{Restore, State};
use crate::maps::{map_of, try_map_of};
use crate::{Param, Result, Tensor};

/// A parameter's saved steps and tensors.
type Progress<'a> = (f64, Vec<(&'static str, &'a Tensor)>);

/// Notes a state that another kind of optimizer has saved.
pub(super) fn expect_kind(saved: &mut Saved<'_>, name: &str) {
    if let Some(kind) = saved.list::<u8>("kind").filter(|kind| kind != name.as_bytes()) {
        saved.note(format!("it is that of {}", String::from_utf8_lossy(&kind)));
    }
}

/// The first replica of each parameter.
fn originals(entries: &[Entry]) -> Vec<&Entry> {
    let mut seen = std::collections::HashSet::new();
    entries.iter().filter(|entry| seen.insert(entry.param.origin())).collect()
}

impl<R: Method> Engine<R> {
    fn group_sizes(&self) -> Vec<i64> {
        let mut sizes = vec![0; self.groups.len()];
        originals(&self.entries).iter().for_each(|entry| sizes[entry.group] += 1);
        sizes
    }

    pub fn state(&self) -> Result<State> {
        self.check_groups()?;
        let (cpu, sizes) = (crate::Device::cpu(0), self.group_sizes());
        let mut state = map_of([
            ("kind".into(), Tensor::from_vec(R::NAME.as_bytes().to_vec(), R::NAME.len(), &cpu)),
            ("group_sizes".into(), Tensor::from_vec(sizes, self.groups.len(), &cpu)),
            ("lr".into(), Tensor::from(self.lr)),
            ("lr_factor".into(), Tensor::from(self.factor)),
        ]);
        for (number, entry) in originals(&self.entries).into_iter().enumerate() {
            let Some(counter) = &entry.counter else { continue };
            let names = self.settings(entry.group).rule.states().iter();
            let cells = names.map(|&name| Some((name, entry.states.get(name)?)));
            let cells: Option<Vec<_>> = cells.chain([Some(("step", counter))]).collect();
            // State that is incomplete, or could not be allocated, has never been updated.
            let whole = cells.filter(|all| all.iter().all(|(_, cell)| !cell.array().has_failed()));
            for (name, cell) in whole.into_iter().flatten() {
                state.insert(format!("{number}.{name}"), cell.stored());
            }
        }
        Ok(state)
    }

    pub fn prepare(&mut self, state: &State) -> Result<Restore<'_>> {
        self.check_groups()?;
        let mut saved = Saved::new(state);
        expect_kind(&mut saved, R::NAME);
        let sizes = self.group_sizes();
        if let Some(then) = saved.list::<i64>("group_sizes").filter(|then| *then != sizes) {
            saved.note(format!("its groups have {then:?} parameters, not {sizes:?}"));
        }
        let [lr, factor] = ["lr", "lr_factor"]
            .map(|name| saved.number(name, |rate: f64| rate >= 0.0 && rate.is_finite()));
        let mut progress = HashMap::new();
        for (number, entry) in originals(&self.entries).into_iter().enumerate() {
            let prefix = format!("{number}.");
            let next = state.range(prefix.clone()..).next();
            if next.is_some_and(|(name, _)| name.starts_with(&prefix)) {
                progress.insert(entry.param.origin(), self.progress(entry, &prefix, &mut saved));
            }
        }
        saved.finish(R::NAME)?;
        let entries = restored(&self.entries, &progress)?;
        Ok(Box::new(move || {
            self.forget_pending();
            self.entries = entries;
            (self.lr, self.factor) = lr.zip(factor).unwrap_or((self.lr, self.factor));
        }))
    }

    fn progress<'a>(&self, entry: &Entry, prefix: &str, saved: &mut Saved<'a>) -> Progress<'a> {
        let whole = |steps: f64| steps >= 0.0 && steps.fract() == 0.0;
        let steps = saved.number(&format!("{prefix}step"), whole).unwrap_or_default();
        let (dtype, rule) = (entry.param.dtype().widened(), self.settings(entry.group).rule);
        let tensor = |&name| {
            let shape = rule.state_shape(name, entry.param.shape());
            Some((name, saved.tensor(&format!("{prefix}{name}"), dtype, &shape)?))
        };
        (steps, rule.states().iter().filter_map(tensor).collect())
    }
}

/// New entries, with their state in place on their devices.
fn restored(
    old: &[Entry],
    progress: &HashMap<cantus_autograd::LeafId, Progress<'_>>,
) -> Result<Vec<Entry>> {
    let (mut counters, mut entries) = (HashMap::<_, Param>::new(), Vec::new());
    let mut firsts = HashMap::new();
    for Entry { param, group, .. } in old {
        let (mut entry, device) = (Entry::new(param.clone(), *group), param.device());
        if let Some((steps, tensors)) = progress.get(&param.origin()) {
            // A file's tensor is read whenever it is used, so further replicas copy the first one's.
            let first = *firsts.entry(param.origin()).or_insert(entries.len());
            let cells = tensors.iter().map(|&(name, tensor)| {
                let known = entries.get(first).map(|first: &Entry| first.states[name].stored());
                Ok((name, param.buffer_beside(name, known.as_ref().unwrap_or(tensor))?))
            });
            entry.states = try_map_of(cells)?;
            entry.counter = Some(match counters.entry((steps.to_bits(), device.clone())) {
                Occupied(known) => known.get().clone(),
                Vacant(unknown) => {
                    unknown.insert(Param::buffer(Tensor::from(*steps).to(&device))?).clone()
                }
            });
        }
        entries.push(entry);
    }
    counters.values().try_for_each(|cell| cell.stored().wait())?;
    Ok(entries)
}
