"""Finds `batch`'s flags on the command line and in a YAML file, and reads their values."""

import difflib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.cli.batch_flags import ABBREVIABLE, FLAGS, Flag
from halfbyte.cli.config_file import YAML_NULLS, read_config
from halfbyte.errors import SettingError

_FLAG = re.compile(r"--?[a-zA-Z][\w-]*(=|$)")
_PLACEHOLDER = "None"  # in configs, where the command line is to supply the value
_VERBATIM = ("stop", "system", "chat_template")
_ALIASES = {"num_shard": "tensor_parallel_size"}


class Given(NamedTuple):
    flag: Flag
    spelling: str  # as the user would recognize it
    words: tuple[str, ...]
    in_file: bool = False

    def value(self) -> Any:
        try:
            values = [self.flag.reader(word) for word in self.words]
        except ValueError as error:
            reason = str(error).removesuffix(".")
            raise SettingError(
                f"{self.spelling} is {' '.join(self.words)!r}, but {reason}."
            ) from None
        return values[0] if self.flag.takes in ("one", "nothing") else values


def gather(arguments: Sequence[str]) -> dict[str, Given]:
    """By name. The command line wins over its --config."""
    typed: dict[str, Given] = {}
    for given in _from_command_line(arguments):
        name = given.flag.name
        if name in typed and (given.flag.takes == "one each time" or name == "model"):
            given = given._replace(words=typed[name].words + given.words)
        typed[name] = given
    if "config" not in typed:
        return typed
    return {each.flag.name: each for each in _from_yaml(Path(typed["config"].value()))} | typed


def _from_command_line(arguments: Sequence[str]) -> Iterator[Given]:
    rest = deque(arguments)
    while rest:
        if not _FLAG.match(word := rest.popleft()):
            yield Given(FLAGS["model"], "MODEL", (word,))
            continue
        spelling, joined, value = word.partition("=")
        flag, words = _look_up(spelling, spelling), [value] if joined else []
        if flag.takes == "nothing" and not joined:
            stated = rest and rest[0].lower() in ("true", "false")
            words = [rest.popleft() if stated else "true"]
        while rest and not _FLAG.match(rest[0]) and (not words or flag.takes == "many"):
            words.append(rest.popleft())
        if not words and flag.name != "gpu_ranks":
            raise SettingError(f"{spelling} needs a value.")
        yield Given(flag, spelling, tuple(words))


def _from_yaml(path: Path) -> Iterator[Given]:
    for key, value in read_config(path, "beam_size: 5").items():
        spelling = f"{key} in {path}"
        flag = _look_up(key.strip(), spelling)
        if flag.name == "config":
            raise SettingError(f"{spelling} names another file; merge the two.")
        words = value if isinstance(value, list) else [value]
        several = len(words) > 1 and flag.takes in ("one", "nothing")
        if several or not all(isinstance(word, str) for word in words):
            raise SettingError(f"{spelling} takes one value, on the same line as its name.")
        if flag.name not in _VERBATIM:
            words = [word.strip() for word in words]
        if len(words) > 1 or (words and words[0] not in (*YAML_NULLS, _PLACEHOLDER)):
            yield Given(flag, spelling, tuple(words), in_file=True)


def _look_up(written: str, spelling: str) -> Flag:
    name = written.lstrip("-").replace("-", "_")
    name = _ALIASES.get(name, name)
    meant = [name] if name in FLAGS else [each for each in ABBREVIABLE if each.startswith(name)]
    if len(meant) == 1:
        return FLAGS[meant[0]]
    close = meant or difflib.get_close_matches(name.lower(), FLAGS, n=1, cutoff=0.75)
    remedy = f"did you mean {' or '.join(close[:3])}?" if close else "see `halfbyte batch --help`."
    raise SettingError(f"{spelling} is not supported; {remedy}")
