"""Decides which tokens each step computes. There are no phases, only tokens left to compute."""

from array import array
from collections import Counter
from collections.abc import Callable

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.engine.block_tables import BlockTables
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.search import Beam, Continuation, Search, search_of
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.waiting import WaitingQueue
from halfbyte.runtime.memory import MemoryPlan

Run = tuple[Sequence, int]
"""A sequence, and how many of its pending tokens to compute."""

_PASSED = -1
_PATIENCE_STEPS = 32  # a shorter wait is not worth the work that overtaking may waste


class Scheduler:
    """Shares out places, blocks and each step's budget of tokens among groups of sequences.

    A sequence is admitted when all its tokens fit in the cache, or with a sliding window, as many
    as it will hold at once. The group that holds the fewest places goes first, and may preempt one
    that holds twice as many. If it must wait long all the same, smaller ones overtake it, and it
    may preempt those too. When blocks run out, the youngest of the largest group is preempted.

    A preempted sequence gives up its blocks and is later recomputed. Any fits by itself, and none
    gives way to a younger one while it is its group's oldest, so every request ends. The beams of
    a search are admitted, aged and preempted together.
    """

    def __init__(
        self, pool: BlockPool, memory: MemoryPlan, computable: Callable[[Sequence], int]
    ) -> None:
        """`computable` says how many pending tokens are ready, of a sequence that `may_wait`."""
        self.pool = pool
        self.tables = BlockTables(memory)
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0
        self._memory = memory
        self._token_budget = memory.step_tokens
        self._window = memory.window
        self._computable = computable
        self._steps = 0
        self._owes_a_place = False  # a newcomer waits for the pending step, to preempt
        self._copies: dict[Sequence, tuple[int, int]] = {}

    def schedule(self, *, committed: bool) -> list[Run]:
        """Returns the next step's work. Nothing counts as computed until `advance` says so.

        `committed` says that no step is pending, which it must if `must_preempt` is true.
        """
        self._steps += 1
        while outgrown := self._outgrown():
            outgrown.long_rope = True
            self._preempt([outgrown])
        self._grow()
        self._owes_a_place = False
        if self.waiting:
            self._admit(may_preempt=committed)
        runs: list[Run] = []
        reading: dict[Sequence, int] = {}
        for one in self.running:
            count = self._computable(one) if one.may_wait else len(one.tokens) - one.computed
            if count == 1:
                runs.append((one, 1))
            elif count:
                reading[one] = count
        if reading:
            runs += _divide(self._token_budget - len(runs), reading)
        return runs

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Makes room for a draft, and says for how much of it. Nobody is preempted for one."""
        blocks, length = sequence.blocks, len(sequence.tokens)
        if self._memory.short_context and not sequence.long_rope:
            count = min(count, self._memory.short_context - length)
        if len(blocks) * BLOCK_TOKENS < length + count and self.pool.available > len(self.running):
            blocks.append(self.pool.allocate())  # no draft is longer than a block
            self.tables.update(sequence)
        return min(count, len(blocks) * BLOCK_TOKENS - length)

    def take_copies(self) -> dict[Sequence, tuple[int, int]]:
        """Blocks to copy, from and to, before the step that was just scheduled."""
        copies, self._copies = self._copies, {}
        return copies

    def must_preempt(self) -> bool:
        """Says whether the next `schedule` will preempt: for a newcomer, blocks or LongRoPE."""
        if self._owes_a_place or self._outgrown():
            return True
        if not self._window and self.pool.available >= len(self.running):  # each takes one at most
            return False
        wanted = (self._reach(one, one.computed) - len(one.blocks) for one in self._growing())
        return sum(max(count, 0) for count in wanted) > self.pool.available

    def advance(self, ends: dict[Sequence, int]) -> None:
        """Counts launched runs as computed, so that the next step can be planned."""
        for sequence, end in ends.items():
            sequence.computed = end

    def commit(self, ends: dict[Sequence, int]) -> None:
        """Publishes the blocks that finished runs filled, and frees those behind the window.

        Until then a run may fail or be repeated. Each ends before its position in `ends`, and its
        sequence must not have been preempted since its launch.
        """
        for sequence, end in ends.items():
            while sequence.published_blocks < end // BLOCK_TOKENS and not sequence.ended:
                index = sequence.published_blocks
                self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
                sequence.published_blocks += 1
        for sequence, end in ends.items() if self._window else ():
            while sequence.passed_blocks < self._first_visible(end) and not sequence.ended:
                self.pool.drop([sequence.blocks[sequence.passed_blocks]])
                sequence.blocks[sequence.passed_blocks] = _PASSED
                sequence.passed_blocks += 1
                self.tables.update(sequence)

    def branch(self, search: Search, continuations: list[Continuation]) -> None:
        """Replaces a search's beams. Forks share their blocks until they write to them."""
        beams: dict[Beam, float] = {}
        for logprob, beam, _ in continuations:
            if beam in beams:
                beam = beam.fork()
                self.pool.share(beam.held_blocks)
            beams[beam] = logprob
        for beam, continuation in zip(beams, continuations, strict=True):
            beam.tokens.append(continuation.token)
        for beam in search.living:
            if beam not in beams:
                self.pool.drop(beam.held_blocks)
                self.tables.remove(beam)
        for beam in beams:
            if beam not in search.living:
                self.tables.add(beam)
        place = self.running.index(next(iter(search.living)))
        self.running[place : place + len(search.living)] = beams
        search.living = beams

    def remove(self, sequence: Sequence) -> None:
        """Takes it out of the queue or off the model, with the other beams of its search."""
        search = search_of(sequence)
        for one in [sequence] if search is None else search.living:
            if one.blocks:
                self._stop(one)
            else:
                self.waiting.remove(one)

    def check(self) -> None:
        self.pool.check(sequence.held_blocks for sequence in self.running)
        self.tables.check(self.running)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.end_turn(sequence.group)
        self.pool.drop(sequence.held_blocks)
        self.tables.remove(sequence)
        self._copies.pop(sequence, None)
        del sequence.blocks[:]
        sequence.computed = sequence.passed_blocks = sequence.published_blocks = 0

    def _first_visible(self, position: int) -> int:
        """Returns the first block that the token at `position` attends to."""
        return max(0, position - self._window + 1) // BLOCK_TOKENS if self._window else 0

    def _reach(self, sequence: Sequence, computed: int) -> int:
        """Returns how many blocks the sequence's table needs for its next step."""
        end = len(sequence.tokens)
        if self._window:
            end = min(end, max(computed, self._window) + self._token_budget)
        return -(-end // BLOCK_TOKENS)

    def _outgrown(self) -> Sequence | None:
        """Finds a sequence that has outgrown LongRoPE's short factors, and must be recomputed."""
        if (limit := self._memory.short_context) is None:
            return None
        short = (one for one in self.running if not one.long_rope)
        return next((one for one in short if len(one.tokens) > limit), None)

    def _growing(self) -> list[Sequence]:
        """Returns the running sequences that may need a block: beams, and the full ones."""
        return [
            one
            for one in self.running
            if len(one.tokens) > len(one.blocks) * BLOCK_TOKENS or one.request.beams
        ]

    def _grow(self) -> None:
        """Finds each running sequence the blocks that it is about to write, oldest first."""
        for sequence in self._growing():
            blocks = sequence.blocks  # preemption empties it
            while blocks and len(blocks) < self._reach(sequence, sequence.computed):
                if self._make_room():
                    blocks.append(self.pool.allocate())
            writes_last = isinstance(sequence, Beam) and sequence.pending == 1
            while writes_last and blocks and self.pool.is_shared(blocks[-1]):
                if self._make_room():
                    shared, blocks[-1] = blocks[-1], self.pool.allocate()
                    self.pool.drop([shared])
                    self._copies[sequence] = shared, blocks[-1]
            if blocks:
                self.tables.update(sequence)

    def _make_room(self) -> bool:
        """Says whether a block is available. If not, it preempts a sequence."""
        if self.pool.available:
            return True
        self._preempt(self._surplus(share=1) or self.running[-1:])
        return False

    def _preempt(self, candidates: list[Sequence]) -> None:
        """Sends the youngest candidate of the group with the most places back to the queue."""
        places = _places(self.running)
        youngest = max(reversed(candidates), key=lambda one: places[one.group])
        self.remove(youngest)
        search = search_of(youngest)
        self.waiting.appendleft(search.restart() if search else youngest)
        self.preemptions += 1

    def _surplus(self, share: int) -> list[Sequence]:
        """Returns the running sequences that come after their group's first `share` places."""
        places, surplus, beyond = Counter[int](), [], False
        for one in self.running:
            if one.places:  # or else it is a further beam of the search before it
                beyond = places[one.group] >= share
                places[one.group] += one.places
            if beyond:
                surplus.append(one)
        return surplus

    def _admit(self, *, may_preempt: bool) -> None:
        """Starts sequences while there is room. Past the budget, each group reads one prompt."""
        places = _places(self.running)
        reading = {one.group for one in self.running if one.pending > 1}
        demand = sum(self._computable(one) if one.may_wait else one.pending for one in self.running)
        skipped: set[int] = set()
        while True:
            if demand >= self._token_budget:
                skipped |= reading
            if (sequence := self.waiting.head(places, skipped)) is None:
                return
            if self._next_block_is_coming(sequence):
                skipped.add(sequence.group)
                continue
            while not self._start(sequence):
                if not (candidates := self._in_the_way(sequence, places)):
                    self._overtake(sequence, places)
                    return
                if not may_preempt:
                    self._owes_a_place = True
                    return
                self._preempt(candidates)
                places = _places(self.running)
            places[sequence.group] += sequence.places
            demand += self._computable(sequence)
            if sequence.pending > 1:
                reading.add(sequence.group)

    def _overtake(self, blocked: Sequence, places: Counter[int]) -> None:
        """Starts one sequence of each idle group that fits, if the head has waited long enough."""
        if places[blocked.group] or places.total() == self._memory.step_sequences:
            return
        if blocked.blocked_since is None:
            blocked.blocked_since = self._steps
        if self._steps - blocked.blocked_since < _PATIENCE_STEPS:
            return
        for one in self.waiting.heads():
            small = self._memory.blocks_for(len(one.tokens)) <= self.pool.available
            if small and not places[one.group] and not self._next_block_is_coming(one):
                self._start(one)

    def _start(self, sequence: Sequence) -> bool:
        """Moves a sequence from the queue onto the model, unless it would not fit."""
        if not _has_a_place(sequence, self.running, self._memory):
            return False
        passed, found = self._find_prefix(sequence)
        known = passed + len(found)
        fresh = self._reach(sequence, known * BLOCK_TOKENS) - known
        # A block is left for each running sequence, or the newcomer would soon be preempted.
        needed = fresh + len(found) - self.pool.count_held(found) + len(self.running)
        if needed > self.pool.available:
            return False
        self.pool.share(found)
        found += [self.pool.allocate() for _ in range(fresh)]
        sequence.blocks += array("i", [_PASSED] * passed + found)
        sequence.passed_blocks, sequence.published_blocks = passed, known
        sequence.computed = known * BLOCK_TOKENS
        if sequence.begin():
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.computed
            sequence.first_step = self._steps
        sequence.blocked_since = None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.tables.add(sequence)
        return True

    def _in_the_way(self, sequence: Sequence, places: Counter[int]) -> list[Sequence]:
        """Returns the sequences that should give way to this one, if that would let it in."""
        share = 2 * (places[sequence.group] + sequence.places) - 1
        candidates = set(self._surplus(share) if max(places.values(), default=0) > share else ())
        if (since := sequence.blocked_since) is not None:
            candidates.update(one for one in self.running if one.first_step > since)
        if not candidates:
            return []
        kept = [one for one in self.running if one not in candidates]
        blocks = len(set().union(*(one.held_blocks for one in kept))) + len(kept)
        fits = blocks + self._memory.blocks_for(len(sequence.tokens)) <= self.pool.total
        if not (fits and _has_a_place(sequence, kept, self._memory)):
            return []
        return [one for one in self.running if one in candidates]

    def _find_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        """Finds the longest cached prefix: how many blocks its window has passed, and the rest."""
        reusable = sequence.reusable_blocks
        blocks: list[int] = []
        gap = end = 0  # just past the last block that is missing; the longest prefix so far
        for index in range(reusable):
            block = self.pool.find(sequence.block_hash(index))
            blocks.append(_PASSED if block is None else block)
            if block is None:
                gap = index + 1
                if gap > self._first_visible(reusable * BLOCK_TOKENS):
                    break
            elif gap <= self._first_visible((index + 1) * BLOCK_TOKENS):
                end = index + 1
        passed = self._first_visible(end * BLOCK_TOKENS)
        return passed, blocks[passed:end]

    def _next_block_is_coming(self, sequence: Sequence) -> bool:
        """Says whether waiting saves work: a running sequence will publish a block for it."""
        reusable = sequence.reusable_blocks if self.pool.max_cached else 0
        return any(
            (index := other.published_blocks) < reusable
            and (index + 1) * BLOCK_TOKENS <= other.known
            and other.block_hash(index) == sequence.block_hash(index)
            and self.pool.find(sequence.block_hash(index)) is None
            for other in self.running
        )


def _places(running: list[Sequence]) -> Counter[int]:
    """Returns how many places each group holds."""
    places = Counter[int]()
    for one in running:
        places[one.group] += one.places
    return places


def _has_a_place(sequence: Sequence, running: list[Sequence], memory: MemoryPlan) -> bool:
    """Says whether it may join these. A search reserves places and blocks for all its beams."""
    everyone = [*running, sequence]
    if isinstance(sequence, Beam):
        searches = filter(None, set(map(search_of, everyone)))
        if sum(search.most_blocks for search in searches) > memory.blocks:
            return False
    return sum(one.places for one in everyone) <= memory.step_sequences


def _divide(budget: int, reading: dict[Sequence, int]) -> list[Run]:
    """Divides a step among prompts, given oldest first with how many tokens each could take.

    Half goes to the shortest, so that none waits out a much longer one. The rest goes to the
    oldest, so that none waits forever.
    """
    given = dict.fromkeys(reading, 0)
    shortest = sorted(reading, key=lambda one: one.pending)
    for order, kept_back in ((shortest, budget - budget // 2), (reading, 0)):
        for one in order:
            count = min(reading[one] - given[one], budget - kept_back)
            given[one] += count
            budget -= count
    return [run for run in given.items() if run[1]]
