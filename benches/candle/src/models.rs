//! The networks of the training workloads.
//!
//! candle's fused softmax and layer norm have no backward pass and cut the gradients off without an
//! error, and `candle_nn::LayerNorm` uses the fused form. So these models use the composed ones.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{
    Activation, Conv2dConfig, Embedding, Init, Linear, Sequential, VarBuilder, conv2d, func,
    linear, ops, seq,
};

pub const VOCABULARY: usize = 65;
pub const CONTEXT: usize = 64;
const LAYERS: usize = 4;
const WIDTH: usize = 128;
const HEADS: usize = 4;

pub fn mlp(vars: VarBuilder) -> Result<Sequential> {
    Ok(seq()
        .add(linear(784, 512, vars.pp("first"))?)
        .add(Activation::Relu)
        .add(linear(512, 256, vars.pp("second"))?)
        .add(Activation::Relu)
        .add(linear(256, 10, vars.pp("out"))?))
}

/// candle 0.11 scales the gradient of max pooling by the share of maxima in a window, where it should
/// divide by their number. The work is the same, and AdamW cancels a constant factor.
pub fn cnn(vars: VarBuilder) -> Result<Sequential> {
    let padded = Conv2dConfig { padding: 1, ..Default::default() };
    Ok(seq()
        .add(conv2d(1, 32, 3, padded, vars.pp("first"))?)
        .add_fn(|x| x.relu()?.max_pool2d(2))
        .add(conv2d(32, 64, 3, padded, vars.pp("second"))?)
        .add_fn(|x| x.relu()?.max_pool2d(2)?.flatten_from(1))
        .add(linear(64 * 7 * 7, 128, vars.pp("hidden"))?)
        .add(Activation::Relu)
        .add(linear(128, 10, vars.pp("out"))?))
}

fn layer_norm(vars: VarBuilder) -> Result<impl Module + use<>> {
    let weight = vars.get_with_hints(WIDTH, "weight", Init::Const(1.0))?;
    let bias = vars.get_with_hints(WIDTH, "bias", Init::Const(0.0))?;
    Ok(func(move |x| ops::layer_norm_slow(x, &weight, &bias, 1e-5)))
}

fn attention(vars: VarBuilder) -> Result<impl Module + use<>> {
    let qkv = linear(WIDTH, 3 * WIDTH, vars.pp("qkv"))?;
    let merge = linear(WIDTH, WIDTH, vars.pp("merge"))?;
    let hidden = |at: usize| if at % CONTEXT > at / CONTEXT { f32::NEG_INFINITY } else { 0.0 };
    let mask = Tensor::from_iter((0..CONTEXT * CONTEXT).map(hidden), vars.device())?
        .reshape((CONTEXT, CONTEXT))?;
    Ok(func(move |x| {
        let (batch, length, width) = x.dims3()?;
        let parts = x.apply(&qkv)?.chunk(3, D::Minus1)?;
        let heads =
            |i: usize| parts[i].reshape((batch, length, HEADS, ()))?.transpose(1, 2)?.contiguous();
        let scores = (heads(0)?.matmul(&heads(1)?.t()?)? / ((width / HEADS) as f64).sqrt())?;
        let weights = ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?;
        weights.matmul(&heads(2)?)?.transpose(1, 2)?.reshape((batch, length, width))?.apply(&merge)
    }))
}

/// A decoder whose output layer is its table of tokens.
pub fn gpt(vars: VarBuilder) -> Result<Sequential> {
    let small = Init::Randn { mean: 0.0, stdev: 0.02 };
    let tokens = vars.get_with_hints((VOCABULARY, WIDTH), "tokens", small)?;
    let positions = vars.get_with_hints((CONTEXT, WIDTH), "positions", small)?;
    let mut net = seq()
        .add(Embedding::new(tokens.clone(), WIDTH))
        .add_fn(move |x| x.broadcast_add(&positions));
    for vars in (0..LAYERS).map(|layer| vars.pp(layer)) {
        let (norm, attend) = (layer_norm(vars.pp("attention_norm"))?, attention(vars.clone())?);
        net = net.add_fn(move |x| x + x.apply(&norm)?.apply(&attend)?);
        let norm = layer_norm(vars.pp("mlp_norm"))?;
        let up = linear(WIDTH, 4 * WIDTH, vars.pp("up"))?;
        let down = linear(4 * WIDTH, WIDTH, vars.pp("down"))?;
        net = net.add_fn(move |x| x + x.apply(&norm)?.apply(&up)?.gelu_erf()?.apply(&down)?);
    }
    Ok(net.add(layer_norm(vars.pp("norm"))?).add(Linear::new(tokens, None)))
}
