//! One matrix of a batch: from its addresses to the routine, and the routine's temporary memory.

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance_mut;
use std::slice::from_raw_parts_mut;

use cantus_runtime::op::{Flaw, Linalg};
use cantus_runtime::{Allocator, Buffer, DType, Error, Result, c64, c128};
use faer::dyn_stack::{MemStack, StackReq};
use faer::{MatMut, MatRef, Par};

use crate::field::Field;
use crate::{eigen, exp, lu, qr, svd, triangular};

/// What is to be done with one matrix.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    /// The routine.
    pub routine: Linalg,
    /// That of the inputs.
    pub dtype: DType,
    /// The rows and columns of the last input. Neither is zero.
    pub size: [usize; 2],
    /// The shape of the batch, for errors.
    pub batch: &'a [usize],
    /// The matrix's row-major position in it.
    pub position: usize,
    /// More than one only inside [`with_all_threads`](crate::with_all_threads).
    pub threads: usize,
    /// For temporary memory.
    pub scratch: &'static Allocator,
}

/// Where the operands of one matrix start.
pub struct Operands {
    /// A copy of the last input, stored by columns, which may be overwritten. It is the first output if the
    /// routine [works there](Linalg::works_in_output).
    pub work: *mut u8,
    /// The first input, and the strides of its rows and columns.
    pub first: (*const u8, [isize; 2]),
    /// As many as the routine has.
    pub outputs: [*mut u8; 3],
}

impl Task<'_> {
    /// Runs the routine.
    ///
    /// # Safety
    /// The operands have the forms that [`Linalg`] states. All but `first` are the caller's alone.
    pub unsafe fn run(&self, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.dtype {
                DType::F32 => self.typed::<f32>(operands),
                DType::F64 => self.typed::<f64>(operands),
                DType::C64 => self.typed::<c64>(operands),
                _ => self.typed::<c128>(operands),
            }
        }
    }

    unsafe fn typed<T: Field>(&self, Operands { work, first, outputs }: &Operands) -> Result<()> {
        let ([m, n], [one, two, three]) = (self.size, *outputs);
        // SAFETY: the caller's promise. An output that is `work` is not borrowed again.
        unsafe {
            let work = from_raw_parts_mut(work.cast::<T>(), m * n);
            let matrix = |at: *mut u8, rows: usize, cols| {
                MatMut::from_raw_parts_mut(at.cast::<T>(), rows, cols, 1, rows as isize)
            };
            match self.routine {
                Linalg::Cholesky => triangular::cholesky(self, self.matrix(work)),
                Linalg::SolveTriangular { upper, unit } => {
                    let (at, [down, across]) = *first;
                    let a = MatRef::from_raw_parts(at.cast(), m, m, down, across);
                    triangular::solve(a, upper, unit, self.matrix(work), self.par());
                    Ok(())
                }
                Linalg::Lu { inverts } => {
                    let (order, sign) = (from_raw_parts_mut(two.cast(), m), &mut *three.cast());
                    lu::run(self, inverts, self.matrix(work), order, sign)
                }
                Linalg::Qr { full } => {
                    let inner = if full { m } else { m.min(n) };
                    qr::run(self, self.matrix(work), matrix(one, m, inner), matrix(two, inner, n))
                }
                Linalg::Eigh { vectors } => {
                    let values = from_raw_parts_mut(one.cast(), n);
                    eigen::hermitian(self, work, values, vectors.then(|| matrix(two, n, n)))
                }
                Linalg::Svd { vectors, full } => {
                    let both = || [matrix(two, m, if full { m } else { n }), matrix(three, n, n)];
                    svd::run(self, work, from_raw_parts_mut(one.cast(), n), vectors.then(both))
                }
                Linalg::Eig { vectors } => {
                    let vectors = vectors.then(|| from_raw_parts_mut(two.cast(), n * n));
                    eigen::general(self, work, from_raw_parts_mut(one.cast(), n), vectors)
                }
                Linalg::Exp => exp::run(self, work),
            }
        }
    }

    /// The elements of the last input as a matrix.
    pub(crate) fn matrix<'a, T>(&self, work: &'a mut [T]) -> MatMut<'a, T> {
        MatMut::from_column_major_slice_mut(work, self.size[0], self.size[1])
    }

    pub(crate) fn par(&self) -> Par {
        if self.threads > 1 { Par::rayon(self.threads) } else { Par::Seq }
    }

    pub(crate) fn flawed(&self, flaw: Flaw) -> Error {
        flaw.at(self.position, self.batch)
    }

    /// A matrix with arbitrary contents.
    pub(crate) fn temporary<T: Field>(&self, rows: usize, cols: usize) -> Result<Temporary<T>> {
        Temporary::new(rows, cols, self.scratch)
    }

    /// Gives `body` the workspace that it needs.
    pub(crate) fn with_stack<R>(
        &self,
        needed: StackReq,
        body: impl FnOnce(&mut MemStack) -> R,
    ) -> Result<R> {
        let mut bytes = Temporary::new(needed.unaligned_bytes_required(), 1, self.scratch)?;
        Ok(body(MemStack::new(bytes.elements())))
    }
}

/// Numbers in the device's memory, so that they count against its limit.
pub struct Temporary<T> {
    buffer: Buffer,
    rows: usize,
    cols: usize,
    element: PhantomData<T>,
}

impl<T> Temporary<T> {
    /// Any bytes must be a `T`.
    pub(crate) fn new(rows: usize, cols: usize, scratch: &'static Allocator) -> Result<Self> {
        let buffer = scratch.allocate(rows.saturating_mul(cols).saturating_mul(size_of::<T>()))?;
        Ok(Self { buffer, rows, cols, element: PhantomData })
    }

    pub fn elements(&mut self) -> &mut [T] {
        match self.rows * self.cols {
            0 => &mut [],
            // SAFETY: the buffer has that room, is aligned for any number, and is borrowed with `self`.
            len => unsafe {
                from_raw_parts_mut(with_exposed_provenance_mut(self.buffer.address()), len)
            },
        }
    }

    pub fn matrix(&mut self) -> MatMut<'_, T> {
        let (rows, cols) = (self.rows, self.cols);
        MatMut::from_column_major_slice_mut(self.elements(), rows, cols)
    }
}
