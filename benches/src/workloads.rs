//! The workloads. Each makes its random inputs once, and computes everything anew in each step.

use cantus::prelude::*;

use crate::Step;
use crate::models::{Gpt, GptSize, class_loss, cnn, mlp};

/// A piece of work that `peer.py` also does, under the same name.
pub struct Workload {
    /// Its name on the command line and in the output.
    pub name: &'static str,
    /// Where it runs when no workload is named.
    pub listed: Listed,
    /// Makes its inputs on a device, with some multiple of the usual batch, rows or length.
    pub prepare: fn(&Device, usize) -> Result<Prepared>,
}

/// The devices that a workload is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listed {
    /// All of them.
    Everywhere,
    /// GPUs and the meta device.
    OffCpu,
    /// None: it is for counting launches, and is not compared.
    Nowhere,
}

/// A workload that is ready to run.
pub struct Prepared {
    /// One iteration.
    pub step: Step,
    /// The least that an iteration costs.
    pub cost: Cost,
}

/// The size of an iteration, and what no implementation can avoid.
pub struct Cost {
    /// The elements of the input that grows with the scale.
    pub elements: usize,
    /// Two for each term of a matrix product or convolution. Where there is neither, one for each
    /// arithmetic operation or function.
    pub flops: usize,
    /// Inputs read once and results written once, as if all in between stayed in the cache.
    pub bytes: usize,
}

const fn workload(name: &'static str, prepare: fn(&Device, usize) -> Result<Prepared>) -> Workload {
    Workload { name, listed: Listed::Everywhere, prepare }
}

/// All of them, in the order of the report.
pub static WORKLOADS: [Workload; 14] = [
    workload("tiny-chain", tiny_chain),
    workload("tiny-read", tiny_read),
    workload("rnn-step", rnn_step),
    workload("elementwise", elementwise),
    workload("softmax", softmax),
    workload("sum-rows", |device, scale| sum(1, device, scale)),
    workload("sum-columns", |device, scale| sum(0, device, scale)),
    workload("matmul", |device, scale| matmul(1024, DType::F32, device, scale)),
    workload("mlp-step", mlp_step),
    workload("cnn-step", cnn_step),
    workload("gpt-step", |device, scale| gpt_step(GptSize::SMALL, 12 * scale, None, device)),
    Workload {
        name: "matmul-bf16",
        listed: Listed::OffCpu,
        prepare: |device, scale| matmul(8192, DType::BF16, device, scale),
    },
    Workload {
        name: "gpt2-step",
        listed: Listed::OffCpu,
        prepare: |device, scale| gpt_step(GptSize::GPT2, 16 * scale, Some(DType::BF16), device),
    },
    Workload {
        name: "gpt2-thin-step",
        listed: Listed::Nowhere,
        prepare: |device, scale| gpt_step(GptSize::THIN_GPT2, 2 * scale, Some(DType::BF16), device),
    },
];

const FLOAT: usize = size_of::<f32>();
const TINY: usize = 16;
const LARGE: usize = 4096;

fn ready(cost: Cost, step: impl FnMut() -> Result<Vec<Tensor>> + 'static) -> Result<Prepared> {
    Ok(Prepared { step: Box::new(step), cost })
}

fn tiny_chain(device: &Device, scale: usize) -> Result<Prepared> {
    let (x, y, length) = (Tensor::randn(TINY, device), Tensor::randn(TINY, device), 10_000 * scale);
    let cost = Cost { elements: length * TINY, flops: length * TINY, bytes: 3 * TINY * FLOAT };
    ready(cost, move || Ok(vec![(0..length).fold(x.clone(), |z, _| z + &y)]))
}

fn tiny_read(device: &Device, scale: usize) -> Result<Prepared> {
    let (x, y, reads) = (Tensor::randn(TINY, device), Tensor::randn(TINY, device), 1_000 * scale);
    let elements = reads * TINY;
    ready(Cost { elements, flops: 2 * elements, bytes: (2 * TINY + reads) * FLOAT }, move || {
        for _ in 0..reads {
            (&x + &y).sum_all().item::<f32>()?;
        }
        Ok(Vec::new())
    })
}

fn rnn_step(device: &Device, scale: usize) -> Result<Prepared> {
    let (length, batch, width) = (200 * scale, 8, 64);
    let weight = || Param::new(Tensor::randn([width, width], device) / 8.0);
    let (input, recurrent) = (weight()?, weight()?);
    let xs = Tensor::randn([length, batch, width], device);
    let device = device.clone();
    // Two products forward, one for each weight's gradient, and one for the state's.
    let elements = length * batch * width;
    let (flops, bytes) = (5 * 2 * elements * width, (elements + 4 * width * width) * FLOAT);
    ready(Cost { elements, flops, bytes }, move || {
        let (w, u) = (input.tensor(), recurrent.tensor());
        let mut h = Tensor::zeros([batch, width], &device);
        for time in 0..length {
            h = (xs.select(0, time).matmul(&w) + h.matmul(&u)).tanh();
        }
        let gradients = h.square().mean_all().backward()?;
        Ok(gradients.iter().map(|(_, gradient)| gradient.clone()).collect())
    })
}

fn large(device: &Device, scale: usize) -> Tensor {
    Tensor::randn([LARGE * scale, LARGE], device)
}

/// The cost of `flops` on each element of a large matrix, with `passes` over that much memory.
fn streaming(flops: usize, passes: usize, scale: usize) -> Cost {
    let elements = LARGE * scale * LARGE;
    Cost { elements, flops: flops * elements, bytes: passes * elements * FLOAT }
}

fn elementwise(device: &Device, scale: usize) -> Result<Prepared> {
    let [a, b, c, d] = std::array::from_fn(|_| large(device, scale));
    ready(streaming(4, 5, scale), move || Ok(vec![(&a * &b + &c).tanh() * &d]))
}

fn softmax(device: &Device, scale: usize) -> Result<Prepared> {
    let x = large(device, scale);
    // The maximum, a difference, the exponential, the sum and a quotient.
    ready(streaming(5, 2, scale), move || Ok(vec![x.softmax(-1)]))
}

fn sum(axis: usize, device: &Device, scale: usize) -> Result<Prepared> {
    let x = large(device, scale);
    ready(streaming(1, 1, scale), move || Ok(vec![x.sum(axis)]))
}

fn matmul(size: usize, dtype: DType, device: &Device, scale: usize) -> Result<Prepared> {
    let [a, b] = [size * scale, size].map(|rows| Tensor::randn([rows, size], (device, dtype)));
    let elements = size * scale * size;
    let (flops, bytes) = (2 * elements * size, (2 * elements + size * size) * dtype.size());
    ready(Cost { elements, flops, bytes }, move || Ok(vec![a.matmul(&b)]))
}

/// `terms` counts the multiplications of a step's products and convolutions. A layer has three
/// products of one size: forward, and for the gradients of its weight and its input. The first layer
/// of a classifier needs only two.
fn training(
    model: impl Module + Forward + 'static,
    [x, labels]: [Tensor; 2],
    precision: Option<DType>,
    terms: usize,
) -> Result<Prepared> {
    let sizes = model.params().into_iter().map(|param| param.shape().iter().product::<usize>());
    let elements = x.numel()?;
    // AdamW reads and writes each parameter and its two moments.
    let bytes = elements * x.dtype()?.size() + 6 * sizes.sum::<usize>() * FLOAT;
    let mut optimizer = optim::AdamW::new(model.params(), 1e-3);
    ready(Cost { elements, flops: 2 * terms, bytes }, move || {
        let forward = || class_loss(&model, &x, &labels);
        let loss = precision.map_or_else(forward, |dtype| autocast(dtype, forward));
        optimizer.step(&loss.backward()?)?;
        Ok(vec![loss])
    })
}

fn mlp_step(device: &Device, scale: usize) -> Result<Prepared> {
    let batch = 128 * scale;
    let data = [Tensor::randn([batch, 784], device), Tensor::randint(batch, 0..10, device)];
    training(mlp(device)?, data, None, batch * (2 * 784 * 512 + 3 * (512 * 256 + 256 * 10)))
}

fn cnn_step(device: &Device, scale: usize) -> Result<Prepared> {
    let batch = 64 * scale;
    let data = [Tensor::randn([batch, 1, 28, 28], device), Tensor::randint(batch, 0..10, device)];
    let (first, second, dense) = (28 * 28 * 32 * 9, 14 * 14 * 64 * 32 * 9, (64 * 49 + 10) * 128);
    training(cnn(device)?, data, None, batch * (2 * first + 3 * (second + dense)))
}

fn gpt_step(
    size: GptSize,
    batch: usize,
    precision: Option<DType>,
    device: &Device,
) -> Result<Prepared> {
    let GptSize { vocabulary, context, layers, width, .. } = size;
    // Attention has two products, over the half of the context that a token sees on average.
    let per_token = layers * (12 * width + context + 1) * width + vocabulary * width;
    let data = [size.tokens(batch, device), size.tokens(batch, device)];
    training(Gpt::new(size, device)?, data, precision, 3 * batch * context * per_token)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peak_bytes;

    #[test]
    fn every_workload_runs_at_full_size_and_grows_with_the_scale() -> Result<()> {
        let meta = Device::meta();
        for Workload { name, prepare, .. } in &WORKLOADS {
            let (usual, tenfold) = (prepare(&meta, 1)?.cost, prepare(&meta, 10)?.cost);
            assert_eq!(tenfold.elements, 10 * usual.elements, "{name}");
            assert_eq!(tenfold.flops, 10 * usual.flops, "{name}");
            // The meta device has no values to read.
            if *name != "tiny-read" {
                peak_bytes(|| Ok(prepare(&meta, 1)?.step), 1, &meta)?;
            }
        }
        Ok(())
    }
}
