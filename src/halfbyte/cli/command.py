"""Reads a command's options from its command line, its config file and the environment."""

import argparse
import json
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NoReturn

from halfbyte.cli.config_file import YAML_NULLS, read_config
from halfbyte.cli.flags import Flag, Given, Refused, Row, UsageError, Values, flag_for
from halfbyte.cli.help import print_help
from halfbyte.errors import SettingError
from halfbyte.option_types import OFF_SWITCH, SWITCH, Option

_FLAG = re.compile(r"(--?[a-zA-Z][\w.-]*)(=.*)?", re.DOTALL)
_HELP = ("-h", "--help", "-help")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`.")


class _Record(argparse.Action):
    """Lists every use of a flag or argument in the namespace, in the order of the line."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if values == [] and self.nargs != "*":
            values = ["--"]  # argparse drops this value before Python 3.13
        if values is not None:
            words = [values] if isinstance(values, str) else values
            namespace.uses.append(self.const._replace(words=words))


@dataclass(frozen=True, kw_only=True)
class Command:
    """All that a command takes.

    Attributes:
        synopsis: The shortest use of the command, which is the first line of --help.
        description: Follows that line, as it is.
        sections: The options, under their titles in --help.
        most_used: The options that --help shows first.
        arguments: The options that are given by position.
        compat: Other programs' flags and variables. A later row outranks an earlier one.
        abbreviable: Flags for which the beginning of the name will do.
        nulls: Values in a config file that leave an option unset.
    """

    synopsis: str
    description: str
    sections: Mapping[str, Mapping[str, Option]]
    most_used: Sequence[str] = ()
    arguments: Sequence[str] = ("model",)
    compat: Sequence[Row] = ()
    abbreviable: Collection[str] = ()
    nulls: Collection[str] = YAML_NULLS

    @cached_property
    def options(self) -> dict[str, Option]:
        return {name: each for section in self.sections.values() for name, each in section.items()}

    @cached_property
    def names(self) -> dict[str, Given]:
        """Maps each flag and variable, ours first, to a `Given` with no value yet."""
        ours = [
            Flag(option.flags or flag_for(name), name)
            for name, option in self.options.items()
            if name not in self.arguments
        ]
        return {
            name: self._use_of(name, row)
            for row in (*ours, *self.compat)
            for name in row.names.split()
        }

    def _use_of(self, name: str, row: Row) -> Given:
        if isinstance(row, Flag):
            return Given(row, row.type or self.options[row.sets].type, row.sets, name)
        return Given(row, row.type, flag_for(name.lower()), name)  # a variable has its flag's key

    def read(self, arguments: Sequence[str], environment: Mapping[str, str] = {}) -> Values:
        """The command line outranks the --config file, which outranks the environment."""
        typed = self._from_command_line(arguments)
        files = [Path(use.value()) for use in typed if use.key == "config"]
        saved = [use for file in files for use in self.from_mapping(read_config(file), str(file))]
        values = Values([*self.from_environment(environment), *saved, *typed])
        if not values.get("model"):
            raise UsageError(f"No model is given; run `{self.synopsis}`, with a hub id or a path.")
        return values

    def from_environment(self, environment: Mapping[str, str]) -> Iterator[Given]:
        for name, use in self.names.items():
            if not name.startswith("-") and (word := environment.get(name, "").strip()):
                yield use._replace(source="environment", words=[word])

    def from_mapping(self, entries: Mapping[str, Any], where: str) -> Iterator[Given]:
        """Reads flags without their dashes. Each value is text, or a list or mapping."""
        for key, value in entries.items():
            spelling = f"{key} in {where}"
            use = self.look_up(key.strip(), spelling, SettingError)
            if use.key == "config":
                raise SettingError(f"{spelling} names another file; merge the two.")
            items = value if isinstance(value, list) else [value]
            too_many = len(items) > 1 and not use.type.is_list
            nested = not use.type.takes_mapping and not all(isinstance(x, str) for x in items)
            if isinstance(use.row, Flag) and (too_many or nested):
                raise SettingError(f"{spelling} takes one value, on the same line as its name.")
            words = [item if isinstance(item, str) else json.dumps(item) for item in items]
            if not use.type.verbatim:
                words = [word.strip() for word in words]
            if len(words) > 1 or (words and words[0] not in self.nulls):
                yield use._replace(spelling=spelling, source="file", words=words)
            elif use.key == "api_keys":  # an unfilled template must not leave the server open
                raise SettingError(f"{spelling} needs a value; give one, or remove the line.")

    def look_up(self, written: str, spelling: str, error: type[SettingError]) -> Given:
        """Finds a flag or a key, or raises an error that suggests the nearest."""
        if use := self._find(written):
            return use
        name = flag_for(written.lower())
        close = self._beginning_with(name)[:3] or get_close_matches(name, self.names, 1, 0.8)
        if not written.startswith("-"):  # a key is suggested as a key
            separator = "_" if "_" in written else "-"
            close = [each.lstrip("-").replace("-", separator) for each in close]
        remedy = f"did you mean {' or '.join(close)}?" if close else f"see `{self._prog} --help`."
        raise error(f"{spelling} is not supported; {remedy}")

    def _find(self, written: str) -> Given | None:
        name = written if written.startswith("-") and written in self.names else flag_for(written)
        if name in self.names:
            return self.names[name]
        switch = self.names.get(name.replace("--no-", "--", 1))
        if switch and switch.type == SWITCH and not isinstance(switch.row, Refused):
            return switch._replace(type=OFF_SWITCH, spelling=name)
        parent = self.names.get(name.partition(".")[0])
        if parent and not isinstance(parent.row, Flag):  # as in --compilation-config.level
            return parent._replace(spelling=name)
        meant = self._beginning_with(name)
        return self.names[meant[0]] if len(meant) == 1 else None

    def _beginning_with(self, name: str) -> list[str]:
        return [each for each in self.abbreviable if each.startswith(name)]

    @property
    def _prog(self) -> str:
        return " ".join(self.synopsis.split()[:2])

    def _from_command_line(self, arguments: Sequence[str]) -> list[Given]:
        pairs = pairwise(["", *takewhile("--".__ne__, arguments)])
        if any(word in _HELP and not self._takes_any_word(before) for before, word in pairs):
            print_help(self)
            raise SystemExit(0)
        words, flags = self._respell(arguments)
        parser = Parser(self._prog, add_help=False, allow_abbrev=False)
        for use in flags:
            parser.add_argument(use.spelling, action=_Record, nargs=use.type.nargs or 1, const=use)
        for name in self.arguments:
            kind = self.options[name].type
            use = Given(Flag(kind.metavar, name), kind, name, kind.metavar)
            nargs = "?" if f"--{name}" in self.names else 1
            parser.add_argument(kind.metavar, action=_Record, nargs=nargs, const=use)
        uses: list[Given] = []
        _, surplus = parser.parse_known_args(words, argparse.Namespace(uses=uses))
        last = self.arguments[-1]
        rivals = [*dict.fromkeys(use.words[0] for use in uses if use.key == last), *surplus]
        if len(rivals) > 1:
            raise UsageError(
                f"Both {rivals[0]!r} and {rivals[1]!r} are given as the {last}; give one, in "
                "quotes if it has spaces."
            )
        if surplus:
            parser.error(f"{surplus[0]} is not supported")
        return uses

    def _respell(self, arguments: Sequence[str]) -> tuple[list[str], Collection[Given]]:
        """Returns the arguments with each flag under its declared name, and those flags.

        A value that argparse would misread is joined to its flag with =. That is a value that
        begins with a dash, as in `--stop ---`, or true or false after a switch, as TGI has it.
        """
        words, flags, rest = [], {}, deque(arguments)
        while rest and rest[0] != "--":
            if match := _FLAG.fullmatch(word := rest.popleft()):
                use = self.look_up(match[1], match[1], UsageError)
                value, following = match[2] or "", rest[0] if rest else ""
                is_value = self._takes_any_word(word) or not self._is_flag(following)
                if not value and not use.type.nargs:
                    stated = self.compat and following.lower() in ("true", "false")
                    value = f"={rest.popleft()}" if stated else "=true"
                elif not value and following.startswith("-") and is_value:
                    value = f"={rest.popleft()}"
                word, flags[use.spelling] = use.spelling + value, use
            words.append(word)
        return [*words, *rest], flags.values()

    def _takes_any_word(self, word: str) -> bool:
        """Whether the next word is this flag's value, even if it looks like a flag itself."""
        use = self._find(word) if word.startswith("-") and not self.compat else None
        return bool(use and use.type.nargs)

    def _is_flag(self, word: str) -> bool:
        match = _FLAG.fullmatch(word)
        return bool(match and (word.startswith("--") or self._find(match[1])))
