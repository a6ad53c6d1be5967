//! Where a tensor's elements lie in its buffer.
//!
//! A layout starts dense and changes only through [`View`](crate::View)s, so it always stays inside
//! the buffer. Strides count elements; they may be zero (broadcast) or negative (flipped), and mean
//! nothing on an axis of length one.

pub mod view;

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::{Result, bail, ensure, sort_by_key};

/// The lengths of a tensor's axes.
pub type Shape = SmallVec<[usize; 4]>;

/// The step between neighbours along each axis, in elements.
pub type Strides = SmallVec<[isize; 4]>;

/// The most axes of a tensor.
pub const MAX_RANK: usize = 64;

/// The most parts that an axis is cut into. A broadcast axis can be long enough for the handles of its
/// parts alone to fill the machine.
pub const MAX_PARTS: usize = 1 << 22;

/// The most elements of a tensor, so that its bytes fit an `isize` in any dtype.
pub const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

/// The element count of `shape`, if it is within the limits.
#[inline]
pub fn checked_len(shape: &[usize]) -> Result<usize> {
    let rank = shape.len();
    ensure!(rank <= MAX_RANK, Shape, "a tensor has at most {MAX_RANK} axes, not {rank}");
    // Empty axes count as one, so that the strides of an empty tensor cannot overflow either.
    match shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1))) {
        Some(count) if count <= MAX_ELEMENTS => Ok(if shape.contains(&0) { 0 } else { count }),
        _ => bail!(Shape, "shape {shape:?} is beyond the limit of {MAX_ELEMENTS} elements"),
    }
}

/// A shape, its strides, and the position of the first element.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) shape: Shape,
    pub(crate) strides: Strides,
    pub(crate) offset: usize,
}

// The derived form clones element by element, which shows in the cost of every op.
impl Clone for Layout {
    #[inline(always)]
    fn clone(&self) -> Self {
        let (shape, strides) = (copied(&self.shape), copied(&self.strides));
        Self { shape, strides, offset: self.offset }
    }
}

#[inline]
fn copied<T: Copy + Default>(items: &[T]) -> SmallVec<[T; 4]> {
    if items.len() > 4 {
        return SmallVec::from_slice(items);
    }
    let inline = std::array::from_fn(|i| items.get(i).copied().unwrap_or_default());
    SmallVec::from_buf_and_len(inline, items.len())
}

impl Layout {
    /// The row-major layout of `shape`.
    pub fn packed(shape: &[usize]) -> Result<Self> {
        checked_len(shape)?;
        let mut strides = match shape.len() {
            rank @ ..=4 => Strides::from_buf_and_len([0; 4], rank),
            rank => Strides::from_elem(0, rank),
        };
        let mut step = 1;
        for (stride, &len) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step *= len.max(1) as isize;
        }
        Ok(Self { shape: copied(shape), strides, offset: 0 })
    }

    /// The dense layout of `shape` whose axes lie in memory in `order`, outermost first.
    pub fn ordered(shape: &[usize], order: &[usize]) -> Result<Self> {
        let (mut layout, mut step) = (Self::packed(shape)?, 1);
        for &axis in order.iter().rev() {
            layout.strides[axis] = step;
            step *= shape[axis].max(1) as isize;
        }
        Ok(layout)
    }

    /// Its axes from the longest step to the shortest. Those of length one keep their places.
    pub fn order(&self) -> Shape {
        let axes = 0..self.shape.len();
        let mut long: Shape = axes.clone().filter(|&axis| self.shape[axis] > 1).collect();
        sort_by_key(&mut long, |&axis| Reverse(self.strides[axis].unsigned_abs()));
        let mut long = long.into_iter();
        axes.map(|axis| if self.shape[axis] > 1 { long.next().unwrap_or(axis) } else { axis })
            .collect()
    }

    /// The same elements with the axes in that [order](Self::order).
    pub(crate) fn in_memory_order(&self) -> Self {
        let order = self.order();
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        let strides = order.iter().map(|&axis| self.strides[axis]).collect();
        Self { shape, strides, offset: self.offset }
    }

    /// Its shape, with a length of one for each axis along which it repeats.
    pub fn distinct_shape(&self) -> impl Iterator<Item = usize> {
        let axes = self.shape.iter().zip(&self.strides);
        axes.map(|(&len, &stride)| if stride == 0 { len.min(1) } else { len })
    }

    /// The number of its elements, without those repeats.
    pub fn distinct_len(&self) -> usize {
        self.distinct_shape().product()
    }

    /// Whether it repeats elements along some axis.
    pub fn is_broadcast(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&len, &stride)| len > 1 && stride == 0)
    }

    /// The lengths of the axes.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The position of the element whose indices are all zero.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements follow each other in row-major order, from any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut step = 1;
        for (&len, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if len != 1 && stride != step {
                return self.is_empty();
            }
            step *= len as isize;
        }
        true
    }

    /// Whether it is contiguous from the start of the buffer.
    #[inline]
    pub fn is_packed(&self) -> bool {
        self.offset == 0 && self.is_contiguous()
    }
}
