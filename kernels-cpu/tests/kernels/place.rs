//! Writing into windows.

use std::sync::Arc;

use cantus_runtime::op::{Place, Write};
use cantus_runtime::{Array, DType, Op, Scalar, Span, View};

use crate::sample::*;

fn op(shape: &[usize], has_base: bool, write: Write, windows: Vec<View>) -> Op {
    Op::Place(Arc::new(Place { shape: shape.into(), has_base, write, windows }))
}

/// The windows span the first `whole` axes.
fn check(rng: &mut Rng, shape: &[usize], whole: usize, dtype: DType, write: Write) {
    let base = rng.flip().then(|| Sample::small(rng, shape, dtype));
    let zeros = vec![Scalar::Int(0); shape.iter().product()];
    let mut expected = base.as_ref().map_or(zeros, |base| base.values.clone());
    let (mut inputs, mut windows) =
        (Vec::from_iter(base.clone().map(|base| base.array)), Vec::new());
    let (axis, cover) = (whole + rng.below(shape.len() - whole), rng.flip());
    let cut = rng.below(shape[axis] + 1);
    for half in [Span::run(0, cut), Span::run(cut, shape[axis] - cut)] {
        let span = |(i, &len): (usize, &usize)| match rng.below(3) {
            _ if i < whole => Span::run(0, len),
            _ if i == axis && write == Write::Set => half,
            0 => Span::reversed(len),
            1 if !cover => Span { start: len / 2, len: (len - len / 2).div_ceil(2), step: 2 },
            _ => Span::run(0, len),
        };
        let spans: Vec<Span> = shape.iter().enumerate().map(span).collect();
        let own: Vec<usize> = spans.iter().map(|span| span.len).collect();
        let part = Sample::small(rng, &own, dtype);
        for_each_index(&own, |index| {
            let place = |(&i, span): (&usize, &Span)| {
                span.start.wrapping_add_signed(i as isize * span.step)
            };
            let target: Vec<usize> = index.iter().zip(&spans).map(place).collect();
            let slot = &mut expected[position(shape, &target)];
            *slot = if write == Write::Set { part.at(index) } else { add(*slot, part.at(index)) };
        });
        inputs.push(part.array);
        windows.push(View::Slice(spans.into()));
    }
    let op = op(shape, base.is_some(), write, windows);
    let _kept = base.filter(|_| rng.flip());
    assert_equal(&Array::submit(op.clone(), inputs.into(), device()).unwrap(), &expected, op);
}

#[test]
fn sets_and_adds_slices() {
    let rng = &mut Rng(4);
    for write in [Write::Set, Write::Add] {
        for dtype in dtypes(|_| true) {
            for _ in 0..20 {
                let shape = rng.shape(1);
                check(rng, &shape, 0, dtype, write);
            }
        }
        (0..6).for_each(|_| check(rng, &[410, 390], 0, DType::F32, write));
    }
}

#[test]
fn threads_share_the_axes_that_all_windows_span() {
    let rng = &mut Rng(5);
    for write in [Write::Set, Write::Add] {
        for (shape, whole) in [([4, 9, 50, 51], 1), ([3, 41, 30, 29], 2), ([1, 6, 2, 9000], 3)] {
            (0..2).for_each(|_| check(rng, &shape, whole, DType::F32, write));
        }
    }
}

#[test]
fn writes_a_diagonal_into_a_donated_base() {
    let base = Array::from_vec(vec![1, 2, 3, 4], &[2, 2], device()).unwrap();
    let (before, part) = (address(&base), Array::from_vec(vec![10, 20], &[2], device()).unwrap());
    device().synchronize().unwrap();
    let op = op(&[2, 2], true, Write::Add, vec![View::Diagonal]);
    let result = Array::submit(op, [base, part].into(), device()).unwrap();
    assert_eq!((read::<i32>(&result), address(&result)), (vec![11, 2, 3, 24], before));
}
