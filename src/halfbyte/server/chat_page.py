"""Serves the chat page's files, which are in `page/`."""

from importlib import resources
from pathlib import PurePosixPath

from fastapi import Request, Response

_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
}
_HEADERS = {
    # The page reaches only this server, and the browser refuses to turn any string into HTML.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

# They are read now, since an upgrade may replace them under a running server.
_FILES = {
    f"/{folder}/{file.name}": file.read_bytes()
    for folder in ("page", "page/vendor")
    for file in resources.files(__package__).joinpath(folder).iterdir()
    if PurePosixPath(file.name).suffix in _MEDIA_TYPES
}
_INDEX = "/page/index.html"

ASSET_PATHS = frozenset(_FILES) - {_INDEX}
"""The paths of the scripts and styles that the page loads."""


def index() -> Response:
    """Returns the page itself."""
    return _response(_INDEX)


async def asset(request: Request) -> Response:
    """Answers a request for one of `ASSET_PATHS`."""
    return _response(request.scope["path"])


def _response(path: str) -> Response:
    return Response(_FILES[path], 200, _HEADERS, _MEDIA_TYPES[PurePosixPath(path).suffix])
