//! The batching rules: each runs one primitive for the whole batch, which is always the first axis.
//! Only a user's raw kernel, of which nothing is known, is run once for each example.

use std::sync::Arc;

use cantus_runtime::op::{Conv, ConvForm, Place};
use cantus_runtime::{MAX_PARTS, Op, Result, Shape, Span, View, bail};

use crate::custom::Batched;
use crate::{Level, Primitive, Spec, Value, Values, apply};

/// Each input comes with whether it has the batch axis.
pub fn batch(primitive: Primitive, mut inputs: Vec<(Value, bool)>, level: &Level) -> Result<Value> {
    let size = level.batch_size();
    // With shared weights the batch is just more rows, or more images.
    if let (Primitive::Op(op), [(x, true), (weight, false)]) = (&primitive, &inputs[..])
        && match op {
            Op::Matmul => weight.rank() == 2 && x.rank() == 3,
            Op::Conv(conv) => conv.form != ConvForm::Weight,
            _ => false,
        }
    {
        let rows = x.shape()[1];
        inputs[0].0 = merge(x.clone(), 0)?;
        let output = apply(primitive, inputs.into_iter().map(|input| input.0).collect())?;
        return split(output, 0, size, rows);
    }
    let with_axis =
        |(x, batched): (Value, bool)| if batched { Ok(x) } else { x.repeat_front(size) };
    let inputs = inputs.into_iter().map(with_axis).collect::<Result<Values>>()?;
    let shifted = match primitive {
        Primitive::Transfer(_) | Primitive::Fused(_) => primitive,
        Primitive::View(view) => Primitive::View(shift_view(&view, size)),
        Primitive::Custom(op) => Primitive::Custom(Arc::new(Batched { op, level: level.clone() })),
        Primitive::Op(op) => Primitive::Op(match op {
            Op::Fill(..) | Op::Copy | Op::Map(_) | Op::Matmul | Op::Pool(..) => op,
            Op::Place(place) => Op::Place(Arc::new(Place {
                shape: prepend(size, &place.shape),
                windows: place.windows.iter().map(|window| shift_view(window, size)).collect(),
                ..*place
            })),
            Op::Reduce(reduction, axes) => Op::Reduce(reduction, axes << 1),
            Op::Scan(scan, axis) => Op::Scan(scan, axis + 1),
            Op::ArgSort { axis, descending } => Op::ArgSort { axis: axis + 1, descending },
            Op::Gather(axis) => Op::Gather(axis + 1),
            Op::Scatter(write, axis) => Op::Scatter(write, axis + 1),
            Op::Conv(conv) => return as_groups(*conv, &inputs, size),
            Op::Custom(ref kernel) => {
                let shape = prepend(size, &kernel.shape);
                let spec = Spec { shape, dtype: kernel.dtype, device: inputs[0].device() };
                return one_by_one(&op, &inputs, &spec);
            }
        }),
    };
    apply(shifted, inputs)
}

fn prepend(size: usize, shape: &[usize]) -> Shape {
    [size].iter().chain(shape).copied().collect()
}

fn shift_view(view: &View, size: usize) -> View {
    match view {
        View::Reshape(shape) => View::Reshape(prepend(size, shape)),
        View::Broadcast(shape) => View::Broadcast(prepend(size, shape)),
        View::Permute(order) => {
            View::Permute([0].into_iter().chain(order.iter().map(|a| a + 1)).collect())
        }
        View::Slice(spans) => {
            View::Slice([Span::run(0, size)].iter().chain(spans).copied().collect())
        }
        View::Diagonal => View::Diagonal,
    }
}

/// Joins the batch axis to the axis that is `axis` (0 or 1) in one example.
fn merge(x: Value, axis: usize) -> Result<Value> {
    let x = x.swap_axes(0, axis)?;
    let mut shape = Shape::from_slice(x.shape());
    let inner = shape.remove(axis + 1);
    shape[axis] *= inner;
    x.reshape(&shape)
}

/// Undoes `merge`, where one example has `len` positions along the axis.
fn split(x: Value, axis: usize, size: usize, len: usize) -> Result<Value> {
    let mut shape = Shape::from_slice(x.shape());
    shape[axis] = len;
    shape.insert(axis, size);
    x.reshape(&shape)?.swap_axes(0, axis)
}

/// Each example becomes its own groups of channels.
fn as_groups(conv: Conv, inputs: &[Value], size: usize) -> Result<Value> {
    let (first, second) = (&inputs[0].shape()[1..], &inputs[1].shape()[1..]);
    let [height, width] = match conv.form {
        ConvForm::Output => conv.window.output,
        ConvForm::Input => conv.window.input,
        ConvForm::Weight => conv.window.kernel,
    };
    // One example's output, and which axes of the second input and of the output hold the groups.
    let (shape, second_axis, output_axis) = match conv.form {
        ConvForm::Output => ([first[0], second[0], height, width], 0, 1),
        ConvForm::Input => ([first[0], second[1] * conv.groups, height, width], 0, 1),
        ConvForm::Weight => ([second[1], first[1] / conv.groups, height, width], 1, 0),
    };
    if size == 0 {
        return Value::zeros(&Spec { shape: prepend(0, &shape), ..inputs[0].spec() });
    }
    let (first, second) = (merge(inputs[0].clone(), 1)?, merge(inputs[1].clone(), second_axis)?);
    let output = first.conv(second, Conv { groups: conv.groups * size, ..conv })?;
    split(output, output_axis, size, shape[output_axis])
}

fn one_by_one(op: &Op, inputs: &[Value], output: &Spec) -> Result<Value> {
    let run = |example: usize| {
        let pick = |x: &Value| x.clone().slice(0, Span::run(example, 1))?.reshape(&x.shape()[1..]);
        apply(Primitive::Op(op.clone()), inputs.iter().map(pick).collect::<Result<_>>()?)?
            .repeat_front(1)
    };
    match output.shape[0] {
        0 => Value::zeros(output),
        size if size > MAX_PARTS => {
            bail!(
                Argument,
                "a kernel runs once for each example, and {size} are over the limit of {MAX_PARTS}"
            )
        }
        size => Value::concatenate((0..size).map(run).collect::<Result<_>>()?, 0),
    }
}
