//! Sums, extremes and scans.

use cantus_autograd::Value;
use cantus_runtime::op::{Reduction, Scan};
use cantus_runtime::{Op, Shape, ensure};

use super::precision::precise;
use super::{Valid, composed, primitive, several};
use crate::args::{Axes, AxisSet, Int, Ints, keep, sizes_of};
use crate::{DType, Result, Tensor};

/// The axes of one reduction, checked against its input.
pub(super) struct Over {
    pub axes: Shape,
    /// How many elements go into each result.
    pub count: usize,
    /// The result's shape.
    pub shape: Shape,
}

impl Over {
    pub fn new(x: Valid<'_>, set: &AxisSet) -> Result<Self> {
        let axes = set.resolve(x.rank())?;
        let count = axes.iter().map(|&axis| x.shape()[axis]).product();
        let len_of =
            |(axis, &len)| if axes.contains(&axis) { set.keep.then_some(1) } else { Some(len) };
        Ok(Self { shape: x.shape().iter().enumerate().filter_map(len_of).collect(), axes, count })
    }

    fn reduce(&self, x: Value, reduction: Reduction) -> Result<Value> {
        let bits = self.axes.iter().fold(0, |bits, axis| bits | 1 << axis);
        x.reduce(reduction, bits)?.reshape(&self.shape)
    }

    /// `x` with its reduced axes as one, and the number of that axis.
    pub fn as_one_axis(&self, x: Valid<'_>) -> Result<(Value, usize)> {
        if let [axis] = self.axes[..] {
            return Ok((x.value(), axis));
        }
        let kept: Shape = (0..x.rank()).filter(|axis| !self.axes.contains(axis)).collect();
        let order: Shape = kept.iter().chain(&self.axes).copied().collect();
        let shape: Shape = kept.iter().map(|&axis| x.shape()[axis]).chain([self.count]).collect();
        Ok((x.value().permute(&order)?.reshape(&shape)?, kept.len()))
    }
}

impl Valid<'_> {
    /// As in PyTorch, integers and `bool` add up in 64 bits.
    fn to_accumulator(self) -> Result<Value> {
        let dtype = self.dtype();
        self.value().cast(if dtype.is_inexact() || dtype == DType::U64 {
            precise(dtype)
        } else {
            DType::I64
        })
    }

    /// What to subtract before exponentiating: the maximum, as a constant, with its axes kept.
    pub(super) fn peak(self, axes: &[usize]) -> Tensor {
        if self.numel() == 0 {
            self.detach().sum(keep(axes))
        } else {
            self.detach().amax(keep(axes))
        }
    }

    fn reduced(self, axes: &AxisSet, reduction: Reduction) -> Result<Value> {
        let over = Over::new(self, axes)?;
        match reduction {
            Reduction::Sum | Reduction::Prod => over.reduce(self.to_accumulator()?, reduction),
            Reduction::Max | Reduction::Min => over.reduce(self.value(), reduction),
            Reduction::ArgMax | Reduction::ArgMin => {
                let (x, axis) = over.as_one_axis(self)?;
                x.reduce(reduction, 1 << axis)?.reshape(&over.shape)
            }
        }
    }

    /// The extreme's value and its position, given how to find the position.
    fn extreme(self, axes: &AxisSet, find: Reduction) -> Result<[Tensor; 2]> {
        let over = Over::new(self, axes)?;
        let (x, axis) = over.as_one_axis(self)?;
        let position = x.clone().reduce(find, 1 << axis)?;
        Ok([x.gather(axis, position.clone())?, position]
            .map(|part| Tensor(part.reshape(&over.shape))))
    }

    /// `any` is a maximum and `all` a minimum, except that they accept no elements.
    fn logical(self, axes: &AxisSet, reduction: Reduction) -> Result<Tensor> {
        let over = Over::new(self, axes)?;
        if over.count == 0 {
            return Ok(Tensor::full(&over.shape[..], reduction == Reduction::Min, &self.device()));
        }
        Ok(Tensor(over.reduce(self.value().cast(DType::Bool)?, reduction)))
    }
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident $reduction:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, axes: impl Axes) -> Self {
            primitive(stringify!($name), [self], |[x]| x.reduced(&axes.to_set(), Reduction::$reduction))
        }
    )*};
}

/// # Reductions
///
/// `axes` is one axis, a list, or `..` for all; wrap it in [`keep`] to leave them with length one.
impl Tensor {
    reductions! {
        /// The sum. Integers and `bool` give `i64`. Long sums are pairwise; half types add up in `f32`.
        #[doc = example!([[1, 2], [3, 4]].sum(0) => [4, 6])]
        sum Sum,
        /// The product. Integers and `bool` give `i64`.
        #[doc = example!([[1, 2], [3, 4]].prod(1) => [2, 12])]
        prod Prod,
        /// The maximum. NaN wins, and ties share the gradient.
        #[doc = example!([[1, 5], [3, 4]].amax(1) => [5, 4])]
        amax Max,
        /// The minimum. NaN wins, and ties share the gradient.
        #[doc = example!([[1, 5], [3, 4]].amin(..) => 1)]
        amin Min,
        /// The position of the first maximum. Over several axes it counts in row-major order.
        #[doc = example!([[1, 5], [4, 3]].argmax(-1) => [1, 0])]
        argmax ArgMax,
        /// The position of the first minimum. Over several axes it counts in row-major order.
        #[doc = example!([[2, 5], [4, 1]].argmin(..) => 3)]
        argmin ArgMin,
    }

    /// The sum of all elements: `sum(..)`.
    #[doc = example!([[1, 2], [3, 4]].sum_all() => 10)]
    #[track_caller]
    pub fn sum_all(&self) -> Self {
        self.sum(..)
    }

    /// Sums down to a shape that broadcasts to its own.
    #[doc = example!([[1, 2], [3, 4]].sum_to_shape([2, 1]) => [[3], [7]])]
    #[track_caller]
    pub fn sum_to_shape(&self, shape: impl Ints) -> Self {
        composed("sum_to_shape", [self], |[x]| {
            let shape = sizes_of(&shape.to_list())?;
            let mut pairs = shape.iter().rev().zip(x.shape().iter().rev());
            let fits = shape.len() <= x.rank() && pairs.all(|(&to, &own)| to == own || to == 1);
            ensure!(fits, Shape, "{shape:?} does not broadcast to {:?}", x.shape());
            let extra = x.rank() - shape.len();
            let summed = (0..x.rank()).filter(|&axis| axis < extra || shape[axis - extra] == 1);
            Ok(x.sum(summed.collect::<Vec<_>>()).reshape(&shape[..]))
        })
    }

    /// The first maximum and its position. That element gets the whole gradient.
    #[doc = example!(Tensor::stack(&Tensor::from([3i64, 7, 7]).max_with_index(0), 0) => [7, 1])]
    #[track_caller]
    pub fn max_with_index(&self, axes: impl Axes) -> [Self; 2] {
        several("max_with_index", [self], |[x]| x.extreme(&axes.to_set(), Reduction::ArgMax))
    }

    /// The first minimum and its position. That element gets the whole gradient.
    #[doc = example!(Tensor::stack(&Tensor::from([3i64, 7, 3]).min_with_index(0), 0) => [3, 0])]
    #[track_caller]
    pub fn min_with_index(&self, axes: impl Axes) -> [Self; 2] {
        several("min_with_index", [self], |[x]| x.extreme(&axes.to_set(), Reduction::ArgMin))
    }

    /// Whether any element is not zero.
    #[doc = example!([[0, 0], [0, 4]].any(1) => [false, true])]
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Self {
        composed("any", [self], |[x]| x.logical(&axes.to_set(), Reduction::Max))
    }

    /// Whether no element is zero.
    #[doc = example!([[1, 2], [0, 4]].all(1) => [true, false])]
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Self {
        composed("all", [self], |[x]| x.logical(&axes.to_set(), Reduction::Min))
    }

    /// How many elements are not zero.
    #[doc = example!([0, 2, 3].count_nonzero(..) => 2)]
    #[track_caller]
    pub fn count_nonzero(&self, axes: impl Axes) -> Self {
        composed("count_nonzero", [self], |[x]| Ok(x.cast(DType::Bool).sum(axes)))
    }

    /// Running sums along an axis. Integers and `bool` give `i64`.
    #[doc = example!([1, 2, 3].cumsum(0) => [1, 3, 6])]
    #[track_caller]
    pub fn cumsum(&self, axis: impl Int) -> Self {
        primitive("cumsum", [self], |[x]| {
            x.to_accumulator()?.run(Op::Scan(Scan::Sum, x.axis(axis)?))
        })
    }

    /// Running products along an axis. Integers and `bool` give `i64`.
    #[doc = example!([1, 2, 3].cumprod(0) => [1, 2, 6])]
    #[track_caller]
    pub fn cumprod(&self, axis: impl Int) -> Self {
        primitive("cumprod", [self], |[x]| {
            x.to_accumulator()?.run(Op::Scan(Scan::Prod, x.axis(axis)?))
        })
    }
}
