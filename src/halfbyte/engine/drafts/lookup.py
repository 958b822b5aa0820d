"""Drafts by continuing the longest earlier run of tokens that ends as the sequence does.

Tokens are held as strings, a character for each id, so that `str.rfind` does the searching.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import cycle, islice

from halfbyte.engine.drafts.drafter import LONGEST_DRAFT, Drafts, HitRate, Interruptible, Offer
from halfbyte.engine.sequence import Sequence

_LONGEST_MATCH = 32
# That a match goes on, at lengths from 1, 2, 4 and so on, until a request shows otherwise.
_CHANCES = (0.15, 0.35, 0.6, 0.8, 0.9, 0.95)
_CHANCES_AFTER_AN_EDIT = (0.55, 0.85, 0.9)
_TRUSTED_MATCH = 8  # a prediction starts as one, and a copy that breaks off after one may resume
_RESUME_WITHIN = 32  # tokens
_SHORTEST_IN_HISTORY = 3
_HISTORY_TOKENS, _HISTORIES = 16_384, 64  # of each salt's recent outputs; salts
_PREDICTION, _OWN, _HISTORY = range(3)  # of equal matches, the first wins


class Lookup:
    """A `Drafter` that searches a request's prediction, its own tokens, and recent outputs."""

    def __init__(self, *, keeps_history: bool) -> None:
        self._keeps_history = keeps_history
        self._histories: OrderedDict[str | None, str] = OrderedDict()  # by `cache_salt`
        self._matches: dict[Sequence, _Match] = {}

    def offer(self, sequence: Sequence) -> Offer | None:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _Match(sequence)
        match.texts[_HISTORY] = self._histories.get(sequence.request.cache_salt, "")
        match.follow(_spell(sequence.tokens[len(match.texts[_OWN]) : sequence.known]))
        return Offer(match.chances()) if match.length else None

    def write(self, counts: Mapping[Sequence, int], computing: Interruptible) -> Drafts:
        return {one: self._matches[one].continuation(count) for one, count in counts.items()}

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
        output = sequence.tokens[sequence.prompt_length : sequence.known][-_HISTORY_TOKENS:]
        if self._keeps_history and len(output) > _SHORTEST_IN_HISTORY:
            salt = sequence.request.cache_salt
            history = self._histories.pop(salt, "") + _spell(output)
            self._histories[salt] = history[-_HISTORY_TOKENS:]
            if len(self._histories) > _HISTORIES:
                self._histories.popitem(last=False)


class _Match:
    """The `length` tokens that end a sequence, and also end at `end` in one of the texts.

    Every new token shows whether the match went on, so its chances are learnt without drafting.
    """

    def __init__(self, sequence: Sequence) -> None:
        request = sequence.request
        prompt = _spell(sequence.tokens[: sequence.prompt_length])
        self.texts = [_spell(request.prediction), prompt, ""]
        self.length = _TRUSTED_MATCH if request.prediction else 0
        self._source, self._text, self._end = _PREDICTION, self.texts[_PREDICTION], 0
        self._rates = [HitRate(chance) for chance in _CHANCES]
        self._rates_after_an_edit = [*map(HitRate, _CHANCES_AFTER_AN_EDIT), *self._rates[3:]]
        self._copied = _PREDICTION, 0  # the source and the end of the last long match
        self._edited = False  # this match takes that one up again

    def follow(self, new: str) -> None:
        """Takes the sequence's new tokens, and searches again if they left the match."""
        self.texts[_OWN] += new
        if self._source == _OWN:
            self._text = self.texts[_OWN]
        broke_off = False
        for token in new:
            if not self.length:
                broke_off = False
                break
            right = self._text.startswith(token, self._end)
            self._rate(self.length).add(right)
            if self.length >= _TRUSTED_MATCH:
                self._copied, broke_off = (self._source, self._end), not right
            self.length = min(self.length + 1, _LONGEST_MATCH) if right else 0
            self._end += 1
        if new and (not self.length or self._end >= len(self._text)):
            self._search(broke_off)

    def chances(self) -> list[float]:
        return [self._rate(self.length + index).value for index in range(LONGEST_DRAFT + 1)]

    def continuation(self, count: int) -> list[int]:
        following = self._text[self._end : self._end + count]
        # A match that runs into the sequence's own end is a loop.
        return [*map(ord, islice(cycle(following), count) if self._source == _OWN else following)]

    def _rate(self, length: int) -> HitRate:
        rates = self._rates_after_an_edit if self._edited else self._rates
        return rates[length.bit_length() - 1]

    def _search(self, broke_off: bool) -> None:
        tail = self.texts[_OWN][-_LONGEST_MATCH:]
        self.length = 0
        for source, text in enumerate(self.texts):
            length = max(self.length + 1, _SHORTEST_IN_HISTORY if source == _HISTORY else 1)
            end = len(text) - 1  # some token must follow
            while length <= len(tail) and (start := text.rfind(tail[-length:], 0, end)) >= 0:
                end = start + length
                self.length, self._source, self._end = length, source, end
                length += 1
        self._edited = self.length < _TRUSTED_MATCH and self._resume(tail, broke_off)
        self._text = self.texts[self._source]

    def _resume(self, tail: str, broke_off: bool) -> bool:
        """Moves the match to just after the last long one, if it fits there as well."""
        source, near = self._copied
        text = self.texts[source]
        if self.length and (near or source == _PREDICTION):
            stop = min(near + _RESUME_WITHIN, len(text) - 1)
            if (start := text.find(tail[-self.length :], max(near - self.length, 0), stop)) >= 0:
                self._source, self._end = source, start + self.length
                return True
        if broke_off and near + 1 < len(text):  # perhaps one token took another's place
            self.length, self._source, self._end = 1, source, near + 1
            return True
        return False


def _spell(tokens: Iterable[int]) -> str:
    return array("i", tokens).tobytes().decode("utf-32-le", "surrogatepass")
