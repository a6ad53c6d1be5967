//! The ways in which cuDNN is given queries, keys and values: dense rows that are aligned and apart.

use cantus_runtime::{Allocator, Buffer, DType, Result, sort_by_key};

use crate::kernels::shared::strided::{PerAxis, Strided};
use crate::kernels::shared::walk::VECTOR_BYTES;
use crate::launcher::TensorLayout;

/// A kind of layout of `[batch, heads, positions, width]`, whatever the sizes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LayoutKind {
    /// The first three axes, from the one with the shortest stride.
    order: [usize; 3],
    has_gaps: bool,
}

impl LayoutKind {
    /// That of the outputs, and of copies.
    pub const BY_POSITION: Self = Self { order: [1, 2, 0], has_gaps: false };

    /// That of `x` with its strides, if cuDNN can read it where it lies.
    pub fn of(x: &Strided) -> Option<(Self, TensorLayout)> {
        let (shape, pack) = (shape_of(x), VECTOR_BYTES / x.size());
        let mut order = Self::BY_POSITION.order;
        // An axis of length one may count as any, so it keeps its usual place.
        let places = PerAxis::from_iter((0..3).filter(|&place| shape[order[place]] > 1));
        let mut axes = PerAxis::from_iter(places.iter().map(|&place| order[place]));
        sort_by_key(&mut axes, |&axis| x.steps[axis]);
        places.into_iter().zip(axes).for_each(|(place, axis)| order[place] = axis);

        let (mut strides, mut extent) = ([1; 4], shape[3]);
        for axis in order {
            let own = usize::try_from(x.steps[axis]).ok()? / x.size();
            strides[axis] = if shape[axis] == 1 { extent } else { own };
            if strides[axis] < extent || !strides[axis].is_multiple_of(pack) {
                return None;
            }
            extent = strides[axis] * shape[axis];
        }
        let fits = x.address.is_multiple_of(VECTOR_BYTES as u64) && extent <= i32::MAX as usize;
        fits.then_some((
            Self { order, has_gaps: extent > x.len() },
            TensorLayout { shape, strides, depth: None },
        ))
    }

    /// A temporary tensor of this kind, and the packed tensor that holds it and its gaps.
    pub fn temporary(
        self,
        shape: [usize; 4],
        dtype: DType,
        scratch: &'static Allocator,
    ) -> Result<([Strided; 2], Buffer)> {
        let [inner, middle, outer] = self.order;
        let gap = usize::from(self.has_gaps) * VECTOR_BYTES / dtype.size();
        let stored = [shape[outer], shape[middle], shape[inner], shape[3] + gap];
        let (whole, buffer) = Strided::temporary(&stored, dtype, scratch)?;
        let mut view = Strided { shape: shape[..].into(), ..whole.clone() };
        for (place, axis) in [outer, middle, inner].into_iter().enumerate() {
            view.steps[axis] = whole.steps[place];
        }
        Ok(([view, whole], buffer))
    }
}

pub fn shape_of(x: &Strided) -> [usize; 4] {
    std::array::from_fn(|axis| x.shape[axis])
}
