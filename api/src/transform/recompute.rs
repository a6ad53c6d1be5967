//! Trading memory for time, by running a function again in the reverse pass.

use std::sync::{Arc, OnceLock};

use cantus_autograd::Value;
use cantus_runtime::{Array, ensure};

use super::tree::values_of;
use super::{Outcome, Tree};
use crate::generator::loose_draws;
use crate::parallel::is_same;
use crate::{Result, Tensor};

/// Runs `f`, and runs it again during the reverse pass instead of keeping its intermediate tensors.
///
/// The gradients are the same bits, also for parameters and tensors that `f` captures; higher
/// derivatives may round differently. The second run sees the first one's random draws and parameter
/// values, and repeats no [`Param::set`]. If it does other work, the reverse pass fails. To capture a
/// module, clone it: the clone shares its parameters.
///
/// ```
/// # use cantus::prelude::*;
/// let cpu = Device::cpu(0);
/// let layer = nn::Linear::new(4, 4, &cpu)?;
/// let block = layer.clone();
/// let y = checkpoint(&Tensor::ones([2, 4], &cpu), move |x| block.forward(x).gelu().dropout(0.1));
/// assert!(y.sum_all().backward()?.get(&layer.weight).is_some());
/// # Ok::<(), cantus::Error>(())
/// ```
///
/// [`Param::set`]: crate::Param::set
pub fn checkpoint<I, O>(inputs: &I, f: impl Fn(&I) -> O + Send + Sync + 'static) -> O
where
    I: Tree + Send + Sync + 'static,
    O: Outcome,
{
    let kept = inputs.map_tensors(&mut Clone::clone);
    let (first, expected) = (Arc::new(f), Arc::new(OnceLock::new()));
    let (again, to_check, draws) = (first.clone(), expected.clone(), loose_draws());
    let rerun = move || {
        let outputs = values_of(&again(&kept).into_result()?)?;
        to_check.get().map_or(Ok(()), |expected: &Vec<Array>| check_repeated(expected, &outputs))
    };
    let outcome = cantus_autograd::checkpoint(|| first(inputs), rerun);
    // Another thread has drawn meanwhile. Only the results can tell whether it did so for `f`.
    if loose_draws() != draws
        && let Some(Ok(outputs)) = outcome.tree().map(values_of)
    {
        expected.get_or_init(|| outputs.iter().map(|output| output.storage().clone()).collect());
    }
    outcome
}

fn check_repeated(first: &[Array], again: &[Value]) -> Result<()> {
    for (first, again) in first.iter().zip(again).filter(|pair| pair.0.device().has_data()) {
        let [first, again] = [first, again.storage()].map(|x| Tensor::of(x.clone().into()));
        // A failure of either run reaches the gradients by itself.
        ensure!(
            is_same(&first, &again).item().unwrap_or(true),
            Autograd,
            "the function given to `checkpoint` had other results when it was recomputed; make its \
             random draws on the thread that calls it"
        );
    }
    Ok(())
}
