"""What the server and its engine's process say to each other, over a private socket pair.

A message is an 8-byte length and a pickle. Both ends are ours, and the socket has no address.
"""

import pickle
import struct
from typing import NamedTuple

from halfbyte.engine.messages import Capacity, Request, Stats, Update
from halfbyte.serving.settings import Settings

LENGTH = struct.Struct("!Q")


class Start(NamedTuple):
    """The server's first message."""

    settings: Settings
    log_level: int


class Orders(NamedTuple):
    """Every later one."""

    add: tuple[Request, ...] = ()
    cancel: tuple[int, ...] = ()


class Located(NamedTuple):
    """The engine's first: the checkpoint's files are on this machine."""


class Loaded(NamedTuple):
    """Its second."""

    capacity: Capacity


class Refused(NamedTuple):
    """In place of either: why the model cannot be served."""

    error: Exception


class Report(NamedTuple):
    """One a step, for all requests together."""

    updates: list[Update]
    stats: Stats


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(payload)) + payload
