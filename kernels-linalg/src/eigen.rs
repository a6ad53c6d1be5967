//! Eigenvalues and eigenvectors.

use cantus_runtime::op::Flaw;
use cantus_runtime::{Result, c128};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::matmul::matmul;
use faer::reborrow::*;
use faer::{Accum, MatMut, MatRef};

use crate::field::{Field, normalize};
use crate::{Task, schur};

fn wanted(vectors: bool) -> ComputeEigenvectors {
    if vectors { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No }
}

pub fn hermitian<T: Field>(
    task: &Task,
    a: &mut [T],
    values: &mut [T::Part],
    vectors: Option<MatMut<'_, T>>,
) -> Result<()> {
    let (n, par) = (values.len(), task.par());
    for (j, column) in a.chunks_exact_mut(n).enumerate() {
        column[..j].fill(T::of_real(0.0));
        column[j] = T::of_real(column[j].wide().re);
    }
    let scale = normalize(a).ok_or_else(|| task.flawed(Flaw::NotFinite))?;
    let (a, mut found) = (task.matrix(a), task.temporary::<T>(n, 1)?);
    let needed =
        evd::self_adjoint_evd_scratch::<T>(n, wanted(vectors.is_some()), par, Default::default());
    task.with_stack(needed, |stack| {
        let found = found.matrix().col_mut(0).as_diagonal_mut();
        evd::self_adjoint_evd(a.rb(), found, vectors, par, stack, Default::default())
    })?
    .map_err(|_| task.flawed(Flaw::NoConvergence))?;
    for (value, found) in values.iter_mut().zip(found.elements()) {
        *value = Field::of_real(found.wide().re * scale);
    }
    Ok(())
}

/// It computes in double precision, which spares the build two copies of a long routine.
pub fn general<T: Field>(
    task: &Task,
    a: &mut [T],
    values: &mut [T::Pair],
    vectors: Option<&mut [T::Pair]>,
) -> Result<()> {
    let n = values.len();
    let (mut wide, mut own) = (task.temporary::<c128>(n, n)?, task.temporary::<c128>(n, n)?);
    let mut found = task.temporary::<c128>(n, 1)?;
    wide.elements().iter_mut().zip(a).for_each(|(wide, x)| *wide = x.wide());
    let scale = normalize(wide.elements()).ok_or_else(|| task.flawed(Flaw::NotFinite))?;
    own.elements().copy_from_slice(wide.elements());
    let solve = if T::IS_REAL { of_real } else { of_complex };
    let has_converged = solve(task, own.matrix(), found.elements(), vectors.is_some())?;
    let pairs = vectors.is_some().then(|| own.matrix());
    if !has_converged || !are_right(task, wide.matrix().rb(), found.elements(), pairs.rb())? {
        schur::eigenpairs(wide.elements(), found.elements(), own.elements())
            .ok_or_else(|| task.flawed(Flaw::NoConvergence))?;
    }
    values.iter_mut().zip(found.elements()).for_each(|(value, z)| *value = Field::of(*z * scale));
    let columns = vectors.into_iter().flat_map(|all| all.chunks_exact_mut(n));
    for (vector, found) in columns.zip(own.elements().chunks_exact(n)) {
        // As in LAPACK, the length is one and the largest element is real.
        let peak = found.iter().copied().max_by(|a, b| a.norm().total_cmp(&b.norm()));
        let peak = peak.unwrap_or_default();
        let length = found.iter().map(|z| (z / peak.norm()).norm_sqr()).sum::<f64>().sqrt();
        let turn = peak.conj() / peak.norm() / length;
        vector.iter_mut().zip(found).for_each(|(x, z)| *x = Field::of(z / peak.norm() * turn));
    }
    Ok(())
}

/// Whether the squares of the values add up to the trace of `a²`, and `a` only stretches each vector.
fn are_right(
    task: &Task,
    a: MatRef<'_, c128>,
    values: &[c128],
    vectors: Option<MatRef<'_, c128>>,
) -> Result<bool> {
    let (n, size) = (values.len(), a.norm_l2());
    let tolerance = 64.0 * f64::EPSILON * size;
    let trace: c128 = (0..n).map(|j| (0..n).map(|i| a[(i, j)] * a[(j, i)]).sum::<c128>()).sum();
    let squares: c128 = values.iter().map(|z| z * z).sum();
    let has_trace = (squares - trace).norm() <= tolerance * size * (n as f64).sqrt();
    let Some(vectors) = vectors else { return Ok(has_trace) };
    let mut images = task.temporary::<c128>(n, n)?;
    matmul(images.matrix(), Accum::Replace, a, vectors, c128::ONE, task.par());
    let is_stretched = |(j, image): (usize, &[c128])| {
        let (vector, length) = (vectors.col(j), vectors.col(j).norm_l2());
        image
            .iter()
            .zip(vector.iter())
            .all(|(y, x)| (y - x * values[j]).norm() / length <= tolerance)
    };
    Ok(has_trace && images.elements().chunks_exact(n).enumerate().all(is_stretched))
}

/// Overwrites `a` with its eigenvectors, if those are wanted, and tells whether `faer` claims to have converged. That
/// leaves a value that it does not find as it was, and so it stays NaN.
fn of_complex(
    task: &Task,
    mut a: MatMut<'_, c128>,
    values: &mut [c128],
    vectors: bool,
) -> Result<bool> {
    let (n, par) = (values.len(), task.par());
    let mut found = vectors.then(|| task.temporary(n, n)).transpose()?;
    values.fill(f64::NAN.into());
    let needed =
        evd::evd_scratch::<c128>(n, wanted(false), wanted(vectors), par, Default::default());
    let outcome = task.with_stack(needed, |stack| {
        let values = faer::ColMut::from_slice_mut(values).as_diagonal_mut();
        let right = found.as_mut().map(|found| found.matrix());
        evd::evd_cplx(a.rb(), values, None, right, par, stack, Default::default())
    })?;
    found.iter_mut().for_each(|found| a.copy_from(found.matrix()));
    Ok(outcome.is_ok())
}

/// The same for a real matrix, whose complex results come in exact conjugate pairs.
fn of_real(
    task: &Task,
    mut a: MatMut<'_, c128>,
    values: &mut [c128],
    vectors: bool,
) -> Result<bool> {
    let (n, par) = (values.len(), task.par());
    let (mut real, mut parts) = (task.temporary::<f64>(n, n)?, task.temporary::<f64>(n, 2)?);
    real.elements().iter_mut().enumerate().for_each(|(at, x)| *x = a[(at % n, at / n)].re);
    let mut found = vectors.then(|| task.temporary::<f64>(n, n)).transpose()?;
    parts.elements().fill(f64::NAN);
    let needed =
        evd::evd_scratch::<f64>(n, wanted(false), wanted(vectors), par, Default::default());
    let outcome = task.with_stack(needed, |stack| {
        let (re, im) = parts.matrix().two_cols_mut(0, 1);
        let (re, im) = (re.as_diagonal_mut(), im.as_diagonal_mut());
        let right = found.as_mut().map(|found| found.matrix());
        evd::evd_real(real.matrix().rb(), re, im, None, right, par, stack, Default::default())
    })?;
    let (parts, found) = (parts.matrix(), found.as_mut().map(|found| found.matrix()));
    let mut j = 0;
    while j < n {
        // A pair's two columns hold the real and the imaginary part of its first vector.
        let is_pair = parts[(j, 1)].abs() > 0.0 && j + 1 < n;
        values[j] = c128::new(parts[(j, 0)], parts[(j, 1)]);
        for (i, found) in found.iter().flat_map(|found| (0..n).map(move |i| (i, found))) {
            a[(i, j)] = c128::new(found[(i, j)], if is_pair { found[(i, j + 1)] } else { 0.0 });
        }
        if is_pair {
            values[j + 1] = values[j].conj();
            (0..n).for_each(|i| a[(i, j + 1)] = a[(i, j)].conj());
        }
        j += 1 + usize::from(is_pair);
    }
    Ok(outcome.is_ok())
}
