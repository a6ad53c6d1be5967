"""Weak scaling of `gpt-step` from one single-threaded CPU replica to two.

Run it with a Python that has PyTorch. Cantus's DataParallel, in one process, takes
turns with PyTorch's DistributedDataParallel, in a process for each replica over gloo on
loopback. A sample is a sequence of 64 tokens, and each replica has 12 of them a step.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from programs import BENCHES, KEEP_FREED_MEMORY, Server, binary, on_threads
from tables import table

REPLICAS = (1, 2)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
OURS = "Cantus `DataParallel`"
PEERS = {"PyTorch DDP": {}, "PyTorch DDP, memory kept": KEEP_FREED_MEMORY}


def servers(program: str, folder: Path) -> dict[tuple[str, int], Server]:
    found: dict[tuple[str, int], Server] = {}
    peer = [sys.executable, f"{BENCHES}/peer_ddp.py"]
    for count in REPLICAS:
        found[OURS, count] = Server([[program, str(count)]], on_threads(count))
        for title, memory in PEERS.items():
            rendezvous = str(folder / str(len(found)))
            ranks = [[*peer, str(i), str(count), rendezvous] for i in range(count)]
            found[title, count] = Server(ranks, on_threads(1) | LOOPBACK | memory)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--binaries", type=Path, metavar="DIR", help="holds scaling")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    rates: dict[tuple[str, int], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = servers(binary("scaling", options.binaries), Path(folder))
        for server in sides.values():
            stack.enter_context(closing(server))
        for number in range(1, options.rounds + 1):
            print(f"round {number} of {options.rounds}", file=sys.stderr)
            for key, server in sides.items():
                answer = server.ask("")
                rates.setdefault(key, []).append(answer["samples"] / answer["seconds"])

    def cells(title: str) -> list[str]:
        one, two = (statistics.median(rates[title, count]) for count in REPLICAS)
        return [title, f"{one:.0f}", f"{two:.0f}", f"{two / one:.2f}×"]

    titles = ["Samples a second", "One replica", "Two replicas", "Scaling"]
    print(table(titles, map(cells, [OURS, *PEERS])))


if __name__ == "__main__":
    main()
