"""Takes draws to the card and their results back, without waiting for either.

A draw is a row of int32 `Setting`s, floats as their bits; all the masks follow the rows, then the
adjusted ids, their repetitions and their biases. A result is a row of `Answer`s, then the
likeliest ids, then their log-probabilities.

An id's weight is exp((logit - peak) / temperature) in whole units of 2**-40. Sums of integers are
exact, so no choice depends on the order of a reduction.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.uploads import UploadBuffer
from halfbyte.backends.sampling import Adjustments, Draw, Drawn, from_fields, settings_of

WEIGHT_UNITS = 2.0**40
UNIFORM_STEPS = 2**31


class Setting(IntEnum):
    SHARPNESS = 0  # 1 / temperature, or 0 for greedy
    TOP_P = 1
    MIN_P = 2
    TYPICAL_P = 3
    TOP_K = 4  # 0 is off
    TOP_P_FIRST = 5
    ID_LIMIT = 6
    LISTED = 7  # how many of the likeliest ids, or -1 for no log-probabilities
    PROCESSED = 8
    # The rest may differ between the draws of one request.
    UNIFORM = 9  # below UNIFORM_STEPS
    GIVEN = 10  # or -1
    MASK = 11  # where its words start, or -1
    ADJUSTMENTS = 12  # where its ids start
    ADJUSTED = 13  # how many
    ALL_ADJUSTED = 14  # in all the rows: from an id to its repetition, and from that to its bias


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
_ROW = struct.Struct("=4f11i")
_KEPT_SETTINGS = 4096
_GOLDEN = 0x9E3779B97F4A7C15

DrawRows = Callable[[Tensor, Sequence[Draw], Tensor, Tensor], None]
"""Fills in the last of (logits, draws, their settings on the device, answers)."""


class _Answers(NamedTuple):
    """The memory for one part's answers. It serves again while parts keep their shape."""

    on_device: Tensor
    tokens: Tensor  # a column of that
    pinned: Tensor
    values: NDArray[np.int32]  # a view of that

    @classmethod
    def empty(cls, shape: tuple[int, int], device: torch.device) -> "_Answers":
        answers = torch.zeros(shape, dtype=torch.int32, device=device)
        pinned = torch.empty(shape, dtype=torch.int32, pin_memory=answers.is_cuda)
        return cls(answers, answers[:, Answer.TOKEN], pinned, pinned.numpy())


class _Sent(NamedTuple):
    """Draws that are on the device."""

    draws: Sequence[Draw]
    vocab: int
    words: Tensor
    listed: int  # the most of any draw's `Setting.LISTED`


class DeviceSampled:
    """`Sampled` on a card. `tokens`, int32 [draws], stays there until its sampler is next used."""

    def __init__(self, parts: list[tuple[_Answers, _Sent]], card: Card) -> None:
        self._parts, self._card = parts, card
        self._drawn: list[Drawn] | None = None
        # Even with nothing drawn, so that a caller who waits for each step cannot run far ahead.
        on_card = card.device.type == "cuda"
        self._arrived = torch.cuda.current_stream(card.device).record_event() if on_card else None
        if len(parts) == 1:
            self.tokens = parts[0][0].tokens
        else:
            none = torch.empty(0, dtype=torch.int32, device=card.device)
            self.tokens = torch.cat([none, *(answers.tokens for answers, _ in parts)])

    def result(self) -> list[Drawn]:
        if self._drawn is None:
            if self._arrived is not None:
                self._arrived.synchronize()
            failures = _FLOAT16_FAILURES if self._card.dtype == torch.float16 else _FAILURES
            drawn = []
            for answers, sent in self._parts:
                drawn += _read(answers.values, sent, failures)
            self._drawn = drawn
        return self._drawn

    def release(self) -> list[_Answers]:
        """Keeps the result, and gives up the memory that it came in."""
        self.result()
        parts, self._parts = self._parts, []
        return [answers for answers, _ in parts]


class Sampler:
    """Samples with one version of `DrawRows`. It keeps all that the next step may use again."""

    def __init__(self, draw_rows: DrawRows, card: Card) -> None:
        self._draw_rows, self._card = draw_rows, card
        self._table = _SettingsTable(0, 0)
        self._buffer: UploadBuffer | None = None
        self._sent: _Sent | None = None
        self._last: DeviceSampled | None = None

    def __call__(self, parts: Iterable[tuple[Tensor, Sequence[Draw]]]) -> DeviceSampled:
        last, self._last = self._last, None
        spare, launched = last.release() if last else [], []
        for logits, draws in parts:
            rows, vocab = logits.shape
            if rows != len(draws):
                raise ValueError(f"{len(draws)} draws for {rows} rows of logits")
            if not rows:
                continue
            sent = self._send(draws, vocab)
            shape = rows, len(Answer) + 2 * max(sent.listed, 0)
            if not spare or (answers := spare.pop()).values.shape != shape:
                answers = _Answers.empty(shape, self._card.device)
            self._draw_rows(logits.contiguous(), draws, sent.words, answers.on_device)
            answers.pinned.copy_(answers.on_device, non_blocking=True)
            launched.append((answers, sent))
            del logits  # before the next part is computed
        self._last = DeviceSampled(launched, self._card)
        return self._last

    def _send(self, draws: Sequence[Draw], vocab: int) -> _Sent:
        """Puts the draws on the device, unless they are the very ones that are there."""
        sent, self._sent = self._sent, None
        if not (
            sent
            and (sent.vocab, len(sent.draws)) == (vocab, len(draws))
            and all(map(is_, sent.draws, draws))
        ):
            if not self._table.has_room(len(draws), vocab):
                self._table = _SettingsTable(len(draws) + _KEPT_SETTINGS, vocab)
            settings = self._table.settings(draws)
            words = _with_extras(settings, draws, vocab)
            if self._buffer is None or self._buffer.capacity < len(words):
                self._buffer = UploadBuffer(self._card.device, 1 << len(words).bit_length())
            self._buffer.send(words)
            listed = max(settings[:, Setting.LISTED].tolist())
            sent = _Sent(tuple(draws), vocab, self._buffer.words, listed)
        self._sent = sent
        return sent


class _SettingsTable:
    """Keeps each request's settings packed, in a row that any number of its draws may use."""

    def __init__(self, capacity: int, vocab: int) -> None:
        self._vocab = vocab
        self._slots: dict[tuple[Any, ...], int] = {}
        self._rows = np.empty((capacity, len(Setting)), np.int32)
        self._seeds = np.empty(capacity, np.uint64)  # mixed once, of the two times

    def has_room(self, draws: int, vocab: int) -> bool:
        return vocab == self._vocab and len(self._slots) + draws <= len(self._rows)

    def settings(self, draws: Sequence[Draw]) -> NDArray[np.int32]:
        """Returns the draws' rows, as if none had a mask, adjustments or a given id."""
        slots = [*map(self._slots.get, map(settings_of, draws))]
        if None in slots:
            slots = [self._slot(draw) for draw in draws]
        index = np.array(slots)
        rows = self._rows.take(index, axis=0)
        if any(rows[:, Setting.SHARPNESS].tolist()):
            steps = np.array([draw.position + 1 for draw in draws], np.uint64)
            rows[:, Setting.UNIFORM] = _mix(self._seeds.take(index) + steps * _GOLDEN) >> 33
        return rows

    def _slot(self, draw: Draw) -> int:
        """Returns the row of the draw's settings, and packs them if they are new."""
        if (slot := self._slots.get(settings_of(draw))) is not None:
            return slot
        slot, vocab = len(self._slots), self._vocab
        row = _ROW.pack(
            min(max(1 / draw.temperature, 1e-30), 1e30) if draw.temperature > 0 else 0,
            draw.top_p,
            min(draw.min_p, 1),
            draw.typical_p,
            draw.top_k if 0 < draw.top_k < vocab else 0,
            draw.top_p_first,
            vocab if draw.id_limit is None else min(draw.id_limit, vocab),
            -1 if draw.logprobs is None else min(draw.logprobs, vocab),
            draw.processed_logprobs,
            *(0, -1, -1, 0, 0, 0),
        )
        self._rows[slot] = np.frombuffer(row, np.int32)
        self._seeds[slot] = _mix(np.array([(draw.seed + _GOLDEN) % 2**64], np.uint64))[0]
        self._slots[settings_of(draw)] = slot
        return slot


def _mix(x: Any) -> Any:
    """SplitMix64's finalizer, of uint64 arrays. Applied twice, it keeps nearby seeds apart."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def _with_extras(
    settings: NDArray[np.int32], draws: Sequence[Draw], vocab: int
) -> NDArray[np.int32]:
    """Completes the rows, and returns them with the masks and adjustments that they point to."""
    words, end = [settings.ravel()], settings.size
    adjusted: dict[int, Adjustments] = {}
    for index, draw in enumerate(draws):
        if draw.adjustments is not None:
            adjusted[index] = draw.adjustments
        if draw.given is not None:
            if not 0 <= draw.given < vocab:
                raise ValueError("the given id is out of range")
            settings[index, Setting.GIVEN] = draw.given
        if draw.allowed is not None:
            row = settings[index]
            row[Setting.ID_LIMIT] = min(row[Setting.ID_LIMIT], 32 * len(draw.allowed))
            words.append(draw.allowed.view(np.int32))
            row[Setting.MASK], end = end, end + len(draw.allowed)
    if adjusted:
        ids, repetition, bias = zip(*adjusted.values(), strict=True)
        lengths = [*map(len, ids)]
        if not lengths == [*map(len, repetition)] == [*map(len, bias)]:
            raise ValueError("adjustments differ in length")
        joined, counts = np.concatenate(ids, dtype=np.int32), np.array(lengths)
        if joined.view(np.uint32).max(initial=0) >= vocab:
            raise ValueError("an adjusted id is out of range")
        words += joined, np.concatenate(repetition + bias, dtype=np.float32).view(np.int32)
        rows = np.array([*adjusted])
        settings[rows, Setting.ADJUSTMENTS] = end + counts.cumsum() - counts
        settings[rows, Setting.ADJUSTED] = counts
        settings[:, Setting.ALL_ADJUSTED] = len(joined)
    return np.concatenate(words) if len(words) > 1 else words[0]


def _read(answers: NDArray[np.int32], sent: _Sent, failures: dict[int, str]) -> list[Drawn]:
    tokens, codes = answers.T[: Answer.FAILURE + 1].tolist()
    drawn = [from_fields(Drawn, (token, None, None, (), None)) for token in tokens]
    for index, draw in enumerate(sent.draws if sent.listed >= 0 else ()):
        if draw.logprobs is not None:
            drawn[index] = _scored(answers[index], draw.logprobs)
    if any(codes):
        outcomes = zip(drawn, codes, strict=True)
        return [Drawn(-1, failure=failures[code]) if code else one for one, code in outcomes]
    return drawn


def _scored(row: NDArray[np.int32], listed: int) -> Drawn:
    ids, logprobs = row[len(Answer) :].reshape(2, -1)[:, :listed]
    pairs = zip(ids.tolist(), logprobs.view(np.float32).tolist(), strict=True)
    top = tuple(pair for pair in pairs if pair[0] >= 0)  # fewer may have been allowed
    logprob = float(row.view(np.float32)[Answer.LOGPROB])
    return Drawn(int(row[Answer.TOKEN]), logprob, int(row[Answer.RANK]), top)
