"""From settings to the two halves of a running model, which may live in different processes."""

import pickle
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from hashlib import sha256
from types import SimpleNamespace
from typing import TYPE_CHECKING, Protocol
from weakref import WeakValueDictionary

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.select import open_backend, resolve_device
from halfbyte.checkpoint.adapter_base import naming_adapter
from halfbyte.checkpoint.plan import AdapterPlan, LoadPlan
from halfbyte.engine.engine import Engine
from halfbyte.errors import HalfbyteError
from halfbyte.frontend.drafting import check_tokenizer, make_speculator
from halfbyte.frontend.frontend import AdapterText, Frontend
from halfbyte.options import Settings
from halfbyte.runtime.draft_model import DraftPlan
from halfbyte.runtime.startup import backend_options, load_model
from halfbyte.text.codec import Codec, load_codec
from halfbyte.text.files import read_bytes
from halfbyte.text.new_tokens import refuse_unnamed_tokens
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


def vocabularies(frontend: Frontend) -> dict[int, Codec]:
    """Returns the model's `Vocabulary` under 0, and each adapter's under its number."""
    return {0: frontend.codec} | {one.number: one.codec for one in frontend.adapters.values()}


def pickled_vocabularies(codecs: Mapping[int, Codec]) -> bytes:
    """Returns them for another process. Until they are unpickled, they take little memory."""
    return pickle.dumps(
        {
            number: SimpleNamespace(tokenizer=codec.tokenizer, stop_ids=codec.stop_ids)
            for number, codec in codecs.items()
        }
    )


def open_frontend(settings: Settings, plan: LoadPlan) -> Frontend:
    """Loads the text side of a model and of its adapters."""
    context = settings.max_model_len or plan.config.context
    codec = open_codec(settings, plan)
    frontend = Frontend(
        codec,
        plan.generation,
        plan.config.vocab_size,
        context,
        settings.seed,
        plan.config.hidden_size,
    )
    frontend.adapters = open_adapters(settings, plan, codec)
    return frontend


def open_codec(settings: Settings, plan: LoadPlan) -> Codec:
    return load_codec(
        plan,
        settings.chat_template,
        reasoning_parser=settings.reasoning_parser,
        template_kwargs=settings.default_chat_template_kwargs,
    )


def open_adapters(settings: Settings, plan: LoadPlan, own: Codec) -> dict[str, AdapterText]:
    codecs = AdapterCodecs(settings, plan, own)
    return {adapter.name: codecs.open(adapter) for adapter in plan.adapters}


class AdapterCodecs:
    """Loads adapters' text sides. Trainers copy a tokenizer into each, so equal ones are shared."""

    def __init__(self, settings: Settings, plan: LoadPlan, own: Codec) -> None:
        self._settings, self._plan, self._own = settings, plan, own
        self._codecs = WeakValueDictionary[Hashable, Codec]()

    def open(self, adapter: AdapterPlan) -> AdapterText:
        name, number, plan, _ = adapter
        if not self._codecs:
            self._codecs[_text_key(self._plan)] = self._own
        with naming_adapter(name):
            if (codec := self._codecs.get(key := _text_key(plan))) is None:
                codec = self._codecs[key] = open_codec(self._settings, plan)
            else:
                refuse_unnamed_tokens(plan, codec.tokenizer.size)
        source = plan.adapter or name
        return AdapterText(number, source, codec, plan.generation, plan.config.vocab_size)


def _text_key(plan: LoadPlan) -> Hashable:
    """Returns all that decides a codec, among the plans of one checkpoint."""
    files = {
        (name, sha256(read_bytes(path)).digest()) for name, path in plan.tokenizer.files.items()
    }
    ids = plan.config.vocab_size, plan.bos_id, plan.eos_ids
    return frozenset(files), ids, plan.vision_problem, plan.embeddings


def start_engine(
    settings: Settings,
    plan: LoadPlan,
    draft: DraftPlan | None,
    vocabulary: Callable[[], Mapping[int, Vocabulary]],
    on_failure: Callable[[HalfbyteError], None] | None = None,
) -> Engine:
    """Loads the weights. `vocabulary` serves a draft model and grammars, and must read no file.

    If a rank dies, a background thread calls `on_failure`, and then every request fails.
    """
    if draft is None:
        runner, draft_runner = load_model(settings, plan, on_failure), None
    else:
        check_tokenizer(draft, vocabulary()[0].tokenizer)
        backend = open_backend(settings.device, backend_options(settings))
        # Two pools of threads would spin against each other. A GPU's back end serves one model.
        runner = load_model(draft.settings, plan, on_failure, None if backend.overlaps else backend)
        draft_runner = draft.load(backend)

    cached = _max_cached_blocks(settings, runner.memory.blocks)
    tokenizer = partial(make_grammar_tokenizer, vocabulary, dict(runner.adapter_vocab_sizes), {})
    speculator = make_speculator(settings, runner, draft_runner)
    engine = Engine(runner, partial(tokenizer, 0), cached, speculator)
    for adapter in plan.adapters:
        engine.add_adapter(adapter.number, partial(tokenizer, adapter.number))
    return engine


def make_grammar_tokenizer(
    vocabulary: Callable[[], Mapping[int, Vocabulary]],
    sizes: Mapping[int, int],
    made: dict[int, "LLTokenizer"],
    adapter: int,
) -> "LLTokenizer":
    """Makes an adapter's tokenizer for grammars, unless one with the same codec has been `made`."""
    texts = vocabulary()
    text = texts[adapter]
    first = min(number for number, other in texts.items() if other.tokenizer is text.tokenizer)
    if first not in made:
        made[first] = grammar_tokenizer(text.tokenizer, sizes[adapter], text.stop_ids)
    return made[first]


def _max_cached_blocks(settings: Settings, blocks: int) -> int:
    """Returns the cap on idle prefixes. A CPU's cache takes memory as it fills, so it has one."""
    if not settings.prefix_caching:
        return 0
    if settings.kv_cache_memory or resolve_device(settings.device) != "cpu":
        return blocks
    return min(blocks // 4, _CACHED_PREFIX_TOKENS // BLOCK_TOKENS)
