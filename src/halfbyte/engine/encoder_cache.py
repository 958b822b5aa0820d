"""Which images the model holds features of, and which it works on next."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from halfbyte.engine.sequence import Sequence
from halfbyte.image import PlacedImage
from halfbyte.runtime.features import IDLE_FEATURE_ROWS
from halfbyte.runtime.protocol import Model


class EncoderCache:
    """Has an image encoded when a running sequence has yet to compute some of its tokens.

    So one that the prefix cache covers is not encoded at all, and one that comes again after
    other text is found among the most recent.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._ready: OrderedDict[bytes, int] = OrderedDict()  # rows, least recently wanted first
        self._started: set[bytes] = set()

    def computable(self, sequence: Sequence) -> int:
        """Counts how many of its pending tokens come before the first image that is not ready."""
        if sequence.request.images and (placed := self._missing(sequence)):
            return max(0, placed.positions[0] - sequence.computed)
        return sequence.pending

    def first_waiting(self, running: Iterable[Sequence]) -> Sequence | None:
        return next((one for one in running if one.request.images and self._missing(one)), None)

    def advance(self, sequence: Sequence, computing: AbstractContextManager[object]) -> None:
        """Does a step's worth of work on the first image that the sequence waits for."""
        placed = self._missing(sequence)
        assert placed is not None
        key = placed.image.key
        if key not in self._started:
            self._model.open_image(placed.image)
            self._started.add(key)
        with computing:  # only this may be interrupted, or these sets could be left wrong
            complete = self._model.encode_image(key)
        if complete:
            self._ready[key] = len(placed.positions)
            self._started.remove(key)

    def evict(self, running: Iterable[Sequence]) -> None:
        """Closes what nobody waits for, but for the most recent that are complete."""
        if not (self._ready or self._started):
            return
        wanted = {placed.image.key for sequence in running for placed in _ahead_of(sequence)}
        for key in wanted & self._ready.keys():
            self._ready.move_to_end(key)
        unwanted = self._started - wanted
        self._started -= unwanted
        idle = [key for key in self._ready if key not in wanted]
        rows = sum(self._ready[key] for key in idle)
        for key in idle:
            if rows > IDLE_FEATURE_ROWS:
                rows -= self._ready.pop(key)
                unwanted.add(key)
        for key in unwanted:
            self._model.close_image(key)

    def _missing(self, sequence: Sequence) -> PlacedImage | None:
        return next((one for one in _ahead_of(sequence) if one.image.key not in self._ready), None)


def _ahead_of(sequence: Sequence) -> Iterator[PlacedImage]:
    return (one for one in sequence.request.images if one.positions[-1] >= sequence.computed)
