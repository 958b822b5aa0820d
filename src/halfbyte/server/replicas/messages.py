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


class Receipt(NamedTuple):
    """Comes with each batch of a reply. The front returns some, to show how far behind it is."""

    replica: str  # the router reads this too
    sent_at: float  # on that replica's monotonic clock
