"""A checkpoint's generation config: its defaults for sampling, and its special token ids.

Every key by which transformers, vLLM or llama.cpp would change a text is obeyed or refused.
"""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.locate import locate
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError, RequestError, SettingError
from halfbyte.sampling import CHECKS, Check, count, flag, token_ids
from halfbyte.setting_names import GENERATION_SETTINGS

_FILE = "generation_config.json"
_SPECIAL_IDS = ("bos_token_id", "eos_token_id")
_DEFAULT_MAX_LENGTH = 20  # transformers' own, which old files spell out
_SHORTEST_CONTEXT = 2048
_WORDS = {"true": True, "false": False, "null": None}


def _limit(name: str, value: object) -> int:
    if not (limit := count(name, value)):
        raise RequestError(f"{name} must be at least 1.")
    return int(limit)


def _runs(name: str, runs: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(runs, list | tuple):
        raise RequestError(f"{name} must be a list of lists of token ids.")
    return tuple(ids for run in runs if (ids := token_ids(f"each entry of {name}", run)))


_PLAIN = (
    *("temperature", "top_k", "min_p", "typical_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_OBEYED: Mapping[str, Check] = {
    **{key: CHECKS[key] for key in _PLAIN},
    "top_p": CHECKS["min_p"],  # its range includes 0
    "do_sample": flag,
    "max_new_tokens": _limit,
    "max_length": _limit,
    "min_new_tokens": count,
    "min_length": count,
    "stop_strings": CHECKS["stop"],
    "skip_special_tokens": flag,
    "no_repeat_ngram_size": count,
    "suppress_tokens": token_ids,
    "begin_suppress_tokens": token_ids,
    "bad_words_ids": _runs,
}
_REFUSED = (
    *("num_beams", "num_return_sequences", "constraints", "force_words_ids", "max_time"),
    *("penalty_alpha", "dola_layers", "guidance_scale", "assistant_ensemble_weight"),
    *("top_h", "epsilon_cutoff", "eta_cutoff", "mirostat", "xtc_probability"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("token_healing", "watermarking_config"),
)
_GGUF_KEYS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    **{key: key for key in ("top_k", "top_p", "min_p", "mirostat", "xtc_probability")},
}


def generation_settings(files: Files) -> RawConfig | None:
    return RawConfig.read(files, _FILE) if _FILE in files.names else None


def gguf_generation_settings(metadata: Mapping[str, Any], where: str) -> RawConfig:
    values = {key: metadata.get(f"general.sampling.{own}") for key, own in _GGUF_KEYS.items()}
    if (banned := metadata.get("tokenizer.ggml.suppress_tokens")) is not None:
        values["suppress_tokens"] = np.asarray(banned).tolist()
    return RawConfig(values, where)


def as_chosen(own: RawConfig, source: str, overrides: Mapping[str, Any] | None) -> RawConfig:
    """Returns the settings of `source` ("auto" is the checkpoint's own), with the overrides."""
    chosen = own if source == "auto" else _read_source(source)
    values = {key: own.get(key) for key in _SPECIAL_IDS} | dict(chosen.values)
    # Writers copy the training context there, which is no wish to cut answers short.
    length = values.get("max_length")
    if isinstance(length, int) and (length == _DEFAULT_MAX_LENGTH or length >= _SHORTEST_CONTEXT):
        del values["max_length"]
    overrides = checked_overrides(overrides or {})
    if overrides.get("temperature"):
        values.pop("do_sample", None)
    if overrides.get("do_sample") and not values.get("temperature"):
        values["temperature"] = 1.0
    if "eos_token_id" in overrides:
        overrides["eos_token_id"] += _listed(values["eos_token_id"])
    return RawConfig(values | overrides, chosen.where)


def checked_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns overrides under transformers' names, or raises `SettingError`. None unsets a key."""
    checked, overrides = {}, _typed(overrides)
    for name, value in overrides.items():
        setting = GENERATION_SETTINGS.get(name)
        synonyms = setting.names if setting else ()
        if key := next(filter(_OBEYED.__contains__, synonyms), None):
            checked[key] = None if value is None else _read(key, value, SettingError)
        elif "eos_token_id" in synonyms:
            checked["eos_token_id"] = list(_read(name, _listed(value), SettingError, token_ids))
        elif setting and setting.asks_nothing(value, overrides):
            checked |= dict.fromkeys(synonyms)
        else:
            raise SettingError(
                f"{name} is not supported as a default; it can set {', '.join(_OBEYED)} and "
                "eos_token_id."
            )
    return checked


def sampling_defaults(settings: RawConfig) -> GenerationDefaults:
    """Returns what the settings ask for, or raises `CheckpointError` if that cannot be done."""

    def refusal(keys: Iterable[str], fault: str) -> CheckpointError:
        unset = ", ".join(f'"{key}": null' for key in keys)
        return CheckpointError(
            f"{settings.where}: {fault} Correct the file, or give --override-generation-config "
            f"'{{{unset}}}' (override_generation_config in Python)."
        )

    given = _typed({key: settings.get(key) for key in (*_OBEYED, *_REFUSED)})
    if given["do_sample"]:
        given["penalty_alpha"] = None  # transformers searches with it only in place of sampling
    if keys := [
        key for key in _REFUSED if not GENERATION_SETTINGS[key].asks_nothing(given[key], given)
    ]:
        asked = " and ".join(f"{key} = {reprlib.repr(given[key])}" for key in keys)
        raise refusal(keys, f"{asked} would change every answer, which is not supported.")
    values = {
        key: _read(key, given[key], partial(refusal, [key]))
        for key in _OBEYED
        if given[key] is not None
    }
    if not values.pop("do_sample", True):
        values["temperature"] = 0.0
    if values.get("top_k", 1) < 1:  # both 0 and -1 mean off
        del values["top_k"]
    if values.get("top_p") == 0:  # it keeps the likeliest token alone
        values |= {"top_p": None, "top_k": 1}
    return GenerationDefaults(**values)


def _read(
    key: str, value: object, error: Callable[[str], Exception], check: Check | None = None
) -> Any:
    try:
        return (check or _OBEYED[key])(key, value)
    except RequestError as fault:
        raise error(str(fault)) from None


def _listed(ids: object) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Reads numbers, flags and nulls that are text, as all are in a YAML config, and 5.0 as 5."""

    def typed(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(typed, value))
        if isinstance(value, str) and value.lower() in _WORDS:
            return _WORDS[value.lower()]
        if isinstance(value, str | float):
            with suppress(ValueError):
                return int(number) if (number := float(value)).is_integer() else number
        return value

    texts = GENERATION_SETTINGS["stop"].names
    return {key: value if key in texts else typed(value) for key, value in values.items()}


def _read_source(source: str) -> RawConfig:
    """Reads a JSON file, or a folder or hub id with a generation_config.json. "none" is empty."""
    if source == "none":
        return RawConfig({}, source)
    files = locate(source, None, []).files
    name = Path(source).name if source.lower().endswith(".json") else _FILE
    if name not in files.names:
        raise CheckpointError(f"{files.name} has no {name}. Give a folder that has one.")
    return RawConfig.read(files, name)


def special_ids(
    generation: RawConfig, config: RawConfig, rows: int, notes: list[str]
) -> tuple[int | None, tuple[int, ...]]:
    """Returns the BOS id and the EOS ids."""

    def ids(settings: RawConfig, key: str) -> list[int]:
        listed = _listed(value := settings.get(key))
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
