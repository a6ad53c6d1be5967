//! A GPT: learned positions, blocks that normalise first, and an output tied to the token table.

use cantus::prelude::*;
use clap::builder::RangedU64ValueParser;

/// The handles of very many thin layers would fill the machine before any tensor was refused.
const MOST_LAYERS: u64 = 4096;

pub fn positive() -> RangedU64ValueParser<usize> {
    (1..=u64::from(u32::MAX)).into()
}

#[derive(clap::Args, Clone, Copy)]
pub struct Size {
    /// The number of transformer blocks
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive().range(1..=MOST_LAYERS))]
    pub layers: usize,
    /// The attention heads of a block, which share the width equally
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = positive())]
    pub heads: usize,
    /// The features of each position
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = positive())]
    pub width: usize,
    /// How many characters the network sees at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = positive())]
    pub context: usize,
}

#[derive(Module, Clone)]
struct Block {
    norm1: nn::LayerNorm,
    qkv: nn::Linear,
    proj: nn::Linear,
    norm2: nn::LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
    heads: usize,
}

impl Block {
    fn new(Size { heads, width, .. }: Size, on: (&Device, &Generator)) -> Result<Self> {
        Ok(Self {
            norm1: nn::LayerNorm::new(width, on)?,
            qkv: nn::Linear::new(width, 3 * width, on)?,
            proj: nn::Linear::new(width, width, on)?,
            norm2: nn::LayerNorm::new(width, on)?,
            up: nn::Linear::new(width, 4 * width, on)?,
            down: nn::Linear::new(4 * width, width, on)?,
            heads,
        })
    }
}

impl Forward for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let by_head = |part: Tensor| part.unflatten(-1, (self.heads, -1)).transpose(1, 2);
        let [q, k, v] = x.apply(&self.norm1).apply(&self.qkv).chunk(-1).map(by_head);
        let attended = q.attention_with(&k, &v, Attention::new().causal(true));
        let x = x + attended.transpose(1, 2).flatten(2, -1).apply(&self.proj);
        &x + x.apply(&self.norm2).apply(&self.up).gelu().apply(&self.down)
    }
}

#[derive(Module, Clone)]
pub struct Gpt {
    tokens: nn::Embedding,
    places: nn::Embedding,
    blocks: nn::Sequential,
}

impl Gpt {
    pub fn new(vocabulary: usize, size: Size, on: (&Device, &Generator)) -> Result<Self> {
        let table = |rows| -> Result<_> {
            let table = nn::Embedding::new(rows, size.width, on)?;
            table.weight.set(&Tensor::normal([rows, size.width], 0.0, 0.02, on))?;
            Ok(table)
        };
        let (tokens, places) = (table(vocabulary)?, table(size.context)?);
        let mut blocks = nn::Sequential::new();
        for _ in 0..size.layers {
            blocks = blocks.then(Block::new(size, on)?);
        }
        Ok(Self { tokens, places, blocks: blocks.then(nn::LayerNorm::new(size.width, on)?) })
    }

    /// The loss of each prediction, or their mean or sum, for tokens of `[batch, length]`.
    pub fn loss(&self, [tokens, next]: [&Tensor; 2], reduction: Reduction) -> Tensor {
        let options = ClassLoss::new().reduction(reduction);
        self.forward(tokens).flatten(0, 1).cross_entropy_with(&next.flatten(0, 1), options)
    }

    /// Draws `count` tokens, one after another, to follow `first`. It waits only for the last.
    pub fn sample(&self, first: i64, count: usize, random: &Generator) -> Result<Vec<i64>> {
        let context = self.places.weight.shape()[0];
        let mut tokens = Tensor::new([[first]], &self.tokens.weight.device());
        for length in 1..=count {
            let seen = tokens.narrow(1, length.saturating_sub(context), length.min(context));
            let chances = no_grad(|| self.forward(&seen)).at((.., -1)).softmax(-1);
            let next = chances.multinomial_with(1, Multinomial::new().generator(random));
            tokens = Tensor::cat(&[tokens, next], 1);
        }
        tokens.to_vec()
    }
}

impl Forward for Gpt {
    /// Scores every token as the one that follows each position.
    fn forward(&self, tokens: &Tensor) -> Tensor {
        let places =
            Tensor::attempt(|| Ok(self.places.weight.tensor().narrow(0, 0, tokens.dim(1)?)));
        let x = tokens.apply(&self.tokens) + places;
        x.apply(&self.blocks).linear(&self.tokens.weight.tensor(), None)
    }
}
