//! A variational autoencoder, written as a user would: it learns to draw images of one bar.

use cantus::prelude::*;

const SIDE: usize = 8;
const LATENT: usize = 4;

/// Every image with one horizontal or one vertical bar, as `[16, 1, SIDE, SIDE]`.
fn bars() -> Tensor {
    let rows = Tensor::identity(SIDE, &Device::cpu(0)).broadcast_trailing(SIDE);
    Tensor::cat(&[&rows, &rows.t()], 0).unsqueeze(1)
}

/// How many pixels separate each image from the nearest one of a bar.
fn distances(logits: &Tensor) -> Tensor {
    logits.gt(0).unsqueeze(1).ne(bars()).sum([2, 3, 4]).amin(1)
}

#[derive(Module)]
struct Vae {
    encoder: nn::Sequential,
    decoder: nn::Sequential,
}

impl Vae {
    fn new(on: (&Device, &Generator)) -> Result<Self> {
        let halving = || nn::ConvOptions::new().stride(2).padding(1);
        let encoder = nn::Sequential::new()
            .then(nn::Conv2d::new_with(1, 8, 4, halving(), on)?)
            .then_fn(|x| x.silu().flatten(1, -1))
            .then(nn::Linear::new(8 * 4 * 4, 2 * LATENT, on)?);
        let decoder = nn::Sequential::new()
            .then(nn::Linear::new(LATENT, 32, on)?)
            .then_fn(Tensor::silu)
            .then(nn::Linear::new(32, 8 * 4 * 4, on)?)
            .then_fn(|x| x.silu().unflatten(1, [8, 4, 4]))
            .then(nn::ConvTranspose2d::new_with(8, 1, 4, halving(), on)?);
        Ok(Self { encoder, decoder })
    }

    /// The negative evidence lower bound, in nats for an image.
    fn loss(&self, images: &Tensor, random: &Generator) -> Result<Tensor> {
        let [mean, log_variance] = images.apply(&self.encoder).chunk(-1);
        let noise = Tensor::randn(mean.shape()?, (&mean.device()?, random));
        let logits = (&mean + noise * (&log_variance / 2.0).exp()).apply(&self.decoder);
        let misfit = logits.bce_with_logits_with(images, Bce::new().reduction(Reduction::Sum));
        let divergence = 0.5 * (mean.square() + log_variance.exp() - log_variance - 1.0).sum_all();
        Ok((misfit + divergence) / images.dim(0)?)
    }
}

#[test]
fn it_learns_to_reconstruct_and_to_draw() -> Result<()> {
    let (cpu, random) = (Device::cpu(0), Generator::new(1));
    let vae = Vae::new((&cpu, &random))?;
    let drawn_well = || {
        let codes = Tensor::randn([200, LATENT], (&cpu, &random));
        distances(&codes.apply(&vae.decoder)).le(2).sum_all().item::<i64>()
    };
    assert_eq!(drawn_well()?, 0);

    let examples = data::Tensors::new(bars().tile([20, 1, 1, 1]))?;
    let mut loader = data::Loader::new(examples, 32).shuffle(1);
    let mut optimizer = optim::Adam::new(vae.params(), 1e-2);
    let mut schedule = optim::Schedule::cosine(120 * loader.batches_per_epoch(), 0.1);
    while loader.position().epoch < 120 {
        for images in loader.batches()? {
            let gradients = vae.loss(&images?, &random)?.backward()?;
            schedule.advance(&mut optimizer)?;
            optimizer.step(&gradients)?;
        }
    }

    // No model does better than ln 16 = 2.8, and one that ignores its code pays 24.1.
    let bound = no_grad(|| vae.loss(&bars().tile([20, 1, 1, 1]), &random))?.item::<f32>()?;
    assert!((2.7..8.0).contains(&bound), "{bound}");
    let [codes, _] = bars().apply(&vae.encoder).chunk(-1);
    assert!(codes.apply(&vae.decoder).gt(0).eq(bars()).all(..).item::<bool>()?);
    let good = drawn_well()?;
    assert!(good > 100, "{good} of 200");
    Ok(())
}
