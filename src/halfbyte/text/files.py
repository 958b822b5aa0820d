"""Reading the small files that come with a tokenizer."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte.checkpoint.containers.detect import refuse_placeholder
from halfbyte.errors import CheckpointError, HalfbyteError

TOKEN_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
_BRACKETED = re.compile(r"[<\[〈｟◁].*\w.*[>\]〉｠▷]")


@contextmanager
def reading(name: str | Path, kind: str) -> Iterator[None]:
    """Reports whatever goes wrong in parsing a file as damage to that file."""
    try:
        yield
    except (HalfbyteError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the parsers raise bare Exceptions, and Rust panics
        detail = f"no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CheckpointError(
            f"{name} is not a valid {kind} ({detail[:160] or type(error).__name__}). "
            "Download it again, or copy it from the model that this one was made from."
        ) from error


def read_bytes(path: Path) -> bytes:
    with reading(path, "file"):
        data = path.read_bytes()
    refuse_placeholder(str(path), data[:1024])
    return data


def read_text(path: Path) -> str:
    with reading(path, "UTF-8 text"):
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")


def read_json(path: Path | None) -> dict[str, Any]:
    """Returns a file's JSON object, or an empty one if there is no such file."""
    if path is None:
        return {}
    with reading(path, "JSON object"):
        return {**json.loads(read_bytes(path))}


@dataclass(frozen=True)
class AddedToken:
    text: str
    special: bool
    lstrip: bool = False  # whether it swallows the white space before it
    rstrip: bool = False

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "AddedToken":
        flags = (bool(entry.get(flag)) for flag in ("special", "lstrip", "rstrip"))
        return cls(_spelling(entry), *flags)


@dataclass(frozen=True)
class TokenizerConfig:
    """tokenizer_config.json, with the older special_tokens_map.json and added_tokens.json."""

    settings: Mapping[str, Any]
    named: Mapping[str, str]  # "bos_token": "<s>"
    specials: frozenset[str]
    ordinary: frozenset[str]  # given a role such as padding, but text if the vocabulary has them
    added: Mapping[int, AddedToken]

    @classmethod
    def read(cls, files: Mapping[str, Path]) -> "TokenizerConfig":
        settings = read_json(files.get("tokenizer_config.json"))
        older = read_json(files.get("special_tokens_map.json"))
        # As in transformers, the older file counts for less once the newer one lists the tokens.
        sources = (older, settings) if "added_tokens_decoder" in settings else (settings, older)
        with reading("tokenizer_config.json or special_tokens_map.json", "list of tokens"):
            named = {
                key: _spelling(source[key])
                for source in sources
                for key in (f"{role}_token" for role in TOKEN_ROLES)
                if source.get(key)
            }
            specials = set(named.values())
            for source in sources:
                for key in ("additional_special_tokens", "extra_special_tokens"):
                    extra = source.get(key) or []
                    specials.update(
                        map(_spelling, extra.values() if isinstance(extra, dict) else extra)
                    )
            listed = {
                int(token): AddedToken.from_json(entry)
                for token, entry in (settings.get("added_tokens_decoder") or {}).items()
            }
        with reading(files.get("added_tokens.json", ""), "map from tokens to ids"):
            added = {
                int(token): AddedToken(text, text in specials)
                for text, token in read_json(files.get("added_tokens.json")).items()
            }
        added = {token: entry for token, entry in (added | listed).items() if entry.text}
        ends = {named.get("bos_token"), named.get("eos_token")}
        ordinary = frozenset(filter(is_word, set(named.values()) - ends))
        specials = set(filter(can_be_special, specials - ordinary))
        return cls(settings, named, frozenset(specials), ordinary, added)


def is_word(text: str) -> bool:
    """Says whether a token looks like text that a model may write, rather than like "<pad>"."""
    return not _BRACKETED.search(text)


def can_be_special(text: str) -> bool:
    """Says whether a token may be hidden. Training scripts mark id 0, often "!", as padding."""
    return len(text) > 1 or not text.isascii()


def _spelling(token: str | Mapping[str, Any]) -> str:
    text = token if isinstance(token, str) else token["content"]
    if not isinstance(text, str):
        raise TypeError(f"the token {text!r} is not a string")
    return text
