//! The derive, and parameters as shared cells.

use std::collections::BTreeMap;

use cantus::ErrorKind;
use cantus::prelude::*;

use crate::fixtures::{Mlp, batch, own_device, values, weights};

fn param(value: f64) -> Param {
    Param::new(Tensor::from(value)).unwrap()
}

fn names(list: Vec<(String, Param)>) -> Vec<String> {
    list.into_iter().map(|(name, _)| name).collect()
}

#[derive(Module, Clone)]
struct Mode(#[module(training)] bool, bool);

#[derive(Module, Clone)]
enum Either {
    Nothing,
    Pair(Param, Box<Mode>),
}

#[derive(Module, Clone)]
struct Everything<M, Unused> {
    r#type: Param,
    #[module(rename = "")]
    flat: M,
    #[module(rename = "ln.f")]
    renamed: Option<Param>,
    absent: Option<Param>,
    list: Vec<[Either; 2]>,
    map: BTreeMap<String, Param>,
    count: Param,
    path: usize,
    #[module(skip)]
    _skipped: (Param, Unused),
}

#[test]
fn the_derive_names_every_parameter_and_passes_on_the_mode() {
    let mut module = Everything {
        r#type: param(0.0),
        flat: nn::Linear { weight: param(0.5), bias: None },
        renamed: Some(param(1.0)),
        absent: None,
        list: vec![[Either::Nothing, Either::Pair(param(2.0), Box::new(Mode(true, true)))]],
        map: [("key".to_owned(), param(3.0))].into(),
        count: Param::buffer(Tensor::from(0)).unwrap(),
        path: 7,
        _skipped: (param(4.0), ()),
    };
    assert_eq!(names(module.named_params()), ["type", "weight", "ln.f", "list.0.1.0", "map.key"]);
    assert_eq!(names(module.named_buffers()), ["count"]);
    module.set_training(false);
    assert!(matches!(&module.list[0][1], Either::Pair(_, mode) if !mode.0 && mode.1));
}

#[test]
fn clones_share_parameters_and_deep_copies_keep_only_their_ties() {
    let tied = param(1.0);
    let module = vec![tied.clone(), tied.clone(), param(2.0)];
    let (clone, copy) = (module.clone(), module.deep_copy().unwrap());
    assert_eq!(names(module.named_params()), ["0", "2"]);
    tied.set(&Tensor::from(5.0)).unwrap();
    copy[0].set(&Tensor::from(7.0)).unwrap();
    let read = |module: &[Param]| {
        module.iter().map(|param| values(&param.tensor())[0]).collect::<Vec<_>>()
    };
    assert_eq!([read(&clone), read(&copy)], [[5.0, 5.0, 2.0], [7.0, 7.0, 2.0]]);
    let gradients = (module[0].tensor() + module[1].tensor()).backward().unwrap();
    assert_eq!(values(&gradients.wrt(&tied)), [2.0]);
}

#[test]
fn a_frozen_parameter_has_no_gradient_and_stays_frozen_when_moved() {
    let device = own_device();
    let mut model = Mlp::new(&Device::cpu(0));
    let before = weights(&model);
    model.hidden.weight.set_trainable(false);
    model.move_to(&device).unwrap();
    assert_eq!(weights(&model), before);
    let gradients = model.loss(batch(3, 1, &device).each_ref()).backward().unwrap();
    let has_gradient: Vec<_> =
        model.params().iter().map(|param| gradients.get(param).is_some()).collect();
    assert_eq!(has_gradient, [false, true, true, true]);
}

#[test]
fn an_update_changes_all_parameters_or_none() {
    let devices = [own_device(), own_device()];
    let [a, b] = devices.each_ref().map(|device| Param::new(Tensor::new([1.0], device)).unwrap());
    let (old, read) = (a.tensor(), || [&a, &b].map(|param| values(&param.tensor())[0]));
    let late_failure = b.tensor().at(Tensor::new([5], &devices[1]));
    Param::update_all(&[(&a, &(a.tensor() + 1.0)), (&b, &late_failure)]).unwrap();
    assert_eq!(read(), [1.0, 1.0]);
    assert_eq!(devices[0].synchronize().unwrap_err().kind(), ErrorKind::Index);
    devices[1].synchronize().unwrap();

    for (condition, expected) in [(false, [1.0, 1.0]), (true, [2.0, 3.0])] {
        let updates = [(&a, &(a.tensor() * 2.0)), (&b, &(b.tensor() * 3.0))];
        Param::update_all_if(&Tensor::from(condition), &updates).unwrap();
        assert_eq!(read(), expected);
    }
    assert_eq!(values(&old), [1.0], "a tensor that was read from a parameter is a value");
    assert!(a.set(&Tensor::new([1.0, 2.0], &devices[0])).is_err() && a.set(&b.tensor()).is_err());
    assert!(Param::update_all(&[(&a, &old), (&a, &old)]).is_err());
    assert_eq!(read(), [2.0, 3.0]);
}

#[test]
fn two_parameters_can_swap_their_values() {
    let (a, b) = (param(1.0), param(2.0));
    Param::update_all(&[(&a, &b.tensor()), (&b, &a.tensor())]).unwrap();
    assert_eq!(weights(&vec![a, b]), [[2.0], [1.0]]);
}

#[test]
fn a_linear_layer_starts_as_in_pytorch() {
    let layer = nn::Linear::new(400, 300, (&Device::cpu(0), &Generator::new(1))).unwrap();
    assert_eq!((layer.weight.shape(), layer.weight.dtype()), (&[300, 400][..], DType::F32));
    let weight = layer.weight.tensor();
    assert!((0.0499..=0.050001).contains(&values(&weight.abs().amax(..))[0]));
    assert!((values(&weight.std(..))[0] - 0.05 / 3f64.sqrt()).abs() < 2e-4);
}

#[test]
fn a_move_that_runs_out_of_memory_leaves_the_module_as_it_was() {
    let (mut model, small) = (Mlp::new(&Device::cpu(0)), own_device());
    let before = weights(&model);
    small.set_memory_limit(400);
    assert_eq!(model.move_to(&small).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(weights(&model), before);
    assert!(model.params().iter().all(|param| param.device() == Device::cpu(0)));
}

#[test]
fn a_kernel_can_take_a_parameter_while_an_update_waits_for_room() {
    let device = own_device();
    let weight = Param::new(Tensor::zeros(1, &device)).unwrap();
    let (one, seen) = (Tensor::ones(1, &device), weight.clone());
    let taken = Tensor::kernel(&[&one], 1, DType::F32, move |_, _| {
        // Long enough for the updates below to fill the queue.
        std::thread::sleep(std::time::Duration::from_millis(300));
        seen.tensor().shape().map(drop)
    });
    (0..2000).for_each(|_| weight.set(&one).unwrap());
    taken.wait().unwrap();
    assert_eq!(values(&weight.tensor()), [1.0]);
}

/// An embedding, a batch norm, and a head that is tied to the embedding.
fn tied_net(device: &Device) -> nn::Sequential {
    let tokens = nn::Embedding::new(1000, 4, device).unwrap();
    let head = nn::Linear { weight: tokens.weight.clone(), bias: None };
    nn::Sequential::new().then(tokens).then(nn::BatchNorm::new(4, device).unwrap()).then(head)
}

#[test]
fn a_cast_changes_floating_state_only_and_keeps_ties_and_freezing() {
    let device = own_device();
    let mut net = tied_net(&device);
    let dtypes = |net: &nn::Sequential| {
        let all = [net.named_params(), net.named_buffers()].concat();
        Vec::from_iter(all.iter().map(|(_, param)| param.dtype().name()))
    };
    net.params()[1].set_trainable(false);
    let before = weights(&net);
    assert_eq!(net.cast_to(DType::I32).unwrap_err().kind(), ErrorKind::DType);
    device.set_memory_limit(30_000);
    assert_eq!(net.cast_to(DType::F64).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(dtypes(&net), ["f32", "f32", "f32", "f32", "f32", "i64"]);
    device.set_memory_limit(1 << 20);
    net.cast_to(DType::F64).unwrap();
    assert_eq!(dtypes(&net), ["f64", "f64", "f64", "f64", "f64", "i64"]);
    assert_eq!(weights(&net), before);
    assert_eq!(Vec::from_iter(net.params().iter().map(Param::is_trainable)), [true, false, true]);
}

#[test]
fn a_whole_module_freezes_and_thaws() {
    let model = Mlp::new(&Device::cpu(0));
    let count = || model.loss(batch(3, 1, &Device::cpu(0)).each_ref()).backward().unwrap().len();
    model.hidden.set_trainable(false);
    assert_eq!(count(), 2);
    model.set_trainable(true);
    assert_eq!(count(), 4);
}

#[test]
fn a_summary_counts_a_tied_parameter_once() {
    let net = tied_net(&Device::cpu(0));
    net.params()[2].set_trainable(false);
    let table = "\
name                   shape      dtype  device  count  role
0.weight               [1000, 4]  f32    cpu:0   4,000  trainable
1.weight               [4]        f32    cpu:0       4  trainable
1.bias                 [4]        f32    cpu:0       4  frozen
1.running_mean         [4]        f32    cpu:0       4  buffer
1.running_var          [4]        f32    cpu:0       4  buffer
1.num_batches_tracked  []         i64    cpu:0       1  buffer
2.weight               [1000, 4]  f32    cpu:0   4,000  tied to 0.weight
4,008 parameters (4,004 trainable), 9 in buffers, 16,072 bytes";
    assert_eq!(net.summary().to_string(), table);
}
