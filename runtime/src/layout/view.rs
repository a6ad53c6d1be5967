//! The ways to look at a buffer differently without touching it.

use smallvec::SmallVec;

use crate::{Layout, Result, Shape, Strides, checked_len, ensure, sort_by_key};

/// Evenly spaced positions along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first position.
    pub start: usize,
    /// How many there are.
    pub len: usize,
    /// The distance to the next; never zero.
    pub step: isize,
}

impl Span {
    /// `len` neighbours from `start` on.
    pub fn run(start: usize, len: usize) -> Self {
        Self { start, len, step: 1 }
    }

    /// A whole axis of length `len`, backwards.
    pub fn reversed(len: usize) -> Self {
        Self { start: len.saturating_sub(1), len, step: -1 }
    }

    fn fits(self, axis_len: usize) -> bool {
        let last = self.start as i128 + (self.len as i128 - 1) * self.step as i128;
        let inside = self.start < axis_len && (0..axis_len as i128).contains(&last);
        self.step != 0 && (self.len == 0 || inside)
    }
}

/// A change of layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum View {
    /// The same elements in row-major order, in a new shape.
    Reshape(Shape),
    /// Axis `i` of the result is axis `order[i]` of the input.
    Permute(Shape),
    /// Stretches axes of length one to this shape, which has the input's rank.
    Broadcast(Shape),
    /// Keeps one span of each axis.
    Slice(SmallVec<[Span; 3]>),
    /// Replaces the last two axes, of equal length, by their diagonal.
    Diagonal,
}

impl View {
    /// Keeps `span` of one axis of `shape`, and all of the others.
    pub fn along(shape: &[usize], axis: usize, span: Span) -> Self {
        let span_of = |(i, &len)| if i == axis { span } else { Span::run(0, len) };
        Self::Slice(shape.iter().enumerate().map(span_of).collect())
    }

    /// Whether `windows` plainly share no element: there is only one, or they are slices that lie side
    /// by side along an axis.
    pub fn are_apart(windows: &[Self]) -> bool {
        let [Self::Slice(first), Self::Slice(second), ..] = windows else {
            return windows.len() < 2;
        };
        let Some(axis) = first.iter().zip(second).position(|(a, b)| a != b) else { return false };
        let run = |window: &Self| match window {
            Self::Slice(spans) => spans.get(axis).filter(|span| span.step == 1).copied(),
            _ => None,
        };
        windows.iter().map(run).collect::<Option<Vec<_>>>().is_some_and(|mut runs| {
            sort_by_key(&mut runs, |run| run.start);
            runs.windows(2).all(|pair| pair[0].start + pair[0].len <= pair[1].start)
        })
    }

    /// The new layout, or `None` for a reshape that strides cannot express.
    pub fn apply(&self, from: &Layout) -> Result<Option<Layout>> {
        let (shape, rank) = (from.shape(), from.shape.len());
        let mut to = from.clone();
        match self {
            Self::Reshape(target) => {
                let same = checked_len(target)? == from.len();
                ensure!(same, Shape, "cannot reshape {shape:?} to {target:?}: the sizes differ");
                return reshaped(from, target);
            }
            Self::Permute(order) => {
                let valid = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                ensure!(valid, Shape, "{order:?} is not an order of {rank} axes");
                to.shape = order.iter().map(|&axis| shape[axis]).collect();
                to.strides = order.iter().map(|&axis| from.strides[axis]).collect();
            }
            Self::Broadcast(target) => {
                checked_len(target)?;
                let valid = target.len() == rank
                    && shape.iter().zip(target).all(|(&len, &wanted)| len == wanted || len == 1);
                ensure!(valid, Shape, "cannot broadcast {shape:?} to {target:?}");
                for axis in (0..rank).filter(|&axis| shape[axis] != target[axis]) {
                    (to.shape[axis], to.strides[axis]) = (target[axis], 0);
                }
            }
            Self::Slice(spans) => {
                let valid = spans.len() == rank
                    && spans.iter().zip(shape).all(|(span, &len)| span.fits(len));
                ensure!(valid, Index, "the slice {spans:?} does not fit shape {shape:?}");
                for (axis, span) in spans.iter().enumerate() {
                    to.shape[axis] = span.len;
                    if span.len > 0 {
                        let skipped = span.start as isize * from.strides[axis];
                        to.offset = to.offset.wrapping_add_signed(skipped);
                    }
                    if span.len > 1 {
                        to.strides[axis] *= span.step;
                    }
                }
            }
            Self::Diagonal => {
                let square = rank >= 2 && shape[rank - 1] == shape[rank - 2];
                ensure!(square, Shape, "the last two axes of {shape:?} are not square");
                if shape[rank - 1] > 1 {
                    to.strides[rank - 2] += from.strides[rank - 1];
                }
                to.shape.pop();
                to.strides.pop();
            }
        }
        Ok(Some(if to.is_empty() { Layout::packed(&to.shape)? } else { to }))
    }
}

/// Deals the target's axes, from the last, into the runs of evenly spaced elements of `from`.
fn reshaped(from: &Layout, target: &[usize]) -> Result<Option<Layout>> {
    if from.is_contiguous() {
        return Ok(Some(Layout { offset: from.offset, ..Layout::packed(target)? }));
    }
    let axes = from.shape.iter().copied().zip(from.strides.iter().copied());
    let mut axes = axes.filter(|&(len, _)| len != 1).rev();
    let mut strides = Strides::from_elem(0, target.len());
    // What is left of the current run: its length and its step.
    let (mut left, mut step) = (1, 1);
    for (stride, &len) in strides.iter_mut().zip(target).rev() {
        while left % len != 0 {
            match axes.next() {
                Some(axis) if left == 1 => (left, step) = axis,
                Some((more, outer)) if outer == step * left as isize => left *= more,
                _ => return Ok(None),
            }
        }
        *stride = step;
        left /= len;
        step *= len as isize;
    }
    Ok(Some(Layout { shape: target.into(), strides, offset: from.offset }))
}
