"""Whether two versions of an operation gave the same result, rounding aside."""

from collections.abc import Sequence
from math import isclose
from typing import Any

import torch

from halfbyte.backends.sampling import Drawn

TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""Of a row's norm: many times the rounding, which an 8-bit cache adds to, and far below a fault."""

_LOGPROB_TOLERANCE = 1e-2


def disagreement(found: Any, expected: Any) -> str | None:
    """Says how one tensor, tuple of tensors or `Sampled` differs from another, if it does."""
    if isinstance(expected, tuple):
        return next(filter(None, map(disagreement, found, expected)), None)
    if not isinstance(expected, torch.Tensor):
        return _draws_disagreement(found.result(), expected.result())
    if found.shape != expected.shape:
        return f"has the shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    tolerance = TOLERANCES[expected.dtype]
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


def first_line(error: BaseException) -> str:
    """Returns an error's reason in one line. Triton's errors keep it in their cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]]).rstrip(".")


def _draws_disagreement(found: Sequence[Drawn], expected: Sequence[Drawn]) -> str | None:
    for one, other in zip(found, expected, strict=True):
        close = isclose(one.logprob or 0, other.logprob or 0, abs_tol=_LOGPROB_TOLERANCE)
        if (one.token, one.failure) != (other.token, other.failure) or not close:
            return f"draws {one}, not {other}"
    return None
