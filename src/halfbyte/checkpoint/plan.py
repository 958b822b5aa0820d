"""The load plan: everything that loading will do, decided before any weight is read.

`halfbyte.runtime.planner.plan_checkpoint` builds it. Loading and `inspect` both read it, so
they cannot disagree. Shapes are already checked against the config, and the rows of q and k (with
their biases, norms and adapters) are already in split-half rotary order.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.config import GenerationDefaults, ImageConfig, ModelConfig, TowerConfig
from halfbyte.quant.weight import Weight

BASE_TOKENIZER_CONFIG = "the base model's tokenizer_config.json"
"""Among `TokenizerSource.files` for the sake of its template, if an adapter brings none."""


@dataclass(frozen=True)
class Vector:
    name: str  # as the file has it
    size: int
    load: Callable[[], NDArray[np.float32]] = field(repr=False)


@dataclass(frozen=True)
class Lora:
    """Adds `scale * (x @ a.T @ b.T + bias)` to a matrix's output.

    On the embedding, where x is one-hot, that is `scale * a.T[token] @ b.T`.
    """

    a: "Matrix"  # [rank, inputs], dense
    b: "Matrix"  # [outputs, rank], dense; `b.bias` is the bias above, if there is one
    scale: float


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs]. `load` returns views of the mapped file: copy them, then drop them."""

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


@dataclass(frozen=True)
class LayerPlan:
    attention_norm: Vector
    q: Matrix
    k: Matrix
    v: Matrix
    o: Matrix
    mlp_norm: Vector
    gate: Matrix
    up: Matrix
    down: Matrix
    q_norm: Vector | None = None  # [head_dim]; present together with k_norm
    k_norm: Vector | None = None

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.q, self.k, self.v, self.o, self.gate, self.up, self.down


@dataclass(frozen=True)
class VisionPlan:
    """The tower and the projector, which together turn pixels into the decoder's embeddings."""

    image: ImageConfig
    config: TowerConfig
    patches: Matrix  # the convolution, as [hidden, 3 * patch_size ** 2]
    first_norm: Vector
    layers: tuple[LayerPlan, ...]
    projector_in: Matrix
    projector_out: Matrix
    projector_norm: Vector | None = None
    merger: Matrix | None = None  # [hidden, hidden * merge_size ** 2], channel-major

    def matrices(self) -> Iterator[Matrix]:
        yield self.patches
        for layer in self.layers:
            yield from layer.matrices
        if self.merger:
            yield self.merger
        yield self.projector_in
        yield self.projector_out


def text_only(reason: str) -> str:
    """A `vision_problem`, from sentences that give the cause and the remedy."""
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


@dataclass(frozen=True)
class FormatShare:
    """The matrices that are stored in one format."""

    format: str
    matrices: int
    parameters: int
    nbytes: int


@dataclass(frozen=True)
class LoadPlan:
    name: str  # the model as the user named it
    layout: str  # "Hugging Face", "GGUF", "Mistral" or "OpenNMT-py"
    files: Mapping[str, int]  # the weight files that are read, with their sizes
    config_files: tuple[Path, ...]  # those that describe the weights
    config: ModelConfig
    embedding: Matrix
    layers: tuple[LayerPlan, ...]
    final_norm: Vector
    head: Matrix  # with a bias and an adapter of its own even when tied
    tied: bool  # the head's weight is the embedding's: load it once
    tokenizer: TokenizerSource
    generation: GenerationDefaults
    bos_id: int | None  # as the configs have them; the tokenizer may know better, or more
    eos_ids: tuple[int, ...]
    notes: tuple[str, ...]  # each disagreement or repair, in one line; whoever loads logs them
    adapter: str | None = None
    commit: str | None = None  # of a hub repository
    vision: VisionPlan | None = None
    vision_problem: str | None = None  # why a model that is meant to see cannot; also in `notes`

    def matrices(self) -> Iterator[Matrix]:
        """Every base matrix of the language model, a tied one once."""
        yield self.embedding
        for layer in self.layers:
            yield from layer.matrices
        if not self.tied:
            yield self.head

    def formats(self) -> list[FormatShare]:
        """The formats that the tensors really have, the one with the most parameters first."""
        by_format: dict[str, list[Matrix]] = {}
        for matrix in self.matrices():
            by_format.setdefault(matrix.format, []).append(matrix)
        shares = [
            FormatShare(
                name,
                len(group),
                sum(matrix.shape[0] * matrix.shape[1] for matrix in group),
                sum(matrix.nbytes for matrix in group),
            )
            for name, group in by_format.items()
        ]
        return sorted(shares, key=lambda share: -share.parameters)

    @property
    def quantized(self) -> bool:
        return any(matrix.quantized for matrix in self.matrices())

    @property
    def quantization(self) -> str:
        """The layers' formats in one line: "GGUF Q4_K + GGUF Q6_K", "bfloat16"."""
        in_layers = {matrix.format for layer in self.layers for matrix in layer.matrices}
        return " + ".join(share.format for share in self.formats() if share.format in in_layers)
