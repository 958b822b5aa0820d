"""Plans a checkpoint's vision part, or says why it has none. Either way the text is served."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.configs import mistral
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.discovery import open_file
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.mmproj import find_projector
from halfbyte.checkpoint.names import Modules, NameMap
from halfbyte.checkpoint.plan import VisionPlan, text_only
from halfbyte.checkpoint.processor import find_processor
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.weights import plan_weights
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Family, Tower


@dataclass(frozen=True)
class VisionSource:
    files: Files
    text: Description
    config: Family
    tensors: Mapping[str, Tensor]  # the vision part's, out of the model's own files
    gguf_model: str | None  # its vision part is a file of its own
    built_in_config: Callable[[Modules], AdapterConfig]  # for LoRA tensors among `tensors`
    adapter_tensors: Mapping[str, Tensor]  # those of an adapter that are for the vision part
    adapter_config: AdapterConfig | None


@dataclass(frozen=True)
class Vision:
    """The outcome: a plan, a problem, or neither if the model was never meant to see."""

    plan: VisionPlan | None = None
    problem: str | None = None
    tensors: tuple[Tensor, ...] = ()  # those that the plan reads


def plan_vision(source: VisionSource, notes: list[str]) -> Vision:
    own_notes: list[str] = []  # of no interest if the tower is not used
    kind, model, projector = source.config.tower, source.gguf_model, None
    try:
        if kind and model:
            projector = find_projector(source.files, model)
        if kind and (projector or source.tensors):
            vision = _plan(source, kind, projector, own_notes)
        elif source.text.sees or source.adapter_tensors:
            raise CheckpointError(_absent(source))
        else:
            return Vision()
    except CheckpointError as error:
        if projector:
            source.files.leave(projector)
        notes.append(problem := text_only(str(error)))
        return Vision(problem=problem)
    notes += own_notes
    return vision


def _absent(source: VisionSource) -> str:
    if source.config.tower is None:
        return f"The vision tower of {source.config.titles[0]} is not supported."
    if source.text.sees:
        wanted = f"{source.text.where} describes a vision tower"
    else:
        wanted = "The adapter has tensors for a vision tower"
    if source.gguf_model:
        return f"{wanted}, but no mmproj file is beside the model. Put its mmproj file there."
    return f"{wanted}, but the weights hold none. Use a checkpoint that was saved with it."


def _config_beside(files: Files, layout: Layout) -> tuple[Layout, RawConfig]:
    """Returns the config for tensors of this layout, or else the other one, with its own layout."""
    has_params, has_config = "params.json" in files.names, "config.json" in files.names
    if has_params and (layout is Layout.MISTRAL or not has_config):
        return Layout.MISTRAL, RawConfig.read(files, "params.json")
    if has_config:
        return Layout.HUGGING_FACE, RawConfig.read(files, "config.json")
    raise CheckpointError(f"{files.name} has no config.json to describe the tower. Add it.")


def _plan(source: VisionSource, kind: type[Tower], mmproj: str | None, notes: list[str]) -> Vision:
    files, tensors = source.files, source.tensors
    if mmproj:
        file = open_file(files, mmproj)
        layout, raw, tensors = Layout.GGUF, RawConfig(file.metadata, file.file), file.tensors
        tower = kind.read(layout, raw, tensors, source.config, notes)
    else:
        layout = mistral.layout_of(tensors, mistral.TOWER_NAME)
        config_layout, raw = _config_beside(files, layout)
        tower = kind.read(config_layout, raw, tensors, source.config, notes)
        if settings := find_processor(tower.image.patch_size, tower.title, files, notes):
            tower = replace(tower, image=tower.read_processor(settings))
    used = [t for t in tensors.values() if not any(fnmatchcase(t.name, p) for p in tower.unused)]
    declaration = tower.tensors(layout)
    names = NameMap(declaration, layout)
    modules, built_in = lora.split_off_adapter(names.sort(used))
    weights = plan_weights(modules, names, replace(source.text, where=raw.where), notes)
    if built_in:
        lora.apply_adapter(weights, built_in, source.built_in_config(built_in), names)
    elif source.adapter_config:
        adapter_names = NameMap(tower.tensors(Layout.HUGGING_FACE), Layout.HUGGING_FACE)
        adapted = lora.sort_adapter(source.adapter_tensors, adapter_names)
        lora.apply_adapter(weights, adapted, source.adapter_config, adapter_names)
    layers = weights.layers(declaration)[: tower.used_layers]
    plan = VisionPlan(tower, weights.gather(declaration.outer, None), layers)
    return Vision(plan, tensors=(*used, *source.adapter_tensors.values()))
