"""Makes a prompt from a record's named values: a table's columns, or an object's fields."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import Any

from halfbyte.batch.values import NEWLINE
from halfbyte.checkpoint.files import listing
from halfbyte.errors import RequestError, SettingError

_BRACES = "Name a column as {name}, and write {{ or }} for a brace itself."


def folded(name: str) -> str:
    """Returns a name without the letter case, spacing and coding of accents that vary."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def find(name: str, names: Sequence[str]) -> int:
    """Returns the place of the one column that `name` means, or raises `RequestError`."""
    places = [index for index, each in enumerate(names) if folded(each) == folded(name)]
    places = [index for index in places if names[index] == name] or places
    if not places:
        raise RequestError(f"There is no column {name!r}, only {listing(map(repr, names), 20)}.")
    if len(places) > 1:
        raise RequestError(f"{len(places)} columns are named {name!r}; rename all but one.")
    return places[0]


@dataclass(frozen=True)
class PromptColumns:
    """The one column that holds the prompts, or a template over several."""

    column: str | None = None
    prompt_template: str | None = None

    def __post_init__(self) -> None:
        if self.column is not None and self.prompt_template is not None:
            raise SettingError("--column and --prompt-template each make the prompt; give one.")
        if self.prompt_template is not None and not self.names:
            raise SettingError(f"--prompt-template names no column. {_BRACES}")

    @cached_property
    def names(self) -> list[str]:
        """The columns that the user named, if any."""
        return [self.column] if self.column else [name for _, name in self._parts if name]

    def apply(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the record with "prompt" in place of the named fields and of any other prompt."""
        if not self.names:
            return dict(record)
        keys = list(record)
        used = {name: keys[find(name, keys)] for name in self.names}
        values = {name: record[key] for name, key in used.items()}
        if all(value in (None, "") for value in values.values()):
            raise RequestError(f"There is nothing in {' or '.join(map(repr, values))}.")
        prompt = values[self.column] if self.column else self._fill(values)
        rest = {key: record[key] for key in keys if key not in (*used.values(), "messages")}
        return rest | {"prompt": str(prompt) if isinstance(prompt, int | float) else prompt}

    def _fill(self, values: Mapping[str, Any]) -> str:
        return "".join(text + (as_text(values[name]) if name else "") for text, name in self._parts)

    @cached_property
    def _parts(self) -> list[tuple[str, str | None]]:
        """The template's stretches of text, each with the column that follows it."""
        try:
            parts = list(Formatter().parse((self.prompt_template or "").replace(NEWLINE, "\n")))
        except ValueError as error:
            raise SettingError(f"--prompt-template cannot be read: {error}. {_BRACES}") from None
        if any(name == "" or (name or " ").lstrip().startswith('"') for _, name, _, _ in parts):
            raise SettingError(f"--prompt-template has braces around no column's name. {_BRACES}")
        # What Python would take for a format is part of a name like "Note: short".
        return [
            (text, name and name + (f"!{bang}" if bang else "") + (f":{spec}" if spec else ""))
            for text, name, spec, bang in parts
        ]


def as_text(value: Any) -> str:
    """Returns a value as a cell or a prompt shows it."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
