"""Which blocks and states each sequence holds, in every pool. The scheduler sees only totals.

Layers with a window have a pool of their own if others have none, and recurrent layers have one of
states. A prefix serves a new sequence only if every pool has its part of it.
"""

from array import array
from collections.abc import Iterator

from halfbyte.backends.protocol import BLOCK_TOKENS, Ints
from halfbyte.engine.block_tables import BlockTables
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.search import Beam
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.states import States
from halfbyte.image import image_around
from halfbyte.runtime.memory import MemoryPlan
from halfbyte.runtime.pools import Pool

Copies = dict[Sequence, tuple[int, int]]
"""For each beam, a block to copy and the one to copy it to."""

_PASSED = -1
# A chat's next turn may differ in this many of the prompt's last tokens, which opened a thought.
_UNSTEADY_END = 16
_IDLE_WINDOWS, _IDLE_SNAPSHOTS = 8, 16  # at least so many are kept, if their pools have room


class CacheGroup:
    """One pool of blocks, and the running sequences' tables of it."""

    def __init__(self, index: int, size: Pool, max_cached: int, memory: MemoryPlan) -> None:
        self.index, self.size, self.window = index, size, size.window
        self.pool = BlockPool(size.blocks, max_cached)
        self.tables = BlockTables(memory, index)
        self.copies: Copies = {}  # to make before the step that was just scheduled

    def first_visible(self, position: int) -> int:
        """Returns the first block that the token at `position` attends to."""
        return max(0, position - self.window + 1) // BLOCK_TOKENS if self.window else 0

    def reach(self, sequence: Sequence, computed: int) -> int:
        """Returns how long the sequence's table must be for its next step."""
        end = len(sequence.tokens)
        if self.window:
            end = min(end, max(computed, self.window) + self.size.step_tokens)
        return -(-end // BLOCK_TOKENS)

    def held(self, sequence: Sequence) -> "array[int]":
        return sequence.tables[self.index][sequence.passed[self.index] :]

    def lacking(self, sequence: Sequence) -> int:
        return max(0, self.reach(sequence, sequence.computed) - len(sequence.tables[self.index]))

    def grow(self, sequence: Sequence) -> bool:
        """Finds the blocks that it is about to write, and says whether there were enough."""
        blocks, pool = sequence.tables[self.index], self.pool
        lacking = self.lacking(sequence)
        blocks.extend([pool.allocate() for _ in range(min(lacking, pool.available))])
        enough = not self.lacking(sequence)
        writes_last = isinstance(sequence, Beam) and sequence.pending == 1
        if enough and writes_last and pool.is_shared(blocks[-1]) and (enough := pool.available > 0):
            shared, blocks[-1] = blocks[-1], pool.allocate()
            pool.drop([shared])
            self.copies[sequence] = shared, blocks[-1]
        self.tables.update(sequence)
        return enough

    def prefixes(self, sequence: Sequence, most: int) -> set[int]:
        """Returns the lengths, in blocks, of the prefixes whose visible blocks are all cached."""
        lengths, gap = {0}, 0  # just past the last block that is missing
        for index in range(most):
            if self.pool.find(sequence.block_hash(index)) is None:
                gap = index + 1
                if gap > self.first_visible(most * BLOCK_TOKENS):
                    break
            elif gap <= self.first_visible((index + 1) * BLOCK_TOKENS):
                lengths.add(index + 1)
        return lengths

    def found(self, sequence: Sequence, known: int) -> list[int]:
        """Returns the visible blocks of one of those prefixes."""
        visible = range(self.first_visible(known * BLOCK_TOKENS), known)
        blocks = (self.pool.find(sequence.block_hash(index)) for index in visible)
        return [block for block in blocks if block is not None]

    def keeps(self, sequence: Sequence, index: int) -> bool:
        """Says whether a full block is offered to the prefix cache while its sequence runs.

        Beside global layers, a window's blocks would outweigh theirs, so only a checkpoint's are.
        """
        return not self.index or any(
            self.first_visible(position) <= index <= position // BLOCK_TOKENS
            for position in sequence.checkpoints
        )

    def drop_passed(self, sequence: Sequence, end: int) -> None:
        blocks, first = sequence.tables[self.index], sequence.passed[self.index]
        if first < (visible := self.first_visible(end - self.size.lag)):
            for index in range(first, visible):
                self.pool.drop([blocks[index]])
                blocks[index] = _PASSED
            sequence.passed[self.index] = visible
            self.tables.update(sequence)


class Caches:
    """The cache groups and the states of one model."""

    def __init__(self, memory: MemoryPlan, max_cached: int) -> None:
        """`max_cached` bounds the first pool's idle prefixes, and the others' follow from it."""

        def cap(size: Pool, least: int) -> int:
            if not 0 < max_cached < memory.blocks:
                return size.blocks if max_cached else 0
            return max(least, max_cached * memory.block_bytes // size.block_bytes)

        self.memory = memory
        first, *others = memory.pools
        self.groups = [CacheGroup(0, first, max_cached, memory)]
        for index, size in enumerate(others, 1):
            least = _IDLE_WINDOWS * size.blocks_for(size.window or 0)
            self.groups.append(CacheGroup(index, size, cap(size, least), memory))
        self.pool = self.groups[0].pool
        self.states = None
        if slots := memory.state_pool:
            self.states = States(slots.blocks, cap(slots, _IDLE_SNAPSHOTS), memory.step_sequences)
        self._windows = [group for group in self.groups if group.window]
        self._has_checkpoints = bool(max_cached and (self.states or len(self.groups) > 1))

    @property
    def held(self) -> int:
        """The blocks and states that sequences hold."""
        return sum(pool.held for pool in self._pools())

    def tables(self, slots: Ints) -> tuple[Ints, ...]:
        return tuple([group.tables.gather(slots) for group in self.groups])

    def start(self, sequence: Sequence, running: int) -> bool:
        """Gives a sequence its longest cached prefix and further blocks, if they fit."""
        known, branch = self._find_prefix(sequence)
        computed = known * BLOCK_TOKENS
        found = [group.found(sequence, known) for group in self.groups]
        for group, blocks in zip(self.groups, found, strict=True):
            needed = group.reach(sequence, computed) - known
            needed += len(blocks) - group.pool.count_held(blocks)
            # A block is left for each running sequence, or the newcomer would soon be preempted.
            if needed + running > group.pool.available:
                return False
        sequence.computed, sequence.published_blocks = computed, known
        sequence.passed = [known - len(blocks) for blocks in found]
        sequence.tables = [array("i", [_PASSED] * (known - len(own)) + own) for own in found]
        for group, blocks in zip(self.groups, found, strict=True):
            group.pool.share(blocks)
            fresh = [group.pool.allocate() for _ in range(group.lacking(sequence))]
            sequence.tables[group.index].extend(fresh)
            group.tables.add(sequence)
        if self.states:
            self.states.start(sequence)
        if self._has_checkpoints:
            self._plan_checkpoints(sequence, known, branch)
        return True

    def _plan_checkpoints(self, sequence: Sequence, known: int, branch: int) -> None:
        """Chooses the edges past `known` blocks at which windows and states will be cached.

        After an agent's many steps, the next turn drops all their thoughts and goes on from before
        the first. So each step keeps the checkpoint there from being evicted.
        """

        def edge_before(position: int) -> int:
            edge = position // BLOCK_TOKENS
            while not self._may_end_at(sequence, edge):
                edge -= 1
            return edge

        thought = sequence.request.first_thought or 0
        near_end, turn = (edge_before(n - _UNSTEADY_END) for n in (sequence.prompt_length, thought))
        ahead = {edge * BLOCK_TOKENS for edge in (branch, near_end, turn) if edge > known}
        sequence.checkpoints = tuple(ahead)
        # The turn's first prompt may have ended a little past the start of its thought.
        for edge in (turn, edge_before(thought)) if 0 < turn < known else ():
            for group in self.groups[1:]:
                group.pool.touch(group.found(sequence, edge))
            if self.states:
                self.states.touch(sequence, edge * BLOCK_TOKENS)

    def may_lack_blocks(self, running: int) -> bool:
        """Says whether the next step could need more blocks than there are. It is quick."""
        return bool(self._windows) or self.pool.available < running  # each takes one at most

    def lack_blocks(self, sequences: list[Sequence]) -> bool:
        return any(sum(map(g.lacking, sequences)) > g.pool.available for g in self.groups)

    def grow(self, sequence: Sequence) -> bool:
        return all(group.grow(sequence) for group in self.groups)

    def reserve(self, sequence: Sequence, count: int, running: int) -> int:
        """Makes room for a draft, and says for how much of it."""
        length = len(sequence.tokens)
        for group in self.groups:
            blocks = sequence.tables[group.index]
            if len(blocks) * BLOCK_TOKENS < length + count and group.pool.available > running:
                blocks.append(group.pool.allocate())  # no draft is longer than a block
                group.tables.update(sequence)
            count = min(count, len(blocks) * BLOCK_TOKENS - length)
        return self.states.reserve(sequence, count) if self.states else count

    def commit(self, ends: dict[Sequence, int]) -> None:
        """Publishes the blocks that finished runs filled, and frees those behind a window.

        Until then a run may fail or be repeated. Each ends before its position in `ends`, and its
        sequence must not have been preempted since its launch.
        """
        for sequence, end in ends.items():
            while sequence.published_blocks < end // BLOCK_TOKENS and not sequence.ended:
                for group in self.groups:
                    if group.keeps(sequence, sequence.published_blocks):
                        _publish(group, sequence, sequence.published_blocks)
                sequence.published_blocks += 1
        if self._windows or self.states:
            for sequence, end in ends.items():
                for group in () if sequence.ended else self._windows:
                    group.drop_passed(sequence, end)
                if self.states and not sequence.ended:
                    self.states.commit(sequence, end)

    def share(self, fork: Sequence) -> None:
        """Has a copy of a sequence hold what that one holds. `add` then gives it its tables."""
        for group in self.groups:
            group.pool.share(group.held(fork))
        if self.states:
            self.states.pool.share(fork.states.values())

    def add(self, fork: Sequence) -> None:
        for group in self.groups:
            group.tables.add(fork)

    def stop(self, sequence: Sequence) -> None:
        """Takes everything from a sequence. Its last window stays among the cached prefixes."""
        for group in self.groups:
            unpublished = range(sequence.passed[group.index], sequence.published_blocks)
            for index in unpublished if group.index else ():
                _publish(group, sequence, index)
            group.pool.drop(group.held(sequence))
            group.tables.remove(sequence)
            group.copies.pop(sequence, None)
        if self.states:
            self.states.stop(sequence)
        sequence.tables, sequence.checkpoints = [], ()
        sequence.computed = sequence.published_blocks = 0

    def could_hold(self, sequence: Sequence) -> bool:
        """Says whether all its tokens fit in the blocks that are available."""
        tokens = len(sequence.tokens)
        return all(g.size.blocks_for(tokens) <= g.pool.available for g in self.groups)

    def could_hold_beside(self, sequence: Sequence, others: list[Sequence]) -> bool:
        def fits(group: CacheGroup) -> bool:
            taken = len(set().union(*map(group.held, others))) + len(others)
            return taken + group.size.blocks_for(len(sequence.tokens)) <= group.pool.total

        return all(map(fits, self.groups))

    def is_coming(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Says whether waiting saves work: a running sequence will publish more of its prefix."""
        reusable = sequence.reusable_blocks if self.pool.max_cached else 0

        def shares(other: Sequence, index: int) -> bool:
            filled = index < reusable and (index + 1) * BLOCK_TOKENS <= other.known
            return filled and other.block_hash(index) == sequence.block_hash(index)

        for other in running:
            index = other.published_blocks
            if shares(other, index) and self.pool.find(sequence.block_hash(index)) is None:
                return True
            edges = (position // BLOCK_TOKENS for position in other.checkpoints)
            if any(edge > index and shares(other, edge - 1) for edge in edges):
                return True
        return False

    def check(self, running: list[Sequence]) -> None:
        for group in self.groups:
            group.pool.check(map(group.held, running))
            group.tables.check(running)
        if self.states:
            self.states.pool.check(one.states.values() for one in running)

    def _find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """Returns the blocks of the longest prefix that all pools have, and that the first has."""
        first, *others = self.groups
        lengths = first.prefixes(sequence, sequence.reusable_blocks)
        lengths = {one for one in lengths if self._may_end_at(sequence, one)}
        branch = max(lengths)
        for group in others:
            lengths &= group.prefixes(sequence, branch)
        if states := self.states:
            lengths = {one for one in lengths if states.has(sequence, one * BLOCK_TOKENS)}
        return max(lengths), branch

    def _may_end_at(self, sequence: Sequence, blocks: int) -> bool:
        """Says whether a prefix this long divides no image whose tokens see each other."""
        images = sequence.request.images if self.memory.whole_image_tokens else ()
        return not (images and image_around(images, blocks * BLOCK_TOKENS))

    def _pools(self) -> Iterator[BlockPool]:
        yield from (group.pool for group in self.groups)
        if self.states:
            yield self.states.pool


def _publish(group: CacheGroup, sequence: Sequence, index: int) -> None:
    group.pool.publish(sequence.tables[group.index][index], sequence.block_hash(index))
