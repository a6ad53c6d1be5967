//! Ops that state only their forward rule.
//!
//! A rule is linear in the inputs' tangents, and is written in the steps of [`Tangent`], each of which knows its
//! transpose. Forward mode runs the steps. Reverse mode only notes them, and runs their transposes backwards. Steps are
//! made of differentiable ops, which gives derivatives of any order.

use std::cell::RefCell;
use std::ops::{Add, Sub};
use std::rc::Rc;
use std::sync::Arc;

use cantus_autograd::{Custom, Flow, Outputs, Primitive, Value, apply};
use cantus_runtime::Call;

use super::triangular::Triangular;
use crate::tensor::{Valid, first_tensors, outputs_of, values_of};
use crate::{DType, Result, Tensor};

type Transpose = Box<dyn FnOnce(Tensor) -> Tensor>;

/// For each step, the earlier ones that it is a sum over, each with its transpose.
type Tape = Rc<RefCell<Vec<Vec<(usize, Transpose)>>>>;

#[derive(Clone)]
pub enum Tangent {
    /// That of an input whose gradient is not wanted, or of an integer output.
    Zero,
    Known(Tensor),
    Noted(Tape, usize),
}

fn note(tape: &Tape, terms: Vec<(usize, Transpose)>) -> Tangent {
    tape.borrow_mut().push(terms);
    Tangent::Noted(tape.clone(), tape.borrow().len() - 1)
}

impl Tangent {
    /// A step that is linear over the real numbers.
    pub fn map(
        &self,
        forward: impl FnOnce(&Tensor) -> Tensor,
        transpose: impl FnOnce(Tensor) -> Tensor + 'static,
    ) -> Self {
        match self {
            Self::Zero => Self::Zero,
            Self::Known(tangent) => Self::Known(forward(tangent)),
            Self::Noted(tape, step) => note(tape, vec![(*step, Box::new(transpose))]),
        }
    }

    /// A step that is its own transpose.
    pub fn symmetric(&self, step: impl Fn(&Tensor) -> Tensor + Copy + 'static) -> Self {
        self.map(step, move |cotangent| step(&cotangent))
    }

    /// `matrix self`.
    pub fn after(&self, matrix: &Tensor) -> Self {
        let kept = matrix.clone();
        self.map(
            |tangent| matrix.matmul(tangent),
            move |cotangent| kept.adjoint().matmul(&cotangent),
        )
    }

    /// `self matrix`.
    pub fn before(&self, matrix: &Tensor) -> Self {
        let kept = matrix.clone();
        self.map(
            |tangent| tangent.matmul(matrix),
            move |cotangent| cotangent.matmul(&kept.adjoint()),
        )
    }

    /// `a⁻¹ self`.
    pub(super) fn after_inverse(&self, a: &Triangular) -> Self {
        let kept = a.clone();
        self.map(|tangent| a.solve(tangent), move |cotangent| kept.adjoint().solve(&cotangent))
    }

    /// `self a⁻¹`.
    pub(super) fn before_inverse(&self, a: &Triangular) -> Self {
        self.adjoint().after_inverse(&a.adjoint()).adjoint()
    }

    /// Element by element. The factors broadcast to its shape.
    pub fn times(&self, factors: &Tensor) -> Self {
        let kept = factors.clone();
        self.map(|tangent| tangent * factors, move |cotangent| cotangent * kept.conj())
    }

    pub fn adjoint(&self) -> Self {
        self.symmetric(Tensor::adjoint)
    }

    /// `(self + selfᴴ) / 2`.
    pub fn hermitian(&self) -> Self {
        self.symmetric(|x| (x + x.adjoint()) * 0.5)
    }

    pub fn tril(&self, diagonal: i64) -> Self {
        self.symmetric(move |x| x.tril(diagonal))
    }

    pub fn triu(&self, diagonal: i64) -> Self {
        self.symmetric(move |x| x.triu(diagonal))
    }

    /// That of square matrices.
    pub fn diagonal(&self) -> Self {
        self.map(|tangent| tangent.diagonal(0, -2, -1), |cotangent| cotangent.diag_embed(0, -2, -1))
    }

    /// The real part of a tangent of this dtype.
    pub fn real(&self, dtype: DType) -> Self {
        self.map(Tensor::real, move |cotangent| cotangent.cast(dtype))
    }

    /// Cuts matrices of the size `from` to their leading corners, or pads them with zeros.
    pub fn resized(&self, from: [usize; 2], to: [usize; 2]) -> Self {
        let [rows, columns] = [0, 1].map(|axis| to[axis] as i64 - from[axis] as i64);
        match from == to {
            true => self.clone(),
            false => {
                self.map(|x| x.pad([0, columns, 0, rows]), move |y| y.pad([0, -columns, 0, -rows]))
            }
        }
    }

    fn plus(self, other: Self, is_negated: bool) -> Self {
        let signed = move |x: Tensor| if is_negated { -x } else { x };
        match (self, other) {
            (Self::Known(a), Self::Known(b)) => Self::Known(a + signed(b)),
            (Self::Noted(tape, a), Self::Noted(_, b)) => {
                note(&tape, vec![(a, Box::new(|x| x)), (b, Box::new(signed))])
            }
            (Self::Zero, other) => other.map(|x| signed(x.clone()), signed),
            (own, _) => own,
        }
    }
}

impl Add for Tangent {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.plus(other, false)
    }
}

impl Sub for Tangent {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.plus(other, true)
    }
}

type Forward<const N: usize, const M: usize> =
    dyn Fn([Tensor; N]) -> Result<[Tensor; M]> + Send + Sync;
type Rule<const N: usize, const M: usize> =
    dyn Fn([Tensor; N], [Tensor; M], [Tangent; N]) -> Result<[Tangent; M]> + Send + Sync;

struct Ruled<const N: usize, const M: usize> {
    name: &'static str,
    /// The user's, which errors name.
    call: Call,
    forward: Box<Forward<N, M>>,
    rule: Box<Rule<N, M>>,
}

/// The outputs of `forward`. `rule` gives their tangents from the inputs, the outputs and the inputs' tangents.
pub fn with_rule<const N: usize, const M: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    forward: impl Fn([Tensor; N]) -> Result<[Tensor; M]> + Send + Sync + 'static,
    rule: impl Fn([Tensor; N], [Tensor; M], [Tangent; N]) -> Result<[Tangent; M]>
    + Send
    + Sync
    + 'static,
) -> Result<[Tensor; M]> {
    if !Valid::all(inputs)?.into_iter().any(Valid::is_differentiated) {
        return forward(inputs.map(Tensor::detach));
    }
    let op = Ruled {
        name,
        call: Call::current_or(name),
        forward: Box::new(forward),
        rule: Box::new(rule),
    };
    Ok(first_tensors(&apply(Primitive::Custom(Arc::new(op)), values_of(&inputs)?)?))
}

/// The cotangent of each step that the seeds reach.
fn pull(tape: &Tape, seeds: Vec<(Tangent, Tensor)>) -> Vec<Option<Tensor>> {
    let mut sums = vec![None; tape.borrow().len()];
    let give = |sum: &mut Option<Tensor>, part: Tensor| {
        *sum = Some(sum.take().into_iter().fold(part, |part, sum| sum + part));
    };
    for (tangent, cotangent) in seeds {
        if let Tangent::Noted(_, step) = tangent {
            give(&mut sums[step], cotangent);
        }
    }
    for (step, terms) in tape.take().into_iter().enumerate().rev() {
        if let Some(cotangent) = sums[step].take_if(|_| !terms.is_empty()) {
            terms
                .into_iter()
                .for_each(|(of, transpose)| give(&mut sums[of], transpose(cotangent.clone())));
        }
    }
    sums
}

impl<const N: usize, const M: usize> Custom for Ruled<N, M> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn forward(&self, inputs: &[Value]) -> Result<Outputs> {
        outputs_of(&mut self.call.serve(|| (self.forward)(first_tensors(inputs)))?.into_iter())
    }

    /// An output that the loss does not use is left out, since its rule may divide by a gap of zero.
    fn vjp(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Value],
        flow: Flow,
    ) -> Result<Vec<Option<Value>>> {
        Call { backward: true, ..self.call }.serve(|| {
            let tape = Tape::default();
            let tangents = std::array::from_fn(|at| {
                let input = note(&tape, Vec::new());
                if flow.wanted.has(at) { input } else { Tangent::Zero }
            });
            let results = (self.rule)(first_tensors(inputs), first_tensors(outputs), tangents)?;
            let seeds = results.into_iter().zip(first_tensors::<M>(cotangents)).enumerate();
            let seeds = seeds.filter(|(at, _)| flow.reached.has(*at)).map(|(_, seed)| seed);
            pull(&tape, seeds.collect())
                .into_iter()
                .take(N)
                .map(|sum| sum.map(|sum| sum.0).transpose())
                .collect()
        })
    }

    fn jvp(&self, inputs: &[Value], outputs: &[Value], tangents: &[Value]) -> Result<Outputs> {
        self.call.serve(|| {
            let results = (self.rule)(
                first_tensors(inputs),
                first_tensors(outputs),
                first_tensors(tangents).map(Tangent::Known),
            )?;
            let value = |(result, output): (Tangent, &Value)| match result {
                Tangent::Known(tangent) => tangent,
                _ => Tensor(Value::zeros(&output.spec())),
            };
            outputs_of(&mut results.into_iter().zip(outputs).map(value))
        })
    }
}
