"""From a model's name to its load plan."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint import generation
from halfbyte.checkpoint.adapter_base import locate_adapter, locate_with_adapter, naming_adapter
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.adapter_merge import NO_ADAPTER, holds_unmerged_adapter
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.containers.container import Container, Tensor
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, Layout, Slot
from halfbyte.checkpoint.discovery import (
    ADAPTER_CONFIG,
    choose_weights,
)
from halfbyte.checkpoint.embeddings import (
    EmbeddingConfig,
    describes_embeddings,
    read_embedding_config,
)
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.locate import Location, locate
from halfbyte.checkpoint.names import Modules, NameMap, split_off
from halfbyte.checkpoint.plan import AdapterPlan, LoadPlan, Matrix, TokenizerSource
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.tokenizer_files import (
    mistral_files_beside_gguf,
    tokenizer_files,
    with_adapter,
    with_tokenizer,
)
from halfbyte.checkpoint.unknown_keys import refuse_unknown_keys
from halfbyte.checkpoint.weights import Weights, plan_weights
from halfbyte.errors import CheckpointError
from halfbyte.options import Settings
from halfbyte.runtime.describe import Described, describe
from halfbyte.runtime.mtp import plan_mtp
from halfbyte.runtime.sharing import only_adds_updates
from halfbyte.runtime.vision import Vision, VisionSource, plan_vision

# A stopped batch job holds a digest of these, so a name added here would disown it.
_CONFIG_FILES = (
    *("config.json", "params.json", "generation_config.json", ADAPTER_CONFIG),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    *("processor_config.json", "preprocessor_config.json"),
)


def plan_model(
    settings: Settings,
    *,
    download: bool = True,
    before_download: Callable[[LoadPlan], None] | None = None,
) -> LoadPlan:
    """Plans a folder, a file or a hub id, or raises `CheckpointError`.

    A hub model is planned from its remote headers first, so that a refusal costs no download;
    `before_download` sees that plan, and may refuse too. Without `download`, that plan is the
    result. Configs and tokenizer files are always fetched.
    """
    notes = list[str]()
    base, adapter = locate_with_adapter(settings.model, settings.revision, settings.adapter, notes)
    named = {}
    for name, source in settings.adapters:
        with naming_adapter(name):
            named[name] = locate_adapter(source)
    plan = _plan_all(settings, base, adapter, named, notes)
    if not download:
        return plan
    if before_download is not None:
        before_download(plan)
    fetched = [files.download() for files in (base.files, adapter, *named.values()) if files]
    return _plan_all(settings, base, adapter, named, notes) if any(fetched) else plan


def plan_checkpoint(model: str | os.PathLike[str], **options: Any) -> LoadPlan:
    """Does `plan_model`, given its keywords and the settings by their names."""
    own = {name: options.pop(name) for name in ("download", "before_download") if name in options}
    options |= {name: str(value) for name, value in options.items() if isinstance(value, Path)}
    return plan_model(Settings(os.fspath(model), **options), **own)


class _Checkpoint(NamedTuple):
    """What is known of a model before any adapter is applied."""

    files: Files
    chosen: Sequence[str]
    described: Described
    names: NameMap
    adapter_names: NameMap  # PEFT's, whatever the layout
    weights: Weights
    built_in: Modules  # unmerged LoRA tensors among the model's own
    tensors: Mapping[str, Tensor]
    vision_tensors: Mapping[str, Tensor]
    headless: bool  # the embedding stands in for a head that was never saved


def _plan_all(
    settings: Settings,
    base: Location,
    adapter: Files | None,
    named: Mapping[str, Files],
    notes: list[str],
) -> LoadPlan:
    """Plans the served model, and beside it each named adapter as if it were the only one."""
    notes = list(notes)
    if adapter:
        AdapterConfig.read(adapter)  # its refusals come before the model is read
    checkpoint = _read_checkpoint(settings, base, notes)
    served, adapters = _plan(settings, checkpoint, adapter, list(notes)), list[AdapterPlan]()
    for name, files in named.items():
        with naming_adapter(name):
            plan = _plan(settings, checkpoint, files, list(notes))
        own_pass = not only_adds_updates(served, plan)
        adapters.append(AdapterPlan(name, len(adapters) + 1, plan, own_pass))
    own_notes = (
        f"Adapter {each.name!r}: {note}"
        for each in adapters
        for note in each.plan.notes
        if note not in served.notes
    )
    return replace(served, adapters=tuple(adapters), notes=(*served.notes, *own_notes))


def _read_checkpoint(settings: Settings, base: Location, notes: list[str]) -> _Checkpoint:
    files = base.files
    chosen = choose_weights(files, base.choice, notes)
    overrides = Overrides(settings.hf_overrides)
    described = describe(files, chosen, overrides, notes)
    stored, layout, description, config, declaration = described
    names = NameMap(declaration, layout)
    tower_prefixes = config.tower.prefixes if config.tower else ()
    tensors, _ = split_off(stored.tensors, config.other_parts)
    tensors, vision_tensors = split_off(tensors, tower_prefixes)
    modules, built_in = lora.split_off_adapter(names.sort(tensors.values()))
    headless = HEAD not in modules and description.tied is False and _is_trunk(files, tensors)
    weights = plan_weights(
        modules, names, replace(description, tied=True) if headless else description, notes
    )
    # Only now, since the tensors' refusals say more.
    refuse_unknown_keys(description.unknown, settings.ignore_config_keys, notes)
    if description.declared.method and not weights.quantized:
        notes.append(
            f"The config declares {description.declared.method} quantization, but no tensor is "
            "quantized; the weights are used as they are."
        )

    trained = replace(description, layout=Layout.HUGGING_FACE, interleaved=False, stored={})
    adapter_names = NameMap(config.tensors(trained), Layout.HUGGING_FACE)
    return _Checkpoint(
        files,
        chosen,
        described,
        names,
        adapter_names,
        weights,
        built_in,
        tensors,
        vision_tensors,
        headless,
    )


def _plan(
    settings: Settings, checkpoint: _Checkpoint, adapter: Files | None, notes: list[str]
) -> LoadPlan:
    files, chosen, described, names, adapter_names, bare, built_in, tensors, *_ = checkpoint
    stored, layout, description, config, declaration = described
    weights, tower_prefixes = bare.copy(), config.tower.prefixes if config.tower else ()
    adapter_config = None if adapter is None else AdapterConfig.read(adapter)
    if not (adapter or built_in or settings.adapter == NO_ADAPTER) and holds_unmerged_adapter(
        files, stored, weights, adapter_names, (*tower_prefixes, *config.other_parts), notes
    ):
        adapter, adapter_config = files, AdapterConfig.read(files)

    tokenizer = _tokenizer(files, stored)
    if stored.kind == "gguf":
        defaults = generation.gguf_generation_settings(stored.metadata, stored.file)
    else:
        defaults = generation.generation_settings(files) or RawConfig({}, files.name)
    used = [tensor for tensor in tensors.values() if tensor.name not in declaration.unused]
    adapter_tensors, _ = split_off(
        lora.read_adapter(adapter) if adapter else {}, config.other_parts
    )
    adapter_text, adapter_vision = split_off(adapter_tensors, tower_prefixes)
    adapter_modules = lora.sort_adapter(adapter_text, adapter_names)
    built_in_config = partial(_built_in_config, files=files, layout=layout, adapter=adapter)
    if built_in:
        lora.apply_adapter(weights, built_in, built_in_config(built_in), names)
        notes.append(f"The unmerged LoRA tensors are applied as {ADAPTER_CONFIG} describes.")
    elif adapter and adapter_config:
        lora.apply_adapter(weights, adapter_modules, adapter_config, adapter_names)
        used += [tensor for parts in adapter_modules.values() for tensor in parts.values()]
        tokenizer = with_adapter(tokenizer, adapter)
        defaults = generation.generation_settings(adapter) or defaults
    if settings.tokenizer is not None:
        tokenizer = with_tokenizer(tokenizer, locate(settings.tokenizer, None, []).files)
    changes = settings.override_generation_config
    defaults = generation.as_chosen(defaults, settings.generation_config, changes)

    gguf_model = chosen[0] if stored.kind == "gguf" else None
    source = VisionSource(
        files,
        description,
        config,
        checkpoint.vision_tensors,
        gguf_model,
        built_in_config,
        adapter_vision,
        adapter_config,
    )
    if settings.language_model_only:
        vision = Vision(problem="The server's options leave the vision part out.")
    else:
        vision = plan_vision(source, notes)
    if adapter and not adapter_modules and not (adapter_vision and vision.plan):
        adapted = "only the vision part" if adapter_vision else "no weight"
        raise CheckpointError(
            f"{adapter.name} adapts {adapted}, so it would do nothing. "
            f"{vision.problem or 'Save the adapter again.'}"
        )

    rows = _settle_vocabulary(weights, config.vocab_size, notes)
    for slot in (Slot(spec.role) for spec in declaration.outer if spec.table):
        _check_table(weights.matrices[slot], rows)
    bos_id, eos_ids = generation.special_ids(defaults, description.token_ids, rows, notes)
    embeddings = _embeddings(settings, checkpoint, adapter, adapter_config)
    notes += filter(None, [embeddings.generation_problem])
    outer = [spec for spec in declaration.outer if Slot(spec.role) not in (EMBEDDING, HEAD)]
    mtp = plan_mtp(settings, config, description, layout, notes)
    return LoadPlan(
        name=settings.model,
        layout=layout,
        files={tensor.file: tensor.source.size for tensor in (*used, *vision.tensors)},
        config_files=tuple(_config_files(files, stored, adapter)),
        config=replace(config, vocab_size=rows),
        embedding=weights.matrices[EMBEDDING],
        layers=weights.layers(declaration),
        outer=weights.gather(outer, None),
        head=weights.matrices[HEAD],
        tied=weights.tied,
        tokenizer=tokenizer,
        generation=generation.sampling_defaults(defaults),
        bos_id=bos_id,
        eos_ids=eos_ids,
        notes=tuple(dict.fromkeys(notes)),
        adapter=adapter.name if adapter else files.name if built_in else None,
        base=files.name if adapter and adapter is not files and not settings.adapter else None,
        commit=files.commit,
        vision=vision.plan,
        vision_problem=vision.problem,
        mtp=mtp,
        largest_image=vision.plan.image.most_tokens if vision.plan else 0,
        embeddings=embeddings,
    )


def _is_trunk(files: Files, tensors: Collection[str]) -> bool:
    """Says whether a model was saved for its hidden states, as transformers' AutoModel is."""
    return describes_embeddings(files) or any(name.startswith("layers.") for name in tensors)


def _embeddings(
    settings: Settings, checkpoint: _Checkpoint, adapter: Files | None, config: AdapterConfig | None
) -> EmbeddingConfig:
    files = adapter if adapter and describes_embeddings(adapter) else checkpoint.files
    found = read_embedding_config(
        files, checkpoint.described.description, settings.ignore_config_keys
    )
    if checkpoint.headless:
        cause = f"{checkpoint.files.name} has no head (lm_head.weight)"
    elif config and config.only_embeds:
        cause = f"{config.settings.where} has task_type FEATURE_EXTRACTION"
    else:
        return found
    remedy = "Use /v1/embeddings or llm.embed, or choose a model that was trained to write."
    return replace(found, generation_problem=f"{cause}, so it only embeds. {remedy}")


def _built_in_config(
    built_in: Modules, files: Files, layout: Layout, adapter: Files | None
) -> AdapterConfig:
    if adapter or layout is not Layout.HUGGING_FACE or ADAPTER_CONFIG not in files.names:
        tensor = next(tensor for parts in built_in.values() for tensor in parts.values())
        raise CheckpointError(
            f"{tensor.file} holds unmerged LoRA tensors ({tensor.name}), which need their own "
            f"{ADAPTER_CONFIG} beside them and no other adapter. Add it, or merge them."
        )
    return AdapterConfig.read(files)


def _config_files(files: Files, stored: Container, adapter: Files | None) -> Iterator[Path]:
    if stored.kind == "gguf" or "opt" in stored.metadata:
        yield Path(stored.file)
    for folder in filter(None, (None if stored.kind == "gguf" else files, adapter)):
        for name in (name for name in _CONFIG_FILES if name in folder.names):
            with suppress(CheckpointError):  # one that the plan needs has been read already
                yield folder.fetch(name).path


def _tokenizer(files: Files, stored: Container) -> TokenizerSource:
    if stored.kind == "gguf":
        metadata = {k: v for k, v in stored.metadata.items() if k.startswith("tokenizer.")}
        return TokenizerSource({}, gguf=metadata, beside_gguf=mistral_files_beside_gguf(files))
    vocab = stored.metadata.get("vocab")
    return TokenizerSource(
        tokenizer_files(files), onmt_vocab=vocab if isinstance(vocab, dict) else None
    )


def _check_table(table: Matrix, tokens: int) -> None:
    if table.shape[0] < tokens:
        raise CheckpointError(
            f"{table.name} has {table.shape[0]} rows, but the embedding has {tokens}. "
            "Save the model or adapter again with both resized."
        )


def _settle_vocabulary(weights: Weights, declared: int, notes: list[str]) -> int:
    """Returns the embedding's rows, which decide the vocabulary, and cuts the head to them."""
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
        weights.matrices[HEAD] = head.take_rows(rows, lambda: slice(0, rows))
    if declared not in (0, rows):
        notes.append(
            f"The embedding has {rows} rows, but vocab_size is {declared}; the rows are used."
        )
    return rows
