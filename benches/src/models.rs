//! The networks of the training workloads, sized and initialised like their PyTorch forms.

use cantus::prelude::*;

#[derive(Module)]
pub struct Mlp {
    first: nn::Linear,
    second: nn::Linear,
    out: nn::Linear,
}

impl Mlp {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            first: nn::Linear::new(784, 512, device)?,
            second: nn::Linear::new(512, 256, device)?,
            out: nn::Linear::new(256, 10, device)?,
        })
    }
}

impl Forward for Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.apply(&self.first).relu().apply(&self.second).relu().apply(&self.out)
    }
}

/// A 3×3 convolution, ReLU, and pooling that halves each side.
#[derive(Module)]
struct ConvStage {
    weight: Param,
    bias: Param,
}

impl ConvStage {
    fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let bound = ((inputs * 9) as f64).sqrt().recip();
        let uniform = |shape: &[usize]| Param::new(Tensor::uniform(shape, -bound..bound, device));
        Ok(Self { weight: uniform(&[outputs, inputs, 3, 3])?, bias: uniform(&[outputs])? })
    }
}

impl Forward for ConvStage {
    fn forward(&self, x: &Tensor) -> Tensor {
        let options = Conv::new().bias(&self.bias.tensor()).padding(1);
        x.conv2d_with(&self.weight.tensor(), options).relu().max_pool2d(2)
    }
}

#[derive(Module)]
pub struct Cnn {
    first: ConvStage,
    second: ConvStage,
    hidden: nn::Linear,
    out: nn::Linear,
}

impl Cnn {
    const FEATURES: usize = 64 * 7 * 7;

    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            first: ConvStage::new(1, 32, device)?,
            second: ConvStage::new(32, 64, device)?,
            hidden: nn::Linear::new(Self::FEATURES, 128, device)?,
            out: nn::Linear::new(128, 10, device)?,
        })
    }
}

impl Forward for Cnn {
    fn forward(&self, x: &Tensor) -> Tensor {
        let features = x.apply(&self.first).apply(&self.second).reshape((-1, Self::FEATURES));
        features.apply(&self.hidden).relu().apply(&self.out)
    }
}

#[derive(Module)]
struct LayerNorm {
    width: usize,
    weight: Param,
    bias: Param,
}

impl LayerNorm {
    fn new(width: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            width,
            weight: Param::new(Tensor::ones(width, device))?,
            bias: Param::new(Tensor::zeros(width, device))?,
        })
    }
}

impl Forward for LayerNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        let options = Norm::new().weight(&self.weight.tensor()).bias(&self.bias.tensor());
        x.layer_norm_with(self.width, options)
    }
}

#[derive(Clone, Copy)]
pub struct GptSize {
    pub vocabulary: usize,
    pub context: usize,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
}

#[derive(Module)]
struct Block {
    heads: usize,
    attention_norm: LayerNorm,
    qkv: nn::Linear,
    merge: nn::Linear,
    mlp_norm: LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
}

impl Block {
    fn new(GptSize { width, heads, .. }: GptSize, device: &Device) -> Result<Self> {
        Ok(Self {
            heads,
            attention_norm: LayerNorm::new(width, device)?,
            qkv: nn::Linear::new(width, 3 * width, device)?,
            merge: nn::Linear::new(width, width, device)?,
            mlp_norm: LayerNorm::new(width, device)?,
            up: nn::Linear::new(width, 4 * width, device)?,
            down: nn::Linear::new(4 * width, width, device)?,
        })
    }

    fn attend(&self, x: &Tensor) -> Tensor {
        Tensor::attempt(|| {
            let [batch, time, width] = x.dims()?;
            let [q, k, v] = x
                .apply(&self.qkv)
                .chunk(-1)
                .map(|part| part.reshape((batch, time, self.heads, -1)).transpose(1, 2));
            let heads = q.attention_with(&k, &v, Attention::new().causal(true));
            Ok(heads.transpose(1, 2).reshape([batch, time, width]).apply(&self.merge))
        })
    }
}

impl Forward for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let x = x + self.attend(&x.apply(&self.attention_norm));
        &x + x.apply(&self.mlp_norm).apply(&self.up).gelu().apply(&self.down)
    }
}

/// A decoder whose output layer is its table of tokens.
#[derive(Module)]
pub struct Gpt {
    tokens: Param,
    positions: Param,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Gpt {
    pub fn new(size: GptSize, device: &Device) -> Result<Self> {
        let table = |rows| Param::new(Tensor::randn([rows, size.width], device) * 0.02);
        Ok(Self {
            tokens: table(size.vocabulary)?,
            positions: table(size.context)?,
            blocks: (0..size.layers).map(|_| Block::new(size, device)).collect::<Result<_>>()?,
            norm: LayerNorm::new(size.width, device)?,
        })
    }
}

impl Forward for Gpt {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let tokens = self.tokens.tensor();
        let embedded = ids.embedding(&tokens) + self.positions.tensor();
        let x = self.blocks.iter().fold(embedded, |x, block| block.forward(&x));
        x.apply(&self.norm).matmul(&tokens.t())
    }
}
