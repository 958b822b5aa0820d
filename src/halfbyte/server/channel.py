"""What the server and its engine's process say to each other, over two private socket pairs.

Both ends are ours, and the sockets have no address. From the engine, a message is an 8-byte length
and a pickle. Orders may hold tens of megabytes of pixels, so their arrays follow the pickle
uncopied, and a thread at either end moves them while streams go on.

The server sends `Start`, then its pickled vocabulary, so that the engine never reads the model's
files again, and then `Orders`, and any changes to its adapters.

The engine sends None once the checkpoint's files are on this machine, its `Capacity` once the
weights are loaded, and then a `StepReport` after each step. If it cannot go on, it sends the error.
"""

import pickle
import socket
import struct
from typing import Any, NamedTuple

import numpy as np

from halfbyte.engine.messages import EngineRequest, Stats, Update
from halfbyte.errors import HalfbyteError
from halfbyte.options import Settings

LENGTH = struct.Struct("!Q")


class Start(NamedTuple):
    """The server's first message, which says what to load."""

    settings: Settings
    log_level: int
    log_format: str = "text"
    memory_share: int | None = None  # bytes of the machine's memory, if other engines use it too


class Orders(NamedTuple):
    """Each later message of the server: requests to add, and the ids of those to cancel."""

    add: tuple[EngineRequest, ...] = ()
    cancel: tuple[int, ...] = ()


class LoadAdapter(NamedTuple):
    """The arguments of `Driver.load_adapter`. The engine answers with `AdapterLoaded`."""

    name: str
    number: int
    source: str
    vocabulary: bytes


class UnloadAdapter(NamedTuple):
    number: int


class AdapterLoaded(NamedTuple):
    error: HalfbyteError | None


Message = Start | bytes | Orders | LoadAdapter | UnloadAdapter


class StepReport(NamedTuple):
    """The engine's message after each step, for all requests together."""

    updates: list[Update]
    stats: Stats


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(payload)) + payload


def pack(message: Message) -> list[bytes | memoryview]:
    """Returns what to send: the number of parts, their lengths, the pickle, and its arrays."""
    arrays: list[pickle.PickleBuffer] = []
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    views = [array.raw() for array in arrays]
    lengths = [1 + len(views), len(payload), *map(len, views)]
    return [b"".join([*map(LENGTH.pack, lengths), payload]), *views]


def unpack(source: socket.socket) -> Any:
    """Waits for what `pack` made. Raises ConnectionError once the other end has closed."""
    (count,) = LENGTH.unpack(_read(source, LENGTH.size))
    lengths = LENGTH.iter_unpack(_read(source, count * LENGTH.size))
    payload, *arrays = (_read(source, length) for (length,) in lengths)
    return pickle.loads(payload, buffers=arrays)


def _read(source: socket.socket, length: int) -> memoryview:
    # Unlike a bytearray it is not zeroed first, which would hold the interpreter's lock.
    whole = rest = np.empty(length, np.uint8).data
    while rest:
        if not (count := source.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return whole
