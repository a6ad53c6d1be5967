"""Builds the programs that are measured, and keeps them running between questions."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

BENCHES = Path(__file__).resolve().parent
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
THREAD_VARIABLES = (
    "CANTUS_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "CANDLE_NUM_THREADS",
)

Answer = dict[str, Any]


def on_threads(count: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(count))


def output_of(command: list[str], environment: dict[str, str]) -> list[Answer]:
    """Runs a program that prints lines of JSON."""
    process = subprocess.run(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if process.returncode != 0:
        sys.exit(f"`{' '.join(command)}` failed with status {process.returncode}")
    return [json.loads(line) for line in process.stdout.splitlines()]


def binary(name: str, prebuilt: Path | None, package: Path = BENCHES) -> str:
    """The program in the folder `prebuilt`, or else a release build of it."""
    if prebuilt:
        if not (prebuilt / name).is_file():
            sys.exit(f"there is no program `{name}` in {prebuilt}")
        return str((prebuilt / name).resolve())
    cargo = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    built = output_of([*cargo, f"--manifest-path={package}/Cargo.toml", "--bins"], {})
    paths = (Path(item["executable"]) for item in built if item.get("executable"))
    return str(next(path for path in paths if path.stem == name))


class Server:
    """Processes that each answer a line with a line of JSON. They start at the first
    question, so that their start disturbs no other program's timing."""

    def __init__(self, commands: list[list[str]], environment: dict[str, str]) -> None:
        self.commands = commands
        self.environment = os.environ | environment
        self.processes: list[subprocess.Popen[bytes]] = []

    def ask(self, question: str) -> Answer:
        """The first process's answer, once all have given theirs."""
        pipe = subprocess.PIPE
        self.processes = self.processes or [
            subprocess.Popen(command, env=self.environment, stdin=pipe, stdout=pipe)
            for command in self.commands
        ]
        for process in self.processes:
            assert process.stdin
            os.write(process.stdin.fileno(), f"{question}\n".encode())
        answers: list[Answer] = []
        for command, process in zip(self.commands, self.processes):
            assert process.stdout
            if not (line := process.stdout.readline()):
                sys.exit(f"`{' '.join(command)}` ended with status {process.wait()}")
            answers.append(json.loads(line))
        return answers[0]

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.communicate()
