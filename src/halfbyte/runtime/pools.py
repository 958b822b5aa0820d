"""The sizes of the cache's pools: of blocks for each kind of attention, and of recurrent states."""

from typing import NamedTuple

from halfbyte.backends.protocol import BLOCK_TOKENS

SLOTS_A_SEQUENCE = 2  # a step reads one state and writes another
LEAST_SLOTS = SLOTS_A_SEQUENCE + 1
MOST_SNAPSHOTS = 64


class Pool(NamedTuple):
    """Blocks of one size. In a pool of states, a block is one sequence's state in every layer."""

    blocks: int
    block_bytes: int
    window: int | None = None  # the widest of its layers', if each has one
    step_tokens: int = 0
    lag: int = 0  # blocks are freed this many tokens late

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes

    def blocks_for(self, tokens: int) -> int:
        """Returns the most blocks that one sequence of this length needs at a time."""
        blocks = -(-tokens // BLOCK_TOKENS)
        if self.window is None:
            return blocks
        return min(blocks, -(-(self.window + self.lag + self.step_tokens) // BLOCK_TOKENS) + 1)

    def longest_context(self, declared: int) -> int:
        return declared if self.blocks_for(declared) <= self.blocks else self.blocks * BLOCK_TOKENS
