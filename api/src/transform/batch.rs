//! Mapping a function over an axis, with one kernel for the whole batch.

use cantus_autograd::Level;
use cantus_runtime::{bail, ensure};

use super::tree::{arranged, tensors_of, values_of};
use super::{Outcome, Tree, as_function, run};
use crate::options::Vmap;
use crate::tensor::serve;
use crate::{Result, Tensor};

/// Turns a function of one example into a function of a batch, along the first axis.
#[doc = example!(vmap(|row| row.matmul(row))(&Tensor::from([[1, 2], [3, 4]])) => [5, 25])]
#[track_caller]
pub fn vmap<O: Outcome<Tree = Tensor>>(f: impl Fn(&Tensor) -> O) -> impl Fn(&Tensor) -> Tensor {
    as_function("vmap", move |x| vmap_at(x, &f))
}

/// Maps `f` over the first axis of every input. Tensors that it captures are shared by all examples.
#[doc = example!(vmap_at(&(Tensor::from([1, 2]), Tensor::from([[1, 1], [2, 2]])), |(a, b)| a * b)? => [[1, 1], [4, 4]])]
#[track_caller]
pub fn vmap_at<I: Tree, O: Outcome>(inputs: &I, f: impl FnOnce(&I) -> O) -> Result<O::Tree> {
    vmap_with(inputs, Vmap::new(), f)
}

/// [`vmap_at`], with a choice of axes and of randomness.
#[doc = example!(vmap_with(&Tensor::from([[1, 2], [3, 4]]), Vmap::new().in_axes([Some(1)]), |x| x.sum_all())? => [4, 6])]
#[track_caller]
pub fn vmap_with<I: Tree, O: Outcome>(
    inputs: &I,
    options: Vmap,
    f: impl FnOnce(&I) -> O,
) -> Result<O::Tree> {
    let tensors = tensors_of(inputs);
    serve("vmap", &tensors.iter().collect::<Vec<_>>(), || {
        let in_axes = options.in_axes.unwrap_or_else(|| vec![Some(0); tensors.len()]);
        let size = batch_size(&tensors, &in_axes)?;
        Level::batched(size, options.randomness, |level| {
            let hide = |(x, axis): (&Tensor, &Option<i64>)| match axis {
                Some(axis) => x.movedim(*axis, 0).0.map(|value| level.batch(value)),
                None => x.0.clone(),
            };
            let hidden = tensors.iter().zip(&in_axes).map(hide).collect::<Result<Vec<_>>>()?;
            let tree = run(|| f(&arranged(inputs, hidden)))?;
            let (outputs, axes) = (values_of(&tree)?, &options.out_axes);
            let fits = axes.len() == 1 || axes.len() == outputs.len();
            ensure!(
                fits,
                Argument,
                "there are {} output axes for {} outputs",
                axes.len(),
                outputs.len()
            );
            let show = |(output, &axis)| Tensor(level.unbatch(output)).movedim(0, axis).0;
            Ok(arranged(
                &tree,
                outputs
                    .into_iter()
                    .zip(axes.iter().cycle())
                    .map(show)
                    .collect::<Result<Vec<_>>>()?,
            ))
        })
    })
}

fn batch_size(tensors: &[Tensor], axes: &[Option<i64>]) -> Result<usize> {
    ensure!(
        axes.len() == tensors.len(),
        Argument,
        "there are {} input axes for {} inputs",
        axes.len(),
        tensors.len()
    );
    let sizes = tensors.iter().zip(axes).filter_map(|(x, axis)| Some(x.dim((*axis)?)));
    match &sizes.collect::<Result<Vec<_>>>()?[..] {
        [] => bail!(Argument, "at least one input must be mapped"),
        [first, rest @ ..] if rest.iter().all(|size| size == first) => Ok(*first),
        sizes => bail!(Shape, "the mapped axes have different lengths: {sizes:?}"),
    }
}
