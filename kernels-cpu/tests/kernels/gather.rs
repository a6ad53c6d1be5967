//! Reading by index.

use cantus_runtime::{Array, DType, ErrorKind, Op, Scalar, View};

use crate::sample::*;

/// `count` indices along `axis` of `shape`: in any layout, or the same on all other axes.
pub fn random_index(rng: &mut Rng, shape: &[usize], axis: usize, count: usize) -> Sample {
    let draw = |rng: &mut Rng| Scalar::from(rng.below(shape[axis]));
    let mut own = shape.to_vec();
    own[axis] = count;
    if rng.flip() {
        return Sample::view(rng, &own, DType::I64, draw);
    }
    let thin: Vec<_> = (0..own.len()).map(|i| if i == axis { count } else { 1 }).collect();
    let (list, mut values) = (Sample::dense(rng, &thin, DType::I64, draw), Vec::new());
    for_each_index(&own, |index| values.push(list.values[index[axis]]));
    Sample { array: list.array.view(&View::Broadcast(own.into())).unwrap(), values }
}

/// The row-major position in `shape` that each index points to.
pub fn targets(index: &Sample, shape: &[usize], axis: usize) -> Vec<usize> {
    let mut targets = Vec::new();
    for_each_index(index.array.shape(), |own| {
        let mut target = own.to_vec();
        target[axis] = index.at(own).to::<i64>() as usize;
        targets.push(position(shape, &target));
    });
    targets
}

fn check(rng: &mut Rng, shape: &[usize], axis: usize, count: usize, dtype: DType) {
    let (x, index) = (Sample::any(rng, shape, dtype), random_index(rng, shape, axis, count));
    let expected: Vec<_> = targets(&index, shape, axis).into_iter().map(|i| x.values[i]).collect();
    let found = submit(Op::Gather(axis), &[&x.array, &index.array]);
    assert_identical(&found, &expected, (axis, x.array.layout(), index.array.layout()));
}

#[test]
fn gathers_along_any_axis() {
    let rng = &mut Rng(5);
    for dtype in dtypes(|_| true) {
        for _ in 0..30 {
            let shape = rng.shape(1);
            let (axis, count) = (rng.below(shape.len()), rng.below(12));
            check(rng, &shape, axis, count, dtype);
        }
    }
    (0..8).for_each(|i| check(rng, &[210, 190], i % 2, 400, DType::F32));
}

#[test]
fn names_the_first_bad_index() {
    let x = Array::from_vec(vec![0f32; 7], &[7], device()).unwrap();
    for first in [7, -1, i64::MIN] {
        let mut index = vec![6; 300_000];
        index[100_000..].fill(99);
        index[99_999] = first;
        let index = Array::from_vec(index, &[300_000], device()).unwrap();
        let error = try_read(&submit(Op::Gather(0), &[&x, &index])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Index);
        let wanted = format!("index {first} is out of range for axis 0 of length 7");
        assert!(error.to_string().starts_with(&wanted), "{error}");
    }
}
