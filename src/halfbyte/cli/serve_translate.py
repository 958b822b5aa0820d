"""Turns the flags that were given into a server's configuration."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from halfbyte.cli.serve_flags import FLAGS, Harmless, Honoured, Refused
from halfbyte.cli.serve_quantization import Claims, on_load_method
from halfbyte.cli.serve_sources import Given, from_command_line, from_environment, from_yaml
from halfbyte.errors import SettingError
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import Limits, ServerConfig, Settings
from halfbyte.server.replicas.launch import Launch

_SETTINGS = {field.name for field in fields(Settings)}
_SECRETS = ("api_keys", "hub_token")


@dataclass(frozen=True)
class Translation:
    config: ServerConfig
    claims: Claims
    notes: tuple[str, ...]  # for the log
    log_level: int
    variables: Mapping[str, str]  # to be set before the hub's library or a back end is imported

    def launch(self) -> Launch:
        return Launch(self.config, self.claims.warn_if_contradicted, self.log_level, self.variables)


def translate(arguments: Sequence[str], environment: Mapping[str, str]) -> Translation:
    """The command line outranks the YAML file, which outranks the environment."""
    flags = list(from_command_line(arguments))
    files = [Path(each.values[0]) for each in flags if each.flag is FLAGS["--config"]]
    entries = [entry for file in files for entry in from_yaml(file)]
    return settle([*from_environment(environment), *entries], flags, environment)


def settle(
    background: Sequence[Given], flags: Sequence[Given], environment: Mapping[str, str]
) -> Translation:
    """What comes later outranks what comes earlier."""
    given = [*background, *flags]
    _check_one_model(flags)

    winners = {_subject(each): each for each in given}
    notes = [_note(each) for each in winners.values() if not isinstance(each.flag, Honoured)]
    honoured = {
        each.flag.sets: (each.flag, each)
        for each in winners.values()
        if isinstance(each.flag, Honoured)
    }
    values = {name: _read(*pair) for name, pair in honoured.items()}
    spellings = {name: each.spelling for name, (_, each) in honoured.items()}
    if used := [name for name in spellings.values() if name.isupper() and name != "MODEL"]:
        notes.append(f"Taken from the environment: {', '.join(used)}.")
    if "allowed_origins" in values:  # TGI repeats the flag
        repeats = [each for each in flags if each.flag is FLAGS["--allowed-origins"]]
        flag, last = honoured["allowed_origins"]
        lists = [found for each in repeats or [last] for found in _read(flag, each)]
        values["allowed_origins"] = tuple(origin for found in lists for origin in found)

    _check_together(values, spellings)
    _settle_shards(values, spellings)
    claims = _settle_quantization(values, spellings, notes)
    if values.get("dtype") in ("float", "float32"):
        values.setdefault("precision", "exact")
    elif "dtype" in values:
        notes.append(f"{spellings['dtype']} has no effect: --precision chooses the arithmetic.")
    if values.get("kv_cache_dtype") == "int8":
        asked = honoured["kv_cache_dtype"][1]
        if asked.values[0].lower() != "int8":
            notes.append(
                f"{asked.spelling} {asked.values[0]} is taken as int8, halfbyte's 8-bit cache."
            )
    if "ray_address" in values:
        values.setdefault("replicas", 1)

    def pick(kind: type) -> dict[str, Any]:
        return {field.name: values[field.name] for field in fields(kind) if field.name in values}

    limits = Limits(**pick(Limits), media=MediaPolicy(**pick(MediaPolicy)))
    config = ServerConfig(Settings(**pick(Settings)), limits, **pick(ServerConfig))
    level = values.get("log_level", logging.INFO)
    variables = _hub_environment(values, environment)
    if values.get("eager"):
        variables["HALFBYTE_CUDA_GRAPHS"] = "0"
    if values.get("plain_kernels"):
        variables["HALFBYTE_CUDA_KERNELS"] = "plain"
    return Translation(config, claims, tuple(notes), level, variables)


def _subject(given: Given) -> str:
    """What a later flag has to be about to replace this one."""
    if isinstance(given.flag, Honoured):
        return given.flag.sets.replace("quantization", "quantize")
    return given.spelling.split()[0].lstrip("-").removeprefix("no-").upper().replace("-", "_")


def _note(given: Given) -> str:
    flag = given.flag
    if isinstance(flag, Refused) and " ".join(given.values).lower() not in flag.unless:
        value = "" if flag.takes == "nothing" else f" ({' '.join(given.values)})"
        raise SettingError(f"{given.spelling}{value} is not supported: {flag.because}.")
    because = flag.because if isinstance(flag, Harmless) else "it is so anyway"
    return f"{given.spelling} has no effect: {because}."


def _read(flag: Honoured, given: Given) -> Any:
    results = []
    for value in given.values:
        shown = "" if flag.sets in _SECRETS else f" {value!r}"
        try:
            results.append(flag.reader(value))
            if flag.sets in _SETTINGS:  # checked singly, so that the error has the user's spelling
                Settings(**{"model": "any", flag.sets: results[-1]})
        except ValueError as error:
            problem = str(error).rstrip(".")
            raise SettingError(
                f"{given.spelling} cannot be{shown or ' that'}: {problem}."
            ) from None
    return tuple(results) if flag.takes == "many" else results[0]


def _check_one_model(flags: Sequence[Given]) -> None:
    models = sorted({each.values[0] for each in flags if each.flag is FLAGS["--model"]})
    if len(models) > 1:
        raise SettingError(
            f"Both {models[0]!r} and {models[1]!r} are given as the model; keep one."
        )


def _check_together(values: Mapping[str, Any], spellings: Mapping[str, str]) -> None:
    if "model" not in values:
        raise SettingError(
            "No model is given; run `halfbyte serve MODEL`, with a hub id or a path."
        )
    if Path(values.get("tokenizer", values["model"])) != Path(values["model"]):
        raise SettingError(
            f"{spellings['tokenizer']} ({values['tokenizer']}) is not supported: the tokenizer is "
            "the checkpoint's own; remove it, or copy its files into the model's folder."
        )
    longest_input, total = values.get("max_input_tokens"), values.get("max_model_len")
    if longest_input and total and longest_input >= total:
        raise SettingError(
            f"{spellings['max_input_tokens']} ({longest_input}) must be less than "
            f"{spellings['max_model_len']} ({total}), to leave room for the output."
        )


def _settle_shards(values: dict[str, Any], spellings: Mapping[str, str]) -> None:
    sharded, count = values.get("sharded"), values.get("tensor_parallel_size")
    if sharded and count is None:
        from halfbyte.backends.select import usable_gpus

        values["tensor_parallel_size"] = count = usable_gpus()
        if count < 2:
            raise SettingError(
                f"{spellings['sharded']} splits the model over every GPU, and {count} can be "
                "used; remove it, or say how many shards with --num-shard."
            )
    elif sharded is not None and count is not None and sharded != (count > 1):
        raise SettingError(
            f"{spellings['sharded']} ({str(sharded).lower()}) contradicts "
            f"{spellings['tensor_parallel_size']} ({count}); remove the first."
        )


def _settle_quantization(
    values: dict[str, Any], spellings: Mapping[str, str], notes: list[str]
) -> Claims:
    """Leaves in `values` what to quantize to; the rest is only a claim about the checkpoint."""
    key = "quantization" if "quantization" in values else "quantize"
    name = values.get(key)
    values["quantize"] = method = on_load_method(name, as_vllm=key == "quantization")
    if method and method != name:
        notes.append(f"{spellings[key]} {name} is taken as --quantize {method}.")
    return Claims(
        flag=spellings.get(key, ""),
        method=None if method else name,
        gptq_bits=values.get("gptq_bits"),
        gptq_group_size=values.get("gptq_group_size"),
    )


def _hub_environment(values: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    hub = {"HF_TOKEN": values["hub_token"]} if "hub_token" in values else {}
    cache = values.get("hub_cache") or environment.get("HF_HUB_CACHE")
    cache = cache or environment.get("HUGGINGFACE_HUB_CACHE")
    if not cache and (home := environment.get("HF_HOME")):
        # Volumes that TGI 1.x filled have their models at the top, not under hub/.
        folder = "models--" + values["model"].partition(":")[0].replace("/", "--")
        if Path(home, folder).is_dir() and not Path(home, "hub", folder).is_dir():
            cache = home
    return hub | ({"HF_HUB_CACHE": cache} if cache else {})
