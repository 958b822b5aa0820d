"""From a model's name to its load plan."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint import generation, names
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.configs import gguf, hugging_face, mistral, opennmt
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.discovery import (
    ADAPTER_CONFIG,
    Stored,
    choose_weights,
    holds_weights,
    open_weights,
)
from halfbyte.checkpoint.files import Files, Folder
from halfbyte.checkpoint.locate import Location, existing, locate
from halfbyte.checkpoint.names import EMBEDDING, FINAL_NORM, HEAD, Modules, NameMap
from halfbyte.checkpoint.plan import LoadPlan, TokenizerSource
from halfbyte.checkpoint.settings import Settings
from halfbyte.checkpoint.tokenizer_files import (
    mistral_files_beside_gguf,
    tokenizer_files,
    with_adapter,
)
from halfbyte.checkpoint.vision.planner import VisionSource, plan_vision
from halfbyte.checkpoint.weights import Weights, plan_weights, take_rows
from halfbyte.errors import CheckpointError

_USUAL_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
# A stopped batch job holds a digest of these, so a name added here would disown it.
_CONFIG_FILES = (
    *("config.json", "params.json", "generation_config.json", ADAPTER_CONFIG),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    *("processor_config.json", "preprocessor_config.json"),
)


def plan_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    download: bool = True,
    before_download: Callable[[LoadPlan], None] | None = None,
) -> LoadPlan:
    """Plans a folder, a file or a hub id, or raises `CheckpointError`.

    A hub model is planned from its remote headers first, so that a refusal costs no download;
    `before_download` sees that plan, and may refuse too. Without `download`, that plan is the
    result. Configs and tokenizer files are always fetched.
    """
    name, notes = os.fspath(model), list[str]()
    base = locate(name, revision, notes)
    adapter_files = None if adapter is None else _locate_adapter(os.fspath(adapter))
    if _is_adapter(base):
        if adapter_files is not None:
            raise CheckpointError(
                f"{name} is itself a LoRA adapter. Give its base as the model, or drop --adapter."
            )
        adapter_files = base.files
        base = _locate_base(adapter_files, notes)

    plan = _plan(name, base, adapter_files, list(notes))
    if not download:
        return plan
    if before_download is not None:
        before_download(plan)
    fetched = [files.download() for files in (base.files, adapter_files) if files is not None]
    return _plan(name, base, adapter_files, notes) if any(fetched) else plan


def _is_adapter(location: Location) -> bool:
    if location.choice is not None:
        return location.choice.startswith("adapter_model.")
    files = location.files
    has_adapter = ADAPTER_CONFIG in files.names or lora.has_adapter_weights(files)
    return has_adapter and not holds_weights(files)


def _locate_adapter(name: str) -> Files:
    location = locate(name, None, [])
    if location.choice is not None and not _is_adapter(location):
        raise CheckpointError(
            f"{name} is not a PEFT adapter. Give the folder or hub id that holds "
            f"{ADAPTER_CONFIG} and adapter_model.safetensors."
        )
    return location.files


def _locate_base(adapter: Files, notes: list[str]) -> Location:
    settings = AdapterConfig.read(adapter).settings
    name = settings.text("base_model_name_or_path", "")
    # A relative path was relative to wherever training ran, which is often above the adapter.
    nearby = [Path(), *adapter.path.absolute().parents[:2]] if isinstance(adapter, Folder) else []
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


def _plan(name: str, base: Location, adapter: Files | None, notes: list[str]) -> LoadPlan:
    files = base.files
    adapter_config = None if adapter is None else AdapterConfig.read(adapter)
    chosen = choose_weights(files, base.choice, notes)
    if _USUAL_WEIGHTS.fullmatch(chosen[0]) and "config.json" in files.names:
        hugging_face.describe(files, [])  # the better reason to refuse, and the cheaper
    stored = open_weights(files, chosen)
    name_map, description = _describe(files, stored, notes)
    tensors, vision_tensors = names.split_off_vision(stored.tensors)
    if description.config.rope.divisors:
        del tensors[gguf.ROPE_DIVISORS]
    modules, built_in = lora.split_off_adapter(names.sort_into_slots(tensors, name_map))
    weights = plan_weights(modules, description, name_map, notes)
    if description.declared.method and not any(m.quantized for m in weights.matrices.values()):
        notes.append(
            f"The config declares {description.declared.method} quantization, but no tensor is "
            "quantized; the weights are used as they are."
        )

    tokenizer = _tokenizer(files, stored)
    if stored.kind == "gguf":
        defaults = generation.gguf_generation_settings(stored.metadata, stored.file)
    else:
        defaults = generation.generation_settings(files) or Settings({}, files.name)
    used = list(tensors.values())
    adapter_modules, adapter_vision = lora.read_adapter(adapter) if adapter else ({}, {})
    built_in_config = partial(_built_in_config, files=files, name_map=name_map, adapter=adapter)
    if built_in:
        lora.apply_adapter(weights, built_in, built_in_config(built_in))
        notes.append(f"The unmerged LoRA tensors are applied as {ADAPTER_CONFIG} describes.")
    elif adapter and adapter_config:
        lora.apply_adapter(weights, adapter_modules, adapter_config)
        used += [tensor for parts in adapter_modules.values() for tensor in parts.values()]
        tokenizer = with_adapter(tokenizer, adapter)
        defaults = generation.generation_settings(adapter) or defaults
    elif lora.has_adapter_weights(files):
        notes.append(
            "The LoRA adapter beside the weights is not applied, since they usually have it "
            f"merged in; if they do not, add --adapter {files.name}."
        )

    gguf_model = chosen[0] if stored.kind == "gguf" else None
    source = VisionSource(
        files,
        description,
        vision_tensors,
        gguf_model,
        built_in_config,
        adapter_vision,
        adapter_config,
    )
    vision = plan_vision(source, notes)
    if adapter and not adapter_modules and vision.plan is None:
        raise CheckpointError(
            f"{adapter.name} adapts only the vision part, so it would do nothing. {vision.problem}"
        )

    rows = _settle_vocabulary(weights, description, notes)
    bos_id, eos_ids = generation.special_ids(defaults, description.token_ids, rows, notes)
    return LoadPlan(
        name=name,
        layout=name_map.layout,
        files={tensor.file: tensor.source.size for tensor in (*used, *vision.tensors)},
        config_files=_config_files(files, stored, adapter),
        config=replace(description.config, vocab_size=rows),
        embedding=weights.matrices[EMBEDDING],
        layers=weights.layers(description.config.layers),
        final_norm=weights.vectors[FINAL_NORM],
        head=weights.matrices[HEAD],
        tied=weights.tied,
        tokenizer=tokenizer,
        generation=generation.sampling_defaults(defaults, notes),
        bos_id=bos_id,
        eos_ids=eos_ids,
        notes=tuple(dict.fromkeys(notes)),
        adapter=adapter.name if adapter else files.name if built_in else None,
        commit=files.commit,
        vision=vision.plan,
        vision_problem=vision.problem,
    )


def _built_in_config(
    built_in: Modules, files: Files, name_map: NameMap, adapter: Files | None
) -> AdapterConfig:
    if adapter or name_map is not names.HUGGING_FACE or ADAPTER_CONFIG not in files.names:
        tensor = next(tensor for parts in built_in.values() for tensor in parts.values())
        raise CheckpointError(
            f"{tensor.file} holds unmerged LoRA tensors ({tensor.name}), which need their own "
            f"{ADAPTER_CONFIG} beside them and no other adapter. Add it, or merge them."
        )
    return AdapterConfig.read(files)


def _describe(files: Files, stored: Stored, notes: list[str]) -> tuple[NameMap, Description]:
    """The tensors decide the layout, since a folder may hold the configs of several."""
    if stored.kind == "gguf":
        return names.GGUF, gguf.describe(stored, notes)
    if stored.kind == "torch" and "opt" in stored.metadata:
        return names.OPENNMT, opennmt.describe(stored, notes)
    native = any(".attention.wq." in key and not names.is_vision(key) for key in stored.tensors)
    if native and "params.json" in files.names:
        return names.MISTRAL, mistral.describe(files, notes)
    if "config.json" not in files.names:
        wanted = "params.json" if native else "config.json"
        if any(key.startswith(names.OPENNMT.layer_prefix) for key in stored.tensors):
            wanted = "the .pt file of OpenNMT-py's options"
        raise CheckpointError(
            f"{stored.file} cannot be read without {wanted}, which describes the model. "
            "Put that file beside it."
        )
    description = hugging_face.describe(files, notes)
    if native:
        return names.MISTRAL, replace(description, interleaved=True)
    return names.HUGGING_FACE, description


def _config_files(files: Files, stored: Stored, adapter: Files | None) -> tuple[Path, ...]:
    self_described = stored.kind == "gguf" or "opt" in stored.metadata
    folders = [*([] if stored.kind == "gguf" else [files]), *([adapter] if adapter else [])]
    beside = (f.fetch(name).path for f in folders for name in _CONFIG_FILES if name in f.names)
    return *([Path(stored.file)] if self_described else []), *beside


def _tokenizer(files: Files, stored: Stored) -> TokenizerSource:
    if stored.kind == "gguf":
        metadata = {k: v for k, v in stored.metadata.items() if k.startswith("tokenizer.")}
        return TokenizerSource({}, gguf=metadata, beside_gguf=mistral_files_beside_gguf(files))
    vocab = stored.metadata.get("vocab")
    return TokenizerSource(
        tokenizer_files(files), onmt_vocab=vocab if isinstance(vocab, dict) else None
    )


def _settle_vocabulary(weights: Weights, description: Description, notes: list[str]) -> int:
    """The embedding's rows decide."""
    embedding, head = weights.matrices[EMBEDDING], weights.matrices[HEAD]
    rows, head_rows = embedding.shape[0], head.shape[0]
    if embedding.bias is not None:
        raise CheckpointError(
            f"{embedding.bias.name} is a bias on the embedding, which is not supported. "
            "Add it to the embedding's rows."
        )
    if head_rows < rows or (head_rows > rows and head.lora):
        raise CheckpointError(
            f"{embedding.name} has {rows} rows, but {head.name} has {head_rows}. "
            "Save the model or adapter again with both resized."
        )
    if head_rows > rows:  # quantizers pad a head to suit their kernels
        notes.append(f"The head has {head_rows} rows for {rows} tokens; the rest are dropped.")
        weights.matrices[HEAD] = take_rows(head, np.arange(rows))
    if description.config.vocab_size not in (0, rows):
        notes.append(
            f"The embedding has {rows} rows, but vocab_size is {description.config.vocab_size}; "
            "the rows are used."
        )
    return rows
