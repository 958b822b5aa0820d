"""transformers' processor files, which quantizers leave out or borrow from another model."""

from dataclasses import replace

import numpy as np

from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.checkpoint.tokenizer_files import MISTRAL_TOKENIZER
from halfbyte.errors import CheckpointError

_NESTED, _OWN = "processor_config.json", "preprocessor_config.json"


def with_processor_hints(
    image: ImageConfig, tower: str, files: Files, notes: list[str]
) -> ImageConfig:
    """Takes the mean, the deviation and a smaller size from a file that is about this tower."""
    if any(map(MISTRAL_TOKENIZER.fullmatch, files.names)):  # it has image settings of its own
        return image
    for name in (_NESTED, _OWN):
        if name not in files.names:
            continue
        try:
            settings = RawConfig.read(files, name)
            settings = settings.section("image_processor") if name == _NESTED else settings
            if settings.values:
                return _hinted(image, tower, settings)
        except CheckpointError as error:
            notes.append(f"{name} is ignored: {str(error).partition('. ')[0]}.")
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


def _hinted(image: ImageConfig, tower: str, settings: RawConfig) -> ImageConfig:
    kind = settings.text("image_processor_type", tower)
    patch, ours = settings.get("patch_size", image.patch_size), image.patch_size
    if not kind.startswith(tower) or patch not in (ours, {"height": ours, "width": ours}):
        raise CheckpointError(f"it is not about a {tower} tower with patches of {ours} pixels. ")
    longest = settings.section("size").count("longest_edge", image.longest_side)
    image = replace(image, longest_side=min(longest, image.longest_side))
    if not settings.flag("do_normalize", True):
        return replace(image, mean=(0.0,) * 3, std=(1.0,) * 3)
    return replace(
        image,
        mean=channel_values(settings, "image_mean", image.mean),
        std=channel_values(settings, "image_std", image.std, least=1e-3),
    )
