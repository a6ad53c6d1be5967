//! Checking derivatives against central differences.

use cantus_runtime::{bail, ensure};

use super::tree::{arranged, tensors_of, values_of};
use super::{Outcome, Tree, jvp, run, vjp};
use crate::options::Gradcheck;
use crate::tensor::serve;
use crate::{DType, Generator, Result, Tensor, c128};

/// Inputs up to this size are checked element by element, and larger ones in random directions.
const EVERY_ELEMENT_UP_TO: usize = 64;
const RANDOM_DIRECTIONS: usize = 8;
/// Each order doubles the inputs, and more than doubles the work on each.
const HIGHEST_ORDER: u8 = 4;

type Function<'a> = &'a dyn Fn(&Vec<Tensor>) -> Result<Vec<Tensor>>;

/// Fails unless the gradients of `f` at `inputs`, which must be `f64` or `c128`, match finite
/// differences. The error names the input and both values. It waits for the device.
///
/// ```
/// # use cantus::prelude::*;
/// let x = Tensor::from([0.5, 2.0]);
/// gradcheck(&x, |x| x.log() * x)?;
/// assert!(gradcheck(&x, |x| x.detach() * x).is_err());
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn gradcheck<I: Tree, O: Outcome>(inputs: &I, f: impl Fn(&I) -> O) -> Result<()> {
    gradcheck_with(inputs, Gradcheck::new(), f)
}

/// [`gradcheck`], also of forward mode or higher derivatives.
#[track_caller]
pub fn gradcheck_with<I: Tree, O: Outcome>(
    inputs: &I,
    options: Gradcheck,
    f: impl Fn(&I) -> O,
) -> Result<()> {
    serve("gradcheck", &[], || {
        let Gradcheck { order, step, tolerance, .. } = options;
        ensure!(
            order > 0 && step > 0.0 && tolerance >= 0.0,
            Argument,
            "the order and the step must be positive"
        );
        ensure!(
            order <= HIGHEST_ORDER,
            Argument,
            "the order is at most {HIGHEST_ORDER}, not {order}"
        );
        let points: Vec<Tensor> = tensors_of(inputs).iter().map(Tensor::detach).collect();
        for point in &points {
            let dtype = point.dtype()?;
            ensure!(
                dtype.to_real() == DType::F64,
                DType,
                "finite differences need f64 or c128, not {dtype}"
            );
        }
        let flat = |points: &Vec<Tensor>| {
            let arguments = arranged(inputs, values_of(points)?);
            let mut outputs = tensors_of(&run(|| f(&arguments))?);
            outputs.retain(|output| output.dtype().map_or(true, DType::is_inexact));
            Ok(outputs)
        };
        Checker { options, generator: Generator::new(0) }.check(&flat, &points, 1)
    })
}

struct Checker {
    options: Gradcheck,
    generator: Generator,
}

/// The real inner product of two lists of tensors.
fn dot(left: &[Tensor], right: &[Tensor]) -> Result<f64> {
    let term = |(a, b): (&Tensor, &Tensor)| {
        Ok((a.conj() * b).sum_all().cast(DType::C128).item::<c128>()?.re)
    };
    left.iter().zip(right).map(term).sum()
}

impl Checker {
    fn random_like(&self, x: &Tensor) -> Result<Tensor> {
        Ok(Tensor::randn(x.shape()?, (&x.device()?, x.dtype()?, &self.generator)))
    }

    /// Directions in which to move one input, each with its description.
    fn directions(&self, x: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let x = x.valid()?;
        if x.numel() > EVERY_ELEMENT_UP_TO {
            return (0..RANDOM_DIRECTIONS)
                .map(|_| Ok(("a random direction".into(), self.random_like(&x)?)))
                .collect();
        }
        let mut directions = Vec::new();
        for (position, unit) in
            Tensor::identity(x.numel(), x.beside(x.dtype())).unbind(0)?.iter().enumerate()
        {
            let unit = unit.reshape(x.shape());
            if x.dtype().is_complex() {
                directions
                    .push((format!("the imaginary part of element {position}"), &unit * c128::I));
            }
            directions.push((format!("element {position}"), unit));
        }
        Ok(directions)
    }

    fn check(&self, f: Function<'_>, points: &Vec<Tensor>, order: u8) -> Result<()> {
        let (outputs, pullback) = vjp(points, f)?;
        ensure!(
            !outputs.is_empty(),
            Autograd,
            "the function has no floating-point output to check"
        );
        let weights = outputs.iter().map(|y| self.random_like(y)).collect::<Result<Vec<_>>>()?;
        let gradients = pullback.apply(&weights)?;
        let Gradcheck { step, tolerance, .. } = self.options;
        for input in 0..points.len() {
            for (place, direction) in self.directions(&points[input])? {
                let moved = |by: f64| {
                    let mut points = points.clone();
                    points[input] += &direction * by;
                    f(&points)
                };
                let slopes: Vec<_> = moved(step)?
                    .iter()
                    .zip(moved(-step)?)
                    .map(|(a, b)| (a - b) / (2.0 * step))
                    .collect();
                let expected = dot(&weights, &slopes)?;
                let mut found = vec![(
                    "reverse",
                    dot(&gradients[input..=input], std::slice::from_ref(&direction))?,
                )];
                if self.options.forward {
                    let mut tangents: Vec<Tensor> = points.iter().map(Tensor::zeros_like).collect();
                    tangents[input] = direction;
                    found.push(("forward", dot(&weights, &jvp(points, &tangents, f)?.1)?));
                }
                let agrees = |got: f64| {
                    (got - expected).abs() <= tolerance * (1.0 + expected.abs())
                        && expected.is_finite()
                };
                if let Some((mode, got)) = found.into_iter().find(|&(_, got)| !agrees(got)) {
                    bail!(
                        Autograd,
                        "derivative {order} by input {input}, in {place}: {mode} mode gives {got}, finite differences {expected}"
                    );
                }
            }
        }
        if order == self.options.order {
            return Ok(());
        }
        // The next order is the first derivative of the gradient, by the inputs and by the weights.
        let gradient = |all: &Vec<Tensor>| {
            let (points, weights) = all.split_at(points.len());
            vjp(&points.to_vec(), f)?.1.apply(&weights.to_vec())
        };
        self.check(&gradient, &[&points[..], &weights].concat(), order + 1)
    }
}
