"""Draws the `compute` lanes of a saved trace of one data-parallel step, as an SVG for the docs."""

import argparse
import json
import math
from dataclasses import dataclass
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP = 900, 64, 16, 44
LANE, GAP = 44, 12
FORWARD, BACKWARD, SUMS = "forward", "backward", "sums of gradients"
UPDATE, OTHER = "optimizer", "transfers and the rest"
COLOURS = {
    FORWARD: "#9ecae1",
    BACKWARD: "#3977b0",
    SUMS: "#f07d12",
    UPDATE: "#5aa469",
    OTHER: "#b8b8b8",
}


@dataclass(frozen=True)
class Slice:
    """One op of a device. Times are in milliseconds."""

    device: str
    name: str
    phase: str
    start: float
    end: float


def phase_of(name: str, category: str, primitive: str) -> str:
    """The part of the step that an op belongs to."""
    if category == "commit":
        return UPDATE
    if "all_reduce" in name:
        return SUMS if "add" in primitive else OTHER
    if "DataParallel::" in name:
        return OTHER
    if name.endswith("(backward)"):
        return BACKWARD
    return FORWARD if category == "op" and "::" not in name else OTHER


def read(path: Path) -> list[Slice]:
    """The slices of every `compute` lane."""
    entries = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    names = {
        entry["tid"]: entry["args"]["name"]
        for entry in entries
        if entry["ph"] == "M" and entry["name"] in ("process_name", "thread_name")
    }
    return [
        Slice(
            device=names[entry["pid"]],
            name=entry["name"],
            phase=phase_of(entry["name"], entry["cat"], entry["args"]["primitive"]),
            start=entry["ts"] / 1e3,
            end=(entry["ts"] + entry["dur"]) / 1e3,
        )
        for entry in entries
        if entry["ph"] == "X" and names[entry["tid"]] == "compute"
    ]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    """A label."""
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def box(
    x: float, y: float, width: float, height: float, colour: str, title: str
) -> str:
    """A rectangle with a tooltip."""
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}"><title>{escape(title)}</title></rect>'


def draw(slices: list[Slice]) -> str:
    """The whole picture."""
    devices = sorted({own.device for own in slices})
    first = min(own.start for own in slices)
    length = max(own.end for own in slices) - first
    scale = (WIDTH - LEFT - RIGHT) / length
    bottom = TOP + len(devices) * (LANE + GAP)
    parts = [f'<rect width="{WIDTH}" height="{bottom + 28}" fill="#fff"/>']

    left = float(LEFT)
    for phase, colour in COLOURS.items():
        parts += [box(left, 14, 14, 14, colour, phase), text(left + 20, 26, phase)]
        left += 48 + 7 * len(phase)
    decade = 10.0 ** math.floor(math.log10(length / 10))
    step = next(decade * k for k in (1, 2, 5, 10) if length / (decade * k) <= 10)
    for tick in range(int(length / step) + 1):
        x = LEFT + tick * step * scale
        parts.append(f'<path d="M{x:.1f} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(
            text(min(x, WIDTH - 24), bottom + 16, f"{tick * step:g} ms", "middle")
        )
    for row, device in enumerate(devices):
        y = TOP + row * (LANE + GAP)
        parts.append(text(LEFT - 10, y + LANE / 2 + 4, device, "end"))
        for own in (own for own in slices if own.device == device):
            # A hair is left between neighbours, and what is thinner than that is left out.
            width = (own.end - own.start) * scale - 0.4
            if width >= 0.1:
                x = LEFT + (own.start - first) * scale
                parts.append(box(x, y, width, LANE, COLOURS[own.phase], own.name))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    """Reads the trace and writes the picture."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a file from `Trace::save`")
    parser.add_argument("picture", type=Path, help="the SVG to write")
    options = parser.parse_args()
    slices = read(options.trace)
    if not slices:
        parser.error(f"{options.trace} has no ops on a `compute` lane")
    options.picture.write_text(draw(slices), encoding="utf-8")


if __name__ == "__main__":
    main()
