//! Devices, tensors and models that several tests start from.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};

use cantus::prelude::*;

/// A device that no other test uses, so that its memory figures and skipped steps are this test's.
pub fn own_device() -> Device {
    static NEXT: AtomicUsize = AtomicUsize::new(100);
    Device::cpu(NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn random(shape: &[usize], seed: u64) -> Tensor {
    Tensor::randn(shape, (&Device::cpu(0), DType::F64, &Generator::new(seed)))
}

#[track_caller]
pub fn values(x: &Tensor) -> Vec<f64> {
    x.cast(DType::F64).to_vec().unwrap()
}

#[track_caller]
pub fn assert_close(got: &Tensor, want: &Tensor) {
    assert_eq!(got.shape().unwrap(), want.shape().unwrap());
    for (got, want) in values(got).into_iter().zip(values(want)) {
        assert!((got - want).abs() <= 1e-10 * (1.0 + want.abs()), "{got} is not {want}");
    }
}

/// A copy of `x`, an `f32` tensor, that holds its device up until the sender is dropped.
pub fn gated(x: &Tensor) -> (Tensor, mpsc::Sender<()>) {
    let (open, gate) = mpsc::channel();
    let gate = Mutex::new(gate);
    let copy = Tensor::kernel(&[x], x.shape().unwrap(), DType::F32, move |inputs, output| {
        let _ = gate.lock().unwrap().recv();
        output.as_mut_slice::<f32>()?.copy_from_slice(inputs[0].as_slice()?);
        Ok(())
    });
    (copy, open)
}

#[derive(Module, Clone)]
pub struct Mlp {
    pub hidden: nn::Linear,
    pub out: nn::Linear,
}

impl Mlp {
    /// From 4 features to 3 classes, in `f64`, with the same weights every time.
    pub fn new(device: &Device) -> Self {
        let generator = Generator::new(1);
        let layer = |inputs, outputs| {
            nn::Linear::new(inputs, outputs, (device, DType::F64, &generator)).unwrap()
        };
        Self { hidden: layer(4, 8), out: layer(8, 3) }
    }

    pub fn logits(&self, x: &Tensor) -> Tensor {
        x.apply(&self.hidden).tanh().apply(&self.out)
    }

    pub fn loss(&self, [x, labels]: [&Tensor; 2]) -> Tensor {
        self.logits(x).cross_entropy(labels)
    }
}

/// Features and labels for an [`Mlp`].
pub fn batch(examples: usize, seed: u64, device: &Device) -> [Tensor; 2] {
    [
        random(&[examples, 4], seed).to(device),
        Tensor::randint(examples, 0..3, (device, &Generator::new(seed))),
    ]
}

pub fn weights(module: &impl Module) -> Vec<Vec<f64>> {
    module.params().iter().map(|param| values(&param.tensor())).collect()
}
