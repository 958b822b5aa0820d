"""What an option consists of, and the types of value that options share."""

import json
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal


@dataclass(frozen=True)
class ValueType:
    """How a value is read from text, and which values are allowed.

    Attributes:
        metavar: Stands for the value in --help.
        expected: Completes the sentence "It must be ...".
        parse: Reads one word. It raises ValueError, or a HalfbyteError if it has more to say
            than `expected`. It may return None for "choose for me", or a list of several values.
        allows: The check, which values that come from Python get too.
        nargs: How many words follow the flag, as in argparse.
        repeats: A second flag adds to the first, where otherwise it replaces it.
        verbatim: It keeps the white space at its ends, even in a config file.
        takes_mapping: A config file may give a mapping, which `parse` gets as JSON.
    """

    metavar: str
    expected: str
    parse: Callable[[str], Any]
    allows: Callable[[Any], bool] = lambda _: True
    nargs: Literal[0, 1, "+", "*"] = 1
    repeats: bool = False
    verbatim: bool = False
    takes_mapping: bool = False

    @property
    def is_list(self) -> bool:
        return self.repeats or self.nargs in ("+", "*")


@dataclass(frozen=True)
class Option:
    """One option. Its name is that of the field, or the key, under which it is declared.

    Attributes:
        flags: Needed only if there is more than one, or it is not the name with dashes.
        default: Taken from the dataclass's field, if the option annotates one.
        server_only: `LLM` does not take it, and so neither does any command but `serve`.
        changes_output: A stopped batch job is not resumed with another value.
    """

    type: ValueType
    help: str
    flags: str | None = None
    default: Any = None
    server_only: bool = False
    changes_output: bool = False


def options_of(owner: type) -> dict[str, Option]:
    """Returns the options that a dataclass's fields are annotated with, with their defaults."""
    return {
        field.name: replace(option, default=None if field.default is MISSING else field.default)
        for field in fields(owner)
        for option in getattr(field.type, "__metadata__", ())
    }


def whole(lowest: int, highest: float = math.inf) -> ValueType:
    upper = "up" if highest == math.inf else f"to {highest}"
    return ValueType(
        "N",
        f"a whole number from {lowest} {upper}",
        int,
        lambda x: (
            isinstance(x, Integral) and not isinstance(x, bool) and lowest <= int(x) <= highest
        ),
    )


def number(bounds: str = "", test: Callable[[float], bool] = lambda _: True) -> ValueType:
    return ValueType(
        "X",
        f"a number {bounds}".strip() + ", written like 0.9",
        float,
        lambda x: isinstance(x, Real) and math.isfinite(x) and test(float(x)),
    )


def choice(*words: str) -> ValueType:
    expected = f"{', '.join(words[:-1])} or {words[-1]}"
    return ValueType("|".join(words), expected, str.lower, lambda x: x in words)


def text(metavar: str) -> ValueType:
    """Returns the type of a name or a path, which is trimmed and cannot be empty."""
    return ValueType(metavar, "text that is not empty", trimmed)


def trimmed(word: str) -> str:
    if not word.strip():
        raise ValueError
    return word.strip()


def boolean(word: str) -> bool:
    if word.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError
    return word.lower() in ("true", "yes", "on", "1")


def from_json(word: str, kind: type) -> Any:
    if not isinstance(value := json.loads(word), kind):
        raise ValueError
    return value


def _scaled_count(word: str) -> int | None:
    """Reads 1k as 1000 and 1K as 1024. -1 and auto leave the choice to the engine."""
    if word.lower() in ("-1", "auto"):
        return None
    if match := re.fullmatch(r"(\d+\.?\d*)([kmgKMG])", word):
        unit: int = (1000 if match[2].islower() else 1024) ** ("kmg".index(match[2].lower()) + 1)
        return round(float(match[1]) * unit)
    return int(word)


def log_level(word: str) -> int:
    """Reads a level's name. Of a list like TGI's "info,router=debug", it takes the general one."""
    levels = {"TRACE": logging.DEBUG, "OFF": logging.CRITICAL, **logging.getLevelNamesMapping()}
    general = [part.strip().upper() for part in word.split(",") if "=" not in part] or ["INFO"]
    if general[0] not in levels:
        raise ValueError
    return levels[general[0]]


SWITCH = ValueType("", "true or false", boolean, nargs=0)
OFF_SWITCH = replace(SWITCH, parse=lambda word: not boolean(word))
VERBATIM = ValueType("TEXT", "text", str, verbatim=True)
INTEGER = ValueType("N", "a whole number", int)
COUNT = whole(1)
SCALED_COUNT = replace(
    COUNT, expected=f"{COUNT.expected} (8k is 8000, and 8K 8192)", parse=_scaled_count
)
JSON_OBJECT = ValueType(
    "JSON",
    "a JSON object",
    lambda word: from_json(word, dict),
    lambda x: isinstance(x, Mapping),
    takes_mapping=True,
)
LOG_LEVEL = ValueType("LEVEL", "debug, info, warning or error", log_level)
