//! The workloads, on the CPU, where a candle op has finished when it returns.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::{AdamW, Optimizer, Sequential, VarBuilder, VarMap, loss, ops};

use crate::models::{self, CONTEXT, VOCABULARY};

const CPU: &Device = &Device::Cpu;
const LARGE: (usize, usize) = (4096, 4096);

/// Runs one iteration.
pub type Step = Box<dyn FnMut() -> Result<Tensor>>;

pub fn prepare(name: &str) -> Result<Step> {
    match name {
        "tiny-chain" => on_random(16, 2, |x| (0..10_000).try_fold(x[0].clone(), |z, _| z + &x[1])),
        "tiny-read" => on_random(16, 2, |x| {
            for _ in 0..1_000 {
                (&x[0] + &x[1])?.sum_all()?.to_scalar::<f32>()?;
            }
            Ok(x[0].clone())
        }),
        "rnn-step" => rnn_step(),
        "elementwise" => on_random(LARGE, 4, |x| ((&x[0] * &x[1])? + &x[2])?.tanh()? * &x[3]),
        "softmax" => on_random(LARGE, 1, |x| ops::softmax_last_dim(&x[0])),
        "sum-rows" => on_random(LARGE, 1, |x| x[0].sum(1)),
        "sum-columns" => on_random(LARGE, 1, |x| x[0].sum(0)),
        "matmul" => on_random((1024, 1024), 2, |x| x[0].matmul(&x[1])),
        "mlp-step" => training(models::mlp, randn((128, 784))?, randint(10, 128)?),
        "cnn-step" => training(models::cnn, randn((64, 1, 28, 28))?, randint(10, 64)?),
        "gpt-step" => {
            let tokens = || randint(VOCABULARY, (12, CONTEXT));
            training(models::gpt, tokens()?, tokens()?)
        }
        _ => bail!("unknown workload {name:?}"),
    }
}

fn randn(shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::randn(0f32, 1.0, shape, CPU)
}

fn randint(bound: usize, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::rand(0.0, bound as f64, shape, CPU)?.to_dtype(DType::U32)
}

fn on_random(
    shape: impl Into<Shape> + Copy,
    count: usize,
    compute: fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Step> {
    let inputs = (0..count).map(|_| randn(shape)).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move || compute(&inputs)))
}

/// A step that leaves a parameter out does less work, so it must not be timed.
fn check_reach(name: &str, param: &Var, gradients: &GradStore) -> Result<()> {
    let Some(gradient) = gradients.get(param) else { bail!("no gradient reaches {name}") };
    let size = gradient.abs()?.sum_all()?.to_scalar::<f32>()?;
    if !size.is_normal() {
        bail!("the gradient of {name} has the size {size}");
    }
    Ok(())
}

fn rnn_step() -> Result<Step> {
    let (length, batch, width) = (200, 8, 64);
    let weight = || Var::randn(0f32, 0.125, (width, width), CPU);
    let (w, u, xs) = (weight()?, weight()?, randn((length, batch, width))?);
    let params = [("w", w.clone()), ("u", u.clone())];
    let loss = move || {
        let mut h = Tensor::zeros((batch, width), DType::F32, CPU)?;
        for time in 0..length {
            h = (xs.get(time)?.matmul(&w)? + h.matmul(&u)?)?.tanh()?;
        }
        h.sqr()?.mean_all()
    };
    let gradients = loss()?.backward()?;
    params.iter().try_for_each(|(name, param)| check_reach(name, param, &gradients))?;
    Ok(Box::new(move || loss().and_then(|loss| loss.backward().map(|_| loss))))
}

fn training(
    build: fn(VarBuilder) -> Result<Sequential>,
    x: Tensor,
    labels: Tensor,
) -> Result<Step> {
    let vars = VarMap::new();
    let model = build(VarBuilder::from_varmap(&vars, DType::F32, CPU))?;
    let loss = move || {
        let scores = x.apply(&model)?.reshape((labels.elem_count(), ()))?;
        loss::cross_entropy(&scores, &labels.flatten_all()?)
    };
    let gradients = loss()?.backward()?;
    for (name, param) in vars.data().lock().unwrap().iter() {
        check_reach(name, param, &gradients)?;
    }
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 1e-3)?;
    Ok(Box::new(move || loss().and_then(|loss| optimizer.backward_step(&loss).map(|()| loss))))
}
