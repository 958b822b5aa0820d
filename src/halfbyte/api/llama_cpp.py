"""llama.cpp's /infill, which editors' plug-ins such as llama.vim and llama.vscode call."""

from dataclasses import replace

from pydantic import Field

from halfbyte.api.bodies import Body, JsonObject, List
from halfbyte.api.openai.bodies import OneChoiceBody
from halfbyte.api.openai.requests import check_model, to_request
from halfbyte.api.protocol import Protocol, Route, ServedModel, Translator, event, status_of
from halfbyte.errors import ContextLengthError, HalfbyteError
from halfbyte.frontend.events import Output
from halfbyte.frontend.request import Request
from halfbyte.text.infill import File, Infill
from halfbyte.text.line_limits import LineLimits

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


class Chunk(Body):
    text: str
    filename: str = "untitled"


class InfillBody(OneChoiceBody):
    input_prefix: str
    input_suffix: str
    input_extra: List[Chunk] = Field([], max_length=4096)
    prompt: str = ""  # the end of the prefix
    n_indent: int = 0
    t_max_predict_ms: float = 0
    t_max_prompt_ms: float = 0  # llama.cpp does not act on it either
    return_token_ids: bool = False  # type: ignore[assignment]
    response_fields: List[str] = Field([], max_length=256)


class InfillTranslator(Translator):
    """Writes the text between a prefix and a suffix."""

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        samplers = data.get("samplers")
        # The "infill" sampler keeps only tokens that are about as likely as the best. Plug-ins
        # also name any samplers in requests that only fill the cache.
        if isinstance(samplers, list) and ("infill" in samplers or data.get("n_predict") == 0):
            data = data | {"samplers": None, "temperature": 0}
        self.model, self._body = model, InfillBody.parse(data)
        check_model(self._body.model, model)
        self.streams = self._body.stream
        self._streamed_tokens = 0

    def request(self) -> Request:
        body = self._body
        files = [File(chunk.filename, chunk.text) for chunk in body.input_extra]
        gap = Infill(body.input_prefix + body.prompt, body.input_suffix, files)
        return replace(
            to_request(self.model, body, [gap], logprobs=None, prompt_logprobs=None),
            max_tokens_must_fit=False,
            line_limits=LineLimits(body.n_indent, body.t_max_predict_ms / 1000),
        )

    def reply(self) -> JsonObject:
        output = self.generation.choices[0].output
        tokens = [token.id for token in output.tokens] if self._body.return_token_ids else []
        return self._last(output.text, tokens)

    def stream(self, output: Output) -> str:
        self._streamed_tokens += len(output.tokens)
        tokens = [token.id for token in output.tokens]
        return event(self._part(output.text, tokens, self._streamed_tokens)) if tokens else ""

    def end_stream(self, error: HalfbyteError | None) -> str:
        return _error_event(error) if error else event(self._last("", []))

    def _part(self, text: str, tokens: list[int], predicted: int) -> JsonObject:
        return {
            "index": 0,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "tokens_predicted": predicted,
            "tokens_evaluated": len(self.generation.choices[0].prompt_ids),
        }

    def _last(self, text: str, tokens: list[int]) -> JsonObject:
        generation, (choice,) = self.generation, self.generation.choices
        end, prefill = choice.output.end, choice.prefill
        assert end
        word = end.matched if isinstance(end.matched, str) else ""
        seconds = generation.ended_at - generation.started_at - prefill.queue_seconds
        reply = self._part(text, tokens, choice.token_count) | {
            "stop": True,
            "model": self.model.names[0],
            "has_new_line": "\n" in choice.output.text,
            "truncated": choice.truncated,
            "stop_type": "limit" if end.reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "tokens_cached": len(choice.prompt_ids) + choice.token_count,  # now, not before
            "timings": {
                "cache_n": prefill.cached_tokens,
                **_rates("prompt", len(choice.prompt_ids) - prefill.cached_tokens, prefill.seconds),
                **_rates("predicted", choice.token_count, max(seconds - prefill.seconds, 0)),
            },
        }
        if not (paths := self._body.response_fields):
            return reply
        found = {path: _member(reply, path) for path in paths}
        return {path: value for path, value in found.items() if value is not None}


def _rates(name: str, tokens: int, seconds: float) -> JsonObject:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def _member(value: object, path: str) -> object:
    name, _, rest = path.partition("/")
    found = value.get(name) if isinstance(value, dict) else None
    return _member(found, rest) if found and rest else found


def describe_error(error: Exception) -> tuple[int, JsonObject]:
    status = status_of(error, refused=400, failed=500)
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    if isinstance(error, ContextLengthError):
        kind = "exceed_context_size_error"
    return status, {"error": {"code": status, "message": str(error), "type": kind}}


def _error_event(error: Exception) -> str:
    return event(describe_error(error)[1])


LLAMA_CPP = Protocol(
    "llama.cpp",
    describe_error,
    _error_event,
    [Route("POST", "/infill", InfillTranslator, InfillBody)],
)
