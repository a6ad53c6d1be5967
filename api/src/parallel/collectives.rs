//! Collectives among the devices of one process.

use cantus_autograd::{Collective, Spec, Value};
use cantus_runtime::collective::Kind;
use cantus_runtime::{Shape, ensure};

use crate::args::Int;
use crate::tensor::serve;
use crate::{Device, Result, Tensor};

/// The sum of `tensors`, on the device of each. They have one shape and dtype.
///
/// All results have the same bits, and if one input has failed, all fail.
#[doc = example!(cantus::parallel::all_reduce(&[Tensor::from(1), Tensor::from(2)]).remove(1) => 3)]
#[track_caller]
pub fn all_reduce(tensors: &[impl AsRef<Tensor>]) -> Vec<Tensor> {
    among("all_reduce", tensors, |inputs| local(Kind::AllReduce).apply(inputs))
}

/// `tensor` on each of `devices`. Its gradient is the sum of theirs.
///
/// ```
/// # use cantus::prelude::*;
/// let copies = cantus::parallel::broadcast(&Tensor::from(2), &[Device::cpu(0), Device::cpu(1)]);
/// assert_eq!((copies[1].item::<i32>()?, copies[1].device()?), (2, Device::cpu(1)));
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn broadcast(tensor: &Tensor, devices: &[Device]) -> Vec<Tensor> {
    let copies = serve("broadcast", &[tensor], || spread(tensor.valid()?.value(), devices));
    handles(copies, devices.len())
}

/// `tensors`, joined along `axis`, on the device of each. They have one shape and dtype.
///
/// ```
/// # use cantus::prelude::*;
/// let parts = [Tensor::new([1, 2], &Device::cpu(0)), Tensor::new([3, 4], &Device::cpu(1))];
/// assert_eq!(cantus::parallel::all_gather(&parts, 0)[1].to_vec::<i32>()?, [1, 2, 3, 4]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn all_gather(tensors: &[impl AsRef<Tensor>], axis: impl Int) -> Vec<Tensor> {
    among("all_gather", tensors, |inputs| {
        let axis = tensors[0].as_ref().valid()?.axis(axis)?;
        let gathered = local(Kind::AllGather).apply(inputs)?;
        gathered.into_iter().map(|rows| join_rows(rows, axis)).collect()
    })
}

/// The sum of `tensors`, cut along `axis` into equal parts: one on the device of each.
///
/// ```
/// # use cantus::prelude::*;
/// let parts = [Tensor::new([1, 2], &Device::cpu(0)), Tensor::new([10, 20], &Device::cpu(1))];
/// assert_eq!(cantus::parallel::reduce_scatter(&parts, 0)[1].to_vec::<i32>()?, [22]);
/// # Ok::<(), cantus::Error>(())
/// ```
#[track_caller]
pub fn reduce_scatter(tensors: &[impl AsRef<Tensor>], axis: impl Int) -> Vec<Tensor> {
    among("reduce_scatter", tensors, |inputs| {
        let (first, members) = (tensors[0].as_ref().valid()?, inputs.len());
        let rows = |(position, input): (usize, Value)| {
            let (own, shape) = (input.shape(), first.shape());
            ensure!(own == shape, Shape, "tensor {position} has shape {own:?}, not {shape:?}");
            cut_into_rows(input, first.axis(axis)?, members)
        };
        let inputs = inputs.into_iter().enumerate().map(rows).collect::<Result<_>>()?;
        local(Kind::ReduceScatter).apply(inputs)
    })
}

pub(super) fn local(kind: Kind) -> Collective {
    Collective { kind, ranks: None }
}

/// `source` on each of `devices`.
pub(super) fn spread(source: Value, devices: &[Device]) -> Result<Vec<Value>> {
    // The others bring only their device. If the source's is not asked for, it joins as the last.
    let own = devices.iter().position(|device| device.0 == source.device());
    let root = own.unwrap_or(devices.len());
    let others = devices.iter().enumerate().filter(|&(position, _)| position != root);
    let blank =
        |(_, device): (_, &Device)| Value::zeros(&Spec { device: device.0, ..source.spec() });
    let mut inputs = others.map(blank).collect::<Result<Vec<_>>>()?;
    inputs.insert(root, source);
    let mut copies = local(Kind::Broadcast(root)).apply(inputs)?;
    copies.truncate(devices.len());
    Ok(copies)
}

/// Joins the rows of the first axis along their own `axis`.
pub(super) fn join_rows(rows: Value, axis: usize) -> Result<Value> {
    let mut shape = Shape::from_slice(&rows.shape()[1..]);
    shape[axis] = shape[axis].saturating_mul(rows.shape()[0]);
    let order: Shape = (1..=axis).chain([0]).chain(axis + 1..rows.rank()).collect();
    rows.permute(&order)?.reshape(&shape)
}

/// Cuts `axis` into `count` parts, which become the rows of a new first axis.
pub(super) fn cut_into_rows(whole: Value, axis: usize, count: usize) -> Result<Value> {
    let mut shape = Shape::from_slice(whole.shape());
    let len = shape[axis];
    ensure!(len.is_multiple_of(count), Shape, "an axis of length {len} has no {count} equal parts");
    shape[axis] /= count;
    shape.insert(axis, count);
    let order: Shape = [axis].into_iter().chain(0..axis).chain(axis + 1..shape.len()).collect();
    whole.reshape(&shape)?.permute(&order)
}

#[track_caller]
fn among(
    name: &'static str,
    tensors: &[impl AsRef<Tensor>],
    body: impl FnOnce(Vec<Value>) -> Result<Vec<Value>>,
) -> Vec<Tensor> {
    if tensors.is_empty() {
        return Vec::new();
    }
    let tensors: Vec<&Tensor> = tensors.iter().map(AsRef::as_ref).collect();
    let values = || tensors.iter().map(|tensor| tensor.0.clone()).collect::<Result<_>>();
    handles(serve(name, &tensors, || body(values()?)), tensors.len())
}

/// There are `count` of them even after an error, so that indexing them does not panic.
fn handles(results: Result<Vec<Value>>, count: usize) -> Vec<Tensor> {
    match results {
        Ok(values) => values.into_iter().map(|value| Tensor::of(value.into_result())).collect(),
        Err(error) => vec![Tensor::failed(error); count],
    }
}
