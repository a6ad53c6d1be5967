"""Checks and times Cantus on this machine's GPU, and prints one Markdown table.

Run it in the folder that `pack` made, with a Python that has PyTorch if there is one.
Each command has a time limit, and the limits add up to less than eight minutes.
"""

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

HERE = Path(__file__).resolve().parent
BIN = HERE / "bin"
LOGS = Path(os.environ.get("OUT", HERE / "logs"))
DEVICE = ("--device", "cuda:0")
# The test double, on which this script is rehearsed, is too slow for the largest work.
ON_DOUBLE = "CUDA_DOUBLE" in os.environ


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
        outcome = run(f"conformance: {folder.name}", 120, command)
        return outcome.row(outcome.last(r"\d+ passed, \d+ failed"))

    # Most of the time goes to compiling kernels, on the CPU.
    folders = sorted((HERE / "cases").iterdir())
    with ThreadPoolExecutor(len(folders)) as pool:
        yield from pool.map(replay, folders)


def tests() -> Iterator[Row]:
    largest = [] if ON_DOUBLE else ["--include-ignored"]
    outcome = run("GPU tests", 100, [BIN / "cuda", *largest])
    skipped = len(re.findall(r"skipped \w+::", outcome.output))
    counts = outcome.last(r"\d+ passed; \d+ failed")
    yield outcome.row(f"{counts or 'unfinished'}; {skipped} of the passes were skips")


def sanitizer() -> Iterator[Row]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    name = "compute-sanitizer"
    program = shutil.which(name) or shutil.which(name, path=toolkit)
    if program is None:
        yield Row(name, "skipped", "it is not installed")
        return
    subsets = {
        "memcheck": ["windows_are", "gathers_take", "scatters_apply", "a_bad_index"],
        "racecheck": ["extremes_are", "sorts_are", "norms_agree"],
    }
    for tool, subset in subsets.items():
        options = [f"--tool={tool}", "--target-processes=all", "--error-exitcode=1"]
        outcome = run(f"{name}: {tool}", 45, [program, *options, BIN / "cuda", *subset])
        yield outcome.row(outcome.last(r"SUMMARY: (.*)"))


def train() -> Iterator[Row]:
    options = ["--devices", "cuda:0,cuda:0/1", "--epochs", "1"]
    outcome = run("train", 40, [BIN / "train", *options])
    accuracy = float(outcome.last(r"test accuracy: ([\d.]+)") or "nan")
    # The CPU reaches 0.70 in that time.
    yield outcome.row(f"accuracy {accuracy} after one epoch", accuracy > 0.65)


def milliseconds(outcome: Outcome) -> dict[str, float]:
    lines = (line for line in outcome.output.splitlines() if line.startswith("{"))
    return {item["name"]: 1000 * item["seconds"] for item in map(json.loads, lines)}


def workloads() -> Iterator[Row]:
    names = ["mlp-step"] if ON_DOUBLE else []
    outcome = run("workloads", 50, [BIN / "workloads", *DEVICE, *names])
    ours = milliseconds(outcome)
    yield outcome.row(f"{len(ours)} timed")

    if ON_DOUBLE:
        yield Row("PyTorch", "skipped", "times on the test double mean nothing")
        return
    theirs: dict[str, float] = {}
    if importlib.util.find_spec("torch") is None:
        yield Row("PyTorch", "skipped", "it is not installed")
    else:
        outcome = run("PyTorch", 55, [sys.executable, HERE / "peer.py", *DEVICE])
        theirs = milliseconds(outcome)
        yield outcome.row(f"{len(theirs)} timed")

    for name, taken in ours.items():
        detail = f"{taken:.3f} ms"
        if peer := theirs.get(name):
            detail += f"; PyTorch {peer:.3f} ms; ratio {taken / peer:.2f}"
        yield Row(f"`{name}`", "passed", detail)


STEPS: dict[str, Callable[[], Iterator[Row]]] = {
    step.__name__: step for step in (conformance, tests, sanitizer, train, workloads)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", action="append", choices=STEPS, help="default: every step"
    )
    steps = parser.parse_args().only or STEPS
    if not BIN.is_dir():
        parser.error("run the copy in the folder that scripts/gpu/pack makes")
    LOGS.mkdir(parents=True, exist_ok=True)

    devices = run("devices", 15, [BIN / "devices"])
    gpu = devices.last(r"(?m)^\s*cuda:0\b.*").strip()
    if not gpu:
        sys.exit(f"{devices.output}\nerror: there is no usable GPU")
    rows = [devices.row(gpu), *libraries(devices)]
    rows += (row for step in steps for row in STEPS[step]())

    print("| Check | Verdict | Detail |\n|---|---|---|")
    for row in rows:
        print(f"| {row.check} | {row.verdict} | {row.detail} |")
    print(f"the output of each command is in {LOGS}", file=sys.stderr)
    sys.exit(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
