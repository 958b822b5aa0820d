"""Multi-token prediction: a layer past the last, which guesses the token after the next.

At position p it takes the embedding of token p and the hidden state of position p - 1, or zeros at
position 0, as llama.cpp does. So its keys depend on no later token, and share the model's blocks.
A sequence's last hidden state is kept in its state slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfbyte.backends.protocol import Backend, Tensor
from halfbyte.checkpoint.config import AttentionConfig
from halfbyte.checkpoint.containers.container import Tensor as StoredTensor
from halfbyte.checkpoint.declaration import Declaration, TensorSpec
from halfbyte.models.layers import Norm, Projection
from halfbyte.models.step import Step
from halfbyte.models.transformer import Layer, Stream, Transformer

NORMS = ("embedding_norm", "hidden_norm", "mtp_norm")
_ALL = slice(None)


class StoredHead(NamedTuple):
    """An MTP head that a checkpoint holds."""

    attention: AttentionConfig
    declaration: Declaration  # its last layer is the head's, and any others are empty
    tensors: Sequence[StoredTensor]


def outer_tensors(hidden: int) -> list[TensorSpec]:
    norms = (TensorSpec(role, (hidden,)) for role in NORMS)
    return [*norms, TensorSpec("join", (hidden, 2 * hidden))]


@dataclass(frozen=True)
class MtpTransformer(Transformer):
    """A model with its head, whose keys every step caches so that any step can draft."""

    embedding_norm: Norm
    hidden_norm: Norm
    join: Projection
    mtp_layer: Layer
    mtp_norm: Norm

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor | None:
        embedded, residual = ops.take_columns((x, _ALL)), None
        for layer in self.layers:
            x, residual = layer.transform(ops, step, *layer.attend(ops, step, x, residual))
        hidden = self.final_norm(ops, x, residual)[0]
        self._attend(ops, step, embedded, hidden)
        ops.keep_rows(hidden, _hidden_states(step), step.batch)
        return ops.take_rows(hidden, step.rows) if len(step.rows) else None

    def guess(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        """Runs the head alone on runs of one token: their embeddings -> the input of `head`.

        That also stands for the tokens' hidden states, until the model computes them.
        """
        x, residual = self.mtp_layer.transform(ops, step, *self._attend(ops, step, x, x))
        hidden = self.mtp_norm(ops, x, residual)[0]
        ops.keep_rows(hidden, _hidden_states(step), step.batch)
        return hidden

    def _attend(self, ops: Backend, step: Step, embedded: Tensor, hidden: Tensor) -> Stream:
        before = ops.previous_rows(hidden, _hidden_states(step), step.batch)
        both = self.embedding_norm(ops, embedded, None)[0], self.hidden_norm(ops, before, None)[0]
        x = self.join(ops, step, ops.take_columns(*((part, _ALL) for part in both)))
        return self.mtp_layer.attend(ops, step, x, None)


def _hidden_states(step: Step) -> Tensor:
    assert step.states is not None
    return step.states.layers[-1]
