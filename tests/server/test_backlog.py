"""A reader who falls behind holds up nobody else, and does not hold memory for ever."""

import asyncio
import socket
import sys
import time
from unittest.mock import Mock

import pytest

from halfbyte.frontend.events import Output, Text
from halfbyte.server import listener
from halfbyte.server.stream import OutputStream
from tests.support.server import PATIENCE


def test_others_get_the_event_loop_while_a_backlog_is_read():
    async def longest_run():
        stream = OutputStream(Mock(), 0, Mock(), 1000, Mock())
        for _ in range(100):
            stream.deliver(Output(0, [Text("a")]))
        stream.end(None)
        runs = [0]

        async def read():
            async for _ in stream:  # as to a client that has hung up, sending never waits
                time.sleep(0.001)
                runs[-1] += 1

        reading = asyncio.create_task(read())
        while not reading.done():
            runs.append(0)
            await asyncio.sleep(0)
        return sum(runs), max(runs)

    read, at_once = asyncio.run(longest_run())
    assert read == 100
    assert at_once <= 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_the_connection_of_a_client_that_never_reads_ends(monkeypatch):
    monkeypatch.setattr(listener, "_UNREAD_SECONDS", 1)
    with (
        listener.listen("127.0.0.1", 0) as port,
        socket.create_connection(port.getsockname()),
        port.accept()[0] as connection,
    ):
        connection.settimeout(PATIENCE)
        with pytest.raises(OSError, match="Connection timed out"):
            connection.sendall(bytes(50_000_000))
