"""Pixtral's vision tower, with the patch merger of Mistral Small 3 and the projector of both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import Backend, Heads, Rotation, Tensor
from halfbyte.checkpoint.config import ImageConfig, TowerConfig
from halfbyte.checkpoint.plan import LayerPlan, Matrix, Vector, VisionPlan
from halfbyte.errors import CheckpointError
from halfbyte.models.features import Encoding
from halfbyte.models.layers import Norm, Projection
from halfbyte.models.weights import WeightLoader, fused_groups

T = TypeVar("T", bound=np.generic)

SLICE_PATCHES = 1024
"""The wide middle of a layer is computed for this many patches at a time."""

STEP_PATCHES = 4096
"""Other requests get a turn after this many patches have passed through half a layer."""


@dataclass(frozen=True)
class VisionLayer:
    """Two halves, each of which takes the residual stream, [patches, hidden]."""

    attention_norm: Norm
    qkv: Projection
    heads: Heads
    output: Projection
    mlp_norm: Norm
    gate_up: Projection
    gelu: bool
    down: Projection

    def attend(self, ops: Backend, stream: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """-> (what the heads see, the stream)"""
        x, stream = self.attention_norm(ops, stream, None)
        qkv = ops.rope(self.qkv(ops, x), self.heads, rotation)
        return ops.full_attention(qkv, self.heads), stream

    def transform(self, ops: Backend, attended: Tensor, stream: Tensor, patches: int) -> Tensor:
        activate = ops.geglu if self.gelu else ops.swiglu
        for start in range(0, patches, SLICE_PATCHES):
            stop = min(start + SLICE_PATCHES, patches)
            x = self.output(ops, ops.slice_rows(attended, start, stop))
            x, residual = self.mlp_norm(ops, x, ops.slice_rows(stream, start, stop))
            x = ops.add(self.down(ops, activate(self.gate_up(ops, x))), residual)
            stream = ops.put_rows(stream, np.arange(start, stop, dtype=np.int32), x)
        return stream


@dataclass(frozen=True)
class Projector:
    norm: Norm | None
    merger: Projection | None
    merged: int  # patches to a token
    first: Projection
    second: Projection

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        """[patches, hidden] -> [tokens, the decoder's hidden]."""
        if self.norm is not None:
            x, _ = self.norm(ops, x, None)
        if self.merger is not None:
            x = self.merger(ops, ops.merge_rows(x, self.merged))
        return self.second(ops, ops.gelu(self.first(ops, x)))


@dataclass(frozen=True)
class VisionTower:
    """An `ImageEncoder`.

    Attention sees positions only through the rotation, so patches may come in any order. They
    come token by token, which leaves those that the projector merges next to each other.
    """

    image: ImageConfig
    config: TowerConfig
    patches: Projection
    first_norm: Norm
    layers: tuple[VisionLayer, ...]
    projector: Projector

    def __call__(self, ops: Backend, pixels: NDArray[np.float32]) -> Encoding:
        count = pixels[0].size // self.image.patch_size**2
        rotation = self._rotation(ops, pixels)
        stream = self.patches(ops, ops.from_numpy(self._cut(pixels, self.image.patch_size)))
        stream, _ = self.first_norm(ops, stream, None)
        halves_a_step = -(-STEP_PATCHES // count)
        for index, layer in enumerate(self.layers):
            attended, stream = layer.attend(ops, stream, rotation)
            if (2 * index + 1) % halves_a_step == 0:
                yield
            stream = layer.transform(ops, attended, stream, count)
            del attended
            if (2 * index + 2) % halves_a_step == 0:
                yield
        return self.projector(ops, stream)

    def blank(self, patches: int) -> NDArray[np.float32]:
        """A strip of this many patches, in whole tokens, or as many as an image can have."""
        tokens = min(-(-patches // self.projector.merged), self.image.most_tokens)
        side = self.image.token_side
        return np.zeros((3, side, side * tokens), np.float32)

    def _cut(self, planes: NDArray[T], size: int) -> NDArray[T]:
        """[planes, height, width] -> [patches, planes * size * size], token by token."""
        count, height, width = planes.shape
        merge = self.image.merge_size
        rows, columns = height // (merge * size), width // (merge * size)
        grid = planes.reshape(count, rows, merge, size, columns, merge, size)
        by_patch = np.ascontiguousarray(grid.transpose(1, 4, 2, 5, 0, 3, 6))
        return by_patch.reshape(-1, count * size * size)

    def _rotation(self, ops: Backend, pixels: NDArray[np.float32]) -> Rotation:
        """A patch's row turns by the even frequencies, and its column by the odd ones."""
        dim, size = self.config.head_dim, self.image.patch_size
        exponents = np.arange(0, dim, 2).reshape(-1, 2).T.ravel() / dim
        frequencies = (self.config.rope_theta**-exponents).astype(np.float32)
        places = np.indices((pixels.shape[1] // size, pixels.shape[2] // size), np.int32)
        return ops.rotation(frequencies, 1.0, self._cut(places, 1).repeat(dim // 4, axis=1))


def load_tower(plan: VisionPlan, ops: Backend, advance: Callable[[int], None]) -> VisionTower:
    """Raises CheckpointError if the weights are damaged. They are never quantized on load."""
    config, loader = plan.config, WeightLoader(ops, None, advance)
    heads = Heads(config.heads, config.heads, config.head_dim)

    def norm(vector: Vector, eps: float = config.norm_eps) -> Norm:
        return Norm(ops.load_vector(vector.load()), eps)

    def linear(matrix: Matrix) -> Projection:
        return loader.projection([matrix])

    def layer(stored: LayerPlan) -> VisionLayer:
        qkv, output, gate_up, down = map(loader.projection, fused_groups(stored))
        first, second = norm(stored.attention_norm), norm(stored.mlp_norm)
        gelu = config.activation == "gelu"
        return VisionLayer(first, qkv, heads, output, second, gate_up, gelu, down)

    projector = Projector(
        norm(plan.projector_norm, config.projector_norm_eps) if plan.projector_norm else None,
        linear(plan.merger) if plan.merger else None,
        plan.image.merge_size**2,
        linear(plan.projector_in),
        linear(plan.projector_out),
    )
    layers = tuple(map(layer, plan.layers))
    patches, first_norm = linear(plan.patches), norm(plan.first_norm)
    tower = VisionTower(plan.image, config, patches, first_norm, layers, projector)
    if not np.isfinite(encode(tower, ops, tower.blank(4))).all():  # 0 * infinity is NaN too
        raise CheckpointError(
            "The vision tower's weights hold NaN or infinity. The file is damaged or its "
            "quantizer failed: download it again, or use another."
        )
    return tower


def encode(tower: VisionTower, ops: Backend, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """An image's features, all in one go."""
    encoding = tower(ops, pixels)
    while True:
        try:
            next(encoding)
        except StopIteration as end:
            return ops.to_numpy(end.value)


def activation_values(plan: VisionPlan) -> int:
    """The most numbers that encoding the largest image holds at a time, its result aside."""
    config, image = plan.config, plan.image
    patches = image.most_tokens * image.merge_size**2
    # The stream twice, its norm, q, k and v, the back end's copy of k and v, and the result.
    attention = patches * 9 * config.hidden_size
    mlp = min(patches, SLICE_PATCHES) * 3 * (config.hidden_size + config.intermediate_size)
    projector = image.most_tokens * plan.projector_out.shape[1]
    pixels = patches * plan.patches.shape[1]
    return 2 * pixels + max(attention, 3 * patches * config.hidden_size + max(mlp, projector))
