"""What is known of one HTTP request, and its line in the log, which has none of a user's text."""

import logging
import re
import time
import uuid
from contextlib import suppress
from http import HTTPMethod
from ipaddress import ip_address
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from halfbyte.server.stream import OutputStream

logger = logging.getLogger(__name__)

RECORD = "halfbyte.record"
"""The key of a request's `RequestRecord` in its ASGI scope."""
LOG_FIELDS = "halfbyte.log_fields"
"""The key there of `RequestRecord.fields`, which a replica's front copies into its own."""

_LINE = dict.fromkeys(("client", "method", "path", "status"), "{}") | {
    "duration_ms": "{}ms",
    "prompt_tokens": "prompt_tokens={}",
    "generated_tokens": "generated_tokens={}",
    "queue_ms": "queue={}ms",
    "outcome": "{}",
    "request_id": "id={}",
    "reason": 'reason="{}"',
}
_HUNG_UP = 499  # nginx's code
_PLAIN_TOKEN = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_REPR = re.compile(r"""(?<!\w)(['"])(\\.|(?!\1).)*(\1|$)""", re.DOTALL)
_END_OF_CAUSE = re.compile(r";|(?<!\]):|\n")  # "prompts[3]: " only says where
_LONGEST_REASON = 200


class RequestRecord:
    """The gateway makes one for each request, and the route adds to it.

    Attributes:
        id: The client's `X-Request-Id` if that is a plain token, or else a new one.
        tenant: The place of the request's API key among the server's, if it has any.
        streams: The request's generations, which `close` cancels.
        fields: What the log says of the generation, and of why the request was refused or failed.
    """

    def __init__(self, scope: Scope) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        self.id = given if _PLAIN_TOKEN.fullmatch(given) else uuid.uuid4().hex
        self.method: str = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        self.status = _HUNG_UP  # until the reply begins
        self.tenant: str | None = None
        self.streams: list[OutputStream] = []
        self.fields: dict[str, object] = scope.setdefault(LOG_FIELDS, {})
        self.received_at = time.monotonic()
        self._path = quote(scope["path"][:80])
        self._client = "-"
        with suppress(ValueError):  # behind a proxy, it is a header's text
            self._client = str(ip_address((scope.get("client") or "-")[0].partition("%")[0]))

    @property
    def seconds(self) -> float:
        """The time since the request arrived."""
        return time.monotonic() - self.received_at

    def note(self, error: Exception) -> None:
        """Records why the request was refused, or why its stream failed."""
        self.fields["reason"] = reason_in(str(error))

    def close(self) -> None:
        """Cancels whatever is still running, and records how far it came."""
        for stream in self.streams:
            stream.close()
            choices = stream.generation.choices
            self.fields.update(
                prompt_tokens=sum(len(choice.prompt_ids) for choice in choices),
                generated_tokens=sum(choice.token_count for choice in choices),
                queue_ms=round(stream.generation.queue_seconds * 1000),
                outcome=stream.outcome,
            )

    def log(self, level: int) -> None:
        """Writes the request's line, which a log in JSON also has as separate fields."""
        fields = {
            "client": self._client,
            "method": self.method,
            "path": self._path,
            "status": self.status,
            "duration_ms": round(self.seconds * 1000),
            "request_id": self.id,
            **self.fields,
        }
        line = " ".join(form.format(fields[name]) for name, form in _LINE.items() if name in fields)
        logger.log(level, "%s", line, extra={"fields": fields})


def reason_in(message: str) -> str:
    """Returns the cause that an error's message gives, without what it repeats of the request.

    A message repeats a request's text only as a `repr`, or after its first colon or semicolon.
    """
    cause = _END_OF_CAUSE.split(_REPR.sub("...", message[: 10 * _LONGEST_REASON]))[0]
    return re.sub(r'[^ -~]|["\\]', "", cause)[:_LONGEST_REASON]
