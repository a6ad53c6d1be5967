//! Results against the references: their values on the CPU, and their shapes on the meta device.

use cantus::{DType, Device, ErrorKind, Tensor, c128};

use super::{Entry, Grid, Recipe, STEPWISE, Size, Trial, Verdict, cpu, require};

pub(super) fn read(tensor: &Tensor) -> Verdict<Vec<c128>> {
    Ok(tensor.cast(DType::C128).to_vec()?)
}

/// A dtype's epsilon, and the error that underflow can add.
fn precision(dtype: DType) -> (f64, f64) {
    match dtype.to_real() {
        DType::F16 => (2f64.powi(-10), 2f64.powi(-24)),
        DType::BF16 => (2f64.powi(-7), f32::MIN_POSITIVE.into()),
        DType::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        DType::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
        _ => (0.0, 0.0),
    }
}

fn same_form(trial: &Trial, got: &Tensor, want: &Grid) -> Verdict {
    let (got, want) = ((got.dtype()?, got.shape()?), (trial.dtype_of(want), &want.shape[..]));
    require(got == want, || format!("the result is {got:?}, not {want:?}"))
}

fn same_count(trial: &Trial, results: &[Tensor]) -> Verdict {
    let (got, want) = (results.len(), trial.expected.len());
    require(got == want, || format!("there are {got} results, not {want}"))
}

pub(super) fn compare(entry: &Entry, trial: &Trial, results: &[Tensor]) -> Verdict {
    same_count(trial, results)?;
    for (output, (got, want)) in results.iter().zip(&trial.expected).enumerate() {
        same_form(trial, got, want)?;
        let dtype = trial.dtype_of(want);
        let (last_rounding, underflow) = precision(dtype);
        let (epsilon, _) = precision(if entry.has(STEPWISE) { dtype } else { dtype.widened() });
        for (position, (got, number)) in read(got)?.into_iter().zip(&want.data).enumerate() {
            let want = number.value;
            // Twice the error, because the reference rounds too.
            let bound = match number.error {
                0.0 => 0.0,
                error => 2.0 * error * epsilon + last_rounding * number.size() + underflow,
            };
            let agrees = got == want
                || (got.is_nan() && want.is_nan())
                || (want.is_finite() && (got - want).norm() <= bound);
            require(agrees, || {
                format!("element {position} of result {output} is {got}, not {want} ± {bound:e}")
            })?;
        }
    }
    Ok(())
}

fn against_reference(entry: &Entry, dtypes: &[DType], size: Size, seeds: u64) -> Verdict {
    for dtype in entry.among(dtypes) {
        for seed in 0..seeds {
            entry.run(Recipe::new(seed, dtype, size), |trial| {
                compare(entry, trial, &(trial.call)(&trial.tensors(&cpu())))
            })?;
        }
    }
    Ok(())
}

pub fn small(entry: &Entry) -> Verdict {
    against_reference(entry, &[DType::F64, DType::F32], Size::Small, 60)?;
    against_reference(
        entry,
        &[DType::I64, DType::I32, DType::Bool, DType::C128, DType::C64],
        Size::Small,
        8,
    )
}

pub fn large(entry: &Entry) -> Verdict {
    against_reference(entry, &[DType::F64, DType::F32, DType::I32], Size::Large, 2)
}

pub fn half(entry: &Entry) -> Verdict {
    against_reference(entry, &[DType::F16, DType::BF16], Size::Small, 20)
}

pub fn meta(entry: &Entry) -> Verdict {
    let check = |trial: &Trial| {
        let results = (trial.call)(&trial.tensors(&Device::meta()));
        if trial.inputs.iter().any(|input| input.decides_shape) {
            let kind = results[0].shape().err().map(|error| error.kind());
            return require(kind == Some(ErrorKind::Device), || {
                format!("with no data it gave {kind:?}")
            });
        }
        same_count(trial, &results)?;
        results.iter().zip(&trial.expected).try_for_each(|(got, want)| {
            require(got.device()? == Device::meta(), || "the result left the device".into())?;
            same_form(trial, got, want)
        })
    };
    for dtype in entry.among(&[DType::F32, DType::BF16, DType::I32, DType::Bool, DType::C64]) {
        (0..4).try_for_each(|seed| entry.run(Recipe::new(seed, dtype, Size::Small), check))?;
    }
    Ok(())
}
