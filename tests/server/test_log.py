"""An operator can follow a request through the log, which holds none of a user's text."""

import json
import re
import socket

import psutil
import pytest

from halfbyte.api.openai.bodies import ChatBody
from halfbyte.api.tgi import Parameters
from tests.support.server import read_reply, start_server, wait_until

SECRET = "Zanzibar is the password"


def line_for(server, reply):
    return server.wait_for_log(rf".* id={reply.headers['x-request-id']}\b.*")[0]


def chat_with(**fields):
    return {"messages": [{"role": "user", "content": SECRET}], **fields}


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/completions", {"prompt": SECRET * 200}, "too long"),
        ("/v1/completions", {"prompt": SECRET, "temperature": SECRET}, "temperature should be"),
        ("/v1/completions", {"prompt": "a", "model": SECRET}, "model"),
        ("/v1/completions", {"prompt": "a", "model": f'it\'s "{SECRET}"\n'}, "model"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"Zanzibar": "x"}}, "logit_bias"),
        ("/v1/completions", {"prompt": "a", "guided_regex": f"{SECRET}("}, "cannot be enforced"),
        ("/v1/completions", b'{"prompt": ' + SECRET.encode(), "not valid JSON"),
        ("/v1/chat/completions", {"messages": [{"role": SECRET, "content": "a"}]}, "role"),
        ("/v1/chat/completions", chat_with(tool_choice=SECRET), "tool_choice"),
        ("/generate_stream", {"inputs": SECRET, "parameters": {"top_p": 7}}, "top_p"),
        ("/nowhere", {}, "Not Found"),
    ],
)
def test_a_refusal_is_logged_with_its_id_and_reason_but_not_its_text(api, path, body, reason):
    line = line_for(api, api.post(path, body))
    assert reason in re.fullmatch(r'.* reason="([^"]*)"', line)[1]
    assert not re.search("Zanzibar|password", line)


@pytest.mark.parametrize(
    ("path", "kind", "body"),
    [("/v1/chat/completions", ChatBody, chat_with()), ("/generate", Parameters, {"inputs": "a"})],
)
def test_no_field_carries_its_text_into_the_log(api, path, kind, body):
    text = f'{SECRET}\' or "{SECRET}" ('
    tool = {"type": "function", "function": {"name": "Zanzibar", "parameters": {"$ref": "#"}}}
    image = {"type": "image_url", "image_url": {"url": "https://Zanzibar.invalid/password"}}
    message = {"role": "user", "content": [image], text: text}
    connection = api.connect()
    for name in kind.model_fields:
        for value in (text, {text: text, "type": text}, [text, tool], [tool, tool], [message]):
            fields = {"max_tokens": 1, name: value}
            fields = {"parameters": fields} if kind is Parameters else fields
            api.send("POST", path, body | fields, on=connection).getresponse().read()
    line_for(api, read_reply(api.send("GET", "/info", on=connection)))
    assert not re.search("(?i)Zanzibar|password", api.log)


def test_a_plain_request_id_is_echoed_and_any_other_replaced(api):
    reply = api.get("/v1/models", {"X-Request-Id": "trace-7_a.b"})
    assert reply.headers.get_all("x-request-id") == ["trace-7_a.b"]
    assert "GET /v1/models 200" in line_for(api, reply)
    for given in ("two words", "<b>", "a" * 129, "é", ""):
        reply = api.get("/v1/models", {"X-Request-Id": given})
        assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


def test_a_client_cannot_choose_its_address_in_the_log(api):
    for claim in ("192.0.2.7", "admin logged in"):
        reply = api.get("/v1/models", {"X-Forwarded-For": claim})
        assert " INFO 127.0.0.1 GET " in line_for(api, reply)


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    """Logs JSON, stands behind a proxy, and can raise its limit on files only from 100 to 200."""
    flags = ["--log-format", "json", "--forwarded-allow-ips", "127.0.0.1", "--swap-space", 1]
    with start_server(tiny_checkpoint, *flags, ulimit="-n 200 && ulimit -Sn 100") as running:
        yield running


def test_every_line_of_a_json_log_is_an_object(server):
    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
    reply = server.post("/v1/completions", body, {"X-Forwarded-For": "forged, 192.0.2.7"})
    record = json.loads(line_for(server, reply))
    expected = {"level": "INFO", "client": "192.0.2.7", "status": 200, "generated_tokens": 3}
    assert {name: record[name] for name in expected} == expected
    assert record["request_id"] == reply.headers["x-request-id"]
    for claim, logged in ("forged", "-"), ("fe80::1%forged", "fe80::1"):
        reply = server.get("/v1/models", {"X-Forwarded-For": claim})
        assert json.loads(line_for(server, reply))["client"] == logged
    assert all(json.loads(line)["message"] for line in server.log.splitlines())


def test_more_idle_connections_than_files_cost_only_the_oldest_of_them(server):
    assert server.metric("process_max_fds") == 200
    (engine,) = psutil.Process(server.process.pid).children()
    engine.suspend()
    requests = server.metric("tgi_request_count")
    waiting = server.send("POST", "/v1/completions", {"prompt": [5], "max_tokens": 1})
    wait_until(lambda: server.metric("tgi_request_count") > requests, "the request")
    lines = server.log.count("\n")
    idle = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(400)]
    try:
        assert server.get("/health").status == 200
        engine.resume()
        assert read_reply(waiting).status == 200
        assert idle[0].recv(1) == b""
    finally:
        for connection in idle:
            connection.close()
    assert server.log.count("\n") - lines < 10


def test_an_error_is_not_logged_in_a_loop(server):
    for _ in range(30):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
            assert b"400" in connection.recv(100)
    assert 0 < server.log.count("Invalid HTTP request") <= 10
