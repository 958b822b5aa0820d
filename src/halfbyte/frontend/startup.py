"""From settings to the two halves of a running model, which may live in different processes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.select import resolve_device
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.engine.engine import Engine
from halfbyte.errors import HalfbyteError
from halfbyte.frontend.frontend import Frontend
from halfbyte.options import Settings
from halfbyte.runtime.startup import load_model
from halfbyte.text.codec import Codec, load_codec
from halfbyte.text.tokenizers.guidance import grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CACHED_PREFIX_TOKENS = 32_768


def open_frontend(settings: Settings, plan: LoadPlan) -> Frontend:
    """Loads a model's text side."""
    return Frontend(
        _load_codec(settings, plan),
        plan.generation,
        plan.config.vocab_size,
        settings.max_model_len or plan.config.context,
        settings.seed,
    )


def start_engine(
    settings: Settings,
    plan: LoadPlan,
    codec: Codec | None = None,
    on_failure: Callable[[HalfbyteError], None] | None = None,
) -> Engine:
    """Loads the weights. Without `codec`, the tokenizer is read if a grammar ever needs it.

    If a rank dies, a background thread calls `on_failure`, and then every request fails.
    """
    runner = load_model(settings, plan, on_failure)

    def tokenizer() -> "LLTokenizer":
        text = codec or _load_codec(settings, plan)
        return grammar_tokenizer(text.tokenizer, plan.config.vocab_size, text.stop_ids)

    return Engine(runner, tokenizer, _max_cached_blocks(settings, runner.memory.blocks))


def _load_codec(settings: Settings, plan: LoadPlan) -> Codec:
    return load_codec(
        plan,
        settings.chat_template,
        reasoning_parser=settings.reasoning_parser,
        template_kwargs=settings.default_chat_template_kwargs,
    )


def _max_cached_blocks(settings: Settings, blocks: int) -> int:
    """Returns the cap on idle prefixes. A CPU's cache takes memory as it fills, so it has one."""
    if not settings.prefix_caching:
        return 0
    if settings.kv_cache_memory or resolve_device(settings.device) != "cpu":
        return blocks
    return min(blocks // 4, _CACHED_PREFIX_TOKENS // BLOCK_TOKENS)
