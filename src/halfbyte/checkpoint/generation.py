"""A checkpoint's sampling defaults and special token ids."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.locate import locate
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.errors import CheckpointError

_FILE = "generation_config.json"
_IN_RANGE: dict[str, Callable[[Any], bool]] = {
    "temperature": lambda value: 0 <= value < 1e38,
    "top_k": lambda value: isinstance(value, int) and -1 <= value < 2**31,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0 < value < 1e38,
    "max_new_tokens": lambda value: isinstance(value, int) and 1 <= value < 2**31,
}
_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_generation_defaults(source: str) -> GenerationDefaults:
    """Reads them from a JSON file, or from a folder or hub id with a generation_config.json."""
    files = locate(source, None, []).files
    name = Path(source).name if source.endswith(".json") else _FILE
    if name not in files.names:
        raise CheckpointError(f"{files.name} has no {name}. Give a folder that has one.")
    return sampling_defaults(RawConfig.read(files, name), [])


def generation_settings(files: Files) -> RawConfig | None:
    return RawConfig.read(files, _FILE) if _FILE in files.names else None


def gguf_generation_settings(metadata: Mapping[str, Any], where: str) -> RawConfig:
    values = {key: metadata.get(f"general.sampling.{own}") for key, own in _GGUF_KEYS.items()}
    return RawConfig(values, where)


def sampling_defaults(settings: RawConfig, notes: list[str]) -> GenerationDefaults:
    """Keeps the usable sampling keys. Those that training scripts add are not for serving."""
    usable = {}
    for key, in_range in _IN_RANGE.items():
        value = settings.get(key)
        if is_number(value) and in_range(value):
            usable[key] = value
        elif value is not None:
            notes.append(f"The default {key} of {value!r} cannot work and is ignored.")
    defaults = GenerationDefaults(**usable)
    if usable.get("top_k", 1) < 1:  # both 0 and -1 mean off
        defaults = replace(defaults, top_k=None)
    return replace(defaults, temperature=0.0) if settings.get("do_sample") is False else defaults


def special_ids(
    generation: RawConfig, config: RawConfig, rows: int, notes: list[str]
) -> tuple[int | None, tuple[int, ...]]:
    """Returns the BOS id and the EOS ids."""

    def ids(settings: RawConfig, key: str) -> list[int]:
        value = settings.get(key, [])
        listed = value if isinstance(value, list) else [value]
        valid = [token for token in listed if type(token) is int and 0 <= token < rows]
        if len(valid) < len(listed):
            notes.append(f"Ids in {key} = {value!r} that are not among {rows} tokens are ignored.")
        return valid

    starts = ids(generation, "bos_token_id") or ids(config, "bos_token_id")
    ends, more_ends = ids(generation, "eos_token_id"), ids(config, "eos_token_id")
    if ends and more_ends and not set(ends) & set(more_ends):
        # One file is stale, and its id may be an ordinary token of this vocabulary.
        notes.append(
            f"eos_token_id is {ends} in {_FILE}, which is used, but {more_ends} in config."
        )
        more_ends = []
    return (starts[0] if starts else None), tuple(dict.fromkeys(ends + more_ends))
