"""What an option consists of, and the types of value that options share."""

import json
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

from halfbyte.errors import SettingError

# What shells, Kubernetes and template languages leave of a variable that they did not expand, or
# of one that was empty. A random key may hold a $ or a brace, so each form must be complete.
_UNFILLED = re.compile(
    r"""
    \$\{.*\} | \{\{.*\}\} | \$\([\w ./-]+\)
    | ^["']?(
        \$[A-Z_]{2,}[A-Z\d_]* | \$[a-z]+_[a-z_]+ | \$env:\w+ | %\w+% | <[\w -]+> | os\.environ/\w+
        | \$\w*(?i:key|token) | None | null | nil | undefined
    )["']?$
    | ^(["'])\s*\2$
    """,
    re.VERBOSE,
)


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
        secret: No message repeats it.
    """

    metavar: str
    expected: str
    parse: Callable[[str], Any]
    allows: Callable[[Any], bool] = lambda _: True
    nargs: Literal[0, 1, "+", "*"] = 1
    repeats: bool = False
    verbatim: bool = False
    takes_mapping: bool = False
    secret: bool = False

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


def secret(metavar: str) -> ValueType:
    """Returns the type of a key or a token. Anyone could guess one that was never filled in."""
    return ValueType(metavar, "text that is not empty", _filled_in, secret=True)


def name_list(metavar: str) -> ValueType:
    """Returns the type of a list that is given as words, with commas, or in JSON."""
    return ValueType(metavar, "a name or a JSON list of names", _names, nargs="+", repeats=True)


def _filled_in(word: str) -> str:
    if _UNFILLED.search(word := trimmed(word)):
        raise SettingError("it is a placeholder that was never filled in; give the secret itself")
    return word


def _names(word: str) -> list[str]:
    found = from_json(word, list) if re.match(r'\[\s*["\]]', word) else word.split(",")
    return [trimmed(str(name)).rstrip("/") for name in found]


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
