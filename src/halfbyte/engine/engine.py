"""The loop's body: schedule, compute, and tell each request what came of it."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from halfbyte.backends.sampling import Drawn
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.encoder_cache import EncoderCache, with_salted_images
from halfbyte.engine.matcher import Compiler, Matcher
from halfbyte.engine.messages import Capacity, EngineRequest, Stats, StepFigures, Update
from halfbyte.engine.scheduler import Scheduler
from halfbyte.engine.search import Beam, Search
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.step import PendingStep, Work, pack
from halfbyte.errors import EngineError, HalfbyteError, RequestError
from halfbyte.runtime.protocol import Model

if TYPE_CHECKING:
    from llguidance import LLTokenizer

logger = logging.getLogger(__name__)

_SPARE_BLOCKS = 64  # kept for the next requests, rather than given back and faulted in again
_IDLE_WAIT_SECONDS = 0.005  # for a grammar or a mask, before the caller may bring other work
# A step waits for masks for this share of the model's time, and no longer than these seconds.
_MASK_WAIT_SHARE, _MASK_WAIT_SECONDS = 0.25, 0.05
_NO_CONTEXT = nullcontext()

Interruptible = AbstractContextManager[object]


class Engine:
    """Continuous batching over one runner. One thread at a time may call it.

    If the runner overlaps, a step is planned and launched while the one before it still runs,
    with stand-ins for the tokens that it will draw. A request that then stops has had one token
    computed in vain.
    """

    def __init__(
        self, runner: Model, grammar_tokenizer: Callable[[], "LLTokenizer"], max_cached_blocks: int
    ) -> None:
        """The tokenizer is made at the first grammar. With no cached blocks, none is shared."""
        self.runner, memory = runner, runner.memory
        self.capacity = Capacity(
            max_model_len=memory.max_model_len,
            vocab_size=runner.vocab_size,
            max_num_seqs=memory.step_sequences,
            max_num_batched_tokens=memory.step_tokens,
            cache_tokens=memory.cache_tokens,
            cache_bytes=memory.cache_bytes,
            device=runner.device,
            sees_images=runner.sees_images,
            vision_problem=memory.vision_problem,
        )
        self._pool = BlockPool(memory.blocks, max_cached_blocks)
        self._encoder_cache = EncoderCache(runner)
        self._scheduler = Scheduler(self._pool, memory, partial(_computable, self._encoder_cache))
        self._pending: deque[PendingStep] = deque()
        self._may_run_ahead = False
        self._compiler = Compiler(grammar_tokenizer)
        self._sequences: dict[int, Sequence] = {}
        self._last_added: Sequence | None = None  # since the last step
        self._compiling: dict[int, Matcher] = {}
        self._updates: list[Update] = []
        self._steps = self._prompt_tokens = self._generated_tokens = 0
        self._last_step: StepFigures | None = None
        self._forward_seconds = 0.0  # in this step

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._updates)

    def add(self, request: EngineRequest) -> None:
        """Queues a request. If it is refused, the next step's updates say so."""
        try:
            request, last = with_salted_images(request), self._last_added
            like = last if last and last.has_prompt_of(request) else None
            self._check(request, known_ids=like is not None)
            if request.beams is None:
                sequence = self._last_added = Sequence(request, like)
            else:
                search = Search(request, request.beams, self.runner.vocab_size, self.runner.memory)
                sequence = next(iter(search.living))
            if request.grammar is None:
                self._scheduler.waiting.append(sequence)
            else:
                sequence.matcher = self._compiler.matcher(request.grammar, request.cache_salt)
                self._compiling[request.id] = sequence.matcher
            self._sequences[request.id] = sequence
        except Exception as error:
            self._fail(request.id, error)

    def cancel(self, request_id: int) -> None:
        """Forgets a request and frees its blocks. One that has already ended is ignored."""
        if self._updates:
            self._updates = [update for update in self._updates if update.id != request_id]
        self._remove(request_id)

    def step(self, computing: Interruptible = _NO_CONTEXT) -> list[Update]:
        """Runs the model once. What fails ends the requests that it concerns, and no others.

        The model runs inside `computing`. A KeyboardInterrupt there loses nothing: the next step
        does the same work again.
        """
        started, self._forward_seconds = time.monotonic(), 0.0
        self._last_added = None
        if self._compiling:
            self._collect_grammars()
        # A commit may free blocks, and must find its sequences as its step left them.
        if not self._may_run_ahead or self._scheduler.must_preempt():
            self._commit(computing)
        self._wait_for_masks()
        runs = self._scheduler.schedule(committed=not self._pending)
        self._copy_blocks()
        work = []
        for sequence, count in runs:
            try:
                if not sequence.ended:
                    work.append(Work.of(sequence, count))
            except Exception as error:
                self._fail(sequence.request.id, error)
        if work := [item for item in work if not item.sequence.ended]:
            self._launch(work, computing)
            self._last_step = StepFigures(
                any(item.end - item.tokens < len(item.sequence.request.prompt) for item in work),
                len(work),
                sum(item.tokens for item in work),
                self._forward_seconds,
                time.monotonic() - started,
            )
        else:
            self._commit(computing)
        if not (self._encode_an_image(computing) or work or self._updates):
            self._idle()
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
            reserved_tokens=sum(
                len(one.request.prompt) + one.request.max_tokens for one in scheduler.running
            ),
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            prefix_queries=scheduler.prefix_queries,
            prefix_hits=scheduler.prefix_hits,
            preemptions=scheduler.preemptions,
            last_step=self._last_step,
        )

    def check(self) -> None:
        """Raises if any block is lost or counted twice. Takes time in proportion to the cache."""
        self._scheduler.check()

    def close(self) -> None:
        self.runner.close()

    def _check(self, request: EngineRequest, *, known_ids: bool) -> None:
        """Refuses the mistakes that would harm others: reading out of bounds, and never fitting."""
        prompt, capacity = request.prompt, self.capacity
        if not known_ids and (not prompt or min(prompt) < 0 or max(prompt) >= capacity.vocab_size):
            raise RequestError(f"A prompt must be one or more ids below {capacity.vocab_size}.")
        if (length := len(prompt) + request.max_tokens) > capacity.max_model_len:
            raise RequestError(f"{length} tokens exceed the context of {capacity.max_model_len}.")
        if request.images and not capacity.sees_images:
            raise RequestError(capacity.vision_problem or "This model takes text only.")
        if not all(one.positions and one.positions[-1] < len(prompt) for one in request.images):
            raise RequestError("An image's tokens must all be in the prompt.")

    def _collect_grammars(self) -> None:
        for request_id, matcher in list(self._compiling.items()):
            if not matcher.next.done():
                continue
            if error := matcher.next.exception():
                self._fail(request_id, error)
            else:
                del self._compiling[request_id]
                self._scheduler.waiting.append(self._sequences[request_id])

    def _wait_for_masks(self) -> None:
        """Waits briefly for ordinary masks, so that their sequences need not sit out the step."""
        masks = [matcher.next for matcher in self._running_matchers() if not matcher.slow]
        if masks and self._last_step:
            wait(masks, min(_MASK_WAIT_SHARE * self._last_step.forward_seconds, _MASK_WAIT_SECONDS))

    def _idle(self) -> None:
        """Waits for a grammar or a mask, or the caller's loop would spin."""
        matchers = [*self._compiling.values(), *self._running_matchers()]
        wait([matcher.next for matcher in matchers], _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def _running_matchers(self) -> list[Matcher]:
        return [one.matcher for one in self._scheduler.running if one.matcher]

    def _launch(self, work: list[Work], computing: Interruptible) -> None:
        """Starts a step and commits the one before, and this one too unless it runs ahead."""
        self._may_run_ahead = False  # stand-ins name the draws of the very last launch
        try:
            started = time.monotonic()
            with computing:
                batch, rows, draws = pack(work)
                hidden = self.runner.forward(batch, rows)
                step = PendingStep(work, self.runner.draw(hidden, draws))
                if not self.runner.overlaps:
                    step.sampled.result()
            self._forward_seconds += time.monotonic() - started
        except Exception as error:
            self._commit(computing)
            for item in (item for item in work if not item.sequence.ended):
                if len(work) == 1:
                    self._fail(item.sequence.request.id, error)
                else:  # each gives the same bits alone, so only the cause is lost
                    self._launch([item], computing)
                    self._commit(computing)
            return

        self._steps += 1
        self._pending.append(step)
        ahead = self.runner.overlaps and all(item.sequence.can_run_ahead for item in work)
        for item, own in step.parts():
            self._scheduler.advance(item.sequence, item.tokens)
            if ahead and item.draws:
                item.sequence.expect(own.start)
        self._commit(computing, leave=int(ahead))
        self._may_run_ahead = ahead

    def _commit(self, computing: Interruptible, leave: int = 0) -> None:
        """Waits for the pending steps but the last `leave`, and makes their results final."""
        while len(self._pending) > leave:
            try:
                started = time.monotonic()
                with computing:
                    results = self._pending[0].sampled.result()
                self._forward_seconds += time.monotonic() - started
            except Exception as error:
                self._abandon(error)
                return
            for item, draws in self._pending.popleft().parts():
                if not item.sequence.ended:
                    self._scheduler.commit(item.sequence, item.end)
                    self._accept(item, results[draws])

    def _abandon(self, error: Exception) -> None:
        """Fails the requests of the pending steps, whose blocks nobody else has seen."""
        touched = [item.sequence for step in self._pending for item in step.work]
        self._pending.clear()
        for sequence in touched:
            if not sequence.ended:
                self._fail(sequence.request.id, error)

    def _accept(self, work: Work, results: list[Drawn]) -> None:
        sequence = work.sequence
        try:
            if isinstance(sequence, Beam):
                update = self._continue_search(sequence, results)
            else:
                update = sequence.accept(results, work.end if work.complete else None)
        except Exception as error:
            self._fail(sequence.request.id, error)
            return
        if update is None:
            return
        self._updates.append(update)
        self._generated_tokens += update.drawn is not None
        self._generated_tokens += sum(len(found.token_ids) for found in update.hypotheses)
        if update.prefill:
            self._prompt_tokens += len(sequence.request.prompt)
        if update.finish:
            self._remove(update.id)

    def _continue_search(self, beam: Beam, results: list[Drawn]) -> Update | None:
        outcome = beam.search.answer(beam, *results) if results else []
        if isinstance(outcome, Update):
            return outcome
        if outcome:
            self._scheduler.branch(beam.search, outcome)
        return None

    def _copy_blocks(self) -> None:
        if copies := self._scheduler.take_copies():
            try:
                self.runner.copy_blocks(*zip(*copies.values(), strict=True))
            except Exception as error:
                for request_id in {beam.request.id for beam in copies}:
                    self._fail(request_id, error)

    def _encode_an_image(self, computing: Interruptible) -> bool:
        """Does a step's worth of work on an image, and says whether there was any."""
        self._encoder_cache.evict(self._scheduler.running)
        if sequence := self._encoder_cache.next_waiting(self._scheduler.running):
            try:
                self._encoder_cache.advance(sequence, computing)
            except Exception as error:
                self._fail(sequence.request.id, error)
        return sequence is not None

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
        if not self._compiling.pop(request_id, None):
            self._scheduler.remove(sequence)
        if sequence.matcher:
            sequence.matcher.close()
        sequence.ended = True
        if isinstance(sequence, Beam):
            sequence.search.end()
        if sequence.request.images:
            self._encoder_cache.evict(self._scheduler.running)
        if surplus := self._pool.take_surplus(_SPARE_BLOCKS):
            self.runner.release(surplus)
        if not self._sequences and self._pool.held:
            logger.error("%d cache blocks have leaked; please report this", self._pool.held)


def _computable(encoder_cache: EncoderCache, sequence: Sequence) -> int:
    """Counts the pending tokens that wait for neither an image nor, if it is the last, a mask."""
    count = encoder_cache.computable(sequence)
    return count - 1 if sequence.awaits_mask and 0 < count == sequence.pending else count
