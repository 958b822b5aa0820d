"""Errors in vLLM's shape: {"error": {message, type, param, code}}, where `code` is the status."""

from halfbyte.errors import RequestError
from halfbyte.server.bodies import FieldError, JsonObject
from halfbyte.server.errors import OverloadedError, UnavailableError


class UnknownModelError(FieldError):
    """The request names a model that this server does not have."""


_STATUSES = {
    UnknownModelError: 404,
    RequestError: 400,
    OverloadedError: 429,
    UnavailableError: 503,
}
_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_body(status: int, message: str, param: str | None = None) -> JsonObject:
    kind = _TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def describe(error: Exception) -> tuple[int, JsonObject]:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    param = error.param if isinstance(error, FieldError) else None
    return status, error_body(status, str(error), param)
