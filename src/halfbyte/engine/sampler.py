"""From a request and the tokens so far to the next `Draw`."""

import copy
from array import array
from collections import Counter
from typing import Self

import numpy as np

from halfbyte.backends.sampling import Adjustments, Draw, from_fields, settings_of
from halfbyte.engine.matcher import Matcher
from halfbyte.engine.messages import EngineRequest, Penalties
from halfbyte.engine.rules import Rules, Slots, repeating_ids, rules_of


class Sampler:
    """Makes a request's draws. `draw` changes nothing, so an interrupted step can run again.

    A draw's adjustments last until the next `accept`.
    """

    def __init__(self, request: EngineRequest, matcher: Matcher | None) -> None:
        self._matcher = matcher
        self._request = request
        self._rules = rules_of(request)
        counted = request.penalties != Penalties() or request.no_repeat_ngram
        self._counts = _TokenCounts(request, self._rules) if counted else None
        self.reads_output = bool(counted or matcher)  # or else `accept` does nothing
        self._settings = settings_of(request.draw)
        self._steered = bool(counted or self._rules.ids or request.grammar or request.allowed_ids)
        self._may_ban = bool(self._rules.ids or request.no_repeat_ngram)
        # The draw for every token, if it does not even depend on the position.
        self.constant = None if self._steered or request.draw.temperature else request.draw

    def draw(self, tokens: "array[int]") -> Draw:
        if not self._steered:
            return from_fields(Draw, (*self._settings, len(tokens), None, None, None))
        allowed, must_stop = self._rules.allowed, False
        if self._matcher is not None:
            mask, must_stop, *_ = self._matcher.next.result()
            words = len(mask) if allowed is None else min(len(mask), len(allowed))
            allowed = mask if allowed is None else mask[:words] & allowed[:words]
        counts = self._counts
        adjustments = self._rules.adjustments if counts is None else counts.adjustments(len(tokens))
        if self._may_ban:
            adjustments = self._with_bans(adjustments, tokens, must_stop)
        changes = adjustments if len(adjustments.ids) else None
        return from_fields(Draw, (*self._settings, len(tokens), changes, allowed, None))

    def draws_after(self, tokens: "array[int]", draft: list[int]) -> list[Draw]:
        """Returns the draws that would follow a draft's tokens, and changes nothing.

        They end where the grammar's `look_ahead` does.
        """
        ahead, length, draws = copy.copy(self), len(tokens), []
        matchers = self._matcher.ahead() if self._matcher else [None] * len(draft)
        try:
            for token, matcher in zip(draft, matchers, strict=False):
                ahead._matcher = matcher
                tokens.append(token)
                if ahead._counts is not None:
                    ahead._counts = ahead._counts.with_output(token)
                draws.append(ahead.draw(tokens))
        finally:
            del tokens[length:]
        return draws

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

    def _with_bans(
        self, adjustments: Adjustments, tokens: "array[int]", must_stop: bool
    ) -> Adjustments:
        banned = self._rules.banned_now(self._request, tokens, may_stop_early=must_stop)
        if self._counts is not None and (repeating := repeating_ids(self._request, tokens)):
            banned.append(self._counts.slots_of(repeating))
        if not banned:
            return adjustments
        bias = adjustments.bias.copy()
        bias[np.concatenate(banned)] = -np.inf
        return adjustments._replace(bias=bias)


class _TokenCounts:
    """Penalties on top of the rules' biases. Other ids get slots in the order they come up.

    The arrays have room for every id that can, so a token changes only its own slot.
    """

    def __init__(self, request: EngineRequest, rules: Rules) -> None:
        self._penalties = penalties = request.penalties
        self._rules = rules
        counts_prompt = penalties.repetition != 1 or penalties.share or request.no_repeat_ngram
        in_prompt = Counter(request.prompt if counts_prompt else ())
        self._slots: dict[int, int] = {}
        self._used = fixed = len(rules.ids)
        room = fixed + len(in_prompt) + request.max_tokens
        self._ids = np.zeros(room, np.int32)
        # Occurrences are those in the prompt and the output.
        self._repetition, self._bias, self._occurrences = np.zeros((3, room), np.float32)
        self._ids[:fixed], self._repetition[:fixed], self._bias[:fixed] = rules.adjustments
        self._in_output = Counter[int]()
        for token, count in in_prompt.items():
            self._count(token, count)

    def count_output(self, token: int) -> None:
        slot, penalties = self._count(token, 1), self._penalties
        if penalties.presence or penalties.frequency:
            self._in_output[token] += 1
            own = self._rules.bias[slot] if slot < len(self._rules.bias) else 0
            often = np.float32(penalties.frequency) * np.float32(self._in_output[token])
            self._bias[slot] = np.float32(own) - (np.float32(penalties.presence) + often)

    def with_output(self, token: int) -> Self:
        """Returns a copy that has counted one more token."""
        other = copy.copy(self)
        other._slots, other._in_output = self._slots.copy(), self._in_output.copy()
        other._ids, other._repetition, other._bias, other._occurrences = (
            np.append(values[: self._used], values.dtype.type(0))
            for values in (self._ids, self._repetition, self._bias, self._occurrences)
        )
        other.count_output(token)
        return other

    def slots_of(self, ids: set[int]) -> Slots:
        """Returns the slots of ids that have been counted."""
        fixed = self._rules.slots
        return np.array([fixed[one] if one in fixed else self._slots[one] for one in ids], np.intp)

    def adjustments(self, length: int) -> Adjustments:
        used = self._used
        bias = self._bias[:used]
        if self._penalties.share:
            bias = bias - self._penalties.share / length * self._occurrences[:used]
        return from_fields(Adjustments, (self._ids[:used], self._repetition[:used], bias))

    def _count(self, token: int, count: int) -> int:
        if (slot := self._rules.slots.get(token)) is None:
            slot = self._slots.setdefault(token, self._used)
            if slot == self._used:
                self._ids[slot] = token
                self._used += 1
        self._repetition[slot] = self._penalties.repetition
        if self._penalties.share:
            self._occurrences[slot] += count
        return slot
