"""Reads a command's options from its command line, its config file and the environment."""

import argparse
import json
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from halfbyte.cli.config_file import YAML_NULLS, read_config
from halfbyte.cli.flags import Flag, Given, Refused, Row, UsageError, Values, flag_for
from halfbyte.cli.help import print_help
from halfbyte.errors import SettingError
from halfbyte.option_types import OFF_SWITCH, SWITCH, Option

_FLAG = re.compile(r"(--?[a-zA-Z][\w.-]*)(=.*)?", re.DOTALL)
_VARIABLE = re.compile(r"\$\{[^{}]+\}|\$\{\{.+\}\}")
_NEVER_BLANK = ("api_keys", "api_key_file")  # an unfilled secret must not leave the server open
_SWITCH_STATES = ("true", "false", "on", "off", "auto", "1", "0")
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
        if files:
            values["config"] = tuple(file.expanduser() for file in files)
        if not values.get("model"):
            raise UsageError(f"No model is given; run `{self.synopsis}`, with a hub id or a path.")
        return values

    def from_environment(self, environment: Mapping[str, str]) -> Iterator[Given]:
        """Passes over empty variables, but for a key's: it counts unless another gives a key."""
        uses = [
            use._replace(source="environment", words=[environment[name].strip()])
            for name, use in self.names.items()
            if not name.startswith("-") and name in environment
        ]
        yield from (use for use in uses if not use.words[0] and use.key in _NEVER_BLANK)
        yield from (use for use in uses if use.words[0])

    def from_mapping(self, entries: Mapping[str, Any], where: str) -> Iterator[Given]:
        """Reads flags without their dashes. Each value is text, or a list or mapping."""
        for key, value in entries.items():
            spelling = f"{key} in {where}"
            use = self.look_up(key.strip(), spelling)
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
            if not use.type.secret:
                _refuse_unexpanded(words, spelling, use.type.verbatim)
            if len(words) > 1 or (words and words[0] not in self.nulls):
                yield use._replace(spelling=spelling, source="file", words=words)
            elif use.key in _NEVER_BLANK or (use.key.startswith("ssl_") and words == [""]):
                raise SettingError(f"{spelling} needs a value; give one, or remove the line.")

    def look_up(self, key: str, spelling: str) -> Given:
        """Finds a config file's key, or raises `SettingError`."""
        if use := self._find(key):
            return use
        raise SettingError(self._unsupported(key, spelling))

    def _unsupported(self, written: str, spelling: str) -> str:
        """Returns the refusal of an unknown flag or key, which suggests the nearest."""
        name = flag_for(written.lower())
        whole = self.names.get(name.partition(".")[0])
        if whole and whole.type.takes_mapping:
            return f"{spelling} is not supported; give {whole.spelling} one JSON object."
        honoured = [each for each, use in self.names.items() if isinstance(use.row, Flag)]
        close = (
            self._beginning_with(name)[:3]
            or get_close_matches(name, honoured, 1, 0.8)
            or get_close_matches(name, self.names, 1, 0.8)
        )
        if not written.startswith("-"):  # a key is suggested as a key
            separator = "_" if "_" in written else "-"
            close = [each.lstrip("-").replace("-", separator) for each in close]
        remedy = f"did you mean {' or '.join(close)}?" if close else f"see `{self._prog} --help`."
        return f"{spelling} is not supported; {remedy}"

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

        At --help it prints the help and exits, even if an unknown flag came before.
        """
        words, flags, unknown, rest = [], {}, [], deque(arguments)
        while rest and rest[0] != "--":
            word = rest.popleft()
            if word in _HELP:
                print_help(self)
                raise SystemExit(0)
            if not (match := _FLAG.fullmatch(word)):
                words.append(word)
            elif use := self._find(match[1]):
                flags[use.spelling] = use
                words.append(use.spelling + (match[2] or self._take_value(use, rest)))
            else:
                unknown.append(match[1])
        if unknown:
            raise UsageError(self._unsupported(unknown[0], unknown[0]))
        return [*words, *rest], flags.values()

    def _take_value(self, use: Given, rest: deque[str]) -> str:
        """Returns "=VALUE" for a value that argparse would misread, and removes it from `rest`.

        That is a value that begins with a dash, as in `--stop ---`, or a switch's state.
        """
        following = rest[0] if rest else ""
        if not use.type.nargs:
            stated = self._reads_as_others_do and following.lower() in _SWITCH_STATES
            return f"={rest.popleft()}" if stated else "=true"
        missing = self._reads_as_others_do and self._is_flag(following)
        return f"={rest.popleft()}" if following.startswith("-") and not missing else ""

    @property
    def _reads_as_others_do(self) -> bool:
        """Whether a switch may be followed by its state, and a flag is never taken for a value.

        Command lines that were written for other programs rely on both.
        """
        return bool(self.compat)

    def _is_flag(self, word: str) -> bool:
        match = _FLAG.fullmatch(word)
        return bool(match and (word.startswith("--") or word in _HELP or self._find(match[1])))


def _refuse_unexpanded(words: Sequence[str], spelling: str, is_prose: bool) -> None:
    """Refuses a ${VARIABLE}. A prompt or a template may hold one, so there it must be the whole."""
    for word in words:
        if found := _VARIABLE.fullmatch(word.strip()) if is_prose else _VARIABLE.search(word):
            raise SettingError(
                f"{spelling} holds {found[0]}, and variables are not expanded there; write the "
                "value itself, or give it on the command line."
            )
