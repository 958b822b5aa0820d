"""Runs the CUDA back end's tests on the GPU if there is one, and else in Triton's interpreter."""

import os
from contextlib import contextmanager

import pytest

from halfbyte.backends.cuda import driver

TYPICAL = {
    70: ("V100", 98_304, 80),
    75: ("T4", 65_536, 40),
    80: ("A100", 166_912, 108),
    86: ("RTX 3090", 101_376, 82),
    89: ("RTX 4090", 101_376, 128),
    90: ("H100", 232_448, 132),
    120: ("RTX 5090", 101_376, 170),
}
"""By compute capability: a card, the shared memory that one block may have, and its processors."""


def interpret_unless_gpu():
    """Triton reads this as it defines each kernel, so call it before anything imports Triton."""
    if not driver.visible_gpus():
        os.environ["TRITON_INTERPRET"] = "1"


@contextmanager
def gpus_hidden():
    """This process and those it starts see no GPU, so that "auto" is the CPU.

    The driver has read the variable by now, so later tests in this process still have the cards.
    """
    with pytest.MonkeyPatch.context() as patch:
        if driver.visible_gpus():
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(driver, "visible_gpus", lambda: ())
        yield


def compiling_environment():
    """For a subprocess that compiles kernels, which a process that interprets them cannot do."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def card_here(precision="fast"):
    from halfbyte.backends.cuda.card import Card

    if driver.interpreting():
        return Card.of(driver.INTERPRETER, precision)
    from halfbyte.backends.cuda import toolchain

    return toolchain.set_up(Card.of(driver.visible_gpus()[0], precision))


def typical_card(capability, precision="fast"):
    """A card that need not be present, to choose configurations for and compile them."""
    from halfbyte.backends.cuda.card import Card

    name, shared_bytes, processors = TYPICAL[capability]
    return Card.of(driver.Gpu(0, name, capability, shared_bytes, processors, 0, ""), precision)


def cuda_llm(path, **options):
    """With a small cache, so that tests can share a card."""
    from halfbyte import LLM

    return LLM(path, device="cuda", threads=1, **{"kv_cache_memory": "32MiB"} | options)


def fallbacks(caplog):
    """What the back end has said of giving up a kernel or its graphs."""
    return [r.getMessage() for r in caplog.records if r.name.startswith("halfbyte.backends.cuda")]
