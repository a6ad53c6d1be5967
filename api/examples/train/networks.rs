//! The two networks. Each scores the classes for images of `[batch, 1, SIDE, SIDE]`.

use cantus::prelude::*;

pub const SIDE: usize = 28;
pub const PIXELS: usize = SIDE * SIDE;
pub const CLASSES: usize = 10;

#[derive(Module, Clone)]
pub struct Mlp {
    first: nn::Linear,
    second: nn::Linear,
    out: nn::Linear,
}

impl Mlp {
    pub fn new(device: &Device, generator: &Generator) -> Result<Self> {
        let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, (device, generator));
        Ok(Self {
            first: linear(PIXELS, 512)?,
            second: linear(512, 256)?,
            out: linear(256, CLASSES)?,
        })
    }
}

impl Forward for Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.flatten(1, -1).apply(&self.first).relu().apply(&self.second).relu().apply(&self.out)
    }
}

pub fn cnn(device: &Device, generator: &Generator) -> Result<nn::Sequential> {
    let (on, padded) = ((device, generator), || nn::ConvOptions::new().padding(1));
    Ok(nn::Sequential::new()
        .then(nn::Conv2d::new_with(1, 32, 3, padded(), on)?)
        .then_fn(Tensor::relu)
        .then_fn(|x| x.max_pool2d(2))
        .then(nn::Conv2d::new_with(32, 64, 3, padded(), on)?)
        .then_fn(Tensor::relu)
        .then_fn(|x| x.max_pool2d(2))
        .then_fn(|x| x.flatten(1, -1))
        .then(nn::Linear::new(64 * (SIDE / 4).pow(2), 128, on)?)
        .then_fn(Tensor::relu)
        .then(nn::Linear::new(128, CLASSES, on)?))
}

/// For pixels from 0 to 255. Images stay bytes until here, so a quarter as much moves between devices.
pub fn scores(net: &impl Forward, images: &Tensor) -> Tensor {
    net.forward(&(images.cast(DType::F32) / 255.0))
}
