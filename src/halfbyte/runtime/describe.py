"""Opens a checkpoint's weights, and has its family read the config that goes with them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from halfbyte.checkpoint.configs import gguf, hugging_face, mistral, opennmt
from halfbyte.checkpoint.configs.description import (
    Description,
    UnknownArchitectureError,
    check_heads,
)
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.declaration import Declaration, Layout
from halfbyte.checkpoint.discovery import open_weights
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError
from halfbyte.models import registry
from halfbyte.models.family import Family

_USUAL_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


class Described(NamedTuple):
    stored: Container
    layout: Layout  # of the tensors
    description: Description
    config: Family
    declaration: Declaration


def describe(
    files: Files, chosen: Sequence[str], overrides: Overrides, notes: list[str]
) -> Described:
    """Raises `CheckpointError` if no family can run the checkpoint."""
    try:
        if _USUAL_WEIGHTS.fullmatch(chosen[0]) and "config.json" in files.names:
            # The better reason to refuse, and the cheaper.
            registry.read_config(registry.describe_hugging_face(files, overrides, []), [])
        stored = open_weights(files, chosen)
        layout = _tensor_layout(stored)
        description = _describe(files, stored, layout, overrides, notes)
        config = registry.read_config(description, notes)
    except UnknownArchitectureError as error:
        raise CheckpointError(f"{error} halfbyte runs {registry.titles()}.") from None
    declaration = config.tensors(description)
    if description.layout is not Layout.HUGGING_FACE:
        config = _with_rope(config, overrides.entries)
        check_heads(config, overrides.entries.where)
    overrides.refuse_unread(stored.file)
    if layout is Layout.GGUF:
        description = replace(description, unknown=tuple(gguf.unread_keys(description)))
    return Described(stored, layout, description, config, declaration)


def _with_rope(config: Family, given: RawConfig) -> Family:
    """Applies the overrides that mean the same in every layout: RoPE's and the context.

    Window layers that have a RoPE of their own keep it, as in transformers.
    """
    context = given.count("max_position_embeddings", config.context)
    ropes = [layer.rope for layer in config.attention]
    section = given.section(hugging_face.rope_key(given))
    if given.values.keys() & {"rope_scaling", "rope_parameters"}:
        scaling, context = hugging_face.read_scaling(section, given, context)
        ropes = [replace(rope, scaling=scaling, divisors=None) for rope in ropes]
    for holder in (given, section):
        ropes = [replace(rope, theta=holder.positive("rope_theta", rope.theta)) for rope in ropes]
    context = min(context, config.context_limit or context)
    widest = max(config.attention, key=lambda layer: layer.window is None)
    layers = (
        layer if layer.window and layer.rope != widest.rope else replace(layer, rope=rope)
        for layer, rope in zip(config.attention, ropes, strict=True)
    )
    return replace(config, context=context, attention=tuple(layers))


def _tensor_layout(stored: Container) -> Layout:
    if stored.kind == "gguf":
        return Layout.GGUF
    if stored.kind == "torch" and "opt" in stored.metadata:
        return Layout.OPENNMT
    return mistral.layout_of(stored.tensors, mistral.TEXT_NAME)


def _describe(
    files: Files, stored: Container, layout: Layout, overrides: Overrides, notes: list[str]
) -> Description:
    """Reads the config that goes with the tensors' layout. Mistral's may have only config.json."""
    if layout is Layout.GGUF:
        return gguf.describe(stored)
    if layout is Layout.OPENNMT:
        return opennmt.describe(stored)
    native = layout is Layout.MISTRAL
    if native and "params.json" in files.names:
        return mistral.describe(files, notes)
    if "config.json" not in files.names:
        wanted = "params.json" if native else "config.json"
        if opennmt.has_own_names(stored.tensors):
            wanted = "the .pt file of OpenNMT-py's options"
        raise CheckpointError(
            f"{stored.file} cannot be read without {wanted}, which describes the model. "
            "Put that file beside it."
        )
    description = registry.describe_hugging_face(files, overrides, notes)
    return replace(description, interleaved=native, stored=stored.tensors)
