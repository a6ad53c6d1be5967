//! Loading by name: all of a module, or nothing.

use std::collections::BTreeMap;

use cantus::ErrorKind;
use cantus::io::{self, Archive};
use cantus::prelude::*;

use super::{Folder, assert_fails, bits, failing_later, load, state};
use crate::fixtures::{Mlp, own_device, values, weights};

fn module<const N: usize>(params: [(&'static str, &Param); N]) -> BTreeMap<&'static str, Param> {
    params.into_iter().map(|(name, param)| (name, param.clone())).collect()
}

fn param(value: f32) -> Param {
    Param::new(Tensor::from([value])).unwrap()
}

#[test]
fn parameters_and_buffers_load_in_their_own_dtype_on_their_own_device() {
    let (folder, device) = (Folder::new(), own_device());
    let count = Param::buffer(Tensor::from(u64::MAX - 1)).unwrap();
    io::save_module(folder.at("m"), &module([("w", &param(1.5)), ("n", &count)])).unwrap();

    let w = Param::new(Tensor::zeros(1, (&device, DType::BF16))).unwrap();
    let n = Param::buffer(Tensor::from(0u64)).unwrap();
    let archive = Archive::open(folder.at("m")).unwrap();
    io::load_module(&archive, &module([("w", &w), ("n", &n)])).unwrap();
    assert_eq!((w.dtype(), w.device(), values(&w.tensor())), (DType::BF16, device, vec![1.5]));
    assert_eq!(n.tensor().item::<u64>().unwrap(), u64::MAX - 1);
}

#[test]
fn every_problem_is_reported_at_once_and_nothing_changes() {
    let (folder, model) = (Folder::new(), Mlp::new(&Device::cpu(0)));
    let before = weights(&model);
    let saved = state([
        ("hidden.weight", Tensor::zeros([8, 4], &Device::cpu(0))),
        ("hidden.bias", Tensor::from([1f32])),
        ("out.bias", Tensor::from([1, 2, 3])),
        ("extra", Tensor::from(1)),
    ]);
    io::save(folder.at("wrong"), &saved).unwrap();
    let words = [
        "wrong",
        "missing: [\"out.weight\"]",
        "unexpected: [\"extra\"]",
        "\"hidden.bias\" is saved as f32[1], but the module has f64[8]",
        "\"out.bias\" is saved as i32[3]",
    ];
    assert_fails(io::load_module(folder.at("wrong"), &model), &words);
    assert_fails(io::load_module_partial(&saved, &model), &words[3..]);
    assert_eq!(weights(&model), before);
}

#[test]
fn a_value_that_fails_late_or_a_lack_of_memory_changes_nothing() {
    let (a, b) = (param(1.), param(2.));
    let saved = state([("a", Tensor::from([7f32])), ("b", failing_later(&Device::cpu(0)))]);
    assert_fails(io::load_module(&saved, &module([("a", &a), ("b", &b)])), &["\"b\""]);

    // The snapshot makes the commit copy `big`, for which there is no room.
    let device = own_device();
    let big = Param::new(Tensor::zeros(1 << 18, &device).contiguous()).unwrap();
    let (_snapshot, ones) = (big.tensor(), Tensor::ones(1 << 18, &device) * 1.0);
    device.synchronize().unwrap();
    device.set_memory_limit(device.memory().in_use + 4096);
    let saved = state([("a", Tensor::from([7f32])), ("big", ones)]);
    let error = io::load_module(&saved, &module([("a", &a), ("big", &big)])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(values(&a.tensor()), [1.]);
}

#[test]
fn tied_parameters_are_saved_once_and_load_under_any_name() {
    let (folder, shared) = (Folder::new(), param(1.));
    let tied = module([("embed", &shared), ("head", &shared)]);
    io::save_module(folder.at("m"), &tied).unwrap();
    assert_eq!(bits(&load(folder.at("m")).unwrap()), bits(&state([("embed", shared.tensor())])));

    let of = |value: f32| Tensor::from([value]);
    for (saved, value) in [
        (state([("embed", of(2.))]), 2.),
        (state([("head", of(3.))]), 3.),
        (state([("embed", of(4.)), ("head", of(4.))]), 4.),
    ] {
        io::load_module(&saved, &tied).unwrap();
        assert_eq!(values(&shared.tensor()), [value]);
    }
    let conflict = state([("embed", of(5.)), ("head", of(6.))]);
    assert_fails(io::load_module(&conflict, &tied), &["embed", "head", "differ"]);
    assert_eq!(values(&shared.tensor()), [4.]);
}

#[test]
fn a_partial_load_says_what_was_left_and_must_match_something() {
    let (a, b) = (param(1.), param(2.));
    let model = module([("a", &a), ("b", &b)]);
    let mut saved = state([("a", Tensor::from([7f32])), ("c", Tensor::from(1))]);
    let left = io::load_module_partial(&saved, &model).unwrap();
    assert_eq!((left.missing, left.unexpected), (vec!["b".to_owned()], vec!["c".to_owned()]));
    assert_eq!(weights(&model), [[7.], [2.]]);
    saved.remove("a");
    assert_fails(io::load_module_partial(&saved, &model), &["missing"]);
}

#[test]
fn two_parameters_of_one_name_are_not_saved_as_one() {
    #[derive(Module)]
    struct Clash {
        a: Vec<Param>,
        #[module(rename = "a.0")]
        b: Param,
    }
    assert_fails(io::state_of(&Clash { a: vec![param(1.)], b: param(2.) }), &["\"a.0\""]);
}
