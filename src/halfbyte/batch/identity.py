"""Whatever decides a run's answers, by name, so that two runs are never mixed.

Names and digests are stored, and a later release must arrive at the same ones.
"""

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

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20
_PROBE_TOKENS = 4
_THREADS = re.compile(r", \d+ threads?")  # their number changes no bit
_RELEASE = "halfbyte's version"
_UPGRADE_MAY_CHANGE = (_RELEASE, "the device", "arithmetic")
_DIGESTS = {
    "input": "the input has changed",
    "model": "the model's files have changed",
    "chat_template": "the chat template has changed",
    "arithmetic": "the model computes other numbers than it did",
}


def describe_release() -> dict[str, Any]:
    return {_RELEASE: version("halfbyte")}


def model_files(plan: LoadPlan) -> list[Path]:
    tokenizer = plan.tokenizer
    return [*map(Path, plan.files), *tokenizer.files.values(), *tokenizer.beside_gguf.values()]


def describe_model(plan: LoadPlan, frontend: Frontend) -> dict[str, Any]:
    """By contents, so that a model may be moved or renamed. Reads every weight."""
    scales = sorted({matrix.lora.scale for matrix in plan.matrices() if matrix.lora})
    facts = plan.config, frontend.defaults, sorted(frontend.codec.stop_ids), plan.bos_id, scales
    parts = [*sorted(map(_digest_file, model_files(plan))), facts, plan.tokenizer.onmt_vocab]
    return {"model": _digest(parts), "chat_template": _digest([frontend.chat.template])}


def describe_engine(engine: Engine) -> dict[str, Any]:
    """A few tokens' logits stand for all that the names leave out, such as a library's rounding."""
    probe = np.linspace(0, engine.capacity.vocab_size - 1, _PROBE_TOKENS + 2, dtype=int)[1:-1]
    return {
        "the device": _THREADS.sub("", engine.capacity.device),
        "arithmetic": xxhash.xxh3_128_hexdigest(engine.runner.logits(probe.tolist()).tobytes()),
    }


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In words, for the entries of `now`. One that is not stored counts as None."""
    changed = {
        name: value
        for name, value in json.loads(json.dumps(now)).items()
        if value != stored.get(name)
    }
    if _RELEASE in changed:  # its kernels may have other names, and round otherwise
        changed = {name: changed[name] for name in changed if name not in _UPGRADE_MAY_CHANGE}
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


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _digest(parts: Iterable[object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(list(parts), default=_plain).encode())


def _plain(value: object) -> object:
    """Fields at their defaults are left out, so that adding one changes no digest."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    if not is_dataclass(value):
        return repr(value)
    held = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: found for field, found in held if found != field.default}


def _digest_file(path: Path) -> str:
    digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(chunk):
            digest.update(chunk[:size])
    return digest.hexdigest()
