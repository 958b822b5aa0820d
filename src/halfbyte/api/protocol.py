"""What a wire protocol consists of. The server and `batch` need to know no more of one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

from halfbyte.api.bodies import Body, JsonObject
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.events import Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.request import Request
from halfbyte.options import Limits

VERSION = version("halfbyte")
LOWEST_LOGPROB = -9999.0  # JSON has no infinity

# ASCII only: some clients take a raw U+2028 for the end of an event's line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class ServedModel:
    """A model as its clients see it."""

    frontend: Frontend
    limits: Limits
    names: tuple[str, ...]  # what requests may call it; replies use the first
    root: str  # the hub id or path
    commit: str | None = None  # of a hub repository
    tenant: str | None = None  # names the caller's API key; tenants share nothing that is cached


class StatusError(HalfbyteError):
    """A refusal that has the same HTTP status in every protocol."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class Translator(ABC):
    """Translates one body into a `Request`, and that request's events into the reply.

    Its constructor takes the model and the JSON body, and checks the body's types. The caller then
    calls `prepare` and runs the generation. It either calls `whole` at the end, or sends what
    `stream` and `end_stream` return.
    """

    model: ServedModel
    generation: Generation
    streams: bool = False
    refuses_in_stream: bool = False
    """A stream begins before `prepare`, so that a refusal is its only event."""

    def prepare(self) -> Generation:
        """Checks and tokenizes the request, which may take seconds. Raises `HalfbyteError`."""
        request, limits = self.request(), self.model.limits
        if (tenant := self.model.tenant) is not None:
            request = replace(request, cache_salt=to_json([tenant, request.cache_salt]))
        limits.check_sequences(len(request.prompts) * request.choices)
        self.generation = self.model.frontend.prepare(request)
        limits.check_input(max(len(choice.prompt_ids) for choice in self.generation.choices))
        return self.generation

    @abstractmethod
    def request(self) -> Request:
        """Returns what the body asks for, or raises if the protocol or a limit forbids that."""

    @abstractmethod
    def whole(self) -> object:
        """Returns the JSON value of the reply, once the generation has ended."""

    @abstractmethod
    def stream(self, output: Output) -> str:
        """Returns the server-sent events, if any, for one step of one choice."""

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
    """A family of routes, and the function that gives the status and the body of their errors."""

    name: str
    describe_error: Callable[[Exception], tuple[int, JsonObject]]
    routes: Sequence[Route]


def status_of(error: Exception, *, refused: int, failed: int) -> int:
    """Returns an error's status, given a protocol's for a bad request and a failed computation."""
    if isinstance(error, StatusError):
        return error.status
    return refused if isinstance(error, RequestError) else failed


def event(content: object) -> str:
    """Returns a server-sent event that holds a JSON value."""
    return f"data: {to_json(content)}\n\n"


def floored(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST_LOGPROB)
