"""A cluster that somebody else started: `serve run`, a config file, and --ray-address."""

import contextlib
import json
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

import halfbyte
from tests.support.server import (
    PATIENCE,
    Server,
    environment,
    error_in,
    is_gone,
    read_reply,
    refusal,
    start_server,
    wait_until,
)

pytestmark = pytest.mark.slow

SERVE = Path(sys.executable).with_name("serve")
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}
HOLD_A_CLUSTER = """
import contextlib, sys
from halfbyte.server.replicas.local_ray import LocalRay, prepare_environment
prepare_environment()
with contextlib.closing(LocalRay()) as local:
    local.start({"CPU": 3, "GPU": 0, "memory": 3 * 2**30}, log_to_driver=False)
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
    local.stop()
"""


@dataclass
class Cluster:
    process: psutil.Process
    address: str
    env: dict
    proxy: Server

    def serve_run(self, *arguments):
        command = [SERVE, "run", "--address", self.address, "--non-blocking", *arguments]
        subprocess.run(command, env=environment(self.env), timeout=2 * PATIENCE, check=True)

    def routes(self):
        return self.proxy.get("/-/routes").json()

    def engines(self):
        processes = [each for each in self.process.children(recursive=True) if not is_gone(each)]
        return [each for each in processes if "halfbyte.server.engine_worker" in each.cmdline()]


def documented_config():
    manual = (Path(__file__).parents[3] / "docs/replicas.md").read_text()
    return yaml.safe_load(re.findall("```yaml\n(.*?)```", manual, re.DOTALL)[0])


@pytest.fixture(scope="module")
def cluster(tiny_checkpoint, tmp_path_factory):
    """It runs the manual's config file under /other, on one of its three CPUs."""
    env = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = documented_config()
    assert config["http_options"] == {"host": "127.0.0.1"}
    config["http_options"]["port"] = port
    (application,) = config["applications"]
    application |= {"name": "other", "route_prefix": "/other"}
    application["args"] |= {"model": str(tiny_checkpoint), "threads": 1, "max_model_len": 64}
    application["args"]["api_key"] = "sesame"
    path = tmp_path_factory.mktemp("config") / "serve.yaml"
    path.write_text(yaml.safe_dump(config))
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_A_CLUSTER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment(env),
    ) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        running = Cluster(psutil.Process(head.pid), address, env, Server(head, path, port))
        running.serve_run(path)
        wait_until(lambda: running.proxy.get("/other/health").status == 200, "the application")
        yield running


def test_a_config_file_serves_under_its_route_prefix(cluster):
    proxy, key = cluster.proxy, {"Authorization": "Bearer sesame"}
    assert proxy.get("/other/v1/models", key).json()["data"][0]["max_model_len"] == 64
    assert proxy.post("/other/v1/completions", SHORT, key).json()["usage"]["total_tokens"] == 7
    assert "API key" in error_in(proxy.post("/other/v1/completions", SHORT))
    assert "<title>" in proxy.get("/other/", {"Accept": "text/html"}).text
    assert len(proxy.get("/other/info", key).headers.get_all("x-request-id")) == 1


def test_no_replica_has_a_port_of_its_own(cluster):
    processes = [each for each in cluster.process.children(recursive=True) if not is_gone(each)]
    replicas = [each for each in processes if "ServeReplica" in each.cmdline()[0]]
    assert len(replicas) == 2  # the ingress and the model
    for replica in replicas:
        ports = [each for each in replica.net_connections() if each.status == psutil.CONN_LISTEN]
        assert [port.laddr.ip.removeprefix("::ffff:") for port in ports] == ["127.0.0.1"]  # Ray's


def test_the_proxys_address_never_stands_in_for_the_one_asked_for(cluster, tiny_checkpoint):
    flags = ["--ray-address", cluster.address, "--host", "127.0.0.2"]
    assert "not on 127.0.0.2" in refusal(tiny_checkpoint, *flags, env=cluster.env)
    assert cluster.routes() == {"/other": "other"}


def test_the_command_comes_and_goes_beside_another_application(cluster, tiny_checkpoint):
    (theirs,) = cluster.engines()
    flags = ["--replicas", 1, "--ray-address", cluster.address, "--shutdown-timeout", 10 * PATIENCE]
    with start_server(tiny_checkpoint, *flags, env=cluster.env) as server:
        assert server.port == cluster.proxy.port
        assert server.post("/v1/completions", SHORT).json()["usage"]["total_tokens"] == 7
        (ours,) = set(cluster.engines()) - {theirs}
        ours.suspend()
        connection = server.send("POST", "/v1/completions", SHORT)
        wait_until(lambda: server.metric("tgi_request_count") == 2, "the request")
        server.process.send_signal(signal.SIGINT)
        server.wait_for_log("Shutting down")
        server.process.send_signal(signal.SIGINT)
        assert "shut down" in error_in(read_reply(connection))
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
    assert cluster.engines() == [theirs]
    assert cluster.routes() == {"/other": "other"}
    assert cluster.proxy.get("/other/health").status == 200


def test_a_replicas_refusal_is_one_sentence(cluster, tiny_checkpoint):
    flags = ["--ray-address", cluster.address, "--max-model-len", "1M"]
    sentence = refusal(tiny_checkpoint, *flags, env=cluster.env)
    assert re.fullmatch("Error: --max-model-len is .* 2,048 tokens.* leave it unset.", sentence)
    assert cluster.routes() == {"/other": "other"}


def test_an_address_where_nothing_listens_is_one_sentence(tiny_checkpoint):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"Cannot join the Ray cluster at {address}" in refusal("M", "--ray-address", address)


def test_serve_run_autoscales_and_its_route_is_never_taken(cluster, tiny_checkpoint):
    scaling = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    arguments = [
        f"model={tiny_checkpoint}",
        "threads=1",
        f"autoscaling_config={json.dumps(scaling)}",
    ]
    cluster.serve_run("halfbyte:ray_app", *arguments)
    assert len(cluster.engines()) == 1
    assert cluster.proxy.post("/v1/completions", SHORT).json()["usage"]["total_tokens"] == 7
    assert len(cluster.engines()) == 2

    sentence = refusal(tiny_checkpoint, "--ray-address", cluster.address, env=cluster.env)
    assert "'default' has the route /" in sentence
    assert cluster.routes() == {"/": "default", "/other": "other"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_replica": 3}, "has no 'max_replica'"),
        ({"min_replicas": -1}, "autoscaling_config.min_replicas is wrong"),
        ("three", "must be like"),
    ],
)
def test_a_mistake_in_the_autoscaling_config_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        halfbyte.ray_app({"model": "M", "autoscaling_config": config})


@pytest.mark.exhaustive
def test_with_no_replica_ready_requests_get_503(cluster):
    for engine in cluster.engines():
        engine.parent().kill()
    wait_until(lambda: cluster.proxy.get("/other/health").status == 503, "the health check")
    reply = cluster.proxy.post("/other/v1/completions", SHORT, {"Authorization": "Bearer sesame"})
    assert (reply.status, error_in(reply)) == (503, "No replica is ready; try again shortly.")
    wait_until(lambda: cluster.proxy.get("/other/health").status == 200, "a new replica")


def test_no_server_outlives_the_process_that_started_ray(cluster):
    processes = [each for each in cluster.process.children(recursive=True) if not is_gone(each)]
    agents = [each for each in processes if "Agent" in each.cmdline()[0]]  # they take a minute
    folder = cluster.process.children()[0].cwd()
    assert cluster.engines()
    cluster.process.kill()
    wait_until(lambda: all(map(is_gone, {*processes} - {*agents})), "Ray and the engines to exit")
    for agent in agents:
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()
    assert Path(folder).name.startswith("halfbyte-")
    shutil.rmtree(folder)
