"""Checkpoints written by real quantizers, each with the output it must give.

A few are in tests/data/checkpoints. The whole corpus joins them wherever it is present. It has two
sets: the first quantizes one trained Mistral, and the second adds architectures and formats.
"""

import json
import os
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
BUNDLED = REPOSITORY / "tests" / "data" / "checkpoints"

ERROR_BOUNDS = {"exact": 0.005, "fast": 0.05}
"""The most `relative_error` may be at each precision."""


@dataclass(frozen=True)
class Case:
    root: Path
    entry: dict  # from the manifest

    @property
    def name(self):
        return self.entry["name"]

    @property
    def family(self):
        return self.entry["family"]

    @property
    def architecture(self):
        return self.entry.get("architecture", "llama")

    @property
    def path(self):
        """The folder or file to load. Never write to it: see `copy_to`."""
        return self.root / self.entry["path"]

    @property
    def folder(self):
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def adapter(self):
        return self.root / self.entry["adapter"] if "adapter" in self.entry else None

    @property
    def expected(self):
        """`input_ids`, `logits` and `greedy`; for a model that sees, those of its text-only set."""
        with np.load(self.root / self.entry["expected"]) as arrays:
            prefix = "text_" if "text_logits" in arrays else ""
            return {key: arrays[prefix + key] for key in ("input_ids", "logits", "greedy")}

    def copy_to(self, folder):
        """The same case in a writable copy under `folder`."""
        source = self.root / self.name
        for file in filter(Path.is_file, source.rglob("*")):
            target = Path(folder) / self.name / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return replace(self, root=Path(folder))


def _read_manifest(root):
    entries = json.loads((root / "manifest.json").read_text(encoding="utf-8"))
    return {entry["name"]: Case(root, entry) for entry in entries}


_FIRST = Path(os.environ.get("HALFBYTE_CORPUS") or REPOSITORY.parent / "shared" / "checkpoints")
_SETS = (_FIRST, _FIRST.with_name(f"{_FIRST.name}-2"))


@cache
def _cases_by_name():
    named = [_FIRST] if os.environ.get("HALFBYTE_CORPUS") else []  # so a wrong path is an error
    roots = [root for root in _SETS if root.is_dir() or root in named]
    return {name: c for root in (*roots, BUNDLED) for name, c in _read_manifest(root).items()}


def absent():
    """The folders of the sets that are not here, of which only the bundled cases run."""
    return [root for root in _SETS if root == BUNDLED or not root.is_dir()]


def every_case():
    """Every case that is present. Label them with `ids=name_of`."""
    return list(_cases_by_name().values())


def cases(*families):
    """The cases of Llama's architecture, or those of some families of formats."""
    llamas = [c for c in every_case() if c.architecture == "llama"]
    return [c for c in llamas if not families or c.family in families]


def name_of(case):
    return case.name


def case(name):
    """One case. Skips the calling test if it is only in the whole corpus, and that is absent."""
    if name not in _cases_by_name():
        if not absent():
            raise KeyError(f"The corpus has no case {name!r}")
        pytest.skip(f"{name} needs the whole corpus: set HALFBYTE_CORPUS")
    return _cases_by_name()[name]


def relative_error(found, expected):
    assert found.shape == expected.shape
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
