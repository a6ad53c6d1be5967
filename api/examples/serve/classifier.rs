//! The network, and how async code runs it without blocking.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use cantus::io;
use cantus::prelude::*;

pub const PIXELS: usize = 28 * 28;
pub const CLASSES: [&str; 10] = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
];

/// The default network of the `train` example.
#[derive(Module)]
pub struct Mlp {
    first: nn::Linear,
    second: nn::Linear,
    out: nn::Linear,
}

impl Mlp {
    pub fn new(device: &Device, seed: u64) -> Result<Self> {
        let generator = Generator::new(seed);
        let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, (device, &generator));
        Ok(Self {
            first: linear(PIXELS, 512)?,
            second: linear(512, 256)?,
            out: linear(256, CLASSES.len())?,
        })
    }

    fn load(&self, path: &Path) -> Result<()> {
        if io::Archive::open(path)?.metadata().contains_key("cantus.checkpoint") {
            io::Checkpoint::new().model("model", self).load_only(path)
        } else {
            io::load_module(path, self)
        }
    }

    /// The probability of each class, for pixels from 0 to 255.
    pub fn forward(&self, pixels: &Tensor) -> Tensor {
        let x = (pixels / 255.0).apply(&self.first).relu().apply(&self.second).relu();
        x.apply(&self.out).softmax(-1)
    }
}

/// What all requests share. Running a module takes `&self`, so there is no lock.
pub struct Classifier {
    pub description: String,
    replicas: Vec<(Device, Mlp)>,
    requests: AtomicUsize,
}

impl Classifier {
    /// Puts the same weights on each of `devices`, of which there is at least one.
    pub fn new(weights: Option<&Path>, devices: &[Device]) -> Result<Self> {
        let mut replicas = Vec::new();
        for device in devices {
            let model = Mlp::new(device, 0)?;
            weights.map(|path| model.load(path)).transpose()?;
            replicas.push((device.clone(), model));
        }
        let description = match weights {
            Some(path) => format!("the weights of {}", path.display()),
            None => "untrained weights, whose answers mean nothing (see --weights)".to_owned(),
        };
        Ok(Self { description, replicas, requests: AtomicUsize::new(0) })
    }

    /// The probability of each class for one image.
    pub async fn classify(&self, pixels: Vec<f32>) -> Result<Vec<f32>> {
        let turn = self.requests.fetch_add(1, Ordering::Relaxed);
        let (device, model) = &self.replicas[turn % self.replicas.len()];

        // An op blocks its thread while the device's queue is full, unless it has a permit.
        let permit = device.permit().await;
        let reading = permit.run(|| {
            let image = Tensor::from_vec(pixels, PIXELS, device);
            no_grad(|| model.forward(&image)).read()
        });
        // `to_vec` would block until the device is done.
        reading.await?.into_vec()
    }
}
