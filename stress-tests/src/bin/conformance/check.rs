//! Runs one case: its values or its refusal, and its derivatives, in both layouts.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use cantus::transform::{grad_at, jvp, vjp};
use cantus::{Device, Tensor};

use crate::arguments::Arguments;
use crate::case::{Case, Derivatives};
use crate::stored::{Layout, Stored};
use crate::{compare, ops};

static PANICS: AtomicUsize = AtomicUsize::new(0);

/// A device turns a kernel's panic into an error, which must not pass for a refusal. So panics are
/// counted on every thread.
pub fn count_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        PANICS.fetch_add(1, Ordering::SeqCst);
        report(info);
    }));
}

pub fn run(case: &Case, device: &Device) -> Result<()> {
    for layout in [Layout::Packed, Layout::Strided] {
        let before = PANICS.load(Ordering::SeqCst);
        match panic::catch_unwind(AssertUnwindSafe(|| run_in(case, layout, device))) {
            Ok(verdict) if PANICS.load(Ordering::SeqCst) == before => {
                verdict.with_context(|| format!("{layout:?}"))?;
            }
            _ => bail!("{layout:?}: it panicked"),
        }
    }
    Ok(())
}

fn run_in(case: &Case, layout: Layout, device: &Device) -> Result<()> {
    let arguments = Arguments::new(&case.args, layout, device)?;
    let outputs = ops::call(&case.op, &arguments)?;
    if case.error {
        let refused = outputs.iter().any(|output| output.read().wait().is_err());
        ensure!(refused, "the call must be refused, but gave a result");
        return Ok(());
    }
    let want = case.out.as_ref().context("the case has neither `out` nor `error`")?;
    compare::all(&outputs, want).context("out")?;
    case.grad.as_ref().map_or(Ok(()), |want| derivatives(&case.op, &arguments, want, layout))
}

fn derivatives(op: &str, arguments: &Arguments, want: &Derivatives, layout: Layout) -> Result<()> {
    let upload = |stored: &[Stored]| -> Result<Vec<Tensor>> {
        stored.iter().map(|tensor| tensor.upload(layout, arguments.device)).collect()
    };
    let (cotangents, tangents) = (upload(&want.cotangents)?, upload(&want.tangents)?);
    let inputs = want.wrt.iter().map(|path| arguments.tensor(path).cloned());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;

    let function = |inputs: &Vec<Tensor>| {
        let mut outputs = ops::call(op, &arguments.replacing(&want.wrt, inputs))
            .expect("the same arguments were understood for the values");
        outputs.retain(|output| output.dtype().map_or(true, |dtype| dtype.is_inexact()));
        outputs.truncate(cotangents.len());
        outputs
    };
    let pull = |inputs: &Vec<Tensor>| vjp(inputs, function)?.1.apply(&cotangents);

    compare::all(&pull(&inputs).context("vjp")?, &want.vjp).context("vjp")?;
    if let Some(want) = &want.jvp {
        compare::all(&jvp(&inputs, &tangents, function).context("jvp")?.1, want).context("jvp")?;
    }
    if let Some(want) = &want.hvp {
        ensure!(tangents.len() == inputs.len(), "hvp: each input needs a tangent");
        let along_tangents = |inputs: &Vec<Tensor>| -> cantus::Result<Vec<Tensor>> {
            let products = pull(inputs)?.into_iter().zip(&tangents).map(|(g, t)| (g * t).sum_all());
            Ok(Vec::from_iter(products.reduce(|sum, product| sum + product)))
        };
        compare::all(&grad_at(&inputs, along_tangents).context("hvp")?, want).context("hvp")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde_json::{Value, json};

    use super::*;

    fn number(value: f64) -> Value {
        let data = BASE64_STANDARD.encode(value.to_le_bytes());
        json!({"dtype": "f64", "shape": [], "data": data, "rtol": 0.0, "atol": 0.0})
    }

    fn passes(mut case: Value) -> bool {
        case["id"] = "test".into();
        run(&serde_json::from_value(case).unwrap(), &Device::cpu(0)).is_ok()
    }

    #[test]
    fn a_wrong_value_or_derivative_fails() {
        let case = json!({
            "op": "square", "args": {"input": number(3.0)}, "out": [number(9.0)],
            "grad": {
                "wrt": ["input"], "cotangents": [number(2.0)], "tangents": [number(5.0)],
                "vjp": [number(12.0)], "jvp": [number(30.0)], "hvp": [number(20.0)],
            },
        });
        assert!(passes(case.clone()));
        for answer in ["/out/0", "/grad/vjp/0", "/grad/jvp/0", "/grad/hvp/0"] {
            let mut wrong = case.clone();
            *wrong.pointer_mut(answer).unwrap() = number(1.0);
            assert!(!passes(wrong), "{answer}");
        }
    }

    #[test]
    fn only_the_library_can_refuse() {
        let refusal = |op: &str| json!({"op": op, "args": {"input": number(3.0)}, "error": true});
        assert!(passes(refusal("bitwise_not")));
        assert!(!passes(refusal("neg")), "it is accepted");
        assert!(!passes(refusal("add")), "an argument is missing");
        assert!(!passes(refusal("no_such_op")));
    }
}
