//! The frame that every op is written in. It passes on failed inputs, and gives a new error the name,
//! operands and line of the user's call, however deep in a composed op it arose.

use cantus_autograd::Value;
use cantus_runtime::{Call, report_if_synchronous};

use super::Valid;
use crate::{Error, Result, Tensor};

/// Serves a call on any number of inputs.
#[track_caller]
pub(crate) fn serve<T>(
    name: &'static str,
    inputs: &[&Tensor],
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (mut body, mut result) = (Some(body), None);
    serve_shared(name, inputs, &mut || {
        result = Some(body.take().expect("it is called once")()?);
        Ok(())
    })?;
    Ok(result.expect("the body has succeeded"))
}

/// Compiled once, and not for each of hundreds of ops.
#[track_caller]
#[inline(never)]
fn serve_shared(
    name: &'static str,
    inputs: &[&Tensor],
    body: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    for input in inputs {
        input.valid()?;
    }
    let (call, is_inner) = (Call::current_or(name), Call::is_serving());
    call.serve(body).map_err(|error| match is_inner {
        true => error,
        false => blame(error, call, &mut inputs.iter().filter_map(|input| input.0.as_ref().ok())),
    })
}

#[cold]
pub(super) fn blame(error: Error, call: Call, inputs: &mut dyn Iterator<Item = &Value>) -> Error {
    let error = error.during(call, inputs.map(|x| (x.dtype(), x.shape(), x.device())), None);
    report_if_synchronous(&error);
    error
}

/// [`serve`], for a body that looks at its inputs.
#[track_caller]
pub(crate) fn op<'a, T, const N: usize>(
    name: &'static str,
    inputs: [&'a Tensor; N],
    body: impl FnOnce([Valid<'a>; N]) -> Result<T>,
) -> Result<T> {
    serve(name, &inputs, || body(Valid::all(inputs)?))
}

/// An op that is written in primitives.
#[track_caller]
pub(crate) fn primitive<'a, const N: usize>(
    name: &'static str,
    inputs: [&'a Tensor; N],
    body: impl FnOnce([Valid<'a>; N]) -> Result<Value>,
) -> Tensor {
    /// Compiled once, and not for each of hundreds of ops.
    #[track_caller]
    #[inline(never)]
    fn shared(
        name: &'static str,
        inputs: &[&Tensor],
        body: &mut dyn FnMut() -> Result<Value>,
    ) -> Tensor {
        Tensor(serve(name, inputs, body).map(Value::into_result))
    }
    let mut body = Some(body);
    shared(name, &inputs, &mut || body.take().expect("it is called once")(Valid::all(inputs)?))
}

/// An op that is written in other ops.
#[track_caller]
pub(crate) fn composed<'a, const N: usize>(
    name: &'static str,
    inputs: [&'a Tensor; N],
    body: impl FnOnce([Valid<'a>; N]) -> Result<Tensor>,
) -> Tensor {
    primitive(name, inputs, |inputs| body(inputs)?.0)
}

/// An op with `M` results, which all fail if one does.
#[track_caller]
pub(crate) fn several<'a, const N: usize, const M: usize>(
    name: &'static str,
    inputs: [&'a Tensor; N],
    body: impl FnOnce([Valid<'a>; N]) -> Result<[Tensor; M]>,
) -> [Tensor; M] {
    let checked = op(name, inputs, |inputs| {
        let results = body(inputs)?;
        results.iter().try_for_each(|result| result.valid().map(drop))?;
        Ok(results)
    });
    checked.unwrap_or_else(|error| std::array::from_fn(|_| Tensor::failed(error.clone())))
}
