//! The positions that sort.

use cantus_runtime::{DType, Op, Scalar};

use crate::sample::*;

fn check(rng: &mut Rng, shape: &[usize], axis: usize, dtype: DType) {
    let draw =
        |rng: &mut Rng| if rng.below(50) == 0 { Scalar::Float(-f64::NAN) } else { rng.any(dtype) };
    let (x, descending) = (Sample::view(rng, shape, dtype, draw), rng.flip());
    let (len, mut kept) = (shape[axis], shape.to_vec());
    let count = rng.pick(&[len, len, len / 2, len.min(1), len.min(40)]);
    kept[axis] = count;
    let mut expected = vec![Scalar::Int(0); kept.iter().product()];
    for (lane, places) in lanes(shape, axis).zip(lanes(&kept, axis)) {
        let mut sorted: Vec<usize> = (0..lane.len()).collect();
        sorted.sort_by(|&i, &j| {
            let order = order(x.values[lane[i]], x.values[lane[j]]);
            if descending { order.reverse() } else { order }
        });
        places.iter().zip(sorted).for_each(|(&at, i)| expected[at] = i.into());
    }
    let found = submit(Op::ArgSort { axis, descending, count }, &[&x.array]);
    assert_equal(&found, &expected, (dtype, axis, descending, count, x.array.layout()));
}

#[test]
fn sorts_stably_with_nan_largest_and_zeros_equal() {
    let rng = &mut Rng(8);
    for dtype in dtypes(|dtype| !dtype.is_complex()) {
        for _ in 0..24 {
            let shape = rng.shape(1);
            let axis = rng.below(shape.len());
            check(rng, &shape, axis, dtype);
        }
        (0..5).for_each(|_| check(rng, &[2, 2000], 1, dtype));
        (0..5).for_each(|_| check(rng, &[4500, 2], 0, dtype));
    }
}

#[test]
fn threads_share_a_long_lane() {
    let rng = &mut Rng(9);
    for dtype in [DType::F32, DType::I64, DType::U8] {
        (0..4).for_each(|_| check(rng, &[50_001], 0, dtype));
    }
}
