"""The terms in which a model declares its tensors.

Planning, adapters, `inspect`, the memory plan, sharding and loading all follow from a declaration.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Layout(StrEnum):
    """A convention for a checkpoint's config and for its tensors' names."""

    HUGGING_FACE = "Hugging Face"
    GGUF = "GGUF"
    MISTRAL = "Mistral"
    OPENNMT = "OpenNMT-py"


Name = str | tuple[str, ...] | None
"""A tuple holds the names that different writers use, the usual one first."""


class Names(NamedTuple):
    """What each layout calls one thing; None where a layout never stores it.

    In an expert's name, `{}` stands for its number. A name without it is that of all of a layer's
    experts, stacked along a first axis.
    """

    hugging_face: Name
    gguf: Name = None
    mistral: Name = None
    opennmt: Name = None

    def of(self, layout: Layout) -> tuple[str, ...]:
        name: Name = getattr(self, layout.name.lower())
        return (name,) if isinstance(name, str) else name or ()


@dataclass(frozen=True, eq=False)
class Axis:
    """A dimension of a layer's tensors that tensor-parallel ranks divide among themselves.

    Heads go with the layer's attention, and may have any width. Units are the inputs of one
    matrix, and are cut between its quantization groups; the tensors that produce them must be
    declared with the same `Axis` object.
    """

    size: int
    split: Literal["query heads", "kv heads", "units"]


Size = int | Axis | tuple[Axis, ...] | None
"""Every rank holds all of an int. A tuple is the rows of a tensor that is stored fused, part after
part. None leaves the size to the file, as for a vocabulary."""


class HeadRows(NamedTuple):
    """A run of each head's rows of a matrix, which is loaded as a small matrix for each head."""

    name: str
    rows: int
    transposed: bool = False


@dataclass(frozen=True)
class TensorSpec:
    """A vector, or a matrix of [outputs, inputs] in any quantization scheme."""

    role: str  # the model's own name for it, which is unique in its layer
    shape: tuple[Size] | tuple[Size, int | Axis]
    _: KW_ONLY
    fuse: str | None = None  # matrices with the same name here load as one, outputs side by side
    biased: bool = False  # it must have a bias; one that is stored is applied in any case
    feeds: str | tuple[str, ...] = ()  # of a norm: the matrices that read it, by role or `fuse`
    reorder: Callable[[int], NDArray[np.intp]] | None = None  # row count -> stored row of each row
    reorder_inputs: Callable[[int], NDArray[np.intp]] | None = None  # the same for columns
    taps: int = 0  # a vector that is stored as [channels, taps], with any other axes of 1
    convolution: bool = False  # may be stored as [outputs, channels, side, side]
    stored_as: tuple[int, ...] | None = None  # it may have this shape, with its values in order
    transposed: bool = False  # it is stored as [inputs, outputs], and never quantized
    unbounded: bool = False  # a vector of limits, which may be infinite
    stack: int = 0  # may be stored as [stack, outputs / stack, inputs]
    experts: int = 0  # if set, each of so many experts has such a matrix
    alternates: bool = False  # stored joined, the fused matrices take turns row by row
    inputs_first: bool = False  # as a bare parameter, a stack is [experts, inputs, outputs]
    table: bool = False  # tokens look up its rows, as in the embedding; only the first rank has it
    routes: bool = False  # it sets gates: never quantized on load, and its outputs are float32
    by_head: tuple[HeadRows, ...] = ()  # it loads as these, each of which is a `GroupedLinear`
    convert: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None  # a vector's values

    @property
    def sizes(self) -> tuple[int | None, ...]:
        return tuple(
            size if size is None or isinstance(size, int) else sum(a.size for a in axes_of(size))
            for size in self.shape
        )


class Slot(NamedTuple):
    """A tensor's place in a model."""

    role: str
    layer: int | None = None
    expert: int | None = None


EMBEDDING, HEAD = Slot("embedding"), Slot("head")
"""Every language model declares these two. They may be tied, and they decide the vocabulary."""


@dataclass(frozen=True)
class Declaration:
    """Every tensor of a language model, or of a vision tower.

    A name to `fuse` under may be among the `names`, for files that store the matrices joined.
    """

    outer: Sequence[TensorSpec]  # those outside the layers
    layers: Sequence[Sequence[TensorSpec]]
    names: Mapping[str, Names]  # each role's module, without the layer's prefix or `.weight`
    layer_prefix: Names  # what stands before a layer's number
    unused: Collection[str] = ()  # stored tensors that are known to play no part
    idle: Collection[Slot] = ()  # modules that the model lacks, but that a writer may have stored

    def slots(self) -> dict[Slot, TensorSpec]:
        inner = {Slot(spec.role, i): spec for i, specs in enumerate(self.layers) for spec in specs}
        return {Slot(spec.role): spec for spec in self.outer} | inner


def axes_of(size: Size) -> tuple[Axis, ...]:
    """Returns the parts of a size that ranks divide, which are none if each holds all of it."""
    return size if isinstance(size, tuple) else (size,) if isinstance(size, Axis) else ()
