"""Large orders reach the engine whole, and hold nobody up on their way."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from halfbyte.engine.messages import EngineRequest
from halfbyte.image import Image, PlacedImage
from halfbyte.options import Settings
from halfbyte.server.channel import Orders, pack, unpack
from halfbyte.server.engine_process import EngineProcess
from tests.support.server import PATIENCE


def with_image(side, *ids):
    pixels = np.random.default_rng(0).random((3, side, side), np.float32)
    images = (PlacedImage(Image.of(pixels), (0,)),)
    return pixels, Orders(add=tuple(EngineRequest(each, (5, 6), 1, images=images) for each in ids))


def test_pixels_are_sent_once_and_uncopied():
    pixels, orders = with_image(1540, 1, 2, 3)
    head, array = pack(orders)
    assert len(head) < 2000
    assert np.shares_memory(np.asarray(array), pixels)
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, ours, theirs:
        received = pool.submit(unpack, theirs)
        ours.sendall(head)
        ours.sendall(array)
        assert received.result() == orders
        np.testing.assert_array_equal(received.result().add[2].images[0].image.pixels, pixels)


def test_streams_go_on_while_an_order_is_on_its_way(tiny_checkpoint):
    async def last_update(engine, request_id):
        while True:
            for update in (await engine.receive()).updates:
                if update.id == request_id and update.finish:
                    return update

    async def run(engine):
        await engine.connect()
        engine.send(b"")  # no grammar will need the vocabulary
        await engine.receive()
        await engine.receive()
        head, array = pack(with_image(1540, 2)[1])
        process = psutil.Process(engine._process.pid)
        process.suspend()  # the server does not wait for the engine...
        engine.send(Orders(add=(EngineRequest(1, (5, 6, 7), 200),)))
        engine._unsent.put([head, array[:-1]])
        process.resume()
        assert (await last_update(engine, 1)).finish == "length"  # ...nor the engine for the rest
        engine._unsent.put([array[-1:]])
        assert "text only" in str((await last_update(engine, 2)).error)

    with contextlib.closing(EngineProcess(Settings(str(tiny_checkpoint), threads=1))) as engine:
        asyncio.run(asyncio.wait_for(run(engine), PATIENCE))
