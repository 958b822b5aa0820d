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
