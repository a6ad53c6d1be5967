//! The product of the elements of each row that an index sends to one place.

use cantus_runtime::{Allocator, Result};

use super::real::Real;
use super::row::Rows;
use crate::gather::check_indices;
use crate::parallel;
use crate::scratch::Scratch;
use crate::strided::Strided;

const COST: usize = 4;

pub fn forward<T: Real>(axis: usize, inputs: &[Strided], y: Strided) -> Result<()> {
    let (x, index, y) = (Rows::<T>::of(inputs[0]), Rows::<i64>::of(inputs[1]), Rows::<T>::of(y));
    check_indices(inputs[1], axis, y.len)?;
    parallel::split(x.count, x.len * COST + y.len, 1, &|rows| {
        for row in rows {
            // SAFETY: inputs are only read, and ranges of rows are disjoint.
            let (x, index, y) = unsafe { (x.get(row), index.get(row), y.get_mut(row)) };
            y.fill(T::ONE);
            for (&x, &place) in x.iter().zip(index) {
                y[place as usize] = y[place as usize] * x;
            }
        }
    });
    Ok(())
}

/// The gradient of an element is the product of those before it in its place, of those after it, and of `dy`.
pub fn backward<T: Real>(
    axis: usize,
    inputs: &[Strided],
    dx: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    let ([x, dy, dx], index) =
        ([inputs[0], inputs[2], dx].map(Rows::<T>::of), Rows::<i64>::of(inputs[1]));
    check_indices(inputs[1], axis, dy.len)?;
    parallel::try_split(x.count, 2 * (x.len * COST + dy.len), 1, &|rows| {
        let memory = Scratch::new(dy.len, size_of::<T>(), scratch)?;
        // SAFETY: the block is ours, and any bytes make a float.
        let products = unsafe { memory.at().slice_mut::<T>(dy.len) };
        for row in rows {
            // SAFETY: inputs are only read, and ranges of rows are disjoint.
            let (x, index, dy, dx) =
                unsafe { (x.get(row), index.get(row), dy.get(row), dx.get_mut(row)) };
            products.fill(T::ONE);
            for ((&x, &place), dx) in x.iter().zip(index).zip(&mut *dx) {
                *dx = products[place as usize];
                products[place as usize] = *dx * x;
            }
            products.copy_from_slice(dy);
            for ((&x, &place), dx) in x.iter().zip(index).zip(dx).rev() {
                let later = products[place as usize];
                (*dx, products[place as usize]) = (*dx * later, later * x);
            }
        }
        Ok(())
    })
}
