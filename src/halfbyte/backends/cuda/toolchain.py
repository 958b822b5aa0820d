"""Sets up Triton's compiler for a card, before anything is compiled.

Triton comes with two assemblers, and chooses one by the card alone. The choice can be wrong twice:
a driver loads no code from a later major version of CUDA than its own, and before 13.3, `ptxas`
overwrites registers that Hopper's `wgmma` is still reading (triton-lang/triton#11781).
"""

# mypy: ignore-errors
import os
from dataclasses import replace

from triton import knobs
from triton.backends.nvidia import compiler

from halfbyte.backends.cuda import driver, turing
from halfbyte.backends.cuda.card import HOPPER, TURING, Card

SAFE_FOR_WGMMA = (13, 3)
_NO_WGMMA = "DISABLE_MMA_V3"  # Triton counts it in its cache's keys


def set_up(card: Card) -> Card:
    """Changes Triton's settings for the whole process, and returns what the card may then use."""
    if knobs.runtime.interpret:
        return card
    if card.capability == TURING:
        turing.install()
    usual = assembler(card.capability)
    tools = [usual, knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell]
    loadable = [tool for tool in tools if release(tool)[0] <= driver.cuda_version()[0]]
    safe = [tool for tool in loadable if release(tool) >= SAFE_FOR_WGMMA]
    hopper = card.capability == HOPPER
    chosen = [*(safe if hopper else ()), *loadable, usual][0]
    if chosen != usual:
        setting = "ptxas" if usual == knobs.nvidia.ptxas else "ptxas_blackwell"
        setattr(knobs.nvidia, setting, chosen.path)
        compiler.get_ptxas_version.cache_clear()  # it is in the cache's keys too
    if hopper and not safe:
        os.environ[_NO_WGMMA] = "1"
    return replace(card, wgmma=hopper and bool(safe) and not knobs.getenv_bool(_NO_WGMMA, False))


def assembler(capability: int) -> knobs.NvidiaTool:
    """Returns the `ptxas` that Triton now uses for such a card."""
    return compiler.get_ptxas(capability)


def release(tool: knobs.NvidiaTool) -> tuple[int, ...]:
    return tuple(map(int, tool.version.split(".")))
