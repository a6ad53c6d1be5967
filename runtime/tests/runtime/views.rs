//! Views against a model that moves every element by its indices.

use cantus_runtime::{Array, ErrorKind, Layout, MAX_ELEMENTS, Span, View};

use crate::backend::{host, positions, remote};
use crate::ops::{Random, read};

/// A shape and its elements in row-major order. An element is its first position in the buffer.
#[derive(Debug)]
struct Model(Vec<usize>, Vec<usize>);

impl Model {
    fn random(random: &mut Random) -> Self {
        let shape: Vec<_> =
            (0..random.below(5)).map(|_| [1, 2, 2, 3, 4, 6][random.below(6)]).collect();
        let elements = (0..shape.iter().product()).collect();
        Self(shape, elements)
    }

    fn gather(&self, shape: Vec<usize>, source: impl Fn(&[usize]) -> Vec<usize>) -> Self {
        let element = |flat| {
            let at = |i: usize| flat / shape[i + 1..].iter().product::<usize>() % shape[i];
            let index = source(&(0..shape.len()).map(at).collect::<Vec<_>>());
            self.1[index.iter().zip(&self.0).fold(0, |flat, (i, len)| flat * len + i)]
        };
        let elements = (0..shape.iter().product()).map(element).collect();
        Self(shape, elements)
    }

    fn view(&self, view: &View) -> Self {
        let shape = &self.0;
        match view {
            View::Reshape(to) => Self(to.to_vec(), self.1.clone()),
            View::Permute(order) => self.gather(order.iter().map(|&a| shape[a]).collect(), |at| {
                (0..at.len()).map(|a| at[order.iter().position(|&o| o == a).unwrap()]).collect()
            }),
            View::Broadcast(to) => self
                .gather(to.to_vec(), |at| at.iter().zip(shape).map(|(i, len)| i % len).collect()),
            View::Slice(spans) => self.gather(spans.iter().map(|span| span.len).collect(), |at| {
                let pick =
                    |(&i, s): (&usize, &Span)| s.start.strict_add_signed(i as isize * s.step);
                at.iter().zip(spans).map(pick).collect()
            }),
            View::Diagonal => self
                .gather(shape[..shape.len() - 1].to_vec(), |at| [at, &at[at.len() - 1..]].concat()),
        }
    }

    /// If any strides give these elements, the steps from the first element do.
    fn has_strides(&self) -> bool {
        let mut expected = self.1.iter().take(1).map(|&first| first as isize).collect::<Vec<_>>();
        for (axis, &len) in self.0.iter().enumerate().filter(|_| !self.1.is_empty()) {
            let next = if len > 1 { self.0[axis + 1..].iter().product() } else { 0 };
            let step = self.1[next] as isize - self.1[0] as isize;
            let along = |start: isize| (0..len as isize).map(move |i| start + i * step);
            expected = expected.into_iter().flat_map(along).collect();
        }
        self.1.iter().map(|&position| position as isize).eq(expected)
    }
}

fn random_span(len: usize, random: &mut Random) -> Span {
    if len == 0 || random.below(2) == 0 {
        return Span::run(0, len);
    }
    let (start, step) = (random.below(len), [1, 2, 3, -1, -2isize][random.below(5)]);
    let most = if step > 0 { len - 1 - start } else { start } / step.unsigned_abs() + 1;
    Span { start, len: if random.below(30) == 0 { 0 } else { most }, step }
}

fn random_view(shape: &[usize], random: &mut Random) -> View {
    let mut left: usize = shape.iter().product();
    match random.below(6) {
        0 => {
            let mut order: Vec<_> = (0..shape.len()).collect();
            (0..order.len()).for_each(|i| order.swap(i, random.below(i + 1)));
            View::Permute(order.into())
        }
        1 if left < 200 => View::Broadcast(
            shape.iter().map(|&len| if len == 1 { 1 + random.below(3) } else { len }).collect(),
        ),
        2 => View::Slice(shape.iter().map(|&len| random_span(len, random)).collect()),
        3 if matches!(shape, [.., a, b] if a == b) => View::Diagonal,
        _ => {
            let mut target = Vec::new();
            for _ in 0..random.below(5) {
                let divisors: Vec<_> = (1..=6).filter(|&len| left.is_multiple_of(len)).collect();
                target.push(divisors[random.below(divisors.len())]);
                left /= target[target.len() - 1];
            }
            target.insert(random.below(target.len() + 1), left);
            View::Reshape(target.into())
        }
    }
}

#[test]
fn layouts_match_the_model_and_refuse_only_what_strides_cannot_express() {
    let mut random = Random(1);
    let (mut strided_reshapes, mut refused) = (0, 0);
    for _ in 0..4000 {
        let mut model = Model::random(&mut random);
        let mut layout = Layout::packed(&model.0).unwrap();
        for _ in 0..8 {
            let view = random_view(&model.0, &mut random);
            let expected = model.view(&view);
            let Some(next) = view.apply(&layout).unwrap() else {
                assert!(!expected.has_strides(), "{view:?} of {layout:?} needs no copy");
                refused += 1;
                continue;
            };
            let found = (next.shape(), positions(&next));
            assert_eq!(found, (&expected.0[..], expected.1.clone()), "{view:?} of {layout:?}");
            assert_eq!(next.is_contiguous(), expected.1.is_sorted_by(|a, b| a + 1 == *b));
            strided_reshapes +=
                usize::from(matches!(view, View::Reshape(_)) && !next.is_contiguous());
            (model, layout) = (expected, next);
        }
    }
    assert!(strided_reshapes > 500 && refused > 500, "{strided_reshapes} and {refused}");
}

#[test]
fn any_view_reads_and_transfers_as_the_model_says() {
    let (mut random, devices) = (Random(2), [host(), host(), remote()]);
    for _ in 0..200 {
        let mut model = Model::random(&mut random);
        let values = |model: &Model| model.1.iter().map(|&n| n as i64).collect::<Vec<_>>();
        let mut array = Array::from_vec(values(&model), &model.0, devices[0]).unwrap();
        for _ in 0..6 {
            let view = random_view(&model.0, &mut random);
            model = model.view(&view);
            array = array.view(&view).unwrap();
            if random.below(4) == 0 {
                array = array.to(devices[random.below(3)]).unwrap();
            }
        }
        assert_eq!((array.shape(), read(&array).unwrap()), (&model.0[..], values(&model)));
    }
}

#[test]
fn views_that_do_not_fit_are_errors() {
    let layout = Layout::packed(&[2, 3]).unwrap();
    let slice = |start, len, step| View::along(&[2, 3], 1, Span { start, len, step });
    for (view, kind) in [
        (View::Reshape([5][..].into()), ErrorKind::Shape),
        (View::Reshape([usize::MAX, usize::MAX, 6][..].into()), ErrorKind::Shape),
        (View::Permute([1, 1][..].into()), ErrorKind::Shape),
        (View::Broadcast([4, 3][..].into()), ErrorKind::Shape),
        (View::Diagonal, ErrorKind::Shape),
        (slice(1, 3, 1), ErrorKind::Index),
        (slice(1, 3, -1), ErrorKind::Index),
        (slice(0, 2, 0), ErrorKind::Index),
        (slice(usize::MAX, usize::MAX, isize::MAX), ErrorKind::Index),
    ] {
        assert_eq!(view.apply(&layout).unwrap_err().kind(), kind, "{view:?}");
    }
}

#[test]
fn diagonals_of_unit_axes_do_not_overflow() {
    let shape = [&[1; 40][..], &[MAX_ELEMENTS]].concat();
    let first = View::along(&shape, 40, Span::run(0, 1));
    let mut layout = first.apply(&Layout::packed(&shape).unwrap()).unwrap().unwrap();
    for _ in 0..40 {
        layout = View::Diagonal.apply(&layout).unwrap().unwrap();
    }
    assert_eq!(positions(&layout), [0]);
}

#[test]
fn only_slices_that_lie_side_by_side_are_apart() {
    let apart = |spans: &[(usize, Span)]| {
        let window = |&(axis, span)| View::along(&[9, 9], axis, span);
        View::are_apart(&Vec::from_iter(spans.iter().map(window)))
    };
    let run = |start, len| (1, Span::run(start, len));
    assert!(apart(&[run(2, 5)]) && apart(&[run(6, 3), run(0, 3), run(3, 2)]));
    assert!(!apart(&[run(0, 3), run(0, 3)]) && !apart(&[run(0, 3), run(6, 3), run(2, 2)]));
    assert!(!apart(&[run(0, 3), run(3, 3), (0, Span::run(7, 1))]));
    assert!(!apart(&[run(4, 1), (1, Span { start: 0, len: 3, step: 2 })]));
    assert!(!View::are_apart(&[View::Diagonal, View::Diagonal]));
}
