"""One rank's share of a model, and what can be asked of it.

An exception that leaves a method ends every rank, since the others may be waiting for this one's
part of a sum. What the first rank does alone cannot strand them, so there errors are returned.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import Batch, Tensor
from halfbyte.backends.sampling import Draw, Drawn, Sampled
from halfbyte.backends.select import open_backend
from halfbyte.errors import CheckpointError, EngineError, HalfbyteError
from halfbyte.image import Image, PlacedImage
from halfbyte.runtime.loader import build_runner
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.runtime.ranks.messages import LoadedRank, ModelSource, Placement
from halfbyte.runtime.ranks.plan import rank_plan
from halfbyte.runtime.runner import Runner
from halfbyte.runtime.weights import applicable_method

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KEPT_LAUNCHES = 4  # a result is asked for by the end of the next launch, or never


class Rank:
    _runner: Runner
    _hidden: Tensor | None  # of the latest forward pass

    def __init__(self, index: int, count: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        self._index, self._count, self._all_reduce = index, count, all_reduce
        self._launches: deque[tuple[int, Sampled | HalfbyteError]] = deque(maxlen=_KEPT_LAUNCHES)

    def load(self, source: ModelSource, placement: Placement) -> LoadedRank:
        plan = plan_checkpoint(
            source.model, revision=source.revision, adapter=source.adapter, download=False
        )
        if plan.files != source.files:
            raise CheckpointError(f"{plan.name} changed while it was being loaded; try again.")
        ops = open_backend(
            placement.device, replace(placement.options, all_reduce=self._all_reduce)
        )
        method = applicable_method(plan, source.quantize)
        quantize = partial(ops.quantize, method=method) if method else None
        share = rank_plan(plan, self._index, self._count, quantize)
        runner = self._runner = build_runner(
            share, ops, method, source.memory, progress=self._index == 0
        )
        return LoadedRank(runner.device, runner.overlaps, runner.sees_images, runner.memory)

    def forward(self, batch: Batch, rows: NDArray[np.int32]) -> None:
        if self._launches and isinstance(self._launches[-1][1], HalfbyteError):
            # Any stand-ins name draws that were never made; the engine will discard this step too.
            batch = replace(batch, token_ids=np.maximum(batch.token_ids, 0))
        self._hidden = self._runner.forward(batch, rows)

    def draw(self, launch: int, draws: Sequence[Draw]) -> None:
        self._launches.append((launch, _alone(lambda: self._runner.draw(self._hidden, draws))))

    def result(self, launch: int) -> list[Drawn] | HalfbyteError:
        sampled = dict(self._launches)[launch]
        return sampled if isinstance(sampled, HalfbyteError) else sampled.result()

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._runner.copy_blocks(sources, targets)

    def release(self, blocks: Sequence[int]) -> None:
        self._runner.release(blocks)

    def open_image(self, image: Image) -> None:
        self._runner.open_image(image)

    def encode_image(self, key: bytes) -> bool | HalfbyteError:
        return _alone(lambda: self._runner.encode_image(key))

    def close_image(self, key: bytes) -> None:
        self._runner.close_image(key)

    def logits(
        self, token_ids: Sequence[int], images: Sequence[PlacedImage]
    ) -> NDArray[np.float32]:
        return self._runner.logits(token_ids, images)

    def measure_bandwidth(self) -> float:
        return self._runner.measure_bandwidth()


def _alone(work: Callable[[], T]) -> T | HalfbyteError:
    try:
        return work()
    except HalfbyteError as error:
        return error
    except Exception as error:
        logger.exception("The first rank failed")
        return EngineError(f"The computation failed: {type(error).__name__}: {error}")
