"""The vision transformer that every tower is, and what their configs have in common.

Attention sees a patch's place only through its embedding and its rotation, so patches may come in
any order. They come token by token, which leaves those that a projector merges next to each other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import Activation, Backend, Floats, Heads, Ints, Rotation, Tensor
from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.declaration import Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Encoding, Loaded, Stored
from halfbyte.models.layers import Norm, Projection

T = TypeVar("T", bound=np.generic)
Product = Callable[[Backend, None, Tensor], Tensor]
"""A `Projection`, or anything else that treats each patch on its own."""

SLICE_PATCHES = 1024
"""The wide middle of a layer is computed for this many patches at a time."""

STEP_PATCHES = 4096
"""Other requests get a turn after this many patches have passed through half a layer."""

LONGEST_SIDE = 1 << 14


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    @classmethod
    def of(cls, w: Loaded, role: str, eps: float) -> Self:
        return cls(w[role], w[f"{role}_bias"], eps)

    @staticmethod
    def tensors(role: str, size: int, feeds: str = "") -> list[TensorSpec]:
        return [TensorSpec(role, (size,), feeds=feeds or ()), TensorSpec(f"{role}_bias", (size,))]

    @staticmethod
    def names(role: str, hugging_face: Sequence[str], gguf: str) -> dict[str, Names]:
        biases = Names(tuple(f"{name}.bias" for name in hugging_face), f"{gguf}.bias")
        return {role: Names(tuple(hugging_face), gguf), f"{role}_bias": biases}

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds `x` to the residual stream: -> (the stream normalized, the stream)."""
        return ops.add_layer_norm(x, residual, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Perceptron:
    """A feed-forward network with no gate."""

    up: Projection
    down: Projection
    activation: Activation

    def __call__(self, ops: Backend, step: None, x: Tensor) -> Tensor:
        return self.down(ops, step, ops.activate(self.up(ops, step, x), self.activation))


@dataclass(frozen=True)
class VisionLayer:
    """A layer in two halves, each of which takes the residual stream, [patches, hidden]."""

    attention_norm: Norm | LayerNorm
    qkv: Product
    heads: Heads
    output: Product
    mlp_norm: Norm | LayerNorm
    mlp: Product

    def attend(
        self, ops: Backend, stream: Tensor, rotation: Rotation | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the heads' outputs, and the stream."""
        x, stream = self.attention_norm(ops, stream, None)
        qkv = self.qkv(ops, None, x)
        if rotation is not None:
            qkv = ops.rope(qkv, self.heads, rotation)
        return ops.full_attention(qkv, self.heads), stream

    def transform(self, ops: Backend, attended: Tensor, stream: Tensor, patches: int) -> Tensor:
        for start in range(0, patches, SLICE_PATCHES):
            stop = min(start + SLICE_PATCHES, patches)
            x = self.output(ops, None, ops.slice_rows(attended, start, stop))
            x, residual = self.mlp_norm(ops, x, ops.slice_rows(stream, start, stop))
            x = ops.add(self.mlp(ops, None, x), residual)
            stream = ops.put_rows(stream, np.arange(start, stop, dtype=np.int32), x)
        return stream


@dataclass(frozen=True)
class VisionTransformer:
    """A loaded tower and projector; see `ImageEncoder`."""

    image: ImageConfig
    embed: Callable[[Backend, Floats], Tensor]  # pixels -> [patches, hidden]
    layers: Sequence[VisionLayer]
    project: Callable[[Backend, Tensor, int], Tensor]  # the stream, its tokens -> their features
    most_columns: int  # of tokens, which `embed` has positions for
    frequencies: Floats | None = None  # [2, head_dim / 2]: for a patch's row, and for its column

    def __call__(self, ops: Backend, pixels: Floats) -> Encoding:
        places, rotation = places_of(pixels, self.image), None
        if self.frequencies is not None:
            magnitudes = np.ones(self.frequencies.shape[1], np.float32)
            rotation = ops.rotation(self.frequencies, magnitudes, places)
        stream = self.embed(ops, pixels)
        halves_a_step = -(-STEP_PATCHES // len(places))
        for index, layer in enumerate(self.layers):
            attended, stream = layer.attend(ops, stream, rotation)
            if (2 * index + 1) % halves_a_step == 0:
                yield
            stream = layer.transform(ops, attended, stream, len(places))
            del attended
            if (2 * index + 2) % halves_a_step == 0:
                yield
        return self.project(ops, stream, len(places) // self.image.merge_size**2)

    def warm_up_shapes(self, count: int) -> list[tuple[int, int, int]]:
        image, shapes = self.image, []
        for tokens in {
            min(n, image.most_tokens) for n in (-(-count // image.merge_size**2), count)
        }:
            columns = min(tokens, self.most_columns)
            rows = min(-(-tokens // columns), self.most_columns)
            shapes.append((3, rows * image.token_side, columns * image.token_side))
        return sorted(shapes)


def plain_layer(w: Loaded, heads: Heads, activation: Activation, eps: float) -> VisionLayer:
    """Returns a layer of the original kind, with layer norms and no gate."""
    first, second = (LayerNorm.of(w, role, eps) for role in ("attention_norm", "mlp_norm"))
    mlp = Perceptron(w["up"], w["down"], activation)
    return VisionLayer(first, w["qkv"], heads, w["o"], second, mlp)


def patches_of(pixels: Floats, image: ImageConfig, *, channels_last: bool = False) -> Floats:
    """[3, height, width] -> [patches, 3 * size * size]."""
    return _cut(pixels, image.patch_size, image.merge_size, channels_last)


def places_of(pixels: Floats, image: ImageConfig) -> Ints:
    """Returns each patch's row and column: [patches, 2]."""
    places = np.indices([side // image.patch_size for side in pixels.shape[1:]], np.int32)
    return _cut(places, 1, image.merge_size, channels_last=False)


def _cut(planes: NDArray[T], size: int, merge: int, channels_last: bool) -> NDArray[T]:
    count, height, width = planes.shape
    rows, columns = height // (merge * size), width // (merge * size)
    grid = planes.reshape(count, rows, merge, size, columns, merge, size)
    by_patch = grid.transpose(1, 4, 2, 5, *((3, 6, 0) if channels_last else (0, 3, 6)))
    return np.ascontiguousarray(by_patch).reshape(-1, count * size * size)


def look_up(ops: Backend, table: Projection, rows: NDArray[np.integer]) -> Tensor:
    return ops.embed(table.weights, np.ascontiguousarray(rows, np.int32))


def by_place_in_token(ops: Backend, x: Tensor, tokens: int, image: ImageConfig) -> list[Tensor]:
    """[patches, hidden] -> a copy of every token's first patch, of its second, and so on."""
    each = image.merge_size**2
    rows = (np.arange(place, tokens * each, each, np.int32) for place in range(each))
    return [ops.take_rows(x, some) for some in rows]


def sum_of_patches(ops: Backend, x: Tensor, tokens: int, image: ImageConfig) -> Tensor:
    """[patches, hidden] -> [tokens, hidden]."""
    return reduce(ops.add, by_place_in_token(ops, x, tokens, image))


def axial_frequencies(theta: float, head_dim: int) -> Floats:
    """Half of the pairs follow a patch's row, and the rest its column at the same rates."""
    rates = theta ** -(np.arange(0, head_dim // 2, 2) / (head_dim // 2))
    return np.kron(np.eye(2), rates).astype(np.float32)


def activation_values(image: ImageConfig, hidden: int, inner: int, output: int) -> int:
    """Returns the most numbers that encoding the largest image holds, its result aside."""
    patches = image.most_tokens * image.merge_size**2
    # The stream twice, its norm, q, k and v, the back end's copy of k and v, and the result.
    attention = patches * 9 * hidden
    mlp = min(patches, SLICE_PATCHES) * 3 * (hidden + inner)
    projector = image.most_tokens * output
    pixels = patches * 3 * image.patch_size**2
    return 2 * pixels + max(attention, 3 * patches * hidden + max(mlp, projector))


def vision_section(outer: RawConfig) -> RawConfig:
    if "vision_config" not in outer:
        outer.reject("vision_config", "an object")
    return outer.section("vision_config")


def require_projector(metadata: RawConfig, *kinds: str) -> str:
    """Returns the kind of vision part that an mmproj file holds, which must be one of these."""
    key = "clip.vision.projector_type"  # in a file that holds an audio part too
    key = key if key in metadata else "clip.projector_type"
    if (kind := metadata.text(key)) not in kinds:
        metadata.refuse(key, f"which is another model's vision part, not {kinds[0]},")
    return kind


def check_heads(raw: RawConfig, width: int, heads: int, multiple: int) -> None:
    if width % (multiple * heads):
        raise CheckpointError(
            f"{raw.where} describes {heads} heads over a width of {width}, but each must have a "
            f"multiple of {multiple} dimensions. Correct the file or download it again."
        )


def stored_shape(stored: Stored, ending: str) -> tuple[int, ...]:
    """Returns the shape of the first tensor whose name ends so, or () if there is none."""
    return next((tensor.shape for name, tensor in stored.items() if name.endswith(ending)), ())


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Says whether a convolution of three channels is stored as MLX stores it."""
    return len(shape) > 3 and shape[-1] == 3 != shape[1]


def token_id(settings: RawConfig, *keys: str) -> int | None:
    key = next((key for key in keys if key in settings), None)
    if key is None:
        return None
    token = settings.get(key)
    if type(token) is not int:
        settings.reject(key, "a token id")
    return token if token >= 0 else None  # some releases leave it to the tokenizer with -1
