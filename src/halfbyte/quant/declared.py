"""What a checkpoint's config says about its quantization, whichever tool spelled it.

Tensors outrank all of this. It settles what shapes cannot, and is otherwise only compared.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from halfbyte.errors import CheckpointError

PER_CHANNEL = -1

Settings = Mapping[str, Any]

_AWQ_LAYOUTS = ("gemm", "gemv", "gemv_fast")
_GPTQ_FORMATS = ("gptq", "gptq_v2")
_COMPRESSED_FORMATS = re.compile(
    r"|dense|fakequant|mixed-precision|(int|float|naive|mxfp8|(\w+fp\d-)?pack)-quantized"
)
_ROTATION_KEYS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")


@dataclass(frozen=True)
class Declared:
    """Empty for a checkpoint with no settings. A mixed-precision config gives several values:
    a tuple holds them all, and a flag is None unless they agree."""

    method: str | None = None  # "gptq", "awq", "auto-round", "bitsandbytes", ...
    bits: tuple[int, ...] = ()
    group_sizes: tuple[int, ...] = ()  # may hold PER_CHANNEL
    block_shape: tuple[int, int] | None = None  # [outputs, inputs] that share an FP8 scale
    symmetric: bool | None = None
    act_order: bool | None = None
    gptq_version: Literal[1, 2] | None = None
    awq_layout: str | None = None  # "gemm", "gemv" or "gemv_fast"
    uncompressed: bool = False  # scales were saved beside weights that were never rounded
    divides_by_scale: bool = False  # GPTQModel's FP8, whose `weight_scale_inv` is what it says


def read_declared(settings: Settings, where: str) -> Declared:
    """Reads `quantization_config`, `quantize_config.json` or `quant_config.json`.

    Refuses only what no tensor would reveal. A value of the wrong type counts as absent.
    """
    method = _method(settings)
    # The defaults, then each tool's exceptions for some layers.
    rules = [settings, *subsections(settings, "dynamic"), *subsections(settings, "extra_config")]
    rules += mlx_rules(settings).values()
    for group in subsections(settings, "config_groups"):
        if isinstance(weights := group.get("weights"), Mapping):
            per_channel = weights.get("strategy") in ("channel", "tensor")
            rules.append({**weights, "group_size": PER_CHANNEL} if per_channel else weights)
    for rule in rules:
        refuse_rotations(rule, where)
    layout = _word(settings, "version", "checkpoint_format", "format").replace("-", "_")
    status = _word(settings, "quantization_status")
    return Declared(
        method=method,
        bits=_integers(rules, "bits", "w_bit", "wbits", "num_bits"),
        group_sizes=_integers(rules, "group_size", "q_group_size", "groupsize"),
        block_shape=_block_shape(rules),
        symmetric=_agreed(rule.get("sym", rule.get("symmetric")) for rule in rules),
        act_order=_agreed(_act_order(rule) for rule in rules),
        gptq_version=_gptq_version(method, settings),
        awq_layout=layout if layout in _AWQ_LAYOUTS else None,
        uncompressed=_word(settings, "format") == "dense" or status not in ("", "compressed"),
        divides_by_scale=_divides_by_scale(settings),
    )


def _method(settings: Settings) -> str | None:
    method = _word(settings, "quant_method", "method").replace("_", "-").removeprefix("intel/")
    if not method:
        if "w_bit" in settings:
            method = "awq"
        elif "desc_act" in settings or "checkpoint_format" in settings:
            method = "gptq"
        elif settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            method = "bitsandbytes"
    if method.startswith("bitsandbytes"):
        return "bitsandbytes"
    if method in ("gptq", "awq"):
        # A kernel's private layout can have the usual names and shapes, in another order.
        layout = _word(settings, "checkpoint_format", "format")
        if method == "awq":
            layout = _word(settings, "version") or layout
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout.replace("-", "_") not in ("", "awq", "llm_awq", *_GPTQ_FORMATS, *_AWQ_LAYOUTS):
            return f"{method} in {layout} format"
    if method == "compressed-tensors":
        for group in (settings, *subsections(settings, "config_groups")):
            if not _COMPRESSED_FORMATS.fullmatch(layout := _word(group, "format")):
                return f"{method} in {layout} format"
    return method or None


def _divides_by_scale(settings: Settings) -> bool:
    # Only GPTQModel writes weight_scale_method, and "inverse" is its default.
    default = "inverse" if "weight_scale_method" in settings else ""
    return (_word(settings, "weight_scale_semantics").strip() or default) == "inverse"


def _gptq_version(method: str | None, settings: Settings) -> Literal[1, 2] | None:
    if method == "gptq":
        return 2 if _word(settings, "checkpoint_format", "format") == "gptq_v2" else 1
    if method == "auto-round":
        packing = _word(settings, "packing_format", "backend")
        if packing == "auto_round" or "gptqmodel" in packing:
            return 2
        if "gptq" in packing:
            return 1
    return None


def _act_order(rule: Settings) -> bool | None:
    if "num_bits" in rule:  # compressed-tensors' other orders leave the groups consecutive
        return rule.get("actorder") in (True, "group", "dynamic")
    if isinstance(desc_act := rule.get("desc_act"), bool):
        return desc_act and not rule.get("static_groups")
    return None


def _block_shape(rules: list[Settings]) -> tuple[int, int] | None:
    for rule in rules:
        match rule.get("weight_block_size") or rule.get("block_structure"):
            case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
                return outputs, inputs
    return None


def refuse_rotations(settings: Settings, where: str) -> None:
    """Raises `CheckpointError` if the weights are right only for inputs that have been rotated."""
    keys = [key for key in _ROTATION_KEYS if settings.get(key)]
    if not _is_folded_into_weights(settings.get("transform_config")):
        keys.append("transform_config")
    if keys:
        raise rotations_refusal(f"{where}: {keys[0]}")


def rotations_refusal(source: str) -> CheckpointError:
    return CheckpointError(
        f"{source} asks for rotations at run time, which halfbyte does not apply. "
        "Use a quantization of this model that was made without them."
    )


def _is_folded_into_weights(transforms: object) -> bool:
    if not transforms:
        return True
    if not isinstance(transforms, Mapping) or not isinstance(
        groups := transforms.get("config_groups"), Mapping
    ):
        return False
    return all(
        isinstance(group, Mapping)
        and isinstance(steps := group.get("apply"), list)
        and all(
            isinstance(step, Mapping) and step.get("location") in ("weight_input", "weight_output")
            for step in steps
        )
        for group in groups.values()
    )


def _word(settings: Settings, *keys: str) -> str:
    """Returns the first of these settings that is text, in lower case."""
    return next((v.lower() for key in keys if isinstance(v := settings.get(key), str)), "")


def subsections(settings: Settings, key: str) -> list[Settings]:
    """Returns the objects that the object under `key` holds, such as rules for some layers."""
    section = settings.get(key)
    values = section.values() if isinstance(section, Mapping) else ()
    return [value for value in values if isinstance(value, Mapping)]


def mlx_rules(settings: Settings) -> dict[str, Settings]:
    """Returns MLX's settings for single modules, which stand under their names among the rest."""
    if "quant_method" in settings:
        return {}
    named = (key for key in settings if "." in key or key == "lm_head")
    return {key: rule if isinstance(rule := settings[key], Mapping) else {} for key in named}


def _integers(rules: list[Settings], *keys: str) -> tuple[int, ...]:
    values = [rule.get(key) for rule in rules for key in keys]
    return tuple(dict.fromkeys(value for value in values if type(value) is int and value))


def _agreed(flags: Iterable[object]) -> bool | None:
    given = {flag for flag in flags if isinstance(flag, bool)}
    return given.pop() if len(given) == 1 else None
