//! How async code runs a network without blocking.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use cantus::io;
use cantus::prelude::*;

use crate::networks::{self, Mlp, PIXELS};

pub const CLASSES: [&str; networks::CLASSES] = [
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

fn load(model: &Mlp, path: &Path) -> Result<()> {
    if io::Archive::open(path)?.metadata().contains_key("cantus.checkpoint") {
        io::Checkpoint::new().model("model", model).load_only(path)
    } else {
        io::load_module(path, model)
    }
}

/// The probability of each class, for one image.
pub fn probabilities(model: &Mlp, pixels: Vec<f32>, device: &Device) -> Tensor {
    let image = Tensor::from_vec(pixels, [1, PIXELS], device);
    no_grad(|| networks::scores(model, &image).softmax(-1))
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
            let model = Mlp::new(device, &Generator::new(0))?;
            weights.map(|path| load(&model, path)).transpose()?;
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
        let reading = permit.run(|| probabilities(model, pixels, device).read());
        // `to_vec` would block until the device is done.
        reading.await?.into_vec()
    }
}
