"""OpenAI's batch format: the server's own requests and replies, one a line."""

import json
import re
import reprlib
from collections.abc import Callable
from dataclasses import asdict, replace

from halfbyte.api.bodies import nests_deeper_than
from halfbyte.api.openai.embeddings import EmbeddingTranslator
from halfbyte.api.openai.replies import ChatTranslator, CompletionTranslator, describe_error
from halfbyte.api.protocol import ServedModel, Translator
from halfbyte.batch.bodies import with_defaults
from halfbyte.batch.decoding import Decoding, for_line
from halfbyte.batch.formats import JsonObject, identifier, json_line, parse_object
from halfbyte.batch.job import BatchJob
from halfbyte.batch.values import Line, LineResult, Task
from halfbyte.errors import FieldError, HalfbyteError, RequestError, SettingError
from halfbyte.frontend.frontend import Frontend
from halfbyte.options import Limits
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.tokenizers.base import require_unicode
from halfbyte.text.tools.parser import ID_LENGTH

_URL = re.compile(r"(?:^|/)(chat/completions|completions|embeddings)/?(?:$|\?)")
"""Providers differ in what is around it."""
_TRANSLATORS: dict[str, Callable[[ServedModel, JsonObject], Translator]] = {
    "chat/completions": ChatTranslator,
    "completions": CompletionTranslator,
    "embeddings": EmbeddingTranslator,
}


class _EnvelopeError(RequestError):
    """The line is no request at all, so it has no response."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param


class OpenAiBatch:
    """The format of OpenAI's batch files. Its replies are repeatable, so resuming changes none."""

    blank = ""  # replies are matched by custom_id, and clients parse every line

    def __init__(self, job: BatchJob, frontend: Frontend) -> None:
        _refuse_other_settings(job)
        name = job.settings.model
        self._model = ServedModel(frontend, Limits(media=job.media), (name,), name)
        self._flags = job.decoding.sampling

    def start(self, line: Line) -> Task:
        request = self._read(line)
        given = {k: v for k, v in request["body"].items() if v is not None}
        if not self._model.frontend.adapters:  # so a file that was written for another model runs
            given.pop("model", None)
        elif given.get("model", self._model.root) not in (names := self._model.all_names):
            raise FieldError("model", f"must be one of {', '.join(map(repr, names))}.")
        if given.get("stream"):
            raise RequestError("stream must be false in a batch.")
        body = with_defaults(given, for_line(self._flags, line.number))
        model = self._model.chosen_by(body)
        translator = _TRANSLATORS[_route(request)](model, {"request_id": identifier(line)} | body)
        generation = translator.prepare()

        def conclude() -> LineResult:
            response = _response(line, 200, _repeatable(translator.whole(), line))
            tokens = sum(
                token.id not in choice.engine_request.stop_ids
                for choice in generation.choices
                for token in choice.output.tokens
            )
            return LineResult(line.number, _record(line, request, response, None), tokens=tokens)

        return Task(generation, conclude)

    def failure(self, line: Line, error: HalfbyteError) -> str:
        try:
            request = parse_object(line.text)
        except RequestError:
            request = {}
        status, body = describe_error(error)
        if isinstance(error, _EnvelopeError) or not request:
            code, response = getattr(error, "code", "invalid_json_line"), None
        else:
            code = "invalid_request" if status < 500 else "server_error"
            response = _response(line, status, body)
        param = getattr(error, "param", None)
        fault = {"code": code, "message": str(error), "param": param, "line": line.number}
        return _record(line, request, response, fault)

    def _read(self, line: Line) -> JsonObject:
        request = parse_object(line.text)
        for name, kind, words in (("custom_id", str, "a string"), ("body", dict, "an object")):
            if not isinstance(request.get(name), kind):
                raise _EnvelopeError("invalid_request", f"{name} must be {words}.", name)
        if request.get("method", "POST") != "POST":
            raise _EnvelopeError("invalid_request", "method must be POST.", "method")
        for name in filter(GENERATION_SETTINGS.__contains__, request):
            if not GENERATION_SETTINGS[name].asks_nothing(request[name], request):
                raise _EnvelopeError("invalid_request", f"{name} must be inside body.", name)
        if nests_deeper_than(line.text.encode(), depth := self._model.limits.max_json_depth):
            raise RequestError(f"The body nests over {depth} levels deep.")
        require_unicode(json.dumps(request["body"], ensure_ascii=False))
        return request


def _route(request: JsonObject) -> str:
    """Returns the route of a line's url. Mistral's batch files have none."""
    url, body = request.get("url"), request["body"]
    if url is None:
        return (
            "chat/completions"
            if "messages" in body
            else "embeddings"
            if "input" in body
            else "completions"
        )
    if not (isinstance(url, str) and (match := _URL.search(url))):
        routes = "/v1/chat/completions, /v1/completions or /v1/embeddings"
        raise _EnvelopeError(
            "invalid_url", f"url must be {routes}, not {reprlib.repr(url)}.", "url"
        )
    return match[1]


def _repeatable(reply: JsonObject, line: Line) -> JsonObject:
    """Returns a reply without what comes from the clock, the cache or chance."""
    if "choices" not in reply:
        return reply
    del reply["usage"]["prompt_tokens_details"], reply["usage"]["completion_tokens_details"]
    for choice in reply["choices"]:
        for index, call in enumerate(choice.get("message", {}).get("tool_calls") or ()):
            call["id"] = identifier(line, f"{choice['index']} {index}")[:ID_LENGTH]
    return reply | {"created": 0}


def _refuse_other_settings(job: BatchJob) -> None:
    plain = asdict(Decoding(job.decoding.sampling, score_temperature=0))
    asked = asdict(replace(job.decoding, search=False, score_temperature=0))
    prompting = {"system": job.prompting.system is not None, "with_score": job.with_score}
    prompting |= {
        "ignore_fields": bool(job.ignore_fields),
        "final_answer": bool(job.prompting.final_answer),
        "column": bool(job.columns.column),
        "prompt_template": bool(job.columns.prompt_template),
        "src_prefix": bool(job.prompting.prefix),
        "src_suffix": bool(job.prompting.suffix),
    }
    names = [name for name in plain if asked[name] != plain[name]]
    if names := names + [name for name, given in prompting.items() if given]:
        raise SettingError(
            f"{' and '.join(names)} cannot be applied to OpenAI's batch format, whose requests "
            "say what they want. Leave that out, and --config too if it comes from there."
        )


def _response(line: Line, status: int, body: JsonObject) -> JsonObject:
    return {"status_code": status, "request_id": identifier(line), "body": body}


def _record(
    line: Line, request: JsonObject, response: JsonObject | None, error: JsonObject | None
) -> str:
    head = {"id": f"batch_req_{identifier(line)}", "custom_id": request.get("custom_id")}
    return json_line(head | {"response": response, "error": error})
