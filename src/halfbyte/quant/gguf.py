"""GGUF's block types. A row is a run of blocks, each with its own scales, laid out as below.

Q4_0, Q5_0, Q8_0   d * (code - middle)                     32 weights a block
Q2_0, TQ2_0        d * (code - 1)                          64; 256
Q4_1, Q5_1         d * code + m                            32
Q2_K, Q4_K, Q5_K   d * scale * code - dmin * min           256, in groups of 16 (Q2_K) or 32
Q3_K, Q6_K         d * scale * (code - middle)             256, in groups of 16
IQ4_NL, IQ4_XS     d * scale * LEVELS[code]                32 with no scale; 256 in groups of 32
MXFP4              2 ** (d - 127) * E2M1[code]             32
NVFP4              d * E2M1[code]                          64, with a float8 d for each 16

NVFP4's `weight` may have a `scale` beside it, which multiplies all of it. The types that have a
grid are in `gguf_codebooks`.

Codes are stored in planes: the lowest bits of a run of bytes hold consecutive weights, the next
bits of the same bytes hold the weights after those, and so on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from halfbyte.quant.factors import finite, negated, read_finite
from halfbyte.quant.gguf_codebooks import CODEBOOK_TYPES, CodebookType
from halfbyte.quant.module import Module, check_shape, matrix_shape
from halfbyte.quant.nvfp4 import E2M1
from halfbyte.quant.packing import BlockBits, steps
from halfbyte.quant.planned import PlannedMatrix, Shape
from halfbyte.quant.stored import DTYPES, StoredTensor
from halfbyte.quant.weight import Array, Factor, QuantizedWeight

_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_SLAB_BYTES = 1 << 18
# Masks that work on the four bytes of a word at once.
_LOW_2, _LOW_4, _LOW_6, _BITS_4_5 = 0x03030303, 0x0F0F0F0F, 0x3F3F3F3F, 0x30303030


Members = dict[str, Array]  # each contiguous [rows, blocks]


def _words(blocks: Members) -> Array:
    """The packed scales as contiguous uint32 [words in a block, rows, blocks]."""
    packed = blocks["scales"][..., None].view(np.uint32)
    return np.ascontiguousarray(np.moveaxis(packed, -1, 0))


def _bytes(*words: Array) -> Array:
    """The inverse of `_words`, as uint8 [rows, groups]."""
    return np.stack(words, axis=-1).reshape(len(words[0]), -1).view(np.uint8)


def _q2_k_scales(blocks: Members) -> tuple[Array, Array]:
    """A byte a group: the scale in its low nibble, the min in its high one."""
    packed = blocks["scales"].view(np.uint8)
    return packed & 15, packed >> 4


def _q3_k_scales(blocks: Members) -> tuple[Array, None]:
    """16 of 6 bits, plus 32: low nibbles in planes over 8 bytes, the top bits over 4 more."""
    first, second, top = _words(blocks)
    lows = (first, second, first >> 4, second >> 4)
    words = [low & _LOW_4 | (top >> 2 * i & _LOW_2) << 4 for i, low in enumerate(lows)]
    return _bytes(*words).view(np.int8) - 32, None


def _q4_k_scales(blocks: Members) -> tuple[Array, Array]:
    """8 scales and 8 mins of 6 bits. The first four of each have a byte, whose top two bits
    complete the nibbles that the last four have in bytes 8 to 11."""
    scales, mins, nibbles = _words(blocks)
    return (
        _bytes(scales & _LOW_6, nibbles & _LOW_4 | scales >> 2 & _BITS_4_5),
        _bytes(mins & _LOW_6, nibbles >> 4 & _LOW_4 | mins >> 2 & _BITS_4_5),
    )


def _q6_k_scales(blocks: Members) -> tuple[Array, None]:
    return blocks["scales"].view(np.int8), None


def _iq4_xs_scales(blocks: Members) -> tuple[Array, None]:
    """8 of 6 bits, plus 32: consecutive nibbles, and consecutive pairs of top bits."""
    nibbles = blocks["scales"].view(np.uint8).astype(np.uint16)
    pairs = blocks["scales_h"].view(np.uint8).astype(np.uint32)
    low = (nibbles | nibbles << 4) & 0x0F0F
    pairs |= pairs << 12
    top = (pairs | pairs << 6) & _LOW_2
    return (low.view(np.uint32) | top << 4).view(np.int8) - 32, None


@dataclass(frozen=True)
class _Planes:
    """`width` bits of each code, in the block's member `name`, in planes over `run` bytes."""

    name: str
    width: int
    run: int


@dataclass(frozen=True)
class _BlockType:
    weights: int
    members: dict[str, str]  # in order, with their NumPy types
    planes: tuple[_Planes, ...]  # the code's lowest bits first
    group: int = 32
    middle: int | None = None
    signed: bool = False
    levels: Array | None = None
    unpack_scales: Callable[[Members], tuple[Array, Array | None]] | None = None
    d_type: str = "F16"

    @property
    def bits(self) -> int:
        return sum(planes.width for planes in self.planes)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(list(self.members.items()))

    def nbytes(self, shape: Shape) -> int:
        """Returns what a matrix takes once loaded, when each group's scale has a byte."""
        terms = 2 if {"m", "dmin"} & self.members.keys() else 1
        groups = self.weights // self.group if self.unpack_scales else 0
        block_bytes = self.weights * self.bits // 8 + terms * (self.dtype["d"].itemsize + groups)
        return shape[0] * shape[1] // self.weights * block_bytes

    def load(self, tensor: StoredTensor) -> QuantizedWeight:
        raw, shape = tensor.read(), matrix_shape(tensor)
        blocks = _all_but_codes(raw.view(self.dtype), self)

        def per_block(values: Array) -> Factor:
            return Factor(finite(values, tensor), shape[1] // values.shape[1])

        def per_group(values: Array | None) -> Factor | None:
            return None if values is None else Factor(values, self.group)

        scales, mins = self.unpack_scales(blocks) if self.unpack_scales else (None, None)
        offset = None
        if "m" in self.members:
            offset = per_block(negated(blocks["m"]))
        elif "dmin" in self.members:
            offset = per_block(blocks["dmin"])
        d = blocks["d"]
        if self.d_type == "F8_E4M3":  # ggml ignores its sign bit
            d = d.view(np.uint8) & 0x7F
        return QuantizedWeight(
            tuple(bits.field(raw, self.dtype.itemsize) for bits in self._code_bits),
            per_block(d.view(DTYPES[self.d_type])),
            subscale=per_group(scales),
            zero=Factor.constant(self.middle, shape) if self.middle else None,
            offset=offset,
            suboffset=per_group(mins),
            table=self.levels,
        )

    @cached_property
    def _code_bits(self) -> tuple[BlockBits, ...]:
        return tuple(map(self._locate, self.planes))

    def _locate(self, planes: _Planes) -> BlockBits:
        members = self.dtype.fields
        assert members is not None
        start = members[planes.name][1]
        run, weight = divmod(steps(self.weights), planes.run * 8 // planes.width)
        plane, byte = divmod(weight, planes.run)
        starts = 8 * (start + run * planes.run + byte) + plane * planes.width
        return BlockBits(planes.width, starts, 0x80 if self.signed else 0)


_NIBBLES = _Planes("qs", 4, 16)
_FIFTH_BITS = _Planes("qh", 1, 1)

BLOCK_TYPES: dict[str, _BlockType | CodebookType] = {
    "Q4_0": _BlockType(32, {"d": "f2", "qs": "V16"}, (_NIBBLES,), middle=8),
    "Q4_1": _BlockType(32, {"d": "f2", "m": "f2", "qs": "V16"}, (_NIBBLES,)),
    "Q5_0": _BlockType(
        32, {"d": "f2", "qh": "V4", "qs": "V16"}, (_NIBBLES, _FIFTH_BITS), middle=16
    ),
    "Q5_1": _BlockType(
        32, {"d": "f2", "m": "f2", "qh": "V4", "qs": "V16"}, (_NIBBLES, _FIFTH_BITS)
    ),
    "Q8_0": _BlockType(
        32, {"d": "f2", "qs": "V32"}, (_Planes("qs", 8, 32),), middle=128, signed=True
    ),
    "Q2_K": _BlockType(
        256,
        {"scales": "V16", "qs": "V64", "d": "f2", "dmin": "f2"},
        (_Planes("qs", 2, 32),),
        group=16,
        unpack_scales=_q2_k_scales,
    ),
    "Q3_K": _BlockType(
        256,
        {"qh": "V32", "qs": "V64", "scales": "V12", "d": "f2"},
        (_Planes("qs", 2, 32), _Planes("qh", 1, 32)),
        group=16,
        middle=4,
        unpack_scales=_q3_k_scales,
    ),
    "Q4_K": _BlockType(
        256,
        {"d": "f2", "dmin": "f2", "scales": "V12", "qs": "V128"},
        (_Planes("qs", 4, 32),),
        unpack_scales=_q4_k_scales,
    ),
    "Q5_K": _BlockType(
        256,
        {"d": "f2", "dmin": "f2", "scales": "V12", "qh": "V32", "qs": "V128"},
        (_Planes("qs", 4, 32), _Planes("qh", 1, 32)),
        unpack_scales=_q4_k_scales,
    ),
    "Q6_K": _BlockType(
        256,
        {"qs": "V128", "qh": "V64", "scales": "V16", "d": "f2"},
        (_Planes("qs", 4, 64), _Planes("qh", 2, 32)),
        group=16,
        middle=32,
        unpack_scales=_q6_k_scales,
    ),
    "IQ4_NL": _BlockType(32, {"d": "f2", "qs": "V16"}, (_NIBBLES,), levels=_IQ4_LEVELS),
    "IQ4_XS": _BlockType(
        256,
        {"d": "f2", "scales_h": "V2", "scales": "V4", "qs": "V128"},
        (_NIBBLES,),
        levels=_IQ4_LEVELS,
        unpack_scales=_iq4_xs_scales,
    ),
    **CODEBOOK_TYPES,
    "Q2_0": _BlockType(64, {"d": "f2", "qs": "V16"}, (_Planes("qs", 2, 1),), group=64, middle=1),
    "TQ2_0": _BlockType(
        256, {"qs": "V64", "d": "f2"}, (_Planes("qs", 2, 32),), group=256, middle=1
    ),
    "MXFP4": _BlockType(32, {"d": "u1", "qs": "V16"}, (_NIBBLES,), levels=E2M1, d_type="F8_E8M0"),
    "NVFP4": _BlockType(
        64,
        {"d": "V4", "qs": "V32"},
        (_Planes("qs", 4, 8),),
        group=16,
        levels=E2M1,
        d_type="F8_E4M3",
    ),
}


def plan(module: Module) -> PlannedMatrix:
    tensor = module.take("weight")
    kind, shape = BLOCK_TYPES[tensor.dtype], matrix_shape(tensor)
    module.check_expected(tensor, shape)
    multiplier = module.take_optional("scale", ["F32"]) if tensor.dtype == "NVFP4" else None
    if multiplier:
        check_shape(multiplier, (1,), ())

    def load() -> QuantizedWeight:
        weight = kind.load(tensor)
        if multiplier is None:
            return weight
        scale = Factor.constant(read_finite(multiplier).item(), shape)
        return replace(weight, scale=scale, subscale=weight.scale)

    planned = module.planned(f"GGUF {tensor.dtype}", shape, kind.bits, kind.group, load)
    return replace(planned, nbytes=kind.nbytes(shape) + (4 * shape[0] if multiplier else 0))


def _all_but_codes(blocks: Array, kind: _BlockType) -> Members:
    """Copies out the scales a slab at a time, so that the file is read through only once."""
    names = kind.members.keys() - {planes.name for planes in kind.planes}
    members = {name: np.empty(blocks.shape, kind.members[name]) for name in names}
    rows = max(1, _SLAB_BYTES // blocks[0].nbytes)
    for start in range(0, len(blocks), rows):
        for name, values in members.items():
            values[start : start + rows] = blocks[name][start : start + rows]
    return members
