"""Who holds each block of the cache, and which prefixes the others still remember."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from halfbyte.errors import EngineError


class BlockPool:
    """The cache's blocks and their holders. Every block is in exactly one state.

    held       by one or more sequences
    cached     held by none, but findable by its prefix's hash; at most `max_cached`
    spare      its contents are unwanted, but its memory is still ours
    untouched  it takes no memory: never used, or given back

    Blocks that already take memory are used first, so that memory follows the load.
    """

    def __init__(self, total: int, max_cached: int, kept_spare: int = 64) -> None:
        """`kept_spare` blocks stay for the next requests, or they would be faulted in again."""
        self._kept_spare = kept_spare
        self.total = total
        self.max_cached = max_cached
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._spare: list[int] = []
        self._given_back: list[int] = []
        self._first_unused = 0
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.total - len(self._holders)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(block in self._holders for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Takes hold of blocks that `find` gave, or that another sequence holds."""
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        """Takes hold of an empty block. One must be available."""
        if self._spare:
            block = self._spare.pop()
        elif self._cached and len(self._cached) >= min(self.max_cached, self.available):
            block = self._evict()
        elif self._given_back:
            block = self._given_back.pop()
        elif self._first_unused < self.total:
            block = self._first_unused
            self._first_unused += 1
        else:
            raise EngineError("The scheduler asked for a cache block when none was available.")
        self._holders[block] = 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Makes a full, computed block findable, unless an equal one already is."""
        if self.max_cached and digest not in self._block_of:
            self._block_of[digest] = block
            self._hash_of[block] = digest

    def touch(self, blocks: Iterable[int]) -> None:
        """Makes those of the blocks that are cached the last to be evicted."""
        for block in blocks:
            if block in self._cached:
                self._cached.move_to_end(block)

    def retract(self, digest: bytes) -> None:
        """Forgets a prefix, unless some sequence holds its block."""
        if (block := self._block_of.get(digest, -1)) in self._cached:
            self._cached.move_to_end(block, last=False)
            self._spare.append(self._evict())

    def drop(self, blocks: Sequence[int]) -> None:
        """Lets go of one sequence's blocks. Its end is evicted before its start."""
        for block in reversed(blocks):
            if self._holders[block] > 1:
                self._holders[block] -= 1
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._spare.append(block)
        while len(self._cached) > self.max_cached:
            self._spare.append(self._evict())

    def take_surplus(self) -> list[int]:
        """Hands over all but a few spare blocks, whose memory the caller gives back."""
        surplus = self._spare[self._kept_spare :]
        if surplus:
            del self._spare[self._kept_spare :]
            self._given_back += surplus
        return surplus

    def check(self, tables: Iterable[Iterable[int]]) -> None:
        """Raises unless these states agree with the block tables of all the sequences."""
        states = [*self._holders, *self._cached, *self._spare, *self._given_back]
        balanced = (
            Counter(block for table in tables for block in table) == self._holders
            and sorted(states) == list(range(self._first_unused))
            and len(self._cached) <= self.max_cached
            and {block: digest for digest, block in self._block_of.items()} == self._hash_of
            and self._hash_of.keys() - self._holders.keys() == self._cached.keys()
        )
        if not balanced:
            raise EngineError("The cache's blocks don't add up; please report this as a bug.")

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
