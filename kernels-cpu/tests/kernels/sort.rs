//! The positions that sort.

use cantus_runtime::{DType, Op, Scalar};

use crate::sample::*;

fn check(rng: &mut Rng, shape: &[usize], axis: usize, dtype: DType) {
    let draw =
        |rng: &mut Rng| if rng.below(50) == 0 { Scalar::Float(-f64::NAN) } else { rng.any(dtype) };
    let (x, descending) = (Sample::view(rng, shape, dtype, draw), rng.flip());
    let mut expected = x.values.clone();
    for lane in lanes(shape, axis) {
        let mut sorted: Vec<usize> = (0..lane.len()).collect();
        sorted.sort_by(|&i, &j| {
            let order = order(x.values[lane[i]], x.values[lane[j]]);
            if descending { order.reverse() } else { order }
        });
        lane.iter().zip(sorted).for_each(|(&at, i)| expected[at] = i.into());
    }
    let found = submit(Op::ArgSort { axis, descending }, &[&x.array]);
    assert_equal(&found, &expected, (dtype, axis, descending, x.array.layout()));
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
        check(rng, &[3, 3000], 1, dtype);
    }
}
