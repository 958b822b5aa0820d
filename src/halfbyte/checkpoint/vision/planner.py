"""From a checkpoint's files to the plan of its vision part, or to the reason that it has none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.discovery import open_file
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.names import Modules, NameMap, Slot, unwrap
from halfbyte.checkpoint.plan import VisionPlan, text_only
from halfbyte.checkpoint.settings import Settings
from halfbyte.checkpoint.vision import configs, names
from halfbyte.checkpoint.vision.configs import VisionDescription
from halfbyte.checkpoint.vision.mmproj import find_projector
from halfbyte.checkpoint.vision.processor import with_processor_hints
from halfbyte.checkpoint.vision.weights import plan_vision_weights, vision_modules, vision_plan
from halfbyte.checkpoint.weights import split_rotary_pairs
from halfbyte.errors import CheckpointError

_GGUF_BREAK_EMBEDDING = "v.token_embd.img_break"  # a copy of a row of the decoder's embedding


@dataclass(frozen=True)
class VisionSource:
    files: Files
    text: Description
    tensors: Mapping[str, Tensor]  # the vision part's, out of the model's own files
    gguf_model: str | None  # its vision part is a file of its own
    built_in_config: Callable[[Modules], AdapterConfig]  # for LoRA tensors among `tensors`
    adapter_tensors: Mapping[str, Tensor]  # those of an adapter that are for the vision part
    adapter_config: AdapterConfig | None


@dataclass(frozen=True)
class Vision:
    """A plan, a problem, or for a model that was never meant to see, neither."""

    plan: VisionPlan | None = None
    problem: str | None = None
    tensors: tuple[Tensor, ...] = ()  # those that the plan reads


def plan_vision(source: VisionSource, notes: list[str]) -> Vision:
    own_notes: list[str] = []  # of no interest if the tower is not used
    projector = None
    try:
        if source.gguf_model and (projector := find_projector(source.files, source.gguf_model)):
            vision = _plan_projector_file(source, projector, own_notes)
        elif source.tensors:
            vision = _plan_stored(source, own_notes)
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
    if source.text.sees:
        wanted = f"{source.text.where} describes a vision tower"
    else:
        wanted = "The adapter has tensors for a vision tower"
    if source.gguf_model:
        return f"{wanted}, but no mmproj file is beside the model. Put its mmproj file there."
    return f"{wanted}, but the weights hold none. Use a checkpoint that was saved with it."


def _plan_stored(source: VisionSource, notes: list[str]) -> Vision:
    files, tensors = source.files, source.tensors
    native = any(unwrap(name).startswith("vision_encoder.") for name in tensors)
    if "params.json" in files.names and (native or "config.json" not in files.names):
        description = configs.from_params(Settings.read(files, "params.json"))
    elif "config.json" in files.names:
        outer = Settings.read(files, "config.json")
        description = configs.from_hugging_face(outer, source.text.config.norm_eps, notes)
    else:
        raise CheckpointError(f"{files.name} has no config.json to describe the tower. Add it.")
    description = replace(description, image=with_processor_hints(description.image, files, notes))
    return _plan(
        source, tensors, description, names.MISTRAL if native else names.HUGGING_FACE, notes
    )


def _plan_projector_file(source: VisionSource, name: str, notes: list[str]) -> Vision:
    container = open_file(source.files, name)
    tensors = {k: v for k, v in container.tensors.items() if k != _GGUF_BREAK_EMBEDDING}
    merges = f"{names.GGUF.spell(Slot('merger'))}.weight" in tensors
    description = configs.from_gguf(Settings(container.metadata, container.file), merges, notes)
    return _plan(source, tensors, description, names.GGUF, notes)


def _plan(
    source: VisionSource,
    tensors: Mapping[str, Tensor],
    description: VisionDescription,
    name_map: NameMap,
    notes: list[str],
) -> Vision:
    text = source.text
    modules, built_in = lora.split_off_adapter(vision_modules(tensors, name_map))
    weights = plan_vision_weights(
        modules, description, name_map, text.config.hidden_size, text.declared, notes
    )
    if name_map is not names.HUGGING_FACE:
        split_rotary_pairs(weights, description.config.head_dim)
    if built_in:
        lora.apply_adapter(weights, built_in, source.built_in_config(built_in), name_map)
    elif source.adapter_config:
        adapted = vision_modules(source.adapter_tensors, names.HUGGING_FACE)
        lora.apply_adapter(weights, adapted, source.adapter_config, names.HUGGING_FACE)
    read = (*tensors.values(), *source.adapter_tensors.values())
    return Vision(vision_plan(weights, description), tensors=read)
