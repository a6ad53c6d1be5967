//! The workloads. Each makes its random inputs once, and computes everything anew in each step.

use cantus::prelude::*;

use crate::Step;
use crate::models::{Cnn, Gpt, GptSize, Mlp};

/// A piece of work that `peer.py` also does, under the same name.
pub struct Workload {
    /// Its name on the command line and in the output.
    pub name: &'static str,
    /// Makes its inputs on a device.
    pub prepare: fn(&Device) -> Result<Step>,
}

/// All of them, in the order of the report.
pub static WORKLOADS: [Workload; 11] = [
    Workload { name: "tiny-chain", prepare: tiny_chain },
    Workload { name: "tiny-read", prepare: tiny_read },
    Workload { name: "rnn-step", prepare: rnn_step },
    Workload { name: "elementwise", prepare: elementwise },
    Workload { name: "softmax", prepare: |device| on_random(LARGE, device, |[x]| x.softmax(-1)) },
    Workload { name: "sum-rows", prepare: |device| on_random(LARGE, device, |[x]| x.sum(1)) },
    Workload { name: "sum-columns", prepare: |device| on_random(LARGE, device, |[x]| x.sum(0)) },
    Workload { name: "matmul", prepare: matmul },
    Workload { name: "mlp-step", prepare: mlp_step },
    Workload { name: "cnn-step", prepare: cnn_step },
    Workload { name: "gpt-step", prepare: gpt_step },
];

const TINY: &[usize] = &[16];
const LARGE: &[usize] = &[4096, 4096];

fn on_random<const N: usize>(
    shape: &[usize],
    device: &Device,
    compute: fn(&[Tensor; N]) -> Tensor,
) -> Result<Step> {
    let inputs = std::array::from_fn(|_| Tensor::randn(shape, device));
    Ok(Box::new(move || Ok(vec![compute(&inputs)])))
}

fn tiny_chain(device: &Device) -> Result<Step> {
    on_random(TINY, device, |[x, y]| (0..10_000).fold(x.clone(), |z, _| z + y))
}

fn tiny_read(device: &Device) -> Result<Step> {
    let (x, y) = (Tensor::randn(TINY, device), Tensor::randn(TINY, device));
    Ok(Box::new(move || {
        for _ in 0..1_000 {
            (&x + &y).sum_all().item::<f32>()?;
        }
        Ok(Vec::new())
    }))
}

fn rnn_step(device: &Device) -> Result<Step> {
    let (length, batch, width) = (200, 8, 64);
    let weight = || Param::new(Tensor::randn([width, width], device) / 8.0);
    let (input, recurrent) = (weight()?, weight()?);
    let xs = Tensor::randn([length, batch, width], device);
    let device = device.clone();
    Ok(Box::new(move || {
        let (w, u) = (input.tensor(), recurrent.tensor());
        let mut h = Tensor::zeros([batch, width], &device);
        for time in 0..length {
            h = (xs.select(0, time).matmul(&w) + h.matmul(&u)).tanh();
        }
        let gradients = h.square().mean_all().backward()?;
        Ok(gradients.iter().map(|(_, gradient)| gradient.clone()).collect())
    }))
}

fn elementwise(device: &Device) -> Result<Step> {
    on_random(LARGE, device, |[a, b, c, d]| (a * b + c).tanh() * d)
}

fn matmul(device: &Device) -> Result<Step> {
    on_random(&[1024, 1024], device, |[a, b]| a.matmul(b))
}

fn training(model: impl Module + Forward + 'static, x: Tensor, labels: Tensor) -> Result<Step> {
    let mut optimizer = optim::AdamW::new(model.params(), 1e-3);
    let count = labels.numel()?;
    Ok(Box::new(move || {
        let loss = model.forward(&x).reshape((count, -1)).cross_entropy(&labels.reshape(count));
        optimizer.step(&loss.backward()?)?;
        Ok(vec![loss])
    }))
}

fn mlp_step(device: &Device) -> Result<Step> {
    let images = Tensor::randn([128, 784], device);
    training(Mlp::new(device)?, images, Tensor::randint(128, 0..10, device))
}

fn cnn_step(device: &Device) -> Result<Step> {
    let images = Tensor::randn([64, 1, 28, 28], device);
    training(Cnn::new(device)?, images, Tensor::randint(64, 0..10, device))
}

fn gpt_step(device: &Device) -> Result<Step> {
    let size = GptSize { vocabulary: 65, context: 64, layers: 4, width: 128, heads: 4 };
    let tokens = || Tensor::randint([12, size.context], 0..size.vocabulary, device);
    training(Gpt::new(size, device)?, tokens(), tokens())
}
