"""Counts what one training step asks of a GPU, on the test double of CUDA.

The counts are those of a run of three steps less those of a run of two, so setting up
cancels out. Launches are of Cantus's own kernels; a call of cuBLAS or cuDNN may launch
several more. Copies and fills by the driver are not counted.

"Buffers" are requests to the device's allocator. "Peak bytes" is the most that those
buffers hold at once: inputs, parameters, optimizer state, activations, gradients and
workspaces, without the allocator's cache. It is not traffic, which the double cannot see.

The double is far too slow for `gpt2-step`. `gpt2-thin-step` has the same layers, head
width and autocast, with width 128, 256 words and 2 sequences of 64 tokens. Kernels that
are chosen or split by size may launch a different number of times at full size.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from programs import BENCHES, binary, output_of
from tables import table

ON_DOUBLE = BENCHES.parent / "stress-tests" / "cuda-double" / "run"
DEFAULT = ["mlp-step", "cnn-step", "gpt-step", "gpt2-thin-step"]
STEPS = 2


def count(program: str, name: str, steps: int) -> Counter[str]:
    """The lines of the double's log by their first word, and the allocator's figures."""
    command = [str(ON_DOUBLE), program, "--device=cuda:0", f"--steps={steps}", name]
    with tempfile.NamedTemporaryFile("r") as log:
        [answer] = output_of(command, {"CUDA_DOUBLE_LOG": log.name})
        counts = Counter(line.split()[0] for line in log)
    counts.update({key: answer[key] for key in ("buffers", "peak")})
    return counts


def cells(program: str, name: str) -> list[str]:
    print(name, file=sys.stderr)
    before, after = (count(program, name, steps) for steps in (STEPS, STEPS + 1))
    step = {key: after[key] - before[key] for key in after}
    return [
        f"`{name}`",
        str(step.get("kernel", 0)),
        str(step.get("cublas", 0)),
        str(step.get("convolution", 0) + step.get("attention", 0)),
        str(step["buffers"]),
        f"{after['peak']:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"default: {' '.join(DEFAULT)}")
    add("--binaries", type=Path, metavar="DIR", help="holds workloads")
    options = parser.parse_args()
    program = binary("workloads", options.binaries)
    titles = ["One step", "Launches", "cuBLAS calls", "cuDNN calls", "Buffers"]
    rows = [cells(program, name) for name in options.names or DEFAULT]
    print(table([*titles, "Peak bytes"], rows))


if __name__ == "__main__":
    main()
