//! Changing what reverse mode records, and the dtype of products, for the length of a closure.

use std::sync::Arc;

use cantus_autograd::Scope;

use super::tree::values_of;
use super::{Outcome, Tree};
use crate::DType;

/// Runs `f` without recording for reverse mode, which saves the graph's memory.
///
/// It holds for this thread. A transform that starts inside still works, and forward mode is not
/// affected. A mere `clone` of a tracked tensor is no op, and stays tracked.
///
/// ```
/// # use cantus::prelude::*;
/// let x = Tensor::from(1.0).requires_grad();
/// assert!(!no_grad(|| x.exp()).is_tracked());
/// ```
pub fn no_grad<T>(f: impl FnOnce() -> T) -> T {
    Scope::current().without_grad().run(f)
}

/// [`no_grad`] for a future. The scope is set each time that it is polled, so other tasks on the same
/// thread are not affected.
pub async fn no_grad_async<F: Future>(future: F) -> F::Output {
    polled_under(Scope::without_grad, future).await
}

/// Runs `f` in mixed precision, with `dtype` as `bf16` or `f16`. Parameters stay `f32`, and so do their
/// gradients. With `f32`, it exempts a part of an enclosing scope.
///
/// | Ops | Under `autocast` |
/// |---|---|
/// | `matmul`, `linear`, `einsum`, `tensordot`, convolutions, `attention` | Round `f32` and half operands to `dtype`, and return that |
/// | Losses, `softmax`, `log_softmax`, layer, RMS and group norm, sums, products, `exp`, `log`, `pow`, `rsqrt` | Return `f32` for half inputs |
/// | The others, and all inside a [`CustomOp`](crate::CustomOp) | As usual |
///
/// The lists are the same on every device. It holds for this thread, and `backward` need not be inside.
///
/// ```
/// # use cantus::prelude::*;
/// let cpu = Device::cpu(0);
/// let layer = nn::Linear::new(4, 2, &cpu)?;
/// let y = autocast(DType::BF16, || Tensor::ones([3, 4], &cpu).apply(&layer));
/// assert_eq!(y.dtype()?, DType::BF16);
/// assert_eq!(y.sum_all().backward()?.wrt(&layer.weight).dtype()?, DType::F32);
/// # Ok::<(), cantus::Error>(())
/// ```
pub fn autocast<T>(dtype: DType, f: impl FnOnce() -> T) -> T {
    Scope::current().autocasting(Some(dtype)).run(f)
}

/// [`autocast`] for a future, as [`no_grad_async`] is for [`no_grad`].
pub async fn autocast_async<F: Future>(dtype: DType, future: F) -> F::Output {
    polled_under(|scope| scope.autocasting(Some(dtype)), future).await
}

async fn polled_under<F: Future>(change: impl Fn(Scope) -> Scope, future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(move |context| {
        change(Scope::current()).run(|| future.as_mut().poll(context))
    })
    .await
}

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
    let first = Arc::new(f);
    let again = first.clone();
    cantus_autograd::checkpoint(
        || first(inputs),
        move || values_of(&again(&kept).into_result()?).map(drop),
    )
}
