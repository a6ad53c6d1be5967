//! Each fused kernel against its composed definition, which a transform always takes.

use cantus::prelude::*;

use crate::fixtures::{own_device, random, values};

type Op<'a> = &'a dyn Fn(&[Tensor]) -> Tensor;

/// Errors are measured against the largest value, in units of the dtype's precision.
const TOLERANCES: [(DType, f64); 4] =
    [(DType::F64, 1e-12), (DType::F32, 2e-5), (DType::F16, 2e-3), (DType::BF16, 1.6e-2)];

#[track_caller]
fn assert_near(got: &Tensor, want: &Tensor, tolerance: f64, what: &str) {
    assert_eq!(got.shape().unwrap(), want.shape().unwrap(), "{what}");
    let (got, want) = (values(got), values(want));
    let size = want.iter().filter(|x| x.is_finite()).fold(1e-1, |size, x| x.abs().max(size));
    for (got, want) in got.into_iter().zip(want) {
        let same = got == want || (got.is_nan() && want.is_nan());
        assert!(same || (got - want).abs() <= tolerance * size, "{what}: {got} is not {want}");
    }
}

/// Checks the value and every gradient in each dtype, against the definition in `f64`.
#[track_caller]
fn check(kernel: &str, inputs: &[Tensor], op: Op) {
    for (dtype, tolerance) in TOLERANCES {
        let leaves: Vec<_> = inputs.iter().map(|x| x.cast(dtype).requires_grad()).collect();
        let y = op(&leaves);
        let what = format!("{kernel} of {dtype}{:?}", inputs[0].shape().unwrap());
        assert_eq!(y.dtype().unwrap(), dtype, "{what}");
        let graph = y.graph().unwrap().to_dot();
        assert!(graph.contains("fused"), "{what} was composed: {graph}");
        let seed = random(y.shape().unwrap(), 99).cast(dtype);
        let gradients = y.backward_with(Backward::new().gradient(&seed)).unwrap();

        let exact: Vec<_> = leaves.iter().map(|x| x.detach().cast(DType::F64)).collect();
        let (want, pullback) = vjp(&exact, |inputs| op(inputs)).unwrap();
        assert_near(&y, &want, tolerance, &what);
        for (leaf, want) in leaves.iter().zip(pullback.apply(&seed.cast(DType::F64)).unwrap()) {
            assert_near(&gradients.wrt(leaf), &want, tolerance, &format!("a gradient of {what}"));
        }
    }
}

/// Rows shorter and longer than a vector and than a run of a sum, and enough of them for threads.
const ROWS: [[usize; 2]; 6] = [[1, 1], [3, 7], [2, 16], [70, 37], [3, 2100], [300, 130]];

#[test]
fn softmax_and_its_logarithm() {
    for shape in ROWS {
        let x = [random(&shape, 1) * 3.0];
        check("softmax", &x, &|x| x[0].softmax(-1));
        check("log_softmax", &x, &|x| x[0].log_softmax(-1));
        check("softmax of a view", &x, &|x| x[0].t().flip(0).softmax(-1));
    }
}

#[test]
fn softmax_of_rows_that_are_not_finite() {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let x = Tensor::from([[0.0, -inf, 1.0], [-inf, -inf, -inf], [inf, 0.0, 1.0], [1.0, nan, 0.0]]);
    let x = [x.tile([1, 11])];
    check("softmax", &x, &|x| x[0].softmax(-1));
    check("log_softmax", &x, &|x| x[0].log_softmax(-1));
}

#[test]
fn norms_with_each_choice_of_weight_and_bias() {
    for [rows, len] in ROWS {
        for [weighted, biased] in [[true, true], [true, false], [false, true], [false, false]] {
            let mut inputs = vec![random(&[rows, len], 1) + 2.0];
            inputs.extend(
                (0..u64::from(weighted) + u64::from(biased)).map(|i| random(&[len], 2 + i)),
            );
            let options = |x: &[Tensor]| {
                let options = Norm::new().eps(1e-2);
                let options = if weighted { options.weight(&x[1]) } else { options };
                if biased { options.bias(&x[x.len() - 1]) } else { options }
            };
            check("layer_norm", &inputs, &|x| x[0].layer_norm_with(len, options(x)));
            check("rms_norm", &inputs, &|x| x[0].rms_norm_with(len, options(x)));
        }
    }
}

#[test]
fn cross_entropy_with_ignored_labels_and_smoothing() {
    for [rows, classes] in ROWS {
        let labels =
            Tensor::randint(rows, 0..classes as i64, (&Device::cpu(0), &Generator::new(2)));
        for (smoothing, ignored) in [(0.0, -100), (0.2, 3), (1.0, 1)] {
            check("cross_entropy", &[random(&[rows, classes], 1) * 3.0], &|x| {
                let options = ClassLoss::new().label_smoothing(smoothing).ignore_index(ignored);
                x[0].cross_entropy_with(&labels, options.reduction(Reduction::None))
            });
        }
    }
}

#[test]
fn attention_across_blocks_groups_and_the_diagonal() {
    // Batch, heads, groups, queries, keys, and the widths of keys and values.
    let cases = [
        [1, 1, 1, 1, 1, 1, 1],
        [2, 4, 2, 5, 9, 3, 6],
        [1, 2, 1, 1, 600, 16, 16],
        [3, 2, 2, 64, 64, 8, 8],
        [1, 3, 1, 300, 300, 8, 4],
        [1, 1, 1, 70, 530, 4, 20],
    ];
    for [batch, heads, groups, queries, keys, width, values] in cases {
        let shapes = [[queries, heads, width], [keys, groups, width], [keys, groups, values]];
        let draw = |(&[a, b, c], seed): (&[usize; 3], u64)| random(&[batch, a, b, c], seed);
        let inputs: Vec<_> = shapes.iter().zip(1..).map(draw).collect();
        for causal in [false, true] {
            check("attention", &inputs, &|x| {
                let [q, k, v] = [0, 1, 2].map(|i| x[i].transpose(1, 2));
                q.attention_with(&k, &v, Attention::new().causal(causal))
            });
        }
    }
}

/// The products skip hidden scores, where the workspace still has those of the call before.
#[test]
fn attention_is_not_spoilt_by_an_earlier_one_of_nans() {
    let attend = |x: &[Tensor], causal| {
        let leaves = Vec::from_iter(x.iter().map(|x| x.requires_grad()));
        let y = leaves[0].attention_with(&leaves[1], &leaves[2], Attention::new().causal(causal));
        let gradients = y.square().sum_all().backward().unwrap();
        let all = leaves.iter().map(|leaf| gradients.wrt(leaf)).chain([y]);
        Vec::from_iter(all.flat_map(|x| values(&x)))
    };
    for [queries, keys] in [[37, 37], [64, 64], [50, 75], [100, 100], [64, 290]] {
        let x = [(queries, 1), (keys, 2), (keys, 3)]
            .map(|(length, seed)| random(&[1, 2, length, 24], seed).cast(DType::F32));
        let exact = attend(&x.each_ref().map(|x| x.cast(DType::F64)), true);
        assert!(attend(&x.each_ref().map(|x| x * f64::NAN), false).iter().all(|x| x.is_nan()));
        for (got, want) in attend(&x, true).into_iter().zip(exact) {
            assert!((got - want).abs() < 1e-4, "{queries} by {keys}: {got} is not {want}");
        }
    }
}

#[test]
fn attention_never_holds_the_whole_score_matrix() {
    let (device, length) = (own_device(), 1024);
    let x = Tensor::randn([1, 1, length, 8], &device).requires_grad();
    let y = x.attention_with(&x, &x, Attention::new().causal(true));
    y.sum_all().backward().unwrap().wrt(&x).wait().unwrap();
    assert!(device.memory().peak < length * length, "{:?}", device.memory());
}

#[test]
fn a_softmax_over_many_elements_sums_to_one() {
    let y = Tensor::zeros(1 << 25, &own_device()).softmax(0);
    assert_eq!(y.at(0).item::<f32>().unwrap(), 2f32.powi(-25));
}
