"""Resizing and normalizing, as mistral-common and transformers each do it.

For Mistral's models both call their filter bicubic. mistral-common's is OpenCV's: four taps at any
scale, in floats that may overshoot. transformers' are Pillow's, which widen as they shrink, and
work in bytes.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfbyte.checkpoint.config import ImageConfig

_SHARPNESS = -0.75  # OpenCV's choice of the free parameter in Keys' cubic kernel


def to_pixels(image: Image.Image, config: ImageConfig) -> NDArray[np.float32]:
    """Returns the picture as [3, height, width], stretched to fill its grid of tokens."""
    width, height = (tokens * config.token_side for tokens in config.grid(*image.size))
    if config.as_mistral_common:
        planes = [_stretch(np.asarray(band), height).T for band in image.split()]
        planes = [_stretch(np.ascontiguousarray(plane), width).T for plane in planes]
    else:
        resized = image.resize((width, height), config.resample)
        planes = [np.asarray(band) for band in resized.split()]
    pixels = np.array(planes, np.float32, order="C")
    pixels /= np.float32(255)
    pixels -= np.array(config.mean, np.float32)[:, None, None]
    pixels /= np.array(config.std, np.float32)[:, None, None]
    return pixels


def _stretch(plane: NDArray[np.uint8 | np.float32], rows: int) -> NDArray[np.float32]:
    """[any, columns] -> [rows, columns]. Past its edges a plane repeats them."""
    centres = (np.arange(rows) + 0.5) * (len(plane) / rows) - 0.5
    taps = np.floor(centres).astype(np.intp) + np.arange(-1, 3)[:, None]
    x, a = np.abs(taps - centres), _SHARPNESS
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
    result = np.zeros((rows, plane.shape[1]), np.float32)
    for tap, weight in zip(taps.clip(0, len(plane) - 1), weights.astype(np.float32), strict=True):
        result += plane[tap] * weight[:, None]
    return result
