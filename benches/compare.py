"""Times Cantus and PyTorch in turns on the CPU, and prints a Markdown table.

Run it with a Python that has PyTorch. Each figure is a median over the rounds. PyTorch
runs both as installed and with glibc keeping freed memory, as the Cantus allocator
does. The ratio is the time of Cantus over the better of those two.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

BENCHES = Path(__file__).resolve().parent
THREAD_VARIABLES = ("CANTUS_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


@dataclass
class Side:
    """A program that times workloads, and its results so far."""

    title: str
    command: list[str]
    environment: dict[str, str]
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def run(self) -> None:
        process = subprocess.run(
            self.command,
            cwd=BENCHES,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
        if process.returncode != 0:
            sys.exit(f"{self.title} failed with status {process.returncode}")
        for result in map(json.loads, process.stdout.splitlines()):
            self.seconds[result["name"]].append(result["seconds"])

    def milliseconds(self, name: str) -> float:
        return 1000 * statistics.median(self.seconds[name])


def print_table(cantus: Side, peers: list[Side]) -> None:
    sides = [cantus, *peers]
    print("| Workload |", *(f"{side.title} (ms) |" for side in sides), "Ratio |")
    print("|---|" + "--:|" * (len(sides) + 1))
    for name in cantus.seconds:
        best_peer = min(peer.milliseconds(name) for peer in peers)
        times = (f"{side.milliseconds(name):.2f} |" for side in sides)
        print(f"| `{name}` |", *times, f"{cantus.milliseconds(name) / best_peer:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--threads", type=int, default=2, help="default: 2")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    threads = dict.fromkeys(THREAD_VARIABLES, str(options.threads))
    cargo = ["cargo", "run", "--quiet", "--release", "--bin", "workloads", "--"]
    python = [sys.executable, "peer.py"]
    cantus = Side("Cantus", cargo + options.names, threads)
    peers = [
        Side("PyTorch", python + options.names, threads),
        Side(
            "PyTorch, memory kept", python + options.names, threads | KEEP_FREED_MEMORY
        ),
    ]

    for number in range(1, options.rounds + 1):
        for side in [cantus, *peers]:
            print(f"round {number} of {options.rounds}: {side.title}", file=sys.stderr)
            side.run()
    print_table(cantus, peers)


if __name__ == "__main__":
    main()
