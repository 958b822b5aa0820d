"""Takes draws to the card and their results back, without waiting for either.

A draw is a row of int32 `Setting`s, floats as their bits; its mask and adjustments follow the
rows. A result is a row of `Answer`s, then the likeliest ids, then their log-probabilities.

An id's weight is exp((logit - peak) / temperature) in whole units of 2**-40. Sums of integers are
exact, so no choice depends on the order of a reduction.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.staging import upload
from halfbyte.backends.sampling import Draw, Drawn

WEIGHT_UNITS = 2.0**40
UNIFORM_STEPS = 2**31


class Setting(IntEnum):
    SHARPNESS = 0  # 1 / temperature, or 0 for greedy
    TOP_P = 1
    MIN_P = 2
    TYPICAL_P = 3
    TOP_K = 4  # 0 is off
    UNIFORM = 5  # below UNIFORM_STEPS
    ID_LIMIT = 6
    GIVEN = 7  # or -1
    LISTED = 8  # how many of the likeliest ids, or -1 for no log-probabilities
    PROCESSED = 9
    MASK = 10  # where its words start, or -1
    ADJUSTMENTS = 11  # where the ids start; as many repetitions and biases follow
    ADJUSTED = 12  # how many
    TOP_P_FIRST = 13


class Answer(IntEnum):
    TOKEN = 0  # 0 on failure, since the next step may already be embedding it
    FAILURE = 1
    LOGPROB = 2
    RANK = 3


NOT_FINITE, NOTHING_ALLOWED = 1, 2
_FAILURES = {
    NOT_FINITE: "the model's logits are not finite",
    NOTHING_ALLOWED: "the request's constraints allow no token",
}
_FLOAT16_FAILURES = _FAILURES | {
    NOT_FINITE: f"{_FAILURES[NOT_FINITE]}; activations may have overflowed float16, "
    "which --precision exact avoids"
}
_ROW = struct.Struct("=4f10i")

DrawRows = Callable[[Tensor, Sequence[Draw], Tensor, Tensor], None]
"""Fills in the last of (logits, draws, their settings on the device, answers)."""


@dataclass(frozen=True)
class DeviceSampled:
    tokens: Tensor  # int32 [draws], on the device
    _parts: list[tuple[Tensor, Sequence[Draw]]]  # answers on their way to the host
    _arrived: torch.cuda.Event | None
    _failures: dict[int, str]

    def result(self) -> list[Drawn]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [
            drawn
            for answers, draws in self._parts
            for drawn in _read(answers.numpy(), draws, self._failures)
        ]


def sample_with(
    draw_rows: DrawRows, parts: Iterable[tuple[Tensor, Sequence[Draw]]], card: Card
) -> DeviceSampled:
    device = card.device
    # PyTorch reuses pinned memory only once the copies that involve it are done.
    pinned = device.type == "cuda"
    tokens, sent = [], []
    for logits, draws in parts:
        rows, vocab = logits.shape
        if rows != len(draws):
            raise ValueError(f"{len(draws)} draws for {rows} rows of logits")
        if not rows:
            continue
        words = upload(_settings(draws, vocab), device)
        listed = min(max(draw.logprobs or 0 for draw in draws), vocab)
        answers = torch.empty((rows, len(Answer) + 2 * listed), dtype=torch.int32, device=device)
        draw_rows(logits.contiguous(), draws, words, answers)
        fetched = torch.empty(answers.shape, dtype=torch.int32, pin_memory=pinned)
        sent.append((fetched.copy_(answers, non_blocking=True), draws))
        tokens.append(answers[:, Answer.TOKEN])

    # Even with nothing drawn, so that a caller who waits for each step cannot run far ahead.
    arrived = torch.cuda.current_stream(device).record_event() if pinned else None
    joined = torch.cat(tokens) if tokens else torch.empty(0, dtype=torch.int32, device=device)
    failures = _FLOAT16_FAILURES if card.dtype == torch.float16 else _FAILURES
    return DeviceSampled(joined, sent, arrived, failures)


def _settings(draws: Sequence[Draw], vocab: int) -> NDArray[np.int32]:
    rows: list[bytes] = []
    extras: list[NDArray[np.int32]] = []
    end = len(draws) * len(Setting)
    for draw in draws:
        if draw.given is not None and not 0 <= draw.given < vocab:
            raise ValueError("the given id is out of range")
        limit = vocab if draw.id_limit is None else min(draw.id_limit, vocab)
        mask, adjusted = -1, 0
        if draw.allowed is not None:
            limit = min(limit, 32 * len(draw.allowed))
            extras.append(draw.allowed.view(np.int32))
            mask, end = end, end + len(draw.allowed)
        if (changes := draw.adjustments) is not None:
            adjusted = len(changes.ids)
            if not len(changes.repetition) == len(changes.bias) == adjusted:
                raise ValueError("adjustments differ in length")
            if adjusted and not 0 <= changes.ids.min() <= changes.ids.max() < vocab:
                raise ValueError("an adjusted id is out of range")
            factors = np.array([changes.repetition, changes.bias], np.float32)
            extras += [changes.ids, factors.view(np.int32).ravel()]
        random = draw.temperature > 0
        rows.append(
            _ROW.pack(
                min(max(1 / draw.temperature, 1e-30), 1e30) if random else 0,
                draw.top_p,
                min(draw.min_p, 1),
                draw.typical_p,
                draw.top_k if 0 < draw.top_k < vocab else 0,
                _uniform(draw.seed, draw.position) if random else 0,
                limit,
                -1 if draw.given is None else draw.given,
                -1 if draw.logprobs is None else min(draw.logprobs, vocab),
                draw.processed_logprobs,
                mask,
                end,
                adjusted,
                draw.top_p_first,
            )
        )
        end += 3 * adjusted
    return np.concatenate([np.frombuffer(b"".join(rows), np.int32), *extras], dtype=np.int32)


def _uniform(seed: int, position: int) -> int:
    """SplitMix64's finalizer, twice, so that neighbouring seeds share no numbers."""

    def mix(x: int) -> int:
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    return mix(mix(seed + golden) + (position + 1) * golden) * UNIFORM_STEPS >> 64


def _read(
    answers: NDArray[np.int32], draws: Sequence[Draw], failures: dict[int, str]
) -> list[Drawn]:
    drawn = []
    fixed = answers[:, : len(Answer)].tolist()
    for row, draw, (token, failure, _, rank) in zip(answers, draws, fixed, strict=True):
        if failure:
            drawn.append(Drawn(-1, failure=failures[failure]))
        elif draw.logprobs is None:
            drawn.append(Drawn(token))
        else:
            ids, logprobs = row[len(Answer) :].reshape(2, -1)[:, : draw.logprobs]
            pairs = zip(ids.tolist(), logprobs.view(np.float32).tolist(), strict=True)
            top = tuple(pair for pair in pairs if pair[0] >= 0)  # fewer may have been allowed
            drawn.append(Drawn(token, float(row.view(np.float32)[Answer.LOGPROB]), rank, top))
    return drawn
