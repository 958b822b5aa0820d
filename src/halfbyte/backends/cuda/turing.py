"""Gets `tl.dot` onto the tensor cores of Turing cards, such as the T4.

Triton plans for tensor cores only from Ampere on, but can still lower such a plan to Turing's
instructions. So a kernel is planned for Ampere, with one stage, since Turing has no asynchronous
copies, and then relabelled. This rests on Triton's internals, and the start-up check guards it.
"""

# mypy: ignore-errors
import hashlib
import re
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from triton import knobs
from triton._C.libtriton import ir

from halfbyte.backends.cuda.card import AMPERE, TURING

_MARK = f"turing-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]}"

OPTIONS = {"ir_override": _MARK}
"""Makes a launch ask for this. Triton ignores the value, except in its cache's keys."""


def install() -> None:
    knobs.runtime.add_stages_inspection_hook = _change_stages


def _change_stages(backend=None, stages=None, options=None, language=None, capability=None):
    if backend is None:  # Triton asks what to add to its cache's keys
        return "", ""
    if options.ir_override == _MARK:
        one_stage = replace(options, num_stages=1)
        stages["ttgir"] = lambda module, metadata: _relabelled(
            backend.make_ttgir(module, metadata, one_stage, AMPERE)
        )
    return None


def _relabelled(module):
    text = str(module).replace(f'"cuda:{AMPERE}"', f'"cuda:{TURING}"')
    text = re.sub(r"(?<=versionMajor = 2, versionMinor = )0", "1", text)
    with NamedTemporaryFile("w", suffix=".ttgir", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        relabelled = ir.parse_mlir_module(file.name, module.context)
    relabelled.context = module.context
    return relabelled
