//! Collectives under the transforms.
//!
//! A collective has an output for each input, so it has a hook of its own beside [`apply`]. All four
//! are linear, and their transposes are collectives again. Reverse mode records one node for the whole,
//! and behind it one for each output.
//!
//! [`apply`]: crate::apply

mod route;
mod transfers;

use cantus_runtime::collective::{Kind, Ranks};
use cantus_runtime::{Result, bail, ensure};

use crate::level::escaped_batch;
use crate::node::{Edges, Source};
use crate::value::Trace;
use crate::{Level, Node, Scope, Spec, Value};

/// What is done, and among whom.
#[derive(Clone, Copy)]
pub struct Collective {
    /// What is done.
    pub kind: Kind,
    /// With these, each process brings one input. Without, the inputs are the whole group.
    pub ranks: Option<&'static Ranks>,
}

impl Collective {
    /// Checks the collective, queues it, and lets each level that follows an input see it.
    pub fn apply(self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        self.or_withdraw(self.check(&inputs))?;
        let top = inputs.iter().filter_map(Value::tracer).max_by_key(|tracer| tracer.level.id());
        let Some(top) = top.cloned() else { return route::run(self, inputs) };
        let (inputs, traces): (Vec<_>, Vec<_>) =
            inputs.into_iter().map(|input| input.peel(&top.level)).unzip();
        match top.trace {
            Trace::Reverse(_) => self.reverse(&top.level, inputs, traces),
            Trace::Forward(_) => self.forward(&top.level, inputs, traces),
            Trace::Batched => self.batched(&top.level, inputs, traces),
        }
    }

    /// Passes `outcome` on. If it is an error, the other ranks get that in place of an operand.
    pub fn or_withdraw<T>(self, outcome: Result<T>) -> Result<T> {
        if let (Err(error), Some(ranks)) = (&outcome, self.ranks) {
            ranks.withdraw(self.kind, error.clone());
        }
        outcome
    }

    fn members(self, inputs: usize) -> usize {
        self.ranks.map_or(inputs, |ranks| ranks.place().size)
    }

    fn check(self, inputs: &[Value]) -> Result<()> {
        let Some(first) = inputs.first() else { bail!(Argument, "a collective needs a tensor") };
        let (shape, dtype, members) = (first.shape(), first.dtype(), self.members(inputs.len()));
        for (position, input) in inputs.iter().enumerate() {
            let (own, own_dtype) = (input.shape(), input.dtype());
            ensure!(own == shape, Shape, "tensor {position} has shape {own:?}, not {shape:?}");
            ensure!(own_dtype == dtype, DType, "tensor {position} is {own_dtype}, not {dtype}");
        }
        let is_bool = dtype == cantus_runtime::DType::Bool;
        ensure!(!(self.kind.sums() && is_bool), DType, "`bool`s cannot be summed; cast them first");
        match self.kind {
            Kind::Broadcast(root) => {
                ensure!(root < members, Argument, "there is no rank {root} among {members}");
            }
            Kind::ReduceScatter => {
                ensure!(shape.first() == Some(&members), Shape, "each member needs one row");
            }
            Kind::AllReduce | Kind::AllGather => {}
        }
        Ok(())
    }

    fn reverse(self, level: &Level, inputs: Vec<Value>, traces: Traces) -> Result<Vec<Value>> {
        let outputs = self.apply(inputs)?;
        let edge = |trace| if let Some(Trace::Reverse(node)) = trace { Some(node) } else { None };
        let edges: Edges = traces.into_iter().map(edge).collect();
        if !Scope::records(level) {
            edges.iter().flatten().for_each(|input| input.strays.report_if_wanted());
            return Ok(outputs);
        }
        let (name, specs) = (self.kind.name(), outputs.iter().map(Value::spec).collect());
        let source = Source::Collective(Box::new((self, specs)));
        let whole = Node::linear(name, source, edges, outputs[0].spec());
        let track = |(position, output): (usize, Value)| {
            let edges = Edges::from_iter([Some(whole.clone())]);
            let node = Node::linear(name, Source::Output(position), edges, output.spec());
            output.traced(level, Trace::Reverse(node))
        };
        Ok(outputs.into_iter().enumerate().map(track).collect())
    }

    fn forward(self, level: &Level, inputs: Vec<Value>, traces: Traces) -> Result<Vec<Value>> {
        if !level.is_open() {
            return self.apply(inputs);
        }
        let tangent = |(input, trace): (&Value, _)| match trace {
            Some(Trace::Forward(tangent)) => Ok(tangent),
            _ => Value::zeros(&input.spec()),
        };
        let tangents = inputs.iter().zip(traces).map(tangent).collect::<Result<_>>()?;
        let pairs = self.apply(inputs)?.into_iter().zip(self.apply(tangents)?);
        pairs.map(|(output, tangent)| level.with_tangent(output, tangent)).collect()
    }

    /// The axis of the members stays first, so it changes places with that of the batch.
    fn batched(self, level: &Level, inputs: Vec<Value>, traces: Traces) -> Result<Vec<Value>> {
        let unbatch = |(input, trace): (Value, Option<Trace>)| {
            let input =
                if trace.is_some() { input } else { input.repeat_front(level.batch_size())? };
            if self.kind == Kind::ReduceScatter { input.swap_axes(0, 1) } else { Ok(input) }
        };
        let inputs = match level.is_open() {
            true => inputs.into_iter().zip(traces).map(unbatch).collect(),
            false => escaped_batch(),
        };
        let batch = |output: Value| {
            let gathered = self.kind == Kind::AllGather;
            Ok(level.batch(if gathered { output.swap_axes(0, 1)? } else { output }))
        };
        self.apply(self.or_withdraw(inputs)?)?.into_iter().map(batch).collect()
    }

    /// The inputs' cotangents, from those that have reached the outputs.
    pub(crate) fn transpose(
        self,
        outputs: &[Spec],
        mut arrived: Vec<(usize, Value)>,
    ) -> Result<Vec<Value>> {
        let cotangent = |(position, spec)| match arrived.iter().position(|a| a.0 == position) {
            Some(found) => Ok(arrived.swap_remove(found).1),
            None => Value::zeros(spec),
        };
        let cotangents = outputs.iter().enumerate().map(cotangent).collect::<Result<_>>()?;
        let kind = match self.kind {
            Kind::AllReduce | Kind::Broadcast(_) => Kind::AllReduce,
            Kind::AllGather => Kind::ReduceScatter,
            Kind::ReduceScatter => Kind::AllGather,
        };
        let parts = Self { kind, ..self }.apply(cotangents)?;
        let Kind::Broadcast(root) = self.kind else { return Ok(parts) };
        let first = self.ranks.map_or(0, |ranks| ranks.place().rank);
        let keep = |(member, part): (usize, Value)| match member == root {
            true => Ok(part),
            false => Value::zeros(&part.spec()),
        };
        (first..).zip(parts).map(keep).collect()
    }
}

type Traces = Vec<Option<Trace>>;
