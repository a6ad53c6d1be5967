//! Reductions over any axes.

use cantus_runtime::op::Fill;
use cantus_runtime::op::Reduction::{self, *};
use cantus_runtime::{Array, DType, Op, Scalar, Span, View};

use crate::sample::*;

fn check(rng: &mut Rng, reduction: Reduction, shape: &[usize], axes: u64, dtype: DType) {
    let reduced = |axis: usize| axes >> axis & 1 == 1;
    let count: usize = (0..shape.len()).filter(|&i| reduced(i)).map(|i| shape[i]).product();
    let x = Sample::view(rng, shape, dtype, |rng| match reduction {
        Sum => rng.small(),
        Prod => rng.unit(dtype),
        // Edge cases are rare enough that they do not decide every result.
        _ if rng.below(count + 1) == 0 => rng.any(dtype),
        _ if dtype == DType::Bool => Scalar::Bool(matches!(reduction, Min | ArgMin)),
        _ => Scalar::Int(rng.below(2 * count + 2) as i64 - count as i64),
    });
    let kept: Vec<usize> =
        (0..shape.len()).map(|i| if reduced(i) { 1 } else { shape[i] }).collect();
    let mut groups = vec![Vec::new(); kept.iter().product()];
    for_each_index(shape, |index| {
        let group = index.iter().zip(&kept).fold(0, |at, (i, len)| at * len + i % len);
        groups[group].push(x.at(index));
    });
    let extreme = |group: &[Scalar]| {
        let wanted = if matches!(reduction, Max | ArgMax) { 1.cmp(&0) } else { 0.cmp(&1) };
        let first = (1..group.len())
            .fold(0, |best, i| if order(group[i], group[best]) == wanted { i } else { best });
        group.iter().position(|&value| is_nan(value)).unwrap_or(first)
    };
    let result = |group: &Vec<Scalar>| match reduction {
        Sum => group.iter().copied().fold(Scalar::Int(0), add),
        Prod => group.iter().copied().fold(Scalar::Int(1), mul),
        Max | Min => group[extreme(group)],
        ArgMax | ArgMin => extreme(group).into(),
    };
    let expected: Vec<_> = groups.iter().map(result).collect();
    let found = submit(Op::Reduce(reduction, axes), &[&x.array]);
    assert_equal(&found, &expected, (reduction, dtype, axes, x.array.layout()));
}

#[test]
fn reduces_any_axes_of_any_view() {
    let rng = &mut Rng(9);
    for reduction in [Sum, Prod, Max, Min, ArgMax, ArgMin] {
        let (adds, finds) = (matches!(reduction, Sum | Prod), matches!(reduction, ArgMax | ArgMin));
        for dtype in dtypes(|dtype| if adds { dtype != DType::Bool } else { !dtype.is_complex() }) {
            for _ in 0..25 {
                let shape = rng.shape(finds.into());
                let axes =
                    if finds { 1 << rng.below(shape.len()) } else { rng.below(1 << shape.len()) };
                check(rng, reduction, &shape, axes as u64, dtype);
            }
        }
    }
}

#[test]
fn reduces_across_leaves_blocks_and_parts() {
    let rng = &mut Rng(10);
    for shape in [[1, 3, 70_001], [1, 70_001, 3], [2, 35, 4100], [3, 2100, 40], [90, 130, 12]] {
        for axes in 1..8u64 {
            let dtype = rng.pick(&[DType::F32, DType::F32, DType::BF16, DType::I64]);
            check(rng, Sum, &shape, axes, dtype);
            if axes.is_power_of_two() {
                let reduction = rng.pick(&[Max, ArgMax, ArgMin]);
                check(rng, reduction, &shape, axes, dtype);
            }
        }
    }
}

#[test]
fn empty_axes_give_the_neutral_element() {
    let rng = &mut Rng(11);
    for dtype in numeric() {
        check(rng, Sum, &[3, 0], 2, dtype);
        check(rng, Prod, &[0, 3], 1, dtype);
        check(rng, Sum, &[0, 3], 2, dtype);
    }
}

#[test]
fn long_sums_do_not_stall() {
    let ones =
        submit(Op::Fill(Fill::Constant(Scalar::Int(1)), vec![1 << 25].into(), DType::F32), &[]);
    assert_eq!(read::<f32>(&submit(Op::Reduce(Sum, 1), &[&ones])), [2f32.powi(25)]);
    let halves = Array::from_vec(vec![0.5f32; 3], &[1, 3], device()).unwrap();
    let halves = halves.view(&View::Broadcast(vec![51_200_000, 3].into())).unwrap();
    assert_eq!(read::<f32>(&submit(Op::Reduce(Sum, 1), &[&halves])), [25_600_000.0; 3]);
}

#[test]
fn rounding_does_not_grow_with_the_length() {
    for shape in [[1 << 22, 1], [1 << 20, 3], [1 << 17, 40]] {
        let tenths =
            submit(Op::Fill(Fill::Constant(0.1f32.into()), shape[..].into(), DType::F32), &[]);
        let exact = f64::from(0.1f32) * shape[0] as f64;
        for sum in read::<f32>(&submit(Op::Reduce(Sum, 1), &[&tenths])) {
            assert!((f64::from(sum) / exact - 1.0).abs() < 1e-6, "{sum} for {shape:?}");
        }
    }
}

#[test]
#[ignore = "needs 3 GB"]
fn positions_beyond_32_bits() {
    let shape = [32_769, 65_536];
    let rows: Vec<u8> = (0..shape[0]).map(|row| (row % 251) as u8).collect();
    let column = Array::from_vec(rows.clone(), &[shape[0], 1], device()).unwrap();
    let x = submit(Op::Copy, &[&column.view(&View::Broadcast(shape[..].into())).unwrap()]);
    let x = x.view(&View::along(&shape, 1, Span::run(7, shape[1] - 7))).unwrap();
    assert!(read::<u8>(&submit(Op::Reduce(Max, 2), &[&x])) == rows);
}
