"""Checks and times Cantus on this machine's GPU, and prints one Markdown table.

Run it in the folder that `pack` made, with a Python that has PyTorch if there is one.
The checks run side by side, and then the timings alone. Each command has a time limit,
and a whole run takes less than eight minutes.
"""

import argparse
import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

HERE = Path(__file__).resolve().parent
BIN = HERE / "bin"
LOGS = HERE / "logs"
DEVICE = ("--device", "cuda:0")
# The test double, on which this script is rehearsed, is too slow for the largest work.
ON_DOUBLE = "CUDA_DOUBLE" in os.environ
ROUNDS = 3
# The optimizer's state is there from the second step on.
MEMORY_STEPS = 3


@dataclass
class Row:
    check: str
    verdict: Literal["passed", "FAILED", "skipped"]
    detail: str


@dataclass
class Outcome:
    """How a command ended, and all that it printed."""

    name: str
    status: int | None
    seconds: float
    output: str

    def last(self, pattern: str) -> str:
        """The last match of the pattern in the output, or nothing."""
        return ["", *re.findall(pattern, self.output)][-1]

    def row(self, summary: str, good: bool = True) -> Row:
        if self.status == 0 and good:
            return Row(self.name, "passed", f"{summary} ({self.seconds:.0f} s)")
        ending = "out of time" if self.status is None else f"status {self.status}"
        detail = f"{summary} ({ending} after {self.seconds:.0f} s)"
        return Row(self.name, "FAILED", detail.strip())


def environment() -> dict[str, str]:
    """Ours, with the CUDA libraries of this Python's wheels as a last resort."""
    wheels = [
        str(folder)
        for site in sys.path
        for name in ("cu13", "cuda_nvrtc", "cublas", "cudnn", "nccl")
        for folder in Path(site).glob(f"nvidia/{name}/lib")
    ]
    search = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *wheels]))
    return os.environ | {"LD_LIBRARY_PATH": search, "CANTUS_TEST_GPU": "1"}


def run(name: str, limit: int, command: Sequence[str | Path]) -> Outcome:
    print(f"running {name}", file=sys.stderr)
    log = LOGS / (re.sub(r"\W+", "-", name) + ".log")
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=environment(),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            # The tests start processes of their own.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = None
    return Outcome(name, status, time.monotonic() - started, log.read_text())


def libraries(devices: Outcome) -> Iterator[Row]:
    """The code for a library that is not found goes unchecked, so each gets a row."""
    for name in ("cuBLAS", "cuDNN", "NCCL"):
        detail = devices.last(rf"(?m)^\s*{name}\b(.*)").strip()
        found = detail.startswith(("/", "on the system"))
        yield Row(name, "passed" if found else "skipped", detail)


def conformance() -> Iterator[Row]:
    def replay(folder: Path) -> Row:
        command: list[str | Path] = [BIN / "conformance", folder, *DEVICE]
        outcome = run(f"conformance: {folder.name}", 170, command)
        return outcome.row(outcome.last(r"\d+ passed, \d+ failed"))

    # Most of the time goes to compiling kernels, on the CPU.
    folders = sorted((HERE / "cases").iterdir())
    with ThreadPoolExecutor(len(folders)) as pool:
        yield from pool.map(replay, folders)


def test_program(name: str, arguments: Sequence[str | Path]) -> Row:
    outcome = run(name, 170, arguments)
    skipped = len(re.findall(r"skipped \w+::", outcome.output))
    counts = outcome.last(r"\d+ passed; \d+ failed")
    return outcome.row(f"{counts or 'unfinished'}; {skipped} of the passes were skips")


def tests() -> Iterator[Row]:
    largest = [] if ON_DOUBLE else ["--include-ignored"]
    yield test_program("GPU tests", [BIN / "cuda", *largest])


def stress() -> Iterator[Row]:
    yield test_program("stress tests", [BIN / "stress", "gpu"])


def sanitizer() -> Iterator[Row]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    name = "compute-sanitizer"
    program = shutil.which(name) or shutil.which(name, path=toolkit)
    if program is None:
        yield Row(name, "skipped", "it is not installed")
        return
    shared = ["tiles_agree", "columns_are", "the_gradients_of_a_norm"]
    subsets = {
        "memcheck": ["windows_are", "gathers_take", "scatters_apply", "a_bad_index"],
        "racecheck": ["extremes_are", "sorts_are", "norms_agree"],
    }

    def under(tool: str) -> Row:
        options = [f"--tool={tool}", "--target-processes=all", "--error-exitcode=1"]
        chosen = subsets[tool] + shared
        outcome = run(
            f"{name}: {tool}", 170, [program, *options, BIN / "cuda", *chosen]
        )
        passed = outcome.last(r"\d+ passed")
        return outcome.row(f"{passed}; " + outcome.last(r"SUMMARY: (.*)"))

    with ThreadPoolExecutor() as pool:
        yield from pool.map(under, subsets)


def train() -> Iterator[Row]:
    options = ["--devices", "cuda:0,cuda:0/1", "--epochs", "1"]
    outcome = run("train", 170, [BIN / "train", *options])
    accuracy = float(outcome.last(r"test accuracy: ([\d.]+)") or "nan")
    # The CPU reaches 0.70 in that time.
    yield outcome.row(f"accuracy {accuracy} after one epoch", accuracy > 0.65)


def figures(outcome: Outcome, field: str) -> dict[str, float]:
    lines = (line for line in outcome.output.splitlines() if line.startswith("{"))
    return {item["name"]: item[field] for item in map(json.loads, lines)}


def take_turns(
    commands: list[list[str | Path]], names: list[str]
) -> Iterator[tuple[str, list[float]]]:
    """Each program's median milliseconds for each workload, until one of them ends."""
    with ExitStack() as stack:
        pipe, env = subprocess.PIPE, environment()
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    ["timeout", "200", *command, "--stdin"],
                    env=env,
                    stdin=pipe,
                    stdout=pipe,
                    bufsize=0,
                )
            )
            for command in commands
        ]
        for name in names:
            times: list[list[float]] = [[] for _ in sides]
            for side, own in list(zip(sides, times)) * ROUNDS:
                assert side.stdin and side.stdout
                if side.poll() is None:
                    side.stdin.write(f"{name}\n".encode())
                if not (answer := side.stdout.readline()):
                    return
                own.append(1000 * json.loads(answer)["seconds"])
            yield name, [statistics.median(own) for own in times]


def workloads() -> Iterator[Row]:
    if ON_DOUBLE or importlib.util.find_spec("torch") is None:
        yield Row("workloads", "skipped", "they need a real GPU and PyTorch")
        return
    commands: list[list[str | Path]] = [
        [BIN / "workloads", *DEVICE],
        [sys.executable, HERE / "peer.py", *DEVICE],
    ]
    peaks = []
    for side, command in zip(("Cantus", "PyTorch"), commands):
        outcome = run(f"memory: {side}", 45, [*command, f"--steps={MEMORY_STEPS}"])
        peaks.append(figures(outcome, "peak"))
        yield outcome.row(f"{len(peaks[-1])} workloads")
    left = [name for name in peaks[0] if name in peaks[1]]
    for name, (ours, theirs) in take_turns(commands, left.copy()):
        left.remove(name)
        times = f"{ours:.4g} ms; PyTorch {theirs:.4g} ms; speed-up {theirs / ours:.2f}"
        memory = " and ".join(f"{peak[name] / 1e6:.1f}" for peak in peaks)
        yield Row(f"`{name}`", "passed", f"{times}; peaks {memory} MB")
    yield from (Row(f"`{name}`", "FAILED", "it was not timed") for name in left)


CHECKS = (conformance, tests, stress, sanitizer, train)
STEPS: dict[str, Callable[[], Iterator[Row]]] = {
    step.__name__: step for step in (*CHECKS, workloads)
}


def rows_of(steps: list[Callable[[], Iterator[Row]]]) -> Iterator[Row]:
    checks = [step for step in steps if step in CHECKS]
    with ThreadPoolExecutor(1 if ON_DOUBLE else len(CHECKS)) as pool:
        for rows in pool.map(lambda step: list(step()), checks):
            yield from rows
    if workloads in steps:
        yield from workloads()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", action="append", choices=STEPS, help="default: every step"
    )
    steps = [STEPS[name] for name in parser.parse_args().only or STEPS]
    if not BIN.is_dir():
        parser.error("run the copy in the folder that scripts/gpu/pack makes")
    LOGS.mkdir(parents=True, exist_ok=True)

    devices = run("devices", 15, [BIN / "devices"])
    gpu = devices.last(r"(?m)^\s*cuda:0\b.*").strip()
    if not gpu:
        sys.exit(f"{devices.output}\nerror: there is no usable GPU")

    print("| Check | Verdict | Detail |\n|---|---|---|")
    failed = False
    for row in itertools.chain([devices.row(gpu)], libraries(devices), rows_of(steps)):
        print(f"| {row.check} | {row.verdict} | {row.detail} |", flush=True)
        failed |= row.verdict == "FAILED"
    print(f"the output of each command is in {LOGS}", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
