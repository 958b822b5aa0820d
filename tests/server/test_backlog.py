"""A stream's backlog is rendered in turns, between which the server answers others."""

import asyncio
import time
from unittest.mock import Mock

from halfbyte.frontend.events import Output, Text
from halfbyte.server.stream import OutputStream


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
