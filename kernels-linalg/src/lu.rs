//! LU with partial pivoting, by halves, on `faer`'s products. Its own LU divides by a pivot of zero, which
//! would make NaN of a singular matrix's factors and determinant.

use std::hint::select_unpredictable;

use cantus_runtime::Result;
use cantus_runtime::op::Flaw;
use faer::linalg::matmul::matmul;
use faer::reborrow::*;
use faer::{Accum, MatMut, MatRef, Par};

use crate::field::{Field, column};
use crate::{Task, triangular};

/// The most columns that are eliminated one by one.
const PANEL: usize = 8;

/// The most pivots that are noted on the stack.
const FEW_PIVOTS: usize = 32;

pub fn run<T: Field>(
    task: &Task,
    inverts: bool,
    mut a: MatMut<'_, T>,
    order: &mut [i64],
    sign: &mut i64,
) -> Result<()> {
    let k = a.nrows().min(a.ncols());
    let (mut few, mut many) = ([0; FEW_PIVOTS], Vec::new());
    let pivots = few.get_mut(..k).unwrap_or_else(|| {
        many.resize(k, 0);
        &mut many
    });
    let (mut square, rest) = a.rb_mut().split_at_col_mut(k);
    factor(square.rb_mut(), pivots, task.par());
    if rest.ncols() > 0 {
        carry_over(square.rb(), pivots, rest, task.par());
    }
    if inverts && let Some(zero) = (0..k).find(|&j| a[(j, j)].size() == 0.0) {
        return Err(task.flawed(Flaw::Singular(zero + 1)));
    }
    (0..).zip(&mut *order).for_each(|(row, own)| *own = row);
    *sign = 1;
    for (row, &other) in pivots.iter().enumerate().filter(|&(row, &other)| row != other) {
        order.swap(row, other);
        *sign = -*sign;
    }
    Ok(())
}

/// Factorises a matrix with a column for each pivot. Row `i` was exchanged with row `pivots[i]`.
fn factor<T: Field>(a: MatMut<'_, T>, pivots: &mut [usize], par: Par) {
    if pivots.len() <= PANEL {
        return eliminate(a, pivots);
    }
    let half = (pivots.len() / 2).next_multiple_of(PANEL);
    let ((mut left, mut right), (first, second)) =
        (a.split_at_col_mut(half), pivots.split_at_mut(half));
    factor(left.rb_mut(), first, par);
    carry_over(left.rb(), first, right.rb_mut(), par);
    factor(right.get_mut(half.., ..), second, par);
    exchange_rows(left.get_mut(half.., ..), second, par);
    second.iter_mut().for_each(|row| *row += half);
}

/// Does to `right` what was done to the factorised columns `left`.
fn carry_over<T: Field>(left: MatRef<'_, T>, pivots: &[usize], mut right: MatMut<'_, T>, par: Par) {
    exchange_rows(right.rb_mut(), pivots, par);
    let (corner, below) = left.split_at_row(pivots.len());
    let (mut top, bottom) = right.split_at_row_mut(pivots.len());
    triangular::solve(corner, false, true, top.rb_mut(), par);
    matmul(bottom, Accum::Add, below, top.rb(), T::of_real(-1.0), par);
}

fn exchange_rows<T: Field>(mut a: MatMut<'_, T>, pivots: &[usize], par: Par) {
    /// The exchanges that repay a second thread.
    const MANY: usize = 1 << 12;
    if par.degree() > 1 && a.ncols() * pivots.len() >= MANY {
        let parts = a.par_col_partition_mut(par.degree());
        return spindle::for_each(par.degree(), parts, |part| {
            exchange_rows(part, pivots, Par::Seq)
        });
    }
    for j in 0..a.ncols() {
        let column = column(a.rb_mut(), j);
        pivots.iter().enumerate().for_each(|(row, &other)| column.swap(row, other));
    }
}

/// Brings each column up to date in turn, so that it is passed over while it is in the cache.
fn eliminate<T: Field>(mut a: MatMut<'_, T>, pivots: &mut [usize]) {
    for j in 0..pivots.len() {
        let (mut done, rest) = a.rb_mut().split_at_col_mut(j);
        let own = column(rest, 0);
        pivots[..j].iter().enumerate().for_each(|(row, &other)| own.swap(row, other));
        for k in 0..j {
            let (known, factors) = (own[k], &column(done.rb_mut(), k)[k + 1..]);
            own[k + 1..].iter_mut().zip(factors).for_each(|(x, &factor)| *x -= factor * known);
        }
        let (mut best, mut largest) = (j, own[j].size());
        for (row, x) in own.iter().enumerate().skip(j + 1) {
            // In a long column a new leader is rare, and a branch is quicker.
            if own.len() <= PANEL {
                (best, largest) =
                    select_unpredictable(x.size() > largest, (row, x.size()), (best, largest));
            } else if x.size() > largest {
                std::hint::cold_path();
                (best, largest) = (row, x.size());
            }
        }
        pivots[j] = best;
        own.swap(j, best);
        (0..j).for_each(|k| column(done.rb_mut(), k).swap(j, best));
        if largest != 0.0 {
            let pivot = own[j];
            own[j + 1..].iter_mut().for_each(|x| *x = x.over(pivot));
        }
    }
}
