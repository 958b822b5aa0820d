"""From a request and the tokens so far to the next `Draw`."""

from array import array
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.sampling import Adjustments, Draw
from halfbyte.engine.grammar import Matcher
from halfbyte.engine.messages import EngineRequest, Penalties


class Sampler:
    """Makes a request's draws. `draw` changes nothing, so an interrupted step can run again."""

    def __init__(self, request: EngineRequest, matcher: Matcher | None) -> None:
        self._matcher = matcher
        self._request = request
        self._allowed = None if request.allowed_ids is None else _bitmask(request.allowed_ids)
        bannable = [run[-1] for run in request.banned]
        if request.min_tokens:
            bannable += request.stop_ids
        adjusted = bannable or request.logit_bias or request.penalties != Penalties()
        adjusted = adjusted or bool(request.no_repeat_ngram)
        self._counts = _TokenCounts(request, bannable) if adjusted else None
        self._constant = not (
            adjusted or request.draw.temperature or request.grammar or request.allowed_ids
        )

    def draw(self, tokens: "array[int]") -> Draw:
        if self._constant:
            return self._request.draw
        allowed = self._allowed
        if self._matcher is not None:
            mask = self._matcher.allowed()
            words = len(mask) if allowed is None else min(len(mask), len(allowed))
            allowed = mask if allowed is None else mask[:words] & allowed[:words]
        counts, length = self._counts, len(tokens)
        adjustments = counts.adjustments(length, self._banned(tokens)) if counts else None
        return replace(
            self._request.draw, position=length, allowed=allowed, adjustments=adjustments
        )

    def accept(self, token: int) -> None:
        if self._counts is not None:
            self._counts.count_output(token)
        if self._matcher is not None:
            self._matcher.accept(token)

    def allows_nothing(self, tokens: "array[int]") -> bool:
        """Says whether the request's own masks and bans rule out every id."""
        draw = self.draw(tokens)
        if draw.allowed is not None:
            ids = np.flatnonzero(np.unpackbits(draw.allowed.view(np.uint8), bitorder="little"))
        elif draw.id_limit is not None:
            ids = np.arange(draw.id_limit)
        else:
            return False
        if adjustments := draw.adjustments:
            ids = np.setdiff1d(ids, adjustments.ids[np.isneginf(adjustments.bias)])
        return not len(ids)

    def _banned(self, tokens: "array[int]") -> list[int]:
        must_stop = self._matcher is not None and self._matcher.complete
        return banned_ids(self._request, tokens, may_stop_early=must_stop)


def banned_ids(
    request: EngineRequest, tokens: "array[int]", *, may_stop_early: bool = False
) -> list[int]:
    """Returns the ids that may not follow `tokens`."""
    generated = len(tokens) - len(request.prompt)
    banned = [
        run[-1]
        for run in request.banned
        if len(run) <= generated + 1 and tuple(tokens[len(tokens) - len(run) + 1 :]) == run[:-1]
    ]
    if 0 < request.no_repeat_ngram <= generated:
        banned += _repeating_ids(request, tokens[len(request.prompt) :])
    if generated < request.min_tokens and not may_stop_early:
        banned += request.stop_ids
    return banned


def _repeating_ids(request: EngineRequest, output: "array[int]") -> set[int]:
    """Returns the ids that have followed the output's last `no_repeat_ngram - 1` ids before."""
    ids, runs = np.frombuffer(output, np.int32), len(output) - request.no_repeat_ngram + 1
    tail = output[runs:]
    if not request.repeatable_ids.isdisjoint(tail):
        return set()
    matches = np.ones(runs, np.bool_)
    for offset, token in enumerate(tail):
        matches &= ids[offset : offset + runs] == token
    return set(ids[len(tail) :][matches].tolist()) - request.repeatable_ids


class _TokenCounts:
    """Counts and biases of the ids that have any, in the order they first came up."""

    def __init__(self, request: EngineRequest, bannable: Iterable[int]) -> None:
        self._penalties = request.penalties
        biases = dict.fromkeys(bannable, 0.0) | dict(request.logit_bias)
        self._slots = {token: slot for slot, token in enumerate(biases)}
        self._ids = array("i", biases)
        self._bias = array("f", biases.values())
        self._in_prompt = array("f", [0]) * len(biases)
        self._in_output = array("f", [0]) * len(biases)
        if self._penalties.repetition != 1 or self._penalties.share:
            for token in request.prompt:
                self._in_prompt[self._slot(token)] += 1

    def count_output(self, token: int) -> None:
        self._in_output[self._slot(token)] += 1

    def adjustments(self, length: int, banned: list[int]) -> Adjustments | None:
        if not self._ids:
            return None
        penalties = self._penalties
        bias, in_output = np.array(self._bias), np.array(self._in_output)
        anywhere = in_output + np.array(self._in_prompt)
        if penalties.presence or penalties.frequency:
            bias -= penalties.presence * np.sign(in_output) + penalties.frequency * in_output
        if penalties.share:
            bias -= penalties.share / length * anywhere
        if banned:
            bias[[self._slots[token] for token in banned]] = -np.inf
        repetition = np.where(anywhere > 0, np.float32(penalties.repetition), np.float32(1))
        return Adjustments(np.array(self._ids), repetition, bias)

    def _slot(self, token: int) -> int:
        slot = self._slots.setdefault(token, len(self._ids))
        if slot == len(self._ids):
            self._ids.append(token)
            for column in (self._bias, self._in_prompt, self._in_output):
                column.append(0)
        return slot


def _bitmask(ids: tuple[int, ...]) -> NDArray[np.uint32]:
    bits = np.zeros((max(ids) // 32 + 1) * 32, dtype=np.bool_)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)
