"""From settings to the two halves of a running model, which may live in different processes."""

from dataclasses import replace
from typing import TYPE_CHECKING

from halfbyte.backends.protocol import BLOCK_TOKENS, Backend, BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.checkpoint.planner import plan_checkpoint
from halfbyte.engine.engine import Engine
from halfbyte.errors import SettingError
from halfbyte.models.loader import load_runner
from halfbyte.models.memory import MemoryLimits, plan_memory
from halfbyte.quant.on_load import METHODS, Method
from halfbyte.serving.frontend import Frontend
from halfbyte.serving.settings import Settings
from halfbyte.text.codec import Codec, load_codec
from halfbyte.text.tokenizers.guidance import grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CACHED_PREFIX_TOKENS = 32_768


def open_checkpoint(settings: Settings) -> LoadPlan:
    """Finds or downloads the model, unless it cannot fit. Reads no weights."""
    method = quantize_method(settings)

    def check_memory(plan: LoadPlan) -> None:
        backend = open_backend(settings.device, replace(backend_options(settings), threads=1))
        plan_memory(plan, backend, method, memory_limits(settings, backend))

    return plan_checkpoint(
        settings.model,
        revision=settings.revision,
        adapter=settings.adapter,
        before_download=check_memory,
    )


def open_frontend(
    settings: Settings, plan: LoadPlan, defaults: GenerationDefaults | None = None
) -> Frontend:
    """`defaults` replace the checkpoint's own."""
    return Frontend(
        load_codec(plan, settings.chat_template),
        defaults or plan.generation,
        plan.config.vocab_size,
        settings.max_model_len or plan.config.context,
    )


def start_engine(settings: Settings, plan: LoadPlan, codec: Codec | None = None) -> Engine:
    """Loads the weights. Without `codec`, the tokenizer is read if a grammar ever needs it."""
    backend = open_backend(settings.device, backend_options(settings))
    limits = memory_limits(settings, backend)
    runner = load_runner(plan, backend, quantize_method(settings), limits)

    def tokenizer() -> "LLTokenizer":
        text = codec or load_codec(plan, settings.chat_template)
        return grammar_tokenizer(text.tokenizer, plan.config.vocab_size, text.stop_ids)

    return Engine(
        runner,
        tokenizer,
        max_num_seqs=limits.step_sequences,
        max_num_batched_tokens=limits.step_tokens,
        max_cached_blocks=_max_cached_blocks(settings, runner.memory.blocks),
    )


def _max_cached_blocks(settings: Settings, blocks: int) -> int:
    """A cache sized from free memory is the whole machine's, so idle prefixes get a part of it."""
    if not settings.prefix_caching:
        return 0
    if settings.kv_cache_memory:
        return blocks
    return min(blocks // 4, _CACHED_PREFIX_TOKENS // BLOCK_TOKENS)


def quantize_method(settings: Settings) -> Method | None:
    if settings.quantize is None:
        return None
    for method in METHODS:
        if method == settings.quantize:
            return method
    raise SettingError(
        f"quantize must be one of {', '.join(METHODS)}, not {settings.quantize!r}. "
        "A checkpoint that is already quantized needs no option."
    )


def backend_options(settings: Settings) -> BackendOptions:
    return BackendOptions(settings.precision, settings.threads, settings.kv_cache_dtype)


def memory_limits(settings: Settings, backend: Backend) -> MemoryLimits:
    usual = backend.usual_limits
    return MemoryLimits(
        max_model_len=settings.max_model_len,
        cache_bytes=settings.kv_cache_memory,
        memory_fraction=settings.memory_utilization or MemoryLimits.memory_fraction,
        step_tokens=settings.max_num_batched_tokens
        or max(usual.tokens, settings.max_num_seqs or 0),
        step_sequences=settings.max_num_seqs or usual.sequences,
    )
