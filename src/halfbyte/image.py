"""An image as a model takes it. Text code makes these; the engine and the vision tower use them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Image:
    """An image's resized and normalized pixels. Two are equal when their pixels are."""

    key: bytes
    pixels: NDArray[np.float32] = field(compare=False, repr=False)  # [3, height, width]
    adapter: int = 0  # whose vision tower reads it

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
    columns: int = 1  # of that grid


def image_around(images: Iterable[PlacedImage], position: int) -> range | None:
    """Returns the positions of any image that a cut just before `position` would divide."""
    for placed in images:
        if placed.positions[0] < position <= placed.positions[-1]:
            return range(placed.positions[0], placed.positions[-1] + 1)
    return None


def on_three_axes(positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """[tokens] -> [tokens, 3]: text has one position for its time, its row and its column."""
    return positions[:, None].repeat(3, axis=1)


def move_to_grid(axes: NDArray[np.int32], images: Iterable[PlacedImage], start: int) -> None:
    """Changes `on_three_axes` of the positions from `start` on, to allow for a prompt's images.

    An image's tokens all have its first one's position, plus their row on the second axis and their
    column on the third. The text after it goes on from the largest of those.
    """
    behind = 0
    for placed in images:
        first, tokens, columns = placed.positions[0] - start, len(placed.positions), placed.columns
        saved = tokens - max(tokens // columns, columns)
        if first + tokens <= 0:
            behind += saved
        elif first < len(axes):
            index = np.arange(max(-first, 0), min(tokens, len(axes) - first), dtype=np.int32)
            places = np.stack([np.zeros_like(index), *np.divmod(index, columns)], axis=1)
            axes[first + index] += places - index[:, None]
            axes[first + tokens :] -= saved
    axes -= behind
