"""The loop's body: schedule, compute, and tell each request what came of it."""

import logging
from array import array
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import Batch
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.grammar import Compiler, Matcher
from halfbyte.engine.messages import Capacity, Request, Stats, Update
from halfbyte.engine.scheduler import Scheduler
from halfbyte.engine.sequence import Sequence
from halfbyte.errors import EngineError, HalfbyteError, RequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from halfbyte.models.protocol import Model

logger = logging.getLogger(__name__)

_SPARE_BLOCKS = 64  # kept for the next requests, rather than given back and faulted in again
_GRAMMAR_WAIT_SECONDS = 0.005
_UNGUARDED = nullcontext()


class _Work(NamedTuple):
    sequence: Sequence
    length: int
    positions: list[int]
    draws: list[Draw]


class Engine:
    """Continuous batching over one runner. One thread at a time may call it."""

    def __init__(
        self,
        runner: "Model",
        grammar_tokenizer: Callable[[], "LLTokenizer"],
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        max_cached_blocks: int,
    ) -> None:
        """The tokenizer is made at the first grammar. With no cached blocks, none is shared."""
        self.runner = runner
        self.capacity = Capacity(
            max_model_len=runner.memory.max_model_len,
            vocab_size=runner.vocab_size,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            cache_tokens=runner.memory.cache_tokens,
            cache_bytes=runner.memory.cache_bytes,
            device=runner.device,
        )
        self._pool = BlockPool(runner.memory.blocks, max_cached_blocks)
        self._scheduler = Scheduler(self._pool, max_num_seqs, max_num_batched_tokens)
        self._compiler = Compiler(grammar_tokenizer)
        self._sequences: dict[int, Sequence] = {}
        self._compiling: dict[int, Future[Matcher]] = {}
        self._updates: list[Update] = []
        self._steps = self._prompt_tokens = self._generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._updates)

    def add(self, request: Request) -> None:
        """Queues a request. If it is refused, the next step's updates say so."""
        try:
            self._check(request)
            sequence = Sequence(request)
            if request.grammar is None:
                self._scheduler.waiting.append(sequence)
            else:
                self._compiling[request.id] = self._compiler.submit(request.grammar)
            self._sequences[request.id] = sequence
        except Exception as error:
            self._fail(request.id, error)

    def cancel(self, request_id: int) -> None:
        """Forgets a request and frees its blocks. One that has already ended is ignored."""
        if self._updates:
            self._updates = [update for update in self._updates if update.id != request_id]
        self._remove(request_id)

    def step(self, computing: AbstractContextManager[object] = _UNGUARDED) -> list[Update]:
        """Runs the model once. What fails ends the requests that it concerns, and no others.

        The model runs inside `computing`. A KeyboardInterrupt there loses nothing: the next step
        does the same work again.
        """
        if self._compiling:
            self._collect_grammars()
        work = []
        for sequence, length in self._scheduler.schedule():
            try:
                work.append(_Work(sequence, length, *sequence.draws(length)))
            except Exception as error:
                self._fail(sequence.request.id, error)
        if work:
            self._run(work, computing)
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._compiling),
            blocks_used=self._pool.held,
            blocks_cached=self._pool.cached,
            blocks_total=self._pool.total,
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            prefix_queries=scheduler.prefix_queries,
            prefix_hits=scheduler.prefix_hits,
            preemptions=scheduler.preemptions,
        )

    def check(self) -> None:
        """Raises if any block is lost or counted twice. Takes time in proportion to the cache."""
        self._scheduler.check()

    def close(self) -> None:
        self._compiler.close()
        self.runner.close()

    def _check(self, request: Request) -> None:
        """The two mistakes that would harm others: reading past the weights, and never fitting."""
        prompt, capacity = request.prompt, self.capacity
        if not prompt or min(prompt) < 0 or max(prompt) >= capacity.vocab_size:
            raise RequestError(f"A prompt must be one or more ids below {capacity.vocab_size}.")
        if (length := len(prompt) + request.max_tokens) > capacity.max_model_len:
            raise RequestError(f"{length} tokens exceed the context of {capacity.max_model_len}.")

    def _collect_grammars(self) -> None:
        if len(self._compiling) == len(self._sequences):  # or the caller's loop would spin
            wait(self._compiling.values(), _GRAMMAR_WAIT_SECONDS, FIRST_COMPLETED)
        for request_id, future in list(self._compiling.items()):
            if not future.done():
                break  # they finish in order
            if error := future.exception():
                self._fail(request_id, error)
            else:
                del self._compiling[request_id]
                self._sequences[request_id].grammar = future.result()
                self._scheduler.waiting.append(self._sequences[request_id])

    def _run(self, work: list[_Work], computing: AbstractContextManager[object]) -> None:
        draws = [draw for item in work for draw in item.draws]
        try:
            with computing:
                results = list(self.runner.launch(*_pack(work), draws).result())
        except Exception as error:
            if len(work) == 1:
                self._fail(work[0].sequence.request.id, error)
            else:
                for item in work:  # each gives the same bits alone, so only the cause is lost
                    self._run([item], computing)
            return
        self._steps += 1
        start = 0
        for item in work:
            end = start + len(item.draws)
            self._accept(item.sequence, item.length, results[start:end])
            start = end

    def _accept(self, sequence: Sequence, length: int, results: list[Drawn]) -> None:
        self._scheduler.advance(sequence, length)
        try:
            update = sequence.accept(results)
        except Exception as error:
            self._fail(sequence.request.id, error)
            return
        if update is None:
            return
        self._updates.append(update)
        self._generated_tokens += update.drawn is not None
        if update.prefill:
            self._prompt_tokens += len(sequence.request.prompt)
        if update.finish:
            self._remove(update.id)

    def _fail(self, request_id: int, error: BaseException) -> None:
        # A new error, since the old one's traceback holds tensors and may not pickle.
        if isinstance(error, HalfbyteError):
            reported = type(error)(str(error))
        else:
            logger.error("Request %d failed", request_id, exc_info=error)
            reported = EngineError(f"The computation failed: {type(error).__name__}: {error}")
        self._remove(request_id)
        self._updates.append(Update(request_id, finish="error", error=reported))

    def _remove(self, request_id: int) -> None:
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if future := self._compiling.pop(request_id, None):
            future.cancel()
        else:
            self._scheduler.remove(sequence)
        if surplus := self._pool.take_surplus(_SPARE_BLOCKS):
            self.runner.release(surplus)
        if not self._sequences and self._pool.held:
            logger.error("%d cache blocks have leaked; please report this", self._pool.held)


def _pack(work: list[_Work]) -> tuple[Batch, NDArray[np.int32]]:
    """The runs end to end, and the rows of that batch whose logits are wanted."""
    token_ids, positions, starts, tables, rows = (array("i") for _ in range(5))
    width = max(len(item.sequence.blocks) for item in work)
    for sequence, length, wanted, _ in work:
        first = sequence.computed
        offset = len(token_ids) - first
        rows.extend([offset + position for position in wanted])
        starts.append(len(token_ids))
        token_ids += sequence.tokens[first : first + length]
        positions.extend(range(first, first + length))
        tables += sequence.blocks
        tables.frombytes(bytes(tables.itemsize * (width - len(sequence.blocks))))
    starts.append(len(token_ids))
    batch = Batch(
        np.frombuffer(token_ids, np.int32),
        np.frombuffer(positions, np.int32),
        np.frombuffer(starts, np.int32),
        np.frombuffer(tables, np.int32).reshape(len(work), width),
    )
    return batch, np.array(rows, np.int32)
