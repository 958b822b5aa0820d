"""The load plan: everything that loading will do, decided before any weight is read.

`halfbyte.runtime.planner.plan_checkpoint` builds it. Loading and `inspect` both read it, so
they cannot disagree. Shapes are already checked against the family's declaration, and rows that a
converter reordered are already back in order.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.config import (
    AttentionConfig,
    GenerationDefaults,
    ImageConfig,
    ModelConfig,
    TowerConfig,
)
from halfbyte.checkpoint.declaration import HEAD, HeadRows, Layout, TensorSpec
from halfbyte.checkpoint.embeddings import EmbeddingConfig
from halfbyte.quant.weight import Rows, Weight

BASE_TOKENIZER_CONFIG = "the base model's tokenizer_config.json"
"""Among `TokenizerSource.files` for the sake of its template, if an adapter brings none."""


@dataclass(frozen=True)
class Vector:
    name: str  # as the file has it
    size: int
    load: Callable[[], NDArray[np.float32]] = field(repr=False)
    replaced: bool = False  # it is an adapter's, not the checkpoint's

    def take_rows(self, count: int, rows: Callable[[], Rows]) -> "Vector":
        return replace(self, size=count, load=lambda: self.load()[rows()])


@dataclass(frozen=True)
class Lora:
    """Adds `scale * (x @ a.T @ b.T + bias)` to a matrix's output.

    On the embedding, where x is one-hot, that is `scale * a.T[token] @ b.T`.
    DoRA's `gain` then multiplies each output, less the matrix's own bias.
    """

    a: "Matrix"  # [rank, inputs], dense
    b: "Matrix"  # [outputs, rank], dense; `b.bias` is the bias above, if there is one
    scale: float
    gain: Vector | None = None  # [outputs]

    def take_rows(self, count: int, rows: Callable[[], Rows]) -> "Lora":
        gain = self.gain and self.gain.take_rows(count, rows)
        return replace(self, b=self.b.take_rows(count, rows), gain=gain)


@dataclass(frozen=True)
class Matrix:
    """A planned [outputs, inputs]. `load` gives views of the mapped file: copy, then drop them."""

    name: str  # as the file has it
    shape: tuple[int, int]
    format: str  # for people: "bfloat16", "GPTQ 4-bit, groups of 128, act-order", "GGUF Q4_K"
    quantized: bool
    nbytes: int  # packed in memory, with its scales but without its bias or adapter
    load: Callable[[], Weight] = field(repr=False)
    group_size: int | None = None  # inputs that share a scale; None if dense or per row
    act_order: bool = False  # a group's inputs are not consecutive
    bias: Vector | None = None
    lora: Lora | None = None
    copies: int = 1  # the experts that it stands for in a `Stack`, all of which `nbytes` counts
    replaced: bool = False  # its weights are an adapter's, not the checkpoint's

    @property
    def parameters(self) -> int:
        return self.copies * prod(self.shape)

    def take_rows(self, count: int, rows: Callable[[], Rows]) -> "Matrix":
        """Plans `count` of its rows, with their bias and adapter. Loading calls `rows`."""
        return replace(
            self,
            shape=(count, self.shape[1]),
            nbytes=self.nbytes * count // self.shape[0],
            load=lambda: self.load().take_rows(rows()),
            bias=self.bias and self.bias.take_rows(count, rows),
            lora=self.lora and self.lora.take_rows(count, rows),
        )


@dataclass(frozen=True)
class Stack:
    """A matrix for each of a layer's experts. They are many, so each is planned on demand."""

    kinds: tuple[Matrix, ...]  # the first expert in each format, which stands for the others
    expert: Callable[[int], Matrix] = field(repr=False)

    @property
    def count(self) -> int:
        return sum(kind.copies for kind in self.kinds)


Fusable = TypeVar("Fusable", Matrix, Stack)


@dataclass(frozen=True)
class TensorPlan:
    """The tensors of one layer, or those outside the layers."""

    specs: Sequence[TensorSpec]
    by_role: Mapping[str, Matrix | Stack | Vector]  # in the order of the specs

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for role in self.by_role for matrix in self.matrices_of(role)]

    @property
    def tables(self) -> dict[str, Matrix]:
        """The matrices of which a token reads one row, by role."""
        return {spec.role: self.matrix(spec.role) for spec in self.specs if spec.table}

    def matrices_of(self, role: str) -> tuple[Matrix, ...]:
        """Returns a role's matrix, the kinds of its experts, or nothing for a vector."""
        tensor = self.by_role[role]
        if isinstance(tensor, Stack):
            return tensor.kinds
        return (tensor,) if isinstance(tensor, Matrix) else ()

    def matrix(self, role: str) -> Matrix:
        """Returns a role's matrix, or its first expert's."""
        return self.matrices_of(role)[0]

    def norms(self, product: str | None = None) -> list[Vector]:
        """Returns the weights of the norms that feed this one of the `products`, or any matrix."""
        fed = {s.role: (s.feeds,) if isinstance(s.feeds, str) else s.feeds for s in self.specs}
        roles = [role for role, readers in fed.items() if readers and product in (None, *readers)]
        return [norm for role in roles if isinstance(norm := self.by_role[role], Vector)]

    def products(self) -> dict[str, list[Matrix]]:
        """Groups the matrices as they are loaded: by the name they fuse under, or their role."""
        return self._fused(Matrix)

    def grouped_products(self) -> dict[str, list[Stack]]:
        """Groups the experts' matrices in the same way."""
        return self._fused(Stack)

    def routes(self, product: str) -> bool:
        return any(spec.routes and product == (spec.fuse or spec.role) for spec in self.specs)

    def by_head(self, product: str) -> tuple[HeadRows, ...]:
        return next((spec.by_head for spec in self.specs if spec.role == product), ())

    def _fused(self, kind: type[Fusable]) -> dict[str, list[Fusable]]:
        groups: dict[str, list[Fusable]] = {}
        for spec in self.specs:
            if isinstance(tensor := self.by_role[spec.role], kind):
                groups.setdefault(spec.fuse or spec.role, []).append(tensor)
        return groups


@dataclass(frozen=True)
class VisionPlan:
    """A vision tower with its projector, which turn pixels into the language model's embeddings."""

    config: TowerConfig
    outer: TensorPlan
    layers: tuple[TensorPlan, ...]

    @property
    def image(self) -> ImageConfig:
        return self.config.image

    def matrices(self) -> Iterator[Matrix]:
        for tensors in (self.outer, *self.layers):
            yield from tensors.matrices


@dataclass(frozen=True)
class MtpPlan:
    """A head for multi-token prediction: one more layer, which guesses the token after the next."""

    attention: AttentionConfig
    tensors: TensorPlan


def text_only(reason: str) -> str:
    """Makes a `vision_problem` from sentences that give the cause and the remedy."""
    return f"Only text is served, not images. {reason}"


@dataclass(frozen=True)
class TokenizerSource:
    """Where the tokenizer and the chat template are. Nothing here has been parsed or checked."""

    files: Mapping[str, Path]
    """Local paths by real name: tokenizer*, tekken.json, chat_template.*, special_tokens_map.json,
    added_tokens.json, vocab.json, merges.txt. Links are not resolved, and an adapter's files have
    already replaced its base's. For a GGUF file, only an adapter's are here."""

    gguf: Mapping[str, Any] | None = None  # the `tokenizer.*` metadata, under the full keys
    onmt_vocab: Mapping[str, Any] | None = None  # OpenNMT-py: src, tgt, decoder_start_token
    beside_gguf: Mapping[str, Path] = field(default_factory=dict)  # Mistral's own tokenizer files


class UnnamedRows(NamedTuple):
    """What shows whether an adapter that brings no tokenizer was trained with new tokens."""

    base_rows: int  # of the embedding, before the adapter
    last_trained: int  # of its `trainable_token_indices`, or -1
    is_local: bool  # its rows can be read without a download


class AdapterPlan(NamedTuple):
    """An adapter that requests may choose."""

    name: str
    number: int  # by which the engine knows it; the served model itself is 0
    plan: "LoadPlan"  # of the checkpoint with this adapter alone
    own_pass: bool  # it does more than add updates to the served model's matrices


@dataclass(frozen=True)
class LoadPlan:
    name: str  # the model as the user named it
    layout: Layout
    files: Mapping[str, int]  # the weight files that are read, with their sizes
    config_files: tuple[Path, ...]  # those that describe the weights
    config: ModelConfig
    embedding: Matrix
    layers: tuple[TensorPlan, ...]
    outer: TensorPlan  # outside the layers, besides the embedding and the head
    head: Matrix  # with a bias and an adapter of its own even when tied
    tied: bool  # the head's weight is the embedding's: load it once
    tokenizer: TokenizerSource
    generation: GenerationDefaults
    bos_id: int | None  # as the configs have them; the tokenizer may know better, or more
    eos_ids: tuple[int, ...]
    notes: tuple[str, ...]  # each disagreement or repair, in one line; whoever loads logs them
    adapter: str | None = None
    base: str | None = None  # the adapter's base, if `name` is the adapter itself
    commit: str | None = None  # of a hub repository
    vision: VisionPlan | None = None
    vision_problem: str | None = None  # why a model that is meant to see cannot; also in `notes`
    largest_image: int = 0  # in tokens; a rank that lacks the tower must make room for it too
    mtp: MtpPlan | None = None  # loaded only from `with_mtp`'s plan
    embeddings: EmbeddingConfig = field(default_factory=EmbeddingConfig)
    unnamed_rows: UnnamedRows | None = None
    adapters: tuple[AdapterPlan, ...] = ()
    # Plans one more, given its name, its number and its path or hub id. It may download.
    plan_adapter: Callable[[str, int, str], AdapterPlan] | None = field(default=None, repr=False)

    def with_adapters(self, change: Callable[["LoadPlan"], "LoadPlan"]) -> "LoadPlan":
        """Changes the plan of each adapter, and of any that is planned later."""

        def changed(adapter: AdapterPlan) -> AdapterPlan:
            return adapter._replace(plan=change(adapter.plan))

        if (plan := self.plan_adapter) is None:
            return self
        adapters = tuple(map(changed, self.adapters))
        return replace(self, adapters=adapters, plan_adapter=lambda *given: changed(plan(*given)))

    def with_mtp(self) -> "LoadPlan":
        """Makes the MTP head the last layer, so that it is counted, sharded and loaded as one."""
        assert self.mtp is not None
        attention = (*self.config.attention, self.mtp.attention)
        config = replace(self.config, attention=attention, mtp=True)
        plan = replace(self, config=config, layers=(*self.layers, self.mtp.tensors), mtp=None)
        return plan.with_adapters(LoadPlan.with_mtp)

    def matrices(self) -> Iterator[Matrix]:
        """Yields every base matrix of the language model, a tied one once."""
        yield self.embedding
        for tensors in (*self.layers, self.outer):
            yield from tensors.matrices
        if not self.tied:
            yield self.head

    def head_norms(self) -> list[Vector]:
        """Returns the norms that decide the head's outlier channels."""
        # The first layer's norms magnify what quantizing on load does to a tied embedding.
        magnifying = self.layers[0].norms() if self.tied and not self.head.quantized else ()
        norms = [*self.outer.norms(HEAD.role), *magnifying]
        return [norm for norm in norms if norm.size == self.config.hidden_size]

    def formats(self) -> dict[str, int]:
        """Counts the parameters in each format that the tensors really have, the most first."""
        parameters = Counter[str]()
        for matrix in self.matrices():
            parameters[matrix.format] += matrix.parameters
        return dict(parameters.most_common())

    @property
    def quantized(self) -> bool:
        """Whether any layer's matrix is stored quantized. If so, none is quantized on load."""
        return any(matrix.quantized for layer in self.layers for matrix in layer.matrices)

    @property
    def quantization(self) -> str:
        """The layers' formats in one line: "GGUF Q4_K + GGUF Q6_K", "bfloat16"."""
        in_layers = {
            matrix.format
            for layer in self.layers[: self.config.layers]
            for spec in layer.specs
            if not spec.routes  # quantizers leave routers alone
            for matrix in layer.matrices_of(spec.role)
        }
        return " + ".join(name for name in self.formats() if name in in_layers)
