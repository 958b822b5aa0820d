"""Whatever decides a run's answers, by name, so that two runs are never mixed.

Names and digests are stored. Another release may read the same files differently and round
differently, so across releases only the files and the user's flags are compared.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.engine.engine import Engine
from halfbyte.frontend.frontend import Frontend
from halfbyte.options import SETTINGS

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 4
_THREADS = re.compile(r", \d+ threads?")  # their number changes no bit
_RELEASE = "halfbyte's version"
_UPGRADE_MAY_CHANGE = (_RELEASE, "the device", "arithmetic", "model")
_DIGESTS = {
    "input": "the input has changed",
    "files": "the model's files have changed",
    "model": "the model's settings or sampling defaults have changed",
    "chat_template": "the chat template has changed",
    "arithmetic": "the model computes other numbers than it did",
}


def describe_release() -> dict[str, Any]:
    return {_RELEASE: version("halfbyte")}


def weights_and_tokenizer(plan: LoadPlan) -> list[Path]:
    tokenizer = plan.tokenizer
    return [*map(Path, plan.files), *tokenizer.files.values(), *tokenizer.beside_gguf.values()]


def model_files(plan: LoadPlan) -> list[Path]:
    adapters = (path for adapter in plan.adapters for path in model_files(adapter.plan))
    return [*weights_and_tokenizer(plan), *plan.config_files, *adapters]


def digest_files(plan: LoadPlan) -> dict[Path, str]:
    """Reads every weight."""
    return {path: _digest_file(path) for path in set(model_files(plan))}


def describe_model(plan: LoadPlan, frontend: Frontend, files: Mapping[Path, str]) -> dict[str, Any]:
    """Digests contents, not paths, so that a model may be moved or renamed.

    "files" depends on the files alone, and "model" on what this release makes of them.
    """
    adapters = (
        (adapter.name, sorted({files[path] for path in model_files(adapter.plan)}))
        for adapter in plan.adapters
    )
    return {
        "files": digest([*sorted(files.values()), *sorted(adapters)]),
        "model": digest([plan.config, frontend.defaults, frontend.codec.stop_ids, plan.bos_id]),
        "chat_template": digest([frontend.chat.template]),
    }


def describe_engine(engine: Engine) -> dict[str, Any]:
    """Names the device, and digests a few tokens' logits to catch any other rounding."""
    probe = np.linspace(0, engine.capacity.vocab_size - 1, _PROBE_TOKENS + 2, dtype=int)[1:-1]
    return {
        "the device": _THREADS.sub("", engine.capacity.device),
        "arithmetic": xxhash.xxh3_128_hexdigest(engine.runner.logits(probe.tolist()).tobytes()),
    }


def is_first_release(stored: Mapping[str, Any]) -> bool:
    """Says whether halfbyte 0.1.0 began the stored run."""
    return "files" not in stored


def predates_tables(stored: Mapping[str, Any]) -> bool:
    """Says whether the stored run began in a release that read every file as lines."""
    return "column" not in stored


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Says in words which entries of `now` keep it from finishing the stored run."""
    changed = {
        name: value
        for name, value in json.loads(json.dumps(now)).items()
        if value != stored.get(name)
        if name in stored or _is_set(name, value)  # the other release may have lacked a flag
    }
    if is_first_release(stored) and "model" not in changed:
        changed.pop("files", None)  # "model" vouches for them
    if is_first_release(stored) or _RELEASE in changed:
        changed = {name: each for name, each in changed.items() if name not in _UPGRADE_MAY_CHANGE}
    if "files" in changed:
        changed.pop("model", None)
    if len(changed) > 1:
        changed.pop("arithmetic", None)  # the others are its causes
    return [
        _DIGESTS.get(name) or f"{name} was {_shown(stored.get(name))} and is now {_shown(value)}"
        for name, value in changed.items()
    ]


def note_upgrade(stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if stored.get("arithmetic") != now["arithmetic"]:
        logger.warning(
            "halfbyte %s began this run, and %s rounds differently, so the remaining answers may "
            "differ slightly from those that it would have given.",
            stored.get(_RELEASE),
            now[_RELEASE],
        )


def _is_set(name: str, value: object) -> bool:
    if name == "skip_special_tokens":
        return value is not None
    return bool(value) and not (name in SETTINGS and value == SETTINGS[name].default)


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def digest(parts: Iterable[object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(list(parts), default=_plain).encode())


def _plain(value: object) -> object:
    """Returns a value for JSON, without fields at their defaults, so a new one changes nothing."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if not is_dataclass(value):
        return repr(value)
    held = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: found for field, found in held if found != field.default}


def _digest_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
