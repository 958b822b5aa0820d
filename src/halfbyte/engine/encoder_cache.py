"""Which images the model holds features of, and which it works on next."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from halfbyte.engine.messages import EngineRequest
from halfbyte.engine.sequence import Sequence
from halfbyte.image import PlacedImage
from halfbyte.runtime.features import IDLE_FEATURE_ROWS
from halfbyte.runtime.memory import IMAGES_IN_USE
from halfbyte.runtime.protocol import Model


def with_salted_images(request: EngineRequest) -> EngineRequest:
    """Mixes a request's salt and adapter into its images' keys, so no other finds the features."""
    if not (request.images and request.scope):
        return request

    def salted(placed: PlacedImage) -> PlacedImage:
        key = hashlib.sha256(request.scope + placed.image.key).digest()
        return replace(placed, image=replace(placed.image, key=key, adapter=request.adapter))

    return replace(request, images=tuple(map(salted, request.images)))


class EncoderCache:
    """Has an image encoded when a running sequence has yet to compute some of its tokens.

    So one that the prefix cache covers is not encoded at all, and one that comes again after
    other text is found among the most recent.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._ready: OrderedDict[bytes, int] = OrderedDict()  # rows, least recently wanted first
        self._started: set[bytes] = set()
        self._turns: dict[int, None] = {}  # the groups that wait for an image, the next first

    def computable(self, sequence: Sequence) -> int:
        """Counts how many of its pending tokens come before the first image that is not ready."""
        if sequence.request.images and (placed := self._missing(sequence)):
            return max(0, placed.positions[0] - sequence.computed)
        return sequence.pending

    def next_waiting(self, running: Iterable[Sequence]) -> Sequence | None:
        """Returns the sequence to work for next. Groups take turns, a whole image each."""
        showing = [one for one in running if one.request.images]
        if not showing:
            self._turns.clear()
            return None
        missing = {one: placed for one in showing if (placed := self._missing(one))}
        first = {one.group: one for one in reversed(missing)}
        turns = [*self._turns, *(one.group for one in missing)]
        self._turns = dict.fromkeys(group for group in turns if group in first)
        for one, placed in missing.items():
            if placed.image.key in self._started:
                return one
        due = (next(_ahead_of(one), None) for one in showing)
        unread = {placed.image.key for placed in due if placed} & self._ready.keys()
        if not missing or len(unread) >= IMAGES_IN_USE:  # memory is planned for no more
            return None
        return first[next(iter(self._turns))]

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
            del self._turns[sequence.group]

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
