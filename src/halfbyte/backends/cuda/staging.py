"""Puts a step's indices at fixed addresses on the device, by copies that nobody waits for."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.backends.cuda.attention_plan import AttentionPlan, plan_capacity, write_plan
from halfbyte.backends.protocol import Batch, Ints, StepLimits

_ALIGNMENT = 4  # words: Triton compiles a kernel again for a pointer that is not aligned
_OPTIONAL = ("rotary_positions", "adapters", "state_slots")


@dataclass(frozen=True, kw_only=True)
class StagedBatch(Batch):
    """Its arrays are on the device, but for starts and tables, which kernels know by `plans`."""

    plans: tuple[AttentionPlan, ...]  # one for each table


def upload(values: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Copies an array to the device, in stream order and without waiting."""
    return _pinned(values, device).to(device, non_blocking=True)


class Staging:
    """Buffers of a step's indices, whose places depend only on the padded sizes.

    The device's buffers are overwritten in stream order, after the step before has read them. The
    host's side of each copy is a new pinned block, which PyTorch reuses only once the copy is done.
    """

    def __init__(self, device: torch.device, limits: StepLimits, context: int) -> None:
        self._device, self._most_tokens = device, limits.tokens
        self._most_rows = limits.tokens + limits.sequences
        self._host = np.zeros(4 * _aligned(limits.tokens) + _aligned(self._most_rows), np.int32)
        self._plan = np.zeros(plan_capacity(limits.tokens, limits.sequences, context), np.int32)
        self._buffers: dict[Hashable, torch.Tensor] = {}

    def stage(
        self, batch: Batch, rows: Ints, size: int | None, drawn: torch.Tensor | None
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
        *starts, used = accumulate(map(_aligned, lengths), initial=0)
        self._host[:used] = 0
        for start, part in zip(starts, parts, strict=True):
            self._host[start : start + len(part)] = part
        buffer = self._place("indices", self._host[:used], len(self._host))
        token_ids, positions, targets, sources, staged_rows = (
            buffer[start : start + length] for start, length in zip(starts, lengths, strict=True)
        )
        if drawn is not None and len(draws):
            token_ids[targets[: len(draws)]] = drawn.index_select(0, sources[: len(draws)])

        arrays: dict[str, Any] = vars(batch) | {"token_ids": token_ids, "positions": positions}
        for name in _OPTIONAL:
            if (values := arrays[name]) is not None:
                padded = np.full((tokens, *values.shape[1:]), -1, np.int32)
                padded[: len(values)] = values
                arrays[name] = self._place(name, padded, self._most_tokens)[:tokens]
        plans = []
        for group, table in enumerate(batch.block_tables):
            host = replace(batch, block_tables=(table,))
            used = write_plan(self._plan, host, tokens)
            words = self._place(group, self._plan[:used], len(self._plan))
            plans.append(AttentionPlan(words, size or len(batch.starts) - 1, host))
        staged = StagedBatch(**arrays, plans=tuple(plans))
        return staged, upload(rows, self._device) if apart else staged_rows

    def _place(self, key: Hashable, values: Ints, most: int) -> torch.Tensor:
        """Copies the values to the start of the key's buffer, which has `most` rows."""
        if key not in self._buffers:
            self._buffers[key] = upload(np.zeros((most, *values.shape[1:]), np.int32), self._device)
        self._buffers[key][: len(values)].copy_(_pinned(values, self._device), non_blocking=True)
        return self._buffers[key]


def layout(batch: Batch) -> Hashable:
    """Returns what a recorded step assumes of a batch, besides its padded size."""
    return len(batch.block_tables), *(getattr(batch, name) is None for name in _OPTIONAL)


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT


def _pinned(values: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    dtype = getattr(torch, values.dtype.name)
    copy = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    copy.numpy()[...] = values
    return copy
