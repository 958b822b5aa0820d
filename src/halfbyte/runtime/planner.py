"""From a model's name to its load plan."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint import generation
from halfbyte.checkpoint.adapter_base import locate_adapter, locate_with_adapter, naming_adapter
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.adapter_merge import NO_ADAPTER, holds_unmerged_adapter
from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, Layout, Slot
from halfbyte.checkpoint.discovery import ADAPTER_CONFIG
from halfbyte.checkpoint.embeddings import (
    EmbeddingConfig,
    describes_embeddings,
    read_embedding_config,
)
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.locate import Location, locate
from halfbyte.checkpoint.names import Modules, split_off
from halfbyte.checkpoint.plan import AdapterPlan, LoadPlan, Matrix, TokenizerSource, UnnamedRows
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.tokenizer_files import (
    has_vocabulary,
    mistral_files_beside_gguf,
    tokenizer_files,
    with_adapter,
    with_tokenizer,
)
from halfbyte.checkpoint.weights import Weights
from halfbyte.errors import CheckpointError
from halfbyte.options import Settings
from halfbyte.runtime.bare_model import BareModel, read_bare_model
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
            named[name] = locate_adapter(source, notes)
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
        lora.open_adapter(adapter)  # its refusals come before the model is read
    bare = read_bare_model(settings, base, notes)
    served = _plan(settings, bare, adapter, list(notes))

    def beside(name: str, number: int, files: Files) -> AdapterPlan:
        with naming_adapter(name):
            plan = _plan(settings, bare, files, list(notes))
        return AdapterPlan(name, number, plan, own_pass=not only_adds_updates(served, plan))

    def plan_another(name: str, number: int, source: str) -> AdapterPlan:
        with naming_adapter(name):
            files = locate_adapter(source, [])
        planned = beside(name, number, files)
        return beside(name, number, files) if files.download() else planned

    adapters = tuple(beside(name, number, named[name]) for number, name in enumerate(named, 1))
    own_notes = (
        f"Adapter {each.name!r}: {note}"
        for each in adapters
        for note in each.plan.notes
        if note not in served.notes
    )
    every_note = *served.notes, *own_notes
    return replace(served, adapters=adapters, plan_adapter=plan_another, notes=every_note)


def _plan(
    settings: Settings, checkpoint: BareModel, adapter: Files | None, notes: list[str]
) -> LoadPlan:
    files, chosen, described, names, bare, built_in, tensors, *_ = checkpoint
    stored, layout, description, config, declaration = described
    weights, tower_prefixes = bare.copy(), config.tower.prefixes if config.tower else ()
    if not (adapter or built_in or settings.adapter == NO_ADAPTER) and holds_unmerged_adapter(
        files,
        stored,
        weights,
        checkpoint.adapter_names(),
        (*tower_prefixes, *config.other_parts),
        notes,
    ):
        adapter = files
    adapter_config, adapter_tensors = lora.open_adapter(adapter) if adapter else (None, {})
    adapter_names = checkpoint.adapter_names(adapter_config)
    serving = lora.Serving(settings.precision == "exact", settings.quantize == "nf4")

    tokenizer = _tokenizer(files, stored)
    if stored.kind == "gguf":
        defaults = generation.gguf_generation_settings(stored.metadata, stored.file)
    else:
        defaults = generation.generation_settings(files) or RawConfig({}, files.name)
    used = [tensor for tensor in tensors.values() if tensor.name not in declaration.unused]
    adapter_tensors, _ = split_off(adapter_tensors, config.other_parts)
    adapter_text, adapter_vision = split_off(adapter_tensors, tower_prefixes)
    adapter_modules = lora.sort_adapter(adapter_text, adapter_names)
    built_in_config = partial(_built_in_config, files=files, layout=layout, adapter=adapter)
    if built_in:
        lora.apply_adapter(weights, built_in, built_in_config(built_in), names, serving)
        notes.append(f"The unmerged LoRA tensors are applied as {ADAPTER_CONFIG} describes.")
    elif adapter and adapter_config:
        lora.apply_adapter(weights, adapter_modules, adapter_config, adapter_names, serving)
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
    unnamed = None
    if adapter and adapter_config and settings.tokenizer is None and not has_vocabulary(adapter):
        trained = max(map(max, adapter_config.trained_tokens.values()), default=-1)
        is_local = all(tensor.is_local for tensor in adapter_tensors.values())
        unnamed = UnnamedRows(bare.matrices[EMBEDDING].shape[0], trained, is_local)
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
        unnamed_rows=unnamed,
    )


def _embeddings(
    settings: Settings, checkpoint: BareModel, adapter: Files | None, config: AdapterConfig | None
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
            "Save the model again with both resized, or the adapter with both in modules_to_save "
            "or trainable_token_indices."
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
            f"{embedding.name} has {rows} rows, but the head, {head.name}, has {head_rows}. "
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
