"""An image as a model takes it. Text code makes these; the engine and the vision tower use them."""

import hashlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Image:
    """An image's resized and normalized pixels. Two are equal when their pixels are."""

    key: bytes
    pixels: NDArray[np.float32] = field(compare=False, repr=False)  # [3, height, width]

    @classmethod
    def of(cls, pixels: NDArray[np.float32]) -> Self:
        pixels = np.ascontiguousarray(pixels, np.float32)
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(pixels.data)
        return cls(digest.digest(), pixels)


@dataclass(frozen=True)
class PlacedImage:
    """Row i of the image's features stands in for the prompt's token at `positions[i]`."""

    image: Image
    positions: tuple[int, ...]  # rising: the grid of image tokens, row by row
