"""The decoder of Llama, Mistral and dense Qwen: they differ only in which parts are present."""

from dataclasses import dataclass

from halfbyte.backends.protocol import Backend, Batch, Heads, Indices, KVCache, Rotation, Tensor
from halfbyte.models.layers import Attention, Embedding, FeedForward, Norm, Projection
from halfbyte.models.rope import Rotary


@dataclass(frozen=True)
class Layer:
    """Two halves, since only the first lets one token affect another.

    Each takes and gives a pair of [tokens, ...]: a term not yet added to the residual stream,
    and the stream. The next norm does the adding, in the same pass over memory.
    """

    attention_norm: Norm
    attention: Attention
    output: Projection
    mlp_norm: Norm
    mlp: FeedForward

    def attend(
        self,
        ops: Backend,
        x: Tensor,
        residual: Tensor | None,
        batch: Batch,
        rotation: Rotation,
        cache: KVCache,
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(ops, x, residual)
        return self.attention(ops, x, batch, rotation, cache), residual

    def transform(self, ops: Backend, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.mlp_norm(ops, ops.all_reduce(self.output(ops, attended)), residual)
        return ops.all_reduce(self.mlp(ops, x)), residual


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Projection
    rotary: Rotary
    heads: Heads
    vocab_size: int

    def __call__(
        self, ops: Backend, x: Tensor, batch: Batch, cache: KVCache, rows: Indices
    ) -> Tensor | None:
        """Caches every token: their embeddings -> the head's input, [rows, hidden], if any."""
        rotation = ops.rotation(self.rotary.frequencies, self.rotary.magnitude, batch.positions)
        residual = None
        *earlier, last = self.layers
        for layer in earlier:
            x, residual = layer.attend(ops, x, residual, batch, rotation, cache)
            x, residual = layer.transform(ops, x, residual)

        # Past the last attention a token affects only its own logits, so the others stop here.
        x, residual = last.attend(ops, x, residual, batch, rotation, cache)
        if len(rows) == 0:
            return None
        x, residual = last.transform(ops, ops.take_rows(x, rows), ops.take_rows(residual, rows))
        return self.final_norm(ops, x, residual)[0]
