"""Reads the YAML file that a --config names."""

from pathlib import Path
from typing import Any, NoReturn

from halfbyte.errors import SettingError

YAML_NULLS = ("", "~", "null", "Null", "NULL")


def read_config(path: Path) -> dict[str, Any]:
    """Returns the file's keys and values."""
    import yaml

    class Loader(yaml.BaseLoader):
        """Keeps every value as text, so that a revision 1.10 is not read as 1.1."""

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
    return entries
