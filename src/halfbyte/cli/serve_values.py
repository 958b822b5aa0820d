"""Readers of the values of `serve`'s flags. Each raises ValueError saying what it expects."""

import json
import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from halfbyte.images.policy import MediaPolicy
from halfbyte.sampling import Sampling

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_LEVELS = {"TRACE": logging.DEBUG, "OFF": logging.CRITICAL, **logging.getLevelNamesMapping()}
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def text(value: str) -> str:
    if not value.strip():
        raise ValueError("it is empty")
    return value.strip()


def boolean(value: str) -> bool:
    if value.lower() not in _TRUE + _FALSE:
        raise ValueError("it must be true or false")
    return value.lower() in _TRUE


def _whole(value: str, lowest: int, highest: float = math.inf) -> int:
    if not re.fullmatch(r"\+?\d+(_\d+)*", value) or not lowest <= int(value) <= highest:
        upper = "up" if highest == math.inf else f"to {highest}"
        raise ValueError(f"it must be a whole number from {lowest} {upper}")
    return int(value)


def count(value: str) -> int:
    return _whole(value, 1)


def count_or_zero(value: str) -> int:
    return _whole(value, 0)


def port(value: str) -> int:
    return _whole(value, 0, 65535)


def number(value: str) -> float:
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", value, re.IGNORECASE):
        raise ValueError("it must be a number from 0 up, written like 0.9")
    return float(value)


def gibibytes(value: str) -> int | None:
    return int(number(value) * 2**30) or None


def scaled_count(value: str) -> int | None:
    """vLLM's sizes: 1k is 1000, 1K is 1024, and -1 or auto is whatever fits."""
    if value.lower() in ("-1", "auto"):
        return None
    if match := re.fullmatch(r"(\d+\.?\d*)([kmgKMG])", value):
        unit: int = (1000 if match[2].islower() else 1024) ** ("kmg".index(match[2].lower()) + 1)
        return round(float(match[1]) * unit)
    return count(value)


def choice(*choices: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return value.lower()

    return read


def cache_type(value: str) -> str:
    """The 16-bit types are what "auto" gives, and there is one 8-bit cache for every 8-bit type."""
    if re.fullmatch(r"int8|fp8(_?e4m3(fn)?|_?e5m2)?", value.lower()):
        return "int8"
    if value.lower() not in ("auto", "half", "float16", "bfloat16"):
        raise ValueError("it must be auto or int8")
    return "auto"


def no_graph_sizes(value: str) -> bool:
    """TGI lists the batch sizes that get CUDA graphs, with 0 for none."""
    return max(count_or_zero(size.strip()) for size in value.split(",")) == 0


def media_domain(value: str) -> str:
    return MediaPolicy(domains=(text(value),)).domains[0]


def media_folder(value: str) -> Path | None:
    if not value:  # vLLM's default
        return None
    return MediaPolicy(folder=Path(value).expanduser().absolute()).folder


def image_count(value: str) -> int:
    """A number, or vLLM's image=4,video=0, {"image": 4} or {"image": {"count": 4}}."""
    if value.lstrip().startswith("{"):
        limits = _json(value, dict)
    elif "=" in value:
        limits = dict(part.strip().partition("=")[::2] for part in value.split(","))
    else:
        limits = {"image": value}
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise ValueError(f"it limits 'image', not {min(unknown)!r}")
    limit = limits.get("image", {})
    if isinstance(limit, dict):
        limit = limit.get("count", MediaPolicy.max_images)
    return count_or_zero(str(limit))


def ray_address(value: str) -> str:
    if value != "auto":
        if not (match := re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d+)", value)):
            raise ValueError(
                "it must be auto or the head node's HOST:PORT, like 10.0.0.1:6379, and this "
                "machine must be one of the cluster's nodes"
            )
        port(match[1])
    return value


def log_level(value: str) -> int:
    """A level's name; of TGI's "info,text_generation_router=debug", the general one."""
    general = [part.strip().upper() for part in value.split(",") if "=" not in part] or ["INFO"]
    if general[0] not in _LEVELS:
        raise ValueError("it must be one of debug, info, warning, error")
    return _LEVELS[general[0]]


def origins(value: str) -> list[str]:
    """vLLM's JSON list, or TGI's single origin."""
    found = _json(value, list) if value.startswith("[") else value.split(",")
    return [text(str(origin)).rstrip("/") for origin in found]


def generation_source(value: str) -> str:
    return "none" if value == "vllm" else text(value)


def generation_overrides(value: str) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for name, given in _json(value, dict).items():
        if name not in (*_SAMPLING_DEFAULTS, "max_new_tokens"):
            raise ValueError(f"it can set {', '.join(_SAMPLING_DEFAULTS)} and max_new_tokens")
        field = "max_tokens" if name == "max_new_tokens" else name
        setting: Any = number(given) if isinstance(given, str) else given  # text, from YAML
        if isinstance(setting, float) and setting.is_integer():
            setting = int(setting)
        overrides[name] = getattr(Sampling(**{field: setting}), field)
    return overrides


def _json(value: str, kind: type) -> Any:
    try:
        parsed = json.loads(value)
    except ValueError:
        parsed = None
    if not isinstance(parsed, kind):
        raise ValueError(f"it must be a JSON {'list' if kind is list else 'object'}")
    return parsed
