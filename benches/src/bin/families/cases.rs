//! The table of cases. `peer_families.py` has the same ops, and is told the sizes.

use cantus::prelude::*;
use cantus::{fft, linalg, special};

/// The inputs of each run of a case, in the notation of [`crate::inputs`].
type Sizes = &'static [&'static str];

type MakeLayer = fn(usize, &Device) -> Result<Box<dyn Forward>>;

pub enum Op {
    One(fn(&[Tensor]) -> Tensor),
    /// Only the first result is differentiated.
    Several(fn(&[Tensor]) -> Vec<Tensor>),
    /// Makes a layer for the width of the input.
    Layer(MakeLayer),
}

pub struct Case {
    pub name: &'static str,
    pub sizes: Sizes,
    pub op: Op,
}

const fn one(name: &'static str, sizes: Sizes, op: fn(&[Tensor]) -> Tensor) -> Case {
    Case { name, sizes, op: Op::One(op) }
}

const fn several(name: &'static str, sizes: Sizes, op: fn(&[Tensor]) -> Vec<Tensor>) -> Case {
    Case { name, sizes, op: Op::Several(op) }
}

const fn layer(name: &'static str, sizes: Sizes, make: MakeLayer) -> Case {
    Case { name, sizes, op: Op::Layer(make) }
}

fn width(x: &[Tensor]) -> &[usize] {
    x[1].shape().unwrap_or_default()
}

fn affine(x: &[Tensor]) -> Norm {
    Norm::new().weight(&x[1]).bias(&x[2])
}

fn attend(x: &[Tensor], options: Attention) -> Tensor {
    x[0].attention_with(&x[1], &x[2], options)
}

/// Whisper's frames.
fn frames(window: &Tensor) -> fft::Stft {
    fft::Stft::new().hop_length(160).window(window)
}

/// Every sequence and target has its full length, and no label is the blank.
fn ctc(x: &[Tensor]) -> Result<Tensor> {
    let lengths = |len| Tensor::full(x[1].dim(0).unwrap_or(0), len, &Device::cpu(0));
    Ok(x[0].log_softmax(-1).ctc_loss(&(&x[1] + 1), &lengths(x[0].dim(0)?), &lengths(x[1].dim(1)?)))
}

fn resize(x: &Tensor, size: &[usize], mode: InterpolateMode) -> Tensor {
    x.interpolate_with(size, Interpolate::new().mode(mode))
}

const VOLUMES: Sizes = &["2x16x32x32x32"];
const SQUARE: Sizes = &["1024x1024", "1024x1024:f64"];
const DEFINITE: Sizes = &["1024x1024:definite", "1024x1024:definite:f64"];
const MATRIX: Sizes = &["1024x1024"];
const UNIT: Sizes = &["1024x1024:unit"];
const FLOATS: Sizes = &["1024x1024", "128x256", "512x512:f64", "1024x1024:bf16", "1024x1024:f16"];
const POSITIVE: Sizes =
    &["1024x1024:unit", "128x256:unit", "512x512:unit:f64", "1024x1024:unit:bf16"];
const PAIR: Sizes = &["1024x1024 1024x1024"];
const BROADCAST: Sizes = &[
    "1024x1024 1024x1024",
    "1024x1024 1024",
    "8x512x14x14 512x1x1",
    "262144x3 262144x1",
    "512x512:f64 512:f64",
    "1024x1024:bf16 1024:bf16",
    "1024x1024:f16 1024:f16",
    "4x64x56x56:conv 64x1x1",
    "4x64x56x56:conv 4x64x56x56",
];
const LANES: Sizes = &["1024x1024", "65536x16"];
const IMAGES: Sizes = &["4x64x56x56", "8x512x14x14", "4x64x56x56:conv"];
const RESIZED: Sizes = &["2x32x64x64", "4x3x224x224", "2x32x64x64:conv"];
const SCATTERED: Sizes = &["1024x1024 1024x256:1024 1024x256"];
const TARGETED: Sizes = &["1024x1024 1024x1024:unit:const"];
/// The input, weight, bias, running mean and running variance.
const BATCHES: Sizes = &[
    "4x64x56x56 64 64 64:const 64:unit:const",
    "4x64x56x56:conv 64 64 64:const 64:unit:const",
    "8x1024x7x7 1024 1024 1024:const 1024:unit:const",
    "1024x512 512 512 512:const 512:unit:const",
];
const HEADS: Sizes = &["2x12x128x64 2x12x128x64 2x12x128x64", "1x4x512x64 1x4x512x64 1x4x512x64"];
const SEQUENCES: Sizes = &["8x32x256", "1x100x64"];

#[rustfmt::skip]
pub static CASES: &[Case] = &[
    // Unary math.
    one("exp", FLOATS, |x| x[0].exp()),
    one("log", POSITIVE, |x| x[0].log()),
    one("sqrt", POSITIVE, |x| x[0].sqrt()),
    one("sin", FLOATS, |x| x[0].sin()),
    one("tanh", FLOATS, |x| x[0].tanh()),
    one("erf", FLOATS, |x| x[0].erf()),
    one("sigmoid", FLOATS, |x| x[0].sigmoid()),
    one("gelu", FLOATS, |x| x[0].gelu()),
    one("silu", FLOATS, |x| x[0].silu()),
    one("relu", FLOATS, |x| x[0].relu()),
    one("rsqrt", UNIT, |x| x[0].rsqrt()),
    one("log1p", UNIT, |x| x[0].log1p()),
    one("asin", UNIT, |x| x[0].asin()),
    one("expm1", MATRIX, |x| x[0].expm1()),
    one("tan", MATRIX, |x| x[0].tan()),
    one("atan", MATRIX, |x| x[0].atan()),
    one("sinh", MATRIX, |x| x[0].sinh()),
    one("asinh", MATRIX, |x| x[0].asinh()),
    one("round", MATRIX, |x| x[0].round()),
    one("abs", MATRIX, |x| x[0].abs()),
    one("softplus", MATRIX, |x| x[0].softplus()),
    one("mish", MATRIX, |x| x[0].mish()),
    one("elu", MATRIX, |x| x[0].elu(1.0)),
    one("gelu-tanh", MATRIX, |x| x[0].gelu_tanh()),
    one("clamp", MATRIX, |x| x[0].clamp(-1.0, 1.0)),
    one("pow-scalar", UNIT, |x| x[0].pow(1.7)),
    one("leaky-relu", MATRIX, |x| x[0].leaky_relu(0.1)),
    one("prelu", &["4x64x56x56 64"], |x| x[0].prelu(&x[1])),
    one("selu", MATRIX, |x| x[0].selu()),
    one("hardsigmoid", MATRIX, |x| x[0].hardsigmoid()),
    one("logsigmoid", MATRIX, |x| x[0].logsigmoid()),
    one("glu", MATRIX, |x| x[0].glu(-1)),
    one("logit", UNIT, |x| x[0].logit()),
    one("nan-to-num", MATRIX, |x| x[0].nan_to_num()),
    one("complex-abs", &["512x512:complex"], |x| x[0].abs()),
    one("complex-exp", &["512x512:complex"], |x| x[0].exp()),
    // Binary ops, comparisons and casts.
    one("add", BROADCAST, |x| &x[0] + &x[1]),
    one("mul", BROADCAST, |x| &x[0] * &x[1]),
    one("div", PAIR, |x| &x[0] / &x[1]),
    one("add-transposed", PAIR, |x| &x[0] + x[1].t()),
    one("maximum", PAIR, |x| x[0].maximum(&x[1])),
    one("atan2", PAIR, |x| x[0].atan2(&x[1])),
    one("remainder", PAIR, |x| x[0].remainder(&x[1])),
    one("logaddexp", PAIR, |x| x[0].logaddexp(&x[1])),
    one("pow", &["1024x1024:unit 1024x1024"], |x| x[0].pow(&x[1])),
    one("floor-divide", &["1024x1024:1000"], |x| x[0].floor_divide(7)),
    one("less", &["1024x1024 1024x1024", "1024x1024 1024x1"], |x| x[0].lt(&x[1])),
    one("equal", &["1024x1024:9 1024x1024:9"], |x| x[0].eq(&x[1])),
    one("isfinite", MATRIX, |x| x[0].isfinite()),
    one("and", &["1024x1024:mask 1024x1024:mask"], |x| &x[0] & &x[1]),
    one("cast-f32", &["1024x1024:bf16", "1024x1024:f16", "1024x1024:1000"],
        |x| x[0].cast(DType::F32)),
    one("cast-bf16", MATRIX, |x| x[0].cast(DType::BF16)),
    one("cast-f16", MATRIX, |x| x[0].cast(DType::F16)),
    one("cast-f64", MATRIX, |x| x[0].cast(DType::F64)),
    one("cast-i64", MATRIX, |x| x[0].cast(DType::I64)),
    one("lerp", PAIR, |x| x[0].lerp(&x[1], 0.3)),
    one("fmod", PAIR, |x| x[0].fmod(&x[1])),
    one("xlogy", &["1024x1024 1024x1024:unit"], |x| x[0].xlogy(&x[1])),
    one("isclose", PAIR, |x| x[0].isclose(&x[1], 1e-5, 1e-8)),
    one("shift", &["1024x1024:1000"], |x| &x[0] >> 3),
    // Reductions and scans.
    one("sum-all", FLOATS, |x| x[0].sum_all()),
    one("sum-last", LANES, |x| x[0].sum(-1)),
    one("sum-first", LANES, |x| x[0].sum(0)),
    one("sum-channels", IMAGES, |x| x[0].sum(1)),
    one("mean-per-channel", IMAGES, |x| x[0].mean([0, 2, 3])),
    one("amax-last", LANES, |x| x[0].amax(-1)),
    one("amax-first", MATRIX, |x| x[0].amax(0)),
    one("var-last", LANES, |x| x[0].var(-1)),
    one("var-first", MATRIX, |x| x[0].var(0)),
    one("argmax-last", LANES, |x| x[0].argmax(-1)),
    one("argmax-first", MATRIX, |x| x[0].argmax(0)),
    one("cumsum-last", LANES, |x| x[0].cumsum(-1)),
    one("cumsum-first", MATRIX, |x| x[0].cumsum(0)),
    one("argmax-all", MATRIX, |x| x[0].argmax(..)),
    several("max-with-index", LANES, |x| x[0].max_with_index(-1).into()),
    one("norm", MATRIX, |x| x[0].norm(-1)),
    one("logsumexp", MATRIX, |x| x[0].logsumexp(-1)),
    one("prod", &["65536x16:unit"], |x| x[0].prod(-1)),
    one("cumprod", &["65536x16:unit"], |x| x[0].cumprod(-1)),
    one("any", &["1024x1024:mask"], |x| x[0].any(-1)),
    one("norm-all", MATRIX, |x| x[0].norm(..)),
    one("std-all", MATRIX, |x| x[0].std(..)),
    one("nanmean", MATRIX, |x| x[0].nanmean(-1)),
    one("count-nonzero", &["1024x1024:mask"], |x| x[0].count_nonzero(..)),
    one("normalize", &["4096x256"], |x| x[0].normalize(-1)),
    one("cosine-similarity", &["4096x256 4096x256"], |x| x[0].cosine_similarity(&x[1], -1)),
    one("diff", MATRIX, |x| x[0].diff(-1)),
    // Sorting.
    several("sort-last", &["128x1024", "1x131072"], |x| x[0].sort(-1).into()),
    several("sort-first", &["1024x128"], |x| x[0].sort(0).into()),
    several("topk", &["8x50257", "4096x64"], |x| x[0].topk(8, -1).into()),
    several("median", &["256x1024", "16384x9"], |x| x[0].median(-1).into()),
    // Indexing and masks.
    one("gather-last", &["1024x1024 1024x256:1024", "1024x1024 1024x1:1024"],
        |x| x[0].gather(1, &x[1])),
    one("gather-first", &["1024x1024 256x1024:1024"], |x| x[0].gather(0, &x[1])),
    one("scatter", SCATTERED, |x| x[0].scatter(1, &x[1], &x[2])),
    one("scatter-add", SCATTERED, |x| x[0].scatter_add(1, &x[1], &x[2])),
    one("index-select-first", &["4096x256 4096:4096", "65536x4 65536:65536"],
        |x| x[0].index_select(0, &x[1])),
    one("index-select-last", &["1024x1024 512:1024"], |x| x[0].index_select(1, &x[1])),
    one("index-add", &["4096x64 16384:4096 16384x64"], |x| x[0].index_add(0, &x[1], &x[2])),
    one("embedding", &["8x128:8192 8192x768", "64x256:65 65x64"], |x| x[0].embedding(&x[1])),
    one("one-hot", &["1024:1000"], |x| x[0].one_hot(1000)),
    one("where", &["1024x1024:mask 1024x1024 1024x1024"], |x| x[0].if_else(&x[1], &x[2])),
    one("masked-fill", &["64x128x128 128x128:mask"], |x| x[0].masked_fill(&x[1], -1e9)),
    one("masked-select", &["512x512 512x512:mask"], |x| x[0].masked_select(&x[1])),
    one("nonzero", &["512x512:mask"], |x| x[0].nonzero()),
    one("tril", MATRIX, |x| x[0].tril(0)),
    // Copies. `contiguous` makes a copy of what may be a view.
    one("cat-first", PAIR, |x| Tensor::cat(x, 0)),
    one("cat-last", &["1024x512 1024x512", "65536x3 65536x1"], |x| Tensor::cat(x, -1)),
    one("cat-channels", &["4x64x56x56 4x32x56x56", "4x64x56x56:conv 4x32x56x56:conv"],
        |x| Tensor::cat(x, 1)),
    one("stack-last", &["1024x512 1024x512"], |x| Tensor::stack(x, -1)),
    one("pad", IMAGES, |x| x[0].pad([1; 4])),
    one("pad-reflect", IMAGES, |x| x[0].pad_with([1; 4], Padding::Reflect)),
    one("flip", MATRIX, |x| x[0].flip(-1).contiguous()),
    one("roll", IMAGES, |x| x[0].roll([3, 3], [2, 3])),
    one("tile", &["256x256"], |x| x[0].tile([4, 4]).contiguous()),
    one("repeat-interleave", &["1024x256"], |x| x[0].repeat_interleave(4, 1).contiguous()),
    one("transpose", FLOATS, |x| x[0].t().contiguous()),
    one("channels-last", &["4x64x56x56", "8x512x14x14"],
        |x| x[0].permute([0, 2, 3, 1]).contiguous()),
    one("swap-heads", &["8x128x12x64"], |x| x[0].transpose(1, 2).contiguous()),
    // Products.
    one("matmul", &["512x512 512x512", "128x128 128x128", "256x512:f64 512x256:f64"],
        |x| x[0].matmul(&x[1])),
    one("matmul-batched", &["48x128x64 48x64x128"], |x| x[0].matmul(&x[1])),
    one("matmul-tiny", &["16384x3x3 16384x3x3", "1024x16x16 1024x16x16"], |x| x[0].matmul(&x[1])),
    one("matmul-skinny", &["65536x16 16x16", "16x65536 65536x16", "2048x2048 2048"],
        |x| x[0].matmul(&x[1])),
    one("matmul-half", &["128x256:bf16 256x128:bf16", "128x256:f16 256x128:f16"],
        |x| x[0].matmul(&x[1])),
    one("linear", &["256x768 768x768 768", "8x768 3072x768 3072"],
        |x| x[0].linear(&x[1], Some(&x[2]))),
    one("linear-one-row", &["1x768 3072x768", "1x576:bf16 1536x576:bf16", "1x576:f16 1536x576:f16"],
        |x| x[0].linear(&x[1], None)),
    one("outer", &["1024 1024"], |x| x[0].outer(&x[1])),
    one("einsum-heads", &["4x128x8x64 4x128x8x64"], |x| Tensor::einsum("bqhd,bkhd->bhqk", x)),
    one("einsum-dots", &["4096x256 4096x256"], |x| Tensor::einsum("nd,nd->n", x)),
    one("einsum-bilinear", &["256x64 32x64x64 256x64"], |x| Tensor::einsum("bi,oij,bj->bo", x)),
    // Convolutions.
    one("conv1d", &["4x128x512 128x128x3", "4x1x16000 32x1x9"], |x| x[0].conv1d(&x[1])),
    one("conv1d-depthwise", &["4x256x512 256x1x31"],
        |x| x[0].conv1d_with(&x[1], Conv::new().groups(256))),
    one("conv2d", &["2x64x56x56 64x64x3x3", "4x256x7x7 256x256x3x3",
        "2x64x56x56:conv 64x64x3x3"],
        |x| x[0].conv2d_with(&x[1], Conv::new().padding(1))),
    one("conv2d-half", &["2x32x28x28:bf16 32x32x3x3:bf16"],
        |x| x[0].conv2d_with(&x[1], Conv::new().padding(1))),
    one("conv2d-pointwise", &["2x64x56x56 256x64x1x1", "8x320x7x7 1280x320x1x1",
        "2x64x56x56:conv 256x64x1x1"],
        |x| x[0].conv2d(&x[1])),
    one("conv2d-strided", &["2x3x224x224 64x3x7x7", "2x64x56x56 128x64x3x3"],
        |x| x[0].conv2d_with(&x[1], Conv::new().stride(2).padding(1))),
    one("conv2d-patches", &["2x3x224x224 384x3x16x16"],
        |x| x[0].conv2d_with(&x[1], Conv::new().stride(16))),
    one("conv2d-few-channels", &["64x1x28x28 8x1x3x3", "2x32x128x128 3x32x3x3"],
        |x| x[0].conv2d_with(&x[1], Conv::new().padding(1))),
    one("conv2d-grouped", &["2x128x56x56 128x4x3x3"],
        |x| x[0].conv2d_with(&x[1], Conv::new().padding(1).groups(32))),
    one("conv2d-depthwise", &["4x96x56x56 96x1x3x3", "8x96x14x14 96x1x7x7",
        "4x96x56x56:conv 96x1x3x3"],
        |x| x[0].conv2d_with(&x[1], Conv::new().padding(1).groups(96))),
    one("conv2d-dilated", &["2x64x32x32 64x64x3x3"],
        |x| x[0].conv2d_with(&x[1], Conv::new().padding(2).dilation(2))),
    one("conv-transpose1d", &["2x128x256 128x64x16"],
        |x| x[0].conv_transpose1d_with(&x[1], Conv::new().stride(8))),
    one("conv-transpose2d", &["4x128x16x16 128x64x4x4", "4x64x32x32 64x3x4x4",
        "4x128x16x16:conv 128x64x4x4"],
        |x| x[0].conv_transpose2d_with(&x[1], Conv::new().stride(2).padding(1))),
    // Pooling and resizing.
    one("max-pool1d", &["8x128x1024"], |x| x[0].max_pool1d(2)),
    one("max-pool2d", IMAGES, |x| x[0].max_pool2d(2)),
    one("max-pool2d-overlapping", IMAGES,
        |x| x[0].max_pool2d_with(3, Pool::new().stride(2).padding(1))),
    one("avg-pool2d", IMAGES, |x| x[0].avg_pool2d(2)),
    one("avg-pool2d-global", IMAGES, |x| x[0].adaptive_avg_pool2d(1)),
    one("avg-pool2d-adaptive", IMAGES, |x| x[0].adaptive_avg_pool2d(5)),
    one("resize-nearest", RESIZED, |x| x[0].upsample_nearest([128, 128]).contiguous()),
    one("resize-bilinear", RESIZED, |x| x[0].upsample_bilinear2d([128, 128])),
    one("max-pool2d-adaptive", IMAGES, |x| x[0].adaptive_max_pool2d(5)),
    one("avg-pool3d", VOLUMES, |x| x[0].avg_pool3d(2)),
    one("fold2d", &["4x288x2916"], |x| x[0].fold2d([56, 56], 3)),
    one("affine-grid", &["16x2x3"], |x| x[0].affine_grid([16, 3, 128, 128])),
    // Norms and softmax.
    one("layer-norm", &["1024x768 768 768", "16384x64 64 64", "1024x768:bf16 768:bf16 768:bf16"],
        |x| x[0].layer_norm_with(width(x), affine(x))),
    one("rms-norm", &["1024x768 768", "1024x768:bf16 768:bf16"],
        |x| x[0].rms_norm_with(width(x), Norm::new().weight(&x[1]).eps(1e-5))),
    one("group-norm", &["4x64x56x56 64 64", "8x512x14x14 512 512", "4x64x56x56:conv 64 64"],
        |x| x[0].group_norm_with(32, affine(x))),
    one("batch-norm", BATCHES, |x| x[0].batch_norm_with(&x[3], &x[4], affine(x))),
    several("batch-norm-train", BATCHES,
        |x| x[0].batch_norm_train_with(&x[3], &x[4], affine(x)).into()),
    one("softmax-last", &["1024x1024", "65536x16", "1024x1024:bf16"], |x| x[0].softmax(-1)),
    one("softmax-channels", IMAGES, |x| x[0].softmax(1)),
    one("log-softmax-last", LANES, |x| x[0].log_softmax(-1)),
    one("log-softmax-first", MATRIX, |x| x[0].log_softmax(0)),
    // Losses.
    one("cross-entropy", &["32x50257 32:50257", "16384x10 16384:10", "4x21x64x64 4x64x64:21"],
        |x| x[0].cross_entropy(&x[1])),
    one("cross-entropy-smoothed", &["1024x1000 1024:1000"],
        |x| x[0].cross_entropy_with(&x[1], ClassLoss::new().label_smoothing(0.1))),
    one("nll-loss", &["1024x1000 1024:1000"], |x| x[0].nll_loss(&x[1])),
    one("mse-loss", TARGETED, |x| x[0].mse_loss(&x[1])),
    one("l1-loss", TARGETED, |x| x[0].l1_loss(&x[1])),
    one("huber-loss", TARGETED, |x| x[0].huber_loss(&x[1])),
    one("bce-with-logits", TARGETED, |x| x[0].bce_with_logits(&x[1])),
    one("bce", &["1024x1024:unit 1024x1024:unit:const"], |x| x[0].binary_cross_entropy(&x[1])),
    one("smooth-l1-loss", TARGETED, |x| x[0].smooth_l1_loss(&x[1])),
    one("kl-div", TARGETED, |x| x[0].kl_div_with(&x[1], KlDiv::new().reduction(Reduction::Sum))),
    // Attention and recurrent layers.
    one("attention", HEADS, |x| attend(x, Attention::new())),
    one("attention-causal", HEADS, |x| attend(x, Attention::new().causal(true))),
    one("attention-dropout", HEADS, |x| attend(x, Attention::new().dropout(0.1))),
    one("attention-mask", &["1x4x512x64 1x4x512x64 1x4x512x64 512x512:mask"],
        |x| attend(x, Attention::new().mask(&x[3]))),
    one("attention-key-mask", &["2x12x128x64 2x12x128x64 2x12x128x64 2x128:mask"],
        |x| attend(x, Attention::new().key_mask(&x[3]))),
    one("attention-decode", &["1x9x1x64 1x3x1024x64 1x3x1024x64",
        "1x9x1x64:bf16 1x3x1024x64:bf16 1x3x1024x64:bf16"],
        |x| attend(x, Attention::new())),
    layer("lstm", SEQUENCES, |width, device| Ok(Box::new(nn::Lstm::new(width, width, device)?))),
    layer("gru", SEQUENCES, |width, device| Ok(Box::new(nn::Gru::new(width, width, device)?))),
    // Linear algebra, signals and volumes.
    one("cholesky", DEFINITE, |x| linalg::cholesky(&x[0])),
    one("solve", &["1024x1024 1024x16", "1024x1024:f64 1024x16:f64", "10000x8x8 10000x8x1",
        "10000x8x8:f64 10000x8x1:f64"], |x| linalg::solve(&x[0], &x[1])),
    several("qr", SQUARE, |x| linalg::qr(&x[0]).into()),
    several("eigh", DEFINITE, |x| linalg::eigh(&x[0]).into()),
    several("svd", SQUARE, |x| linalg::svd(&x[0]).into()),
    one("fft", &["1048576:complex", "1048576:f64:complex"], |x| fft::fft(&x[0])),
    one("rfft", &["1048576", "1048576:f64"], |x| fft::rfft(&x[0])),
    one("stft", &["480000 400:const", "480000:f64 400:f64:const"], |x| fft::stft_with(&x[0], 400, frames(&x[1]))),
    one("conv3d", &["2x16x32x32x32 32x16x3x3x3", "2x16x32x32x32:f64 32x16x3x3x3:f64"],
        |x| x[0].conv3d_with(&x[1], Conv::new().padding(1))),
    one("grid-sample", &["16x3x224x224 16x224x224x2:unit", "16x3x224x224:f64 16x224x224x2:unit:f64",
        "8x64x64x64 8x64x64x2:unit", "8x64x64x64:f64 8x64x64x2:unit:f64"], |x| x[0].grid_sample(&x[1])),
    one("ctc-loss", &["400x32x32 32x80:31", "400x32x32:f64 32x80:31"], |x| ctc(x).unwrap_or_else(Tensor::failed)),
    one("max-pool3d", VOLUMES, |x| x[0].max_pool3d(2)),
    one("interpolate-trilinear", VOLUMES, |x| resize(&x[0], &[48; 3], InterpolateMode::Linear)),
    one("interpolate-bicubic", &["4x3x224x224"], |x| resize(&x[0], &[300; 2], InterpolateMode::Cubic)),
    one("unfold2d", &["4x32x56x56"], |x| x[0].unfold2d(3)),
    one("pixel-shuffle", &["4x64x56x56"], |x| x[0].pixel_shuffle(2)),
    one("inv", &["512x512", "4096x4x4"], |x| linalg::inv(&x[0])),
    one("det", &["4096x4x4"], |x| linalg::det(&x[0])),
    one("lstsq", &["2048x128 2048x4"], |x| linalg::lstsq(&x[0], &x[1])),
    one("matrix-exp", &["256x8x8"], |x| linalg::matrix_exp(&x[0])),
    one("cross", &["262144x3 262144x3"], |x| linalg::cross(&x[0], &x[1])),
    one("kron", &["32x32 32x32"], |x| linalg::kron(&x[0], &x[1])),
    one("rfft2", &["16x256x256"], |x| fft::rfft2(&x[0])),
    // Searching, and special functions.
    several("unique", &["1000000:1000"], |x| x[0].unique().into()),
    one("searchsorted", &["4096:unit:const 1024x256:const"], |x| x[0].cumsum(0).searchsorted(&x[1] * 1000)),
    one("bincount", &["1000000:1000"], |x| x[0].bincount()),
    one("histc", &["1024x1024:const"], |x| x[0].histc(100, -3.0, 3.0)),
    one("scatter-amax", SCATTERED, |x| x[0].scatter_reduce(1, &x[1], &x[2], Combine::Max)),
    one("quantile", MATRIX, |x| x[0].quantile(0.3, -1)),
    several("cummax", MATRIX, |x| x[0].cummax(-1).into()),
    one("logcumsumexp", MATRIX, |x| x[0].logcumsumexp(-1)),
    one("cdist", &["1024x64 1024x64"], |x| x[0].cdist(&x[1])),
    one("lgamma", UNIT, |x| x[0].lgamma()),
    one("erfinv", UNIT, |x| x[0].erfinv()),
    one("hardswish", MATRIX, |x| x[0].hardswish()),
    one("scatter-prod", SCATTERED, |x| x[0].scatter_reduce(1, &x[1], &x[2], Combine::Prod)),
    one("scatter-mean", SCATTERED, |x| x[0].scatter_reduce(1, &x[1], &x[2], Combine::Mean)),
    one("isin", &["262144:100000 4096:100000"], |x| x[0].isin(&x[1])),
    one("repeat-by-counts", &["4096x64 4096:8"], |x| x[0].repeat_by_counts(&x[1], 0)),
    one("digamma", UNIT, |x| x[0].digamma()),
    one("i0e", MATRIX, |x| special::i0e(&x[0])),
    one("log-ndtr", MATRIX, |x| special::log_ndtr(&x[0])),
    // Random draws.
    one("rand", &["1024x1024:const"], |x| x[0].rand_like()),
    one("randn", &["1024x1024:const", "512x512:f64:const"], |x| x[0].randn_like()),
    one("randint", &[""], |_| Tensor::randint([1024, 1024], 0..1000, &Device::cpu(0))),
    one("randperm", &[""], |_| Tensor::randperm(100_000, &Device::cpu(0))),
    one("dropout", &["1024x1024", "1024x1024:bf16"], |x| x[0].dropout(0.1)),
    one("multinomial", &["1x50257:unit", "256x1000:unit"], |x| x[0].multinomial(1)),
    one("multinomial-replacement", &["64x1000:unit"],
        |x| x[0].multinomial_with(256, Multinomial::new().replacement(true))),
];
