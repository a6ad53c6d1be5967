//! Softmax, the norms of rows, and cross-entropy.

use cantus::prelude::*;

use super::check;
use crate::fixtures::{own_device, random, values};

/// Rows shorter and longer than a vector and than a run of a sum, and enough of them for threads.
const ROWS: [[usize; 2]; 6] = [[1, 1], [3, 7], [2, 16], [70, 37], [3, 2100], [300, 130]];

#[test]
fn scatter_product_with_zeros_and_empty_places() {
    let index = Tensor::from([[0, 2, 0, 0, 3, 2], [1, 1, 1, 3, 3, 0]]);
    let factors = Tensor::from([[0.0, 2.0, 1.5, -3.0, 0.5, 0.25], [0.0, 0.0, 2.0, 1.0, -1.0, 3.0]]);
    // The last row of the base lies beyond the index.
    let inputs = [random(&[3, 5], 1), factors];
    for include_self in [true, false] {
        let options = || ScatterReduce::new().include_self(include_self);
        check("scatter_product", &inputs, &|x| {
            x[0].scatter_reduce_with(1, &index, &x[1], Combine::Prod, options())
        });
        check("scatter_product", &inputs, &|x| {
            x[0].t().scatter_reduce_with(0, &index.t(), &x[1].t(), Combine::Prod, options())
        });
    }
    let beyond = inputs[0].t().scatter_reduce(0, &(index.t() + 2), &inputs[1].t(), Combine::Prod);
    let error = beyond.wait().unwrap_err().to_string();
    assert!(error.contains("index 5 is out of range for axis 0 of length 5"), "{error}");
}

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
fn variances_and_means() {
    let options = || Variance::new().correction(0.5);
    for shape in ROWS {
        let x = [random(&shape, 1) + 2.0];
        check("var_mean", &x, &|x| Tensor::stack(&x[0].var_mean_with(-1, options()), 0));
        check("the mean alone", &x, &|x| x[0].var_mean_with(0, options())[1].clone());
    }
    let slope = grad(|x| x.var_mean(-1)[1].sum_all())(&Tensor::from([[1.0], [2.0]]));
    assert_eq!(values(&slope), [1.0; 2], "the variance of one value is NaN, and unused");
    let constant = Tensor::full([2, 77], 0.1f32, &Device::cpu(0)).var_mean(-1);
    assert_eq!(constant.map(|x| x.to_vec::<f32>().unwrap()), [[0.0; 2], [0.1; 2]]);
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
fn nll_loss_has_the_same_bits_with_and_without_a_gradient() {
    for [rows, classes] in [[1, 4], [7, 5], [20_000, 6]] {
        let labels =
            Tensor::randint(rows, 0..classes as i64, (&Device::cpu(0), &Generator::new(2)));
        for (dtype, _) in super::TOLERANCES {
            let x = random(&[rows, classes], 1).cast(dtype);
            for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
                let options = ClassLoss::new().ignore_index(3).reduction(reduction);
                let loss = |x: &Tensor| x.nll_loss_with(&labels, options.clone());
                super::assert_near(&loss(&x), &loss(&x.clone().requires_grad()), 0.0, "nll_loss");
            }
        }
    }
}

#[test]
fn nll_loss_counts_each_batch_of_vmap_apart_and_names_a_bad_label() -> Result<()> {
    let x = Tensor::from([[[-1f32, -2.], [-3., -4.]], [[-5., -6.], [-7., -8.]]]);
    let labels = Tensor::from([[1, 0], [-100, 1]]);
    let losses = vmap_at(&(x.clone(), labels), |(x, labels)| x.nll_loss(labels))?;
    assert_eq!(losses.to_vec::<f32>()?, [2.5, 8.0]);
    let losses = vmap_at(&x, |x| x.nll_loss(&Tensor::from([-100, 1])))?;
    assert_eq!(losses.to_vec::<f32>()?, [4.0, 8.0]);
    for bad in [2, -1] {
        let error = x.at(0).nll_loss(&Tensor::from([0, bad])).wait().unwrap_err();
        assert!(error.to_string().contains(&format!("label {bad} is out of range")), "{error}");
    }
    Ok(())
}

#[test]
fn nll_loss_does_not_copy_what_the_batches_of_vmap_share() -> Result<()> {
    let device = own_device();
    let x = Tensor::randn([64, 4096], &device);
    let labels = Tensor::randint([32, 64], 0..4096, &device);
    vmap_at(&labels, |labels| x.nll_loss(labels))?.wait()?;
    assert!(device.memory().peak < 2 << 20, "{:?}", device.memory());
    Ok(())
}

#[test]
fn a_softmax_over_many_elements_sums_to_one() {
    let y = Tensor::zeros(1 << 25, &own_device()).softmax(0);
    assert_eq!(y.at(0).item::<f32>().unwrap(), 2f32.powi(-25));
}
