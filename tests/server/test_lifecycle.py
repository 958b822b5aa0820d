"""Starting, draining and dying."""

import json
import shlex
import signal
import socket

import psutil
import pytest

from tests.support import corpus
from tests.support.server import (
    PATIENCE,
    error_in,
    is_gone,
    read_reply,
    refusal,
    start_server,
    wait_until,
)

SHORT = {"prompt": [5, 6, 7], "max_tokens": 40, "ignore_eos": True}
STOP_THE_ENGINE_AS_IT_STARTS = """
import os, signal, sys
if "halfbyte.server.engine_worker" in sys.orig_argv:
    os.kill(os.getpid(), signal.SIGSTOP)
"""
MAKE_THE_DOWNLOAD_ENDLESS = """
import sys, time
if "halfbyte.server.engine_worker" in sys.orig_argv:
    from halfbyte.runtime import startup
    startup.open_checkpoint = lambda _: print("Downloading", flush=True) or time.sleep(300)
"""
SHRINK_THE_SOCKETS_BUFFER = """
import socket, sys
if "serve" in sys.orig_argv:
    from halfbyte.server import lifecycle
    lifecycle._CLOSING_SECONDS = 0
    def create_server(*arguments, create=socket.create_server, **options):
        listener = create(*arguments, **options)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener
    socket.create_server = create_server
"""


def hold_two_requests(server):
    """Suspends the engine under a whole and a streamed request, so that neither can finish."""
    (engine,) = server.children()
    engine.suspend()
    held = [server.send("POST", "/v1/completions", {**SHORT, "stream": s}) for s in (False, True)]
    wait_until(lambda: server.metric("tgi_request_count") == 2, "both requests")
    return engine, *held


@pytest.fixture
def loading_server(tiny_checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STOP_THE_ENGINE_AS_IT_STARTS)
    with start_server(tiny_checkpoint, env={"PYTHONPATH": str(tmp_path)}, ready=False) as server:
        (engine,) = server.children()
        wait_until(lambda: engine.status() == psutil.STATUS_STOPPED, "the engine to stop")
        yield server, engine


def test_requests_get_503_until_the_model_is_loaded_and_no_process_outlives_the_server(
    loading_server,
):
    server, engine = loading_server
    for path in ("/health", "/ping", "/"):
        reply = server.get(path)
        assert (reply.status, reply.json()["error_type"]) == (503, "healthcheck")
    reply = server.post("/v1/completions", SHORT)
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert "loading" in error_in(reply)
    engine.resume()
    server.wait_until_ready()
    assert server.get("/health").status == 200
    server.process.kill()
    wait_until(lambda: is_gone(engine), "the engine to exit")
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_sigterm_while_loading_ends_both_processes(loading_server):
    server, engine = loading_server
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    assert is_gone(engine)
    assert "Traceback" not in server.log


def test_sigterm_lets_requests_finish_waits_for_slow_readers_and_takes_no_more(
    tiny_checkpoint, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(SHRINK_THE_SOCKETS_BUFFER)
    flags = ("--shutdown-timeout", PATIENCE)
    with start_server(tiny_checkpoint, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        slow = server.send("POST", "/tokenize", {"prompt": "a b " * 30_000})
        server.wait_for_log("POST /tokenize 200")
        engine, whole, streamed = hold_two_requests(server)
        server.process.terminate()
        engine.terminate()  # as systemd does
        wait_until(lambda: server.get("/health").status == 503, "the drain")
        assert "shutting down" in error_in(server.post("/v1/completions", SHORT))
        engine.resume()
        assert read_reply(whole).json()["usage"]["completion_tokens"] == 40
        assert read_reply(streamed).events()[-1]["choices"][0]["finish_reason"] == "length"
        assert {server.get("/health").status for _ in range(300)} == {503}
        assert len(read_reply(slow).json()["tokens"]) > 60_000
        assert server.process.wait(PATIENCE) == 0
        assert is_gone(engine)


@pytest.mark.slow
@pytest.mark.parametrize("cut_short_by", ["the timeout", "a second signal"])
def test_a_drain_that_is_cut_short_tells_its_clients(tiny_checkpoint, cut_short_by):
    timeout = 0.1 if cut_short_by == "the timeout" else 10 * PATIENCE
    with start_server(tiny_checkpoint, "--shutdown-timeout", timeout) as server:
        stalled = server.connect()
        stalled.request("POST", "/generate", b"{", {"Content-Length": "100"})
        _, whole, streamed = hold_two_requests(server)
        server.process.send_signal(signal.SIGINT)
        if cut_short_by == "a second signal":
            server.wait_for_log("Shutting down")
            server.process.send_signal(signal.SIGINT)
        for connection in (whole, streamed):
            assert "shut down" in error_in(read_reply(connection))
        if cut_short_by == "a second signal":
            stalled.close()
        assert server.process.wait(PATIENCE) == 0
        stalled.close()
        assert "Traceback" not in server.log


def test_the_engines_death_fails_requests_and_ends_the_server(tiny_checkpoint):
    with start_server(tiny_checkpoint) as server:
        engine, whole, streamed = hold_two_requests(server)
        engine.kill()
        reply = read_reply(whole)
        assert reply.status == 500
        assert "killed" in error_in(reply)
        assert "killed" in error_in(read_reply(streamed))
        assert server.process.wait(PATIENCE) == 1
        assert "killed" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_no_download_outlives_a_killed_server(tiny_checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(MAKE_THE_DOWNLOAD_ENDLESS)
    with start_server(tiny_checkpoint, env={"PYTHONPATH": str(tmp_path)}, ready=False) as server:
        server.wait_for_log("Downloading")
        (engine,) = server.children()
        server.process.kill()
        wait_until(lambda: is_gone(engine), "the engine to exit")


def test_a_port_in_use_is_one_sentence(tiny_checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: the port is already in use" in refusal(
            tiny_checkpoint, "--port", port
        )


def test_a_missing_model_is_one_sentence(tmp_path):
    assert str(tmp_path / "absent") in refusal(tmp_path / "absent", "--port", 0)


@pytest.mark.slow
def test_a_refusal_by_the_engine_is_one_sentence(tiny_checkpoint):
    assert "2,048" in refusal(tiny_checkpoint, "--port", 0, "--max-model-len", "1M")


@pytest.mark.slow
def test_a_tgi_command_line_starts_and_its_summary_has_a_curl_line_that_works(trained_checkpoint):
    flags = ["--model-id", trained_checkpoint, "--revision", "main", "--quantize", "gptq"]
    with start_server(*flags, env={"GPTQ_BITS": "4", "GPTQ_GROUPSIZE": "32"}) as server:
        assert "is ignored: the checkpoint" not in server.log
        for fact in (str(trained_checkpoint), "GPTQ 4-bit", "Device", "Context", server.url):
            assert fact in server.log
        curl = shlex.split(server.wait_for_log("curl .*")[0])
        reply = server.post(curl[1].removeprefix(server.url), json.loads(curl[-1]))
        assert reply.json()["choices"][0]["message"]["role"] == "assistant"


@pytest.mark.slow
def test_the_vllm_command_line_of_mistral_small_starts(copy_case):
    model = copy_case("mistral3-vision-w4a16").path
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 131_072
    (model / "config.json").write_text(json.dumps(config))
    flags = shlex.split(
        "M --tokenizer-mode mistral --trust-remote-code --max-model-len 92500 "
        "--served-model-name N --generation-config M --gpu-memory-utilization 0.95 "
        "--enable-prefix-caching --max-num-seqs 64 --enable-chunked-prefill"
    )
    with start_server(*(model if word == "M" else word for word in flags)) as server:
        (card,) = server.get("/v1/models").json()["data"]
        assert (card["id"], card["max_model_len"]) == ("N", 92_500)
        assert "image" in card["input_modalities"]
        server.wait_for_log("Images +yes")
        for flag in ("--tokenizer-mode", "--trust-remote-code", "--enable-chunked-prefill"):
            assert server.log.count(f"{flag} has no effect") == 1


@pytest.mark.slow
def test_flags_that_contradict_the_checkpoint_lose_with_a_warning():
    model = corpus.case("awq-gemm-g128").path
    env = {"GPTQ_BITS": "8", "GPTQ_GROUPSIZE": "32"}
    with start_server(model, "--quantize", "gptq", env=env) as server:
        for claim in ("--quantize gptq", "GPTQ_BITS=8", "GPTQ_GROUPSIZE=32"):
            assert f"WARNING {claim} is ignored: the checkpoint's weights are AWQ" in server.log
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post("/v1/chat/completions", {"messages": question, "temperature": 0})
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
