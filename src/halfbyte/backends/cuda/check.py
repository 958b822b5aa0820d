"""Whether an operation agrees with another version of it, rounding aside, and with itself."""

from collections.abc import Callable, Sequence
from math import isclose
from typing import Any

import torch

from halfbyte.backends.sampling import Drawn

TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""Of a row's norm: many times the rounding, which an 8-bit cache adds to, and far below a fault."""

_LOGPROB_TOLERANCE = 1e-2


def disagreement(found: Any, expected: Any, rounding: torch.dtype | None = None) -> str | None:
    """Says how one tensor, tuple of tensors or `Sampled` differs from another, if it does.

    A tensor may differ as much as its own type explains, or else the type given as `rounding`.
    """
    if isinstance(expected, tuple):
        return next(filter(None, map(disagreement, found, expected)), None)
    if not isinstance(expected, torch.Tensor):
        return _draws_disagreement(found.result(), expected.result())
    if found.shape != expected.shape:
        return f"has the shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    tolerance = TOLERANCES[rounding or expected.dtype]
    found, expected = found.float().flatten(1), expected.float().flatten(1)
    # An overflow is the model's doing, not the kernel's, and fails the request that meets it.
    finite = expected.isfinite().all(dim=1)
    if not finite.any():
        return None
    norms = expected[finite].norm(dim=1)
    scale = norms.clamp(min=max(float(norms.mean()), 1e-6))
    error = float(((found - expected)[finite].norm(dim=1) / scale).max())
    if error <= tolerance:
        return None
    return f"is off by {error:.1%}" if error < float("inf") else "is not finite"


def unsteadiness(first: Any, again: Callable[[], torch.Tensor], repeats: int) -> str | None:
    """Says how often an operation changes its bits when it is repeated, if it ever does.

    A race may spoil so few elements that `disagreement` takes it for rounding.
    """
    # Summed on the card, so that the launches follow each other as closely as in a step.
    changed = int(sum((_bytes(again()) != _bytes(first)).any() for _ in range(repeats)))
    return f"gives other bits in {changed} of {repeats} repeats" if changed else None


def first_line(error: BaseException) -> str:
    """Returns an error's reason in one line. Triton's errors keep it in their cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]]).rstrip(".")


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().view(torch.uint8)


def _draws_disagreement(found: Sequence[Drawn], expected: Sequence[Drawn]) -> str | None:
    for one, other in zip(found, expected, strict=True):
        close = isclose(one.logprob or 0, other.logprob or 0, abs_tol=_LOGPROB_TOLERANCE)
        if (one.token, one.failure) != (other.token, other.failure) or not close:
            return f"draws {one}, not {other}"
    return None
