"""Finds `serve`'s flags in the environment, in a YAML file and on the command line."""

import difflib
import ipaddress
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.cli import serve_values as read
from halfbyte.cli.config_file import YAML_NULLS, read_config
from halfbyte.cli.serve_flags import FLAGS, Flag, Honoured
from halfbyte.errors import SettingError

_FLAG = re.compile(r"--?[a-zA-Z]")
_TAKE_MAPPINGS = (FLAGS["--override-generation-config"], FLAGS["--limit-mm-per-prompt"])


class Given(NamedTuple):
    flag: Flag
    spelling: str  # as the user would recognize it
    values: tuple[str, ...]  # ("true",) for a switch


def from_environment(environment: Mapping[str, str]) -> Iterator[Given]:
    for name, flag in FLAGS.items():
        value = environment.get(name, "").strip() if name.isupper() else ""
        # Shells and container runtimes put the machine's name in HOSTNAME.
        if value and (name != "HOSTNAME" or _is_ip_address(value)):
            yield Given(flag, name, (value,))


def from_command_line(arguments: Sequence[str]) -> Iterator[Given]:
    words = deque(arguments)
    model = None
    while words:
        word = words.popleft()
        if not _FLAG.match(word):
            if model is not None:
                raise SettingError(f"Both {model!r} and {word!r} are given as the model; keep one.")
            model = word
            yield Given(FLAGS["--model"], "MODEL", (word,))
            continue
        spelling, has_value, value = word.partition("=")
        flag, negated = look_up(spelling, spelling)
        values = [value] if has_value else []
        if flag.takes == "nothing":
            if not values and words and words[0].lower() in ("true", "false"):
                values.append(words.popleft())
        elif not has_value:
            while words and not _FLAG.match(words[0]) and (flag.takes == "many" or not values):
                values.append(words.popleft())
        yield _given(flag, spelling, values, negated)


def from_yaml(path: Path) -> Iterator[Given]:
    """vLLM's --config: a mapping from flags, without their dashes, to values."""
    return from_mapping(read_config(path, "max-model-len: 8192"), str(path))


def from_mapping(entries: Mapping[str, Any], where: str) -> Iterator[Given]:
    """Each value is text, or a list or mapping."""
    for key, value in entries.items():
        spelling = f"{key} in {where}"
        flag, negated = look_up(f"--{key.strip().lstrip('-')}", spelling)
        if flag is FLAGS["--config"]:
            raise SettingError(f"{spelling}: one file cannot name another; merge them.")
        if value in YAML_NULLS:
            if flag is FLAGS["--api-key"]:  # an unfilled template must not leave the server open
                raise SettingError(f"{spelling} needs a value; give one, or remove the line.")
            continue
        if isinstance(flag, Honoured) and not isinstance(value, str):
            wants_mapping = flag in _TAKE_MAPPINGS
            if not (wants_mapping if isinstance(value, dict) else flag.takes == "many"):
                raise SettingError(f"{spelling} takes one value, on the same line as its name.")
        items = value if isinstance(value, list) and flag.takes == "many" else [value]
        values = [item.strip() if isinstance(item, str) else json.dumps(item) for item in items]
        yield _given(flag, spelling, values, negated)


def look_up(name: str, spelling: str) -> tuple[Flag, bool]:
    """The flag, and whether `name` is its --no- form."""
    name = name.replace("_", "-")
    if name in FLAGS:
        return FLAGS[name], False
    if (positive := FLAGS.get(name.replace("--no-", "--", 1))) and positive.takes == "nothing":
        return positive, True
    if (parent := FLAGS.get(name.partition(".")[0])) and not isinstance(parent, Honoured):
        return parent, False  # vLLM's --compilation-config.level
    close = difflib.get_close_matches(name.lower(), FLAGS, n=1, cutoff=0.8)
    remedy = f"did you mean {close[0]}?" if close else "remove it, or see `halfbyte serve --help`."
    raise SettingError(f"{spelling} is not supported; {remedy}")


def _given(flag: Flag, spelling: str, values: list[str], negated: bool) -> Given:
    if flag.takes != "nothing":
        if not values:
            raise SettingError(f"{spelling} needs a value.")
        return Given(flag, spelling, tuple(values))
    try:
        on = read.boolean(values[0]) if values else True
    except ValueError as error:
        raise SettingError(f"{spelling} is {values[0]!r}, but {error}.") from None
    return Given(flag, spelling, ("true" if on != negated else "false",))


def _is_ip_address(value: str) -> bool:
    try:
        ipaddress.ip_address(value)
    except ValueError:
        return False
    return True
