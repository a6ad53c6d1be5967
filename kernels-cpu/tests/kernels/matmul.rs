//! Matrix products.

use cantus_runtime::{Array, DType, ErrorKind, Op, Scalar, View, bf16};

use crate::sample::*;

fn check(rng: &mut Rng, batch: &[usize], [m, k, n]: [usize; 3], dtype: DType) {
    let a = Sample::small(rng, &[batch, &[m, k]].concat(), dtype);
    let b = Sample::small(rng, &[batch, &[k, n]].concat(), dtype);
    assert_product(&a, &b, [m, k, n]);
}

#[track_caller]
fn assert_product(a: &Sample, b: &Sample, [m, k, n]: [usize; 3]) {
    let found = submit(Op::Matmul, &[&a.array, &b.array]);
    let element = |at: usize| {
        let (row, matrix, col) = (at / n, at / n / m, at % n);
        let terms =
            (0..k).map(|i| mul(a.values[row * k + i], b.values[(matrix * k + i) * n + col]));
        terms.fold(Scalar::Int(0), add)
    };
    let expected: Vec<_> = (0..found.layout().len()).map(element).collect();
    assert_equal(&found, &expected, (a.array.layout(), b.array.layout()));
}

#[test]
fn multiplies_any_views() {
    let rng = &mut Rng(12);
    for dtype in numeric() {
        for _ in 0..if dtype.is_inexact() { 150 } else { 20 } {
            let batch = rng.pick(&[&[][..], &[], &[1], &[3], &[2, 2]]);
            let sizes = [0; 3].map(|_| rng.pick(&[1, 1, 2, 3, 7, 16, 19, 35]));
            check(rng, batch, sizes, dtype);
        }
        check(rng, &[2], [2, 0, 3], dtype);
        check(rng, &[], [9, 70, 140], dtype);
    }
}

#[test]
fn multiplies_in_blocks() {
    let rng = &mut Rng(13);
    for sizes in
        [[101, 90, 115], [1, 400, 700], [700, 400, 1], [3, 600, 301], [301, 600, 3], [20, 2100, 21]]
    {
        for dtype in [DType::F32, DType::F32, DType::F32, DType::F64, DType::F16, DType::I32] {
            check(rng, &[], sizes, dtype);
        }
    }
    check(rng, &[2], [80, 90, 100], DType::C64);
    check(rng, &[50], [20, 30, 25], DType::F32);
}

#[test]
fn a_batch_may_share_its_right_operand() {
    let rng = &mut Rng(14);
    for m in [1, 1, 1, 5, 5, 5, 40, 40] {
        let (a, b) = (
            Sample::small(rng, &[2, 3, m, 33], DType::F32),
            Sample::small(rng, &[1, 1, 33, 50], DType::F32),
        );
        let array = b.array.view(&View::Broadcast(vec![2, 3, 33, 50].into())).unwrap();
        assert_product(&a, &Sample { array, values: b.values.repeat(6) }, [m, 33, 50]);
    }
}

#[test]
fn running_out_of_scratch_is_an_error() {
    let device = new_device();
    let x = Array::from_vec(vec![bf16::ONE; 1 << 18], &[512, 512], device).unwrap();
    device.allocator().set_limit(3 << 19);
    assert_eq!(
        try_read(&submit(Op::Matmul, &[&x, &x])).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    device.allocator().set_limit(1 << 30);
    assert_eq!(read::<bf16>(&submit(Op::Matmul, &[&x, &x]))[77].to_f32(), 512.0);
}

#[test]
fn a_few_rows_times_a_transpose() {
    let rng = &mut Rng(25);
    for (m, dtype) in [(2, DType::F32), (7, DType::F64), (16, DType::F32), (5, DType::C64)] {
        let (a, b) = (
            Sample::dense(rng, &[m, 131], dtype, Rng::small),
            Sample::dense(rng, &[301, 131], dtype, Rng::small),
        );
        let values = (0..131 * 301).map(|at| b.at(&[at % 301, at / 301])).collect();
        let array = b.array.view(&View::Permute(vec![1, 0].into())).unwrap();
        assert_product(&a, &Sample { array, values }, [m, 131, 301]);
    }
}
