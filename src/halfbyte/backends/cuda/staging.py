"""Puts a step's indices at fixed addresses on the device, by copies that nobody waits for."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from halfbyte.backends.cuda.attention_plan import AttentionPlan, plan_capacity, write_plan
from halfbyte.backends.cuda.uploads import UploadBuffer, upload
from halfbyte.backends.protocol import Batch, Ints, StepLimits

_ALIGNMENT = 4  # words: Triton compiles a kernel again for a pointer that is not aligned
_OPTIONAL = ("rotary_positions", "adapters", "state_slots")


@dataclass(frozen=True, kw_only=True)
class StagedBatch(Batch):
    """Its arrays are on the device, but for starts and tables, which kernels know by `plans`."""

    plans: tuple[AttentionPlan, ...]  # one for each table


class _Views(NamedTuple):
    """The parts of the device's buffer of indices, in their order."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    rows: torch.Tensor
    plan: torch.Tensor  # of the first table


class Staged(NamedTuple):
    """A step's indices on their way to the device."""

    arrays: dict[str, Any]  # the fields of a `StagedBatch`
    rows: torch.Tensor
    drawn: torch.Tensor

    def resolve(self) -> tuple[StagedBatch, torch.Tensor]:
        """Replaces stand-ins by their tokens. A graph can hold this, and it can be repeated."""
        ids = self.arrays["token_ids"]
        ids.copy_(ids.where(ids >= 0, self.drawn.index_select(0, (~ids).clamp(min=0))))
        return StagedBatch(**self.arrays), self.rows


class Staging:
    """Buffers of a step's indices, whose places depend only on the padded sizes."""

    def __init__(self, device: torch.device, limits: StepLimits, context: int) -> None:
        self._device, self._limits = device, limits
        self._most_rows = limits.tokens + limits.sequences
        self._plan_words = plan_capacity(limits.tokens, limits.sequences, context)
        words = 2 * _aligned(limits.tokens) + _aligned(self._most_rows) + self._plan_words
        self._host = np.zeros(words, np.int32)
        self._drawn = torch.zeros(self._most_rows, dtype=torch.int32, device=device)
        self._drawn_views: dict[int, torch.Tensor] = {}  # of its start, by length
        self._buffers: dict[Hashable, UploadBuffer] = {}
        self._padded_views: dict[int | None, _Views] = {}

    def stage(
        self, batch: Batch, rows: Ints, size: int | None, drawn: torch.Tensor | None
    ) -> Staged:
        """Tokens and rows are padded to `size`, if given. Token id `~i` stands for `drawn[i]`."""
        ids, host = batch.token_ids, self._host
        if (last_draw := ~min(ids.tolist())) >= 0:
            self._keep(drawn, last_draw)
        # Rows may repeat without limit. So many are never in a graph, and can lie anywhere.
        apart = len(rows) > self._most_rows
        tokens, row_count = size or len(ids), 0 if apart else size or len(rows)
        first_position = _aligned(tokens)
        first_row = 2 * first_position
        first_plan = first_row + _aligned(row_count)

        host[:first_plan] = 0
        host[: len(ids)] = ids
        host[first_position : first_position + len(ids)] = batch.positions
        if not apart:
            host[first_row : first_row + len(rows)] = rows
        first, *others = _by_table(batch)
        used = first_plan + write_plan(host[first_plan:], first, tokens)
        words = self._send("indices", host[:used], len(host))
        if (views := self._padded_views.get(size)) is None:
            per_token = words[:tokens], words[first_position:][:tokens]
            views = _Views(*per_token, words[first_row:][:row_count], words[first_plan:])
            if size:
                self._padded_views[size] = views

        sequences = min(size or len(batch.starts) - 1, self._limits.sequences)
        plans = [AttentionPlan(views.plan, sequences, first, views.positions)]
        for group, other in enumerate(others):
            words = self._send(group, host[: write_plan(host, other, tokens)], self._plan_words)
            plans.append(AttentionPlan(words, sequences, other, views.positions))
        arrays = vars(batch) | self._optional(batch, tokens)
        arrays.update(token_ids=views.token_ids, positions=views.positions, plans=tuple(plans))
        return Staged(arrays, upload(rows, self._device) if apart else views.rows, self._drawn)

    def _keep(self, drawn: torch.Tensor | None, last: int) -> None:
        """Copies the tokens of the step before to where a graph finds them."""
        if drawn is None or not last < (count := drawn.numel()) <= self._most_rows:
            raise ValueError("A token stands for a draw that the step before did not make.")
        if count not in self._drawn_views:
            self._drawn_views[count] = self._drawn[:count]
        self._drawn_views[count].copy_(drawn)

    def _optional(self, batch: Batch, tokens: int) -> dict[str, torch.Tensor]:
        """Stages the arrays that only some models need."""
        arrays = {}
        for name in _OPTIONAL:
            if (values := getattr(batch, name)) is not None:
                padded = np.full((tokens, *values.shape[1:]), -1, np.int32)
                padded[: len(values)] = values
                words = self._send(name, padded.ravel(), self._limits.tokens * padded[0].size)
                arrays[name] = words[: padded.size].view(padded.shape)
        return arrays

    def _send(self, key: Hashable, values: Ints, capacity: int) -> torch.Tensor:
        """Copies the values to the start of the key's buffer, and returns all of that."""
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = UploadBuffer(self._device, capacity)
        buffer.send(values)
        return buffer.words


def layout(batch: Batch) -> Hashable:
    """Returns what a recorded step assumes of a batch, besides its padded size."""
    absent = [getattr(batch, name) is None for name in _OPTIONAL]
    return len(batch.block_tables), batch.variant, *absent


def _by_table(batch: Batch) -> list[Batch]:
    """Returns the batch once for each of its block tables, with no other."""
    if len(batch.block_tables) == 1:
        return [batch]
    return [replace(batch, block_tables=(table,)) for table in batch.block_tables]


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT
