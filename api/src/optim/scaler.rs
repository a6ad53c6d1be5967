//! Loss scaling, which keeps small gradients from vanishing in `f16`.

use std::collections::VecDeque;
use std::fmt;

use cantus_runtime::op::{Binding, Expr, ScalarOp};
use cantus_runtime::{Verdict, bail, ensure};

use crate::io::saved::Saved;
use crate::io::{Restore, State, Stateful};
use crate::maps::map_of;
use crate::param::{Change, UPDATES_AHEAD};
use crate::tensor::{composed, serve};
use crate::{DType, Device, Gradients, Param, Result, Tensor};

const NAMES: [&str; 3] = ["scale", "streak", "overflows"];

/// Multiplies the loss by a factor that shrinks when gradients overflow and grows while they do not,
/// as PyTorch's `GradScaler` does. The factor and its counters stay on the device, and no step waits
/// to learn of its own overflow.
///
/// ```
/// # use cantus::prelude::*;
/// # let x = Param::new(Tensor::from(3f32))?;
/// # let mut optimizer = optim::Sgd::new([x.clone()], 0.5);
/// let mut scaler = optim::LossScaler::new(&Device::cpu(0))?;
/// let loss = x.tensor().cast(DType::F16).square();
/// let mut gradients = scaler.scale(&loss).backward()?;
/// scaler.unscale(&mut gradients)?;
/// gradients.clip_norm(1.0)?;
/// optimizer.step(&gradients)?; // skipped: the gradient overflowed
/// scaler.update()?;
/// assert_eq!((x.tensor().item::<f32>()?, scaler.factor().item::<f32>()?), (3.0, 32768.0));
/// # Ok::<(), cantus::Error>(())
/// ```
#[must_use]
pub struct LossScaler {
    /// The factor as `f32`, then as `f64` the good steps since it changed and all overflows.
    cells: [Param; 3],
    growth: f64,
    backoff: f64,
    interval: usize,
    /// Whether all that was unscaled since the last update is finite.
    finite: Option<Tensor>,
    pending: VecDeque<Verdict>,
}

impl LossScaler {
    /// A scaler that lives on `device` and starts at 65,536. Losses and gradients may be anywhere.
    #[track_caller]
    pub fn new(device: &Device) -> Result<Self> {
        Self::starting_at(65536.0, device)
    }

    /// [`new`](Self::new), with another first factor.
    #[track_caller]
    pub fn starting_at(factor: f32, device: &Device) -> Result<Self> {
        serve("LossScaler::new", &[], || {
            ensure!(is_factor(factor), Argument, "a loss cannot be scaled by {factor}");
            let cells = cells_of(factor, [0.0; 2], device)?;
            let pending = VecDeque::new();
            Ok(Self { cells, growth: 2.0, backoff: 0.5, interval: 2000, finite: None, pending })
        })
    }

    /// What the factor is multiplied by after an interval without overflow. Default: 2.
    pub fn growth(self, growth: f64) -> Self {
        Self { growth, ..self }
    }

    /// What the factor is multiplied by after an overflow. Default: 0.5.
    pub fn backoff(self, backoff: f64) -> Self {
        Self { backoff, ..self }
    }

    /// How many good steps in a row make the factor grow. Default: 2,000.
    pub fn interval(self, interval: usize) -> Self {
        Self { interval, ..self }
    }

    /// The current factor, as `f32`.
    pub fn factor(&self) -> Tensor {
        self.cells[0].stored()
    }

    /// How many updates have followed an overflow, as `i64`.
    pub fn overflows(&self) -> Tensor {
        self.cells[2].stored().cast(DType::I64)
    }

    /// `loss` times the factor. A half-precision loss becomes `f32`.
    #[track_caller]
    pub fn scale(&self, loss: &Tensor) -> Tensor {
        composed("LossScaler::scale", [loss], |[loss]| {
            Ok(loss.to_wide()? * self.factor().to(&loss.device()))
        })
    }

    /// Divides gradients by the factor, after any accumulation and before clipping. If one of them is
    /// not finite, every optimizer's step on these `gradients` changes nothing.
    #[track_caller]
    pub fn unscale(&mut self, gradients: &mut Gradients) -> Result<()> {
        serve("LossScaler::unscale", &[], || {
            self.check()?;
            let finite = gradients.unscale(&self.factor().reciprocal())?;
            let finite = finite.to(&self.cells[0].device());
            let earlier = self.finite.take();
            self.finite = Some(earlier.map_or(finite.clone(), |all| all.logical_and(&finite)));
            Ok(())
        })
    }

    /// Ends an iteration: the factor shrinks if anything unscaled in it had overflowed, and may
    /// otherwise grow. Gradients that failed leave it as it is.
    #[track_caller]
    pub fn update(&mut self) -> Result<()> {
        serve("LossScaler::update", &[], || {
            let Some(finite) = &self.finite else {
                bail!(Argument, "no gradients were unscaled; call `unscale` before each step")
            };
            self.pending.push_back(self.commit(&self.cells, finite)?);
            self.finite = None;
            if self.pending.len() > UPDATES_AHEAD {
                // These gradients' failure is the optimizer's to report.
                drop(self.pending.pop_front().map(|verdict| verdict.wait()));
            }
            Ok(())
        })
    }

    fn check(&self) -> Result<()> {
        let Self { growth, backoff, interval, .. } = *self;
        ensure!(growth >= 1.0 && growth.is_finite(), Argument, "the growth cannot be {growth}");
        ensure!(backoff > 0.0 && backoff <= 1.0, Argument, "the back-off cannot be {backoff}");
        ensure!(interval > 0, Argument, "the interval cannot be 0");
        Ok(())
    }

    fn commit(&self, cells: &[Param; 3], is_finite: &Tensor) -> Result<Verdict> {
        let [factor, streak, overflows, finite] = std::array::from_fn(Expr::variable);
        let streak = streak + 1.0;
        let due = Expr::from(self.interval as f64).binary(ScalarOp::Le, &streak);
        let grown = &factor * self.growth;
        let grown = grown.binary(ScalarOp::Lt, f64::INFINITY).select(&grown, &factor);
        // A factor of zero could never grow again.
        let shrunk = (&factor * self.backoff).binary(ScalarOp::Max, f64::from(f32::MIN_POSITIVE));
        let formulas = [
            finite.select(due.select(grown, factor), shrunk),
            finite.select(due.select(0.0, streak), 0.0),
            finite.select(&overflows, &overflows + 1.0),
        ];
        let dtypes = [DType::F32, DType::F64, DType::F64, DType::Bool];
        let bindings = [0, 1, 2, 3].map(|at| Binding::Input(at, dtypes[usize::from(at)]));
        let results: Vec<_> = formulas.iter().zip(dtypes).collect();
        let change = Change {
            writes_copy: false,
            program: Expr::lower(&results, &bindings, DType::F64)?.into(),
            cells: cells.to_vec(),
            operands: vec![is_finite.valid()?.value().array()?.clone()],
        };
        Param::commit(vec![change], None)
    }
}

fn is_factor(factor: f32) -> bool {
    factor > 0.0 && factor.is_normal()
}

fn cells_of(factor: f32, [streak, overflows]: [f64; 2], device: &Device) -> Result<[Param; 3]> {
    let count = |count| Param::buffer(Tensor::new::<f64>(count, device));
    Ok([Param::buffer(Tensor::new(factor, device))?, count(streak)?, count(overflows)?])
}

/// Between `unscale` and `update`, the state is the one that `update` will leave.
impl Stateful for LossScaler {
    fn state(&self) -> Result<State> {
        let [factor, streak, overflows] =
            self.cells.each_ref().map(|cell| cell.like(&cell.stored()));
        let copies = [factor?, streak?, overflows?];
        if let Some(finite) = &self.finite {
            self.commit(&copies, finite)?;
        }
        Ok(map_of(NAMES.map(str::to_owned).into_iter().zip(copies.iter().map(Param::stored))))
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        let (mut saved, [factor, counts @ ..]) = (Saved::new(saved), NAMES);
        let factor = saved.number(factor, is_factor).unwrap_or_default();
        let whole = |count: f64| count >= 0.0 && count.fract() == 0.0;
        let counts = counts.map(|name| saved.number(name, whole).unwrap_or_default());
        saved.finish("a loss scaler")?;
        let cells = cells_of(factor, counts, &self.cells[0].device())?;
        cells.iter().try_for_each(|cell| cell.stored().wait())?;
        Ok(Box::new(move || (self.cells, self.finite) = (cells, None)))
    }
}

impl fmt::Debug for LossScaler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LossScaler")
            .field("growth", &self.growth)
            .field("backoff", &self.backoff)
            .field("interval", &self.interval)
            .finish_non_exhaustive()
    }
}
