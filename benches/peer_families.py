"""The cases of src/bin/families in PyTorch, with the same questions and answers."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MIN_SECONDS = 0.01
DTYPES = {"f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16}

attend = F.scaled_dot_product_attention


def ctc(scores: Tensor, labels: Tensor) -> Tensor:
    steps, lengths = (len(labels) * [size] for size in (len(scores), labels.shape[1]))
    return F.ctc_loss(scores.log_softmax(-1), labels + 1, steps, lengths)


LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU}
OPS: dict[str, Callable[..., Tensor]] = {
    # Unary math.
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "sin": torch.sin,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "rsqrt": torch.rsqrt,
    "log1p": torch.log1p,
    "asin": torch.asin,
    "expm1": torch.expm1,
    "tan": torch.tan,
    "atan": torch.atan,
    "sinh": torch.sinh,
    "asinh": torch.asinh,
    "round": torch.round,
    "abs": torch.abs,
    "softplus": F.softplus,
    "mish": F.mish,
    "elu": F.elu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1.0, 1.0),
    "pow-scalar": lambda x: x.pow(1.7),
    "leaky-relu": lambda x: F.leaky_relu(x, 0.1),
    "prelu": F.prelu,
    "selu": F.selu,
    "hardsigmoid": F.hardsigmoid,
    "logsigmoid": F.logsigmoid,
    "glu": F.glu,
    "logit": torch.logit,
    "nan-to-num": torch.nan_to_num,
    "complex-abs": torch.abs,
    "complex-exp": torch.exp,
    # Binary ops, comparisons and casts.
    "add": torch.add,
    "mul": torch.mul,
    "div": torch.div,
    "add-transposed": lambda a, b: a + b.t(),
    "maximum": torch.maximum,
    "atan2": torch.atan2,
    "remainder": torch.remainder,
    "logaddexp": torch.logaddexp,
    "pow": torch.pow,
    "floor-divide": lambda x: x // 7,
    "less": torch.lt,
    "equal": torch.eq,
    "isfinite": torch.isfinite,
    "and": torch.bitwise_and,
    "cast-f32": lambda x: x.float(),
    "cast-bf16": lambda x: x.bfloat16(),
    "cast-f16": lambda x: x.half(),
    "cast-f64": lambda x: x.double(),
    "cast-i64": lambda x: x.long(),
    "lerp": lambda a, b: a.lerp(b, 0.3),
    "fmod": torch.fmod,
    "xlogy": torch.xlogy,
    "isclose": torch.isclose,
    "shift": lambda x: x >> 3,
    # Reductions and scans.
    "sum-all": torch.sum,
    "sum-last": lambda x: x.sum(-1),
    "sum-first": lambda x: x.sum(0),
    "sum-channels": lambda x: x.sum(1),
    "mean-per-channel": lambda x: x.mean((0, 2, 3)),
    "amax-last": lambda x: x.amax(-1),
    "amax-first": lambda x: x.amax(0),
    "var-last": lambda x: x.var(-1),
    "var-first": lambda x: x.var(0),
    "argmax-last": lambda x: x.argmax(-1),
    "argmax-first": lambda x: x.argmax(0),
    "cumsum-last": lambda x: x.cumsum(-1),
    "cumsum-first": lambda x: x.cumsum(0),
    "argmax-all": torch.argmax,
    "max-with-index": lambda x: x.max(-1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "prod": lambda x: x.prod(-1),
    "cumprod": lambda x: x.cumprod(-1),
    "any": lambda x: x.any(-1),
    "norm-all": torch.norm,
    "std-all": torch.std,
    "nanmean": lambda x: x.nanmean(-1),
    "count-nonzero": torch.count_nonzero,
    "normalize": F.normalize,
    "cosine-similarity": F.cosine_similarity,
    "diff": torch.diff,
    # Sorting.
    "sort-last": lambda x: x.sort(dim=-1, stable=True),
    "sort-first": lambda x: x.sort(dim=0, stable=True),
    "topk": lambda x: x.topk(8),
    "median": lambda x: x.median(-1),
    # Indexing and masks.
    "gather-last": lambda x, i: x.gather(1, i),
    "gather-first": lambda x, i: x.gather(0, i),
    "scatter": lambda x, i, y: x.scatter(1, i, y),
    "scatter-add": lambda x, i, y: x.scatter_add(1, i, y),
    "index-select-first": lambda x, i: x.index_select(0, i),
    "index-select-last": lambda x, i: x.index_select(1, i),
    "index-add": lambda x, i, y: x.index_add(0, i, y),
    "embedding": F.embedding,
    "one-hot": lambda x: F.one_hot(x, 1000),
    "where": torch.where,
    "masked-fill": lambda x, mask: x.masked_fill(mask, -1e9),
    "masked-select": torch.masked_select,
    "nonzero": torch.nonzero,
    "tril": torch.tril,
    # Copies.
    "cat-first": lambda *parts: torch.cat(parts, 0),
    "cat-last": lambda *parts: torch.cat(parts, -1),
    "cat-channels": lambda *parts: torch.cat(parts, 1),
    "stack-last": lambda *parts: torch.stack(parts, -1),
    "pad": lambda x: F.pad(x, [1] * 4),
    "pad-reflect": lambda x: F.pad(x, [1] * 4, "reflect"),
    "flip": lambda x: x.flip(-1),
    "roll": lambda x: x.roll((3, 3), (2, 3)),
    "tile": lambda x: x.tile(4, 4),
    "repeat-interleave": lambda x: x.repeat_interleave(4, 1),
    "transpose": lambda x: x.t().contiguous(),
    "channels-last": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "swap-heads": lambda x: x.transpose(1, 2).contiguous(),
    # Products.
    "matmul": torch.matmul,
    "matmul-batched": torch.matmul,
    "matmul-tiny": torch.matmul,
    "matmul-skinny": torch.matmul,
    "matmul-half": torch.matmul,
    "linear": F.linear,
    "linear-one-row": F.linear,
    "outer": torch.outer,
    "einsum-heads": partial(torch.einsum, "bqhd,bkhd->bhqk"),
    "einsum-dots": partial(torch.einsum, "nd,nd->n"),
    "einsum-bilinear": partial(torch.einsum, "bi,oij,bj->bo"),
    # Convolutions.
    "conv1d": F.conv1d,
    "conv1d-depthwise": partial(F.conv1d, groups=256),
    "conv2d": partial(F.conv2d, padding=1),
    "conv2d-half": partial(F.conv2d, padding=1),
    "conv2d-pointwise": F.conv2d,
    "conv2d-strided": partial(F.conv2d, stride=2, padding=1),
    "conv2d-patches": partial(F.conv2d, stride=16),
    "conv2d-few-channels": partial(F.conv2d, padding=1),
    "conv2d-grouped": partial(F.conv2d, padding=1, groups=32),
    "conv2d-depthwise": partial(F.conv2d, padding=1, groups=96),
    "conv2d-dilated": partial(F.conv2d, padding=2, dilation=2),
    "conv-transpose1d": partial(F.conv_transpose1d, stride=8),
    "conv-transpose2d": partial(F.conv_transpose2d, stride=2, padding=1),
    # Pooling and resizing.
    "max-pool1d": lambda x: F.max_pool1d(x, 2),
    "max-pool2d": lambda x: F.max_pool2d(x, 2),
    "max-pool2d-overlapping": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg-pool2d": lambda x: F.avg_pool2d(x, 2),
    "avg-pool2d-global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "avg-pool2d-adaptive": lambda x: F.adaptive_avg_pool2d(x, 5),
    "resize-nearest": lambda x: F.interpolate(x, (128, 128)),
    "resize-bilinear": lambda x: F.interpolate(x, (128, 128), mode="bilinear"),
    "max-pool2d-adaptive": lambda x: F.adaptive_max_pool2d(x, 5),
    "avg-pool3d": lambda x: F.avg_pool3d(x, 2),
    "fold2d": lambda x: F.fold(x, 56, 3),
    "affine-grid": lambda x: F.affine_grid(x, [16, 3, 128, 128], False),
    # Norms and softmax.
    "layer-norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "rms-norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
    "group-norm": lambda x, w, b: F.group_norm(x, 32, w, b),
    "batch-norm": lambda x, w, b, *old: F.batch_norm(x, *old, w, b),
    "batch-norm-train": lambda x, w, b, *old: F.batch_norm(x, *old, w, b, True),
    "softmax-last": lambda x: x.softmax(-1),
    "softmax-channels": lambda x: x.softmax(1),
    "log-softmax-last": lambda x: x.log_softmax(-1),
    "log-softmax-first": lambda x: x.log_softmax(0),
    # Losses.
    "cross-entropy": F.cross_entropy,
    "cross-entropy-smoothed": partial(F.cross_entropy, label_smoothing=0.1),
    "nll-loss": F.nll_loss,
    "mse-loss": F.mse_loss,
    "l1-loss": F.l1_loss,
    "huber-loss": F.huber_loss,
    "bce-with-logits": F.binary_cross_entropy_with_logits,
    "bce": F.binary_cross_entropy,
    "smooth-l1-loss": F.smooth_l1_loss,
    "kl-div": partial(F.kl_div, reduction="sum"),
    # Attention.
    "attention": attend,
    "attention-causal": partial(attend, is_causal=True),
    "attention-dropout": partial(attend, dropout_p=0.1),
    "attention-mask": attend,
    "attention-key-mask": lambda q, k, v, mask: attend(q, k, v, mask[:, None, None]),
    "attention-decode": partial(attend, enable_gqa=True),
    # Linear algebra, signals and volumes.
    "cholesky": torch.linalg.cholesky,
    "solve": torch.linalg.solve,
    "qr": torch.linalg.qr,
    "eigh": torch.linalg.eigh,
    "svd": torch.linalg.svd,
    "fft": torch.fft.fft,
    "rfft": torch.fft.rfft,
    "stft": lambda x, w: torch.stft(x, 400, 160, window=w, return_complex=True),
    "conv3d": partial(F.conv3d, padding=1),
    "grid-sample": partial(F.grid_sample, align_corners=False),
    "ctc-loss": ctc,
    "max-pool3d": partial(F.max_pool3d, kernel_size=2),
    "interpolate-trilinear": partial(F.interpolate, size=48, mode="trilinear"),
    "interpolate-bicubic": partial(F.interpolate, size=300, mode="bicubic"),
    "unfold2d": partial(F.unfold, kernel_size=3),
    "pixel-shuffle": partial(F.pixel_shuffle, upscale_factor=2),
    "inv": torch.linalg.inv,
    "det": torch.linalg.det,
    "lstsq": lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd").solution,
    "matrix-exp": torch.matrix_exp,
    "cross": torch.linalg.cross,
    "kron": torch.kron,
    "rfft2": torch.fft.rfft2,
    # Searching, and special functions.
    "unique": partial(torch.unique, return_inverse=True, return_counts=True),
    "searchsorted": lambda steps, x: torch.searchsorted(steps.cumsum(0), x * 1000),
    "bincount": torch.bincount,
    "histc": lambda x: x.histc(100, -3.0, 3.0),
    "scatter-amax": lambda x, i, source: x.scatter_reduce(1, i, source, "amax"),
    "quantile": lambda x: x.quantile(0.3, -1),
    "cummax": lambda x: x.cummax(-1),
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "cdist": torch.cdist,
    "lgamma": torch.lgamma,
    "erfinv": torch.erfinv,
    "hardswish": F.hardswish,
    "scatter-prod": lambda x, i, source: x.scatter_reduce(1, i, source, "prod"),
    "scatter-mean": lambda x, i, source: x.scatter_reduce(1, i, source, "mean"),
    "isin": torch.isin,
    "repeat-by-counts": lambda x, counts: x.repeat_interleave(counts, 0),
    "digamma": torch.digamma,
    "i0e": torch.special.i0e,
    "log-ndtr": torch.special.log_ndtr,
    # Random draws.
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda: torch.randint(1000, (1024, 1024)),
    "randperm": lambda: torch.randperm(100_000),
    "dropout": lambda x: F.dropout(x, 0.1),
    "multinomial": lambda x: x.multinomial(1),
    "multinomial-replacement": lambda x: x.multinomial(256, replacement=True),
}


def convolved(batch: int, channels: int, height: int, width: int) -> Tensor:
    weight = torch.randn(channels, 16, 3, 3) / 12
    return F.conv2d(torch.randn(batch, 16, height + 2, width + 2), weight)


def draw(notation: str, backward: bool) -> Tensor:
    """See src/bin/families/inputs.rs."""
    dims, *tags = notation.split(":")
    shape = [int(dim) for dim in dims.split("x")]
    if "mask" in tags:
        return torch.rand(shape) < 0.5
    if bound := next(filter(str.isdigit, tags), None):
        return torch.randint(int(bound), shape)
    x = convolved(*shape) if "conv" in tags else torch.randn(shape)
    if "unit" in tags:
        x.uniform_(0.1, 0.9)
    if "definite" in tags:
        x = x @ x.T / shape[0] + torch.eye(shape[0])
    x = x.to(next((DTYPES[tag] for tag in tags if tag in DTYPES), torch.float32))
    if "complex" in tags:
        x = torch.complex(x, torch.randn_like(x))
    return x.requires_grad_(backward and "const" not in tags)


def prepare(question: str) -> tuple[Callable[[], object], dict[str, object]]:
    """An iteration, and what is to be said about its result."""
    mode, name, *notations = question.split()
    backward = mode == "backward"
    inputs = [draw(notation, backward) for notation in notations]
    leaves = [x for x in inputs if x.requires_grad]
    if name in LAYERS:
        width = inputs[0].shape[-1]
        op = LAYERS[name](width, width, batch_first=True).requires_grad_(backward)
        leaves += op.parameters()
    else:
        op = OPS[name]

    def forward() -> Tensor:
        results = op(*inputs)
        return results[0] if isinstance(results, tuple) else results

    result = forward()
    facts = {"shape": list(result.shape), "tracked": result.requires_grad}
    if not result.requires_grad:
        return forward, facts
    is_image = result.dim() == 4 and ":conv" in question
    gradient = convolved(*result.shape) if is_image else torch.randn(result.shape)
    gradient = gradient.to(result.dtype)
    return lambda: torch.autograd.grad(forward(), leaves, gradient), facts


def median_seconds(step: Callable[[], object]) -> float:
    step()
    times: list[float] = []
    total = 0.0
    while total < MIN_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times)


def main() -> None:
    latest = None
    for question in map(str.strip, sys.stdin):
        if question == "list":
            print(json.dumps({"cases": [*OPS, *LAYERS]}), flush=True)
            continue
        if question != latest:
            latest, (step, facts) = question, prepare(question)
        print(json.dumps(facts | {"seconds": median_seconds(step)}), flush=True)


if __name__ == "__main__":
    main()
