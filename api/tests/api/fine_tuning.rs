//! Fine-tuning, written as a user would: a saved network gets a new head with an op of the user's own,
//! and its body stays frozen.

use std::path::Path;

use cantus::prelude::*;
use cantus::{CustomOp, io};

use crate::fixtures::{own_device, weights};

const WIDTH: usize = 32;

/// `x + sin²(a x) / a`, with a learned `a` for each feature.
struct Snake;

impl CustomOp for Snake {
    fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
        let x = &inputs[0];
        Ok(Tensor::kernel(inputs, x.shape()?, DType::F64, |inputs, output| {
            let (xs, rates) = (inputs[0].as_slice::<f64>()?, inputs[1].as_slice::<f64>()?);
            let pairs = xs.iter().zip(rates.iter().cycle());
            for (y, (x, a)) in output.as_mut_slice::<f64>()?.iter_mut().zip(pairs) {
                *y = x + (a * x).sin().powi(2) / a;
            }
            Ok(())
        }))
    }

    fn backward(&self, inputs: &[Tensor], y: &Tensor, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let (x, a) = (&inputs[0], &inputs[1]);
        let wave = (2.0 * a * x).sin();
        let by_rate = dy * (x * &wave - (y - x)) / a;
        Ok(vec![Some(dy * (wave + 1.0)), Some(by_rate.sum_to_shape(a.shape()?))])
    }
}

#[derive(Module, Clone)]
struct Head {
    rates: Param,
    out: nn::Linear,
}

impl Forward for Head {
    fn forward(&self, x: &Tensor) -> Tensor {
        Tensor::custom(Snake, &[x, &self.rates.tensor()]).apply(&self.out)
    }
}

#[derive(Module)]
struct Net<H> {
    body: nn::Sequential,
    head: H,
}

impl<H: Forward> Forward for Net<H> {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.apply(&self.body).apply(&self.head)
    }
}

type On<'a> = (&'a Device, DType, &'a Generator);

fn body(on: On) -> Result<nn::Sequential> {
    Ok(nn::Sequential::new()
        .then(nn::Linear::new(2, WIDTH, on)?)
        .then(nn::BatchNorm::new(WIDTH, on)?)
        .then_fn(Tensor::relu))
}

fn quadrant(points: &Tensor) -> Tensor {
    points.at((.., 0)).gt(0) * 2 + points.at((.., 1)).gt(0)
}

fn is_outside_circle(points: &Tensor) -> Tensor {
    points.norm(-1).gt(1.2).cast(DType::I64)
}

/// Trains all that is not frozen, and gives the accuracy on new points.
fn train(net: &(impl Module + Forward), label: fn(&Tensor) -> Tensor, on: On) -> Result<f64> {
    let mut optimizer = optim::AdamW::new(net.params(), 0.03);
    for _ in 0..200 {
        let points = Tensor::randn([64, 2], on);
        optimizer.step(&points.apply(net).cross_entropy(&label(&points)).backward()?)?;
    }
    let points = Tensor::randn([1000, 2], on);
    no_grad(|| points.apply(net).argmax(-1).eq(label(&points)).cast(DType::F64).mean_all()).item()
}

fn pretrain(path: &Path, on: On) -> Result<()> {
    let net = Net { body: body(on)?, head: nn::Linear::new(WIDTH, 4, on)? };
    assert!(train(&net, quadrant, on)? > 0.9);
    io::save_module(path, &net)
}

#[test]
fn a_new_head_learns_on_a_body_that_does_not_change() -> Result<()> {
    let (folder, cpu, random) = (tempfile::tempdir()?, Device::cpu(0), Generator::new(1));
    let (path, on) = (folder.path().join("pretrained.safetensors"), (&cpu, DType::F64, &random));
    pretrain(&path, on)?;
    let rates = Tensor::ones(WIDTH, on);
    gradcheck(&[Tensor::randn([2, WIDTH], on), &rates * 0.7], |pair| Tensor::custom(Snake, pair))?;

    let head = Head { rates: Param::new(rates)?, out: nn::Linear::new(WIDTH, 2, on)? };
    let mut net = Net { body: body(on)?, head };
    let left = io::load_module_partial(&path, &net)?;
    assert_eq!(left.missing, ["head.rates", "head.out.weight", "head.out.bias"]);
    assert_eq!(left.unexpected, ["head.bias", "head.weight"]);
    net.body.set_trainable(false);
    net.body.set_training(false);
    assert_eq!(net.summary().trainable, 3 * WIDTH as u128 + 2);

    let head_before = weights(&net.head);
    let accuracy = train(&net, is_outside_circle, on)?;
    assert!(accuracy > 0.9, "{accuracy}");
    assert!(weights(&net.head).iter().zip(&head_before).all(|(now, before)| now != before));
    let saved = io::load(&path, &cpu)?;
    for (name, now) in io::state_of(&net.body)? {
        assert!(now.eq(&saved[&format!("body.{name}")]).all(..).item::<bool>()?, "{name} changed");
    }
    Ok(())
}

#[test]
fn the_usual_mistakes_are_explained() -> Result<()> {
    let (cpu, random) = (Device::cpu(0), Generator::new(1));
    let on = (&cpu, DType::F64, &random);
    let net = |classes| {
        Result::<_>::Ok(Net { body: body(on)?, head: nn::Linear::new(WIDTH, classes, on)? })
    };
    let (old, new, points) = (net(4)?, net(2)?, Tensor::randn([4, 2], on));
    let says = |outcome: Result<()>, advice: &str| {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
        assert_eq!(error.location().unwrap().file(), file!());
    };
    says(io::load_module_partial(&io::state_of(&old)?, &new).map(drop), "remove its name");
    says(points.apply(&new).cross_entropy(&points.norm(-1).gt(1)).wait(), "`.cast()`");
    new.body.set_trainable(false);
    says(points.apply(&new).sum_all().backward()?.wrt(&new.body.params()[0]).wait(), "frozen");
    new.set_trainable(false);
    says(points.apply(&new).sum_all().backward().map(drop), "frozen");
    Ok(())
}

#[test]
fn a_module_without_data_gets_its_values_on_a_device() -> Result<()> {
    let tied = |device: &Device| {
        let table = nn::Embedding::new(256, 64, (device, DType::F64))?;
        let head = nn::Linear { weight: table.weight.clone(), bias: None };
        let body = nn::Sequential::new().then(table).then(nn::BatchNorm::new(64, device)?);
        Result::<_>::Ok(Net { body, head })
    };
    let (folder, device, trained) = (tempfile::tempdir()?, own_device(), tied(&Device::cpu(0))?);
    let (path, mut net) = (folder.path().join("weights"), tied(&Device::meta())?);
    io::save_module(&path, &trained.head)?;
    assert!(io::load_module_to(&path, &mut net, &device).is_err());
    assert!(net.params().iter().all(|param| param.device() == Device::meta()));

    io::save_module(&path, &trained)?;
    net.head.set_trainable(false);
    io::load_module_to(&path, &mut net, &device)?;
    assert_eq!(weights(&net), weights(&trained));
    let (summary, buffers) = (net.summary(), net.named_buffers());
    assert_eq!((summary.params, summary.trainable), (256 * 64 + 128, 128));
    assert!(buffers.len() == 3 && buffers.iter().all(|(_, buffer)| buffer.device() == device));
    assert!((device.memory().peak as u128) < summary.bytes * 11 / 10, "{:?}", device.memory());

    let mut replicas = DataParallel::new(trained.body, &[device.clone(), own_device()])?;
    let error = io::load_module_to(&io::state_of(&net.body)?, &mut replicas, &device).unwrap_err();
    assert!(error.to_string().contains("replicas keep their devices"), "{error}");
    Ok(())
}
