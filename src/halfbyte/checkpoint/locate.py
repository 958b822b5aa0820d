"""Tells a path from a hub id or a hub address."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote

from halfbyte.checkpoint.files import Files, Folder
from halfbyte.errors import CheckpointError

_WEIGHT_FILE = r".+\.(?:gguf|safetensors|pt|pth|bin)"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*?)"
_REVISION = r"(?P<revision>refs/\w+/\w+|[^/:]+)"
_CHOICE = r"(?::(?P<choice>.*))?"
# Each way to name a repository, as (whether it follows the hub's address, the rest).
_SPELLINGS = (
    (False, rf"{_REPO}{_CHOICE}"),
    (False, rf"{_REPO}/(?P<path>{_WEIGHT_FILE})"),
    (False, rf"hf://(?:models/)?{_REPO}(?:@{_REVISION})?(?:/(?P<path>[^:]*))?{_CHOICE}"),
    (True, rf"{_REPO}(?:\.git)?/?{_CHOICE}"),
    (True, rf"{_REPO}/(?:tree|blob|resolve|raw|commit)/{_REVISION}(?:/(?P<path>.*))?"),
    (True, rf"{_REPO}/(?P<path>{_WEIGHT_FILE})"),
)
_HUB_HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co"


@dataclass(frozen=True)
class Location:
    files: Files
    choice: str | None = None  # one of the files by name, or a GGUF type such as Q4_K_M


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None
    choice: str | None = None


def locate(model: str, revision: str | None, notes: list[str]) -> Location:
    """Finds a folder, a file or a hub repository. A folder or a repo may end in `:choice`."""
    base, colon, choice = model.rpartition(":")
    if not colon or existing(model):
        base, choice = model, ""
    if path := existing(base):
        if revision:
            notes.append(f"Revision {revision} is ignored, since {base} is a local path.")
        if path.is_dir():
            return Location(Folder(path), choice or None)
        return Location(Folder(path.parent), None if path.suffix == ".json" else path.name)

    name = parse_hub_name(model)
    if name is None:
        raise CheckpointError(
            f"{model or 'An empty path'} does not exist. Give a folder, a weight file, a hub id "
            "such as owner/repo or owner/repo:Q4_K_M, or a model's address on the hub."
        )
    # A page's address says "main" without anyone having chosen it.
    if revision and name.revision not in (None, "main", revision):
        raise CheckpointError(
            f"{model} names revision {name.revision}, but --revision is {revision}. Drop one."
        )
    from halfbyte.checkpoint.hub import open_repository  # slow to import

    revision = revision or name.revision or "main"
    return Location(open_repository(name.repo, revision, name.choice, notes), name.choice)


def parse_hub_name(model: str) -> HubName | None:
    """Reads a hub id, or an address as a browser, llama.cpp, Ollama or the hub's client has it."""
    endpoint = re.escape(os.environ.get("HF_ENDPOINT", "").rstrip("/"))
    host = re.match(rf"(?i)({_HUB_HOST}|{endpoint or _HUB_HOST})/", model)
    rest, query = model, ""
    if host:
        rest, _, query = model[host.end() :].partition("#")[0].partition("?")
    elif re.fullmatch(_WEIGHT_FILE, model) and existing(model.partition("/")[0]):
        return None  # a mistyped file in a folder that is here
    matches = (re.fullmatch(s, rest, re.ASCII) for hosted, s in _SPELLINGS if hosted == bool(host))
    found = next((match.groupdict() for match in matches if match), None)
    if found is None:
        return None
    revision, path = (unquote(found.get(part) or "") for part in ("revision", "path"))
    path = parse_qs(query).get("show_file_info", [path])[0].strip("/")
    if "/" not in path and path.endswith((".json", ".md")):  # it stands for its repository
        path = ""
    choice = found.get("choice") or path
    is_default = choice in ("", "latest")  # Ollama's tag
    return HubName(found["repo"], revision or None, None if is_default else choice)


def existing(name: str | Path) -> Path | None:
    """Returns the path if it exists. It never raises for an unknown user or a forbidden folder."""
    expanded = os.path.expanduser(name)  # noqa: PTH111
    return Path(expanded) if os.path.lexists(expanded) else None
