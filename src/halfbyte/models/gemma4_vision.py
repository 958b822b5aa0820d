"""Gemma 4's vision parts, which scale every picture to the same budget of tokens.

Most models have a tower of layers like the language model's, whose matrices may clamp their inputs
and outputs. The unified ones have no tower: they project each token's pixels, and leave the rest
to the language model. Both store a patch's pixels with the channels last, but llama.cpp's converter
puts them first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import GELU_TANH, Activation, Backend, Floats, Heads, Tensor
from halfbyte.checkpoint.config import ImageConfig, Markers, ModelConfig
from halfbyte.checkpoint.configs.description import MOST_LAYERS
from halfbyte.checkpoint.configs.hugging_face import Wrapper
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.processor import with_colours, with_mmproj_colours
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import vit
from halfbyte.models.activations import read_activation
from halfbyte.models.family import Loaded, Stored, Tower
from halfbyte.models.layers import Norm
from halfbyte.models.vit import LayerNorm, VisionLayer, VisionTransformer

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}
_WRAPPERS = {name: Wrapper(f"{name}_text", tied=True) for name in ("gemma4", "gemma4_unified")}
_LARGEST_BUDGET = 1120  # of tokens
_EMBEDDER_EPS = 1e-5

_MATRICES = {
    **{part: (f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv"},
    "o": ("self_attn.o_proj", "attn_out"),
    **{part: (f"mlp.{part}_proj", f"ffn_{part}") for part in ("gate", "up", "down")},
}
_BOUNDS = "input_min", "input_max", "output_min", "output_max"
_LAYERS = Names("vision_tower.encoder.layers", "v.blk")
_PROJECTOR = Names(
    ("embed_vision.embedding_projection", "embed_vision.multimodal_embedder.embedding_projection"),
    "mm.input_projection",
)
_TOWER_NAMES = {
    "patches": Names("vision_tower.patch_embedder.input_proj", "v.patch_embd"),
    "places": Names("vision_tower.patch_embedder.position_embedding_table", "v.position_embd"),
    "attention_norm": Names("input_layernorm", "ln1"),
    **{f"{part}_norm": Names(f"self_attn.{part}_norm", f"attn_{part}_norm") for part in "qk"},
    "post_attention_norm": Names("post_attention_layernorm", "attn_post_norm"),
    "mlp_norm": Names("pre_feedforward_layernorm", "ln2"),
    "post_mlp_norm": Names("post_feedforward_layernorm", "ffn_post_norm"),
    **{role: Names(f"{own}.linear", gguf) for role, (own, gguf) in _MATRICES.items()},
    **{
        f"{role}_{bound}": Names(f"{own}.{bound}", f"{gguf}.{bound}")
        for role, (own, gguf) in _MATRICES.items()
        for bound in _BOUNDS
    },
    "shift": Names("vision_tower.std_bias", "v.std_bias"),
    "gain": Names("vision_tower.std_scale", "v.std_scale"),
    "projector": _PROJECTOR,
}


def _in_embedder(module: str) -> tuple[str, ...]:
    """The releases have the first name, and transformers the second in memory."""
    return f"vision_embedder.{module}", f"embed_vision.{module}"


_EMBEDDER_NAMES = {
    **LayerNorm.names("pixels_norm", _in_embedder("patch_ln1"), "v.patch_norm.1"),
    "patches": Names(_in_embedder("patch_dense"), "v.patch_embd"),
    **LayerNorm.names("patches_norm", _in_embedder("patch_ln2"), "v.patch_norm.2"),
    "places": Names(_in_embedder("pos_embedding"), "v.position_embd"),
    **LayerNorm.names("final_norm", _in_embedder("pos_norm"), "v.patch_norm.3"),
    "projector": _PROJECTOR,
}


@dataclass(frozen=True)
class BudgetImage(ImageConfig):
    """A picture grows or shrinks until it has as many whole tokens as the budget allows."""

    markers = Markers("<|image|>", "<|image>", "<image|>")

    mean: tuple[float, ...] = (0.0,) * 3
    std: tuple[float, ...] = (1.0,) * 3
    budget: int = 0
    most_columns: int = 0  # or rows, that the tables of positions reach

    def within(self, budget: int = 280) -> Self:
        """Returns the config with this budget. `longest_side` is a square's."""
        side = min(math.isqrt(budget), self.most_columns) * self.token_side
        return replace(self, budget=budget, longest_side=side)

    @property
    def most_tokens(self) -> int:
        return self.budget

    def grid(self, width: int, height: int) -> tuple[int, int]:
        side, most = self.token_side, min(self.budget, self.most_columns)
        growth = math.sqrt(self.budget * side**2 / (height * width))
        columns, rows = (math.floor(growth * pixels / side) for pixels in (width, height))
        return min(max(columns, 1), most), min(max(rows, 1), most)


@dataclass(frozen=True)
class Gemma4Vision(Tower):
    """What both kinds share. `read` returns whichever the checkpoint has."""

    title = "Gemma4"
    wrappers = _WRAPPERS
    prefixes = ("vision_tower", "embed_vision", "vision_embedder")
    unused = ("a.*", "mm.a.*")  # an mmproj file's audio part

    image: BudgetImage
    output_size: int  # the language model's hidden size
    table_rows: int  # for columns, and as many again for rows
    norm_eps: float

    @classmethod
    def read(
        cls, layout: Layout, raw: RawConfig, stored: Stored, text: ModelConfig, notes: list[str]
    ) -> Tower:
        if layout is Layout.GGUF:
            unified = vit.require_projector(raw, "gemma4v", "gemma4uv") == "gemma4uv"
            return (Gemma4Embedder if unified else Gemma4Tower).from_gguf(raw, stored, text)
        unified = "unified" in text.architecture
        return (Gemma4Embedder if unified else Gemma4Tower).from_config(raw, text)

    def read_processor(self, settings: RawConfig) -> ImageConfig:
        settings.require({"do_resize": (True,), "pooling_kernel_size": (self.image.merge_size,)})
        budget = settings.count("max_soft_tokens", self.image.budget, most=_LARGEST_BUDGET)
        settings = settings.with_defaults({"do_normalize": False})
        return with_colours(self.image.within(budget), settings)

    def _project(self, ops: Backend, outer: Loaded, x: Tensor) -> Tensor:
        ones = ops.load_vector(np.ones(self.hidden_size, np.float32))
        return outer["projector"](ops, None, ops.rms_norm(x, ones, self.norm_eps))


@dataclass(frozen=True)
class Gemma4Tower(Gemma4Vision):
    intermediate_size: int
    heads: Heads
    clamps: bool
    standardizes: bool  # it shifts and scales each channel of its result
    rope_theta: float = 100.0
    activation: Activation = GELU_TANH

    @classmethod
    def from_config(cls, outer: RawConfig, text: ModelConfig) -> Self:
        vision = vit.vision_section(outer).with_defaults(_DEFAULTS)
        rope, rows = (
            vision.section("rope_parameters"),
            vision.count("position_embedding_size", 10240),
        )
        rope.require({"rope_type": ("default", "axial")})
        keys = "num_attention_heads", "num_key_value_heads", "head_dim"
        return cls(
            _image_of_config(outer, rows // vision.count("pooling_kernel_size", 3)),
            hidden_size=vision.count("hidden_size"),
            used_layers=vision.count("num_hidden_layers", most=MOST_LAYERS),
            output_size=text.hidden_size,
            table_rows=rows,
            norm_eps=vision.positive("rms_norm_eps", 1e-6),
            intermediate_size=vision.count("intermediate_size"),
            heads=_checked(vision, Heads(*map(vision.count, keys))),
            clamps=vision.flag("use_clipped_linears"),
            standardizes=vision.flag("standardize"),
            rope_theta=rope.positive("rope_theta", vision.positive("rope_theta", 100)),
            activation=read_activation(vision, "hidden_activation"),
        )

    @classmethod
    def from_gguf(cls, metadata: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        """Reads an mmproj file, which leaves the size of heads and the key heads to its tensors."""
        rows, heads = _table_rows(stored), metadata.count("clip.vision.attention.head_count")
        dim = max((*vit.stored_shape(stored, "v.blk.0.attn_q_norm.weight"), 1))
        keys = (*vit.stored_shape(stored, "v.blk.0.attn_k.weight"), dim)[0]
        return cls(
            _image_of_gguf(
                metadata, rows // metadata.count("clip.vision.projector.scale_factor", 3)
            ),
            hidden_size=metadata.count("clip.vision.embedding_length"),
            used_layers=metadata.count("clip.vision.block_count", most=MOST_LAYERS),
            output_size=text.hidden_size,
            table_rows=rows,
            norm_eps=metadata.positive("clip.vision.attention.layer_norm_epsilon", 1e-6),
            intermediate_size=metadata.count("clip.vision.feed_forward_length"),
            heads=_checked(metadata, Heads(heads, max(keys // dim, 1), dim)),
            clamps="v.blk.0.attn_q.input_min" in stored,
            standardizes="v.std_bias" in stored,
        )

    def tensors(self, layout: Layout) -> Declaration:
        hidden, inner, (query, kv, dim, _) = self.hidden_size, self.intermediate_size, self.heads
        order = _channels_last if layout is Layout.GGUF else None
        pixels, rows = 3 * self.image.patch_size**2, self.table_rows
        outer = [
            TensorSpec("patches", (hidden, pixels), convolution=bool(order), reorder_inputs=order),
            TensorSpec("places", (2 * rows, hidden), stored_as=(2, rows, hidden)),
            TensorSpec("projector", (self.output_size, hidden)),
        ]
        if self.standardizes:
            outer += [
                TensorSpec("shift", (hidden,), convert=np.negative),
                TensorSpec("gain", (hidden,)),
            ]
        pairs = partial(_rows_first, dim)
        layer = [
            TensorSpec("attention_norm", (hidden,), feeds=("q", "k", "v")),
            TensorSpec("q", (query * dim, hidden), reorder=pairs),
            TensorSpec("k", (kv * dim, hidden), reorder=pairs),
            TensorSpec("v", (kv * dim, hidden)),
            # Its scores are not scaled, so this undoes what attention does to them.
            TensorSpec("q_norm", (dim,), reorder=pairs, convert=lambda weight: weight * dim**0.5),
            TensorSpec("k_norm", (dim,), reorder=pairs),
            TensorSpec("o", (hidden, query * dim)),
            TensorSpec("post_attention_norm", (hidden,)),
            TensorSpec("mlp_norm", (hidden,), feeds=("gate", "up")),
            TensorSpec("gate", (inner, hidden)),
            TensorSpec("up", (inner, hidden)),
            TensorSpec("down", (hidden, inner)),
            TensorSpec("post_mlp_norm", (hidden,)),
        ]
        if self.clamps:
            bounds = (f"{role}_{bound}" for role in _MATRICES for bound in _BOUNDS)
            layer += [TensorSpec(role, (1,), stored_as=(), unbounded=True) for role in bounds]
        return Declaration(outer, [layer] * self.used_layers, _TOWER_NAMES, _LAYERS)

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> VisionTransformer:
        image = self.image

        def embed(ops: Backend, pixels: Floats) -> Tensor:
            patches = vit.patches_of(pixels, image, channels_last=True)
            x = outer["patches"](ops, None, ops.from_numpy(2 * patches - 1))
            rows, columns = vit.places_of(pixels, image).T
            x = ops.add(x, vit.look_up(ops, outer["places"], columns))
            return ops.add(x, vit.look_up(ops, outer["places"], self.table_rows + rows))

        def project(ops: Backend, stream: Tensor, tokens: int) -> Tensor:
            x = vit.sum_of_patches(ops, stream, tokens, image)
            x = ops.scale(x, self.hidden_size**0.5 / image.merge_size**2)
            if self.standardizes:
                x = ops.scale(ops.add(x, outer["shift"]), outer["gain"])
            return self._project(ops, outer, x)

        stack = tuple(map(self._build_layer, layers))
        rates = vit.axial_frequencies(self.rope_theta, self.heads.dim)
        return VisionTransformer(image, embed, stack, project, image.most_columns, rates)

    def activation_values(self) -> int:
        """Each matrix has its own bounds, so their outputs are there twice as they are joined."""
        hidden = max(self.hidden_size, self.heads.query * self.heads.dim)
        return vit.activation_values(
            self.image, hidden, 2 * self.intermediate_size, self.output_size
        )

    def _build_layer(self, w: Loaded) -> VisionLayer:
        eps, heads = self.norm_eps, self.heads

        def multiply(ops: Backend, x: Tensor, role: str) -> Tensor:
            if not self.clamps:
                return w[role](ops, None, x)
            bounds = [w[f"{role}_{bound}"] for bound in _BOUNDS]
            return ops.clamp(w[role](ops, None, ops.clamp(x, *bounds[:2])), *bounds[2:])

        def joined(ops: Backend, x: Tensor, *roles: str) -> Tensor:
            return ops.take_columns(*((multiply(ops, x, role), slice(None)) for role in roles))

        def qkv(ops: Backend, step: None, x: Tensor) -> Tensor:
            x = joined(ops, x, "q", "k", "v")
            return ops.norm_heads(x, heads, w["q_norm"], w["k_norm"], eps, values=True)

        def output(ops: Backend, step: None, x: Tensor) -> Tensor:
            return ops.rms_norm(multiply(ops, x, "o"), w["post_attention_norm"], eps)

        def mlp(ops: Backend, step: None, x: Tensor) -> Tensor:
            x = ops.gated(joined(ops, x, "gate", "up"), self.activation)
            return ops.rms_norm(multiply(ops, x, "down"), w["post_mlp_norm"], eps)

        first, second = Norm(w["attention_norm"], eps), Norm(w["mlp_norm"], eps)
        return VisionLayer(first, qkv, heads, output, second, mlp)


@dataclass(frozen=True)
class Gemma4Embedder(Gemma4Vision):
    """The unified models' stand-in for a tower. To it, a token's pixels are one patch."""

    interleaved: bool  # the tables of columns and of rows are stored with their entries in turn

    @classmethod
    def from_config(cls, outer: RawConfig, text: ModelConfig) -> Self:
        vision = vit.vision_section(outer)
        rows = vision.count("mm_posemb_size", 1120)
        return cls(
            _image_of_config(outer, rows),
            hidden_size=vision.count("mm_embed_dim", 3840),
            used_layers=0,
            output_size=text.hidden_size,
            table_rows=rows,
            norm_eps=vision.positive("rms_norm_eps", 1e-6),
            interleaved=True,
        )

    @classmethod
    def from_gguf(cls, metadata: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        return cls(
            _image_of_gguf(metadata, rows := _table_rows(stored)),
            hidden_size=metadata.count("clip.vision.embedding_length"),
            used_layers=0,
            output_size=text.hidden_size,
            table_rows=rows,
            norm_eps=metadata.positive("clip.vision.attention.layer_norm_epsilon", 1e-6),
            interleaved=False,
        )

    def tensors(self, layout: Layout) -> Declaration:
        hidden, pixels, rows = self.hidden_size, 3 * self.image.token_side**2, self.table_rows
        order = _channels_last if layout is Layout.GGUF else None
        tables = (rows, 2, hidden) if self.interleaved else (2, rows, hidden)
        outer = [
            *(replace(spec, reorder=order) for spec in LayerNorm.tensors("pixels_norm", pixels)),
            TensorSpec("patches", (hidden, pixels), biased=True, reorder_inputs=order),
            *LayerNorm.tensors("patches_norm", hidden),
            TensorSpec("places", (2 * rows, hidden), stored_as=tables),
            *LayerNorm.tensors("final_norm", hidden),
            TensorSpec("projector", (self.output_size, hidden)),
        ]
        return Declaration(outer, [], _EMBEDDER_NAMES, _LAYERS)

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> VisionTransformer:
        image = replace(self.image, patch_size=self.image.token_side, merge_size=1)
        roles = "pixels_norm", "patches_norm", "final_norm"
        first, second, third = (LayerNorm.of(outer, role, _EMBEDDER_EPS) for role in roles)
        stride, second_table = (2, 1) if self.interleaved else (1, self.table_rows)

        def embed(ops: Backend, pixels: Floats) -> Tensor:
            x = ops.from_numpy(vit.patches_of(pixels, image, channels_last=True))
            x, _ = second(ops, outer["patches"](ops, None, first(ops, x, None)[0]), None)
            rows, columns = stride * vit.places_of(pixels, image).T
            x = ops.add(x, vit.look_up(ops, outer["places"], columns))
            return ops.add(x, vit.look_up(ops, outer["places"], second_table + rows))

        def project(ops: Backend, stream: Tensor, tokens: int) -> Tensor:
            return self._project(ops, outer, third(ops, stream, None)[0])

        return VisionTransformer(image, embed, (), project, image.most_columns)

    def activation_values(self) -> int:
        return self.image.most_tokens * 3 * (3 * self.image.token_side**2 + self.hidden_size)


def _image_of_config(outer: RawConfig, most_columns: int) -> BudgetImage:
    vision = vit.vision_section(outer)
    return BudgetImage(
        vision.count("patch_size", 16),
        vision.count("pooling_kernel_size", 3),
        0,
        image_id=vit.token_id(outer, "image_token_id"),
        start_id=vit.token_id(outer, "boi_token_id"),
        end_id=vit.token_id(outer, "eoi_token_id"),
        most_columns=max(most_columns, 1),
    ).within()


def _image_of_gguf(metadata: RawConfig, most_columns: int) -> BudgetImage:
    size = metadata.count("clip.vision.patch_size")
    merge = metadata.count("clip.vision.projector.scale_factor", 3)
    image = BudgetImage(size, merge, 0, most_columns=max(most_columns, 1))
    return with_mmproj_colours(image.within(), metadata)


def _table_rows(stored: Stored) -> int:
    """Returns the rows of each of an mmproj's two tables. Planning refuses any other shape."""
    shape = vit.stored_shape(stored, "v.position_embd.weight")
    return shape[1] if len(shape) == 3 else 1


def _checked(raw: RawConfig, heads: Heads) -> Heads:
    vit.check_heads(raw, heads.query * heads.dim, heads.query, multiple=4)
    if heads.query % heads.kv:
        raw.reject("num_key_value_heads", f"a divisor of the {heads.query} query heads")
    return heads


def _channels_last(values: int) -> NDArray[np.intp]:
    return np.arange(values).reshape(3, -1).T.ravel()


def _rows_first(head_dim: int, rows: int) -> NDArray[np.intp]:
    """Orders a head for `axial_frequencies`. As stored, each half has its own pairs: the first
    half's follow the column."""
    return np.arange(rows).reshape(-1, 4, head_dim // 4)[:, [2, 0, 3, 1]].ravel()
