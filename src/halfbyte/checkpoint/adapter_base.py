"""Finds a model and its adapter, of which the user may have named only the adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.adapter_merge import NO_ADAPTER
from halfbyte.checkpoint.discovery import ADAPTER_CONFIG, holds_weights
from halfbyte.checkpoint.files import Files, Folder, Part, listing
from halfbyte.checkpoint.locate import Location, existing, locate
from halfbyte.checkpoint.trainer import chosen_checkpoint
from halfbyte.errors import CheckpointError


def locate_with_adapter(
    model: str, revision: str | None, adapter: str | None, notes: list[str]
) -> tuple[Location, Files | None]:
    """Returns the base model's place, and the adapter's files if there is one."""
    named = _locate(model, revision, notes)
    if not _is_adapter(named):
        is_given = adapter is not None and adapter != NO_ADAPTER
        return named, locate_adapter(str(adapter), notes) if is_given else None
    if adapter is not None:
        raise CheckpointError(
            f"{model} is itself a LoRA adapter. Give its base as the model, or drop --adapter."
        )
    return _locate_base(named.files, notes), named.files


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    """Makes a refusal say which of several adapters it is about."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Adapter {name!r}: {error}") from None


def _is_adapter(location: Location) -> bool:
    if location.choice is not None:
        return location.choice.startswith("adapter_model.")
    files = location.files
    has_adapter = ADAPTER_CONFIG in files.names or lora.has_adapter_weights(files)
    return has_adapter and not holds_weights(files)


def _locate(name: str, revision: str | None, notes: list[str]) -> Location:
    found = locate(name, revision, notes)
    return found if found.choice else Location(chosen_checkpoint(found.files, notes))


def locate_adapter(name: str, notes: list[str]) -> Files:
    """Returns a PEFT adapter's files, or an adapter in GGUF form without those beside it."""
    location = _locate(name, None, notes)
    files, choice = location.files, location.choice
    if choice is None and (ADAPTER_CONFIG in files.names or lora.has_adapter_weights(files)):
        return files
    ggufs = [each for each in files.names if each.lower().endswith(".gguf")]
    if choice:
        ggufs = [choice] if choice in ggufs else [n for n in ggufs if choice.lower() in n.lower()]
    if len(ggufs) > 1:
        raise CheckpointError(f"{name} holds several GGUF files: {listing(ggufs)}. Give one.")
    if ggufs:
        return Part(files, files.describe(ggufs[0]), "", ggufs)
    if choice is not None and not _is_adapter(location):
        raise CheckpointError(
            f"{name} is not a PEFT adapter. Give the folder or hub id that holds "
            f"{ADAPTER_CONFIG} and adapter_model.safetensors, or an adapter's GGUF file."
        )
    return files


def _locate_base(adapter: Files, notes: list[str]) -> Location:
    settings = AdapterConfig.read(adapter).settings
    name = settings.text("base_model_name_or_path", "")
    # A relative path was relative to wherever training ran, which is often above the adapter.
    nearby = [Path(), *adapter.path.absolute().parents[:3]] if isinstance(adapter, Folder) else []
    path = next((folder / name for folder in nearby if name and existing(folder / name)), None)
    problem = (
        f"{adapter.name} is a LoRA adapter, and its base model "
        f"(base_model_name_or_path: {name or 'not set'}) is not at hand"
    )
    remedy = "Give the base as the model and this as --adapter."
    revision = settings.text("revision", "")
    if revision == "unsloth":  # Unsloth's signature, and no branch of any repository
        revision = ""
    try:
        base = locate(str(path or name), revision or None, notes)
    except CheckpointError as error:
        raise CheckpointError(f"{problem}: {str(error).partition('. ')[0]}. {remedy}") from error
    if _is_adapter(base):
        raise CheckpointError(f"{problem}: that is an adapter too. {remedy}")
    notes.append(f"{adapter.name} is a LoRA adapter; it is applied to {base.files.name}.")
    return base
