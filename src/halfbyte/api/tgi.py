"""The API of Text Generation Inference, with TGI's rules and defaults and not the checkpoint's."""

import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import accumulate, chain, dropwhile, pairwise
from statistics import fmean
from typing import ClassVar

from pydantic import Field

from halfbyte.api.bodies import (
    Body,
    Envelope,
    Grammar,
    JsonObject,
    List,
    check_limit,
    check_size,
    grammar_fields,
    sampling_fields,
)
from halfbyte.api.openai.bodies import ConversationBody
from halfbyte.api.openai.routes import conversation_ids
from halfbyte.api.protocol import (
    LOWEST_LOGPROB,
    VERSION,
    Protocol,
    Route,
    ServedModel,
    Translator,
    event,
    floored,
    status_of,
)
from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.errors import ContextLengthError, FieldError, HalfbyteError
from halfbyte.frontend.events import Output, Token
from halfbyte.frontend.generation import Choice
from halfbyte.frontend.request import Request
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.chat.conversation import EncodedPrompt
from halfbyte.text.tokenizers.base import Span, Tokenizer
from halfbyte.text.tokenizers.slices import slices

_COUNTED_NEW_TOKENS = 1024  # TGI 3 asks for no more room than this, whatever `max_new_tokens` is
_BASE_ADAPTER_ID = "__base_model__"
_INLINE_IMAGE = re.compile(r"!\[\]\((?:data:image/|https?://)")  # TGI shows a model these
_ERROR_TYPES = {  # clients pick an exception class by these
    401: "unauthorized",
    404: "not_found",
    424: "generation",
    429: "overloaded",
    500: "incomplete_generation",
    503: "healthcheck",
}


class Parameters(Body):
    # Parsing checks only their types, since a stream reports any other fault in an event.
    screened: ClassVar = GENERATION_SETTINGS

    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    best_of: int = 1
    grammar: Grammar | None = None

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    ignore_eos: bool = False
    stop: List[str] = Field(default=[])
    truncate: int | None = None
    add_special_tokens: bool = True

    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0

    watermark: bool = False
    adapter_id: str | None = None

    @property
    def samples(self) -> bool:
        filters = (self.top_k, self.top_p, self.typical_p, self.min_p or None)
        filtered = any(value is not None for value in filters)
        return self.do_sample or filtered or self.temperature not in (None, 1)

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateBody(Envelope):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)  # TGI's, when there are none at all


class RootBody(GenerateBody):
    stream: bool = False


class GenerateTranslator(Translator):
    """Continues a text."""

    refuses_in_stream = True
    _full_text_by_default = False

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        self._received_at = time.monotonic()
        body = self._parse(data)
        self.model, self._inputs, self._parameters = model, body.inputs, body.parameters
        asked = body.parameters.return_full_text
        full_text = self._full_text_by_default if asked is None else asked
        self._prefix = body.inputs if full_text else ""
        self._streamed_tokens = 0

    def _parse(self, data: JsonObject) -> GenerateBody:
        return GenerateBody.parse(data)

    def request(self) -> Request:
        parameters, frontend = self._parameters, self.model.frontend
        if parameters.adapter_id not in (None, "", _BASE_ADAPTER_ID, *self.model.names):
            known = ", ".join(map(repr, frontend.adapters)) or "none; see --lora-adapters"
            raise FieldError("adapter_id", f"names no adapter of this server, which has {known}.")
        if not self._inputs:
            raise FieldError("inputs", "cannot be empty.")
        if frontend.takes_images and _INLINE_IMAGE.search(self._inputs):
            raise FieldError(
                "inputs",
                "holds an image as ![](URL); send it to /v1/chat/completions as image_url.",
            )
        _check_ranges(parameters)
        _check_limits(parameters, self.model.limits)
        _check_combinations(parameters, self.streams)
        prompt = frontend.encode(
            self._inputs,
            add_special_tokens=parameters.add_special_tokens,
            any_length=parameters.truncate is not None,
        )
        ids = prompt.token_ids[-(parameters.truncate or 0) :]
        grammar = parameters.grammar
        scored = self.streams or parameters.detailed or parameters.best_of > 1
        spelled_otherwise = {
            "temperature": (parameters.temperature or 1.0) if parameters.samples else 0.0,
            "frequency_penalty": None,  # TGI has a formula of its own
            "max_tokens": _new_tokens(parameters.max_new_tokens, len(ids), frontend.max_model_len),
            "min_tokens": parameters.min_new_tokens,
            "logprobs": parameters.top_n_tokens if scored else None,
            "prompt_logprobs": 0 if parameters.decoder_input_details else None,
            "grammar": None,
            **(grammar_fields(grammar.type, grammar.value) if grammar else {}),
        }
        return Request(
            [EncodedPrompt(ids)],
            Sampling(**sampling_fields(parameters) | spelled_otherwise),
            choices=parameters.best_of,
            defaults=GenerationDefaults(),
            share_penalty=parameters.frequency_penalty or 0.0,
            keep_stop_text=True,
            processed_logprobs=True,
        )

    def reply(self) -> object:
        best, *others = self._best_first()
        reply: JsonObject = {"generated_text": self._full_text(best)}
        if self._parameters.detailed:
            reply["details"] = self._details(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._full_text(other), **self._details(other)}
                    for other in others
                ]
        return reply

    def stream(self, output: Output) -> str:
        (choice,), (token,) = self.generation.choices, output.tokens  # `max_new_tokens` is never 0
        self._streamed_tokens += 1
        # Clients show each token's text, so nothing that follows a stop string is in it.
        shown = token if token.special else token._replace(text=output.text)
        fields = {"index": self._streamed_tokens, "token": _token(shown)}
        if self._parameters.top_n_tokens:
            fields["top_tokens"] = self._top(token)
        fields |= {"generated_text": None, "details": None}
        if output.end:
            fields["generated_text"] = self._full_text(choice)
            if self._parameters.details:
                fields["details"] = _summary(choice) | {"input_length": len(choice.prompt_ids)}
        return event(fields)

    def end_stream(self, error: HalfbyteError | None) -> str:
        return _error_event(error) if error else ""

    def headers(self) -> dict[str, str]:
        headers = {
            "x-compute-type": _device_type(self.model),
            "x-compute-characters": str(len(self._inputs)),
        }
        if self.streams:
            return headers
        generation, best = self.generation, self._best_first()[0]
        total = time.monotonic() - self._received_at
        inference = max(generation.ended_at - generation.started_at - generation.queue_seconds, 0)
        seconds = {
            "x-total-time": total,
            "x-validation-time": generation.started_at - self._received_at,
            "x-queue-time": generation.queue_seconds,
            "x-inference-time": inference,
            "x-time-per-token": inference / best.token_count,
        }
        return headers | {
            "x-compute-time": f"{total:.6f}",
            "x-prompt-tokens": str(len(best.prompt_ids)),
            "x-generated-tokens": str(best.token_count),
            **{name: str(round(1000 * value)) for name, value in seconds.items()},
        }

    def _best_first(self) -> list[Choice]:
        return sorted(
            self.generation.choices,
            key=lambda choice: -fmean(token.logprob or 0.0 for token in choice.output.tokens),
        )

    def _full_text(self, choice: Choice) -> str:
        return self._prefix + choice.output.text

    def _details(self, choice: Choice) -> JsonObject:
        scored = self.generation.choices[0]
        prompt = scored.prompt_tokens() if self._parameters.decoder_input_details else []
        details = _summary(choice) | {
            "prefill": (
                {"id": token.id, "text": token.text, "logprob": floored(token.logprob)}
                for token in prompt
            ),
            "tokens": map(_token, choice.output.tokens),
        }
        if self._parameters.top_n_tokens:
            details["top_tokens"] = map(self._top, choice.output.tokens)
        return details

    def _top(self, token: Token) -> list[JsonObject]:
        """Returns the likeliest tokens, without those that a filter or a grammar ruled out."""
        tokenizer = self.model.frontend.tokenizer
        return [
            _token(Token(each, tokenizer.token_text(each), each in tokenizer.special_ids, logprob))
            for each, logprob in token.top
            if logprob > LOWEST_LOGPROB
        ]


class StreamTranslator(GenerateTranslator):
    """Continues a text, with an event for each token."""

    streams = True


class RootTranslator(GenerateTranslator):
    """Streams if `stream` is true, or else replies in an array. By default it repeats the input."""

    _full_text_by_default = True

    def _parse(self, data: JsonObject) -> GenerateBody:
        body = RootBody.parse(data)
        self.streams = body.stream
        return body

    def reply(self) -> object:
        return [super().reply()]


def tokenize(model: ServedModel, data: JsonObject) -> Iterator[JsonObject]:
    """Gives the tokens of `inputs`, each with its place in the text."""
    body = GenerateBody.parse(data)
    parameters, text = body.parameters, body.inputs.encode()
    spans: Iterable[Span] = _spans_of_text(model.frontend.tokenizer, body.inputs)
    if not parameters.add_special_tokens:
        spans = dropwhile(lambda span: not span.stop, spans)  # the BOS that encoding added
    if parameters.truncate is not None:
        _check_positive(parameters, "truncate")
        spans = deque(spans, min(parameters.truncate, sys.maxsize))
    return _located(spans, text)


def chat_tokenize(model: ServedModel, data: JsonObject) -> JsonObject:
    """Gives the text and tokens that the model sees for a conversation."""
    # From the ids, since some chat formats have no text: encoding it again could give others.
    ids, piece = conversation_ids(model, data), cache(model.frontend.tokenizer.token_bytes)
    text = bytes(chain.from_iterable(map(piece, ids)))
    places = pairwise(accumulate((len(piece(token)) for token in ids), initial=0))
    spans = (Span(token, *place) for token, place in zip(ids, places, strict=True))
    tokens = _located(spans, text)
    return {"tokenize_response": tokens, "templated_text": text.decode(errors="replace")}


def info(model: ServedModel, _: JsonObject) -> JsonObject:
    """Describes the model and the server's limits, under the names of TGI 1 and of TGI 3."""
    limits, capacity, sees = model.limits, model.frontend.capacity, model.frontend.takes_images
    max_input = min(limits.max_input_tokens or capacity.max_model_len, capacity.max_model_len - 1)
    return {
        "model_id": model.names[0],
        "model_sha": model.commit,
        "base_model": model.base or model.root,
        "adapter": model.adapter,
        "model_pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "model_device_type": _device_type(model),
        "max_concurrent_requests": limits.max_concurrent_requests,
        "max_best_of": limits.max_best_of,
        "max_stop_sequences": limits.max_stop_sequences,
        "max_input_tokens": max_input,
        "max_input_length": max_input,
        "max_total_tokens": capacity.max_model_len,
        "max_batch_total_tokens": capacity.cache_tokens,
        "max_client_batch_size": limits.max_prompts,
        "validation_workers": 1,  # processes: requests are prepared in the server's own
        "router": "halfbyte",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
    }


def describe_error(error: Exception) -> tuple[int, JsonObject]:
    status = status_of(error, refused=422, failed=424)
    return status, {"error": str(error), "error_type": _ERROR_TYPES.get(status, "validation")}


def _error_event(error: Exception) -> str:
    return event(describe_error(error)[1])


TGI = Protocol(
    "TGI",
    describe_error,
    _error_event,
    [
        Route("POST", "/", RootTranslator, RootBody),
        Route("POST", "/generate", GenerateTranslator, GenerateBody),
        Route("POST", "/generate_stream", StreamTranslator, GenerateBody),
        Route("POST", "/tokenize", tokenize, GenerateBody, key="inputs"),
        Route("POST", "/chat_tokenize", chat_tokenize, ConversationBody),
        Route("GET", "/info", info),
        Route("POST", "/invocations", RootTranslator, RootBody),  # SageMaker's one route
    ],
)


def _new_tokens(asked: int | None, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    if min(asked or 1, _COUNTED_NEW_TOKENS) > room:
        remedy = "shorten the input or set truncate"
        if asked:
            remedy = f"max_new_tokens is {asked} and must fit too, so ask for fewer, {remedy}"
        raise ContextLengthError(prompt_tokens, context, remedy)
    return min(asked or room, room)


def _check_positive(parameters: Parameters, *names: str) -> None:
    for name in names:
        if (value := getattr(parameters, name)) is not None and value <= 0:
            raise FieldError(name, "must be strictly positive.")


def _check_ranges(parameters: Parameters) -> None:
    _check_positive(parameters, "temperature", "repetition_penalty", "top_k", "typical_p")
    _check_positive(parameters, "max_new_tokens", "best_of", "truncate")
    for name in ("top_p", "typical_p"):
        if not 0 <= (getattr(parameters, name) or 0) < 1:
            raise FieldError(name, "must be from 0 to below 1; leave it out for no filter.")
    if (parameters.seed or 0) < -1:
        raise FieldError("seed", "cannot be negative, except -1 for none.")
    for name in ("top_n_tokens", "min_new_tokens"):
        if (getattr(parameters, name) or 0) < 0:
            raise FieldError(name, "cannot be negative.")
    if abs(parameters.frequency_penalty or 0) > 2:
        raise FieldError("frequency_penalty", "must be from -2 to 2.")


def _check_limits(parameters: Parameters, limits: Limits) -> None:
    check_limit("best_of", parameters.best_of, limits.max_best_of)
    check_limit("top_n_tokens", parameters.top_n_tokens, limits.max_top_n_tokens)
    check_limit("stop", len(parameters.stop), limits.max_stop_sequences, "strings")
    if parameters.grammar:
        check_size("grammar", parameters.grammar.value, limits.max_schema_bytes)


def _check_combinations(parameters: Parameters, stream: bool) -> None:
    if parameters.watermark:
        raise FieldError("watermark", "is not supported by this server; leave it out.")
    if stream and parameters.decoder_input_details:
        raise FieldError("decoder_input_details", "cannot be streamed; use /generate.")
    if parameters.best_of > 1:
        if stream:
            raise FieldError("best_of", "above 1 cannot be streamed; use /generate.")
        if not parameters.samples:
            raise FieldError("best_of", "above 1 needs sampling; set do_sample to true.")
        if parameters.seed not in (None, -1):
            raise FieldError("best_of", "above 1 cannot be given with a seed; leave one out.")


def _token(token: Token) -> JsonObject:
    logprob = floored(token.logprob)
    return {"id": token.id, "text": token.text, "logprob": logprob, "special": token.special}


def _summary(choice: Choice) -> JsonObject:
    end = choice.output.end
    if choice.token_count == choice.engine_request.max_tokens:  # TGI tests this first
        reason = "length"
    else:
        reason = "stop_sequence" if end and end.matched is not None else "eos_token"
    return {"finish_reason": reason, "generated_tokens": choice.token_count, "seed": choice.seed}


def _device_type(model: ServedModel) -> str:
    return "cuda" if "cuda" in model.frontend.capacity.device.lower() else "cpu"


def _spans_of_text(tokenizer: Tokenizer, text: str) -> Iterator[Span]:
    """Yields what `Tokenizer.spans` returns, with only a slice of a long text in memory at once."""
    spans_of = lru_cache(4)(tokenizer.spans)  # a slice, and the overlaps tried after it
    position = offset = 0  # in characters, and in bytes
    for each in slices(lambda part: [span.id for span in spans_of(part)], text):
        offset += len(text[position : each.start].encode())
        position = each.start
        for id_, start, stop in spans_of(text[each.start : each.stop])[each.kept]:
            yield Span(id_, offset + start, offset + stop)


def _located(spans: Iterable[Span], text: bytes) -> Iterator[JsonObject]:
    return (
        {"id": id_, "text": text[start:stop].decode(errors="replace"), "start": start, "stop": stop}
        for id_, start, stop in spans
    )
