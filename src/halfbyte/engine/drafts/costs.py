"""How much longer a step takes for more tokens, learnt from the steps themselves."""

from math import log2

_DOUBLINGS = 10
_NOISE = 0.04  # the variance of log2 of two steps' ratio
_DOUBT = 0.04  # that of a growth that has not been measured
_FORGETTING = 0.001  # each step, so that a growth that stops all drafts is tried again
_LARGEST_SURPRISE = 0.6  # a step that the system interrupted counts for no more


class StepCosts:
    """Models a step of 2**(k + 1) tokens as taking 2**growth[k] times as long as one of 2**k.

    A growth is 0 while memory bounds a step, and 1 once arithmetic does. A machine's speed drifts,
    so only consecutive steps are compared, by a Kalman filter.
    """

    def __init__(self, free_tokens: int) -> None:
        """Until it is measured, `free_tokens` tokens are taken to cost as much as the weights."""
        middles = (2 ** (k + 0.5) for k in range(_DOUBLINGS))
        self._expected = [tokens / (tokens + free_tokens) for tokens in middles]
        self._growth = list(self._expected)
        self._doubt = [_DOUBT] * _DOUBLINGS
        self._last = 0, 1, 0.0  # a step's sequences, tokens and seconds

    def growth(self, tokens: int) -> float:
        """Returns what one more token costs, as a share of the mean cost of these."""
        return self._growth[min(tokens.bit_length(), _DOUBLINGS) - 1]

    def ratios(self, tokens: int, more: int) -> list[float]:
        """Returns the cost of a step of 1 to `more` further tokens, over that of these alone."""
        ratios, ratio = [], 1.0
        for width in range(tokens, tokens + more):
            ratio *= (1 + 1 / width) ** self.growth(width)
            ratios.append(ratio)
        return ratios

    def seconds(self, tokens: int) -> float:
        """Estimates a step of this many tokens from the last one, or returns 0 before the first."""
        _, last_tokens, last_seconds = self._last
        spans = _spans(last_tokens, tokens)
        return float(last_seconds * 2 ** sum(span * self._growth[k] for k, span in spans))

    def observe(self, sequences: int, tokens: int, seconds: float) -> None:
        """Takes the time of a step that read no prompt."""
        last_sequences, last_tokens, last_seconds = self._last
        if sequences == last_sequences and tokens != last_tokens and min(seconds, last_seconds) > 0:
            surprise = log2(seconds / self.seconds(tokens))
            surprise = max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
            spans = _spans(last_tokens, tokens)
            variance = _NOISE + sum(span**2 * self._doubt[k] for k, span in spans)
            for k, span in spans:
                gain = span * self._doubt[k] / variance
                self._growth[k] = max(0.0, min(self._growth[k] + gain * surprise, 1.0))
                self._doubt[k] *= 1 - gain * span
        self._last = sequences, tokens, seconds
        for k in range(sequences.bit_length() - 1, min(sequences.bit_length() + 4, _DOUBLINGS)):
            self._growth[k] += (self._expected[k] - self._growth[k]) * _FORGETTING
            self._doubt[k] += (_DOUBT - self._doubt[k]) * _FORGETTING


def _spans(start: int, end: int) -> list[tuple[int, float]]:
    """Returns the doublings between two counts, each with the signed share of it that they span."""
    low, high = sorted((log2(start), log2(end)))
    sign = 1 if end > start else -1
    doublings = range(int(low), min(int(high) + 1, _DOUBLINGS))
    return [(k, sign * (min(high, k + 1) - max(low, k))) for k in doublings]
