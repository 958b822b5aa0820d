import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from halfbyte.images.decoding import decode
from halfbyte.images.parts import ImageError
from tests.support.images import noise, saved

KINDS = ["PNG", "JPEG", "WEBP", "GIF"]
WHITE, RED = [255, 255, 255], [200, 30, 30]


def seen(source, max_pixels=2**26):
    image = decode(source, max_pixels)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth, colour_type, rows=b"", extra=b""):
    """By hand, for what Pillow does not write."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in KINDS),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("WEBP", "RGBA", {"lossless": True}),
    ],
)
def test_a_colour_survives(kind, mode, options):
    data = saved(Image.new("RGB", (20, 10), tuple(RED)).convert(mode), kind, quality=100, **options)
    assert seen(data).shape == (10, 20, 3)
    assert np.abs(seen(data) - RED).max() <= 3


@pytest.mark.parametrize(
    ("kind", "mode", "level"), [("PNG", "L", 90), ("JPEG", "L", 90), ("PNG", "1", 255)]
)
def test_grey_becomes_three_equal_channels(kind, mode, level):
    assert (seen(saved(Image.new(mode, (8, 8), level), kind)) == level).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(24, 16), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape == ((24, 16, 3) if orientation > 4 else (16, 24, 3))
    assert np.array_equal(seen(data), expected)
    assert np.array_equal(seen(Image.open(io.BytesIO(data))), expected)


def test_broken_metadata_does_not_cost_the_picture():
    assert seen(saved(noise(24, 16), "JPEG", exif=b"Exif\0\0nonsense")).shape == (16, 24, 3)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")])
def test_alpha_is_flattened_onto_white(kind, mode):
    image = Image.new(mode, (3, 1))
    image.putalpha(Image.frombytes("L", (3, 1), bytes([0, 128, 255])))
    assert seen(saved(image, kind, lossless=True)).tolist() == [[WHITE, [127] * 3, [0] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(kind):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0, 0, 0, *RED])
    assert seen(saved(image, kind, transparency=0)).tolist() == [[WHITE, RED]]


def test_a_transparent_colour_is_white():
    image = Image.frombytes("RGB", (2, 1), bytes([1, 2, 3, *RED]))
    assert seen(saved(image, transparency=(1, 2, 3))).tolist() == [[WHITE, RED]]


@pytest.mark.parametrize(
    ("colour_type", "samples", "extra", "expected"),
    [
        (0, [0, 90, 255], b"", [[0] * 3, [90] * 3, WHITE]),
        (0, [7, 90], chunk(b"tRNS", bytes([7, 7])), [WHITE, [90] * 3]),
        (2, RED, b"", [RED]),
        (4, [90, 255, 90, 0], b"", [[90] * 3, WHITE]),
        (6, [*RED, 255, *RED, 0], b"", [RED, WHITE]),
    ],
    ids=["grey", "grey with a key", "colour", "grey and alpha", "colour and alpha"],
)
def test_sixteen_bits_are_scaled_and_not_clipped(colour_type, samples, extra, expected):
    row = b"\0" + (np.array(samples) * 257).astype(">u2").tobytes()
    assert seen(png(len(expected), 1, 16, colour_type, row, extra)).tolist() == [expected]


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in (tuple(RED), "blue"))
    data = saved(first, kind, save_all=True, append_images=[second])
    assert np.abs(seen(data) - RED).max() <= 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_file_that_is_cut_short_is_refused(kind, share):
    data = saved(noise(64, 64), kind)
    with pytest.raises(ImageError, match="cut short or damaged"):
        seen(data[: int(len(data) * share)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_no_damage_gives_another_kind_of_error(kind):
    whole, random, survivors = saved(noise(16, 16), kind), np.random.default_rng(0), 0
    for _ in range(200):
        data = bytearray(whole)
        data[random.integers(min(len(data), 200))] = random.integers(256)
        with suppress(ImageError):
            survivors += seen(bytes(data), 10_000).size > 0
    assert survivors < 200


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS", "ICO", "PPM"])
def test_no_other_decoder_is_used(kind):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        seen(saved(noise(32, 32), kind))


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_counted_before_any_is_decoded(kind, monkeypatch):
    data = saved(noise(30, 20), kind)
    assert seen(data, 600).shape == (20, 30, 3)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(ImageError, match=r"30 by 20 pixels.* 599 "):
        seen(data, 599)


@pytest.mark.parametrize("size", [(60_000, 60_000), (1, 1_000_000)])
def test_a_small_file_that_declares_a_vast_picture_is_refused(size):
    with pytest.raises(ImageError, match="scale it down"):
        seen(png(*size, 8, 2))


@pytest.mark.parametrize(
    ("source", "complaint"),
    [(Image.new("F", (2, 2)), "mode F"), (Image.new("RGB", (0, 2)), "no pixels"), (7, "look like")],
)
def test_what_is_no_picture_is_refused(source, complaint):
    with pytest.raises(ImageError, match=complaint):
        seen(source)
