"""However many requests are being prepared, few threads compete with the event loop."""

import asyncio
import threading
import time
from unittest.mock import Mock

from halfbyte.engine import grammar, grammar_check
from halfbyte.options import Limits
from halfbyte.server.service import Service
from tests.support.server import PATIENCE


def open_service():
    service = Service(Mock(), "m", Limits())
    service.model = Mock(**{"frontend.takes_images": False})
    return service


def test_two_bodies_of_a_size_compute_at_once_and_a_smaller_one_passes_them():
    service, running, most, passed = open_service(), set(), [], threading.Event()

    def long_chat():
        running.add(threading.get_ident())
        assert passed.wait(PATIENCE)
        time.sleep(0.001)
        most.append(len(running))
        running.remove(threading.get_ident())

    async def burst():
        chats = [service.prepare(long_chat, 13_000) for _ in range(32)]
        await asyncio.gather(*chats, service.prepare(passed.set, 100))

    asyncio.run(burst())
    assert (len(most), max(most)) == (32, 2)


def test_no_request_waits_for_the_grammars_of_others(monkeypatch):
    service, passed = open_service(), threading.Event()
    arrived = threading.Semaphore(0)

    def check_slowly(*_):
        return grammar_check.Verdict("", None if passed.wait(PATIENCE / 10) else "it waited")

    def constrained(number):
        arrived.release()
        grammar.from_regex(f"a{{{number}}}", salt="turns")

    async def burst():
        works = [lambda number=number: constrained(number) for number in range(32)]
        tasks = [asyncio.create_task(service.prepare(work, 100)) for work in works]
        await asyncio.to_thread(lambda: [arrived.acquire() for _ in works])
        await asyncio.gather(*tasks, service.prepare(passed.set, 100))

    monkeypatch.setattr(grammar_check._Checker, "_ask", check_slowly)
    asyncio.run(burst())
