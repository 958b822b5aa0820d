"""The rows of a table of flags, and the values that a user gave for them.

A row's `names` are separated by spaces. One with dashes is a flag and, without them, a key of
config files. One in capitals is an environment variable.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from halfbyte.errors import HalfbyteError, SettingError
from halfbyte.option_types import VERBATIM, ValueType


class UsageError(SettingError):
    """The command line cannot be parsed, so the command exits with 2."""


@dataclass(frozen=True)
class Flag:
    """Names that set an option, whose type they have unless they bring another."""

    names: str
    sets: str
    type: ValueType | None = None


@dataclass(frozen=True)
class Ignored:
    """Names that change no result. Each gets a line in the log, unless its value is `idle`."""

    names: str
    because: str
    type: ValueType = VERBATIM
    idle: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refused:
    """Names that ask for what halfbyte cannot do, unless their value is `idle` or `harmless`."""

    names: str
    because: str
    type: ValueType = VERBATIM
    idle: tuple[str, ...] = ()
    harmless: tuple[str, ...] = ("false",)  # these get a line in the log


Row = Flag | Ignored | Refused


def flag_for(name: str) -> str:
    """Returns the usual flag for a name that has any number of dashes, and maybe underscores."""
    return "--" + name.lstrip("-").replace("_", "-")


class Given(NamedTuple):
    """One use of a flag, key or variable."""

    row: Row
    type: ValueType
    key: str  # a later use with the same key replaces this one
    spelling: str  # as the user would recognize it
    source: Literal["command line", "file", "environment"] = "command line"
    words: Sequence[str] = ()

    @property
    def typed(self) -> bool:
        return self.source == "command line"

    def value(self) -> Any:
        values = []
        for word in self.words:
            refusal = f"{self.spelling} cannot be {'used' if self.type.secret else repr(word)}"
            reason = f"it must be {self.type.expected}"
            try:
                value = self.type.parse(word)
            except (ValueError, OverflowError, RecursionError) as error:
                if isinstance(error, HalfbyteError):
                    reason = str(error).removesuffix(".")
                kind = UsageError if self.typed else SettingError
                raise kind(f"{refusal}: {reason}.") from None
            if value is not None and not self.type.allows(value):
                raise SettingError(f"{refusal}: {reason}.")
            values += value if isinstance(value, list) else [value]
        return tuple(values) if self.type.is_list else values[0]


class Values(dict[str, Any]):
    """The options that were given, by name. Of two uses of one, the later wins.

    Attributes:
        given: Where each value came from.
        notes: Lines for the log, on flags that do something other than their user may expect.
    """

    def __init__(self, uses: Iterable[Given]) -> None:
        self.notes: list[str] = []
        self.given: dict[str, Given] = {}
        for use in uses:
            earlier = self.given.get(use.key)
            if use.type.repeats and earlier and earlier.typed:
                use = use._replace(words=[*earlier.words, *use.words])
            self.given[use.key] = use
        for use in self.given.values():
            self._take(use)

    def of(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns the values of these options, for those that have one."""
        return {name: self[name] for name in names if name in self}

    def spelling(self, name: str) -> str:
        return self.given[name].spelling

    def typed(self, name: str) -> bool:
        return name in self.given and self.given[name].typed

    def _take(self, use: Given) -> None:
        row, words = use.row, " ".join(use.words).strip()
        if use.source == "environment" and not words:
            raise SettingError(
                f"{use.spelling} is set but blank, which would leave the server open; fill it in, "
                "or unset it to serve with no key."
            )
        if isinstance(row, Flag):
            self[use.key] = use.value()
        elif words.lower() in row.idle:
            return
        elif isinstance(row, Ignored):
            self.notes.append(f"{use.spelling} has no effect: {row.because}.")
        elif words.lower() in row.harmless:
            self.notes.append(f"{use.spelling} has no effect: it asks for nothing new.")
        else:
            value = f" ({words})" if use.type.nargs else ""
            raise SettingError(f"{use.spelling}{value} is not supported: {row.because}.")
