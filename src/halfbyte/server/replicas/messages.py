"""What the front and a replica say to each other, besides a reply's ASGI messages."""

from typing import NamedTuple

from starlette.types import Scope

LOG_MESSAGE = "halfbyte.log"
"""The type of a reply's last message, whose "fields" go into the front's line in the log."""


class RelayedRequest(NamedTuple):
    """A whole HTTP request on its way to a replica."""

    scope: Scope
    body: bytes
    replica: str = ""  # the one that the balancer chose, which the router reads
    replicas: int = 1  # how many share the front
