"""Decides which tokens each step computes. There are no phases, only tokens left to compute."""

from collections import Counter
from collections.abc import Callable

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.engine.caches import Caches
from halfbyte.engine.search import Beam, Continuation, Search, search_of
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.waiting import WaitingQueue
from halfbyte.image import image_around
from halfbyte.runtime.memory import MemoryPlan

Run = tuple[Sequence, int]
"""A sequence, and how many of its pending tokens to compute."""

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
        self, caches: Caches, memory: MemoryPlan, computable: Callable[[Sequence], int]
    ) -> None:
        """`computable` says how many pending tokens are ready, of a sequence that `may_wait`."""
        self.caches = caches
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0
        self._memory = memory
        self._token_budget = memory.step_tokens
        self._computable = computable
        self._steps = 0
        self._owes_a_place = False  # a newcomer waits for the pending step, to preempt

    def schedule(self, *, committed: bool) -> list[Run]:
        """Returns the next step's work. Nothing counts as computed until `advance` says so.

        `committed` says that no step is pending, which it must if `must_preempt` is true.
        """
        self._steps += 1
        if states := self.caches.states:
            for one in self.running:
                states.forget_ahead(one)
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
            divide = _divide_between_images if self._memory.whole_image_tokens else _divide
            runs += divide(self._token_budget - len(runs), reading)
        return runs

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Makes room for a draft, and says for how much of it. Nobody is preempted for one."""
        if self._memory.short_context and not sequence.long_rope:
            count = min(count, self._memory.short_context - len(sequence.tokens))
        return self.caches.reserve(sequence, count, len(self.running))

    def must_preempt(self) -> bool:
        """Says whether the next `schedule` will preempt: for a newcomer, blocks or LongRoPE."""
        if self._owes_a_place or self._outgrown():
            return True
        caches = self.caches
        return caches.may_lack_blocks(len(self.running)) and caches.lack_blocks(self._growing())

    def advance(self, ends: dict[Sequence, int]) -> None:
        """Counts launched runs as computed, so that the next step can be planned."""
        if states := self.caches.states:
            for sequence in ends:
                states.advance(sequence)
        for sequence, end in ends.items():
            sequence.computed = end

    def branch(self, search: Search, continuations: list[Continuation]) -> None:
        """Replaces a search's beams. Forks share their blocks until they write to them."""
        beams: dict[Beam, float] = {}
        for logprob, beam, _ in continuations:
            if beam in beams:
                beam = beam.fork()
                self.caches.share(beam)
            beams[beam] = logprob
        for beam, continuation in zip(beams, continuations, strict=True):
            beam.tokens.append(continuation.token)
        for beam in search.living:
            if beam not in beams:
                self.caches.stop(beam)
        for beam in beams:
            if beam not in search.living:
                self.caches.add(beam)
        place = self.running.index(next(iter(search.living)))
        self.running[place : place + len(search.living)] = beams
        search.living = beams

    def remove(self, sequence: Sequence) -> None:
        """Takes it out of the queue or off the model, with the other beams of its search."""
        search = search_of(sequence)
        for one in [sequence] if search is None else search.living:
            if one.tables:
                self._stop(one)
            else:
                self.waiting.remove(one)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.end_turn(sequence.group)
        self.caches.stop(sequence)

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
            if len(one.tokens) > len(one.tables[-1]) * BLOCK_TOKENS or one.request.beams
        ]

    def _grow(self) -> None:
        """Finds each running sequence the blocks that it is about to write, oldest first."""
        for sequence in self._growing():
            while sequence.tables and not self.caches.grow(sequence):  # until it is preempted
                self._preempt(self._surplus(share=1) or self.running[-1:])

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
        promised = 0  # places for newcomers that wait for a prefix, which younger ones cannot take
        while True:
            if demand >= self._token_budget:
                skipped |= reading
            if (sequence := self.waiting.head(places, skipped)) is None:
                return
            if self.caches.is_coming(sequence, self.running):
                skipped.add(sequence.group)
                promised += 0 if places[sequence.group] else sequence.places
                continue
            if promised and places.total() + promised >= self._memory.step_sequences:
                return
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
            small = not places[one.group] and self.caches.could_hold(one)
            if small and not self.caches.is_coming(one, self.running):
                self._start(one)

    def _start(self, sequence: Sequence) -> bool:
        """Moves a sequence from the queue onto the model, unless it would not fit."""
        has_a_place = _has_a_place(sequence, self.running, self._memory)
        if not (has_a_place and self.caches.start(sequence, len(self.running))):
            return False
        if sequence.begin():
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.computed
            sequence.first_step = self._steps
        sequence.blocked_since = None
        self.waiting.remove(sequence)
        self.running.append(sequence)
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
        fits = self.caches.could_hold_beside(sequence, kept)
        if not (fits and _has_a_place(sequence, kept, self._memory)):
            return []
        return [one for one in self.running if one in candidates]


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
        searches = [*filter(None, set(map(search_of, everyone)))]
        for index, pool in enumerate(memory.pools):
            if sum(search.most_blocks[index] for search in searches) > pool.blocks:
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


def _divide_between_images(budget: int, reading: dict[Sequence, int]) -> list[Run]:
    """Does `_divide`, but a run that would end inside an image stops before it.

    The oldest prompt that this would leave with nothing gets its image whole, whatever the budget,
    and the others divide what remains.
    """
    runs = _divide(budget, reading)
    for one, count in runs:
        image = image_around(one.request.images, one.computed + count)
        if image and image.start == one.computed:
            others = {other: most for other, most in reading.items() if other is not one}
            runs = [(one, len(image)), *_divide(max(budget - len(image), 0), others)]
            break
    kept = []
    for one, count in runs:
        image = image_around(one.request.images, one.computed + count)
        kept.append((one, image.start - one.computed if image else count))
    return [run for run in kept if run[1]]
