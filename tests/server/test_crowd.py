"""Clients that hang up, never read or come in crowds harm nobody else and leave nothing behind."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import read_reply, start_server, wait_until
from tests.support.tiny import write_tiny

CONTEXT = 131_072
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": CONTEXT - 3, "ignore_eos": True}
CACHE = ("--kv-cache-memory", "512MB")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(checkpoint):
    with start_server(checkpoint, *CACHE) as running:
        yield running


@pytest.fixture(scope="module")
def narrow_server(checkpoint):
    """Runs one sequence, a few tokens a step, and holds two requests."""
    flags = ["--max-num-seqs", 1, "--max-num-batched-tokens", 2, "--max-concurrent-requests", 2]
    with start_server(checkpoint, *CACHE, *flags) as running:
        yield running


def wait_for(server, running, waiting=0):
    wait_until(
        lambda: (
            server.metric("vllm:num_requests_running") == running
            and server.metric("vllm:num_requests_waiting") == waiting
        ),
        f"{running} running and {waiting} waiting",
    )


def assert_idle(server):
    """No block is held, and the only step that follows is that of a one-token request."""
    wait_for(server, running=0)
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    steps = server.metric("halfbyte_engine_steps_total")
    assert server.post("/v1/completions", {"prompt": [5], "max_tokens": 1}).status == 200
    assert server.metric("halfbyte_engine_steps_total") == steps + 1
    assert "Traceback" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_in_the_queue_or_mid_answer_stops_the_work(narrow_server, stream):
    server = narrow_server
    before = server.metric("vllm:generation_tokens_total")
    running = server.send("POST", "/v1/completions", {**ENDLESS, "stream": stream})
    wait_until(lambda: server.metric("vllm:generation_tokens_total") > before, "a token")
    assert server.metric("vllm:kv_cache_usage_perc") > 0
    queued = server.send("POST", "/v1/completions", {**ENDLESS, "stream": stream})
    wait_for(server, running=1, waiting=1)
    assert server.scrape()("vllm:num_requests_waiting_by_reason", reason="capacity") == 1
    queued.close()
    wait_for(server, running=1)
    running.close()
    assert_idle(server)
    assert server.metric("vllm:generation_tokens_total") - before < ENDLESS["max_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_in_prefill_stops_the_work(narrow_server, stream):
    server = narrow_server
    steps = server.metric("halfbyte_engine_steps_total")
    prompt = [9] * 100_000
    reading = server.send("POST", "/v1/completions", {"prompt": prompt, "stream": stream})
    wait_for(server, running=1)
    reading.close()
    assert_idle(server)
    assert server.metric("halfbyte_engine_steps_total") - steps < len(prompt) / 4


def test_hanging_up_half_way_through_the_body_is_harmless(narrow_server):
    connection = narrow_server.connect()
    connection.request("POST", "/generate", b'{"inputs', {"Content-Length": "100"})
    connection.close()
    narrow_server.wait_for_log("POST /generate 499")
    assert_idle(narrow_server)


def test_a_full_server_answers_429_until_there_is_room(narrow_server):
    server = narrow_server
    held = [server.send("POST", "/v1/completions", ENDLESS) for _ in range(2)]
    wait_for(server, running=1, waiting=1)
    for path, body in (("/v1/completions", {"prompt": "a"}), ("/generate", {"inputs": "a"})):
        reply = server.post(path, body)
        assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        assert "2 requests" in reply.text
    assert server.get("/health").status == 200
    for connection in held:
        connection.close()
    assert_idle(server)


def test_the_queue_is_limited_in_sequences_too(narrow_server):
    server = narrow_server
    batch = {**ENDLESS, "prompt": [[5]] * 64, "n": 128}
    assert server.post("/v1/completions", {**batch, "prompt": [[5]] * 65}).status == 400
    with contextlib.closing(server.send("POST", "/v1/completions", batch)):
        wait_for(server, running=1, waiting=8191)
        # Preparing it would have found that it is too long.
        assert server.post("/v1/completions", {**ENDLESS, "prompt": [5] * 4}).status == 429
    assert_idle(server)


def test_a_stop_string_stops_the_engine_too(narrow_server):
    server = narrow_server
    body = {**ENDLESS, "temperature": 0}
    text = server.post("/v1/completions", {**body, "max_tokens": 20}).json()["choices"][0]["text"]
    before = server.metric("vllm:generation_tokens_total")
    reply = server.post("/v1/completions", {**body, "stop": text[:3]})
    assert reply.json()["choices"][0]["finish_reason"] == "stop"
    assert_idle(server)
    assert server.metric("vllm:generation_tokens_total") - before < ENDLESS["max_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("clients", [24, pytest.param(63, marks=pytest.mark.exhaustive)])
def test_a_crowd_with_quitters_and_a_client_that_never_reads(server, clients):
    def ask(client):
        body = {"prompt": [5 + client] * (client + 1), "max_tokens": 32, "ignore_eos": True}
        body |= {"logprobs": 0, "seed": client, "temperature": client % 2, "stream": client % 4 < 2}
        reply = server.post("/v1/completions", body)
        assert reply.status == 200
        choices = [each["choices"][0] for each in reply.events() or [reply.json()]]
        scores = [score for each in choices for score in each["logprobs"]["token_logprobs"]]
        assert len(scores) == 32
        return "".join(each["text"] for each in choices), scores

    def hang_up(client):
        stream = client % 2 == 0
        connection = server.send("POST", "/v1/completions", {**ENDLESS, "stream": stream})
        if stream:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data:")
        else:
            assert server.get("/health").status == 200
        connection.close()

    stayers = [client for client in range(clients) if client % 3]
    alone = {client: ask(client) for client in stayers}

    deaf = server.connect()
    deaf.connect()
    deaf.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    with contextlib.closing(deaf), ThreadPoolExecutor(clients) as pool:
        before = server.metric("vllm:generation_tokens_total")
        wordy = {"n": 64, "request_id": "x" * 256}  # fills the socket's buffers in few steps
        server.send("POST", "/v1/completions", {**ENDLESS, **wordy, "stream": True}, on=deaf)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > before, "a token")
        results = [pool.submit(ask if client % 3 else hang_up, client) for client in range(clients)]
        assert server.get("/health").status == 200
        together = [result.result() for result in results]
        assert {client: together[client] for client in stayers} == alone

        assert_idle(server)  # although the client that never reads is still connected
        assert "tokens unread" in read_reply(deaf).events()[-1]["error"]["message"]
