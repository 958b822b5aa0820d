"""The features of the images that a model has been shown, made a little at a time."""

from halfbyte.backends.protocol import Backend, ImageRows, Tensor
from halfbyte.errors import RequestError
from halfbyte.image import Image
from halfbyte.models.family import Encoding, ImageEncoder

IDLE_FEATURE_ROWS = 12_320
"""How many rows are kept for images that may come again: four of Mistral Small's largest."""


class FeatureStore:
    def __init__(self, ops: Backend, encoder: ImageEncoder | None) -> None:
        self._ops = ops
        self._encoder = encoder
        self._waiting: dict[bytes, Image] = {}
        self._encodings: dict[bytes, Encoding] = {}
        self._features: dict[bytes, Tensor] = {}

    def open(self, image: Image) -> None:
        self._waiting[image.key] = image

    def advance(self, key: bytes) -> bool:
        if key in self._features:
            return True
        if self._encoder is None:
            raise RequestError("This model has no vision part, so it takes no images.")
        # Taken out while it runs: an interrupt ends a generator, and the next call starts over.
        encoding = self._encodings.pop(key, None)
        encoding = encoding or self._encoder(self._ops, self._waiting[key].pixels)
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
