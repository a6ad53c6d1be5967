//! Ops that bring their own derivative rules.

use std::sync::Arc;

use cantus_runtime::{Call, Result, ensure};

use crate::{Level, Scope, Value};

/// An op whose rules are ordinary code. It runs on the caller's thread.
pub trait Custom: Send + Sync {
    /// Its name in graphs and errors.
    fn name(&self) -> &'static str;

    /// The output, from inputs that no level follows.
    fn forward(&self, inputs: &[Value]) -> Result<Value>;

    /// One cotangent for each input, or `None` for zero.
    fn vjp(
        &self,
        inputs: &[Value],
        output: &Value,
        cotangent: &Value,
    ) -> Result<Vec<Option<Value>>>;

    /// The output's tangent.
    fn jvp(&self, inputs: &[Value], output: &Value, tangents: &[Value]) -> Result<Value>;
}

/// Runs one of an op's rules. They must agree on dtypes, wherever each is called, so none is autocast.
pub(crate) fn run_rule<T>(rule: impl FnOnce() -> T) -> T {
    Call::suspend(|| Scope::without_autocast(rule))
}

pub(crate) fn run(op: &dyn Custom, inputs: &[Value]) -> Result<Value> {
    let output = run_rule(|| op.forward(inputs))?;
    ensure!(
        !output.is_transformed() && output.node().is_none(),
        Autograd,
        "`{}` uses a tracked tensor that is not among its inputs, so that gradient would be lost",
        op.name()
    );
    Ok(output.detach())
}

/// An op over a leading batch axis: each of its rules, under `vmap`.
pub(crate) struct Batched {
    pub op: Arc<dyn Custom>,
    pub level: Level,
}

impl Batched {
    fn map<T>(&self, body: impl FnOnce(&Level) -> T) -> T {
        // A new level stands in for the one that was taken off, with its size and randomness.
        let (size, randomness) = self.level.batching().unwrap_or_default();
        Scope::current().without_level(&self.level).run(|| Level::batched(size, randomness, body))
    }
}

fn batch_all(level: &Level, values: &[Value]) -> Vec<Value> {
    values.iter().map(|value| level.batch(value.clone())).collect()
}

impl Custom for Batched {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn forward(&self, inputs: &[Value]) -> Result<Value> {
        self.map(|level| level.unbatch(self.op.forward(&batch_all(level, inputs))?))
    }

    fn vjp(
        &self,
        inputs: &[Value],
        output: &Value,
        cotangent: &Value,
    ) -> Result<Vec<Option<Value>>> {
        self.map(|level| {
            let (output, cotangent) = (level.batch(output.clone()), level.batch(cotangent.clone()));
            let parts = self.op.vjp(&batch_all(level, inputs), &output, &cotangent)?;
            parts.into_iter().map(|part| part.map(|part| level.unbatch(part)).transpose()).collect()
        })
    }

    fn jvp(&self, inputs: &[Value], output: &Value, tangents: &[Value]) -> Result<Value> {
        self.map(|level| {
            let (inputs, tangents) = (batch_all(level, inputs), batch_all(level, tangents));
            level.unbatch(self.op.jvp(&inputs, &level.batch(output.clone()), &tangents)?)
        })
    }
}
