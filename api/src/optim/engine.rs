//! What every optimizer does: keep state beside each parameter, commit, and report skipped steps.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use cantus_runtime::op::{Binding, Expr, Program};
use cantus_runtime::{Verdict, ensure};

use crate::param::Change;
use crate::tensor::serve;
use crate::{DType, Gradients, Param, Result, Tensor};

/// How many steps may be queued before the verdict of the first is awaited.
const STEPS_AHEAD: usize = 2;

/// The variables of an update. All but `step` have the parameter's dtype, widened to `f32`.
pub(super) struct Inputs {
    pub param: Expr,
    pub gradient: Expr,
    /// The number of this update, from one, as `f64`.
    pub step: Expr,
    /// The rule's own state, which starts at zero.
    pub state: [Expr; 2],
    pub dtype: DType,
}

/// An update formula.
pub(super) trait Rule {
    /// Fails unless its settings are valid.
    fn check(&self) -> Result<()>;

    /// The new parameter, and then the new value of each state that it uses.
    fn update(&self, inputs: &Inputs) -> Result<Vec<Expr>>;
}

/// A rule, lowered for one dtype.
#[derive(Clone)]
struct Lowered {
    program: Arc<Program>,
    states: usize,
    counts_steps: bool,
}

impl Lowered {
    fn new(rule: &dyn Rule, dtype: DType) -> Result<Self> {
        let [param, gradient, step, first, second] = std::array::from_fn(Expr::variable);
        let wide = dtype.widened();
        let formulas =
            rule.update(&Inputs { param, gradient, step, state: [first, second], dtype: wide })?;
        // The program's inputs are the parameter, its states, the gradient and the step.
        let cells = formulas.len() as u8;
        let bindings = [
            Binding::Converted(0, dtype),
            Binding::Converted(cells, dtype),
            Binding::Input(cells + 1, DType::F64),
            Binding::Input(1, wide),
            Binding::Input(2, wide),
        ];
        let results: Vec<_> = formulas.iter().zip([dtype, wide, wide]).collect();
        Ok(Self {
            program: Expr::lower(&results, &bindings, wide)?.into(),
            states: formulas.len() - 1,
            counts_steps: formulas.iter().any(|formula| formula.uses(2)),
        })
    }
}

struct Entry {
    param: Param,
    states: Vec<Param>,
    /// On the device, so that a skipped step does not count.
    steps: Option<Param>,
}

impl Entry {
    fn changes(
        &mut self,
        gradient: &Tensor,
        lowered: Lowered,
        changes: &mut Vec<Change>,
    ) -> Result<()> {
        let (param, gradient) = (&self.param, gradient.valid()?.value());
        cantus_autograd::Value::from(param.array()).spec().check("a gradient", &gradient)?;
        let zeros =
            |shape: &[usize], dtype| Param::buffer(Tensor::zeros(shape, (&param.device(), dtype)));
        // State that could not be allocated has never been updated, so it can start again.
        if self.states.iter().chain(&self.steps).any(|state| state.array().has_failed()) {
            (self.states, self.steps) = (Vec::new(), None);
        }
        while self.states.len() < lowered.states {
            self.states.push(zeros(param.shape(), param.dtype().widened())?);
        }
        let mut operands = vec![gradient.array()?.clone()];
        if lowered.counts_steps {
            let steps = match &self.steps {
                Some(steps) => steps,
                None => self.steps.insert(zeros(&[], DType::F64)?),
            };
            let next = Tensor::of(steps.array().into()) + 1;
            operands.push(next.broadcast_to(param.shape()).0?.array()?.clone());
            changes.push(steps.replacement(&next)?);
        }
        let cells = [param].into_iter().chain(&self.states[..lowered.states]).cloned().collect();
        changes.push(Change { program: lowered.program, cells, operands });
        Ok(())
    }
}

pub(super) struct Engine {
    entries: Vec<Entry>,
    /// The verdicts of the last calls of `step`; `None` for one that queued nothing.
    pending: VecDeque<Option<Verdict>>,
}

impl Engine {
    pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
        let mut seen = HashSet::new();
        let distinct = params.into_iter().filter(|param| seen.insert(param.id()));
        let entries =
            distinct.map(|param| Entry { param, states: Vec::new(), steps: None }).collect();
        Self { entries, pending: VecDeque::from(vec![None; STEPS_AHEAD]) }
    }

    #[track_caller]
    pub fn step(&mut self, rule: &dyn Rule, gradients: &Gradients) -> Result<()> {
        if cantus_autograd::is_replaying() {
            return Ok(());
        }
        let earlier = self.pending.pop_front().flatten();
        let queued = serve("step", &[], || {
            earlier.map_or(Ok(()), |verdict| verdict.report())?;
            self.queue(rule, gradients)
        });
        self.pending.push_back(queued.as_ref().ok().cloned());
        queued.map(drop)
    }

    fn queue(&mut self, rule: &dyn Rule, gradients: &Gradients) -> Result<Verdict> {
        rule.check()?;
        let (mut programs, mut changes) = (HashMap::new(), Vec::new());
        for entry in self.entries.iter_mut().filter(|entry| entry.param.is_trainable()) {
            let Some(gradient) = gradients.get(&entry.param) else { continue };
            let dtype = entry.param.dtype();
            let lowered = programs.entry(dtype).or_insert_with(|| Lowered::new(rule, dtype));
            entry.changes(gradient, lowered.clone()?, &mut changes)?;
        }
        let updated = changes.iter().map(|change| change.cells[0].id()).collect();
        ensure!(
            gradients.keeps_replicas_alike(&updated),
            Argument,
            "this step would change some replicas of a parameter and not others; give the optimizer \
             `DataParallel::params`, and freeze parameters before `backward`"
        );
        let all_frozen = !self.entries.is_empty()
            && self.entries.iter().all(|entry| !entry.param.is_trainable());
        ensure!(
            all_frozen || !changes.is_empty(),
            Argument,
            "none of the optimizer's parameters has a gradient; was the model copied or moved since?"
        );
        Param::commit(changes, None)
    }
}

/// Fails unless a setting is finite and not negative.
pub(super) fn check_size(name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), Argument, "the {name} cannot be {value}");
    Ok(())
}

/// Implements `Optimizer` for a struct with an `engine`, and a `rule` that has an `lr`.
macro_rules! optimizer {
    ($type:ty) => {
        impl $crate::optim::Optimizer for $type {
            fn step(&mut self, gradients: &$crate::Gradients) -> $crate::Result<()> {
                self.engine.step(&self.rule, gradients)
            }

            fn lr(&self) -> f64 {
                self.rule.lr
            }

            fn set_lr(&mut self, lr: f64) {
                self.rule.lr = lr;
            }
        }
    };
}

pub(super) use optimizer;
