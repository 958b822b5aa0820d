"""`halfbyte serve --replicas 2`, on the Ray that it starts. The last tests stop it."""

import contextlib
import ipaddress
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from halfbyte.machine import free_memory
from tests.support.hub import serve_hub
from tests.support.server import PATIENCE, error_in, is_gone, read_reply, start_server, wait_until

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer sesame"}
SHORT = {"prompt": [5, 6, 7], "max_tokens": 20, "ignore_eos": True}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# Python loads this into every process. Connections are stopped before they are made.
FORBID_OTHER_HOSTS = """
import os, sys
def audit(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as log:
        print(host, file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError("not loopback")
sys.addaudithook(audit)
"""


@pytest.fixture(scope="module")
def hub(trained_checkpoint):
    with serve_hub() as running:
        running.publish("org/tiny", trained_checkpoint)
        yield running


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(FORBID_OTHER_HOSTS)
    return folder


@pytest.fixture(scope="module")
def server(hub, site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cwd")  # as if it were a checkpoint's
    (folder / "halfbyte.py").write_text("raise SystemExit('the working directory was imported')")
    (folder / "jinja2.py").write_text("raise SystemExit('the working directory was imported')")
    flags = ["--replicas", 2, "--api-key", "sesame", "other", "--download-dir", "downloads"]
    flags += ["--max-concurrent-requests", 12, "--shutdown-timeout", PATIENCE]
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "PYTHONPATH": str(site)}
    env["RAY_ADDRESS"] = "127.0.0.1:1"  # a cluster that is not to be joined
    with start_server("org/tiny", *flags, env=env, cwd=folder) as running:
        yield running


def by_replica(server, name):
    """A metric's sum for each replica."""
    sums = {}
    for family in text_string_to_metric_families(server.get("/metrics", KEY).text):
        for sample in family.samples:
            if sample.name.removesuffix("_total") == name:
                replica = sample.labels["replica"]
                sums[replica] = sums.get(replica, 0) + sample.value
    return sums


def held(server):
    count, finished, failed = (
        by_replica(server, f"tgi_request_{name}") for name in ("count", "success", "failure")
    )
    return {each: count[each] - finished.get(each, 0) - failed.get(each, 0) for each in count}


def named(server, word):
    found = []
    for process in server.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


@contextlib.contextmanager
def engines_suspended(server):
    engines = named(server, "engine_worker")
    assert len(engines) == 2
    for engine in engines:
        engine.suspend()
    try:
        yield engines
    finally:
        for engine in engines:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.resume()


def hold(server, count):
    """Sends whole and streamed requests to suspended engines."""
    bodies = [{**SHORT, "stream": bool(index % 2)} for index in range(count)]
    connections = [server.send("POST", "/v1/completions", body, KEY) for body in bodies]
    wait_until(lambda: sum(held(server).values()) == count, "the replicas to hold them all")
    return connections


def listening_ports(process):
    return [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def finished(reply):
    last = (reply.events() or [reply.json()])[-1]
    return "choices" in last and last["choices"][0]["finish_reason"] == "length"


def test_every_process_listens_on_loopback_only(server):
    listeners = {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port): process.name()
        for process in [psutil.Process(server.process.pid), *server.children()]
        for connection in process.net_connections()
        if not connection.raddr
    }
    assert ("127.0.0.1", server.port) in listeners
    assert {"gcs_server", "raylet"} <= set(listeners.values())
    assert [each for each in listeners if not ipaddress.ip_address(each[0]).is_loopback] == []
    for engine in named(server, "engine_worker"):
        assert len(listening_ports(engine.parent())) == 1  # that of Ray's core, with its token


def test_nothing_is_reported_or_probed(server, site):
    assert set((site / "hosts").read_text().split()) - {"::1", "localhost"} == {"127.0.0.1"}
    assert named(server, "dashboard.py") == []
    (raylet,) = named(server, "raylet/raylet")
    variables = raylet.environ()
    assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_AUTH_MODE"]) == ("0", "token")


def test_the_model_is_downloaded_once(server, hub):
    downloads = [name for name, _, ranged in hub.sent if not ranged]
    assert downloads.count("model.safetensors") == 1


def test_replicas_divide_the_memory(server):
    (gibibytes,) = re.findall(r"tokens in ([\d.]+) GiB", server.log)
    assert float(gibibytes) * 2**30 < psutil.virtual_memory().total / 2
    assert float(gibibytes) * 2**30 > free_memory() / 8


def test_the_openai_client_works(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["org/tiny"]
        ask = {"model": "org/tiny", "messages": QUESTION, "temperature": 0}
        whole = client.chat.completions.create(**ask).choices[0].message.content
        chunks = client.chat.completions.create(**ask, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert "Paris" in whole
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.chat.completions.create(**ask | {"temperature": -1})
        with pytest.raises(openai.AuthenticationError, match="API key"):
            client.with_options(api_key="wrong").models.list()
    server.wait_for_log("POST /v1/chat/completions 200 .* finished")


def test_the_other_routes_are_there(server):
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 3, "do_sample": False}}
    text = server.post("/generate", body, KEY).json()["generated_text"]
    assert server.post("/generate_stream", body, KEY).events()[-1]["generated_text"] == text
    assert server.post("/generate", {"inputs": 1}, KEY).json()["error_type"] == "validation"
    assert "<title>halfbyte</title>" in server.get("/", {"Accept": "text/html"}).text
    assert (server.get("/health").status, server.get("/metrics").status) == (200, 401)
    assert server.post("/generate", b" " * 20_000_000, KEY).status == 413
    assert "/generate" in server.get("/openapi.json", KEY).json()["paths"]
    assert (server.get("/absent", KEY).status, server.get("/generate", KEY).status) == (404, 405)


def test_a_request_has_one_id_and_one_line_in_the_log(server):
    reply = server.post("/v1/completions", {"prompt": 1}, KEY | {"X-Request-Id": "mine-1"})
    assert reply.headers.get_all("x-request-id") == ["mine-1"]
    server.wait_for_log(' 400 .* id=mine-1 reason="prompt')
    assert server.log.count("mine-1") == 1
    (other,) = server.get("/info", KEY | {"X-Request-Id": "<b>"}).headers.get_all("x-request-id")
    assert other.isalnum()


def test_second_turns_find_their_prefix_but_not_under_another_key(server):
    def cached(index, turn, key=KEY):
        body = {**SHORT, "prompt": [10 + index, *range(10, 80 + turn)], "max_tokens": 1}
        usage = server.post("/v1/completions", body, key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(cached, range(12), [0] * 12)) == {0}
        assert set(pool.map(cached, reversed(range(12)), [9] * 12)) == {64}
    assert {(cached(index, 0), cached(index, 9)) for index in range(12, 20)} == {(0, 64)}
    assert {cached(index, 9, {"Authorization": "Bearer other"}) for index in range(4)} == {0}
    assert all(by_replica(server, "vllm:prefix_cache_hits").values())


def test_a_stored_response_is_found_on_whichever_replica_made_it(server):
    def respond(**fields):
        reply = server.post("/v1/responses", {"input": "Hi", "max_output_tokens": 1} | fields, KEY)
        assert reply.status == 200, reply.text
        return reply.json()

    made = [respond() for _ in range(4)]
    assert len({each["id"].split("_")[1] for each in made}) == 2
    for each in made:
        path, item = f"/v1/responses/{each['id']}", each["output"][0]["id"]
        for _ in range(2):
            respond(previous_response_id=each["id"])
            respond(input=[*QUESTION, {"type": "item_reference", "id": item}, *QUESTION])
            assert server.get(path, KEY).json() == each
        assert [server.request("DELETE", path, None, KEY).status for _ in range(2)] == [200, 404]
    body = {"messages": QUESTION, "max_tokens": 2, "stream": True}
    events = server.post("/v1/messages?beta=true", body, {"x-api-key": "sesame"}).events()
    assert events[-1] == {"type": "message_stop"}


def test_a_stream_arrives_as_it_is_made_and_hanging_up_cancels(server):
    before = server.metric("tgi_request_failure", KEY)
    with engines_suspended(server):
        whole, streamed = hold(server, 2)
        assert streamed.getresponse().status == 200  # though the reply is far from over
        whole.close()
        streamed.close()
        wait_until(lambda: server.metric("tgi_request_failure", KEY) == before + 2, "cancelling")
    wait_until(lambda: server.metric("vllm:num_requests_running", KEY) == 0, "idle engines")


def test_hanging_up_at_once_leaves_no_work_and_no_traceback(server):
    with engines_suspended(server):
        for index in range(20):
            connection = server.send("POST", "/v1/completions", SHORT, KEY)
            time.sleep(index / 2000)
            connection.close()
        assert server.get("/v1/models", KEY).status == 200
        wait_until(lambda: not any(held(server).values()), "cancelling")
    assert "Traceback" not in server.log


def test_a_burst_fills_every_place_and_is_batched(server):
    steps = server.metric("halfbyte_engine_steps_total", KEY)
    with engines_suspended(server):
        connections = hold(server, 24)
        assert list(held(server).values()) == [12, 12]
        assert server.post("/v1/completions", SHORT, KEY).status == 429
    assert all(finished(read_reply(each)) for each in connections)
    assert server.metric("halfbyte_engine_steps_total", KEY) - steps < 24 * 20 / 4


@pytest.mark.parametrize(
    "victim", [pytest.param("replica", marks=pytest.mark.exhaustive), "engine"]
)
def test_a_death_under_load_fails_only_the_requests_held_there(server, victim):
    clients, failures, stop = 8, [], threading.Event()

    def keep_asking(index):
        while not stop.is_set():
            reply = server.post("/v1/completions", {**SHORT, "stream": bool(index % 2)}, KEY)
            if reply.status != 200 or not finished(reply):
                failures.append(reply)
            time.sleep(0.05)

    def settled():
        first = held(server)
        return sum(first.values()) == clients and first == held(server) and first

    with ThreadPoolExecutor(clients) as pool:
        try:
            with engines_suspended(server) as (engine, _):
                running = [pool.submit(keep_asking, index) for index in range(clients)]
                before = wait_until(settled, "every client to be held")
                replica = engine.parent()
                (replica if victim == "replica" else engine).kill()
            wait_until(lambda: is_gone(replica), "the replica to exit")
            wait_until(lambda: is_gone(engine), "its engine to exit")

            def both_serve():
                time.sleep(0.5)
                served = by_replica(server, "tgi_request_success")
                is_new = len(served) == 2 and served.keys() != before.keys()
                return is_new and all(served.values()) and served

            after = wait_until(both_serve, "a new replica to serve", 2 * PATIENCE)
        finally:
            stop.set()
        for each in running:
            each.result()
    (dead,) = before.keys() - after.keys()
    assert len(failures) == before[dead] > 0
    assert all(("killed" if victim == "engine" else "died") in error_in(each) for each in failures)


@pytest.mark.exhaustive
def test_with_every_engine_hanging_requests_get_503_until_one_goes_on(server):
    with engines_suspended(server) as (first, _):
        wait_until(lambda: server.get("/health").status == 503, "the health check to fail")
        assert "suspended" in error_in(server.post("/v1/completions", SHORT, KEY))
        first.resume()
        wait_until(lambda: server.get("/health").status == 200, "the health check to pass")
        assert all(finished(server.post("/v1/completions", SHORT, KEY)) for _ in range(4))
    wait_until(lambda: server.log.count("working again") == 2, "the second to go on")


def test_sigterm_drains_while_a_replica_is_starting_and_leaves_nothing(server):
    processes = server.children()
    folder = Path(named(server, "raylet/raylet")[0].cwd())
    with engines_suspended(server) as (engine, _):
        engine.parent().kill()
        wait_until(lambda: len(held(server)) == 1, "one replica to be left")
        connections = hold(server, 4)
        server.process.terminate()
        wait_until(lambda: {server.get("/health").status for _ in range(8)} == {503}, "the drain")
        assert "shutting down" in error_in(server.post("/v1/completions", SHORT, KEY))
    assert all(finished(read_reply(each)) for each in connections)
    assert server.process.wait(PATIENCE) == 0
    assert [process for process in processes if not is_gone(process)] == []
    assert not folder.exists()


def test_when_ray_dies_requests_get_an_error_and_the_server_exits(tiny_checkpoint):
    with start_server(tiny_checkpoint, "--replicas", 1, "--log-format", "json", ready=False) as own:
        assert own.get("/health").status == own.post("/v1/completions", SHORT).status == 503
        own.wait_until_ready()
        for header in ({"Origin": "https://example.com"}, {"Host": "example.com"}):
            assert own.post("/v1/completions", SHORT, header).status == 403
        processes, (engine,) = own.children(), named(own, "engine_worker")
        (raylet,) = named(own, "raylet/raylet")
        folder = Path(raylet.cwd())
        engine.suspend()
        connection = own.send("POST", "/v1/completions", {**SHORT, "stream": True})
        wait_until(lambda: own.metric("tgi_request_count") == 1, "the request")
        assert all(json.loads(line)["message"] for line in own.log.splitlines())
        raylet.kill()
        assert "died" in error_in(read_reply(connection))
        assert own.process.wait(PATIENCE) == 1
        assert re.search('"ERROR", "message": "Ray.s raylet .* has died', own.log)
    wait_until(lambda: all(map(is_gone, processes)), "every process to end")
    assert not folder.exists()
