//! What every optimizer does: keep groups of parameters, commit, and report skipped steps.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;

use cantus_runtime::Verdict;
use cantus_runtime::collective::Ranks;

use super::entry::{Entry, count_step};
use super::formula::Lowered;
use super::method::{Method, Settings, Stepping, check_size};
use super::selection::gradient_of_each;
use crate::param::{Change, Receipt, UPDATES_AHEAD};
use crate::tensor::serve;
use crate::{DType, Device, Gradients, Param, Result};

type Edit<R> = Box<dyn Fn(&mut Settings<R>) + Send + Sync>;

pub(super) struct Group<R> {
    /// The rate that it was made with.
    lr: f64,
    /// The setters that were called on it. A group gets the first group's and then its own, so it
    /// makes no difference whether it was added before those or after.
    edits: Vec<Edit<R>>,
}

pub(super) struct Engine<R> {
    /// What the groups' edits start from.
    pub rule: R,
    pub entries: Vec<Entry>,
    pub groups: Vec<Group<R>>,
    /// The first group's rate, kept apart from `factor` so that `set_lr` does not round it.
    pub lr: f64,
    pub factor: f64,
    /// Why the groups are wrong, which a builder cannot return.
    misgrouped: Option<String>,
    /// The programs of a formula, by group, by whether the weight decays, and by dtype.
    pub lowered: HashMap<(usize, bool, DType), Lowered>,
    /// The last calls of `step`; `None` for one that queued nothing.
    pending: VecDeque<Option<Receipt>>,
}

impl<R: Method> Engine<R> {
    pub fn new(params: impl IntoIterator<Item = Param>, lr: f64, rule: R) -> Self {
        let mut seen = HashSet::new();
        let distinct = params.into_iter().filter(|param| seen.insert(param.id()));
        Self {
            rule,
            entries: distinct.map(|param| Entry::new(param, 0)).collect(),
            groups: vec![Group { lr, edits: Vec::new() }],
            lr,
            factor: 1.0,
            misgrouped: None,
            lowered: HashMap::new(),
            pending: VecDeque::from(vec![None; UPDATES_AHEAD]),
        }
    }

    pub fn edit(&mut self, edit: impl Fn(&mut Settings<R>) + Send + Sync + 'static) {
        self.groups[0].edits.push(Box::new(edit));
        self.lowered.clear();
    }

    /// Takes over the parameters and settings of `other` as one more group.
    pub fn add_group(&mut self, mut other: Self) {
        let group = self.groups.len();
        let homes: HashMap<_, _> =
            self.entries.iter().map(|entry| (entry.param.origin(), entry.group)).collect();
        let repeated = other.entries.iter().find_map(|Entry { param, .. }| {
            let home = homes.get(&param.origin())?;
            Some(format!("{param:?}, or a replica of it, is in groups {home} and {group}"))
        });
        let nested = (other.groups.len() > 1).then(|| "a group cannot have groups".to_owned());
        self.misgrouped = self.misgrouped.take().or(nested).or(repeated);
        other.entries.iter_mut().for_each(|entry| entry.group = group);
        self.entries.append(&mut other.entries);
        self.groups.push(other.groups.swap_remove(0));
    }

    pub fn check_groups(&self) -> Result<()> {
        self.misgrouped.clone().map_or(Ok(()), |why| Err(cantus_runtime::error!(Argument, "{why}")))
    }

    pub fn settings(&self, group: usize) -> Settings<R> {
        let mut settings = Settings::new(self.rule.clone());
        let own = self.groups[group].edits.iter().filter(|_| group > 0);
        self.groups[0].edits.iter().chain(own).for_each(|edit| edit(&mut settings));
        settings
    }

    pub fn rates(&self) -> Vec<f64> {
        let others = self.groups[1..].iter().map(|group| group.lr * self.factor);
        [self.lr].into_iter().chain(others).collect()
    }

    pub fn set_lr(&mut self, lr: f64) {
        let first = self.groups[0].lr;
        (self.lr, self.factor) = (lr, if first > 0.0 { lr / first } else { 1.0 });
    }

    pub fn set_factor(&mut self, factor: f64) {
        (self.lr, self.factor) = (self.groups[0].lr * factor, factor);
    }

    #[track_caller]
    pub fn step(&mut self, gradients: &Gradients) -> Result<()> {
        if cantus_autograd::is_replaying() {
            return Ok(());
        }
        let earlier = self.pending.pop_front().flatten();
        let mut refusal = None;
        let queued = serve("step", &[], || {
            if let Some(earlier) = earlier {
                earlier.report()?;
                // A step that reports does nothing, so all ranks must report, even one that knows.
                if earlier.verdict().spans_ranks() {
                    earlier.verdict().wait()?;
                }
            }
            // The other ranks may have queued their part, and wait to hear of this one.
            self.queue(gradients).inspect_err(|cause| {
                refusal = gradients.spans_ranks.then(|| Verdict::refuse(cause, Device::cpu(0).0));
            })
        });
        let refusal = refusal.flatten().map(Receipt::already_reported);
        self.pending.push_back(queued.as_ref().ok().cloned().or(refusal));
        queued.map(drop)
    }

    /// Waits for the steps that are under way, so that no later step fails for one of them.
    pub(super) fn forget_pending(&mut self) {
        self.pending.iter_mut().filter_map(Option::take).for_each(|step| step.abandon());
    }

    fn queue(&mut self, gradients: &Gradients) -> Result<Receipt> {
        self.check_groups()?;
        let rates = self.rates();
        let settings: Vec<_> = (0..rates.len()).map(|group| self.settings(group)).collect();
        for (settings, &lr) in settings.iter().zip(&rates) {
            check_size("learning rate", lr)?;
            check_size("weight decay", settings.weight_decay)?;
            settings.rule.check()?;
        }
        let params = Vec::from_iter(self.entries.iter().map(|entry| &entry.param));
        let step = Stepping { gradients: gradient_of_each(&params, gradients)?, settings, rates };
        let stepping = |entry: &Entry| step.gradients.contains_key(&entry.param.id());
        Param::take_turn(self.entries.iter().filter(|e| stepping(e)).map(|entry| &entry.param))?;
        let counts = count_step(&mut self.entries, &stepping)?;
        let mut changes = R::changes(self, &step)?;
        changes.extend(counts);
        commit(&mut self.entries, &stepping, changes, gradients, &step.rates)
    }
}

/// Commits `changes`, and notes that on the entries that are `stepping`.
fn commit(
    entries: &mut [Entry],
    stepping: &dyn Fn(&Entry) -> bool,
    changes: Vec<Change>,
    gradients: &Gradients,
    rates: &[f64],
) -> Result<Receipt> {
    let commit = || Param::commit_and_file(changes, gradients.finite());
    let receipt = if gradients.spans_ranks { Ranks::commit_together(commit) } else { commit() }?;
    let (mut written, digest) = (Vec::new(), gradients.digest_with(rates));
    for entry in entries.iter_mut().filter(|entry| stepping(entry)) {
        entry.note_step(receipt.verdict());
        match gradients.is_shared(entry.param.id()) {
            true => entry.param.note_shared_step(digest),
            false => written.push(&entry.param),
        }
    }
    Param::note_write(written.into_iter());
    Ok(receipt)
}

impl<R: Method> fmt::Debug for Engine<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({} parameters, at rates {:?})", R::NAME, self.entries.len(), self.rates())
    }
}
