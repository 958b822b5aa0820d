"""The one layout of every command's --help."""

import argparse
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from halfbyte.cli.flags import Flag

if TYPE_CHECKING:
    from halfbyte.cli.command import Command

_HELP_COLUMN = 32

FORMATTER = partial(argparse.RawTextHelpFormatter, max_help_position=_HELP_COLUMN)


def print_help(command: "Command") -> None:
    """Shows each option under its own flag, and names its other flags and variables in its text."""
    spellings = defaultdict(list)
    for name, use in command.names.items():
        if isinstance(use.row, Flag):
            spellings[use.key].append(name)
    parser = argparse.ArgumentParser(
        usage=f"{command.synopsis} [OPTIONS]",
        description=command.description,
        formatter_class=FORMATTER,
        add_help=False,
    )
    unshown = dict(command.options)
    first = {"Arguments": command.arguments, "Most used": command.most_used}
    for title, names in {**first, **command.sections}.items():
        group = parser.add_argument_group(title)
        for name in filter(unshown.__contains__, names):
            option, others = unshown.pop(name), spellings.pop(name, [])
            flag = option.type.metavar if name in command.arguments else others.pop(0)
            words = [option.help]
            if option.default not in (None, ()) and option.type.nargs:
                words.append(f"Default: {option.default}.")
            if others:
                words.append(f"Also {', '.join(others)}.")
            text = _wrap(words, _HELP_COLUMN).replace("%", "%%")
            if option.type.nargs:
                metavar = option.type.metavar + "..." * (option.type.nargs != 1)
                group.add_argument(flag, metavar=metavar, help=text)
            else:
                group.add_argument(flag, action="store_true", help=text)
    if rest := [name for names in spellings.values() for name in names]:
        parser.add_argument_group("Also honoured", _wrap([", ".join(rest)], 2))
    parser.print_help()


def _wrap(sentences: Iterable[str], indent: int) -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 120) - indent
    return textwrap.fill(" ".join(sentences), width, break_on_hyphens=False, break_long_words=False)
