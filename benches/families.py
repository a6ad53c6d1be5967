"""Times ops of every family in Cantus and PyTorch on the CPU, the worst ratio first.

Run it with a Python that has PyTorch. The sides take turns on one case at a time, and
each figure is a median over the rounds. PyTorch runs with glibc keeping freed memory.
The timings are brief, and are for finding slow ops: confirm one with more rounds.
On a busy machine use --threads 1, or threads that wait for a core distort the ratios.
src/bin/families/inputs.rs explains the notation of the inputs.
"""

import argparse
import re
import statistics
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from programs import BENCHES, KEEP_FREED_MEMORY, Server, binary, on_threads
from tables import number, table

PASSES = {"forward": "forward", "backward": "forward and backward"}
SLOW = 2.0
# OpenMP's threads spin for some milliseconds after an op, and would slow Cantus down.
SETTLE_SECONDS = 0.01
# The size of their result depends on the random inputs.
ANY_SHAPE = ("masked-select", "nonzero", "repeat-by-counts")


@dataclass
class Timing:
    name: str
    inputs: str
    mode: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def cells(self) -> list[str]:
        ratio = number(self.ratio, unit="×")
        return [
            f"`{self.name}`",
            self.inputs,
            PASSES[self.mode],
            *(number(seconds, 1e6) for seconds in (self.ours, self.theirs)),
            ratio + (", slow" if self.ratio > SLOW else ""),
        ]


def cases(sides: list[Server]) -> dict[str, list[str]]:
    """The inputs of each run of each case."""
    ours, theirs = (side.ask("list")["cases"] for side in sides)
    if lone := set(ours) ^ set(theirs):
        sys.exit(f"only one side has {', '.join(sorted(lone))}")
    return dict(ours)


def measure(
    sides: list[Server], name: str, inputs: str, mode: str, rounds: int
) -> Timing | None:
    """None for the backward pass of an op that has none."""
    question = f"{mode} {name} {inputs}"
    times: list[tuple[float, float]] = []
    for _ in range(rounds):
        time.sleep(SETTLE_SECONDS)
        ours, theirs = (side.ask(question) for side in sides)
        for fact in ["tracked"] if name in ANY_SHAPE else ["tracked", "shape"]:
            if ours[fact] != theirs[fact]:
                sys.exit(f"{question}: the sides differ: {ours} and {theirs}")
        if mode == "backward" and not ours["tracked"]:
            return None
        times.append((ours["seconds"], theirs["seconds"]))
    return Timing(name, inputs, mode, *map(statistics.median, zip(*times)))


def measure_all(sides: list[Server], options: argparse.Namespace) -> list[Timing]:
    timings: list[Timing | None] = []
    for name, sizes in cases(sides).items():
        chosen = [inputs for inputs in sizes if options.inputs.search(inputs)]
        if chosen and any(f.search(name) for f in options.filters or [pattern("")]):
            print(name, file=sys.stderr)
            timings += (
                measure(sides, name, inputs, mode, options.rounds)
                for inputs in chosen
                for mode in PASSES
            )
    return [timing for timing in timings if timing]


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", type=pattern, metavar="REGEX", help="default: all names")
    add("--inputs", type=pattern, default="", metavar="REGEX", help="such as :bf16")
    add("--slow", action="store_true", help="list only the cases over twice the time")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--threads", type=int, default=2, help="default: 2")
    add("--binaries", type=Path, metavar="DIR", help="holds families")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    threads = on_threads(options.threads)
    peer = [sys.executable, f"{BENCHES}/peer_families.py"]
    with (
        closing(Server([[binary("families", options.binaries)]], threads)) as ours,
        closing(Server([peer], threads | KEEP_FREED_MEMORY)) as theirs,
    ):
        timings = measure_all([ours, theirs], options)
    if not timings:
        parser.error("no case has such a name and inputs")

    timings.sort(key=lambda timing: timing.ratio, reverse=True)
    titles = ["Case", "Inputs", "Pass", "Cantus (µs)", "PyTorch (µs)", "Time ratio"]
    slow = [timing for timing in timings if timing.ratio > SLOW]
    print(table(titles, map(Timing.cells, slow if options.slow else timings)))
    mean = statistics.geometric_mean(timing.ratio for timing in timings)
    print(f"\n{len(slow)} of {len(timings)} take over {SLOW:g} times PyTorch's time.")
    print(f"The geometric mean of the ratios is {mean:.2f}.")


if __name__ == "__main__":
    main()
