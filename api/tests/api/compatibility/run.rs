//! A small run with every kind of layer that has parameters, and every kind of a checkpoint's part.

use cantus::io::{Checkpoint, State, Stateful};
use cantus::prelude::*;
use cantus::{bf16, c64};

const TOKENS: usize = 5;
const WIDTH: usize = 4;

#[derive(Module)]
struct Net {
    tokens: nn::Embedding,
    images: nn::Sequential,
    recurrent: nn::Sequential,
    attention: nn::Sequential,
    last: nn::Linear,
    /// Its weight is the table of `tokens`.
    head: nn::Linear,
    /// Its optimizer's state has another dtype than it has.
    half: Param,
}

impl Net {
    fn new(on: (&Device, DType, &Generator)) -> Result<Self> {
        let tokens = nn::Embedding::new(TOKENS, WIDTH, on)?;
        let images = nn::Sequential::new()
            .then_fn(Tensor::t)
            .then(nn::Conv1d::new(WIDTH, 2, 2, on)?)
            .then(nn::BatchNorm::new(2, on)?)
            .then_fn(|x| x.tanh().unsqueeze(2))
            .then(nn::Conv2d::new(2, 2, [1, 2], on)?)
            .then(nn::GroupNorm::new(1, 2, on)?)
            .then(nn::ConvTranspose2d::new(2, 2, [1, 2], on)?)
            .then_fn(|x| x.squeeze(2))
            .then(nn::ConvTranspose1d::new(2, WIDTH, 2, on)?)
            .then_fn(Tensor::t);
        let both_ways = nn::RecurrentOptions::new().bidirectional(true);
        let recurrent = nn::Sequential::new()
            .then(nn::Lstm::new(WIDTH, 2, on)?)
            .then(nn::Gru::new_with(2, WIDTH / 2, both_ways, on)?)
            .then(nn::LayerNorm::new(WIDTH, on)?);
        let attention = nn::Sequential::new()
            .then(nn::MultiheadAttention::new(WIDTH, 2, on)?)
            .then(nn::RmsNorm::new(WIDTH, on)?);
        let last = nn::Linear::new(WIDTH, WIDTH, on)?;
        let bias = Some(Param::new(Tensor::zeros(TOKENS, on))?);
        let head = nn::Linear { weight: tokens.weight.clone(), bias };
        let half = Param::new(Tensor::from([bf16::ONE]))?;
        Ok(Self { tokens, images, recurrent, attention, last, head, half })
    }

    fn loss(&self, [tokens, labels]: &[Tensor; 2], random: &Generator) -> Tensor {
        let mut x = tokens.apply(&self.tokens).dropout_with(0.25, random);
        for block in [&self.images, &self.recurrent, &self.attention] {
            x += x.apply(block);
        }
        let scores = x.mean(1).apply(&self.last).apply(&self.head);
        scores.cross_entropy(labels) + self.half.tensor().cast(DType::F64)
    }
}

/// A program's own values.
pub struct Plain {
    numbers: (bool, u8, i32, usize, f32, f64),
    lists: (Vec<f32>, Vec<usize>, Vec<i64>),
    text: String,
    tensor: Tensor,
    tensors: State,
}

impl Plain {
    fn blank() -> Self {
        let (numbers, lists, text, tensors) = Default::default();
        Self { numbers, lists, text, tensor: Tensor::from(0), tensors }
    }

    pub fn unusual() -> Self {
        Self {
            numbers: (true, 255, -7, 4_000_000_000, 0.1, f64::NEG_INFINITY),
            lists: (vec![2.5, -0.0], vec![3, 1, 4], Vec::new()),
            text: "Grüße,\n東京".into(),
            tensor: Tensor::from([[c64::new(1.0, -2.0)], [c64::new(0.5, 0.0)]]),
            tensors: State::from([
                ("best/so.far".into(), Tensor::from([1.5, 3.0]).cast(DType::F16)),
                ("seen".into(), Tensor::from([[true, false]])),
            ]),
        }
    }

    pub fn describe(&self) -> String {
        let Self { numbers, lists, text, tensor, tensors } = self;
        let tensors = Vec::from_iter(tensors.iter().map(|(name, x)| format!("{name}: {x}")));
        format!("{numbers:?} {lists:?} {text:?} {tensor} {tensors:?}")
    }
}

pub struct Run {
    net: Net,
    sgd: optim::Sgd,
    adam: optim::Adam,
    adamw: optim::AdamW,
    rmsprop: optim::RmsProp,
    schedule: optim::Schedule,
    pub scaler: optim::LossScaler,
    pub loader: data::Loader<data::Tensors<[Tensor; 2]>>,
    random: Generator,
    pub plain: Plain,
}

impl Run {
    /// `seed` decides only what a checkpoint holds.
    pub fn new(seed: u64) -> Result<Self> {
        let (cpu, random) = (Device::cpu(0), Generator::new(seed));
        let net = Net::new((&cpu, DType::F64, &random))?;
        let tokens = Tensor::arange(0, 44, 1, &cpu).square().floor_divide(7).remainder(TOKENS);
        let tokens = tokens.reshape([11, 4]);
        let examples = data::Tensors::new([tokens.clone(), tokens.sum(1).remainder(TOKENS)])?;
        Ok(Self {
            sgd: optim::Sgd::new(net.images.params(), 0.05).momentum(0.9),
            adam: optim::Adam::new([net.recurrent.params(), net.half.params()].concat(), 0.02),
            adamw: optim::AdamW::new(net.attention.params(), 0.01).group(
                net.head.params(),
                0.03,
                |group| group.weight_decay(0.1),
            ),
            rmsprop: optim::RmsProp::new(net.last.params(), 0.01).centered(true).momentum(0.5),
            schedule: optim::Schedule::warmup(3).then(optim::Schedule::cosine(10, 0.1)),
            scaler: optim::LossScaler::new(&cpu)?.interval(4),
            loader: data::Loader::new(examples, 4).shuffle(seed),
            plain: Plain::blank(),
            net,
            random,
        })
    }

    /// Trains on one batch, and gives the sum of its losses before and after.
    pub fn step(&mut self) -> Result<f64> {
        let batch = self.loader.batches()?.next().expect("an epoch has a batch")?;
        let loss = self.net.loss(&batch, &self.random);
        let mut gradients = self.scaler.scale(&loss).backward()?;
        self.scaler.unscale(&mut gradients)?;
        self.schedule.advance(&mut self.adamw)?;
        self.sgd.step(&gradients)?;
        self.adam.step(&gradients)?;
        self.adamw.step(&gradients)?;
        self.rmsprop.step(&gradients)?;
        self.scaler.update()?;
        // Evaluation reads the running statistics, which training only writes.
        self.net.set_training(false);
        let evaluated = no_grad(|| self.net.loss(&batch, &self.random));
        self.net.set_training(true);
        (loss + evaluated).item()
    }

    pub fn checkpoint(&mut self, without: Option<&str>) -> Checkpoint<'_> {
        let Plain { numbers, lists, text, tensor, tensors } = &mut self.plain;
        let parts: [(&str, &mut dyn Stateful); 20] = [
            ("sgd", &mut self.sgd),
            ("adam", &mut self.adam),
            ("adamw", &mut self.adamw),
            ("rmsprop", &mut self.rmsprop),
            ("schedule", &mut self.schedule),
            ("scaler", &mut self.scaler),
            ("loader", &mut self.loader),
            ("random", &mut self.random),
            ("bool", &mut numbers.0),
            ("u8", &mut numbers.1),
            ("i32", &mut numbers.2),
            ("usize", &mut numbers.3),
            ("f32", &mut numbers.4),
            ("f64", &mut numbers.5),
            ("floats", &mut lists.0),
            ("sizes", &mut lists.1),
            ("nothing", &mut lists.2),
            ("text", text),
            ("tensor", tensor),
            ("tensors", tensors),
        ];
        let wanted = parts.into_iter().filter(|(name, _)| Some(*name) != without);
        wanted.fold(Checkpoint::new().model("net", &self.net), |all, (name, it)| all.part(name, it))
    }
}
