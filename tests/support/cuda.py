"""Runs the CUDA back end's tests on the GPU if there is one, and else in Triton's interpreter."""

import os

from halfbyte.backends.cuda import driver


def interpret_unless_gpu():
    """Triton reads this as it defines each kernel, so call it before anything imports Triton."""
    if not driver.visible_gpus():
        os.environ["TRITON_INTERPRET"] = "1"


def compiling_environment():
    """For a subprocess that compiles kernels, which a process that interprets them cannot do."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def card_here(precision="fast"):
    from halfbyte.backends.cuda.card import Card

    if driver.interpreting():
        return Card.interpreter(precision)
    return Card.of(driver.visible_gpus()[0], precision)


def cuda_llm(path, **options):
    """With a small cache, so that tests can share a card."""
    from halfbyte import LLM

    return LLM(path, device="cuda", threads=1, **{"kv_cache_memory": "32MiB"} | options)


def fallbacks(caplog):
    """What the back end has said of giving up its kernels or its graphs."""
    return [r.getMessage() for r in caplog.records if r.name.startswith("halfbyte.backends.cuda")]
