"""Records a forward pass once for each padded size, so that a step is one launch, not hundreds."""

import gc
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.check import disagreement, first_line
from halfbyte.backends.cuda.kernels import Kernels

logger = logging.getLogger(__name__)

_ABANDONED: list[torch.cuda.CUDAGraph] = []


class Graphs:
    """A CUDA graph for each shape of step. All share memory, so a result lasts until a replay.

    With other ranks, no replay is tried out: each rank must sum as often as the others, whether
    or not its own recording worked.
    """

    def __init__(self, kernels: Kernels, *, alone: bool) -> None:
        self._kernels = kernels
        self._alone = alone
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(kernels.card.device)  # type: ignore[no-untyped-call]
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._too_large: set[Hashable] = set()
        self._failed = False

    @staticmethod
    def exist_on(card: Card) -> bool:
        return not card.interpreted

    def run(self, shape: Hashable, step: Callable[[], Any]) -> Any:
        """Replays `step`, or runs and records it. All that varies must keep its address."""
        if shape in self._recorded:
            graph, output = self._recorded[shape]
            graph.replay()
            return output
        # Run first, since a recording computes nothing, and nothing may compile during one.
        result = step()
        if self._failed or shape in self._too_large or not self._kernels.recordable:
            return result
        if problem := self._record(shape, step, result):
            logger.warning("Running without CUDA graphs, which is slower: %s.", problem)
            self._failed = True
            self._recorded.clear()
        return result

    def _record(
        self, shape: Hashable, step: Callable[[], Any], expected: torch.Tensor
    ) -> str | None:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._kernels.card.device)
        # A graph's pool cannot use what longer steps have left, nor free it in mid-recording.
        self._kernels.card.release_memory()
        try:
            # Not `torch.cuda.graph`, which stays on its own stream if the recording fails.
            with torch.cuda.stream(self._stream), self._kernels.recording(), _no_collection():
                # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        except Exception as error:
            self._abandon(graph)
            if isinstance(error, torch.OutOfMemoryError):  # smaller steps may still fit
                if not self._too_large:
                    logger.warning("The largest steps run without CUDA graphs, for lack of memory.")
                self._too_large.add(shape)
                return None
            return f"recording a step failed ({first_line(error)})"
        if self._alone:
            graph.replay()
            if difference := disagreement(output, expected):
                return f"a replayed step {difference}"
        self._recorded[shape] = graph, output
        return None

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Drops a failed recording, which PyTorch 2.11's allocators go on pointing to."""
        _ABANDONED.append(graph)
        with suppress(AttributeError, RuntimeError):  # later releases have seen to it
            torch._C._cuda_endAllocateToPool(self._kernels.card.device.index, self._pool)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses garbage collection, which could free other graphs and so spoil a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
