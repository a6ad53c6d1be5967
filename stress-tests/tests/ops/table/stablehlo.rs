//! The structural ops of StableHLO, with references that follow its specification index by index.

use cantus::stablehlo::{self, Dimensions};

use crate::harness::*;

/// The dimension numbers of a gather or scatter, and its indices.
struct Windows {
    dimensions: Dimensions,
    sizes: Vec<usize>,
    /// The shape of the result, or of the updates.
    shape: Vec<usize>,
    /// For each of their elements, the unclamped start of its window and its offset in that.
    places: Vec<Vec<(i64, usize)>>,
}

impl Windows {
    fn draw(g: &mut Draw, operand: &[usize]) -> Self {
        let rank = operand.len();
        let (collapsed, count) =
            ((0..rank).filter(|_| g.int(0..=2) == 0).collect::<Vec<_>>(), g.int(1..=rank));
        let mapped = g.axes(count, rank).0;
        let sizes: Vec<usize> = (0..rank)
            .map(|axis| {
                if collapsed.contains(&axis) {
                    1
                } else {
                    g.int(1..=operand[axis]).max(operand[axis] / 2)
                }
            })
            .collect();
        let batch: Vec<usize> = (0..g.int(0..=2)).map(|_| g.len(2).min(3)).collect();
        let (vector_axis, is_implicit) = (g.int(0..=batch.len()), count == 1 && g.coin());
        let full = [&batch[..vector_axis], &[count], &batch[vector_axis..]].concat();
        let indices = g.integers(if is_implicit { &batch } else { &full }, -1, 3).reshaped(&full);

        let within: Vec<usize> = (0..rank).filter(|axis| !collapsed.contains(axis)).collect();
        let mut offsets = g.axes(within.len(), within.len() + batch.len()).0;
        offsets.sort_unstable();
        let mut shape = batch.clone();
        offsets.iter().zip(&within).for_each(|(&offset, &axis)| shape.insert(offset, sizes[axis]));
        let mut places = Vec::new();
        each(&shape, &mut |i| {
            let mut vector: Vec<usize> =
                (0..i.len()).filter(|axis| !offsets.contains(axis)).map(|axis| i[axis]).collect();
            vector.insert(vector_axis, 0);
            let mut place = vec![(0, 0); rank];
            for (element, &axis) in mapped.iter().enumerate() {
                place[axis].0 = indices.at(&replaced(&vector, vector_axis, element)).re() as i64;
            }
            offsets.iter().zip(&within).for_each(|(&offset, &axis)| place[axis].1 = i[offset]);
            places.push(place);
        });
        let dimensions = Dimensions::new(mapped).offset_dims(offsets).collapsed_dims(collapsed);
        let dimensions =
            dimensions.index_vector_dim(if is_implicit { batch.len() } else { vector_axis });
        Self { dimensions, sizes, shape, places }
    }
}

fn clamped(start: i64, size: usize, len: usize) -> usize {
    start.clamp(0, (len - size) as i64) as usize
}

/// The sizes of a window, and its clamped starts. The starts as given become an input.
fn window(g: &mut Draw, shape: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let sizes: Vec<usize> = shape.iter().map(|&len| g.int(len / 2..=len)).collect();
    let given = g.integers(&[shape.len()], -2, 5);
    let starts = (0..shape.len())
        .map(|axis| clamped(given.data[axis].re() as i64, sizes[axis], shape[axis]))
        .collect();
    (sizes, starts)
}

fn shifted(index: &[usize], starts: &[usize]) -> Vec<usize> {
    index.iter().zip(starts).map(|(i, start)| i + start).collect()
}

pub fn fill(table: &mut Table) {
    table.op("stablehlo::broadcast_in_dim", ANY, |g| {
        let shape = g.shape(0);
        let count = g.int(0..=shape.len());
        let axes = g.axes(count, shape.len()).0;
        let own: Vec<usize> =
            axes.iter().map(|&axis| if g.int(0..=3) == 0 { 1 } else { shape[axis] }).collect();
        let x = g.values(&own);
        let y = Grid::new(&shape, |i| x.at(&axes.iter().map(|&axis| i[axis]).collect::<Vec<_>>()));
        case(move |t| stablehlo::broadcast_in_dim(&t[0], &shape, &axes), y)
    });
    table.op("stablehlo::slice", ANY, |g| {
        let (mut y, mut lists) = (g.tensor(0), [const { Vec::new() }; 3]);
        for axis in 0..y.rank() {
            let (start, step) = (g.int(0..=y.shape[axis] / 2), g.int(1..=3));
            let limit = g.int(start..=y.shape[axis]).max(g.int(start..=y.shape[axis]));
            y = y.picked(axis, (start..limit).step_by(step).count(), |i| start + i * step);
            lists.iter_mut().zip([start, limit, step]).for_each(|(list, item)| list.push(item));
        }
        case(move |t| stablehlo::slice(&t[0], &lists[0], &lists[1], &lists[2]), y)
    });
    table.op("stablehlo::pad", NUMBER, |g| {
        let (mut y, mut lists) = (g.tensor(0), [const { Vec::new() }; 3]);
        for axis in 0..y.rank() {
            let (len, reach) = (y.shape[axis] as i64, if g.is_large() && axis > 0 { 0 } else { 2 });
            let (low, interior) = (g.signed(reach), g.int(0..=reach) as i64);
            let spread = len + (len - 1).max(0) * interior;
            let high = g.signed(reach).max(-spread - low);
            y = Grid::new(&replaced(&y.shape, axis, (low + spread + high) as usize), |i| {
                let position = i[axis] as i64 - low;
                let is_own = (0..spread).contains(&position) && position % (interior + 1) == 0;
                if is_own {
                    y.at(&replaced(i, axis, (position / (interior + 1)) as usize))
                } else {
                    num(7.0)
                }
            });
            lists.iter_mut().zip([low, high, interior]).for_each(|(list, item)| list.push(item));
        }
        case(move |t| stablehlo::pad(&t[0], 7, &lists[0], &lists[1], &lists[2]), y)
    });
    table.op("stablehlo::dynamic_slice", ANY, |g| {
        let x = g.tensor(0);
        let (sizes, starts) = window(g, &x.shape);
        let y = Grid::new(&sizes, |i| x.at(&shifted(i, &starts)));
        case(move |t| stablehlo::dynamic_slice(&t[0], &t[1], &sizes), y)
    });
    table.op("stablehlo::dynamic_update_slice", ANY, |g| {
        let mut y = g.tensor(0);
        let (sizes, starts) = window(g, &y.shape);
        let update = g.values(&sizes);
        each(&sizes, &mut |i| y.set(&shifted(i, &starts), update.at(i)));
        case(|t| stablehlo::dynamic_update_slice(&t[0], &t[2], &t[1]), y)
    });
    table.op("stablehlo::gather", ANY, |g| {
        let operand = g.filled_shape(1);
        let (x, Windows { dimensions, sizes, shape, places }) =
            (g.values(&operand), Windows::draw(g, &operand));
        let element = |place: &Vec<(i64, usize)>| {
            let position =
                |axis: usize| clamped(place[axis].0, sizes[axis], operand[axis]) + place[axis].1;
            x.at(&(0..operand.len()).map(position).collect::<Vec<_>>())
        };
        let y = Grid::of_data(&shape, places.iter().map(element).collect());
        case(move |t| stablehlo::gather(&t[0], &t[1], &dimensions, &sizes), y)
    });
    table.op("stablehlo::scatter_add", NUMBER, |g| {
        let operand = g.filled_shape(1);
        let (mut y, Windows { dimensions, sizes, shape, places }) =
            (g.values(&operand), Windows::draw(g, &operand));
        for (place, update) in places.iter().zip(g.values(&shape).data) {
            let fits = |axis: usize| {
                clamped(place[axis].0, sizes[axis], operand[axis]) as i64 == place[axis].0
            };
            if (0..operand.len()).all(fits) {
                y.add(
                    &place
                        .iter()
                        .map(|&(start, offset)| start as usize + offset)
                        .collect::<Vec<_>>(),
                    update,
                );
            }
        }
        case(move |t| stablehlo::scatter_add(&t[0], &t[1], &t[2], &dimensions), y)
    });
}
