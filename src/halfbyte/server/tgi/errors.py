"""Errors in TGI's shape: {error, error_type}. Clients pick an exception class by the type."""

from halfbyte.errors import RequestError
from halfbyte.server.bodies import JsonObject
from halfbyte.server.errors import OverloadedError, UnavailableError

_STATUSES = {RequestError: 422, OverloadedError: 429, UnavailableError: 503}
_TYPES = {
    401: "unauthorized",
    404: "not_found",
    424: "generation",
    429: "overloaded",
    500: "incomplete_generation",
    503: "healthcheck",
}


def error_body(status: int, message: str) -> JsonObject:
    return {"error": message, "error_type": _TYPES.get(status, "validation")}


def describe(error: Exception) -> tuple[int, JsonObject]:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 424)
    return status, error_body(status, str(error))
