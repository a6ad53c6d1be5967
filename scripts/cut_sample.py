"""Cuts the sample of Fashion-MNIST that the `train` example embeds.

It keeps the first records of each of the four idx files, so a rerun gives the same data.
"""

import argparse
import gzip
import math
import struct
import sys
from pathlib import Path

SOURCE = Path("/usr/share/datasets/fashion-mnist")
SAMPLE = Path(__file__).resolve().parent.parent / "api/examples/train/sample"
RECORDS = {"train": 5500, "t10k": 1000}
MAX_BYTES = 3_000_000


def first_records(path: Path, count: int) -> bytes:
    """A gzipped idx file of the first `count` records of the one at `path`."""
    idx = gzip.decompress(path.read_bytes())
    magic, rank = idx[:4], idx[3]
    available, *record_shape = struct.unpack_from(f">{rank}I", idx, 4)
    if available < count:
        sys.exit(f"{path}: has {available} records, but the sample takes {count}")
    header = magic + struct.pack(f">{rank}I", count, *record_shape)
    records = idx[len(header) :][: count * math.prod(record_shape)]
    # A time stamp would make every run's files differ.
    return gzip.compress(header + records, mtime=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source",
        type=Path,
        default=SOURCE,
        help="the four gzipped files (default: where Debian's dataset-fashion-mnist puts them)",
    )
    parser.add_argument("--out", type=Path, default=SAMPLE, help="where to write")
    options = parser.parse_args()

    files: dict[str, bytes] = {}
    for split, count in RECORDS.items():
        for kind in ("images-idx3", "labels-idx1"):
            name = f"{split}-{kind}-ubyte.gz"
            try:
                files[name] = first_records(options.source / name, count)
            except OSError as error:
                sys.exit(f"{options.source / name}: {error.strerror or error}")

    total = sum(map(len, files.values()))
    if total > MAX_BYTES:
        sys.exit(f"the sample takes {total:,} bytes, over the limit of {MAX_BYTES:,}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (options.out / name).write_bytes(contents)
    print(f"wrote {total:,} bytes to {options.out}")


if __name__ == "__main__":
    main()
