"""Recognizes the model of a run that halfbyte 0.1.0 began.

That release stored one digest of the model's files together with what it made of them. Today's
reading differs in places, so the old one is repeated here. None of this may ever change.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from halfbyte.batch.identity import digest, weights_and_tokenizer
from halfbyte.batch.job import BatchJob
from halfbyte.checkpoint.config import ModelConfig, YarnScaling
from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.files import Folder
from halfbyte.checkpoint.generation import generation_settings, gguf_generation_settings
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.frontend.frontend import Frontend

_DEFAULTS: dict[str, Callable[[Any], bool]] = {  # any other value was passed over
    "temperature": lambda value: 0 <= value < 1e38,
    "top_k": lambda value: isinstance(value, int) and 1 <= value < 2**31,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0 < value < 1e38,
    "max_new_tokens": lambda value: isinstance(value, int) and 1 <= value < 2**31,
}
_MOST_NEW_STOP_IDS = 2


def unchanged(
    stored: Mapping[str, Any],
    job: BatchJob,
    plan: LoadPlan,
    frontend: Frontend,
    files: Mapping[Path, str],
) -> Iterator[str]:
    """Yields the names of the stored digests that differ from today's only by the release."""
    digests = _model_digests(plan, frontend.codec.stop_ids, files, own_defaults=not job.configs)
    if str(stored.get("model")) in digests:
        yield "model"
    # It preferred Mistral's chat format, which has no template, to many a fine-tune's own.
    if stored.get("chat_template") == digest([None]) and not job.settings.chat_template:
        yield "chat_template"


def _model_digests(
    plan: LoadPlan, stop_ids: frozenset[int], files: Mapping[Path, str], *, own_defaults: bool
) -> Iterator[str]:
    """Yields the digests that 0.1.0 may have stored for this model, given those of its files."""
    metadata: Mapping[str, Any] = {}
    if plan.layout is Layout.GGUF:
        metadata = open_container(FileSource(plan.config_files[0])).metadata
    contents = sorted(files[path] for path in weights_and_tokenizer(plan))
    config, defaults = _config(plan.config, metadata), _defaults(plan, metadata)
    scales = sorted({matrix.lora.scale for matrix in plan.matrices() if matrix.lora})
    # The template and the tokenizer add to the configs' ends, and it may have chosen others.
    for count in range(_MOST_NEW_STOP_IDS + 1):
        for new in combinations(stop_ids.difference(plan.eos_ids), count):
            ends = sorted(stop_ids.difference(new))
            facts = config, defaults if own_defaults else {}, ends, plan.bos_id, scales
            yield digest([*contents, facts, plan.tokenizer.onmt_vocab])


def _config(config: ModelConfig, metadata: Mapping[str, Any]) -> dict[str, Any]:
    first = config.attention[0]
    scaling = first.query_scaling  # that release ended the context where it begins
    rope, prefix = first.rope, f"{config.architecture}.rope.scaling."
    if metadata and isinstance(yarn := rope.scaling, YarnScaling):
        if factor := metadata.get(f"{prefix}yarn_attn_factor"):
            magnitude = float(factor) * float(metadata.get(f"{prefix}attn_factor", 1))
            yarn = replace(yarn, magnitude=magnitude)
        rope = replace(rope, scaling=replace(yarn, truncate=True))
    return {
        "architecture": config.architecture,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "heads": first.heads,
        "kv_heads": first.kv_heads,
        "head_dim": first.head_dim,
        "norm_eps": config.norm_eps,
        "rope": rope,
        "context": min(config.context, scaling.length) if scaling else config.context,
        "windows": config.windows,
    }


def _defaults(plan: LoadPlan, metadata: Mapping[str, Any]) -> dict[str, Any]:
    settings: RawConfig = gguf_generation_settings(metadata, plan.name)
    for path in plan.config_files:  # an adapter's come last
        if path.name == "generation_config.json":
            settings = generation_settings(Folder(path.parent)) or settings
    values = {key: settings.get(key) for key in _DEFAULTS}
    if settings.get("do_sample") is False:
        values["temperature"] = 0.0
    return {key: each for key, each in values.items() if is_number(each) and _DEFAULTS[key](each)}
