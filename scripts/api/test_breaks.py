"""Tests which entries of a changelog explain which breaks. `.ci/api` runs them."""

import unittest

from breaks import unexplained, upgrade_notes

STRUCT = "io::Archive: struct<'a> {...}"
METHOD = "io::Archive<'a>::open: fn(impl AsRef<Path>) -> Result<io::Archive>"
TRAIT = "io::Archive<'a>: impl<F: Fn() -> u8> std::fmt::Debug"
FLAG = "example train --batch-size defaults to 10"
BEFORE = {STRUCT, METHOD, TRAIT, FLAG, "example train", "feature mpi"}


def accepts(gone: set[str], changelog: str) -> bool:
    notes = list(upgrade_notes(changelog, "0.1.0"))
    return not unexplained(gone, BEFORE, BEFORE - gone, notes)


class Breaks(unittest.TestCase):
    def test_an_entry_that_names_the_item_explains_it(self) -> None:
        for gone, changelog in [
            ({METHOD}, "- `Archive::open(path)` is gone.\n  To upgrade, call `new`."),
            ({METHOD}, "### Upgrading\n\n- Other.\n- `io::Archive::open` is `new`."),
            ({TRAIT}, "- `Archive` lacks `Debug`. Upgrade: print its path."),
            ({STRUCT, METHOD, TRAIT}, "- `Archive` is gone. Upgrade: `load`."),
            ({FLAG}, "- To upgrade, run `train --batch-size 10`."),
            ({FLAG, "example train"}, "- `train` is gone. To upgrade, run `gpt`."),
            ({"feature mpi"}, "- To upgrade, leave out the feature `mpi`."),
        ]:
            self.assertTrue(accepts(gone, changelog), changelog)
            self.assertFalse(accepts(gone, f"## 0.1.0\n\n{changelog}"), changelog)

    def test_a_passing_mention_does_not(self) -> None:
        for line, changelog in [
            (METHOD, ""),
            (METHOD, "- `Archive::open` is faster.\n- To upgrade, rebuild."),
            (METHOD, "### Upgrading\n\n- None.\n\n### Added\n\n- `Archive::open`"),
            (METHOD, "- To upgrade, avoid Archive::open."),
            (METHOD, "- To upgrade, `open` an `Archive` with `Archive::open_all`."),
            (TRAIT, "- To upgrade, use `Archive`.\n- To upgrade, derive `Debug`."),
            (FLAG, "- To upgrade, run `train --batch`."),
        ]:
            self.assertFalse(accepts({line}, changelog), changelog)
