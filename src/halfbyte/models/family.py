"""What a family of language models, or a vision tower, has to provide.

Each is the subclass of a config. It reads itself from a checkpoint, declares its tensors, and
builds its forward pass from them once they are loaded. `registry.py` lists the families.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

from halfbyte.backends.protocol import Backend, Floats, Tensor
from halfbyte.checkpoint.config import ImageConfig, ModelConfig, TowerConfig
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.configs.hugging_face import Wrapper
from halfbyte.checkpoint.containers.container import Tensor as StoredTensor
from halfbyte.checkpoint.declaration import Declaration, Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models.mtp import StoredHead
from halfbyte.models.transformer import Transformer

Loaded = Mapping[str, Any]
"""Tensors on a device, by role or by the name they fuse under. A vector is a `Tensor`, a matrix a
`Projection`, experts' matrices a `GroupedProjection`, and the embedding an `Embedding`."""

Stored = Mapping[str, StoredTensor]
Encoding = Generator[None, None, Tensor]


class ImageEncoder(Protocol):
    """A loaded vision tower."""

    def __call__(self, ops: Backend, pixels: Floats) -> Encoding:
        """[3, height, width] -> [image tokens, hidden], row by row.

        It yields after about a step's worth of work, so that other requests go on meanwhile.
        """

    def warm_up_shapes(self, count: int) -> list[tuple[int, int, int]]:
        """Returns the shapes of pixels with about that many patches, and that many tokens."""


class Tower(TowerConfig, ABC):
    """A kind of vision tower, with the projector that follows it."""

    title: ClassVar[str]  # as the names of transformers' image processors begin
    wrappers: ClassVar[Mapping[str, Wrapper]]  # the model types that join it to a language model
    prefixes: ClassVar[tuple[str, ...]]  # its top-level modules among a language model's tensors
    unused: ClassVar[tuple[str, ...]] = ()  # glob patterns for stored tensors that play no part

    @classmethod
    @abstractmethod
    def read(
        cls,
        layout: Layout,
        raw: RawConfig,
        stored: Stored,
        text: ModelConfig,
        notes: list[str],
    ) -> "Tower":
        """Reads a whole config file or an mmproj's metadata. `stored` holds the tower's tensors."""

    @abstractmethod
    def read_processor(self, settings: RawConfig) -> ImageConfig:
        """Returns `image` as the settings of transformers' image processor change it."""

    @abstractmethod
    def tensors(self, layout: Layout) -> Declaration:
        """Declares the tensors, as that layout stores them."""

    @abstractmethod
    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> ImageEncoder: ...

    @abstractmethod
    def activation_values(self) -> int:
        """Returns the most numbers that encoding the largest image holds, its result aside."""


class Family(ModelConfig, ABC):
    """Language models that share their tensors and their forward pass."""

    titles: ClassVar[tuple[str, ...]]  # the names that people know its models by
    architectures: ClassVar[Mapping[Layout, Collection[str]]]  # as each layout's config names them
    tower: ClassVar[type[Tower] | None] = None
    other_parts: ClassVar[tuple[str, ...]] = ()  # top-level modules that are never run
    tied_by_default: ClassVar[bool] = False  # if its own config.json does not say

    @classmethod
    def accepts(cls, description: Description) -> bool:
        return description.architecture in cls.architectures.get(description.layout, ())

    @classmethod
    @abstractmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        """Honours or refuses every setting that affects the result, and notes what it assumes."""

    @abstractmethod
    def tensors(self, description: Description) -> Declaration:
        """Declares the tensors, as the described checkpoint stores them."""

    def mtp_head(self, description: Description) -> StoredHead | None:
        """Declares the checkpoint's MTP head, if it has one. `build` gets it as the last layer."""
        return None

    @abstractmethod
    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        """Assembles the model. On one of several ranks, the heads and tensors are its share."""
