//! Runs a routine for `c64` in `c128`, which spares the build a fourth copy of each.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use cantus_runtime::op::Linalg;
use cantus_runtime::{DType, Result, c64, c128};

use crate::field::Field;
use crate::{Operands, Task};

/// How many real numbers each output has, or none if it is `work`, absent, or of integers.
fn reals_of_outputs(task: &Task) -> [usize; 3] {
    let [m, n] = task.size;
    let wanted = |vectors: bool, elements: usize| 2 * usize::from(vectors) * elements;
    match task.routine {
        Linalg::Qr { full } => {
            let inner = if full { m } else { m.min(n) };
            [2 * m * inner, 2 * inner * n, 0]
        }
        Linalg::Eigh { vectors } => [n, wanted(vectors, n * n), 0],
        Linalg::Eig { vectors } => [2 * n, wanted(vectors, n * n), 0],
        Linalg::Svd { vectors, full } => {
            [n, wanted(vectors, m * if full { m } else { n }), wanted(vectors, n * n)]
        }
        Linalg::Cholesky | Linalg::SolveTriangular { .. } | Linalg::Lu { .. } | Linalg::Exp => {
            [0; 3]
        }
    }
}

/// # Safety
/// That of [`Task::run`].
pub unsafe fn run(task: &Task, narrow: &Operands) -> Result<()> {
    let ([m, n], reals) = (task.size, reals_of_outputs(task));
    let side = if matches!(task.routine, Linalg::SolveTriangular { .. }) { m } else { 0 };
    let mut triangle = task.temporary::<c128>(side, side)?;
    let (start, [down, across]) = narrow.first;
    for (at, wide) in triangle.elements().iter_mut().enumerate() {
        let offset = (at % side) as isize * down + (at / side) as isize * across;
        // SAFETY: the element is in the first input.
        *wide = unsafe { start.cast::<c64>().offset(offset).read() }.wide();
    }
    let mut room = task.temporary::<f64>(2 * m * n + reals.iter().sum::<usize>(), 1)?;
    let (work, mut rest) = room.elements().split_at_mut(2 * m * n);
    // SAFETY: the caller's promise.
    let given = unsafe { from_raw_parts(narrow.work.cast::<f32>(), work.len()) };
    work.iter_mut().zip(given).for_each(|(wide, &x)| *wide = x.into());
    let mut results = reals.map(|len| rest.split_off_mut(..len).expect("there is room for all"));
    let wide = Operands {
        work: work.as_mut_ptr().cast(),
        first: (triangle.elements().as_ptr().cast(), [1, side as isize]),
        outputs: [0, 1, 2].map(|at| match &mut results[at] {
            [] => narrow.outputs[at],
            result => result.as_mut_ptr().cast(),
        }),
    };
    // SAFETY: these have the forms of the caller's operands.
    unsafe { Task { dtype: DType::C128, ..*task }.run(&wide) }?;
    if task.routine.works_in_output() {
        results[0] = work;
    }
    for (result, output) in results.into_iter().zip(narrow.outputs).filter(|own| !own.0.is_empty())
    {
        // SAFETY: the caller's promise.
        let output = unsafe { from_raw_parts_mut(output.cast::<f32>(), result.len()) };
        output.iter_mut().zip(result).for_each(|(y, wide)| *y = *wide as f32);
    }
    Ok(())
}
