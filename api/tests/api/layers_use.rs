//! How layers start, fail, and behave in training.

use cantus::ErrorKind;
use cantus::nn::*;
use cantus::prelude::*;

use crate::fixtures::{assert_close, own_device, random, values, weights};

/// Checks each parameter against a uniform distribution within its bound, or zeros for a bound of 0.
#[track_caller]
fn assert_uniform(layer: Result<impl Module>, bounds: &[f64]) {
    let params = layer.unwrap().named_params();
    assert_eq!(params.len(), bounds.len());
    for ((name, param), &bound) in params.into_iter().zip(bounds) {
        let x = param.tensor();
        let count = x.numel().unwrap() as f64;
        let [most, mean, power] =
            [x.abs().amax(..), x.mean_all(), x.square().mean_all()].map(|x| values(&x)[0]);
        // Each limit is at least four standard errors away.
        assert!(most <= bound * 1.000001 && most >= bound * (1.0 - 12.0 / count), "{name}: {most}");
        assert!(mean.abs() <= 2.4 * bound / count.sqrt(), "{name}: {mean}");
        assert!(
            (power - bound * bound / 3.0).abs() <= 1.2 * bound * bound / count.sqrt(),
            "{name}"
        );
    }
}

#[test]
fn layers_start_as_in_pytorch() -> Result<()> {
    let on = (&Device::cpu(0), &Generator::new(1));
    let root = |fan: f64| fan.sqrt().recip();
    let grouped = || ConvOptions::new().groups(2);
    assert_uniform(Conv1d::new(10, 200, 5, on), &[root(50.0); 2]);
    assert_uniform(Conv2d::new_with(8, 200, [2, 3], grouped(), on), &[root(24.0); 2]);
    assert_uniform(ConvTranspose1d::new(10, 200, 5, on), &[root(1000.0); 2]);
    assert_uniform(ConvTranspose2d::new_with(8, 200, 3, grouped(), on), &[root(900.0); 2]);
    assert_uniform(Lstm::new(10, 64, on), &[0.125; 4]);
    assert_uniform(Gru::new(10, 64, on), &[0.125; 4]);
    let xavier = |rows: f64, columns: f64| (6.0 / (rows + columns)).sqrt();
    assert_uniform(MultiheadAttention::new(64, 4, on), &[xavier(192.0, 64.0), 0.0, 0.125, 0.0]);
    let [q, k] = [xavier(64.0, 64.0), xavier(64.0, 16.0)];
    let narrow = AttentionOptions::new().key_width(16);
    assert_uniform(MultiheadAttention::new_with(64, 4, narrow, on), &[q, k, q, 0.0, 0.125, 0.0]);

    let table = Embedding::new_with(201, 200, EmbeddingOptions::new().padding_index(-1), on)?;
    let [rows, padding] = table.weight.tensor().split([200, 1], 0);
    assert_eq!(values(&padding), [0.0; 200]);
    for (power, moment, limit) in [(1, 0.0, 0.02), (2, 1.0, 0.03), (4, 3.0, 0.2)] {
        assert!((values(&rows.pow(power).mean_all())[0] - moment).abs() < limit);
    }
    let affine = [[1.0; 2], [0.0; 2]];
    assert_eq!(weights(&LayerNorm::new(2, on)?), affine);
    assert_eq!(weights(&GroupNorm::new(1, 2, on)?), affine);
    assert_eq!(weights(&BatchNorm::new(2, on)?), affine);
    assert_eq!(weights(&RmsNorm::new(2, on)?), affine[..1]);
    Ok(())
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("nothing failed with `{cause}`") };
    let (text, here) = (error.to_string(), std::panic::Location::caller());
    assert!(text.contains(cause), "{text}");
    assert!(text.contains(&format!("{}:{}", here.file(), here.line())), "{text}");
}

#[test]
fn absurd_constructor_arguments_are_errors_at_the_users_line() {
    let (d, huge) = (&own_device(), usize::MAX);
    d.set_memory_limit(1 << 20);
    assert_refused(Linear::new(huge, 2, d), "elements");
    assert_refused(Linear::new(1 << 10, 1 << 10, d), "memory");
    assert_refused(Linear::new(2, 2, (d, DType::I32)), "i32");
    let padded = |row| EmbeddingOptions::new().padding_index(row);
    assert_refused(Embedding::new_with(3, 2, padded(3), d), "padding index 3");
    assert_refused(Embedding::new_with(0, 2, padded(0), d), "padding index 0");
    let conv = ConvOptions::new;
    assert_refused(Conv1d::new(1, 1, 0, d), "kernel cannot be [0]");
    assert_refused(Conv2d::new(1, 1, [3, 3, 3], d), "2 spatial axes");
    assert_refused(Conv2d::new(huge, huge, huge, d), "elements");
    assert_refused(Conv2d::new_with(4, 3, 1, conv().groups(2), d), "3 channels");
    assert_refused(Conv2d::new_with(0, 0, 1, conv().groups(0), d), "0 groups");
    assert_refused(Conv2d::new_with(1, 1, 1, conv().stride(0), d), "stride");
    assert_refused(Conv2d::new_with(1, 1, 1, conv().padding(-1), d), "padding");
    assert_refused(Conv1d::new_with(1, 1, 1, conv().same_size(true).stride(2), d), "same_size");
    assert_refused(Conv1d::new_with(1, 1, 1, conv().output_padding(1), d), "transposed");
    assert_refused(ConvTranspose1d::new_with(1, 1, 1, conv().output_padding(1), d), "below");
    assert_refused(LayerNorm::new((), d), "shape cannot be []");
    assert_refused(RmsNorm::new_with(2, NormOptions::new().eps(f64::NAN), d), "eps");
    assert_refused(GroupNorm::new(4, 6, d), "4 groups");
    assert_refused(BatchNorm::new_with(2, BatchNormOptions::new().momentum(2.0), d), "momentum");
    assert_refused(Dropout::new(1.5), "1.5");
    let with = AttentionOptions::new;
    assert_refused(MultiheadAttention::new(8, 0, d), "0 heads");
    assert_refused(MultiheadAttention::new(8, 3, d), "3 heads");
    assert_refused(MultiheadAttention::new(huge, 1, d), "elements");
    assert_refused(MultiheadAttention::new_with(8, 4, with().kv_heads(0), d), "0 key heads");
    assert_refused(MultiheadAttention::new_with(8, 4, with().dropout(-1.0), d), "probability");
    assert_refused(MultiheadAttention::new_with(6, 2, with().rotary(Rotary::new()), d), "pairs");
    assert_refused(Lstm::new(2, 0, d), "hidden");
    assert_refused(Lstm::new(2, huge, d), "elements");
    assert_refused(Gru::new_with(2, 2, RecurrentOptions::new().layers(0), d), "layers");
    assert_refused(Gru::new_with(2, 2, RecurrentOptions::new().layers(huge), d), "layers");
}

#[test]
fn bad_inputs_are_errors_at_the_users_line() -> Result<()> {
    let d = &Device::cpu(0);
    let (x, ints) = (&Tensor::ones([2, 3, 5], d), &Tensor::from([9]));
    assert_refused(ints.apply(&Embedding::new(4, 2, d)?).wait(), "9");
    assert_refused(x.apply(&Conv1d::new(4, 2, 1, d)?).shape(), "4 input channels");
    assert_refused(x.apply(&LayerNorm::new(4, d)?).shape(), "normalised shape");
    let bare = NormOptions::new().affine(false);
    assert_refused(x.apply(&GroupNorm::new_with(1, 4, bare, d)?).shape(), "[batch, 4, ..]");
    assert_refused(x.apply(&BatchNorm::new(4, d)?).shape(), "[batch, 4, ..]");
    assert_refused(ints.apply(&Dropout::new(0.5)?).shape(), "floating-point");
    assert_refused(x.apply(&MultiheadAttention::new(4, 2, d)?).shape(), "MultiheadAttention");
    let (layer, call) = (MultiheadAttention::new(5, 1, d)?, Attend::new);
    assert_refused(layer.forward_with(x, call().source(x, &x.at(..1))).shape(), "batch");
    let floats = &x.at((.., .., 0));
    assert_refused(layer.forward_with(x, call().key_mask(floats)).shape(), "must be bool");
    assert_refused(layer.forward_with(x, call().key_mask(&x.gt(0))).shape(), "shape [2, 3]");
    assert_refused(KvCache::new(2).append(x, x)[0].shape(), "capacity of 2");
    assert_refused(Rotary::new().rotate(x, 0).shape(), "pairs");
    assert_refused(x.apply(&Lstm::new(4, 2, d)?).shape(), "[batch, time, 4]");
    assert_refused(x.at((.., ..0)).apply(&Gru::new(5, 2, d)?).shape(), "one step");
    assert_refused(Gru::new(5, 2, d)?.forward_with(x, Some(x))[1].shape(), "[1, 2, 2]");
    let net = Sequential::new().then_fn(Tensor::gelu).then(Linear::new(4, 1, d)?);
    assert_refused(x.apply(&net).shape(), "`linear`");
    let net = Sequential::new().then_fn(Tensor::logical_not).then_fn(Tensor::gelu);
    assert_refused(x.apply(&net).shape(), "`gelu`");
    assert_refused(x.apply(&Sequential::new().then_fn(|x| x.sum(7))).shape(), "`sum`");
    Ok(())
}

#[test]
fn dropout_acts_in_training_only() -> Result<()> {
    let (cpu, x) = (&Device::cpu(0), random(&[10, 20, 8], 1));
    let kept = x.apply(&Dropout::new(0.25)?) / &x;
    assert!(values(&kept).iter().all(|&k| k == 0.0 || (k - 4.0 / 3.0).abs() < 1e-12));
    assert!((values(&kept.mean_all())[0] - 1.0).abs() < 0.1);

    let net = |p| -> Result<Sequential> {
        let on = (cpu, DType::F64, &Generator::new(1));
        let attention = MultiheadAttention::new_with(8, 2, AttentionOptions::new().dropout(p), on)?;
        Ok(Sequential::new().then(attention))
    };
    let (mut dropping, plain) = (net(0.5)?, x.apply(&net(0.0)?));
    assert!(values(&(x.apply(&dropping) - &plain).abs().amax(..))[0] > 0.01);
    dropping = dropping.then(Dropout::new(0.5)?);
    dropping.set_training(false);
    assert_close(&x.apply(&dropping), &plain);
    Ok(())
}

#[test]
fn running_statistics_skip_a_failed_batch_and_a_checkpoints_second_run() -> Result<()> {
    let device = own_device();
    let (layer, x) = (BatchNorm::new(1, &device)?, Tensor::new([[9f32], [11.0]], &device));
    let state =
        || Vec::from_iter(layer.named_buffers().iter().map(|(_, b)| values(&b.tensor())[0]));
    assert!(x.at(Tensor::new([0, 5], &device)).apply(&layer).wait().is_err());
    assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::Index);
    assert!(x.at(..1).apply(&layer).shape().is_err());
    assert_eq!(state(), [0.0, 1.0, 0.0]);

    let inner = layer.clone();
    checkpoint(&x, move |x| inner.forward(x)).square().sum_all().backward()?;
    assert_eq!(state(), [1.0, 1.1f32.into(), 1.0]);
    grad_at(&layer, |layer| x.apply(layer).square().sum_all())?;
    assert_eq!(x.cast(DType::BF16).apply(&layer).dtype()?, DType::BF16);
    assert_eq!(state()[2], 3.0);
    Ok(())
}

#[test]
fn a_sequential_is_copied_deeply_and_trains_on_several_devices() -> Result<()> {
    let on = (&Device::cpu(0), DType::F64, &Generator::new(1));
    let mut net = Sequential::new()
        .then(Linear::new(4, 4, on)?)
        .then_fn(Tensor::tanh)
        .then(Gru::new(4, 4, on)?)
        .then(Linear::new(4, 4, on)?);
    assert!(net.get::<Linear>(1).is_none() && net.get::<Linear>(4).is_none() && net.len() == 4);
    net.get_mut::<Linear>(3).unwrap().weight = net.get::<Linear>(0).unwrap().weight.clone();
    let (x, before) = (random(&[6, 2, 4], 2), weights(&net));
    assert_eq!(before.len(), 7);

    let parallel = DataParallel::new(net.deep_copy()?, &[Device::cpu(0), own_device()])?;
    let loss = |net: &Sequential, [x]: [&Tensor; 1]| x.apply(net).square().mean_all();
    optim::Sgd::new(parallel.params(), 0.1).step(&parallel.backward([&x], loss)?.1)?;
    assert_eq!(weights(&net), before);
    optim::Sgd::new(net.params(), 0.1).step(&loss(&net, [&x]).backward()?)?;
    assert_ne!(weights(&net), before);
    let wanted = x.apply(&net);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_close(&x.apply(parallel.module()), &wanted));
    });
    Ok(())
}

#[test]
fn every_layer_trains_under_autocast_and_runs_in_half_precision() -> Result<()> {
    let on = (&Device::cpu(0), &Generator::new(1));
    let attention = AttentionOptions::new().causal(true).kv_heads(1).rotary(Rotary::new());
    let mut net = Sequential::new()
        .then(Embedding::new_with(9, 8, EmbeddingOptions::new().padding_index(0), on)?)
        .then(Conv1d::new(6, 4, 1, on)?)
        .then(BatchNorm::new_with(4, BatchNormOptions::new().momentum(None), on)?)
        .then(ConvTranspose1d::new(4, 4, 1, on)?)
        .then(GroupNorm::new(2, 4, on)?)
        .then(MultiheadAttention::new_with(8, 2, attention, on)?)
        .then(Lstm::new(8, 8, on)?)
        .then(RmsNorm::new(8, on)?)
        .then(Gru::new_with(8, 4, RecurrentOptions::new().bidirectional(true), on)?)
        .then(LayerNorm::new(8, on)?)
        .then(Linear::new(8, 3, on)?);
    let tokens = Tensor::randint([5, 6], 0..9, on);
    let (exact, mixed) = (tokens.apply(&net), autocast(DType::BF16, || tokens.apply(&net)));
    let [want, got] = [&exact, &mixed].map(|y| y.square().mean_all().backward().unwrap());
    for (name, param) in net.named_params() {
        assert_eq!(got.wrt(&param).dtype()?, DType::F32);
        let error = (got.wrt(&param) - want.wrt(&param)).norm(..) / want.norm();
        assert!(values(&error)[0] < 0.05, "{name}");
    }
    net.cast_to(DType::BF16)?;
    for y in [mixed, tokens.apply(&net)] {
        assert_eq!(y.dtype()?, DType::BF16);
        assert!(values(&((y - &exact).norm(..) / exact.norm(..)))[0] < 0.05);
    }
    Ok(())
}
