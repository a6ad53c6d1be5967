"""Times the workloads of src/workloads.rs in PyTorch, by the same method.

Prints a line of JSON for each: {"name": "mlp-step", "seconds": 0.0031}.
"""

# Where mypy does not look into PyTorch, `nn.Module` is `Any`.
# mypy: allow-subclassing-any

import argparse
import functools
import gc
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], object]

WARM_UPS = 3
MIN_ITERATIONS = 10
MIN_SECONDS = 1.0

LARGE = 4096
GPT = {"vocabulary": 65, "context": 64, "layers": 4, "width": 128, "heads": 4}
GPT2 = {"vocabulary": 50304, "context": 1024, "layers": 12, "width": 768, "heads": 12}
# These measure the cost of each eager op, which compiling would remove.
NEVER_COMPILED = ("tiny-chain", "tiny-read", "rnn-step")


@dataclass(frozen=True)
class Setup:
    """How many times the usual elements a workload gets, and whether it is compiled."""

    scale: int = 1
    compiled: bool = False

    def wrap(self, f: Callable[..., Tensor]) -> Callable[..., Tensor]:
        wrapped: Callable[..., Tensor] = torch.compile(f) if self.compiled else f
        return wrapped


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).reshape(batch, length, width))
        return torch.add(x, self.mlp(x))


class Gpt(nn.Module):
    """A decoder whose output layer is its table of tokens."""

    def __init__(
        self, vocabulary: int, context: int, layers: int, width: int, heads: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)])
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        embedded = functional.embedding(ids, self.tokens) + self.positions
        return functional.linear(self.norm(self.blocks(embedded)), self.tokens)


def tiny_chain(setup: Setup) -> Step:
    x, y = torch.randn(16), torch.randn(16)

    def step() -> Tensor:
        z = x
        for _ in range(10_000 * setup.scale):
            z = z + y
        return z

    return step


def tiny_read(setup: Setup) -> Step:
    x, y = torch.randn(16), torch.randn(16)
    return lambda: [(x + y).sum().item() for _ in range(1_000 * setup.scale)]


def rnn_step(setup: Setup) -> Step:
    length, batch, width = 200 * setup.scale, 8, 64
    w = nn.Parameter(torch.randn(width, width) / 8)
    u = nn.Parameter(torch.randn(width, width) / 8)
    xs = torch.randn(length, batch, width)

    def step() -> object:
        h = xs.new_zeros(batch, width)
        for x in xs:
            h = (x @ w + h @ u).tanh()
        return torch.autograd.grad(h.square().mean(), [w, u])

    return step


def on_large(setup: Setup, count: int, f: Callable[..., Tensor]) -> Step:
    inputs = [torch.randn(LARGE * setup.scale, LARGE) for _ in range(count)]
    compute = setup.wrap(f)
    return lambda: compute(*inputs)


def matmul(setup: Setup, size: int, dtype: torch.dtype) -> Step:
    a = torch.randn(size * setup.scale, size, dtype=dtype)
    b = torch.randn(size, size, dtype=dtype)
    compute = setup.wrap(torch.matmul)
    return lambda: compute(a, b)


def training(
    setup: Setup, model: nn.Module, x: Tensor, labels: Tensor, bf16: bool = False
) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    loss = setup.wrap(
        lambda: functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())
    )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            value = loss()
        value.backward()
        optimizer.step()

    return step


def mlp_step(setup: Setup) -> Step:
    batch = 128 * setup.scale
    model = nn.Sequential(
        nn.Linear(784, 512),
        nn.ReLU(),
        nn.Linear(512, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    return training(setup, model, torch.randn(batch, 784), torch.randint(10, [batch]))


def conv_stage(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1)
    return nn.Sequential(convolution, nn.ReLU(), nn.MaxPool2d(2))


def cnn_step(setup: Setup) -> Step:
    batch = 64 * setup.scale
    model = nn.Sequential(
        conv_stage(1, 32),
        conv_stage(32, 64),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    images = torch.randn(batch, 1, 28, 28)
    return training(setup, model, images, torch.randint(10, [batch]))


def tokens(size: dict[str, int], batch: int) -> Tensor:
    return torch.randint(size["vocabulary"], [batch, size["context"]])


def gpt_step(setup: Setup, size: dict[str, int], batch: int, bf16: bool) -> Step:
    ids, labels = (tokens(size, batch * setup.scale) for _ in range(2))
    return training(setup, Gpt(**size), ids, labels, bf16)


WORKLOADS: dict[str, Callable[[Setup], Step]] = {
    "tiny-chain": tiny_chain,
    "tiny-read": tiny_read,
    "rnn-step": rnn_step,
    "elementwise": lambda s: on_large(s, 4, lambda a, b, c, d: (a * b + c).tanh() * d),
    "softmax": lambda s: on_large(s, 1, lambda x: x.softmax(-1)),
    "sum-rows": lambda s: on_large(s, 1, lambda x: x.sum(1)),
    "sum-columns": lambda s: on_large(s, 1, lambda x: x.sum(0)),
    "matmul": lambda s: matmul(s, 1024, torch.float32),
    "mlp-step": mlp_step,
    "cnn-step": cnn_step,
    "gpt-step": lambda s: gpt_step(s, GPT, batch=12, bf16=False),
}
GPU_WORKLOADS: dict[str, Callable[[Setup], Step]] = {
    "matmul-bf16": lambda s: matmul(s, 8192, torch.bfloat16),
    "gpt2-step": lambda s: gpt_step(s, GPT2, batch=16, bf16=True),
}


def median_seconds(step: Step, device: torch.device) -> float:
    def iteration() -> float:
        start = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    for _ in range(WARM_UPS):
        iteration()
    times: list[float] = []
    while len(times) < MIN_ITERATIONS or sum(times) < MIN_SECONDS:
        times.append(iteration())
    return statistics.median(times)


def peak_bytes(prepare: Callable[[], Step], steps: int, device: torch.device) -> int:
    """The most that tensors hold at once, from making the inputs to the last step."""

    def run() -> None:
        step = prepare()
        for _ in range(steps):
            step()

    gc.collect()
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated(device)
        torch.accelerator.reset_peak_memory_stats(device)
        run()
        return int(torch.accelerator.max_memory_allocated(device) - before)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="default: all")
    add("--device", default="cpu", type=torch.device)
    add("--compile", action="store_true", help="use torch.compile")
    add("--scale", type=int, default=1, help="times the usual batch, rows or length")
    add("--steps", type=int, help="run this many untimed, and print peak tensor memory")
    add("--stdin", action="store_true", help="read the names, a line at a time")
    options = parser.parse_args()
    if options.scale < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--scale and --steps must be at least 1")
    setup = Setup(options.scale, options.compile)
    known = WORKLOADS if options.device.type == "cpu" else WORKLOADS | GPU_WORKLOADS

    def prepare(name: str) -> Step:
        # A default device adds Python overhead to every op, so the steps go without.
        with options.device:
            return known[name](setup)

    names = map(str.strip, sys.stdin) if options.stdin else options.names or known
    for name, repeats in itertools.groupby(names):
        if name not in known:
            parser.error(f"unknown workload {name!r}; there are {', '.join(known)}")
        step = None
        for _ in repeats:
            result: dict[str, object]
            if setup.compiled and name in NEVER_COMPILED:
                result = {"skipped": "it measures the cost of each eager op"}
            elif options.steps:
                make = functools.partial(prepare, name)
                result = {"peak": peak_bytes(make, options.steps, options.device)}
            else:
                step = step or prepare(name)
                result = {"seconds": median_seconds(step, options.device)}
            print(json.dumps({"name": name} | result), flush=True)
        if setup.compiled:
            # The workloads share code, which would be recompiled for dynamic shapes.
            torch.compiler.reset()


if __name__ == "__main__":
    main()
