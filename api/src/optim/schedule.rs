//! Learning rates that change with the step.

use std::f64::consts::PI;

use cantus_runtime::ensure;

use super::Optimizer;
use super::method::check_size;
use crate::io::saved::Saved;
use crate::io::{Restore, State, Stateful};
use crate::maps::map_of;
use crate::tensor::serve;
use crate::{Result, Tensor};

/// A factor for each step, by which every group's first learning rate is multiplied.
///
/// Call [`advance`](Self::advance) once *before* each step. The schedule counts those calls, so it
/// moves on over a step that is skipped for an overflow or a failure: to know of the skip it would
/// have to wait for the device. After its end it keeps its last factor.
///
/// ```
/// # use cantus::prelude::*;
/// use optim::Schedule;
/// # let x = Param::new(Tensor::from(3f32))?;
/// let mut optimizer = optim::Sgd::new([x.clone()], 0.5);
/// let mut schedule = Schedule::warmup(4).then(Schedule::cosine(96, 0.1));
/// schedule.advance(&mut optimizer)?;
/// optimizer.step(&x.tensor().backward()?)?;
/// assert_eq!((optimizer.lr(), schedule.factor(4), schedule.factor(100)), (0.125, 1.0, 0.1));
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Schedule {
    /// Never empty.
    phases: Vec<Phase>,
    position: usize,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Linear { steps: usize, from: f64, to: f64 },
    Cosine { steps: usize, floor: f64 },
    Stairs { every: usize, gamma: f64 },
}

impl Phase {
    fn steps(self) -> Option<usize> {
        match self {
            Self::Linear { steps, .. } | Self::Cosine { steps, .. } => Some(steps),
            Self::Stairs { .. } => None,
        }
    }

    fn factor(self, step: usize) -> f64 {
        match self {
            Self::Linear { steps, to: last, .. } | Self::Cosine { steps, floor: last }
                if step >= steps =>
            {
                last
            }
            Self::Linear { steps, from, to } => from + (to - from) * step as f64 / steps as f64,
            Self::Cosine { steps, floor } => {
                floor + (1.0 - floor) * (1.0 + (PI * step as f64 / steps as f64).cos()) / 2.0
            }
            Self::Stairs { every, gamma } => gamma.powf((step / every.max(1)) as f64),
        }
    }

    fn check(self, is_last: bool) -> Result<()> {
        match self {
            Self::Linear { from, to, .. } => {
                check_size("factor", from).and(check_size("factor", to))
            }
            Self::Cosine { floor, .. } => check_size("floor", floor),
            Self::Stairs { every, gamma } => {
                ensure!(every > 0, Argument, "a rate cannot change every 0 steps");
                ensure!(is_last, Argument, "nothing can follow `step_decay`, which never ends");
                check_size("gamma", gamma)
            }
        }
    }
}

impl Schedule {
    /// Rises evenly over `steps` steps, from `1 / steps` on the first to 1 on the last.
    pub fn warmup(steps: usize) -> Self {
        let first = Self::linear(steps.saturating_sub(1), 1.0 / steps.max(1) as f64, 1.0);
        first.then(Self::linear(steps.min(1), 1.0, 1.0))
    }

    /// Starts at `from`, and reaches `to` after `steps` steps, as PyTorch's `LinearLR` does.
    pub fn linear(steps: usize, from: f64, to: f64) -> Self {
        Self::of(Phase::Linear { steps, from, to })
    }

    /// Falls from 1 along half a cosine, and reaches the factor `floor` after `steps` steps.
    ///
    /// The factor of step `t` is `floor + (1 - floor) (1 + cos(π t / steps)) / 2`.
    pub fn cosine(steps: usize, floor: f64) -> Self {
        Self::of(Phase::Cosine { steps, floor })
    }

    /// Starts at 1, and is multiplied by `gamma` after `every` steps, again and again without end.
    pub fn step_decay(every: usize, gamma: f64) -> Self {
        Self::of(Phase::Stairs { every, gamma })
    }

    /// This schedule, and then `next` from its start.
    pub fn then(mut self, next: Self) -> Self {
        self.phases.extend(next.phases);
        self
    }

    /// The factor of a step, counted from zero.
    pub fn factor(&self, mut step: usize) -> f64 {
        let last = self.phases.len() - 1;
        for phase in &self.phases[..last] {
            match phase.steps() {
                Some(steps) if step >= steps => step -= steps,
                _ => return phase.factor(step),
            }
        }
        self.phases[last].factor(step)
    }

    /// How often it has advanced, which is the number of the coming step.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Gives `optimizer` the rates of the coming step, and counts that step.
    ///
    /// To drive a second optimizer, call its `set_lr_factor(schedule.factor(schedule.position()))`
    /// first.
    #[track_caller]
    pub fn advance(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        serve("Schedule::advance", &[], || {
            let mut phases = self.phases.iter().rev().enumerate();
            phases.try_for_each(|(from_end, phase)| phase.check(from_end == 0))
        })?;
        optimizer.set_lr_factor(self.factor(self.position));
        self.position += 1;
        Ok(())
    }

    fn of(phase: Phase) -> Self {
        Self { phases: vec![phase], position: 0 }
    }
}

/// Its state is its position alone, so a resumed run may lengthen it.
impl Stateful for Schedule {
    fn state(&self) -> Result<State> {
        Ok(map_of([("position".into(), Tensor::from(self.position as i64))]))
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        let mut saved = Saved::new(saved);
        let position = saved.count("position").unwrap_or_default();
        saved.finish("a schedule")?;
        Ok(Box::new(move || self.position = position))
    }
}
