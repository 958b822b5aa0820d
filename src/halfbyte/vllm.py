"""vLLM's offline interface, so that a script written for it runs with another import.

`LLM`'s keywords are the flags of `halfbyte serve`, and are obeyed, ignored or refused as they are.
"""

import copy
import importlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from types import SimpleNamespace
from typing import Any, Self

from halfbyte import llm
from halfbyte.cli.flags import Values
from halfbyte.cli.serve import COMMAND, make_launch
from halfbyte.errors import RequestError, naming_prompt
from halfbyte.frontend.events import Token
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Choice, Generation
from halfbyte.frontend.interrupts import interruptible
from halfbyte.frontend.request import Request
from halfbyte.option_types import COUNT
from halfbyte.sampling import CHECKS, Sampling
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.chat.conversation import Conversation

__all__ = [
    *("LLM", "SamplingParams", "StructuredOutputsParams", "GuidedDecodingParams", "PoolingParams"),
    *("LoRARequest", "TextPrompt", "TokensPrompt", "RequestOutput", "CompletionOutput", "Logprob"),
]

logger = logging.getLogger(__name__)

# Unlike `Sampling`'s, these replace the checkpoint's own defaults.
_DEFAULTS: dict[str, Any] = dict.fromkeys(CHECKS) | {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "max_tokens": 16,
    "min_tokens": 0,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "n": 1,
    "include_stop_str_in_output": False,
    "truncate_prompt_tokens": None,
    "structured_outputs": None,
    "guided_decoding": None,
}
_IGNORED = (
    "detokenize",
    "spaces_between_special_tokens",
    "flat_logprobs",
    "output_kind",
    "skip_reading_prefix_cache",
    "use_tqdm",
    "backend",
    "chat_template_content_format",
    "priority",
)
_ALL = 2**31  # of log-probabilities, which -1 asks for

TextPrompt = TokensPrompt = dict
GuidedDecodingParams = StructuredOutputsParams = PoolingParams = SimpleNamespace


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, which is loaded from its folder or hub id when it is first used."""

    lora_name: str
    lora_int_id: int
    lora_path: str


class SamplingParams(SimpleNamespace):
    """The fields of `halfbyte.Sampling` and a few more, with vLLM's defaults."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**_DEFAULTS | given)
        _request(self)

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass
class Logprob:
    logprob: float
    rank: int | None
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str
    stop_reason: int | str | None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


class LLM:
    """A model, with the methods of `vllm.LLM` that generate and embed."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        given = {"model": model, "seed": 0, **options}
        if isinstance(given.get("hf_token"), bool):  # the saved token is used anyway
            del given["hf_token"]
        entries = {name: _written(value) for name, value in given.items() if value is not None}
        values = Values(COMMAND.from_mapping(entries, "LLM()"))
        launch = make_launch(values, {})
        os.environ.update(launch.variables)
        if folder := values.get("download_dir"):  # a script may have imported the library already
            vars(importlib.import_module("huggingface_hub.constants"))["HF_HUB_CACHE"] = folder
        for note in values.notes:
            logger.info("%s", note)
        self._settings = launch.config.settings
        self._llm = llm.from_settings(self._settings, launch.config.limits.media)
        self._frontend, self._local = llm.request_path(self._llm)

    def generate(
        self,
        prompts: Any,
        sampling_params: Any = None,
        *,
        use_tqdm: Any = True,
        lora_request: Any = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Continues texts, lists of token ids, or dicts with "prompt" or "prompt_token_ids"."""
        _refuse_unless_idle(others)
        return self._run(_prompts(prompts), sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Any = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answers a conversation, or a list of them."""
        if others.pop("chat_template", None):
            raise RequestError("chat_template cannot change with a call; give it to LLM().")
        _refuse_unless_idle(others)
        shape = Conversation(
            (),
            tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template_kwargs=chat_template_kwargs or {},
        )
        chats = [messages] if messages and isinstance(messages[0], Mapping) else messages
        prompts = [replace(shape, messages=chat) for chat in chats]
        return self._run(prompts, sampling_params, use_tqdm, lora_request)

    def embed(
        self,
        prompts: Any,
        *,
        pooling_params: Any = None,
        lora_request: LoRARequest | None = None,
        **others: Any,
    ) -> list[SimpleNamespace]:
        """Returns an object for each prompt, whose `outputs.embedding` is a list of floats."""
        others |= vars(pooling_params or PoolingParams())
        dimensions = others.pop("dimensions", None)
        _refuse_unless_idle(others)
        texts, adapter = _prompts(prompts), self._adapter(lora_request)
        vectors = self._llm.embed(texts, dimensions=dimensions, adapter=adapter)
        return [
            SimpleNamespace(
                outputs=SimpleNamespace(embedding=vector.tolist()),
                prompt_token_ids=self._llm.tokenize(text, adapter=adapter),
            )
            for text, vector in zip(texts, vectors, strict=True)
        ]

    def get_default_sampling_params(self) -> SamplingParams:
        own = self._frontend.defaults
        given = {each.name: getattr(own, each.name) for each in fields(own) if each.name in CHECKS}
        given["max_tokens"] = own.max_new_tokens
        return SamplingParams(**{name: each for name, each in given.items() if each is not None})

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer, as vLLM does. Only this needs that package."""
        settings, loader = self._settings, importlib.import_module("transformers").AutoTokenizer
        revision = None if settings.tokenizer else settings.revision
        source = settings.tokenizer or settings.model
        return loader.from_pretrained(source, revision=revision, trust_remote_code=False)

    @interruptible
    def _run(self, prompts: list[Any], params: Any, bar: Any, loras: Any) -> list[RequestOutput]:
        settings = llm.for_each(
            prompts, params or self.get_default_sampling_params(), "SamplingParams"
        )
        adapters = map(self._adapter, llm.for_each(prompts, loras, "LoRARequests"))
        frontends, generations = list(map(self._frontend.for_adapter, adapters)), []
        for index, (prompt, one, frontend) in enumerate(
            zip(prompts, settings, frontends, strict=True)
        ):
            try:
                request = _request(one, frontend.max_model_len)
                encoded = frontend.encode(prompt, any_length=request.truncate is not None)
                unparsed = replace(encoded, tool_use=None)  # calls stay in the text, as in vLLM
                generations.append(frontend.prepare(replace(request, prompts=[unparsed])))
            except RequestError as error:
                raise naming_prompt(error, index, len(prompts)) from None
        llm.complete(self._llm, generations, progress=bool(bar))
        return list(map(_output, frontends, prompts, generations))

    def _adapter(self, request: Any) -> str | None:
        if request is None:
            return None
        # A script may use one name for several folders.
        name = source = str(request.lora_path)
        if name not in self._frontend.adapters:
            self._local.adapters.load(name, source)
        return name


def _written(value: Any) -> Any:
    """Returns a keyword's value as a config file would hold it."""
    if isinstance(value, list | tuple | set):
        return list(map(_written, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, dict) else str(value)


def _refuse_unless_idle(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        known = GENERATION_SETTINGS.get(name)
        if not (value is None or name in _IGNORED or (known and known.asks_nothing(value, given))):
            raise RequestError(f"{name} is not supported; leave it out.")


def _request(params: Any, context: int = _ALL) -> Request:
    """Returns a request with no prompt yet, for a model with this context."""
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}.")
    given = dict(vars(params))
    for name in ("structured_outputs", "guided_decoding"):
        formats = given.pop(name) or {}
        entries = formats if isinstance(formats, dict) else vars(formats)
        given |= {key: value for key, value in entries.items() if value is not None}
    schema, any_object = given.pop("json", None), given.pop("json_object", None)
    if schema is not None or any_object:
        given["json_schema"] = {"type": "object"} if schema is None else schema
    for name in ("logprobs", "prompt_logprobs"):
        given[name] = _ALL if given[name] == -1 else given[name] and given[name] + 0  # True is 1
    count, truncate = given.pop("n"), given.pop("truncate_prompt_tokens")
    if not (COUNT.allows(count) and (truncate in (None, -1) or COUNT.allows(truncate))):
        raise RequestError(f"n and truncate_prompt_tokens must each be {COUNT.expected}.")
    if given.get("best_of") == count:
        del given["best_of"]
    keeps_stop = bool(given.pop("include_stop_str_in_output"))
    sampling = {name: value for name in CHECKS if (value := given.pop(name)) is not None}
    _refuse_unless_idle(given)
    checked = Sampling(**sampling)
    if truncate == -1:  # as much as leaves room for the output, or for half of the context
        truncate = context - min(checked.max_tokens or 1, context // 2)
    request = Request((), checked, count, truncate=truncate, keep_stop_text=keeps_stop)
    return replace(request, max_tokens_must_fit=False)


def _prompts(given: Any) -> list[Any]:
    batch = [given] if isinstance(given, str | Mapping) else list(given)
    if batch and isinstance(batch[0], Integral):
        return [batch]
    for index, prompt in enumerate(batch):
        if isinstance(prompt, Mapping):
            rest = dict(prompt)
            text, ids = rest.pop("prompt", None), rest.pop("prompt_token_ids", None)
            _refuse_unless_idle(rest)
            batch[index] = text if ids is None else ids
    return batch


def _output(frontend: Frontend, prompt: Any, generation: Generation) -> RequestOutput:
    first = generation.choices[0]
    if isinstance(prompt, Conversation):
        prompt = frontend.tokenizer.decode(first.prompt_ids, skip_special_tokens=False)
    scored = first.engine_request.prompt_logprobs is not None
    return RequestOutput(
        request_id=str(first.engine_request.id),
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=list(first.prompt_ids),
        prompt_logprobs=[None, *_scores(frontend, first.prompt_tokens()[1:])] if scored else None,
        outputs=[_completion(frontend, choice) for choice in generation.choices],
        num_cached_tokens=first.prefill.cached_tokens,
    )


def _completion(frontend: Frontend, choice: Choice) -> CompletionOutput:
    output, scored = choice.output, choice.engine_request.draw.logprobs is not None
    assert output.end is not None
    return CompletionOutput(
        index=output.choice,
        text=output.text,
        token_ids=[token.id for token in output.tokens],
        cumulative_logprob=sum(token.logprob or 0.0 for token in output.tokens) if scored else None,
        logprobs=_scores(frontend, output.tokens) if scored else None,
        finish_reason=output.end.reason,
        stop_reason=output.end.matched,
    )


def _scores(frontend: Frontend, tokens: Iterable[Token]) -> list[dict[int, Logprob]]:
    """Returns each token's own score, and after it those of the likeliest in its place."""
    text_of = frontend.tokenizer.token_text
    return [
        {token.id: Logprob(token.logprob or 0.0, token.rank, text_of(token.id))}
        | {
            id_: Logprob(score, rank, text_of(id_))
            for rank, (id_, score) in enumerate(token.top, 1)
        }
        for token in tokens
    ]
