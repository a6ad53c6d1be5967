//! Scatters that combine the values which meet in one place.

use cantus_runtime::ensure;
use cantus_runtime::op::{Composite, Write};

use super::keys::Keys;
use crate::args::Int;
use crate::options::{Combine, ScatterReduce};
use crate::tensor::composite::{composite, defined};
use crate::tensor::gather::{change_within, corner, within};
use crate::tensor::{Valid, composed};
use crate::{DType, Result, Scalar, Tensor};

/// An index and a source of one shape, and where they go.
struct Writes<'a> {
    base: Valid<'a>,
    axis: usize,
    index: Valid<'a>,
    source: Tensor,
    include_self: bool,
}

impl Writes<'_> {
    /// `base`, with `neutral` in place of the old values that do not count.
    fn start(&self, base: Tensor, neutral: impl Into<Scalar>) -> Tensor {
        if self.include_self { base } else { base.scatter(self.axis, &self.index, neutral.into()) }
    }

    fn sum(&self, dtype: DType) -> Tensor {
        let start = self.start(self.base.cast(dtype), 0);
        start.scatter_add(self.axis, &self.index, self.source.cast(dtype))
    }

    fn mean(&self) -> Result<Tensor> {
        let dtype = self.base.dtype();
        ensure!(dtype != DType::Bool, DType, "a mean needs numbers, not bool");
        let own = Tensor::full((), i64::from(self.include_self), &self.base.device());
        let counts = own.broadcast_to(self.base.shape()).scatter_add(self.axis, &self.index, 1);
        let counts = counts.maximum(1);
        Ok(match dtype {
            _ if dtype.is_inexact() => self.sum(dtype.widened()) / counts,
            DType::U64 => self.sum(dtype).floor_divide(counts.cast(dtype)),
            _ => self.sum(DType::I64).floor_divide(counts),
        })
    }

    fn product(&self) -> Result<Tensor> {
        let (axis, wide) = (self.axis, self.base.dtype().widened());
        let (len, from_end) = (self.base.shape()[axis], axis as i64 - self.base.rank() as i64);
        let definition = defined(move |inputs| {
            let [factors, index] = [0, 1].map(|at| inputs[at].movedim(-1, from_end));
            let products = products_by_place(factors.valid()?, &index, from_end, len)?;
            Ok([products.movedim(from_end, -1)])
        });
        let rows =
            [self.source.cast(wide), self.index.to_positions()?].map(|x| x.movedim(axis, -1));
        let op = Composite::ScatterProduct { len, axis };
        let [products] = composite(op, &rows.each_ref(), definition, None)?;
        let base = self.start(self.base.cast(wide), 1);
        let window = corner(self.base.shape(), self.index.shape(), Some(axis))?;
        let multiply = |part| (Tensor::of(part) * products.movedim(-1, axis)).0;
        Ok(Tensor(change_within(base.0?, window, multiply)))
    }

    fn extreme(&self, is_minimum: bool) -> Result<Tensor> {
        let keys = Keys::new(self.base, is_minimum)?;
        let (start, source) =
            (self.start(keys.encode(&self.base), keys.lowest()), keys.encode(&self.source));
        let largest =
            start.valid()?.scattered(Write::Max, self.axis as i64, self.index, source.into());
        Ok(keys.decode(Tensor(largest)))
    }
}

/// The product of the `factors` that `index` sends to each of `len` places.
///
/// Sorting brings the factors of each place together, and their running products double in length with each round.
/// Nothing is divided, so zeros are safe in every derivative.
fn products_by_place(factors: Valid<'_>, index: &Tensor, axis: i64, len: usize) -> Result<Tensor> {
    let (axis, mut shape) = (factors.axis(axis)?, factors.shape().to_vec());
    let ([places, order], count) = (index.sort(axis), std::mem::replace(&mut shape[axis], len));
    let mut products = factors.gather(axis, &order);
    for reach in (0..count.next_power_of_two().ilog2()).map(|round| 1 << round) {
        let pair = |x: &Tensor| [0, reach].map(|start| x.narrow(axis, start, count - reach));
        let ([earlier, own], [earlier_place, place]) = (pair(&products), pair(&places));
        let longer = own * place.eq(earlier_place).if_else(earlier, true);
        products = Tensor::cat(&[products.narrow(axis, 0, reach), longer], axis);
    }
    Ok(Tensor::ones(shape, factors.beside(factors.dtype())).scatter(axis, &places, products))
}

/// # Scattering with a reduction
impl Tensor {
    /// [`scatter`](Self::scatter), but the values that meet in a place, and its old one, are combined.
    #[doc = example!([2, 2, 2].scatter_reduce(0, &Tensor::from([0, 0, 1]), &Tensor::from([5, 3, 1]), Combine::Max) => [5, 2, 2])]
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        axis: impl Int,
        index: &Self,
        source: &Self,
        combine: Combine,
    ) -> Self {
        self.scatter_reduce_with(axis, index, source, combine, ScatterReduce::new())
    }

    /// [`scatter_reduce`](Self::scatter_reduce), with options.
    #[doc = example!([9, 9].scatter_reduce_with(0, &Tensor::from([0, 0]), &Tensor::from([5, 3]), Combine::Mean, ScatterReduce::new().include_self(false)) => [4, 9])]
    #[track_caller]
    pub fn scatter_reduce_with(
        &self,
        axis: impl Int,
        index: &Self,
        source: &Self,
        combine: Combine,
        options: ScatterReduce,
    ) -> Self {
        composed("scatter_reduce", [self, index, source], |[base, index, source]| {
            base.check_same_dtype(source)?;
            let source =
                Self(within(source.value(), &corner(source.shape(), index.shape(), None)?));
            let (axis, include_self) = (base.axis(axis)?, options.include_self);
            corner(base.shape(), index.shape(), Some(axis))?;
            let writes = Writes { base, axis, index, source, include_self };
            let result = match combine {
                Combine::Sum => writes.sum(base.dtype()),
                Combine::Mean => writes.mean()?,
                Combine::Prod => writes.product()?,
                Combine::Max => writes.extreme(false)?,
                Combine::Min => writes.extreme(true)?,
            };
            Ok(result.cast(base.dtype()))
        })
    }
}
