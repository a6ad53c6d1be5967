//! The axes that several tensors share, merged where all of them allow it.
//!
//! A "tensor" may be any quantity that is linear in the indices, such as a coordinate in a plane.

use smallvec::SmallVec;

use super::strided::Strided;

/// The most bytes that a thread moves in one instruction.
pub const VECTOR_BYTES: usize = 16;

type Steps = SmallVec<[isize; 12]>;

#[derive(Clone)]
pub struct Axis {
    pub len: usize,
    /// One for each tensor.
    pub steps: Steps,
}

impl Axis {
    pub fn new(len: usize, steps: &[isize]) -> Self {
        Self { len, steps: Steps::from_slice(steps) }
    }

    /// Axis `axis` of tensors of one shape.
    pub fn of(tensors: &[&Strided], axis: usize) -> Self {
        let steps = tensors.iter().map(|tensor| tensor.steps[axis]).collect();
        Self { len: tensors[0].shape[axis], steps }
    }

    fn continues(&self, inner: &Self) -> bool {
        let follows =
            |(&own, &step): (&isize, &isize)| step.checked_mul(inner.len as isize) == Some(own);
        self.steps.iter().zip(&inner.steps).all(follows)
    }
}

#[derive(Clone)]
pub struct Walk {
    /// Innermost first. There is at least one, and only a sole axis has length one.
    pub axes: SmallVec<[Axis; 5]>,
}

impl Walk {
    /// Row-major order over `axes`, outermost first, each with a step for this many tensors.
    pub fn new(tensors: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut merged = SmallVec::<[Axis; 5]>::new();
        for axis in axes.into_iter().filter(|axis| axis.len != 1) {
            match merged.last_mut() {
                Some(outer) if outer.continues(&axis) => {
                    *outer = Axis { len: outer.len * axis.len, ..axis };
                }
                _ => merged.push(axis),
            }
        }
        if merged.is_empty() {
            merged.push(Axis { len: 1, steps: Steps::from_elem(0, tensors) });
        }
        merged.reverse();
        Self { axes: merged }
    }

    /// Over the axes that `chosen` accepts, of tensors that agree on their lengths.
    pub fn over(tensors: &[&Strided], chosen: impl Fn(usize) -> bool) -> Self {
        Self::over_chosen(tensors, &chosen)
    }

    fn over_chosen(tensors: &[&Strided], chosen: &dyn Fn(usize) -> bool) -> Self {
        let axes = (0..tensors[0].shape.len()).filter(|&axis| chosen(axis));
        Self::new(tensors.len(), axes.map(|axis| Axis::of(tensors, axis)))
    }

    /// Over all axes of tensors of one shape.
    pub fn over_all(tensors: &[Strided]) -> Self {
        Self::over(&SmallVec::<[_; 12]>::from_iter(tensors), |_| true)
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    pub fn inner(&self) -> &Axis {
        &self.axes[0]
    }

    /// Whether the rows of `tensor`, number `i` of the walk, are dense and start at multiples of
    /// `bytes`.
    pub fn has_aligned_rows(&self, i: usize, tensor: &Strided, bytes: usize) -> bool {
        self.inner().steps[i] == tensor.size() as isize
            && tensor.address.is_multiple_of(bytes as u64)
            && self.axes[1..].iter().all(|axis| axis.steps[i] % bytes as isize == 0)
    }

    /// Makes each position stand for `width` neighbours of a row, whose length it must divide.
    pub fn bundle(&mut self, width: usize) {
        let inner = &mut self.axes[0];
        inner.len /= width;
        inner.steps.iter_mut().for_each(|step| *step *= width as isize);
    }

    /// Bundles as many elements of `size` bytes as fit one instruction and `allows`, which is given
    /// a number of bytes. Returns the bytes of a bundle.
    pub fn bundle_bytes(&mut self, size: usize, allows: impl Fn(&Self, usize) -> bool) -> usize {
        let fits = |&bytes: &usize| {
            bytes > size && self.inner().len.is_multiple_of(bytes / size) && allows(self, bytes)
        };
        let bytes = [VECTOR_BYTES, 8, 4, 2].into_iter().find(fits).unwrap_or(size);
        self.bundle(bytes / size);
        bytes
    }
}
