"""The loop's body: schedule, compute, and tell each request what came of it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from halfbyte.backends.sampling import Drawn, Sampled
from halfbyte.engine.caches import Caches
from halfbyte.engine.drafts.drafter import LONGEST_DRAFT, Drafts, Interruptible
from halfbyte.engine.drafts.mtp import MtpHead
from halfbyte.engine.drafts.speculator import Speculator
from halfbyte.engine.draws import draws_for, drop_late_masks, sort_results
from halfbyte.engine.encoder_cache import EncoderCache, with_salted_images
from halfbyte.engine.matcher import Compiler, Matcher
from halfbyte.engine.messages import Capacity, EngineRequest, Stats, StepFigures, Update
from halfbyte.engine.scheduler import Run, Scheduler
from halfbyte.engine.search import Beam, Search
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.step import Work, pack
from halfbyte.errors import EngineError, HalfbyteError, RequestError
from halfbyte.runtime.protocol import Model

if TYPE_CHECKING:
    from llguidance import LLTokenizer

logger = logging.getLogger(__name__)

_IDLE_WAIT_SECONDS = 0.005  # for a grammar or a mask, before the caller may bring other work
# A step waits for masks for this share of the model's time, and no longer than these seconds.
_MASK_WAIT_SHARE, _MASK_WAIT_SECONDS = 0.25, 0.05
_HIDDEN_WAIT_SECONDS = 0.002  # it may always wait this long while a GPU is at work
_NO_CONTEXT = nullcontext()


class Engine:
    """Continuous batching over one runner. One thread at a time may call it.

    If the runner overlaps, a step's forward pass is launched while the step before still runs, with
    stand-ins for the tokens that it will draw. Only the draws wait for those tokens, which
    penalties, bans and grammars read. A request that then stops has had one token computed in vain.

    A step may also compute a draft after a sequence's last token, and draw after each of its
    tokens. A draw counts only if the draft equals all that was drawn before it, so the output is
    what it would be with no draft.
    """

    def __init__(
        self,
        runner: Model,
        grammar_tokenizer: Callable[[], "LLTokenizer"],
        max_cached_blocks: int,
        speculator: Speculator | None = None,
    ) -> None:
        """The tokenizer is made at the first grammar. With no cached blocks, none is shared."""
        self.runner, memory = runner, runner.memory
        self.speculator = speculator  # it may be replaced while the engine is not busy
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
        self._caches = Caches(memory, max_cached_blocks)
        if speculator and memory.mtp:
            speculator.add_head(MtpHead(runner, self._caches))
        self._encoder_cache = EncoderCache(runner)
        self._scheduler = Scheduler(self._caches, memory, partial(_computable, self._encoder_cache))
        self._pending: tuple[Work, Sampled] | None = None  # launched, and not yet committed
        self._pending_since = 0.0  # or since the step before it ended, if that was later
        self._may_run_ahead = False
        self._compilers = {0: Compiler(grammar_tokenizer)}  # by adapter
        self._removed_adapters: set[int] = set()  # but still loaded
        self._sequences: dict[int, Sequence] = {}
        self._last_added: Sequence | None = None  # since the last step
        self._compiling: dict[int, Matcher] = {}
        self._updates: list[Update] = []
        self._steps = self._prompt_tokens = self._generated_tokens = 0
        self._drafts = self._drafted = 0
        self._accepted = [0] * LONGEST_DRAFT
        self._last_step: StepFigures | None = None
        self._forward_seconds = 0.0  # in this step

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._updates or self._removed_adapters)

    def add_adapter(self, number: int, grammar_tokenizer: Callable[[], "LLTokenizer"]) -> None:
        """Takes requests for an adapter that the runner has loaded."""
        self._compilers[number] = Compiler(grammar_tokenizer)

    def load_adapter(self, name: str, number: int, source: str) -> None:
        """Has the runner load an adapter between two steps, or raises `CheckpointError`."""
        self._commit(_NO_CONTEXT)
        self.runner.load_adapter(name, number, source)

    def remove_adapter(self, number: int) -> None:
        """Takes no more requests for an adapter, which is freed once its last one has ended."""
        del self._compilers[number]
        self._removed_adapters.add(number)

    def add(self, request: EngineRequest) -> None:
        """Queues a request. If it is refused, the next step's updates say so."""
        try:
            request, last = with_salted_images(request), self._last_added
            like = last if last and last.has_prompt_of(request) else None
            self._check(request, known_ids=like is not None)
            if request.beams is None:
                sequence = self._last_added = Sequence(request, like)
            else:
                search = Search(
                    request, request.beams, self._vocab_size(request), self.runner.memory
                )
                sequence = next(iter(search.living))
            sequence.long_rope = self.runner.memory.needs_long_rope(len(request.prompt))
            if request.grammar is None:
                self._scheduler.waiting.append(sequence)
            else:
                compiler = self._compilers[request.adapter]
                sequence.matcher = compiler.matcher(request.grammar, request.cache_salt)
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
        runs = self._scheduler.schedule(committed=self._pending is None)
        if (
            len(self.runner.adapter_vocab_sizes) > 1
        ):  # so that adapters with heads of their own take few turns
            runs.sort(key=lambda run: run[0].request.adapter)
        if not (runs := self._copy_blocks(runs)):
            self._commit(computing)
        elif launched := self._launch(runs, self._draft(runs, computing), computing):
            reads_prompts, tokens = launched
            seconds = self._forward_seconds, time.monotonic() - started
            self._last_step = StepFigures(reads_prompts, len(runs), tokens, *seconds)
        if not (self._encode_an_image(computing) or runs or self._updates):
            self._idle()
        if self._removed_adapters:
            self._free_adapters(computing)
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._compiling),
            blocks_used=self._caches.pool.held,
            blocks_cached=self._caches.pool.cached,
            blocks_total=self._caches.pool.total,
            reserved_tokens=sum(
                len(one.request.prompt) + one.request.max_tokens for one in scheduler.running
            ),
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            prefix_queries=scheduler.prefix_queries,
            prefix_hits=scheduler.prefix_hits,
            preemptions=scheduler.preemptions,
            drafts=self._drafts,
            drafted=self._drafted,
            accepted=tuple(self._accepted),
            last_step=self._last_step,
        )

    def check(self) -> None:
        """Raises if any block is lost or counted twice. Takes time in proportion to the cache."""
        self._caches.check(self._scheduler.running)

    def close(self) -> None:
        self.runner.close()

    def _check(self, request: EngineRequest, *, known_ids: bool) -> None:
        """Refuses the mistakes that would harm others: reading out of bounds, and never fitting."""
        prompt, capacity = request.prompt, self.capacity
        if request.adapter not in self._compilers:
            raise RequestError("The request's adapter has just been unloaded; choose another.")
        vocab_size = self._vocab_size(request)
        if not known_ids and (not prompt or min(prompt) < 0 or max(prompt) >= vocab_size):
            raise RequestError(f"A prompt must be one or more ids below {vocab_size}.")
        if (length := len(prompt) + request.max_tokens) > capacity.max_model_len:
            raise RequestError(f"{length} tokens exceed the context of {capacity.max_model_len}.")
        if request.images and not capacity.sees_images:
            raise RequestError(capacity.vision_problem or "This model takes text only.")
        if not all(one.positions and one.positions[-1] < len(prompt) for one in request.images):
            raise RequestError("An image's tokens must all be in the prompt.")
        most = self.runner.memory.whole_image_tokens
        if most and any(len(one.positions) > most for one in request.images):
            raise RequestError(f"An image may have at most {most} tokens.")

    def _free_adapters(self, computing: Interruptible) -> None:
        in_use = {sequence.request.adapter for sequence in self._sequences.values()}
        for number in self._removed_adapters - in_use:
            self._commit(computing)
            self.runner.unload_adapter(number)
            self._removed_adapters.remove(number)

    def _vocab_size(self, request: EngineRequest) -> int:
        return self.runner.adapter_vocab_sizes[request.adapter]

    def _collect_grammars(self) -> None:
        for request_id, matcher in list(self._compiling.items()):
            if not matcher.next.done():
                continue
            if error := matcher.next.exception():
                self._fail(request_id, error)
            else:
                del self._compiling[request_id]
                self._scheduler.waiting.append(self._sequences[request_id])

    def _idle(self) -> None:
        """Waits for a grammar or a mask, or the caller's loop would spin."""
        running = (one.matcher for one in self._scheduler.running if one.matcher)
        masks = [matcher.next for matcher in (*self._compiling.values(), *running)]
        wait(masks, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def _draft(self, runs: list[Run], computing: Interruptible) -> Drafts:
        """Returns the step's drafts. One that reads a prompt fills the processor without them."""
        if self.speculator is None or not self.speculator.has_room_beside(len(runs)):
            return {}
        if any(one.pending > 1 or one.computed < one.prompt_length for one, _ in runs):
            return {}
        sequences, budget = [one for one, _ in runs], self.capacity.max_num_batched_tokens
        return self.speculator.plan(
            sequences, budget - len(runs), self._scheduler.reserve, computing
        )

    def _launch(
        self, runs: list[Run], drafts: Drafts, computing: Interruptible
    ) -> tuple[bool, int] | None:
        """Starts a step and commits the one before, and this one too unless it runs ahead.

        Returns whether it reads a prompt and how many tokens it has, unless it failed.
        """
        self._may_run_ahead = False  # stand-ins name the draws of the very last launch
        try:
            started = since = time.monotonic()
            work, batch, rows = pack(runs, drafts, self._caches)
            with computing:
                hidden = self.runner.forward(batch, rows)
                if work.pooling:
                    states = self.runner.read(hidden, len(rows))
                    work.states.update({one: states[own] for one, own in work.pooling.items()})
            self._forward_seconds += time.monotonic() - started
            if self._pending:
                self._commit(computing)
                since = time.monotonic()
            drop_late_masks(work, self._mask_wait_seconds())
            draws = draws_for(work, self._fail)
            started = time.monotonic()
            with computing:
                sampled = self.runner.draw(hidden, draws)
                if not self.runner.overlaps:
                    sampled.result()
            self._forward_seconds += time.monotonic() - started
        except Exception as error:
            self._launch_singly(runs, bool(drafts), computing, error)
            return None

        self._steps += 1
        self._pending, self._pending_since = (work, sampled), since
        self._scheduler.advance(work.ends)
        if self.runner.overlaps and self._can_run_ahead(work):
            for draw, sequence in enumerate(work.drawing):
                if sequence.computed == len(sequence.tokens) < sequence.longest - 1:
                    sequence.tokens.append(~draw)  # a stand-in, unless it is the last token
            self._may_run_ahead = True
        else:
            self._commit(computing)
        return bool(work.reading), len(batch.token_ids)

    def _can_run_ahead(self, work: Work) -> bool:
        waits = self.speculator and self.speculator.waits_for(len(work.ends))
        return not (work.drafts or waits or Beam in map(type, work.drawing))

    def _launch_singly(
        self, runs: list[Run], drafted: bool, computing: Interruptible, error: Exception
    ) -> None:
        """Finds which runs a step's error belongs to. The others give the same bits alone."""
        self._commit(computing)
        for run in (run for run in runs if not run[0].ended):
            if len(runs) == 1 and not drafted:
                self._fail(run[0].request.id, error)
            else:
                self._launch([run], {}, computing)
                self._commit(computing)

    def _mask_wait_seconds(self) -> float:
        share = _MASK_WAIT_SHARE * self._last_step.forward_seconds if self._last_step else 0
        return max(min(share, _MASK_WAIT_SECONDS), _HIDDEN_WAIT_SECONDS * self.runner.overlaps)

    def _commit(self, computing: Interruptible) -> None:
        """Waits for the pending step, if there is one, and makes its results final."""
        if self._pending is None:
            return
        work, sampled = self._pending
        try:
            started = time.monotonic()
            with computing:
                results = sampled.result()
            self._forward_seconds += time.monotonic() - started
        except Exception as error:  # nobody else has seen the blocks that it wrote
            self._pending = None
            for sequence in (one for one in work.ends if not one.ended):
                self._fail(sequence.request.id, error)
            return
        self._pending = None
        self._caches.commit(work.ends)
        if self.speculator and not work.reading and 0 < len(work.drawing) == len(work.ends):
            streams, drafted = len(work.drawing), sum(map(len, work.drafts.values()))
            seconds = time.monotonic() - self._pending_since
            self.speculator.costs.observe(streams, streams + drafted, seconds)
        self._accept(work, results)

    def _accept(self, work: Work, results: list[Drawn]) -> None:
        checks, scores = sort_results(work, results)
        for sequence, own in scores.items():
            try:
                if not sequence.ended:
                    sequence.add_scores(own)
            except Exception as error:
                self._fail(sequence.request.id, error)
        for sequence, states in work.states.items():
            try:
                if not sequence.ended and (pooled := sequence.add_states(states)):
                    self._report(sequence, pooled)
            except Exception as error:
                self._fail(sequence.request.id, error)
        for sequence, drawn in zip(work.drawing, results, strict=False):
            if sequence.ended or (end := work.ends.get(sequence)) is None:
                continue
            try:
                if checks and sequence in checks:
                    self._accept_draft(sequence, work.drafts[sequence], [drawn, *checks[sequence]])
                elif sequence.request.beams is None:
                    self._report(sequence, sequence.accept(drawn, end))
                elif update := self._continue_search(sequence, drawn):
                    self._report(sequence, update)
            except Exception as error:
                self._fail(sequence.request.id, error)

    def _accept_draft(self, sequence: Sequence, draft: list[int], results: list[Drawn]) -> None:
        """Commits the drawn tokens, of which the last is the first that differs from the draft."""
        self._drafts += 1
        self._drafted += len(draft)
        for index, drawn in enumerate(results):
            if index:
                sequence.computed += 1
                self._caches.commit({sequence: sequence.computed})
            right = draft[index : index + 1] == [drawn.token]
            update = sequence.accept(drawn, sequence.computed)
            if right:
                self._accepted[index] += 1
            self._report(
                sequence, update._replace(drafted=0 if index else len(draft), accepted=right)
            )
            if update.finish or not right:
                return

    def _report(self, sequence: Sequence, update: Update) -> None:
        self._updates.append(update)
        self._generated_tokens += update.drawn is not None
        if update.prefill:
            self._prompt_tokens += len(sequence.request.prompt)
        if update.finish:
            self._generated_tokens += sum(len(found.token_ids) for found in update.hypotheses)
            self._remove(update.id)

    def _continue_search(self, beam: Sequence, drawn: Drawn) -> Update | None:
        assert isinstance(beam, Beam)
        outcome = beam.search.answer(beam, drawn)
        if isinstance(outcome, Update):
            return outcome
        if outcome:
            self._scheduler.branch(beam.search, outcome)
        return None

    def _copy_blocks(self, runs: list[Run]) -> list[Run]:
        """Gives beams their own last blocks, and returns the runs for which that worked."""
        for group in self._caches.groups:
            if copies := group.copies:
                group.copies = {}
                try:
                    sources, targets = zip(*copies.values(), strict=True)
                    self.runner.copy_blocks(group.index, sources, targets)
                except Exception as error:
                    for request_id in {beam.request.id for beam in copies}:
                        self._fail(request_id, error)
                    runs = [run for run in runs if not run[0].ended]
        return runs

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
        if self.speculator:
            self.speculator.forget(sequence)
        if isinstance(sequence, Beam):
            sequence.search.end()
        if sequence.request.images:
            self._encoder_cache.evict(self._scheduler.running)
        for group in self._caches.groups:
            if surplus := group.pool.take_surplus():
                self.runner.release(group.index, surplus)
        if (states := self._caches.states) and (surplus := states.pool.take_surplus()):
            self.runner.release_states(surplus)
        if not self._sequences and (held := self._caches.held):
            logger.error("%d cache blocks have leaked; please report this", held)


def _computable(encoder_cache: EncoderCache, sequence: Sequence) -> int:
    """Counts the pending tokens that wait for neither an image nor, if it is the last, a mask."""
    count = encoder_cache.computable(sequence)
    return count - 1 if sequence.awaits_mask and 0 < count == sequence.pending else count
