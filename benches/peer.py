"""Times the workloads of src/workloads.rs in PyTorch, by the same method.

Prints a line of JSON for each: {"name": "mlp-step", "seconds": 0.0031}.
"""

# Where mypy does not look into PyTorch, `nn.Module` is `Any`.
# mypy: allow-subclassing-any

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], object]

WARM_UPS = 3
MIN_ITERATIONS = 10
MIN_SECONDS = 1.0

TINY = (16,)
LARGE = (4096, 4096)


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


def on_random(shape: tuple[int, ...], count: int, f: Callable[..., object]) -> Step:
    inputs = [torch.randn(shape) for _ in range(count)]
    return lambda: f(*inputs)


def add_repeatedly(z: Tensor, y: Tensor) -> Tensor:
    for _ in range(10_000):
        z = z + y
    return z


def read_repeatedly(x: Tensor, y: Tensor) -> None:
    for _ in range(1_000):
        (x + y).sum().item()


def rnn_step() -> Step:
    length, batch, width = 200, 8, 64
    w = nn.Parameter(torch.randn(width, width) / 8)
    u = nn.Parameter(torch.randn(width, width) / 8)
    xs = torch.randn(length, batch, width)

    def step() -> object:
        h = torch.zeros(batch, width)
        for x in xs:
            h = (x @ w + h @ u).tanh()
        return torch.autograd.grad(h.square().mean(), [w, u])

    return step


def training(model: nn.Module, x: Tensor, labels: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    count = labels.numel()

    def step() -> None:
        optimizer.zero_grad()
        scores = model(x).reshape(count, -1)
        torch.autograd.backward(functional.cross_entropy(scores, labels.reshape(count)))
        optimizer.step()

    return step


def mlp_step() -> Step:
    model = nn.Sequential(
        nn.Linear(784, 512),
        nn.ReLU(),
        nn.Linear(512, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    return training(model, torch.randn(128, 784), torch.randint(10, [128]))


def conv_stage(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1)
    return nn.Sequential(convolution, nn.ReLU(), nn.MaxPool2d(2))


def cnn_step() -> Step:
    model = nn.Sequential(
        conv_stage(1, 32),
        conv_stage(32, 64),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    return training(model, torch.randn(64, 1, 28, 28), torch.randint(10, [64]))


def gpt_step() -> Step:
    vocabulary, context = 65, 64
    model = Gpt(vocabulary, context, layers=4, width=128, heads=4)
    ids, labels = (torch.randint(vocabulary, [12, context]) for _ in range(2))
    return training(model, ids, labels)


WORKLOADS: dict[str, Callable[[], Step]] = {
    "tiny-chain": lambda: on_random(TINY, 2, add_repeatedly),
    "tiny-read": lambda: on_random(TINY, 2, read_repeatedly),
    "rnn-step": rnn_step,
    "elementwise": lambda: on_random(
        LARGE, 4, lambda a, b, c, d: (a * b + c).tanh() * d
    ),
    "softmax": lambda: on_random(LARGE, 1, lambda x: x.softmax(-1)),
    "sum-rows": lambda: on_random(LARGE, 1, lambda x: x.sum(1)),
    "sum-columns": lambda: on_random(LARGE, 1, lambda x: x.sum(0)),
    "matmul": lambda: on_random((1024, 1024), 2, torch.matmul),
    "mlp-step": mlp_step,
    "cnn-step": cnn_step,
    "gpt-step": gpt_step,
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--device", default="cpu", type=torch.device)
    options = parser.parse_args()
    for name in options.names:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r}; there are {', '.join(WORKLOADS)}")

    # A default device adds Python overhead to every op, so the CPU goes without.
    if options.device.type != "cpu":
        torch.set_default_device(options.device)
    for name in options.names or WORKLOADS:
        seconds = median_seconds(WORKLOADS[name](), options.device)
        print(json.dumps({"name": name, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
