//! One training run: its state, a step, and the accuracy that it has reached.

use cantus::io::Checkpoint;
use cantus::prelude::*;
use optim::Schedule;

use crate::Options;
use crate::idx::Examples;
use crate::networks::{SIDE, scores};
use crate::saving::Resumable;

const LEARNING_RATE: f64 = 1e-3;
const TEST_BATCH: usize = 250;

pub trait Network: Module + Forward + Clone + Sync {}

impl<N: Module + Forward + Clone + Sync> Network for N {}

pub struct Run<N> {
    pub model: DataParallel<N>,
    pub loader: data::Loader<data::Tensors<[Tensor; 2]>>,
    optimizer: optim::AdamW,
    schedule: Schedule,
    /// The sum of the losses of this epoch's images so far.
    total_loss: Tensor,
    /// The mean loss of each finished epoch.
    pub losses: Vec<f32>,
    pub steps: usize,
    settings: String,
    home: Device,
    world: World,
}

impl<N: Network> Run<N> {
    pub fn new(net: N, examples: Examples, devices: &[Device], options: &Options) -> Result<Self> {
        let (world, home) = (World::current()?, devices[0].clone());
        let settings = options.settings(&examples);
        let examples = data::Tensors::new(upload(examples, &home))?;
        let loader = data::Loader::new(examples, options.batch_size())
            .shuffle(options.seed)
            .shard(world.rank(), world.size());
        let steps = usize::from(options.epochs) * loader.batches_per_epoch();
        let model = DataParallel::new(net, devices)?;
        Ok(Self {
            optimizer: optim::AdamW::new(model.params(), LEARNING_RATE),
            schedule: Schedule::cosine(steps, 0.0),
            total_loss: Tensor::zeros((), &home),
            losses: Vec::new(),
            model,
            loader,
            steps,
            settings,
            home,
            world,
        })
    }

    /// Queues a step on the loader's latest batch, and returns its loss. Only an epoch's last waits.
    pub fn train_on(&mut self, [images, labels]: [Tensor; 2]) -> Result<Tensor> {
        let (loss, gradients) = self
            .model
            .backward([&images, &labels], |net, [x, y]| scores(net, x).cross_entropy(y))?;
        self.schedule.advance(&mut self.optimizer)?;
        self.optimizer.step(&gradients)?;

        // The loss is the mean over the images of all ranks.
        self.total_loss += &loss * (labels.dim(0)? as f64 / self.loader.fraction()).round();
        if self.loader.position().batch == 0 {
            self.losses.push(self.total_loss.item::<f32>()? / self.loader.dataset().len() as f32);
            self.total_loss = Tensor::zeros((), &self.home);
        }
        Ok(loss)
    }

    /// The ranks take the batches in turn.
    pub fn accuracy(&self, examples: Examples) -> Result<f64> {
        let count = examples.labels.len();
        let examples = upload(examples, &self.home);
        let mut correct = Tensor::zeros((), (&self.home, DType::I64));
        let starts = (0..count).step_by(TEST_BATCH);
        for start in starts.skip(self.world.rank()).step_by(self.world.size()) {
            let size = TEST_BATCH.min(count - start);
            let [images, labels] = examples.each_ref().map(|all| all.narrow(0, start, size));
            let guesses = self.model.forward([&images], |net, [x]| scores(net, x).argmax(-1));
            correct += guesses.eq(&labels).sum_all();
        }
        Ok(self.world.all_reduce(&correct).item::<i64>()? as f64 / count as f64)
    }
}

impl<N: Network> Resumable for Run<N> {
    fn checkpoint(&mut self) -> Checkpoint<'_> {
        Checkpoint::new()
            .model("model", &self.model)
            .part("loader", &mut self.loader)
            .part("optimizer", &mut self.optimizer)
            .part("schedule", &mut self.schedule)
            .part("total_loss", &mut self.total_loss)
            .part("losses", &mut self.losses)
            .part("settings", &mut self.settings)
    }

    fn settings(&self) -> &str {
        &self.settings
    }

    fn step(&self) -> usize {
        self.schedule.position()
    }

    fn is_finished(&self) -> bool {
        self.step() >= self.steps
    }
}

fn upload(Examples { images, labels }: Examples, device: &Device) -> [Tensor; 2] {
    let count = labels.len();
    let images = Tensor::from_vec(images, [count, 1, SIDE, SIDE], device);
    [images, Tensor::from_vec(labels, count, device).cast(DType::I64)]
}
