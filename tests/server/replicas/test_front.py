"""The front's promises, with replicas that say what each test tells them to. No Ray is started."""

import asyncio
import functools
import json
import logging

import pytest

from benchmarks.agent_session import Session, Step, messages, responses
from halfbyte.errors import EngineError
from halfbyte.options import Limits, ServerConfig, Settings
from halfbyte.server.lifecycle import SHUT_DOWN
from halfbyte.server.replicas.front import Front
from halfbyte.server.replicas.messages import LOG_MESSAGE

EVENT = {"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True}
END = [{"type": "http.response.body"}, {"type": LOG_MESSAGE, "fields": {"outcome": "finished"}}]


def start(status=200):
    headers = [(b"content-type", b"text/event-stream")]
    return {"type": "http.response.start", "status": status, "headers": headers}


def scope_of(method, path):
    scope = {"type": "http", "asgi": {}, "http_version": "1.1", "scheme": "http"}
    return scope | {"method": method, "path": path, "query_string": b"", "headers": []}


class Pool:
    """Each replica's reply is a list of batches and errors. One without an end never ends."""

    max_body_bytes = unready_because = None

    def __init__(self, **replies):
        self.replies, self.asked, self.open = replies, [], 0

    def states(self):
        return dict.fromkeys(self.replies)

    async def send(self, request):
        self.asked.append(request.replica)
        self.open += 1
        try:
            for batch in self.replies[request.replica]:
                if isinstance(batch, Exception):
                    raise batch
                yield batch
            if batch[-1] is not END[-1]:
                await asyncio.Event().wait()
        finally:
            self.open -= 1


class Client:
    def __init__(self, front, path="/v1/completions", method="POST", reading=True, body=b"{}"):
        self.messages, self.reading, self.incoming = [], asyncio.Event(), asyncio.Queue()
        if reading:
            self.reading.set()
        self.incoming.put_nowait({"type": "http.request", "body": body})
        scope = scope_of(method, path)
        self.done = asyncio.create_task(front.app()(scope, self.incoming.get, self._send))

    async def _send(self, message):
        await self.reading.wait()
        self.messages.append(message)

    async def reply(self):
        self.reading.set()
        await self.done
        assert not self.messages[-1].get("more_body")
        text = b"".join(message.get("body", b"") for message in self.messages).decode()
        return self.messages[0]["status"], text


def front_of(pool, **options):
    front = Front(ServerConfig(Settings("M"), **options))
    front.open(pool)
    return front


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


def run(test):
    """Makes an asynchronous test an ordinary one."""
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@run
async def test_a_drain_waits_for_a_slow_reader_whose_replica_has_finished():
    front = front_of(pool := Pool(a=[[start(), *[EVENT] * 9, *END]]))
    slow = Client(front, reading=False)
    await settle()
    draining = asyncio.create_task(front.drain())
    await settle()
    assert (pool.asked, pool.open, draining.done()) == (["a"], 0, False)
    assert (await Client(front).reply())[0] == 503
    assert await slow.reply() == (200, "data: {}\n\n" * 9)
    await draining


@pytest.mark.parametrize("path", ["/v1/completions", "/generate_stream"])
@pytest.mark.parametrize("cause", ["shut down", "died"])
@run
async def test_a_stream_that_is_cut_short_ends_with_its_error(path, cause, caplog):
    caplog.set_level(logging.INFO)
    death = [EngineError("The replica has died.")] if cause == "died" else []
    front = front_of(pool := Pool(a=[[start(), EVENT], *death]))
    client = Client(front, path)
    await settle()
    front.fail(SHUT_DOWN)
    first, error, *rest = (await client.reply())[1].split("\n\n")
    assert first == "data: {}"
    assert cause in str(json.loads(error.removeprefix("data: "))["error"])
    assert rest == (["data: [DONE]", ""] if path == "/v1/completions" else [""])
    assert (" failed " in caplog.text, pool.open) == (True, 0)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@run
async def test_an_agents_stream_that_is_cut_short_ends_with_an_error_event(path):
    front = front_of(Pool(a=[[start(), EVENT], EngineError("The replica has died.")]))
    name, data = (await Client(front, path).reply())[1].split("\n\n")[-2].split("\ndata: ")
    assert (name, json.loads(data)["error"]["message"]) == ("event: error", "The replica has died.")


@run
async def test_an_agents_steps_stay_on_the_replica_that_has_their_prefix():
    session = Session("Be brief. " * 20, {}, [Step(f"{n}", "f", {}, "Done") for n in range(5)])
    for protocol in (responses, messages):
        pool = Pool(**{name: [[start(), *END]] for name in "abc"})
        front = front_of(pool)
        for count in range(6):
            path, body = protocol(session, session.steps[:count], None)
            await Client(front, path.partition("?")[0], body=json.dumps(body).encode()).reply()
        assert len(set(pool.asked)) == 1


@run
async def test_a_reply_that_was_never_delivered_is_not_logged_as_finished(caplog):
    caplog.set_level(logging.INFO)
    front = front_of(Pool(a=[[start(), EVENT, *END]]))
    await Client(front).reply()
    gone = Client(front, reading=False)
    await settle()
    gone.incoming.put_nowait({"type": "http.disconnect"})
    await gone.done
    assert [record.fields["outcome"] for record in caplog.records] == ["finished", "cancelled"]


@pytest.mark.parametrize("status", [429, 503])
@run
async def test_a_request_is_refused_only_if_every_replica_refuses_it(status):
    refusal = [[start(status), *END]]
    assert (await Client(front_of(Pool(a=refusal, b=[[start(), *END]]))).reply())[0] == 200
    assert (await Client(front_of(pool := Pool(a=refusal, b=refusal))).reply())[0] == status
    assert pool.asked == ["a", "b"]


@run
async def test_a_turn_that_follows_its_answer_at_once_stays_on_its_replica():
    answered = [[start(), END[0]]]  # and Ray has yet to say that the call is over
    front = front_of(pool := Pool(a=answered, b=answered))
    for turns in (1, 2):
        Client(front, body=json.dumps({"prompt": "Once upon a time. " * 9 * turns}).encode())
        await settle()
    assert pool.asked == ["a", "a"]


@run
async def test_with_no_replica_ready_requests_and_health_checks_get_503():
    front = front_of(pool := Pool(a=[[start(), *END]]))
    for pool.unready_because, status in (("It hangs.", 503), (None, 200)):
        assert (await Client(front, "/health", "GET").reply())[0] == status
        assert (await Client(front).reply())[0] == status
    assert pool.asked == ["a"]


@pytest.mark.parametrize("path", ["/v1/completions", "/openapi.json", "/absent"])
@run
async def test_no_request_reaches_a_replica_without_the_key(path):
    assert (await Client(front_of(pool := Pool(a=[]), api_keys=("k",)), path).reply())[0] == 401
    assert pool.asked == []


@run
async def test_a_reader_who_falls_far_behind_loses_the_stream():
    pool = Pool(a=[[start()], *[[EVENT] * 5] * 99])
    slow = Client(front_of(pool, limits=Limits(max_unread_tokens=12)), reading=False)
    await settle()
    assert (pool.asked, pool.open) == (["a"], 0)
    _, text = await slow.reply()
    assert (text.count("data: {}"), "more than 12 tokens unread" in text) == (15, True)


@run
async def test_a_backlog_is_sent_in_few_writes_of_bounded_size():
    client = Client(front_of(Pool(a=[[start(), *[EVENT] * 5000, *END]])))
    assert await client.reply() == (200, "data: {}\n\n" * 5000)
    assert [len(message["body"]) // 1000 for message in client.messages[1:]] == [16, 16, 16, 0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
@pytest.mark.parametrize("when", ["before its body", "after its body"])
@run
async def test_a_hang_up_behind_rays_proxy_is_no_bug(when, caplog):
    from ray.exceptions import TaskCancelledError

    from halfbyte.server.replicas.ingress import behind_rays_proxy

    async def receive():
        if not bodies:
            await settle()
            raise TaskCancelledError
        return bodies.pop()

    async def send(message):
        pass

    caplog.set_level(logging.INFO)
    bodies = [{"type": "http.request", "body": b"{}"}] * (when == "after its body")
    app = behind_rays_proxy(front_of(pool := Pool(a=[[start()]])).app())
    await app(scope_of("POST", "/generate"), receive, send)
    await settle()
    assert ([record.levelname for record in caplog.records], pool.open) == (["INFO"], 0)
