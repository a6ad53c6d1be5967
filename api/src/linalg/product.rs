//! Cross and Kronecker products.

use cantus_runtime::ensure;

use crate::Tensor;
use crate::args::Int;
use crate::tensor::composed;

/// The cross product of vectors of length three along the last axis. The other axes broadcast.
#[doc = example!(linalg::cross(&Tensor::from([1, 0, 0]), &Tensor::from([0, 1, 0])) => [0, 0, 1])]
#[track_caller]
pub fn cross(a: &Tensor, b: &Tensor) -> Tensor {
    cross_with(a, b, -1)
}

/// [`cross`], along any axis.
#[track_caller]
pub fn cross_with(a: &Tensor, b: &Tensor, axis: impl Int) -> Tensor {
    composed("cross", [a, b], |[a, b]| {
        a.check_same_dtype(b)?;
        ensure!(a.rank() == b.rank(), Shape, "both need the same number of axes");
        let axis = a.axis(axis)?;
        ensure!([a, b].map(|x| x.shape()[axis]) == [3; 2], Shape, "axis {axis} must have length 3");
        let [x, y] = [a, b].map(|x| x.cast(x.dtype().widened()));
        let turned = &x * y.roll(-1, axis) - x.roll(-1, axis) * &y;
        Ok(turned.roll(-1, axis).cast(a.dtype()))
    })
}

/// The Kronecker product: a copy of `b` for each element of `a`, times that. The one with fewer axes gains leading ones.
#[doc = example!(linalg::kron(&Tensor::from([1, 10]), &Tensor::from([1, 2])) => [1, 2, 10, 20])]
#[track_caller]
pub fn kron(a: &Tensor, b: &Tensor) -> Tensor {
    composed("kron", [a, b], |[a, b]| {
        let rank = a.rank().max(b.rank());
        let [outer, inner] = [a, b].map(|x| [&vec![1; rank - x.rank()], x.shape()].concat());
        let mut sides = [
            a.reshape(Vec::from_iter(outer.iter().flat_map(|&len| [len, 1]))),
            b.reshape(Vec::from_iter(inner.iter().flat_map(|&len| [1, len]))),
        ];
        // Tall factors are small beside the result even when spread along whole rows of it, which multiply faster.
        // The gradient of a half type would be rounded twice.
        if let ([.., high, left], [.., tall, right]) = (&outer[..], &inner[..])
            && *high.min(tall) >= 4
            && [a, b].iter().all(|x| x.numel() > 0 && !x.dtype().is_half())
        {
            for side in &mut sides {
                let shape = [&side.shape()?[..2 * rank - 2], &[*left, *right]].concat();
                *side = side.broadcast_to(shape).contiguous();
            }
        }
        let blocks = &sides[0] * &sides[1];
        Ok(blocks
            .reshape(Vec::from_iter(outer.iter().zip(inner).map(|(a, b)| a.saturating_mul(b)))))
    })
}
