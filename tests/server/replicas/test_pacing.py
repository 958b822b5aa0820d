"""A replica sends no faster than its front reads, since Ray would queue the rest without bound."""

import asyncio

import pytest

from halfbyte.server.replicas.messages import RelayedRequest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

EVENT = {"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True}


async def stream(scope, receive, send):
    for _ in range(20):
        await send(EVENT)
        await asyncio.sleep(0.002)


async def batches_after_a_late_receipt_of(name):
    from halfbyte.server.replicas.replica import Replica

    # Its own constructor and finalizer need Ray.
    replica = type("Bare", (Replica,), {"__init__": lambda _: None, "__del__": lambda _: None})()
    vars(replica).update(_name="a", _app=stream, _replies=0, _lag=0, _lag_noted_at=0)
    reply = replica.answer(RelayedRequest({}, b""))
    receipt, _ = await anext(reply)
    await replica.take_receipt(receipt._replace(replica=name, sent_at=receipt.sent_at - 60))
    return [batch.count(EVENT) async for _, batch in reply]


def test_a_front_that_is_behind_gets_the_same_events_in_fewer_batches():
    behind, unaffected = (asyncio.run(batches_after_a_late_receipt_of(name)) for name in "ab")
    assert sum(behind) == sum(unaffected) == 20
    assert len(behind) <= 3 < len(unaffected)
