"""Finds a checkpoint's chat templates, and the one that a user gives instead."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte.checkpoint.containers.detect import refuse_placeholder
from halfbyte.checkpoint.plan import BASE_TOKENIZER_CONFIG, TokenizerSource
from halfbyte.errors import CheckpointError, HalfbyteError, SettingError
from halfbyte.text.files import TokenizerConfig, read_bytes, read_json, reading

logger = logging.getLogger(__name__)

_GGUF_KEY = "tokenizer.chat_template"
# What comes along when a template is copied from a web page, a program or a config file.
_WRAPPINGS = {
    "a code fence": re.compile(
        r"""\A(```|~~~)[^\n{]*\n.*\1\Z | \A(`+)\{.*\}\2\Z
        | ^(```|~~~)\ ?(jinja|j2)
        | \A[^{]*^(```|~~~)[^\n{]*\n\s*\{([%\#]|\{-?\s*bos_token)  # perhaps after some prose
        """,
        re.I | re.M | re.S | re.X,
    ),
    "quotes": re.compile(
        r"""\A([\w.]+\s*=\s*)?\(?r?["'“‘„«].*["'”’“»]\)?[,;]?\Z
        | \A(\{\s*["'].*?|["']?)[\w.-]*template["']?\s*:\s*["'|>]  # an entry of JSON or YAML
        """,
        re.I | re.S | re.X,
    ),
}


@dataclass(frozen=True)
class Templates:
    origin: str
    by_name: Mapping[str, str]

    @property
    def default(self) -> str | None:
        if len(self.by_name) == 1:
            return next(iter(self.by_name.values()))
        return self.by_name.get("default")


def find_templates(source: TokenizerSource, config: TokenizerConfig) -> Templates:
    """Returns the templates of the first place that has any, in transformers' order, then GGUF."""
    files = source.files
    in_files = {
        "default" if name == "chat_template.jinja" else Path(name).stem: text
        for name, path in files.items()
        if name.endswith(".jinja") and (text := _read_if_jinja(path))
    }
    if in_files:
        return Templates("chat_template.jinja", in_files)
    if in_config := config.settings.get("chat_template"):
        return _from_json("tokenizer_config.json", in_config)
    for name in (BASE_TOKENIZER_CONFIG, "chat_template.json"):
        if in_file := read_json(files.get(name)).get("chat_template"):
            return _from_json(name, in_file)
    in_gguf = {
        key.removeprefix(_GGUF_KEY).lstrip(".") or "default": value
        for key, value in (source.gguf or {}).items()
        if key.startswith(_GGUF_KEY) and isinstance(value, str) and value
    }
    return Templates("GGUF", in_gguf)


def wrapping_of(template: str) -> str | None:
    """Names what a template is wrapped in, if anything. It would go into every prompt."""
    return next(
        (name for name, shape in _WRAPPINGS.items() if shape.search(template.strip())), None
    )


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _decoded(path: Path, data: bytes, error: type[HalfbyteError]) -> str:
    """Decodes a file that may have been through an editor, even if it lies in a model's folder."""
    if b"\0" in data:
        raise error(f"The chat template {path} is in UTF-16, or no text. Save it as UTF-8.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise error(f"The chat template {path} is not in UTF-8. Save it so.") from None


def _read_if_jinja(path: Path) -> str | None:
    """Reads a template, unless it is the hub's error text that a failed download left behind."""
    if _is_jinja(text := _decoded(path, read_bytes(path), CheckpointError)):
        return text
    logger.warning("%s is ignored: it holds no Jinja, only %r.", path, text[:60])
    return None


def _from_json(origin: str, value: Any) -> Templates:
    with reading(f"chat_template in {origin}", "template or list of named templates"):
        if isinstance(value, list):
            value = {entry["name"]: entry["template"] for entry in value}
        by_name = {"default": value} if isinstance(value, str) else dict(value)
        if not all(isinstance(text, str) for text in by_name.values()):
            raise TypeError("a template is not a string")
        return Templates(origin, by_name)


def choose_template(override: str, own: Templates) -> Templates:
    """Returns the templates for `override`: one of the model's by name, Jinja text, or a file."""
    if override in own.by_name:
        return Templates(f"{own.origin}, {override}", {"default": own.by_name[override]})
    if _is_jinja(override):
        return Templates("--chat-template", {"default": override})
    path = Path(override).expanduser()
    try:
        if not path.is_file():
            names = f", one of the model's templates ({', '.join(own.by_name)})" * bool(own.by_name)
            raise SettingError(
                f"The chat template {override!r} is not a file{names} or Jinja text."
            )
        return _read_given(path)
    except (CheckpointError, OSError) as error:
        raise SettingError(f"The chat template can't be read: {error}") from error


def _read_given(path: Path) -> Templates:
    """Reads a user's own file, which unlike a checkpoint's can't be downloaded again."""
    text = _decoded(path, data := path.read_bytes(), SettingError)
    if path.suffix.lower() == ".json":
        try:
            return _from_json(path.name, json.loads(text)["chat_template"])
        except (ValueError, KeyError, TypeError, CheckpointError) as error:
            raise SettingError(
                f'The chat template {path} is not JSON with a template under "chat_template". '
                "Give such a file, or the template itself in a .jinja file."
            ) from error
    if not _is_jinja(text):
        raise SettingError(
            f"The chat template {path} holds no Jinja, only {text[:60]!r}. Give a file with a "
            "template in it, such as a model's chat_template.jinja."
        )
    refuse_placeholder(str(path), data[:1024])
    return Templates(path.name, {"default": text})
