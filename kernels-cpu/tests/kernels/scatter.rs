//! Writing by index.

use cantus_runtime::op::Write;
use cantus_runtime::{Array, DType, ErrorKind, Op, Scalar, View};

use crate::gather::{random_index, targets};
use crate::sample::*;

fn check(rng: &mut Rng, shape: &[usize], axis: usize, count: usize, dtype: DType, write: Write) {
    let (base, index) = (Sample::small(rng, shape, dtype), random_index(rng, shape, axis, count));
    let source = Sample::small(rng, index.array.shape(), dtype);
    let mut expected = base.values;
    for (target, &value) in targets(&index, shape, axis).into_iter().zip(&source.values) {
        expected[target] = match write {
            Write::Set => value,
            Write::Add => add(expected[target], value),
            Write::Max => std::cmp::max_by(expected[target], value, |&a, &b| order(a, b)),
        };
    }
    let _kept = rng.flip().then(|| base.array.clone());
    let inputs = vec![base.array, index.array.clone(), source.array];
    let found = Array::submit(Op::Scatter(write, axis), inputs.into(), device()).unwrap();
    assert_equal(&found, &expected, (write, shape, axis, index.array.layout()));
}

#[test]
fn scatters_in_the_order_of_the_index() {
    let rng = &mut Rng(6);
    for write in [Write::Set, Write::Add, Write::Max] {
        for dtype in dtypes(|own| write != Write::Max || has_maxima(own)) {
            for _ in 0..20 {
                let shape = rng.shape(1);
                let (axis, count) = (rng.below(shape.len()), rng.below(12));
                check(rng, &shape, axis, count, dtype, write);
            }
        }
        (0..8).for_each(|i| check(rng, &[210, 190], i % 2, 400, DType::F32, write));
        check(
            rng,
            &[5],
            0,
            70_000,
            if write == Write::Max { DType::I64 } else { DType::I32 },
            write,
        );
    }
}

#[test]
fn threads_share_the_rows_of_a_table() {
    let (rng, [rows, cols], count) = (&mut Rng(7), [301, 130], 500);
    let [base, source] = [rows, count].map(|len| Sample::small(rng, &[len, cols], DType::F32));
    let chosen = Vec::from_iter((0..count).map(|_| rng.below(rows)));
    let list = Vec::from_iter(chosen.iter().map(|&row| row as i64));
    let index = Array::from_vec(list, &[count, 1], device()).unwrap();
    let index = index.view(&View::Broadcast([count, cols][..].into())).unwrap();
    for write in [Write::Set, Write::Add] {
        let mut expected = base.values.clone();
        for (at, &value) in source.values.iter().enumerate() {
            let own = &mut expected[chosen[at / cols] * cols + at % cols];
            *own = if write == Write::Set { value } else { add(*own, value) };
        }
        let found = submit(Op::Scatter(write, 0), &[&base.array, &index, &source.array]);
        assert_equal(&found, &expected, write);
    }
}

#[test]
fn halves_add_up_in_single_precision() {
    let constant =
        |len, dtype, value| Sample::packed(&[len], dtype, vec![Scalar::Int(value); len]).array;
    let inputs = [
        &constant(1, DType::BF16, 0),
        &constant(1024, DType::I64, 0),
        &constant(1024, DType::BF16, 1),
    ];
    assert_equal(&submit(Op::Scatter(Write::Add, 0), &inputs), &[Scalar::Int(1024)], "bf16");
}

#[test]
fn no_index_fits_an_empty_axis() {
    let base = Array::from_vec(Vec::<i64>::new(), &[0], device()).unwrap();
    let index = Array::from_vec(vec![0i64], &[1], device()).unwrap();
    let error =
        try_read(&submit(Op::Scatter(Write::Set, 0), &[&base, &index, &index])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index);
    assert!(read::<i64>(&submit(Op::Scatter(Write::Add, 0), &[&base, &base, &base])).is_empty());
}
