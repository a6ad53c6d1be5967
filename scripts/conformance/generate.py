"""Writes conformance cases: calls of every op, with the answers of PyTorch, JAX or NumPy."""

import argparse
import collections
import gzip
import itertools
import json
import random
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

import creation
import edges
import opinfo
import stablehlo
from cases import Case
from ops import OPS


def write(folder: Path, family: str, found: Iterable[Case]) -> None:
    seen: collections.Counter[str] = collections.Counter()
    with gzip.GzipFile(folder / f"{family}.jsonl.gz", "wb", mtime=0) as file:
        for case in found:
            op = case["op"]
            seen[op] += 1
            named = {"id": f"{family}/{op}/{seen[op]}"} | case
            file.write(json.dumps(named, separators=(",", ":"), allow_nan=False).encode() + b"\n")
    print(f"{family}: {seen.total()} cases of {len(seen)} ops", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the *.jsonl.gz files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int, help="at most this many samples an op and dtype")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    # The inputs are tiny, and one thread fixes the order of sums.
    torch.set_num_threads(1)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(options.seed)
    options.folder.mkdir(parents=True, exist_ok=True)
    for family, ops in itertools.groupby(OPS.values(), lambda op: op.family):
        write(options.folder, family, opinfo.generate(ops, options.limit))
    write(options.folder, "edges", edges.generate())
    write(options.folder, "stablehlo", stablehlo.generate(rounds=40))
    write(options.folder, "creation", creation.generate())


if __name__ == "__main__":
    main()
