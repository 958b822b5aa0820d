"""The API key, the limits, the log and the operational routes of a real server."""

import json
import re
from importlib import metadata

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.api.bodies import nests_deeper_than
from halfbyte.api.json_meter import JsonMeter
from tests.support.server import error_in, read_reply, start_server

KEY = {"Authorization": "Bearer sesame"}
ORIGIN = "https://app.example"
COMPLETION = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    flags = ["--api-key", "sesame", "spare", "--served-model-name", "tiny", "alias"]
    flags += ["--max-input-tokens", "100", "--cors-allow-origin", ORIGIN, "--allow-credentials"]
    flags += ["--override-generation-config", '{"max_new_tokens": 3}']
    with start_server(tiny_checkpoint, *flags) as running:
        yield running


def test_the_key_guards_every_route_but_health_checks(server):
    paths = server.get("/openapi.json", KEY).json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert {("POST", "/"), ("POST", "/tokenize"), ("GET", "/v1/models")} <= set(routes)
    routes += [
        ("GET", path) for path in ("/metrics", "/version", "/openapi.json", "/health/../info")
    ]
    for method, path in routes:
        reply = server.request(method, path, COMPLETION if method == "POST" else None)
        assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer"), path
        assert "API key" in json.dumps(reply.json())
    assert [server.get(path).status for path in ("/", "/health", "/ping")] == [200] * 3
    assert server.post("/ping", {}).status == 200


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer sesame", 200),
        ("bearer spare", 200),
        ("Bearer sesam", 401),
        ("Bearer sesame2", 401),
        ("Bearer sésame", 401),
        ("Basic sesame", 401),
        ("Bearer ", 401),
    ],
)
def test_only_a_whole_key_is_accepted(server, header, status):
    assert server.get("/v1/models", {"Authorization": header}).status == status


def test_only_the_named_origin_may_call_from_a_browser(server):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = server.request("OPTIONS", "/v1/completions", None, headers)
        return reply.headers["access-control-allow-origin"]

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)
    headers = server.get("/v1/models", {**KEY, "Origin": ORIGIN}).headers
    assert headers["access-control-allow-credentials"] == "true"
    assert "x-request-id" in headers["access-control-expose-headers"]


def test_with_a_key_a_reverse_proxy_may_pass_on_any_host(server):
    headers = {**KEY, "Host": "chat.example", "Origin": "https://chat.example"}
    assert server.post("/v1/completions", COMPLETION, headers).status == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_50_mb_body_gets_a_json_413(server, chunked):
    piece = b" " * 1_000_000
    connection = server.connect()
    connection.request("POST", "/v1/completions", [piece] * 50 if chunked else piece * 50, KEY)
    reply = read_reply(connection)
    assert reply.status == 413
    assert "16777216 bytes" in reply.json()["error"]["message"]


def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    connection = server.connect()
    connection.request("POST", "/generate", None, {**KEY, "Content-Length": "50000000"})
    reply = read_reply(connection)
    assert (reply.status, type(reply.json()["error"])) == (413, str)


@pytest.mark.parametrize("depth", [64, 1_000_000])
def test_deep_nesting_gets_a_json_400(server, depth):
    reply = server.post("/v1/completions", b'{"prompt":' + b"[" * depth + b"]" * depth + b"}", KEY)
    assert reply.status == 400
    assert "64 levels" in reply.json()["error"]["message"]


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def items_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(items_in, value.values()))
    return 1 + sum(map(items_in, value)) if isinstance(value, list) else 1


tricky_text = st.text('[]{}",\\é\n')


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(
    st.recursive(
        tricky_text,
        lambda inner: st.lists(inner) | st.dictionaries(tricky_text, inner),
        max_leaves=10,
    ),
    st.integers(1, 40),
)
def test_json_is_measured_as_a_parser_would_wherever_it_is_cut(value, piece):
    text, depth = json.dumps(value, ensure_ascii=False).encode(), depth_of(value)
    assert not nests_deeper_than(text, depth)
    assert nests_deeper_than(text, depth - 1)
    meter = JsonMeter()
    for start in range(0, len(text), piece):
        meter.add(text[start : start + piece])
    assert (meter.depth, meter.items) == (depth, items_in(value))


@pytest.mark.parametrize("value", [b"[]", b"{}", b'""', b"0", b"0.5", b"null"])
def test_15_mb_of_tiny_values_are_refused_unparsed(server, value):
    process = psutil.Process(server.process.pid)
    body = b'{"prompt":"a","x":[' + (value + b",") * (15_000_000 // (len(value) + 1)) + b"0]}"
    before = sum(process.cpu_times()[:2])
    reply = server.post("/v1/completions", body, KEY)
    assert sum(process.cpu_times()[:2]) - before < 0.2
    assert reply.status == 400
    assert "The JSON has more than" in error_in(reply)


def test_what_looks_like_json_inside_a_text_is_not_counted(server):
    body = {**COMPLETION, "x": '[],"",' * 1_500_000}
    assert server.post("/v1/completions", body, KEY).status == 200


def test_keys_share_no_cached_prefix_whatever_their_salts(server):
    def cached(key, salt):
        body = {"prompt": [9] * 97, "max_tokens": 1, "cache_salt": salt}
        reply = server.post("/v1/completions", body, {"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    for salt in (None, "shared"):
        assert [cached(key, salt) for key in ("sesame", "spare") * 2] == [0, 0, 96, 96]
    assert cached("spare", "0") == cached("spare", '["0",null]') == 0


@pytest.mark.parametrize("path", ["/generate", "/generate_stream", "/", "/invocations"])
def test_keys_share_no_prefix_on_routes_that_take_no_salt(server, path):
    body = {"inputs": f"{path} " + "ab " * 15, "parameters": {"max_new_tokens": 1}}

    def hits(key):
        before = server.metric("vllm:prefix_cache_hits_total", KEY)
        assert server.post(path, body, {"Authorization": f"Bearer {key}"}).status == 200
        return server.metric("vllm:prefix_cache_hits_total", KEY) > before

    assert [hits(key) for key in ("sesame", "spare", "spare")] == [False, False, True]


def test_max_input_tokens_is_enforced(server):
    assert server.post("/v1/completions", {"prompt": [5] * 100, "max_tokens": 1}, KEY).status == 200
    reply = server.post("/v1/completions", {"prompt": [5] * 101}, KEY)
    assert reply.status == 400
    assert re.search("101 .* 100", reply.json()["error"]["message"])


def padded_schema(length):
    return {"type": "string", "enum": ["a"], "description": "x" * length}


@pytest.mark.parametrize(
    ("field", "value_of", "limit"),
    [
        ("n", int, 128),
        ("logprobs", int, 20),
        ("prompt", lambda count: [[5]] * count, 1024),
        ("stop", lambda count: ["zzz"] * count, 64),
        ("guided_json", lambda kib: padded_schema(kib * 1024 - 100), 256),
    ],
)
def test_a_stated_limit_can_be_reached_but_not_passed(server, field, value_of, limit):
    bodies = [{"prompt": [5], "max_tokens": 1, field: value_of(limit + over)} for over in (0, 1)]
    assert [server.post("/v1/completions", body, KEY).status for body in bodies] == [200, 400]


def test_generation_defaults_can_be_overridden(server):
    body = {"model": "alias", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    assert server.post("/v1/chat/completions", body, KEY).json()["usage"]["completion_tokens"] == 3


def test_a_request_gets_one_log_line_and_its_text_gets_none(server):
    body = {"prompt": "confidential", "max_tokens": 37, "ignore_eos": True}
    assert server.post("/v1/completions", {**body, "seed": "confidential"}, KEY).status == 400
    assert server.post("/v1/completions?note=confidential", body, KEY).status == 200
    server.wait_for_log(r"POST /v1/completions 200 .*generated_tokens=37 .*finished")
    assert server.log.count("generated_tokens=37") == 1
    assert "confidential" not in server.log
    assert "sesame" not in server.log


def test_metrics_count_under_the_names_of_vllm_and_tgi(server):
    expected = {
        "vllm:prompt_tokens_total": 6,
        "vllm:generation_tokens_total": 8,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:request_prompt_tokens_sum": 6,
        "vllm:request_generation_tokens_sum": 8,
        "vllm:num_requests_running": 0,
        "vllm:num_preemptions_total": 0,
        "tgi_request_count": 1,
        "tgi_request_success": 1,
        "tgi_request_failure": 0,
        "tgi_request_duration_count": 2,
        "tgi_request_generated_tokens_sum": 8,
        "tgi_request_max_new_tokens_sum": 4,
        "tgi_queue_size": 0,
    }
    before = server.scrape(KEY)
    server.post("/v1/completions", {**COMPLETION, "n": 2}, KEY)
    after = server.scrape(KEY)
    assert {name: after(name) - before(name) for name in expected} == expected
    assert {s.labels["model_name"] for s in after.samples if s.name.startswith("vllm:")} == {"tiny"}


def test_the_root_is_a_page_for_browsers_and_a_health_check_for_others(server):
    assert server.get("/", {"Accept": "*/*"}).body == b""
    page = server.get("/", {"Accept": "text/html,application/xhtml+xml"})
    assert "<title>halfbyte</title>" in page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]


def test_there_are_no_pages_that_load_from_a_cdn(server):
    assert [server.get(path, KEY).status for path in ("/docs", "/redoc")] == [404, 404]


def test_version(server):
    assert server.get("/version", KEY).json() == {"version": metadata.version("halfbyte")}
