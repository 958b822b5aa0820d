"""Failures of the server rather than of a request. Protocols give each its own JSON shape."""

from halfbyte.errors import HalfbyteError


class OverloadedError(HalfbyteError):
    """The queue is full: 429, with Retry-After."""


class UnavailableError(HalfbyteError):
    """The model is still loading or the server is shutting down: 503."""
