"""Drafts by continuing the longest earlier run of tokens that ends as the sequence does.

Tokens are held as strings, a character for each id, so that `str.rfind` does the searching.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import cycle, islice

from halfbyte.engine.drafts.drafter import LONGEST_DRAFT, Drafts, HitRate, Offer
from halfbyte.engine.sequence import Sequence

_LONGEST_MATCH = 32
# That a match goes on, by its length's `bit_length`, until a request's own text shows otherwise.
_CHANCES = (0.0, 0.15, 0.35, 0.6, 0.8, 0.9, 0.95)
_TRUSTED_MATCH = 8  # a prediction starts as one, and a copy that breaks off after one may resume
_RESUME_WITHIN = 256  # tokens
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

    def write(self, counts: Mapping[Sequence, int]) -> Drafts:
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
        self._copied = _PREDICTION, 0  # the source and the end of the last long match

    def follow(self, new: str) -> None:
        """Takes the sequence's new tokens, and searches again if they left the match."""
        self.texts[_OWN] += new
        if self._source == _OWN:
            self._text = self.texts[_OWN]
        for token in new:
            if not self.length:
                break
            right = self._text.startswith(token, self._end)
            self._rates[self.length.bit_length()].add(right)
            if self.length >= _TRUSTED_MATCH:
                self._copied = self._source, self._end
            self.length = min(self.length + 1, _LONGEST_MATCH) if right else 0
            self._end += 1
        if new and (not self.length or self._end == len(self._text)):
            self._search()

    def chances(self) -> list[float]:
        lengths = range(self.length, self.length + LONGEST_DRAFT + 1)
        return [self._rates[length.bit_length()].value for length in lengths]

    def continuation(self, count: int) -> list[int]:
        following = self._text[self._end : self._end + count]
        # A match that runs into the sequence's own end is a loop.
        return [*map(ord, islice(cycle(following), count) if self._source == _OWN else following)]

    def _search(self) -> None:
        tail = self.texts[_OWN][-_LONGEST_MATCH:]
        self.length = 0
        for source, text in enumerate(self.texts):
            length = max(self.length + 1, _SHORTEST_IN_HISTORY if source == _HISTORY else 1)
            end = len(text) - 1  # some token must follow
            while length <= len(tail) and (start := text.rfind(tail[-length:], 0, end)) >= 0:
                end = start + length
                self.length, self._source, self._end = length, source, end
                length += 1
        if self.length:
            source, near = self._copied
            text = self.texts[source]
            stop = min(near + _RESUME_WITHIN, len(text) - 1)
            start = text.find(tail[-self.length :], max(near - self.length, 0), stop)
            if start >= 0 and (near or source == _PREDICTION):
                self._source, self._end = source, start + self.length
            self._text = self.texts[self._source]


def _spell(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
