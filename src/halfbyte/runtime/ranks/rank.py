"""One rank's share of a model, and what can be asked of it.

An exception that leaves a method ends every rank, since the others may be waiting for this one's
part of a sum. What the first rank does alone cannot strand them, so there errors are returned.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from halfbyte.backends.protocol import Batch, Floats, Ints, Tensor
from halfbyte.backends.sampling import Draw, Drawn, Sampled
from halfbyte.backends.select import open_backend
from halfbyte.errors import CheckpointError, EngineError, HalfbyteError
from halfbyte.runtime.loader import build_runner
from halfbyte.runtime.planner import plan_model
from halfbyte.runtime.ranks.messages import LoadedRank, ModelSource, Placement
from halfbyte.runtime.ranks.plan import rank_plan
from halfbyte.runtime.runner import Runner
from halfbyte.runtime.weights import applicable_method

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KEPT_LAUNCHES = 4  # a result is asked for by the end of the next launch, or never


class Rank:
    """Answers the calls of a `ParallelModel`. A method that it lacks is its runner's."""

    _runner: Runner
    _hidden: Tensor | None  # of the latest forward pass

    def __init__(self, index: int, count: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        self._index, self._count, self._all_reduce = index, count, all_reduce
        self._launches: deque[tuple[int, Sampled | HalfbyteError]] = deque(maxlen=_KEPT_LAUNCHES)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_runner"), name)

    def load(self, source: ModelSource, placement: Placement) -> LoadedRank:
        plan = plan_model(source.settings, download=False)
        if plan.files != source.files:
            raise CheckpointError(f"{plan.name} changed while it was being loaded; try again.")
        plan = plan.with_mtp() if source.memory.mtp else plan
        options = replace(placement.options, all_reduce=self._all_reduce)
        ops = open_backend(placement.device, options)
        method = applicable_method(plan, source.settings.quantize)
        quantize = partial(ops.quantize, method=method) if method else None
        share = rank_plan(plan, self._index, self._count, quantize)
        runner = self._runner = build_runner(
            share, ops, method, source.memory, progress=self._index == 0
        )
        return LoadedRank(
            runner.device,
            runner.adapter_vocab_sizes,
            runner.overlaps,
            runner.sees_images,
            runner.memory,
            runner.same_bits,
        )

    def forward(self, batch: Batch, rows: Ints) -> None:
        if self._launches and isinstance(self._launches[-1][1], HalfbyteError):
            # Any stand-ins name draws that were never made; the engine will discard their rows too.
            batch = replace(batch, token_ids=np.maximum(batch.token_ids, 0))
        self._hidden = self._runner.forward(batch, rows)

    def guess(self, batch: Batch) -> None:
        self._hidden = self._runner.guess(batch)

    def read(self, rows: int) -> Floats:
        return self._runner.read(self._hidden, rows)

    def draw(self, launch: int, draws: Sequence[Draw]) -> None:
        self._launches.append((launch, _alone(lambda: self._runner.draw(self._hidden, draws))))

    def result(self, launch: int) -> list[Drawn] | HalfbyteError:
        sampled = dict(self._launches)[launch]
        return sampled if isinstance(sampled, HalfbyteError) else sampled.result()

    def load_adapter(self, name: str, number: int, source: str) -> int | HalfbyteError:
        """Returns the size of its vocabulary. Loading takes no sum, so a failure strands nobody."""
        failure = _alone(lambda: self._runner.load_adapter(name, number, source))
        return failure or self._runner.adapter_vocab_sizes[number]

    def encode_image(self, key: bytes) -> bool | HalfbyteError:
        return _alone(lambda: self._runner.encode_image(key))


def _alone(work: Callable[[], T]) -> T | HalfbyteError:
    try:
        return work()
    except HalfbyteError as error:
        return error
    except Exception as error:
        logger.exception("The first rank failed")
        return EngineError(f"The computation failed: {type(error).__name__}: {error}")
