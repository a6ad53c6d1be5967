//! The structural ops of StableHLO, for porting from JAX and XLA.

use cantus_runtime::{Shape, Span, View, ensure, sort_by_key};

use crate::args::{Int, Ints, List, axis_of, distinct_axes, sizes_of};
use crate::tensor::{Valid, composed, contract, primitive};
use crate::{DType, Result, Tensor};

/// A product over `contracting` axes, matched along `batch` axes; each is a pair of lists, for the left
/// and the right. The result has the batch axes, the left's other axes, and the right's.
#[doc = example!(stablehlo::dot_general(&Tensor::from([[1, 2], [3, 4]]), &Tensor::from([[1, 1], [2, 0]]), (1, 1), (0, 0)) => [3, 6])]
#[track_caller]
pub fn dot_general(
    lhs: &Tensor,
    rhs: &Tensor,
    contracting: (impl Ints, impl Ints),
    batch: (impl Ints, impl Ints),
) -> Tensor {
    primitive("dot_general", [lhs, rhs], |[a, b]| {
        let (batch_a, batch_b) = (batch.0.to_list(), batch.1.to_list());
        let of_a = distinct_axes(&[&batch_a[..], &contracting.0.to_list()].concat(), a.rank())?;
        let of_b = distinct_axes(&[&batch_b[..], &contracting.1.to_list()].concat(), b.rank())?;
        let (of_a, of_b) = (of_a.split_at(batch_a.len()), of_b.split_at(batch_b.len()));
        contract(a.value(), b.value(), [of_a.0, of_b.0], [of_a.1, of_b.1])
    })
}

/// Broadcasts to `shape`, where axis `i` of the input becomes axis `axes[i]`.
#[doc = example!(stablehlo::broadcast_in_dim(&Tensor::from([1, 2]), [2, 2], 0) => [[1, 1], [2, 2]])]
#[track_caller]
pub fn broadcast_in_dim(x: &Tensor, shape: impl Ints, axes: impl Ints) -> Tensor {
    primitive("broadcast_in_dim", [x], |[x]| {
        let shape = sizes_of(&shape.to_list())?;
        let axes = distinct_axes(&one_per_axis(x, "axes", axes)?, shape.len())?;
        let mut order: Shape = (0..x.rank()).collect();
        sort_by_key(&mut order, |&own| axes[own]);
        let mut raised = Shape::from_elem(1, shape.len());
        axes.iter().zip(x.shape()).for_each(|(&axis, &len)| raised[axis] = len);
        x.value().permute(&order)?.reshape(&raised)?.broadcast(&shape)
    })
}

/// A view from `starts` up to `limits`, `strides` apart. Nothing is clamped.
#[doc = example!(stablehlo::slice(&Tensor::from([0, 1, 2, 3, 4]), 1, 5, 2) => [1, 3])]
#[track_caller]
pub fn slice(x: &Tensor, starts: impl Ints, limits: impl Ints, strides: impl Ints) -> Tensor {
    primitive("slice", [x], |[x]| {
        let starts = sizes_of(&one_per_axis(x, "starts", starts)?)?;
        let limits = sizes_of(&one_per_axis(x, "limits", limits)?)?;
        let strides = sizes_of(&one_per_axis(x, "strides", strides)?)?;
        let span = |axis: usize| {
            let (start, limit, step) = (starts[axis], limits[axis], strides[axis]);
            let fits = start <= limit && limit <= x.shape()[axis] && step > 0;
            ensure!(fits, Index, "{start}..{limit} by {step} does not fit axis {axis}");
            Ok(Span { start, len: (limit - start).div_ceil(step), step: step as isize })
        };
        x.value().view(View::Slice((0..x.rank()).map(span).collect::<Result<_>>()?))
    })
}

/// Puts `value` before, after and between the elements of each axis. A negative `low` or `high` cuts.
#[doc = example!(stablehlo::pad(&Tensor::from([1, 2]), 0, 1, 0, 2) => [0, 1, 0, 0, 2])]
#[track_caller]
pub fn pad(
    x: &Tensor,
    value: impl Into<crate::Scalar>,
    low: impl Ints,
    high: impl Ints,
    interior: impl Ints,
) -> Tensor {
    primitive("pad", [x], |[x]| {
        let lists = [
            one_per_axis(x, "low", low)?,
            one_per_axis(x, "high", high)?,
            one_per_axis(x, "interior", interior)?,
        ];
        let amounts: Vec<[i64; 3]> =
            (0..x.rank()).map(|axis| lists.each_ref().map(|list| list[axis])).collect();
        x.padded(&amounts, value.into())
    })
}

/// A window of `sizes` at `starts`, a tensor with one integer for each axis. The starts are clamped so
/// that the window fits.
#[doc = example!(stablehlo::dynamic_slice(&Tensor::from([0, 1, 2, 3]), &Tensor::from([9]), 2) => [2, 3])]
#[track_caller]
pub fn dynamic_slice(x: &Tensor, starts: &Tensor, sizes: impl Ints) -> Tensor {
    composed("dynamic_slice", [x, starts], |[x, starts]| {
        Ok(gather(&x, &starts, &Dimensions::whole_window(x, starts)?, sizes))
    })
}

/// A copy with `update` written at `starts`, which are clamped so that it fits.
#[doc = example!(stablehlo::dynamic_update_slice(&Tensor::from([0, 0, 0]), &Tensor::from([7]), &Tensor::from([1])) => [0, 7, 0])]
#[track_caller]
pub fn dynamic_update_slice(x: &Tensor, update: &Tensor, starts: &Tensor) -> Tensor {
    composed("dynamic_update_slice", [x, update, starts], |[x, update, starts]| {
        let windows = Dimensions::whole_window(x, starts)?.windows(x, starts, update.shape())?;
        let [positions, values] =
            [&windows.positions, &*update].map(|tensor| tensor.flatten(0, -1));
        Ok(x.flatten(0, -1).scatter(0, &positions, values).reshape(x.shape()))
    })
}

/// How the indices of [`gather`] and [`scatter_add`] name windows of the operand.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dimensions {
    start_index_map: List,
    offset_dims: List,
    collapsed_dims: List,
    index_vector_dim: i64,
}

/// Row-major positions in the operand, and whether each one's window fitted before it was clamped.
struct Windows {
    positions: Tensor,
    fitted: Tensor,
}

impl Dimensions {
    /// Element `i` of an index vector is the start along operand axis `start_index_map[i]`. For a scatter
    /// this is StableHLO's `scatter_dims_to_operand_dims`.
    pub fn new(start_index_map: impl Ints) -> Self {
        let none = List::new;
        Self {
            start_index_map: start_index_map.to_list(),
            offset_dims: none(),
            collapsed_dims: none(),
            index_vector_dim: -1,
        }
    }

    /// The axes of the result, or of the updates (`update_window_dims`), that run within a window.
    /// Default: none.
    pub fn offset_dims(self, axes: impl Ints) -> Self {
        Self { offset_dims: axes.to_list(), ..self }
    }

    /// The operand's axes along which a window has length one and no axis of its own
    /// (`collapsed_slice_dims`, `inserted_window_dims`). Default: none.
    pub fn collapsed_dims(self, axes: impl Ints) -> Self {
        Self { collapsed_dims: axes.to_list(), ..self }
    }

    /// The axis of the indices that holds the vectors. Their rank means that each is one number.
    /// Default: the last.
    pub fn index_vector_dim(self, axis: impl Int) -> Self {
        Self { index_vector_dim: axis.to_i64(), ..self }
    }

    fn whole_window(x: Valid<'_>, starts: Valid<'_>) -> Result<Self> {
        ensure!(
            starts.shape() == [x.rank()],
            Shape,
            "each of the {} axes needs one start",
            x.rank()
        );
        let all: Vec<usize> = (0..x.rank()).collect();
        Ok(Self::new(&all).offset_dims(&all))
    }

    fn windows(&self, x: Valid<'_>, indices: Valid<'_>, sizes: &[usize]) -> Result<Windows> {
        let (shape, device) = (x.shape(), x.device());
        let (mapped, collapsed) = (
            distinct_axes(&self.start_index_map, x.rank())?,
            distinct_axes(&self.collapsed_dims, x.rank())?,
        );
        let fits =
            sizes.len() == x.rank() && sizes.iter().zip(shape).all(|(size, len)| size <= len);
        ensure!(fits, Shape, "a window of {sizes:?} does not fit {shape:?}");
        ensure!(
            collapsed.iter().all(|&axis| sizes[axis] == 1),
            Shape,
            "a collapsed axis needs a window of one"
        );
        let vectors = match self.index_vector_dim == indices.rank() as i64 {
            true => indices.to_positions()?.unsqueeze(-1),
            false => {
                indices.to_positions()?.movedim(axis_of(self.index_vector_dim, indices.rank())?, -1)
            }
        };
        ensure!(
            vectors.dim(-1)? == mapped.len(),
            Shape,
            "each index vector needs {} elements",
            mapped.len()
        );
        let batch = &vectors.shape()?[..vectors.rank()? - 1];
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();

        let mut positions = Tensor::zeros(batch, (&device, DType::I64));
        let mut fitted = Tensor::full(batch, true, &device);
        for (element, &axis) in mapped.iter().enumerate() {
            let start = vectors.select(-1, element);
            let clamped = start.clamp(0, shape[axis] - sizes[axis]);
            fitted &= clamped.eq(start);
            positions += clamped * stride(axis);
        }
        for axis in (0..x.rank()).filter(|axis| !collapsed.contains(axis)) {
            positions =
                positions.unsqueeze(-1) + Tensor::positions(sizes[axis], &device) * stride(axis);
            fitted = fitted.unsqueeze(-1);
        }
        let (rank, within) = (positions.rank()?, x.rank() - collapsed.len());
        let offsets = distinct_axes(&self.offset_dims, rank)?;
        ensure!(
            offsets.len() == within && offsets.is_sorted(),
            Argument,
            "{within} increasing offset axes are needed"
        );
        let order: Shape =
            (0..rank).filter(|axis| !offsets.contains(axis)).chain(offsets.clone()).collect();
        Ok(Windows {
            positions: Tensor(positions.0?.unpermute(&order)),
            fitted: Tensor(fitted.0?.unpermute(&order)),
        })
    }
}

/// Windows of `slice_sizes` at the starts that `indices` holds, which are clamped so that each fits.
#[doc = example!(stablehlo::gather(&Tensor::from([5, 6, 7]), &Tensor::from([[1], [0]]), &stablehlo::Dimensions::new(0).offset_dims(1), 2) => [[6, 7], [5, 6]])]
#[track_caller]
pub fn gather(
    x: &Tensor,
    indices: &Tensor,
    dimensions: &Dimensions,
    slice_sizes: impl Ints,
) -> Tensor {
    composed("gather", [x, indices], |[x, indices]| {
        let Windows { positions, .. } =
            dimensions.windows(x, indices, &sizes_of(&slice_sizes.to_list())?)?;
        Ok(x.flatten(0, -1).index_select(0, &positions.flatten(0, -1)).reshape(positions.shape()?))
    })
}

/// A copy with windows of `updates` added at the starts that `indices` holds. As in XLA, a window that
/// does not fit is left out.
#[doc = example!(stablehlo::scatter_add(&Tensor::from([0, 0, 0]), &Tensor::from([[1], [0]]), &Tensor::from([[1, 2], [3, 4]]), &stablehlo::Dimensions::new(0).offset_dims(1)) => [3, 5, 2])]
#[track_caller]
pub fn scatter_add(
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    dimensions: &Dimensions,
) -> Tensor {
    composed("scatter_add", [x, indices, updates], |[x, indices, updates]| {
        let collapsed = distinct_axes(&dimensions.collapsed_dims, x.rank())?;
        let mut lengths = distinct_axes(&dimensions.offset_dims, updates.rank())?
            .into_iter()
            .map(|axis| updates.shape()[axis]);
        let size = |axis| if collapsed.contains(&axis) { Some(1) } else { lengths.next() };
        let sizes: Shape = (0..x.rank()).filter_map(size).collect();
        let Windows { positions, fitted } = dimensions.windows(x, indices, &sizes)?;
        ensure!(
            positions.shape()? == updates.shape(),
            Shape,
            "the updates must have shape {:?}",
            positions.shape()?
        );
        let values = fitted.if_else(updates, false).flatten(0, -1);
        Ok(x.flatten(0, -1).index_add(0, &positions.flatten(0, -1), &values).reshape(x.shape()))
    })
}

fn one_per_axis(x: Valid<'_>, what: &str, list: impl Ints) -> Result<List> {
    let list = list.to_list();
    ensure!(
        list.len() == x.rank(),
        Shape,
        "`{what}` needs {} entries, not {}",
        x.rank(),
        list.len()
    );
    Ok(list)
}
