"""transformers' processor files, which quantizers leave out or borrow from another model."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.checkpoint.tokenizer_files import MISTRAL_TOKENIZER

_NESTED, _OWN = "processor_config.json", "preprocessor_config.json"
_PILLOWS_FILTERS = tuple(range(6))

Config = TypeVar("Config", bound=ImageConfig)


def find_processor(patch: int, title: str, files: Files, notes: list[str]) -> RawConfig | None:
    """Returns the settings of an image processor whose class begins with `title`, if there is one.

    Raises `CheckpointError` for a broken file, whose settings may not be the defaults.
    """
    if any(map(MISTRAL_TOKENIZER.fullmatch, files.names)):  # it has image settings of its own
        return None
    for name in (_NESTED, _OWN):
        if name not in files.names:
            continue
        settings = RawConfig.read(files, name)
        settings = settings.section("image_processor") if name == _NESTED else settings
        kind, stated = (
            settings.text("image_processor_type", title),
            settings.get("patch_size", patch),
        )
        if not kind.startswith(title) or stated not in (patch, {"height": patch, "width": patch}):
            notes.append(f"{name} is ignored: it is not about a {title} with patches of {patch}.")
        elif settings.values:
            return settings
    return None


def with_colours(image: Config, settings: RawConfig) -> Config:
    """Takes the filter, the mean and the deviation from an image processor's settings."""
    settings.require({"do_rescale": (True,), "resample": _PILLOWS_FILTERS})
    if round(255 * settings.positive("rescale_factor", 1 / 255), 3) != 1:
        settings.refuse("rescale_factor")
    image = replace(image, resample=int(settings.get("resample", image.resample)))
    if not settings.flag("do_normalize", True):
        return replace(image, mean=(0.0,) * 3, std=(1.0,) * 3)
    return _with_mean_and_deviation(image, settings, "")


def with_mmproj_colours(image: Config, metadata: RawConfig) -> Config:
    return _with_mean_and_deviation(image, metadata, "clip.vision.")


def _with_mean_and_deviation(image: Config, settings: RawConfig, prefix: str) -> Config:
    return replace(
        image,
        mean=_channel_values(settings, f"{prefix}image_mean", image.mean),
        std=_channel_values(settings, f"{prefix}image_std", image.std, least=1e-3),
    )


def _channel_values(
    settings: RawConfig, key: str, default: tuple[float, ...], least: float = 0.0
) -> tuple[float, ...]:
    values = settings.get(key, list(default))
    values = values.tolist() if isinstance(values, np.ndarray) else values
    values = [values] * 3 if is_number(values) else values
    is_triple = isinstance(values, list) and len(values) == 3
    if not is_triple or not all(is_number(value) and least <= value <= 1 for value in values):
        settings.reject(key, f"three numbers from {least:g} to 1")
    return tuple(map(float, values))
