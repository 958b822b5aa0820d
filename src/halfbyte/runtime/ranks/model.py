"""`Model` on several ranks; see the protocol for meanings."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.backends.protocol import Batch, Floats, Ints
from halfbyte.backends.sampling import Draw, Drawn, Sampled
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.image import Image, PlacedImage
from halfbyte.runtime.ranks.messages import Call, LoadedRank, ModelSource, Placement
from halfbyte.runtime.ranks.placement import describe
from halfbyte.runtime.ranks.processes import RankProcesses

_NO_IMAGE = Image(b"", np.empty(0, np.float32))


class ParallelModel:
    """Loads a model on new ranks. A thread calls `on_failure` if they end without `close`."""

    def __init__(
        self,
        source: ModelSource,
        placements: Sequence[Placement],
        on_failure: Callable[[HalfbyteError], None] | None,
    ) -> None:
        self._ranks, self._count = RankProcesses(placements), len(placements)
        self._ranks.on_failure = on_failure
        self._launches = itertools.count()
        self._finalizer = weakref.finalize(self, self._ranks.close)
        loads = [Call("load", (source, placement), answered=True) for placement in placements]
        try:
            loaded: list[LoadedRank] = self._ranks.call(loads)
        except BaseException:
            self.close()
            raise
        self.device = describe([rank.device for rank in loaded])
        _, self.adapter_vocab_sizes, self.overlaps, self.sees_images, self.memory, _ = loaded[0]
        self.vocab_size = self.adapter_vocab_sizes[0]
        self.same_bits = all(rank.same_bits for rank in loaded)

    def forward(self, batch: Batch, rows: Ints) -> None:
        """Returns at once. The hidden states stay on the first rank, which draws from them."""
        self._ranks.check()
        blank = replace(batch, token_ids=np.zeros_like(batch.token_ids), images=())
        self._call(Call("forward", (batch, rows)), Call("forward", (blank, rows)))

    def guess(self, batch: Batch) -> None:
        blank = replace(batch, token_ids=np.zeros_like(batch.token_ids))
        self._call(Call("guess", (batch,)), Call("guess", (blank,)))

    def read(self, hidden: None, rows: int) -> Floats:
        return np.asarray(self._ranks.call([Call("read", (rows,), answered=True)])[0])

    def draw(self, hidden: None, draws: Sequence[Draw]) -> Sampled:
        number = next(self._launches)
        self._ranks.call([Call("draw", (number, draws))])
        return _PendingDraws(self._ranks, number)

    def copy_blocks(self, pool: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._call(Call("copy_blocks", (pool, list(sources), list(targets))))

    def release(self, pool: int, blocks: Sequence[int]) -> None:
        self._call(Call("release", (pool, list(blocks))))

    def release_states(self, slots: Sequence[int]) -> None:
        self._call(Call("release_states", (list(slots),)))

    def load_adapter(self, name: str, number: int, source: str) -> None:
        try:
            sizes = self._call(Call("load_adapter", (name, number, source), answered=True))
        except HalfbyteError:  # perhaps of one rank alone
            self.unload_adapter(number)
            raise
        self.adapter_vocab_sizes[number] = sizes[0]

    def unload_adapter(self, number: int) -> None:
        self.adapter_vocab_sizes.pop(number, None)
        self._call(Call("unload_adapter", (number,)))

    def open_image(self, image: Image) -> None:
        self._ranks.call([Call("open_image", (image,))])

    def encode_image(self, key: bytes) -> bool:
        return bool(self._ranks.call([Call("encode_image", (key,), answered=True)])[0])

    def close_image(self, key: bytes) -> None:
        self._ranks.call([Call("close_image", (key,))])

    def logits(
        self, token_ids: Sequence[int], images: Sequence[PlacedImage] = (), adapter: int = 0
    ) -> Floats:
        if images and not self.sees_images:  # from the first rank, this would end them all
            raise RequestError(self.memory.vision_problem or "This model takes no images.")
        first = Call("logits", (list(token_ids), tuple(images), adapter), answered=True)
        places = tuple(replace(placed, image=_NO_IMAGE) for placed in images)
        [logits] = self._call(first, Call("logits", ([0] * len(token_ids), places, adapter, False)))
        return np.asarray(logits, np.float32)

    def measure_bandwidth(self) -> float:
        return float(sum(self._call(Call("measure_bandwidth", answered=True))))

    def close(self) -> None:
        self._finalizer()

    def _call(self, first: Call, others: Call | None = None) -> list[Any]:
        return self._ranks.call([first, *[others or first] * (self._count - 1)])


class _PendingDraws:
    def __init__(self, ranks: RankProcesses, number: int) -> None:
        self._ranks, self._number = ranks, number
        self._drawn: list[Drawn] | None = None

    def result(self) -> list[Drawn]:
        if self._drawn is None:
            [self._drawn] = self._ranks.call([Call("result", (self._number,), answered=True)])
        return self._drawn
