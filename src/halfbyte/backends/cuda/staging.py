"""Puts a step's indices at fixed addresses on the device, with one copy that nobody waits for."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.backends.cuda.attention_plan import AttentionPlan, plan_capacity, write_plan
from halfbyte.backends.protocol import Batch, StepLimits

_ALIGNMENT = 4  # words: Triton compiles a kernel again for a pointer that is not aligned


@dataclass(frozen=True, kw_only=True)
class StagedBatch(Batch):
    """Token ids and positions are on the device. Kernels know the rest through `plan`."""

    plan: AttentionPlan


def upload(values: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Copies an array to the device, in stream order and without waiting."""
    return _pinned(values, device).to(device, non_blocking=True)


class Staging:
    """A buffer of a step's indices, whose places depend only on the padded sizes.

    The device's buffer is overwritten in stream order, after the step before has read it. The
    host's side of each copy is a new pinned block, which PyTorch reuses only once the copy is done.
    """

    def __init__(self, device: torch.device, limits: StepLimits, context: int) -> None:
        self._device = device
        self._plan_words = plan_capacity(limits.tokens, limits.sequences, context)
        self._most_rows = limits.tokens + limits.sequences
        words = 4 * _aligned(limits.tokens) + _aligned(self._most_rows) + self._plan_words
        self._host = np.zeros(words, np.int32)
        self._buffer = torch.zeros(words, dtype=torch.int32, device=device)

    def stage(
        self, batch: Batch, rows: NDArray[np.int32], size: int | None, drawn: torch.Tensor | None
    ) -> tuple[StagedBatch, torch.Tensor]:
        """Tokens and rows are padded to `size`, if given. Token id `~i` becomes `drawn[i]`."""
        tokens, row_count = size or len(batch.token_ids), size or len(rows)
        waiting = np.flatnonzero(batch.token_ids < 0)
        draws = ~batch.token_ids[waiting]
        if len(draws) and (drawn is None or draws.max() >= len(drawn)):
            raise ValueError("A token stands for a draw that the step before did not make.")

        # Rows may repeat without limit. So many are never in a graph, and can lie anywhere.
        apart = row_count > self._most_rows
        parts = [batch.token_ids, batch.positions, waiting, draws, rows[:0] if apart else rows]
        lengths = [tokens] * 4 + [0 if apart else row_count]
        *starts, plan_start = accumulate(map(_aligned, lengths), initial=0)
        self._host[:plan_start] = 0
        for start, part in zip(starts, parts, strict=True):
            self._host[start : start + len(part)] = part
        used = plan_start + write_plan(self._host[plan_start:], batch, tokens)
        self._buffer[:used].copy_(_pinned(self._host[:used], self._device), non_blocking=True)

        token_ids, positions, targets, sources, staged_rows = (
            self._buffer[start : start + length]
            for start, length in zip(starts, lengths, strict=True)
        )
        if drawn is not None and len(draws):
            token_ids[targets[: len(draws)]] = drawn.index_select(0, sources[: len(draws)])
        words = self._buffer[plan_start : plan_start + self._plan_words]
        plan = AttentionPlan(words, size or len(batch.starts) - 1, batch)
        staged = StagedBatch(
            token_ids, positions, batch.starts, batch.block_tables, batch.images, plan=plan
        )
        return staged, upload(rows, self._device) if apart else staged_rows


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT


def _pinned(values: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    dtype = getattr(torch, values.dtype.name)
    copy = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    copy.numpy()[...] = values
    return copy
