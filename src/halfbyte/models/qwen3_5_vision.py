"""Qwen3.5's vision tower, which takes a picture at about its own size.

It was built for video: a patch is two frames deep, and a picture stands for both. A table of
positions is stretched over the patches, and a perceptron makes a token of each square of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from halfbyte.backends.protocol import GELU, GELU_TANH, Activation, Backend, Floats, Heads, Tensor
from halfbyte.checkpoint.config import ImageConfig, Markers, ModelConfig
from halfbyte.checkpoint.configs.description import MOST_LAYERS
from halfbyte.checkpoint.configs.hugging_face import Wrapper
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.processor import with_colours, with_mmproj_colours
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError
from halfbyte.models import vit
from halfbyte.models.activations import read_activation
from halfbyte.models.family import Loaded, Stored, Tower
from halfbyte.models.layers import Projection
from halfbyte.models.vit import LayerNorm, Perceptron, VisionTransformer

_MOST_PIXELS = 1 << 22
"""The releases allow four times as many, which would take gigabytes to prepare and to encode."""

_USUAL_TOKENS = 64, 4096  # the least and the most, where no file says
_NORM_EPS = 1e-6
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_WRAPPERS = {name: Wrapper(f"{name}_text") for name in ("qwen3_5", "qwen3_5_moe")}
_PREFIXES = "visual", "vision_tower"  # the second is MLX's


def _in_tower(module: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{module}" for prefix in _PREFIXES)


_LAYERS = Names(_in_tower("blocks"), "v.blk")
_NAMES = {
    "patches": Names(_in_tower("patch_embed.proj"), "v.patch_embd"),
    "second_frame": Names(None, "v.patch_embd.weight.1"),
    "places": Names(_in_tower("pos_embed"), "v.position_embd"),
    **LayerNorm.names("attention_norm", ["norm1"], "ln1"),
    "qkv": Names("attn.qkv", "attn_qkv"),
    "o": Names("attn.proj", "attn_out"),
    **LayerNorm.names("mlp_norm", ["norm2"], "ln2"),
    "up": Names("mlp.linear_fc1", "ffn_up"),
    "down": Names("mlp.linear_fc2", "ffn_down"),
    **LayerNorm.names("final_norm", _in_tower("merger.norm"), "v.post_ln"),
    "merger_up": Names(_in_tower("merger.linear_fc1"), "mm.0"),
    "merger_down": Names(_in_tower("merger.linear_fc2"), "mm.2"),
}


@dataclass(frozen=True)
class AreaImage(ImageConfig):
    """A picture keeps its size, to the nearest tokens, unless its area is out of bounds."""

    markers = Markers(
        "<|image_pad|>",
        "<|vision_start|>",
        "<|vision_end|>",
        template_writes=("start", "image", "end"),
    )

    mean: tuple[float, ...] = (0.5,) * 3
    std: tuple[float, ...] = (0.5,) * 3
    least_pixels: int = 0
    most_pixels: int = 0

    @classmethod
    def of(cls, patch_size: int, merge_size: int) -> Self:
        least, most = (tokens * (patch_size * merge_size) ** 2 for tokens in _USUAL_TOKENS)
        return cls(patch_size, merge_size, 0).within(least, most)

    def within(self, least: int, most: int) -> Self:
        """Returns the config with these bounds on the pixels. `longest_side` is a square's."""
        most = max(min(most, _MOST_PIXELS), self.token_side**2)
        side = math.isqrt(most) // self.token_side * self.token_side
        return replace(self, least_pixels=min(least, most), most_pixels=most, longest_side=side)

    @property
    def most_tokens(self) -> int:
        return self.most_pixels // self.token_side**2

    def grid(self, width: int, height: int) -> tuple[int, int]:
        side, sides = self.token_side, (width, height)
        columns, rows = (round(pixels / side) for pixels in sides)
        if columns * rows * side**2 > self.most_pixels:
            shrink = math.sqrt(height * width / self.most_pixels)
            columns, rows = (max(math.floor(pixels / shrink / side), 1) for pixels in sides)
        elif columns * rows * side**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (height * width))
            columns, rows = (math.ceil(pixels * growth / side) for pixels in sides)
        return min(columns, self.most_tokens), min(rows, self.most_tokens)  # of a thin strip


@dataclass(frozen=True)
class Qwen35Tower(Tower):
    title = "Qwen"
    wrappers = _WRAPPERS
    prefixes = _PREFIXES

    image: AreaImage
    intermediate_size: int
    heads: int
    output_size: int  # the language model's hidden size
    table_side: int  # the table of positions is a square
    frames: int = 2
    rope_theta: float = 10000.0
    activation: Activation = GELU_TANH
    channels_last: bool = False

    @classmethod
    def read(
        cls, layout: Layout, raw: RawConfig, stored: Stored, text: ModelConfig, notes: list[str]
    ) -> Self:
        if text.short_context:
            raise CheckpointError(
                "An image's positions cannot be combined with LongRoPE. Use another RoPE scaling."
            )
        tower = (cls._from_gguf if layout is Layout.GGUF else cls._from_config)(raw, stored, text)
        vit.check_heads(raw, tower.hidden_size, tower.heads, multiple=4)
        return tower

    def read_processor(self, settings: RawConfig) -> ImageConfig:
        settings.require({"do_resize": (True,)})
        image, size = self.image, settings.section("size")
        least = size.count("shortest_edge", size.get("min_pixels", image.least_pixels))
        most = size.count("longest_edge", size.get("max_pixels", image.most_pixels))
        bounds = settings.count("min_pixels", least), settings.count("max_pixels", most)
        return with_colours(image.within(*bounds), settings)

    def tensors(self, layout: Layout) -> Declaration:
        hidden, inner, size = self.hidden_size, self.intermediate_size, self.image.patch_size
        merged, frame = hidden * self.image.merge_size**2, 3 * size**2
        if layout is Layout.GGUF:
            patches = [
                TensorSpec("patches", (hidden, frame), convolution=True, biased=True),
                TensorSpec("second_frame", (hidden, frame), convolution=True),
            ]
        else:
            box = self.frames, size, size
            stored = (hidden, *box, 3) if self.channels_last else (hidden, 3, *box)
            shape = hidden, self.frames * frame
            patches = [TensorSpec("patches", shape, biased=True, stored_as=stored)]
        outer = [
            *patches,
            TensorSpec("places", (self.table_side**2, hidden)),
            *LayerNorm.tensors("final_norm", hidden),
            TensorSpec("merger_up", (merged, merged), biased=True),
            TensorSpec("merger_down", (self.output_size, merged), biased=True),
        ]
        layer = [
            *LayerNorm.tensors("attention_norm", hidden, feeds="qkv"),
            TensorSpec("qkv", (3 * hidden, hidden), biased=True),
            TensorSpec("o", (hidden, hidden), biased=True),
            *LayerNorm.tensors("mlp_norm", hidden, feeds="up"),
            TensorSpec("up", (inner, hidden), biased=True),
            TensorSpec("down", (hidden, inner), biased=True),
        ]
        return Declaration(outer, [layer] * self.used_layers, _NAMES, _LAYERS)

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> VisionTransformer:
        image, eps = self.image, _NORM_EPS
        heads = Heads(self.heads, self.heads, self.hidden_size // self.heads)
        final_norm = LayerNorm.of(outer, "final_norm", eps)
        merger = Perceptron(outer["merger_up"], outer["merger_down"], GELU)

        def embed(ops: Backend, pixels: Floats) -> Tensor:
            x = self._embed_patches(ops, outer, pixels)
            return self._add_places(ops, outer["places"], x, pixels)

        def project(ops: Backend, stream: Tensor, tokens: int) -> Tensor:
            parts = vit.by_place_in_token(ops, final_norm(ops, stream, None)[0], tokens, image)
            return merger(ops, None, ops.take_columns(*((part, slice(None)) for part in parts)))

        stack = [vit.plain_layer(w, heads, self.activation, eps) for w in layers]
        rates = vit.axial_frequencies(self.rope_theta, heads.dim)
        return VisionTransformer(image, embed, stack, project, image.most_tokens, rates)

    def activation_values(self) -> int:
        return vit.activation_values(
            self.image, self.hidden_size, self.intermediate_size, self.output_size
        )

    def _embed_patches(self, ops: Backend, outer: Loaded, pixels: Floats) -> Tensor:
        frame = vit.patches_of(pixels, self.image, channels_last=self.channels_last)
        if "second_frame" in outer:
            x = ops.from_numpy(frame)
            return ops.add(outer["patches"](ops, None, x), outer["second_frame"](ops, None, x))
        runs = frame.reshape(len(frame), 1 if self.channels_last else 3, 1, -1)
        x = ops.from_numpy(runs.repeat(self.frames, axis=2).reshape(len(frame), -1))
        return outer["patches"](ops, None, x)

    def _add_places(self, ops: Backend, table: Projection, x: Tensor, pixels: Floats) -> Tensor:
        """Adds the table, stretched bilinearly so that its corners lie on the corner patches."""
        places, side = vit.places_of(pixels, self.image), self.table_side
        exact = places * (side - 1) / np.maximum(places.max(axis=0), 1)
        for corner in product((0, 1), repeat=2):
            nearby = np.floor(exact).astype(np.int32) + corner
            shares = (1 - abs(exact - nearby)).prod(axis=1, keepdims=True).astype(np.float32)
            rows = vit.look_up(ops, table, np.minimum(nearby, side - 1) @ [side, 1])
            x = ops.add(x, ops.scale(rows, ops.from_numpy(shares)))
        return x

    @classmethod
    def _from_config(cls, outer: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        vision = vit.vision_section(outer).with_defaults(_DEFAULTS)
        rope = vision.section("rope_parameters")
        vision.require({"in_channels": (3,), "deepstack_visual_indexes": ([],)})
        rope.require({"rope_type": ("default", "axial")})
        image = replace(
            AreaImage.of(vision.count("patch_size"), vision.count("spatial_merge_size")),
            image_id=vit.token_id(outer, "image_token_id"),
            start_id=vit.token_id(outer, "vision_start_token_id"),
            end_id=vit.token_id(outer, "vision_end_token_id"),
        )
        return cls(
            image,
            hidden_size=vision.count("hidden_size"),
            used_layers=vision.count("depth", most=MOST_LAYERS),
            intermediate_size=vision.count("intermediate_size"),
            heads=vision.count("num_heads"),
            output_size=text.hidden_size,
            table_side=math.isqrt(vision.count("num_position_embeddings")),
            frames=vision.count("temporal_patch_size"),
            rope_theta=rope.positive("rope_theta", vision.positive("rope_theta", 10000)),
            activation=read_activation(vision, "hidden_act"),
            channels_last=vit.is_channels_last(vit.stored_shape(stored, "patch_embed.proj.weight")),
        )

    @classmethod
    def _from_gguf(cls, metadata: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        """Reads an mmproj file, whose epsilon is the language model's and so is passed over."""
        vit.require_projector(metadata, "qwen3vl_merger")
        size = metadata.count("clip.vision.patch_size")
        image = AreaImage.of(size, metadata.count("clip.vision.spatial_merge_size", 2))
        image = image.within(
            metadata.count("clip.vision.image_min_pixels", image.least_pixels),
            metadata.count("clip.vision.image_max_pixels", image.most_pixels),
        )
        return cls(
            with_mmproj_colours(image, metadata),
            hidden_size=metadata.count("clip.vision.embedding_length"),
            used_layers=metadata.count("clip.vision.block_count", most=MOST_LAYERS),
            intermediate_size=metadata.count("clip.vision.feed_forward_length"),
            heads=metadata.count("clip.vision.attention.head_count"),
            output_size=text.hidden_size,
            table_side=math.isqrt((*vit.stored_shape(stored, "v.position_embd.weight"), 1)[0]),
        )
