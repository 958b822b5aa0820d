"""Reads the YAML file that a --config names."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from halfbyte.errors import SettingError
from halfbyte.option_types import boolean

YAML_NULLS = ("", "~", "null", "Null", "NULL")


class _Unquoted(str):
    """A value that YAML may read as a number, a truth value or null."""


def read_config(path: Path) -> dict[str, Any]:
    """Returns the file's keys and values. Only inside a mapping do they have types."""
    import yaml

    class Loader(yaml.BaseLoader):
        """Keeps every value as text, so that a revision 1.10 is not read as 1.1."""

        def construct_scalar(self, node: Any) -> str:
            return _Unquoted(node.value) if node.style is None else str(node.value)

    def refuse_tag(_: object, name: str, node: yaml.Node) -> NoReturn:
        raise SettingError(  # as in `api-key: !ENV API_KEY`, whose key would be the variable's name
            f"{path}, line {node.start_mark.line + 1}, has the tag !{name}, which is not expanded; "
            "write the value itself, in quotes if it begins with !."
        )

    yaml.add_multi_constructor("!", refuse_tag, Loader)
    try:
        entries = yaml.load(path.expanduser().read_bytes(), Loader) or {}
    except OSError as error:
        raise SettingError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise SettingError(
            f"{path} is not UTF-8 text, at position {error.position}; save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    if not isinstance(entries, dict):
        raise SettingError(f"{path} must hold lines like 'max-model-len: 8192'.")
    return {key: _typed(each) if isinstance(each, dict) else each for key, each in entries.items()}


def _typed(value: Any) -> Any:
    """Returns a mapping as the JSON that a flag would take, in which false is not "false"."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, _Unquoted):
        for read in (int, float, boolean):
            with suppress(ValueError):
                return read(value)
        return None if value in YAML_NULLS else value
    return value
