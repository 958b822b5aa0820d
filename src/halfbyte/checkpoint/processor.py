"""transformers' processor files, which quantizers leave out or borrow from another model."""

from dataclasses import replace

import numpy as np

from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.checkpoint.tokenizer_files import MISTRAL_TOKENIZER

_NESTED, _OWN = "processor_config.json", "preprocessor_config.json"
_BICUBIC = 3


def with_processor_hints(
    image: ImageConfig, tower: str, files: Files, notes: list[str]
) -> ImageConfig:
    """Takes the mean, the deviation and a smaller size from a file that is about this tower.

    Raises `CheckpointError` for a broken one, whose settings may not be the defaults.
    """
    if any(map(MISTRAL_TOKENIZER.fullmatch, files.names)):  # it has image settings of its own
        return image
    for name in (_NESTED, _OWN):
        if name not in files.names:
            continue
        settings = RawConfig.read(files, name)
        settings = settings.section("image_processor") if name == _NESTED else settings
        kind = settings.text("image_processor_type", tower)
        patch, ours = settings.get("patch_size", image.patch_size), image.patch_size
        if not kind.startswith(tower) or patch not in (ours, {"height": ours, "width": ours}):
            notes.append(f"{name} is ignored: it is not about a {tower} with patches of {ours}.")
        elif settings.values:
            return _hinted(image, settings)
    return image


def channel_values(
    settings: RawConfig, key: str, default: tuple[float, ...], least: float = 0.0
) -> tuple[float, ...]:
    values = settings.get(key, list(default))
    values = values.tolist() if isinstance(values, np.ndarray) else values
    values = [values] * 3 if is_number(values) else values
    is_triple = isinstance(values, list) and len(values) == 3
    if not is_triple or not all(is_number(value) and least <= value <= 1 for value in values):
        settings.reject(key, f"three numbers from {least:g} to 1")
    return tuple(map(float, values))


def _hinted(image: ImageConfig, settings: RawConfig) -> ImageConfig:
    settings.require({"do_rescale": (True,), "resample": (_BICUBIC,)})
    if round(255 * settings.positive("rescale_factor", 1 / 255), 3) != 1:
        settings.refuse("rescale_factor")
    longest = settings.section("size").count("longest_edge", image.longest_side)
    image = replace(image, longest_side=min(longest, image.longest_side))
    if not settings.flag("do_normalize", True):
        return replace(image, mean=(0.0,) * 3, std=(1.0,) * 3)
    return replace(
        image,
        mean=channel_values(settings, "image_mean", image.mean),
        std=channel_values(settings, "image_std", image.std, least=1e-3),
    )
