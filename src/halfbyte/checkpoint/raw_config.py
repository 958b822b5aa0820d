"""Typed access to a checkpoint's settings, with errors that name the file and the key."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from halfbyte.checkpoint.containers.detect import refuse_placeholder
from halfbyte.checkpoint.files import Files
from halfbyte.errors import CheckpointError

_LARGEST_FILE = 1 << 28


def read_json(files: Files, name: str) -> object:
    source, where = files.fetch(name), files.describe(name)
    content = source.read(0, min(source.size, _LARGEST_FILE))
    refuse_placeholder(where, content[:1024])
    try:
        return json.loads(content, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{where} is not valid JSON ({error}). Correct it or download it again."
        ) from error


@dataclass(frozen=True)
class RawConfig:
    """A config's keys and values. Null counts as absent; a getter with no default requires it."""

    values: Mapping[str, Any]
    where: str
    asked: set[str] = field(default_factory=set, compare=False)  # by it, or by copies made of it

    @classmethod
    def read(cls, files: Files, name: str) -> RawConfig:
        values, where = read_json(files, name), files.describe(name)
        if not isinstance(values, dict):
            raise CheckpointError(f"{where} does not hold a JSON object. Download it again.")
        return cls(values, where)

    def __contains__(self, key: str) -> bool:
        self.asked.add(key)
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def with_defaults(self, defaults: Mapping[str, Any]) -> RawConfig:
        """Fills in the keys that are not there at all; an explicit null stays."""
        return replace(self, values={**defaults, **self.values})

    def updated(self, values: Mapping[str, Any]) -> RawConfig:
        return replace(self, values={**self.values, **values})

    def section(self, key: str) -> RawConfig:
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            self.reject(key, "an object")
        return RawConfig(values, f"{self.where} ({key})")

    def count(self, key: str, default: int | None = None, *, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if not is_number(value) or not 1 <= value <= most or value != int(value):
            self.reject(key, f"a whole number from 1 to {most}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_number(value) or not 0 < value < 1e38:
            self.reject(key, "a positive number")
        return float(value)

    def positives(self, key: str) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list) or not all(is_number(v) and 0 < v < 1e38 for v in values):
            self.reject(key, "a list of positive numbers")
        return tuple(map(float, values))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, int) or value not in (0, 1):
            self.reject(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.reject(key, "a string")
        return value

    def require(self, supported: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuses any of these keys that is present with a value other than those listed."""
        for key, values in supported.items():
            value = self.get(key)
            plain = isinstance(value, str | int | float | list | dict)  # arrays do not compare
            if value is not None and not (plain and value in values):
                self.refuse(key)

    def refuse(self, key: str, meaning: str = "which changes the computation") -> NoReturn:
        raise CheckpointError(
            f"{self.where} sets {key} to {reprlib.repr(self.get(key))}, {meaning} and is not "
            "supported. Use a checkpoint without it."
        )

    def reject(self, key: str, expected: str) -> NoReturn:
        found = reprlib.repr(self.values[key]) if key in self else "missing"
        raise CheckpointError(
            f"{self.where}: {key} is {found}, but must be {expected}. "
            "Correct the file or download it again."
        )


def _number(text: str) -> float:
    """Parses a JSON number, as an int if it is whole, since some tools write 2 as 2.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
