"""A loaded model and its cache: token ids in, drawn tokens out."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import BLOCK_TOKENS, Backend, Batch, KVCache, Tensor
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.models.decoder import Decoder
from halfbyte.models.memory import MemoryPlan


class Runner:
    """All that the scheduler sees of a model. One thread at a time may call it."""

    def __init__(self, ops: Backend, decoder: Decoder, memory: MemoryPlan) -> None:
        self.memory = memory
        self.device = ops.description
        self.vocab_size = decoder.vocab_size  # valid ids are below it
        self.max_model_len = memory.max_model_len  # one sequence this long fits in the cache
        self.num_blocks = memory.blocks  # block tables hold numbers below it
        self.block_bytes = memory.block_bytes
        self._ops = ops
        self._decoder = decoder
        self._cache = self._allocate_cache(memory.blocks)

    def step(self, batch: Batch, rows: NDArray[np.int32], draws: Sequence[Draw]) -> list[Drawn]:
        """Computes and caches the batch; then makes `draws[i]` from the logits of token `rows[i]`.

        Rows index the batch's tokens. They may repeat, come in any order, or be none at all.
        """
        drawn: list[Drawn] = []
        for part, logits in self._logit_slices(batch, rows, self._cache):
            drawn += self._ops.sample(logits, draws[part])
        return drawn

    def release(self, blocks: Sequence[int]) -> None:
        """Gives back the memory of blocks whose contents nobody wants. They stay usable."""
        self._cache.release(blocks)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens] -> [tokens, vocab], in a cache of its own, so that requests are undisturbed."""
        ids = np.asarray(token_ids, dtype=np.int32)
        table = np.arange(-(-len(ids) // BLOCK_TOKENS), dtype=np.int32)
        cache = self._allocate_cache(len(table))
        result = np.empty((len(ids), self.vocab_size), dtype=np.float32)
        for start in range(0, len(ids), self.memory.step_tokens):
            chunk = ids[start : start + self.memory.step_tokens]
            rows = np.arange(len(chunk), dtype=np.int32)
            starts = np.array([0, len(chunk)], dtype=np.int32)
            batch = Batch(chunk, start + rows, starts, table[None])
            for part, logits in self._logit_slices(batch, rows, cache):
                result[start:][part] = self._ops.to_numpy(logits)
        return result

    def _allocate_cache(self, blocks: int) -> KVCache:
        return self._ops.allocate_cache(len(self._decoder.layers), self._decoder.heads, blocks)

    def _logit_slices(
        self, batch: Batch, rows: NDArray[np.int32], cache: KVCache
    ) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time: scoring a prompt would otherwise build tokens x vocab at once."""
        hidden = self._decoder(self._ops, batch, cache, rows)
        for start in range(0, len(rows), self.memory.logit_rows):
            stop = min(start + self.memory.logit_rows, len(rows))
            some = self._ops.take_rows(hidden, np.arange(start, stop, dtype=np.int32))
            yield slice(start, stop), self._decoder.head(self._ops, some)
