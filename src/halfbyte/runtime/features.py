"""The features of the images that a model has been shown, made a little at a time."""

from collections.abc import Mapping

from halfbyte.backends.protocol import Backend, ImageRows, Tensor
from halfbyte.errors import RequestError
from halfbyte.image import Image
from halfbyte.models.family import Encoding, ImageEncoder

IDLE_FEATURE_ROWS = 12_320
"""How many rows are kept for images that may come again: four of Mistral Small's largest."""


class FeatureStore:
    def __init__(self, ops: Backend, towers: Mapping[int, ImageEncoder]) -> None:
        """`towers` has the model's under 0, and those that adapters change under their numbers."""
        self._ops = ops
        self._towers = towers
        self._waiting: dict[bytes, Image] = {}
        self._encodings: dict[bytes, Encoding] = {}
        self._features: dict[bytes, Tensor] = {}

    def open(self, image: Image) -> None:
        self._waiting[image.key] = image

    def advance(self, key: bytes) -> bool:
        if key in self._features:
            return True
        if not self._towers:
            raise RequestError("This model has no vision part, so it takes no images.")
        # Taken out while it runs: an interrupt ends a generator, and the next call starts over.
        encoding, image = self._encodings.pop(key, None), self._waiting[key]
        tower = self._towers.get(image.adapter) or self._towers[0]
        encoding = encoding or tower(self._ops, image.pixels)
        try:
            next(encoding)
        except StopIteration as end:
            self._features[key] = end.value
            del self._waiting[key]
            return True
        self._encodings[key] = encoding
        return False

    def close(self, key: bytes) -> None:
        for held in (self._waiting, self._encodings, self._features):
            held.pop(key, None)

    def rows(self, image: ImageRows) -> Tensor:
        stop = image.first_feature + len(image.rows)
        return self._ops.slice_rows(self._features[image.key], image.first_feature, stop)
