//! `vmap` against a loop over the examples: alone, around `grad`, and inside it.

use cantus::prelude::*;

use super::derivatives::{HALF_THE_DIGITS, directions, picked, substituted, weighted_total};
use super::values::{compare, read};
use super::{Entry, Recipe, Rng, Size, Trial, Verdict, cpu, require};

struct Batch {
    size: usize,
    /// At least one, which an empty batch takes its shapes from.
    examples: Vec<Trial>,
    axes: Vec<Option<i64>>,
    inputs: Vec<Tensor>,
}

impl Batch {
    fn new(entry: &Entry, first: &Trial, size: usize) -> Self {
        let mut rng = Rng(first.recipe.seed);
        let batched = 1 + rng.below((1 << first.inputs.len()) - 1) as u64;
        let example = |example| entry.trial(Recipe { batched, example, ..first.recipe });
        let examples: Vec<Trial> = (0..size.max(1) as u64).map(example).collect();
        let axis = |i: usize| {
            (batched >> i & 1 == 1).then(|| rng.below(first.inputs[i].grid.rank() + 1) as i64)
        };
        let axes: Vec<_> = (0..first.inputs.len()).map(axis).collect();
        let tensors: Vec<_> = examples.iter().map(|example| example.tensors(&cpu())).collect();
        let input = |(i, axis): (usize, &Option<i64>)| match *axis {
            Some(axis) => stacked(&tensors, i, axis, size),
            None => tensors[0][i].clone(),
        };
        Self { size, inputs: axes.iter().enumerate().map(input).collect(), examples, axes }
    }

    fn map(
        &self,
        inputs: &Vec<Tensor>,
        f: &dyn Fn(&Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        vmap_with(inputs, Vmap::new().in_axes(self.axes.clone()), f)
    }

    fn check_values(&self, entry: &Entry) -> Verdict {
        let first = &self.examples[0];
        let results = self.map(&self.inputs, &|inputs| Ok((first.call)(inputs)))?;
        for (got, want) in results.iter().zip(&first.expected) {
            let (got, want) = (got.shape()?, [&[self.size], &want.shape[..]].concat());
            require(got == want, || format!("the shape is {got:?}, not {want:?}"))?;
        }
        for (row, example) in self.examples[..self.size].iter().enumerate() {
            compare(entry, example, &results.iter().map(|y| y.select(0, row)).collect::<Vec<_>>())?;
        }
        results.iter().try_for_each(|result| read(result).map(drop))
    }

    fn check_gradients(&self) -> Verdict {
        let (first, tracked) = (&self.examples[0], self.examples[0].variables());
        let weights = directions(&(first.call)(&first.tensors(&cpu())), 1)?;
        let loss = |inputs: &Vec<Tensor>| weighted_total(&(first.call)(inputs), &weights);
        let gradient = |inputs: &Vec<Tensor>| {
            grad_at(&picked(inputs, &tracked), |new| loss(&substituted(inputs, &tracked, new)))
        };
        let looped = self
            .examples
            .iter()
            .map(|example| gradient(&example.tensors(&cpu())))
            .collect::<Result<Vec<_>>>()?;

        let each = self.map(&self.inputs, &gradient)?;
        let together = grad_at(&picked(&self.inputs, &tracked), |new| {
            let losses = self
                .map(&substituted(&self.inputs, &tracked, new), &|inputs| Ok(vec![loss(inputs)]))?;
            Ok(losses[0].sum_all())
        })?;
        for (turn, &input) in tracked.iter().enumerate() {
            let rows = stacked(&looped, turn, 0, self.size);
            close("vmap of grad", &each[turn], &rows)?;
            let want = self.axes[input].map_or_else(|| rows.sum(0), |axis| rows.movedim(0, axis));
            close("grad of vmap", &together[turn], &want)?;
        }
        Ok(())
    }

    fn check(&self, entry: &Entry) -> Verdict {
        let first = &self.examples[0];
        if first
            .inputs
            .iter()
            .zip(&self.axes)
            .any(|(input, axis)| input.decides_shape && axis.is_some())
        {
            let refused = self.map(&self.inputs, &|inputs| Ok((first.call)(inputs))).is_err();
            return require(refused, || "a shape that depends on batched data was accepted".into());
        }
        self.check_values(entry)?;
        if self.examples.iter().all(Trial::is_differentiable) {
            self.check_gradients()
        } else {
            Ok(())
        }
    }
}

fn stacked(examples: &[Vec<Tensor>], position: usize, axis: i64, size: usize) -> Tensor {
    let parts: Vec<&Tensor> = examples.iter().map(|tensors| &tensors[position]).collect();
    Tensor::stack(&parts, axis).narrow(axis, 0, size)
}

fn close(what: &str, got: &Tensor, want: &Tensor) -> Verdict {
    let shapes = [got.shape()?, want.shape()?];
    require(shapes[0] == shapes[1], || format!("{what} and the loop have shapes {shapes:?}"))?;
    read(got)?.into_iter().zip(read(want)?).try_for_each(|(got, want)| {
        let agree = (got - want).norm() <= HALF_THE_DIGITS * (1.0 + want.norm());
        require(agree, || format!("{what} gives {got}, the loop {want}"))
    })
}

pub fn against_loop(entry: &Entry) -> Verdict {
    for dtype in entry.among(&[DType::F64, DType::C128, DType::I32]) {
        for seed in 0..if dtype == DType::F64 { 30 } else { 4 } {
            entry.run(Recipe::new(seed, dtype, Size::Small), |first| {
                let batch = Batch::new(entry, first, [3, 2, 1, 0, 3][seed as usize % 5]);
                batch.check(entry).map_err(|error| {
                    format!("a batch of {} on axes {:?}: {error}", batch.size, batch.axes).into()
                })
            })?;
        }
    }
    Ok(())
}
