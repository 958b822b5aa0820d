"""From settings to the two halves of a running model, which may live in different processes."""

import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Protocol

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.select import open_backend, resolve_device
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.engine.engine import Engine
from halfbyte.errors import HalfbyteError
from halfbyte.frontend.drafting import check_tokenizer, make_speculator
from halfbyte.frontend.frontend import Frontend
from halfbyte.options import Settings
from halfbyte.runtime.draft_model import DraftPlan
from halfbyte.runtime.startup import backend_options, load_model
from halfbyte.text.codec import Codec, load_codec
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tokenizers.guidance import grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CACHED_PREFIX_TOKENS = 32_768


class Vocabulary(Protocol):
    """The part of a `Codec` that the engine's grammars need."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def stop_ids(self) -> frozenset[int]: ...


def pickled_vocabulary(codec: Codec) -> bytes:
    """Returns a `Vocabulary` for another process. Until it is unpickled, it takes little memory."""
    return pickle.dumps(SimpleNamespace(tokenizer=codec.tokenizer, stop_ids=codec.stop_ids))


def open_frontend(settings: Settings, plan: LoadPlan) -> Frontend:
    """Loads a model's text side."""
    codec = load_codec(
        plan,
        settings.chat_template,
        reasoning_parser=settings.reasoning_parser,
        template_kwargs=settings.default_chat_template_kwargs,
    )
    return Frontend(
        codec,
        plan.generation,
        plan.config.vocab_size,
        settings.max_model_len or plan.config.context,
        settings.seed,
    )


def start_engine(
    settings: Settings,
    plan: LoadPlan,
    draft: DraftPlan | None,
    vocabulary: Callable[[], Vocabulary],
    on_failure: Callable[[HalfbyteError], None] | None = None,
) -> Engine:
    """Loads the weights. `vocabulary` serves a draft model and grammars, and must read no file.

    If a rank dies, a background thread calls `on_failure`, and then every request fails.
    """
    if draft is None:
        runner, draft_runner = load_model(settings, plan, on_failure), None
    else:
        check_tokenizer(draft, vocabulary().tokenizer)
        backend = open_backend(settings.device, backend_options(settings))
        # Two pools of threads would spin against each other. A GPU's back end serves one model.
        runner = load_model(draft.settings, plan, on_failure, None if backend.overlaps else backend)
        draft_runner = draft.load(backend)

    def tokenizer() -> "LLTokenizer":
        text = vocabulary()
        return grammar_tokenizer(text.tokenizer, plan.config.vocab_size, text.stop_ids)

    cached = _max_cached_blocks(settings, runner.memory.blocks)
    return Engine(runner, tokenizer, cached, make_speculator(settings, runner, draft_runner))


def _max_cached_blocks(settings: Settings, blocks: int) -> int:
    """Returns the cap on idle prefixes. A CPU's cache takes memory as it fills, so it has one."""
    if not settings.prefix_caching:
        return 0
    if settings.kv_cache_memory or resolve_device(settings.device) != "cpu":
        return blocks
    return min(blocks // 4, _CACHED_PREFIX_TOKENS // BLOCK_TOKENS)
