"""The stack that every family's layers stand in: embedding, layers, final norm and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from halfbyte.backends.protocol import Backend, Tensor
from halfbyte.models.layers import Embedding, Norm, Projection
from halfbyte.models.step import Step

Stream = tuple[Tensor, Tensor]
"""A term not yet added to the residual stream, and the stream. The next norm adds them."""


class Layer(Protocol):
    """A layer comes in two halves, since only the first lets one token affect another."""

    def attend(self, ops: Backend, step: Step, x: Tensor, residual: Tensor | None) -> Stream: ...

    def transform(self, ops: Backend, step: Step, x: Tensor, residual: Tensor) -> Stream:
        """Treats each token on its own. In the last layer it gets only the wanted rows."""


@dataclass(frozen=True)
class Transformer:
    embedding: Embedding
    layers: Sequence[Layer]
    final_norm: Norm
    head: Projection

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor | None:
        """Caches every token: their embeddings -> the head's input, [rows, hidden], if any."""
        residual, rows = None, step.rows
        *earlier, last = self.layers
        for layer in earlier:
            x, residual = layer.attend(ops, step, x, residual)
            x, residual = layer.transform(ops, step, x, residual)

        # Past the last attention a token affects only its own logits, so the others stop here.
        x, residual = last.attend(ops, step, x, residual)
        if len(rows) == 0:
            return None
        x, residual = ops.take_rows(x, rows), ops.take_rows(residual, rows)
        x, residual = last.transform(ops, step.of_rows(ops), x, residual)
        return self.final_norm(ops, x, residual)[0]
