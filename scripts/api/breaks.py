"""Decides whether the changelog explains a line of the API that is gone."""

import re
from collections.abc import Iterator

PATH = r"\w+(?:::\w+)*"
DEFINITION = re.compile(rf"({PATH}): (?:mod|struct|enum|trait|type|use)\b")


def upgrade_notes(changelog: str, release: str) -> Iterator[set[str]]:
    """The names in backticks of each entry since `release` that tells how to upgrade."""
    recent = re.split(rf"(?m)^#+ \[?v?{re.escape(release)}\b", changelog)[0]
    heading = ""
    # An entry is a heading, a paragraph, or an item of a list with all that is indented under it.
    for entry in re.split(r"\n(?=[-*] |#)|\n\n(?=\S)", recent):
        if entry.startswith("#"):
            heading = entry.partition("\n")[0]
        if "upgrad" in (heading + entry).lower():
            spans = " ".join(re.findall(r"`([^`]+)`", entry))
            yield set(re.findall(rf"--[\w-]+|\w+(?:-\w+)+|{PATH}", spans))


def without_generics(text: str) -> str:
    text = text.replace("->", "")
    while (shorter := re.sub(r"<[^<>]*>", "", text)) != text:
        text = shorter
    return text


def spellings(path: str) -> set[str]:
    """`io::Archive::open`, with and without its module."""
    return {path, re.sub(r"^(?:[a-z_]\w*::)+", "", path)}


def definitions(lines: set[str]) -> set[str]:
    """The examples, and the paths of the types, traits and modules."""
    found = (DEFINITION.match(line) for line in lines)
    examples = (line.split()[1] for line in lines if line.startswith("example "))
    return {match[1] for match in found if match}.union(examples)


def subjects(line: str, known: set[str]) -> list[str]:
    """What an entry must name: an item, a flag, or a trait and our type that had it."""
    kind, *words = line.split()
    if kind in ("feature", "dependency"):
        return words[:1]
    if kind == "example":
        return words[1:2] or words
    owner, _, rest = without_generics(line).partition(": ")
    if trait := re.match(rf"impl ({PATH})", rest):
        return [trait[1], *(name for name in re.findall(PATH, owner) if name in known)]
    return [owner]


def unexplained(
    breaks: set[str], before: set[str], now: set[str], notes: list[set[str]]
) -> dict[str, list[str]]:
    """The `breaks` that no entry of `notes` explains, each with the names that it needs."""
    known = definitions(before)
    named = set().union(*notes)
    # Naming what is gone altogether also explains its members, flags and implementations.
    removed = {name for name in known - definitions(now) if spellings(name) & named}
    left = {}
    for line in breaks:
        needed = subjects(line, known)
        owners = line.split()[1:2] if line.startswith("example ") else needed
        if any(f"{it}::".startswith(f"{name}::") for it in owners for name in removed):
            continue
        if not any(all(spellings(name) & note for name in needed) for note in notes):
            left[line] = needed
    return left
