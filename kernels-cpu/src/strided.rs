//! How kernels refer to memory.
//!
//! Inputs may alias a donated output, and threads write interleaved parts of one buffer, so kernels
//! hold raw addresses and make slices only of what they have to themselves. A `bool` is always handled
//! as a `u8`, since a fresh output holds arbitrary bytes.

use std::ops::Range;

use cantus_runtime::{DType, Element, Layout, Scalar, Shape, TensorRef, sort_by_key, with_element};
use smallvec::SmallVec;

use crate::walk::{Axis, Walk};

/// An address that threads may share. Distances from it count bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ptr(*mut u8);

// SAFETY: it is only an address. Every access is `unsafe`, and answers for races itself.
unsafe impl Send for Ptr {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ptr {}

impl Ptr {
    pub const NULL: Self = Self(std::ptr::null_mut());

    #[inline(always)]
    pub fn new<T>(pointer: *const T) -> Self {
        Self(pointer.cast_mut().cast())
    }

    #[inline(always)]
    pub fn exposed(address: usize) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(address))
    }

    #[inline(always)]
    pub fn step(self, bytes: isize) -> Self {
        Self(self.0.wrapping_offset(bytes))
    }

    #[inline(always)]
    pub fn skip(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// The address `count` steps of `bytes` further on.
    #[inline(always)]
    pub fn nth(self, count: usize, bytes: isize) -> Self {
        self.step((count as isize).wrapping_mul(bytes))
    }

    #[inline(always)]
    pub fn cast<T>(self) -> *mut T {
        self.0.cast()
    }

    /// # Safety
    /// A valid `T` lies here, and nobody is writing it.
    #[inline(always)]
    pub unsafe fn read<T: Copy>(self) -> T {
        // SAFETY: the caller's promise.
        unsafe { *self.cast() }
    }

    /// # Safety
    /// There is room for a `T` here that nobody else is using.
    #[inline(always)]
    pub unsafe fn write<T: Copy>(self, value: T) {
        // SAFETY: the caller's promise.
        unsafe { *self.cast() = value }
    }

    /// # Safety
    /// As for [`read`](Self::read), for `len` elements and for as long as the slice is used.
    #[inline(always)]
    pub unsafe fn slice<'a, T>(self, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.cast(), len) }
    }

    /// # Safety
    /// As for [`write`](Self::write), for `len` elements and for as long as the slice is used.
    #[inline(always)]
    pub unsafe fn slice_mut<'a, T>(self, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.cast(), len) }
    }

    /// # Safety
    /// `source` can be read and `self` written for `bytes` bytes, and the two do not overlap.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Self, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.copy_from_nonoverlapping(source.0, bytes) }
    }
}

/// A tensor in host memory. Whoever makes one ensures that all it reaches is live for `'a`, and that
/// a tensor passed as an output is the kernel's alone and reaches no element twice.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    /// The element whose indices are all zero.
    pub at: Ptr,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// In elements.
    pub strides: &'a [isize],
}

impl<'a> Strided<'a> {
    #[inline]
    pub fn of(operand: &TensorRef<'a>) -> Self {
        Self::within(Ptr::exposed(operand.address()), operand.layout(), operand.dtype())
    }

    /// What `layout` reaches in the buffer that begins at `start`.
    #[inline]
    pub fn within(start: Ptr, layout: &'a Layout, dtype: DType) -> Self {
        let at = start.skip(layout.offset() * dtype.size());
        Self { at, dtype, shape: layout.shape(), strides: layout.strides() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of one element.
    #[inline]
    pub fn size(&self) -> usize {
        self.dtype.size()
    }

    /// The bytes between neighbours along `axis`.
    #[inline]
    pub fn step(&self, axis: usize) -> isize {
        self.strides[axis].wrapping_mul(self.size() as isize)
    }

    /// Whether every position shows the same element.
    pub fn is_uniform(&self) -> bool {
        self.shape.iter().zip(self.strides).all(|(&len, &stride)| len == 1 || stride == 0)
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let mut next = 1;
        self.shape.iter().zip(self.strides).rev().all(|(&len, &stride)| {
            let fits = len == 1 || stride == next;
            next *= len as isize;
            fits
        })
    }

    /// Its axes in the order in which they lie in memory, outermost first.
    pub fn order(&self) -> Shape {
        let mut order: Shape = (0..self.shape.len()).collect();
        sort_by_key(&mut order, |&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    pub fn owned(&self) -> Restrided {
        let Self { at, dtype, shape, strides } = *self;
        Restrided {
            at,
            dtype,
            shape: SmallVec::from_slice(shape),
            strides: SmallVec::from_slice(strides),
        }
    }

    /// The positions `range` of `axis`.
    pub fn narrowed(&self, axis: usize, range: Range<usize>) -> Restrided {
        let mut part = self.owned();
        (part.at, part.shape[axis]) = (self.at.nth(range.start, self.step(axis)), range.len());
        part
    }

    pub fn permuted(&self, order: &[usize]) -> Restrided {
        let axes = order.iter().map(|&axis| (self.shape[axis], self.strides[axis]));
        Restrided::new(self.at, self.dtype, axes)
    }
}

/// A [`Strided`] that owns its shape and strides.
pub struct Restrided {
    at: Ptr,
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
    strides: SmallVec<[isize; 6]>,
}

impl Restrided {
    /// Each of the `axes` is a length and a stride.
    pub fn new(at: Ptr, dtype: DType, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self { at, dtype, shape, strides }
    }

    /// Dense rows that follow each other.
    pub fn matrix(at: Ptr, dtype: DType, rows: usize, cols: usize) -> Self {
        Self::new(at, dtype, [(rows, cols as isize), (cols, 1)])
    }

    pub fn strided(&self) -> Strided<'_> {
        Strided { at: self.at, dtype: self.dtype, shape: &self.shape, strides: &self.strides }
    }
}

#[inline]
pub fn all_strided<'a>(operands: &[TensorRef<'a>]) -> SmallVec<[Strided<'a>; 6]> {
    let mut all = SmallVec::new();
    operands.iter().for_each(|operand| all.push(Strided::of(operand)));
    all
}

/// The axes of the first of `tensors`, with the steps of them all.
pub fn axes_of<const N: usize>(tensors: [Strided<'_>; N]) -> impl Iterator<Item = Axis<N>> {
    let axis = move |(i, &len)| Axis { len, steps: tensors.map(|tensor| tensor.step(i)) };
    tensors[0].shape.iter().enumerate().map(axis)
}

/// One axis of `tensors`, and a walk over the starts of the lanes that run along it.
pub fn split_off<const N: usize>(tensors: [Strided; N], axis: usize) -> (Axis<N>, Walk<N>) {
    let along =
        Axis { len: tensors[0].shape[axis], steps: tensors.map(|tensor| tensor.step(axis)) };
    let others = axes_of(tensors).enumerate().filter(|&(i, _)| i != axis);
    (along, Walk::new(others.map(|(_, axis)| axis)))
}

/// Room for one element of any dtype.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct Word([u8; 16]);

impl Word {
    #[inline]
    pub fn new(value: Scalar, dtype: DType) -> Self {
        with_element!(dtype, T => Self::from_bytes(bytemuck::bytes_of(&T::from_scalar(value))))
    }

    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut word = Self::default();
        word.0[..bytes.len()].copy_from_slice(bytes);
        word
    }

    /// Its address, for reading.
    #[inline]
    pub fn source(&self) -> Ptr {
        Ptr::new(self)
    }

    /// Its address, for writing.
    #[inline]
    pub fn target(&mut self) -> Ptr {
        Ptr::new(std::ptr::from_mut(self))
    }
}

/// The bytes of an element, moved without being looked at. A complex number is aligned only like its
/// parts, so this asks for no alignment.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Bits<T: Copy>(T);

/// Evaluates `$body` with `$T` as the [`Bits`] of elements of `$size` bytes.
macro_rules! with_bits {
    ($size:expr, $T:ident => $body:expr) => {
        $crate::strided::with_bits!(@arms $size, $T, $body, 1 u8, 2 u16, 4 u32, 8 u64, 16 u128)
    };
    (@arms $size:expr, $T:ident, $body:expr, $($bytes:literal $type:ty),*) => {
        match $size {
            $($bytes => { type $T = $crate::strided::Bits<$type>; $body })*
            size => unreachable!("no dtype has {size} bytes"),
        }
    };
}

pub(crate) use with_bits;
