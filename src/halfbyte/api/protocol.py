"""What a wire protocol consists of. The server and `batch` need to know no more of one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.api.bodies import Body, JsonObject
from halfbyte.api.json_text import json_text, to_json
from halfbyte.api.response_store import ResponseStore
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.adapter_loader import AdapterLoader
from halfbyte.frontend.events import Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.request import Request
from halfbyte.images.parts import is_image
from halfbyte.options import Limits

VERSION = version("halfbyte")
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_MOST_PROMPT_SCORES = 2**23  # each takes 12 bytes until the reply has been sent
_HOLDERS = ("messages", "input", "content", "output", "source")  # of images, in any protocol


@dataclass(frozen=True)
class ServedModel:
    """A model as its clients see it."""

    frontend: Frontend
    limits: Limits
    names: tuple[str, ...]  # what requests may call it; replies use the first
    root: str  # the hub id or path
    commit: str | None = None  # of a hub repository
    adapter: str | None = None
    base: str | None = None  # the adapter's, if `root` is the adapter itself
    tenant: str | None = None  # names the caller's API key; tenants share nothing that is cached
    responses: ResponseStore = field(default_factory=ResponseStore)
    parent: str | None = None  # of an adapter, the name of the model that it is served beside
    adapter_loader: AdapterLoader | None = None  # if clients may load those in `adapter_folder`
    adapter_folder: Path | None = None

    def chosen_by(self, body: JsonObject) -> "ServedModel":
        """Returns the adapter that a body names as its model or in TGI's way, or else this."""
        parameters = body.get("parameters")
        in_tgi = parameters.get("adapter_id") if isinstance(parameters, dict) else None
        name = in_tgi if in_tgi and "inputs" in body else body.get("model")
        if not isinstance(name, str) or (adapter := self.frontend.adapters.get(name)) is None:
            return self
        return replace(
            self,
            frontend=self.frontend.for_adapter(name),
            names=(name,),
            root=adapter.source,
            commit=None,
            adapter=adapter.source,
            base=self.base or self.root,
            parent=self.names[0],
        )

    @property
    def all_names(self) -> tuple[str, ...]:
        """Its own names, and then its adapters'."""
        return *self.names, *self.frontend.adapters


class StatusError(HalfbyteError):
    """A refusal that has the same HTTP status in every protocol."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class Translator(ABC):
    """Translates one body into a `Request`, and that request's events into the reply.

    Its constructor takes the model and the JSON body, and checks the body's types. The caller then
    calls `prepare` and runs the generation. It either calls `reply` at the end, or sends what
    `begin_stream`, `stream`, `ping` and `end_stream` return.
    """

    model: ServedModel
    generation: Generation
    streams: bool = False
    refuses_in_stream: bool = False
    """A stream begins before `prepare`, so that a refusal is its only event."""
    ping_seconds: float | None = None
    """A stream that has been silent for so long gets a `ping`."""
    recalled_bytes: int = 0
    """The size of what the body names but does not hold, which `prepare` will read too."""
    recalls_images: bool = False

    def prepare(self, admit: Callable[[int], object] = lambda sequences: None) -> Generation:
        """Checks and tokenizes the request, which may take seconds. Raises `HalfbyteError`.

        `admit` is told the number of sequences before the work on them begins, and may refuse it.
        """
        request, limits = self.request(), self.model.limits
        if (tenant := self.model.tenant) is not None:
            request = replace(request, cache_salt=to_json([tenant, request.cache_salt]))
        limits.check_sequences(sequences := len(request.prompts) * request.choices)
        admit(sequences)
        self.generation = self.model.frontend.prepare(replace(request, grammars=limits.grammars))
        _check_prompt_scores(self.generation)
        limits.check_input(max(len(choice.prompt_ids) for choice in self.generation.choices))
        return self.generation

    @abstractmethod
    def request(self) -> Request:
        """Returns what the body asks for, or raises if the protocol or a limit forbids that."""

    @abstractmethod
    def reply(self) -> object:
        """Returns the reply, for `json_pieces`, once the generation has ended."""

    def whole(self) -> Any:
        """Returns the reply as plain JSON data."""
        return json.loads(json_text(self.reply()))

    def begin_stream(self) -> str:
        """Returns the server-sent events, if any, that come before the first step's."""
        return ""

    def ping(self) -> str:
        """Returns an event that only shows that the request is alive."""
        return ""

    @abstractmethod
    def stream(self, output: Output) -> str:
        """Returns the server-sent events, if any, for one step of one choice."""

    def streams_slowly(self, output: Output) -> bool:
        """Says whether `stream` may take so long over an output that it belongs on a thread."""
        return False

    @abstractmethod
    def end_stream(self, error: HalfbyteError | None) -> str:
        """Returns the server-sent events, if any, that close a stream."""

    def headers(self) -> Mapping[str, str]:
        """Returns the reply's own headers: before a stream, or after a whole reply's generation."""
        return {}


class Route(NamedTuple):
    """A method and a path, and what answers them.

    Attributes:
        handler: A `Translator` if the route generates, or else a function that returns the reply's
            JSON value. Both take the model, and the JSON body or else the path's parameters.
        body: The JSON body that the route takes, if any, for /openapi.json.
        key: Of the routes that share a path, this one answers a body that has this key. The one
            with no key answers all other bodies.
    """

    method: str
    path: str
    handler: Callable[[ServedModel, JsonObject], object]
    body: type[Body] | None = None
    key: str | None = None


class Protocol(NamedTuple):
    """A family of routes.

    Attributes:
        describe_error: Gives the status and the body of an error.
        break_stream: Gives the events that end a stream with an error, without its translator.
    """

    name: str
    describe_error: Callable[[Exception], tuple[int, JsonObject]]
    break_stream: Callable[[Exception], str]
    routes: Sequence[Route]


def holds_images(value: object) -> bool:
    """Says whether a body, which has not been checked, has an image in its conversation."""
    if isinstance(value, list):
        return any(map(holds_images, value))
    if not isinstance(value, dict):
        return False
    return is_image(value) or any(holds_images(value[key]) for key in _HOLDERS if key in value)


def _check_prompt_scores(generation: Generation) -> None:
    requests = (choice.engine_request for choice in generation.choices)
    scores = sum(
        len(request.prompt) * (request.prompt_logprobs + 1)
        for request in requests
        if request.prompt_logprobs is not None
    )
    if scores > _MOST_PROMPT_SCORES:
        raise RequestError(
            f"The request asks for {scores} log-probabilities of its prompts, and the limit is "
            f"{_MOST_PROMPT_SCORES}; send fewer prompts at once, or ask for fewer alternatives."
        )


def status_of(error: Exception, *, refused: int, failed: int) -> int:
    """Returns an error's status, given a protocol's for a bad request and a failed computation."""
    if isinstance(error, StatusError):
        return error.status
    return refused if isinstance(error, RequestError) else failed


def event(content: object) -> str:
    """Returns a server-sent event that holds a JSON value."""
    return f"data: {json_text(content)}\n\n"


def named_event(content: JsonObject) -> str:
    """Returns a server-sent event that is named for the `type` of its JSON object."""
    return f"event: {content['type']}\n{event(content)}"


def floored(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST_LOGPROB)
