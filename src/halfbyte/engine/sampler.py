"""From a request and the tokens so far to the next `Draw`."""

from array import array
from collections import Counter
from dataclasses import replace

import numpy as np

from halfbyte.backends.sampling import Adjustments, Draw
from halfbyte.engine.matcher import Matcher
from halfbyte.engine.messages import EngineRequest, Penalties
from halfbyte.engine.rules import Rules, Slots, repeating_ids, rules_of


class Sampler:
    """Makes a request's draws. `draw` changes nothing, so an interrupted step can run again."""

    def __init__(self, request: EngineRequest, matcher: Matcher | None) -> None:
        self._matcher = matcher
        self._request = request
        self._rules = rules_of(request)
        counted = request.penalties != Penalties() or request.no_repeat_ngram
        self._counts = _TokenCounts(request, self._rules) if counted else None
        steered = counted or self._rules.ids or request.grammar or request.allowed_ids
        self._constant = not (steered or request.draw.temperature)

    def draw(self, tokens: "array[int]") -> Draw:
        if self._constant:
            return self._request.draw
        allowed, must_stop = self._rules.allowed, False
        if self._matcher is not None:
            mask, must_stop, *_ = self._matcher.next.result()
            words = len(mask) if allowed is None else min(len(mask), len(allowed))
            allowed = mask if allowed is None else mask[:words] & allowed[:words]
        adjustments = self._adjustments(tokens, must_stop)
        return replace(
            self._request.draw, position=len(tokens), allowed=allowed, adjustments=adjustments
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

    def _adjustments(self, tokens: "array[int]", must_stop: bool) -> Adjustments | None:
        banned = self._rules.banned_now(self._request, tokens, may_stop_early=must_stop)
        adjustments = self._rules.adjustments
        if self._counts is not None:
            if repeating := repeating_ids(self._request, tokens):
                banned.append(self._counts.slots_of(repeating))
            adjustments = self._counts.adjustments(len(tokens))
        if banned:
            adjustments = replace(adjustments, bias=adjustments.bias.copy())
            adjustments.bias[np.concatenate(banned)] = -np.inf
        return adjustments if len(adjustments.ids) else None


class _TokenCounts:
    """Penalties on top of the rules' biases. Other ids get slots in the order they come up."""

    def __init__(self, request: EngineRequest, rules: Rules) -> None:
        self._penalties = request.penalties
        self._rules = rules
        self._slots: dict[int, int] = {}
        self._ids, self._bias = rules.ids[:], rules.bias[:]
        self._repetition = array("f", [1]) * len(self._ids)
        self._occurrences = array("f", [0]) * len(self._ids)  # in the prompt and the output
        self._in_output = Counter[int]()
        if self._penalties.repetition != 1 or self._penalties.share or request.no_repeat_ngram:
            for token, count in Counter(request.prompt).items():
                self._count(token, count)

    def count_output(self, token: int) -> None:
        slot, penalties = self._count(token, 1), self._penalties
        self._in_output[token] += 1
        if penalties.presence or penalties.frequency:
            own = self._rules.bias[slot] if slot < len(self._rules.bias) else 0
            often = np.float32(penalties.frequency) * np.float32(self._in_output[token])
            self._bias[slot] = float(np.float32(own) - (np.float32(penalties.presence) + often))

    def slots_of(self, ids: set[int]) -> Slots:
        """Returns the slots of ids that have been counted."""
        return np.array([self._slot(token) for token in ids], np.intp)

    def adjustments(self, length: int) -> Adjustments:
        bias = np.array(self._bias)
        if self._penalties.share:
            bias -= self._penalties.share / length * np.array(self._occurrences)
        return Adjustments(np.array(self._ids), np.array(self._repetition), bias)

    def _count(self, token: int, count: int) -> int:
        slot = self._slot(token)
        self._occurrences[slot] += count
        self._repetition[slot] = self._penalties.repetition
        return slot

    def _slot(self, token: int) -> int:
        if (slot := self._rules.slots.get(token)) is None:
            slot = self._slots.setdefault(token, len(self._ids))
        if slot == len(self._ids):
            self._ids.append(token)
            self._repetition.append(1)
            self._bias.append(0)
            self._occurrences.append(0)
        return slot
