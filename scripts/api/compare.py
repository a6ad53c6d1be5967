"""Compares the public API with its record, and tells breaks from additions. `.ci/api` runs it."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from surface import INTERNAL, PUBLIC_DEPENDENCIES, Surface
from syntax import Json

RECORD = Path(__file__).parents[2] / "api" / "public-api.txt"
HEADING = "# What every later release keeps: see docs/stability.md. `.ci/api --write` adds to it.\n"


def package_lines(packages: Json) -> Iterator[str]:
    """The features, the examples, and the series of the crates whose types the API has."""
    for package in packages:
        if package["name"] == "cantus":
            for name, enabled in package["features"].items():
                defaults = (f"feature {each} is on by default" for each in enabled)
                yield from defaults if name == "default" else [f"feature {name}"]
            examples = (target for target in package["targets"] if "example" in target["kind"])
            yield from (f"example {target['name']}" for target in examples)
        elif package["name"].replace("-", "_") in INTERNAL:
            for dependency in package["dependencies"]:
                if dependency["name"].replace("-", "_") in PUBLIC_DEPENDENCIES:
                    numbers = dependency["req"].lstrip("^").split(".")
                    series = ".".join(numbers[: 2 if numbers[0] == "0" else 1])
                    yield f"dependency {dependency['name']} {series}"


def is_new_demand(line: str, recorded: set[str]) -> bool:
    """Whether an example that people already run would now need a flag."""
    return line.endswith(" is required") and " ".join(line.split()[:2]) in recorded


def main() -> int:
    parser = argparse.ArgumentParser(prog=".ci/api", description=__doc__)
    parser.add_argument("inputs", type=Path, help="the folder of metadata.json and flags.txt")
    parser.add_argument("--write", action="store_true", help="add what is new to the record")
    options = parser.parse_args()

    metadata = json.loads((options.inputs / "metadata.json").read_text())
    now = Surface(Path(metadata["target_directory"]) / "doc").lines()
    now.update(package_lines(metadata["packages"]))
    printed = (options.inputs / "flags.txt").read_text().splitlines()
    for words in (line.split() for line in printed if line.startswith("example ")):
        now.update([" ".join(words[:3]), " ".join(words)])

    recorded = {line for line in RECORD.read_text().splitlines() if not line.startswith("#")}
    gone, new = recorded - now, now - recorded
    for line in sorted(gone | new):
        print("-" if line in gone else "+", line)
    if gone or any(is_new_demand(line, recorded) for line in new):
        print("BREAK: programs may depend on what is marked -, or lack a newly required flag.")
        print(f"Undo it. If no program can tell, mend those lines in {RECORD.name} and say why.")
        return 2
    if options.write:
        RECORD.write_text(HEADING + "".join(f"{line}\n" for line in sorted(now)))
    elif new:
        print("ADDITION: if it is to be kept for good, record it with `.ci/api --write`.")
        return 1
    print(f"the public API has {len(now)} lines, as recorded")
    return 0


if __name__ == "__main__":
    sys.exit(main())
