"""Picks one set of weight files out of whatever a folder or a repository holds."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import NoReturn

from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.gguf_parts import gguf_part_names, join_gguf_parts
from halfbyte.checkpoint.files import CONNECTIONS, Files, listing
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError

DEFAULT_GGUF_TYPE = "Q4_K_M"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_SHARD = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})(\.\w+)")
_GGUF = re.compile(r".*\.gguf(\.part\d+of\d+|-split-\w+)?", re.IGNORECASE)
_TORCH_SUFFIXES = (".bin", ".pt", ".pth")
_NOT_WEIGHTS = re.compile(
    r"(^|/)\.|^(adapter_model|optimizer|scheduler|scaler|rng_state|random_states|training_args"
    r"|sampler|value_head|pytorch_model_fsdp|openvino_|ggml)"
)
# An importance matrix has no type in its name; x-Q4_K_M-imatrix.gguf is a model made with one.
_NOT_THE_NAME = re.compile(
    r"(-\d+-of-\d+)?\.gguf.*"
    r"|(?<![a-z0-9])(mmproj|model|ud|i1|imat|imatrix|[it]?q\d\w*|b?fp?(16|32))(?![a-z0-9])"
)
_NOT_A_GGUF_MODEL = re.compile(
    r"(^|/)(\.|(mtp|eagle3|dflash)-)|mmproj|^adapter_model|^(?!.*[-._/]I?Q\d_).*imatrix\.gguf",
    re.IGNORECASE,
)
_UNFINISHED = (".aria2", ".incomplete", ".crdownload", ".part", ".partial", ".download")


def holds_weights(files: Files) -> bool:
    """Says whether a whole model is here, as opposed to an adapter and its training state."""
    weights = _named(files, ".safetensors", *_TORCH_SUFFIXES)
    return bool(any("/" not in n for n in gguf_models(files)) or (weights and _has_config(files)))


def is_complete(files: Files, choice: str | None) -> bool:
    """Says whether an adapter is here, or every file of the weights that `choice` selects."""
    if ADAPTER_CONFIG in files.names and any(n.startswith("adapter_model.") for n in files.names):
        return True
    try:
        chosen = choose_weights(files, choice, [])
    except CheckpointError:
        return False
    return files.names.issuperset(part for name in chosen for part in gguf_part_names(name))


def open_weights(files: Files, names: Sequence[str]) -> Container:
    """Returns the tensors of all these files, with the first one's kind and metadata."""
    first = open_file(files, names[0])
    if first.kind == "gguf":
        parts = gguf_part_names(names[0])
        return join_gguf_parts([first if n == names[0] else open_file(files, n) for n in parts])
    if "opt" in first.metadata and first.kind == "torch":
        names = [names[0], *_onmt_shards(files, names[0])]
        if len(names) == 1 and not any(name.startswith("model.") for name in first.tensors):
            _refuse_absent(files, f"{PurePosixPath(names[0]).stem}.00.safetensors")
    tensors = dict(first.tensors)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        others = list(pool.map(lambda name: open_file(files, name).tensors, names[1:]))
    for more in others:
        if twice := min(more.keys() & tensors.keys(), default=None):
            raise CheckpointError(
                f"{twice} is in both {tensors[twice].file} and {more[twice].file}. "
                "Keep the files of one save only."
            )
        tensors |= more
    return replace(first, tensors=tensors)


def open_file(files: Files, name: str) -> Container:
    if name not in files.names:
        _refuse_absent(files, name)
    if f"{name}.aria2" in files.names:  # it has its full size from the start, with holes
        raise CheckpointError(
            f"{files.describe(name)} is still being downloaded ({name}.aria2 is beside it). "
            "Finish the download."
        )
    return open_container(files.open(name))


def choose_weights(files: Files, choice: str | None, notes: list[str]) -> Sequence[str]:
    """Returns the files to read. `choice` is a file's name or a GGUF type, in any letter case."""
    if choice is not None and choice not in files.names:
        named = [n for n in files.names if f"/{n}".lower().endswith(f"/{choice}".lower())]
        if len(named) != 1 and f"{choice}/config.json" not in files.names:
            return [_choose_gguf(files, choice, notes)]
        choice = named[0] if named else f"{choice}/"
    if choice is not None:
        if "/" in choice and not _GGUF.fullmatch(choice):  # it would get another folder's config
            raise CheckpointError(
                f"{files.describe(choice)} is in a subfolder. "
                "Give that subfolder as the model, downloading it first if need be."
            )
        return _files_with(files, choice)
    if described := [name for name in _named(files, ".pt") if _onmt_shards(files, name)]:
        return _only_set(files, described, notes)
    if gguf_models(files) and not _has_config(files):
        return [_choose_gguf(files, None, notes)]
    for suffixes, usual in (
        ((".safetensors",), "model.safetensors"),
        (_TORCH_SUFFIXES, "pytorch_model.bin"),
    ):
        present = _named(files, *suffixes)
        hugging_face = [name for name in present if not name.startswith("consolidated")]
        if "config.json" not in files.names and "params.json" in files.names:
            hugging_face = []
        if hugging_face and f"{usual}.index.json" in files.names:
            chosen = _follow_index(files, f"{usual}.index.json", hugging_face, notes)
            return _note_unread(files, chosen, notes)
        if usual in hugging_face:
            return _note_unread(files, [usual], notes)
        if present:
            return _only_set(files, hugging_face or present, notes)
    if gguf_models(files):
        return [_choose_gguf(files, None, notes)]
    for index in _named(files, ".index.json"):
        _follow_index(files, index, [], notes)  # names the first absent shard
    raise _no_weights(files)


def _has_config(files: Files) -> bool:
    return "config.json" in files.names or "params.json" in files.names


def _named(files: Files, *suffixes: str) -> list[str]:
    top = (name for name in files.names if "/" not in name and not _NOT_WEIGHTS.search(name))
    return sorted(name for name in top if name.endswith(suffixes))


def _files_with(files: Files, name: str) -> Sequence[str]:
    """Returns all the files of the set that `name` belongs to, present or not."""
    if onmt := re.fullmatch(r"(.*)\.\d\d\.safetensors", name):
        described = f"{onmt[1]}.pt"
        return [described] if described in files.names else [name]
    shard = _SHARD.fullmatch(name)
    if shard is None or shard[4] == ".gguf":
        return [name]
    stem, number, total, suffix = shard.groups()
    names = [f"{stem}-{i:0{len(number)}}-of-{total}{suffix}" for i in range(int(total) + 1)]
    if names[0] not in files.names:
        return names[1:] or [name]
    return names if names[-1] in files.names else names[:-1]  # some tools count from 0


def _onmt_shards(files: Files, name: str) -> list[str]:
    pattern = re.escape(name.removesuffix(".pt")) + r"\.\d\d\.safetensors"
    return sorted(other for other in files.names if re.fullmatch(pattern, other))


def _sets(files: Files, names: Iterable[str]) -> Sequence[Sequence[str]]:
    return sorted({tuple(_files_with(files, name)) for name in names})


def _complete(files: Files, sets: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    return [names for names in sets if all(name in files.names for name in names)]


def _only_set(files: Files, names: Iterable[str], notes: list[str]) -> Sequence[str]:
    sets = _sets(files, names)
    usable = _complete(files, sets) or sets[:1]
    if len(usable) > 1:
        raise CheckpointError(
            f"{files.name} holds several sets of weights: {listing(s[0] for s in usable)}. "
            "Name one of these files (on the hub, as owner/repo:FILE)."
        )
    return _note_unread(files, usable[0], notes)


def _follow_index(files: Files, name: str, present: list[str], notes: list[str]) -> Sequence[str]:
    index = RawConfig.read(files, name)
    weight_map = index.section("weight_map")
    shards = sorted({weight_map.text(key).removeprefix("./") for key in weight_map.values})
    if not shards:
        index.reject("weight_map", "a map from tensors to files")
    for shard in shards:
        path = PureWindowsPath(shard)  # splits at both kinds of slash
        if path.anchor or ".." in path.parts:
            raise CheckpointError(
                f"{index.where} names {shard}, which is outside the checkpoint. "
                "Put the file beside the index and list it by its name alone."
            )
    absent = [shard for shard in shards if shard not in files.names]
    if not absent:
        return shards

    # The index may be left over from before the weights were quantized or sharded anew.
    others = _complete(files, _sets(files, (name for name in present if name not in shards)))
    if (whole := name.removesuffix(".index.json")) in present and whole not in shards:
        chosen: Sequence[str] = [whole]
    elif len(others) == 1 and len(absent) == len(shards):
        chosen = others[0]
    elif sorted(n for f in present for n in open_file(files, f).tensors) == sorted(
        weight_map.values
    ):
        chosen = present
    else:
        _refuse_absent(files, absent[0])
    notes.append(f"{name} lists files that are absent, such as {absent[0]}, and is ignored.")
    return chosen


def _note_unread(files: Files, chosen: Sequence[str], notes: list[str]) -> Sequence[str]:
    read = {*chosen, *_onmt_shards(files, chosen[0])}
    others = [*_named(files, ".safetensors"), *(n for n in gguf_models(files) if "/" not in n)]
    if unread := [name for name in others if name not in read]:
        notes.append(f"The weights are read from {listing(chosen, 1)}, not {listing(unread, 3)}.")
    return chosen


def gguf_models(files: Files) -> list[str]:
    """Returns one name for each GGUF model: its first part that is present."""
    names = (n for n in files.names if _GGUF.fullmatch(n) and not _NOT_A_GGUF_MODEL.search(n))
    by_model: dict[str, str] = {}
    for name in sorted(names):
        by_model.setdefault(re.sub(r"(-\d+-of-\d+)?\.gguf.*", "", name), name)
    return list(by_model.values())


def gguf_model_name(file: str) -> str:
    """Returns what a model's files have in common, whatever their type."""
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", PurePosixPath(file).name.lower()))


def _choose_gguf(files: Files, wanted: str | None, notes: list[str]) -> str:
    models = gguf_models(files)
    if wanted is None and len(models) == 1:
        return models[0]
    kind = re.escape(wanted or DEFAULT_GGUF_TYPE)
    matches = [name for name in models if re.search(rf"(?i)(^|[-._/]){kind}[-./]", name)]
    if len(matches) > 1:  # Unsloth's own mix of a type is asked for as UD-Q4_K_M
        matches = [name for name in matches if not re.search(rf"(?i)\bUD-{kind}", name)] or matches
    if len(matches) == 1:
        if wanted is None:
            notes.append(f"Of {len(models)} GGUF files, {matches[0]} is used; add :TYPE to choose.")
        return matches[0]
    if wanted and wanted.endswith((".safetensors", *_TORCH_SUFFIXES)):
        raise CheckpointError(f"{files.name} has no file {wanted}. Check its name.")
    if not models:
        raise CheckpointError(
            f"{files.name} has no GGUF files for :{wanted} to choose from. Leave it out."
        )
    problem = "several GGUF files" if matches or not wanted else f"no {wanted} file, only"
    raise CheckpointError(
        f"{files.name} holds {problem}: {listing(matches or models, 40)}. "
        "Choose one by adding :TYPE or :FILE to the model's name."
    )


def _refuse_absent(files: Files, name: str) -> NoReturn:
    raise CheckpointError(
        f"{files.name} lacks {name}, which holds part of the weights. "
        "Download it, or finish the download if it was interrupted."
    )


def _no_weights(files: Files) -> CheckpointError:
    unfinished = [name for name in files.names if name.endswith(_UNFINISHED)]
    inside = {
        name.rpartition("/")[0]
        for name in files.names
        if name.endswith(("/config.json", "/params.json", f"/{ADAPTER_CONFIG}"))
    }
    if unfinished:
        advice = f"Finish downloading {listing(unfinished)}."
    elif inside:
        advice = f"Give one of its subfolders: {listing(inside)}."
    elif any(name.startswith(("snapshots/", "refs/")) for name in files.names):
        advice = "It is a hub cache: give the hub id, or a folder inside its snapshots."
    else:
        advice = f"It holds {listing(files.names) or 'nothing'}; download the weights."
    return CheckpointError(
        f"{files.name} has no weights in safetensors, GGUF or PyTorch form. {advice}"
    )
