"""The engine's process outlives a request that fails, but not a device that does."""

import pytest

from halfbyte.engine.messages import EngineRequest
from halfbyte.errors import EngineError
from halfbyte.server.channel import Orders
from halfbyte.server.engine_worker import _run
from tests.support.pretend import POISON, make_engine


class OneRequest:
    """A channel that closes when the engine asks for a second."""

    def __init__(self):
        self.unread = [Orders([EngineRequest(0, (POISON,), 1)], [])]
        self.updates = []

    def has_message(self):
        return False

    def receive(self):
        if not self.unread:
            raise EOFError
        return self.unread.pop()

    def send(self, report):
        self.updates += report.updates


def test_it_goes_on_after_a_request_fails():
    engine, channel = make_engine(), OneRequest()
    engine.runner.logits = lambda ids: None
    with pytest.raises(EOFError):
        _run(engine, channel)
    assert [update.finish for update in channel.updates] == ["error"]


def test_it_ends_when_the_device_computes_nothing_more():
    def spoilt(ids):
        raise RuntimeError("CUDA error: an illegal memory access")

    engine = make_engine()
    engine.runner.logits = spoilt
    with pytest.raises(EngineError, match="restart: CUDA error"):
        _run(engine, OneRequest())
