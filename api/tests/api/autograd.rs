//! Plain `backward`: its graph, its scopes, and the gradients that it returns.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::fixtures::{Mlp, assert_close, batch, own_device, random, values};

#[test]
fn gradients_cross_devices_and_end_on_the_leafs() {
    let (x, w) =
        (random(&[3], 1).requires_grad(), random(&[3], 2).to(&Device::cpu(1)).requires_grad());
    let y = (x.sin().to(&Device::cpu(1)) * &w).to(&Device::cpu(2)).sum_all();
    let gradients = y.backward().unwrap();
    assert_eq!(gradients.wrt(&x).device().unwrap(), Device::cpu(0));
    assert_eq!(gradients.wrt(&w).device().unwrap(), Device::cpu(1));
    assert_close(&gradients.wrt(&x), &(x.cos() * w.to(&Device::cpu(0))));
    assert_close(&gradients.wrt(&w), &x.sin());
}

#[test]
fn complex_inverse_functions_have_derivatives_in_every_quadrant() {
    let z = Tensor::from([0.4, -1.7, -0.3, 2.2]).complex(Tensor::from([1.5, 0.6, -2.0, -0.2]));
    let inverses =
        [Tensor::asin, Tensor::acos, Tensor::atan, Tensor::asinh, Tensor::acosh, Tensor::atanh];
    for f in inverses.into_iter().chain([Tensor::expm1, Tensor::log1p, Tensor::sigmoid]) {
        gradcheck_with(&z, Gradcheck::new().order(2).forward(true), f).unwrap();
    }
}

#[test]
fn no_grad_and_detach_cut_the_graph() {
    let x = Tensor::from(3.0).requires_grad();
    let y = &x * x.detach() * no_grad(|| x.square());
    assert_eq!(values(&y.backward().unwrap().wrt(&x)), [27.0]);
    assert_eq!(no_grad(|| x.exp()).backward().unwrap_err().kind(), ErrorKind::Autograd);
    let _ = std::panic::catch_unwind(|| no_grad(|| panic!("leaves the scope")));
    assert!(x.exp().is_tracked());
}

#[test]
fn an_async_no_grad_holds_only_while_it_is_polled() {
    let x = Tensor::from(1.0).requires_grad();
    let mut polls = 0;
    let mut task = pin!(no_grad_async(std::future::poll_fn(|_| {
        polls += 1;
        if polls == 1 { Poll::Pending } else { Poll::Ready(x.exp()) }
    })));
    let mut poll = || task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    assert!(x.exp().is_tracked());
    assert!(matches!(poll(), Poll::Ready(y) if !y.is_tracked()));
}

#[test]
fn backward_releases_saved_tensors_unless_asked_to_retain_them() {
    let device = own_device();
    let in_use = || device.synchronize().map(|()| device.memory().in_use).unwrap();
    let x = Tensor::ones(1000, &device).requires_grad();
    let loss = x.exp().tanh().sum_all();
    let with_graph = in_use();
    let first = values(&loss.backward_with(Backward::new().retain_graph(true)).unwrap().wrt(&x));
    assert_eq!(in_use(), with_graph);
    assert_eq!(values(&loss.backward().unwrap().wrt(&x)), first);
    assert_eq!((with_graph, in_use()), (12_004, 4004));
    let error = loss.backward().unwrap_err().to_string();
    assert!(error.contains("retain_graph") && error.contains("backward pass of `tanh`"), "{error}");
    drop((x, loss));
    assert_eq!(in_use(), 0);
}

#[test]
fn a_node_saves_only_what_its_rule_needs() {
    let device = own_device();
    let x = Tensor::ones(1000, &device).requires_grad();
    let y = ((&x + 1.0) * 2.0 - &x).flip(0).cumsum(0).sum_all();
    device.synchronize().unwrap();
    assert!(y.is_tracked());
    assert_eq!(device.memory().in_use, 4004);
}

#[test]
fn backward_takes_a_seed_and_a_choice_of_leaves() {
    let (a, b) =
        (Tensor::from([1.0, 2.0]).requires_grad(), Tensor::from([3.0, 4.0]).requires_grad());
    assert_eq!((&a * &b).backward().unwrap_err().kind(), ErrorKind::Autograd);
    let options = Backward::new().gradient(&Tensor::from([1.0, 10.0])).only(&[&b]);
    let gradients = (&a * &b).backward_with(options).unwrap();
    assert_eq!((values(&gradients.wrt(&b)), gradients.len()), (vec![1.0, 20.0], 1));
    assert!(gradients.get(&a).is_none() && gradients.wrt(&a).shape().is_err());
    let misshapen = Backward::new().gradient(&Tensor::from([1.0]));
    assert_eq!((&a * &b).backward_with(misshapen).unwrap_err().kind(), ErrorKind::Shape);
}

#[test]
fn gradients_add_scale_and_measure() {
    let [a, b] = [1.0, 1.0].map(|value| Param::new(Tensor::from(value)).unwrap());
    let mut total = (a.tensor() * 2.0).backward().unwrap();
    total += (a.tensor() * 4.0 + b.tensor() * 8.0).backward().unwrap();
    total.scale(0.5);
    assert_eq!(
        total.iter().map(|(_, gradient)| values(gradient)[0]).collect::<Vec<_>>(),
        [3.0, 4.0]
    );
    assert_eq!(values(&total.norm()), [5.0]);
    let old = total.insert(&a, Tensor::from(0.0)).unwrap().unwrap();
    assert_eq!((values(&old), values(&total.norm())), (vec![3.0], vec![4.0]));
}

#[test]
fn a_loop_over_rows_has_a_linear_backward_pass() {
    let device = own_device();
    let x = Tensor::ones([1000, 100], &device).requires_grad();
    let loss = x.unbind(0).unwrap().iter().map(Tensor::sum_all).reduce(|a, b| a + b).unwrap();
    device.synchronize().unwrap();
    let before = device.memory().allocations;
    assert_eq!(values(&loss.backward().unwrap().wrt(&x)), [1.0; 100_000]);
    assert!(
        device.memory().allocations - before < 10,
        "each row's gradient was padded to the whole"
    );
}

#[test]
fn the_graph_names_ops_and_call_sites() {
    let cpu = Device::cpu(0);
    let (model, [x, labels]) = (Mlp::new(&cpu), batch(2, 1, &cpu));
    let (loss, line) = (model.logits(&x).cross_entropy(&labels), line!());
    let graph = loss.graph().unwrap();
    let last = graph.nodes().last().unwrap();
    assert_eq!(
        (last.op, last.location.file(), last.location.line()),
        ("cross_entropy", file!(), line)
    );
    assert_eq!(graph.nodes().iter().filter(|node| node.leaf.is_some()).count(), 4);
    assert!(
        graph
            .nodes()
            .iter()
            .enumerate()
            .all(|(i, node)| node.inputs.iter().all(|&input| input < i))
    );
    let dot = graph.to_dot();
    assert_eq!(
        dot.matches(" -> ").count(),
        graph.nodes().iter().map(|node| node.inputs.len()).sum::<usize>()
    );
    assert!(
        dot.starts_with("digraph {") && dot.contains("linear: matmul\\nf64[2, 8] on cpu:0"),
        "{dot}"
    );
    assert!(x.graph().unwrap().nodes().is_empty());
}

#[test]
fn no_grad_also_cuts_ops_that_have_nothing_to_do() {
    let idle: [fn(&Tensor) -> Tensor; 8] = [
        |x| x.at(..1),
        |x| x.reshape(1),
        |x| x.to(&Device::cpu(0)),
        |x| x.cast(DType::F64),
        |x| x.dropout(0.0),
        |x| x.real(),
        |x| x.chunk::<1>(0)[0].clone(),
        |x| Tensor::einsum("i->i", &[x]),
    ];
    let x = Tensor::from([3.0]);
    for op in idle {
        assert_eq!(values(&grad(|x| (x * no_grad(|| op(x))).sum_all())(&x)), [3.0]);
        assert!(!no_grad(|| op(&x.requires_grad())).is_tracked());
    }
    assert!(no_grad(|| x.requires_grad()).is_tracked());
}

#[test]
fn a_half_precision_gradient_with_many_terms_adds_up_in_f32() {
    let x = Tensor::ones(2, (&Device::cpu(0), DType::BF16)).requires_grad();
    let whole = Tensor::cat(&[&x; 1000], 0);
    let sliced = Tensor::cat(&(0..2000).map(|i| x.narrow(0, i % 2, 1)).collect::<Vec<_>>(), 0);
    for uses in [whole, sliced] {
        let gradient = uses.sum_all().backward().unwrap().wrt(&x);
        assert_eq!((gradient.dtype().unwrap(), values(&gradient)), (DType::BF16, vec![1000.0; 2]));
    }
}
