"""From a file's bytes to what a person would see in it: upright, opaque, 8-bit RGB."""

import io
import re
import struct
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.Image import Transpose

from halfbyte.images.parts import ImageError

# Chosen here and not by `Image.open`, so that no other decoder ever sees a stranger's bytes.
_DECODERS: dict[re.Pattern[bytes], Callable[[io.BytesIO], Image.Image]] = {
    re.compile(rb"\x89PNG\r\n\x1a\n"): PngImagePlugin.PngImageFile,
    re.compile(rb"\xff\xd8\xff"): JpegImagePlugin.JpegImageFile,
    re.compile(rb"RIFF....WEBP", re.DOTALL): WebPImagePlugin.WebPImageFile,
    re.compile(rb"GIF8[79]a"): GifImagePlugin.GifImageFile,
}
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_LONGEST_SIDE = 65_535  # as in JPEG and GIF; every row costs memory, however short it is


def decode(source: object, max_pixels: int) -> Image.Image:
    """Returns the picture in a file's bytes or an open image; of an animation, the first frame."""
    try:
        image = _open(source, max_pixels)
        _check_size(*image.size, max_pixels)
        image.load()
        turn = _turn(image)
        image = _on_white(_in_8_bits(image))
        return image if turn is None else image.transpose(turn)
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"has over {max_pixels:,} pixels, the limit; scale it down.") from None
    except Exception as error:  # decoders raise anything, SyntaxError included
        detail = " ".join(str(error).split())[:100] or type(error).__name__
        raise ImageError(f"is cut short or damaged: {detail}; send the whole file.") from None


def _open(source: object, max_pixels: int) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, bytes):
        raise ImageError('must look like {"type": "image_url", "image_url": {"url": "..."}}.')
    for signature, decoder in _DECODERS.items():
        if signature.match(source):
            if decoder is PngImagePlugin.PngImageFile:
                _check_png_headers(source, max_pixels)
            return decoder(io.BytesIO(source))
    raise ImageError("is not a PNG, JPEG, WebP or GIF file; convert it to one of those.")


def _check_png_headers(data: bytes, max_pixels: int) -> None:
    """Checks a PNG's sizes first, since opening an animated one fills the canvas it declares."""
    position = 8
    while position + 16 <= len(data):
        length, kind, width, height = struct.unpack_from(">I4sII", data, position)
        if kind == b"IHDR":
            _check_size(width, height, max_pixels)
        elif kind == b"IDAT":
            return
        position += length + 12


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if not width or not height:
        raise ImageError("has no pixels.")
    if width * height > max_pixels or max(width, height) > _LONGEST_SIDE:
        raise ImageError(
            f"is {width} by {height} pixels, and the limit is {max_pixels:,} in all and "
            f"{_LONGEST_SIDE:,} on a side; scale it down."
        )


def _turn(image: Image.Image) -> Transpose | None:
    with suppress(Exception):  # viewers show a picture whose metadata is broken as it is stored
        return _UPRIGHT.get(image.getexif().get(Tag.Orientation, 1))
    return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey down. Pillow's own conversion clips it, which turns nearly all white."""
    if image.mode in ("I", "F"):
        raise ImageError(f"has mode {image.mode}, which has no set range; convert it to RGB.")
    if not image.mode.startswith("I;16"):
        return image
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
