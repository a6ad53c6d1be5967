//! Transforms inside one another, over trees and over modules.

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::fixtures::{Mlp, assert_close, batch, random, values};

type Function = std::sync::Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync>;

type Transform = fn(Function, &Tensor) -> Tensor;

/// Each turns a pointwise function into another: three ways to differentiate it, two to leave it.
const TRANSFORMS: [(&str, bool, Transform); 5] = [
    ("grad", true, |f, x| grad(|x| f(x).sum_all())(x)),
    ("jvp", true, |f, x| jvp(x, &x.ones_like(), |x| f(x)).unwrap().1),
    ("vjp", true, |f, x| vjp(x, |x| f(x)).unwrap().1.apply(&x.ones_like()).unwrap()),
    ("vmap", false, |f, x| vmap(|x| f(x))(x)),
    ("checkpoint", false, |f, x| checkpoint(x, move |x| f(x))),
];

#[test]
fn every_nesting_of_four_transforms_gives_the_exact_derivative() {
    let x = random(&[2, 2, 2, 2], 1);
    // The nth derivative of x·exp(2x) is 2ⁿ(x + n/2)·exp(2x).
    let exact = |n: i32| (&x + f64::from(n) / 2.0) * (&x * 2.0).exp() * 2f64.powi(n);
    for choice in 0..5usize.pow(4) {
        let mut f: Function = std::sync::Arc::new(|x| x * (x * 2.0).exp());
        let (mut order, mut names) = (0, Vec::new());
        for depth in 0..4 {
            let (name, differentiates, transform) = TRANSFORMS[choice / 5usize.pow(depth) % 5];
            f = std::sync::Arc::new(move |x| transform(f.clone(), x));
            order += i32::from(differentiates);
            names.push(name);
        }
        println!("inside out: {names:?}");
        let leaf = x.requires_grad();
        let y = f(&leaf);
        assert_close(&y, &exact(order));
        assert_close(&y.sum_all().backward().unwrap().wrt(&leaf), &exact(order + 1));
    }
}

#[test]
fn nested_derivatives_do_not_confuse_their_perturbations() {
    // d/dx (x · d/dy (x + y)) is 1; confusing the two makes it 2.
    let one = Tensor::from(1.0);
    for (_, _, outer) in &TRANSFORMS[..3] {
        for &(_, _, inner) in &TRANSFORMS[..3] {
            let f = move |x: &Tensor| {
                let captured = x.clone();
                x * inner(std::sync::Arc::new(move |y| &captured + y), &Tensor::from(1.0))
            };
            assert_eq!(values(&outer(std::sync::Arc::new(f), &one)), [1.0]);
        }
    }
}

#[test]
fn jacobians_and_hessians_match_closed_forms() {
    let (a, x, v) = (random(&[2, 3], 1), random(&[3], 2), random(&[3], 3));
    let f = |x: &Tensor| a.matmul(x).sin();
    let expected = a.matmul(&x).cos().unsqueeze(1) * &a;
    assert_close(&jacobian(f)(&x), &expected);
    assert_close(&jacobian_forward(f)(&x), &expected);

    let total = |x: &Tensor| f(x).sum_all();
    let curvature = Tensor::einsum("k,ki,kj->ij", &[&-f(&x), &a, &a]);
    assert_close(&hessian(total)(&x), &curvature);
    assert_close(&jacobian(jacobian(total))(&x), &curvature);
    assert_close(&jacobian(jacobian_forward(total))(&x), &curvature);
    assert_close(&hvp(&x, &v, total).unwrap(), &curvature.matmul(&v));
    assert_close(&vmap(hessian(total))(&Tensor::stack(&[&v, &x], 0)).at(1), &curvature);
    assert_eq!(jacobian(|m| m.t())(&a).shape().unwrap(), [3, 2, 2, 3]);
}

#[test]
fn per_example_gradients_of_a_module_equal_a_loop() {
    let cpu = Device::cpu(0);
    let (model, examples) = (Mlp::new(&cpu), batch(5, 1, &cpu));
    let all =
        vmap_at(&examples, |[x, label]| grad_at(&model, |model| model.loss([x, label]))).unwrap();
    for i in 0..5 {
        let one = model.loss([&examples[0].at(i), &examples[1].at(i)]).backward().unwrap();
        model
            .params()
            .iter()
            .for_each(|param| assert_close(&all.wrt(param).at(i), &one.wrt(param)));
    }
}

#[test]
fn a_modules_hessian_product_is_the_slope_of_its_gradient() {
    let cpu = Device::cpu(0);
    let (model, [x, labels]) = (Mlp::new(&cpu), batch(5, 1, &cpu));
    let (weight, direction) = (&model.hidden.weight, random(&[8, 4], 2));
    let mut tangents = Gradients::new();
    tangents.insert(weight, direction.clone()).unwrap();
    let product = hvp(&model, &tangents, |model| model.loss([&x, &labels])).unwrap();

    let gradients = grad_at(&model, |model| model.loss([&x, &labels])).unwrap();
    let reference = (gradients.wrt(weight) * direction).sum_all().backward().unwrap();
    model
        .params()
        .iter()
        .for_each(|param| assert_close(&product.wrt(param), &reference.wrt(param)));
}

#[test]
fn auxiliary_outputs_pass_out_and_unused_inputs_get_zeros() {
    let inputs = (Tensor::from(3.0), vec![Tensor::from([1.0, 2.0])]);
    let ((loss, large), (by_a, by_unused)) =
        value_and_grad_at(&inputs, |(a, _)| (a.square(), a.gt(1))).unwrap();
    assert_eq!(
        [&loss, &large, &by_a, &by_unused[0]].map(values),
        [vec![9.0], vec![1.0], vec![6.0], vec![0.0; 2]]
    );
    assert!(!loss.is_tracked());
}

#[test]
fn no_grad_stops_outer_levels_only() {
    let x = Tensor::from(2.0).requires_grad();
    let inside = no_grad(|| grad(|x| x.square())(&x));
    assert_eq!((values(&inside), inside.is_tracked()), (vec![4.0], false));
    assert_eq!(values(&grad(|x| x * no_grad(|| x.square()))(&x)), [4.0]);
}

#[test]
fn randomness_under_vmap_is_a_choice() {
    let x = Tensor::zeros([2, 3, 4], &Device::cpu(0));
    let noisy = |outer, inner| {
        let options = |randomness| Vmap::new().randomness(randomness);
        vmap_with(&x, options(outer), |x| vmap_with(x, options(inner), |x| x + x.rand_like()))
    };
    let varies_along = |y: &Tensor, axis: i32| {
        y.select(axis, 0).ne(y.select(axis, 1)).any(..).item::<bool>().unwrap()
    };
    for outer in [Randomness::Same, Randomness::Different] {
        for inner in [Randomness::Same, Randomness::Different] {
            let y = noisy(outer, inner).unwrap();
            assert_eq!(
                [0, 1].map(|axis| varies_along(&y, axis)),
                [outer, inner].map(|r| r == Randomness::Different)
            );
        }
    }
    assert_eq!(noisy(Randomness::Error, Randomness::Same).unwrap_err().kind(), ErrorKind::Autograd);
}

#[test]
fn vmap_maps_chosen_axes() {
    let (a, b) = (random(&[3, 5], 1), random(&[3], 2));
    let options = Vmap::new().in_axes([Some(-1), None]).out_axes([1, 0]);
    let (scaled, constant) =
        vmap_with(&(a.clone(), b.clone()), options, |(a, b)| (a * b, b.clone())).unwrap();
    assert_close(&scaled, &(&a * b.unsqueeze(1)));
    assert_close(&constant, &b.broadcast_leading(5));
    assert_eq!(vmap_at(&(a.t(), b), |(a, b)| a * b).unwrap_err().kind(), ErrorKind::Shape);
}

#[test]
fn misuse_inside_a_transform_is_an_error_and_not_a_wrong_value() {
    let x = random(&[2, 3], 1);
    let kind = |result: Result<Tensor>| result.and_then(|y| y.dtype()).unwrap_err().kind();
    assert_eq!(
        kind(vmap_at(&x, |row| row.sum_all().item::<f64>().map(Tensor::from))),
        ErrorKind::Autograd
    );
    assert_eq!(
        kind(grad_at(&x, |x| x.sum_all().backward().map(|_| x.sum_all()))),
        ErrorKind::Autograd
    );
    assert_eq!(kind(grad_at(&Tensor::from(1), |n| n * 2.0)), ErrorKind::Autograd);
    let mut escaped = None;
    let _ = vmap_at(&x, |row| escaped.insert(row.clone()).clone()).unwrap();
    assert_eq!(kind(Ok(escaped.unwrap() + 1.0)), ErrorKind::Autograd);
}

#[test]
fn a_tensor_that_outlives_grad_is_a_plain_value() {
    let mut escaped = None;
    let _ = grad_at(&Tensor::from(2.0), |x| escaped.insert(x.square()).clone()).unwrap();
    let escaped = escaped.unwrap();
    assert!(!escaped.exp().is_tracked());
    assert_eq!(values(&grad(|y| y * &escaped)(&escaped)), [4.0]);
}

#[test]
fn freezing_a_parameter_midway_does_not_shift_the_gradients() {
    let params =
        vec![Param::new(Tensor::from(1.0)).unwrap(), Param::new(Tensor::from(1.0)).unwrap()];
    let gradients = grad_at(&params, |params| {
        params[0].set_trainable(false);
        params[0].tensor() * 10.0 + params[1].tensor() * 3.0
    });
    assert_eq!(values(&gradients.unwrap().wrt(&params[1])), [3.0]);
}

#[test]
fn under_no_grad_a_modules_gradients_hold_no_graph() {
    let device = crate::fixtures::own_device();
    let (model, [x, labels]) = (Mlp::new(&device), batch(1000, 1, &device));
    let in_use = || device.synchronize().map(|()| device.memory().in_use).unwrap();
    let before = in_use();
    let gradients = no_grad(|| grad_at(&model, |model| model.loss([&x, &labels]))).unwrap();
    let own: usize = gradients.iter().map(|(_, gradient)| gradient.numel().unwrap() * 8).sum();
    assert_eq!((gradients.len(), in_use() - before), (4, own));
}
