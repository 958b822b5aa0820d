"""Which assembler Triton is given, and whether Hopper may use `wgmma`, on made-up installations."""

import os

import pytest
from triton import knobs
from triton.backends.nvidia import compiler

from halfbyte.backends.cuda import driver, toolchain
from tests.support.cuda import typical_card

# Triton's two assemblers, and the first capability for which it takes the second.
TRITONS = {"3.7": ("12.8", "13.1", 100), "3.8": ("12.9", "13.3", 100), "3.9": ("12.9", "13.4", 90)}


@pytest.mark.parametrize(
    ("triton", "cuda", "capability", "assembler", "wgmma"),
    [
        ("3.7", 13, 90, "12.8", False),
        ("3.8", 13, 90, "13.3", True),
        ("3.8", 12, 90, "12.9", False),
        ("3.9", 13, 90, "13.4", True),
        ("3.9", 12, 90, "12.9", False),
        ("3.8", 13, 86, "12.9", False),
        ("3.8", 13, 120, "13.3", False),
        ("3.8", 12, 120, "12.9", False),
    ],
)
def test_the_assembler_suits_the_card_and_the_driver(
    monkeypatch, triton, cuda, capability, assembler, wgmma
):
    older, newer, first = TRITONS[triton]
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(driver, "cuda_version", lambda: (cuda, 0))
    monkeypatch.setattr(knobs.NvidiaTool, "from_path", lambda path: knobs.NvidiaTool(path, path))
    monkeypatch.setattr(
        compiler,
        "get_ptxas",
        lambda arch: knobs.nvidia.ptxas if arch < first else knobs.nvidia.ptxas_blackwell,
    )
    with knobs.nvidia.scope(), knobs.runtime.scope():
        knobs.runtime.interpret = False
        knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell = older, newer
        for _ in range(2):  # a process may load several models
            assert toolchain.set_up(typical_card(capability)).wgmma == wgmma
            assert toolchain.assembler(capability).version == assembler
            assert ("DISABLE_MMA_V3" in os.environ) == (capability == 90 and not wgmma)
