"""What is decided, or refused, before Ray is started."""

import socket

import pytest

import halfbyte
from halfbyte.cli.ray_app import read_args
from halfbyte.cli.serve import COMMAND, make_launch
from halfbyte.errors import SettingError
from halfbyte.options import Settings
from halfbyte.server import engine_worker
from halfbyte.server.channel import Start
from halfbyte.server.replicas import run, shares
from halfbyte.server.replicas.address import Address, check_proxy
from tests.support.server import refusal

GIB = 2**30


@pytest.mark.parametrize(
    ("options", "replicas", "nodes", "cpus", "gpus"),
    [
        ({}, 1, [(16, 0)], 16, 0),
        ({}, 3, [(16, 0)], 5, 0),
        ({}, 3, [(0, 0), (16, 0), (16, 0)], 8, 0),
        ({}, 4, [(2, 0)], 1, 0),
        ({"threads": 3}, 2, [(16, 0)], 3, 0),
        ({"tensor_parallel_size": 4}, 2, [(4, 0)], 4, 0),
        ({}, 2, [(4, 0), (64, 8)], 1, 1),
        ({"tensor_parallel_size": 4}, 2, [(64, 8)], 4, 4),
        ({"device": "cpu"}, 2, [(64, 8)], 32, 0),
        ({"device": "cuda", "tensor_parallel_size": 2}, 1, [(2, 0)], 2, 2),  # a node is to come
    ],
)
def test_what_a_replica_asks_for(options, replicas, nodes, cpus, gpus):
    nodes = [{"CPU": each[0], "GPU": each[1]} for each in nodes]
    assert shares.resources_per_replica(Settings("M", **options), replicas, nodes) == {
        "CPU": cpus,
        "GPU": gpus,
    }


@pytest.mark.parametrize(
    ("given", "device", "threads", "memory"),
    [
        ({"CPU": 8}, "cpu", 4, 16 * GIB),
        ({"CPU": 0.5}, "cpu", 1, GIB),
        ({"CPU": 8, "memory": 3 * GIB}, "cpu", 4, 3 * GIB),
        ({}, "cpu", 16, 64 * GIB),
        ({"CPU": 1, "GPU": 1}, "cuda", 1, None),
    ],
)
def test_what_a_replica_takes_of_16_cores_with_two_threads_each(
    monkeypatch, given, device, threads, memory
):
    monkeypatch.setattr(shares, "usable_cores", lambda: 16)
    settings, taken = shares.replica_settings(Settings("M"), given, {"CPU": 32, "memory": 64 * GIB})
    assert (settings.device, settings.threads, taken) == (device, threads, memory)


@pytest.mark.parametrize(("free", "usable"), [(40, 8), (20, 8), (5, 4)])
def test_an_engines_memory_does_not_depend_on_who_loaded_first(monkeypatch, free, usable):
    monkeypatch.setattr(engine_worker, "free_memory", lambda: free * GIB)
    start = Start(Settings("M", memory_utilization=0.8), 0, memory_share=10 * GIB)
    assert engine_worker._within_share(start).memory_utilization * free == pytest.approx(usable)


def test_more_replicas_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(shares, "usable_gpus", lambda: 2)
    with pytest.raises(SettingError, match="2 replicas need 4 GPUs, and 2 can be used"):
        run._divide_this_machine(Settings("M", tensor_parallel_size=2), 2)


def test_the_builders_arguments_mean_what_flags_mean():
    args = {
        "model": "org/m",
        "replicas": 2,
        "max_model_len": "8K",
        "gpu-memory-utilization": 0.5,
        "served_model_name": ["a", "b"],
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 2},
        "adapter": None,
    }
    flags = (
        "org/m --replicas 2 --max-model-len 8192 --gpu-memory-utilization 0.5 --api-key k "
        "--served-model-name a b --no-enable-prefix-caching --limit-mm-per-prompt 2"
    )
    environment = {"API_KEY": "k", "PORT": "tcp://10.0.0.1:80"}
    launch = make_launch(read_args(args, environment), environment)
    assert launch.config == make_launch(COMMAND.read(flags.split()), {}).config


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "No model is given; put model in"),
        ({"max_modle_len": 5}, "did you mean max_model_len"),
        ({"replicas": 0}, "replicas in the application's args cannot be '0'"),
        ({"port": 80}, "set http_options.port"),
        ({"ssl_certfile": "a.pem"}, "--ssl-certfile cannot be used on a Ray cluster"),
        ({"revision": 1.10}, "revision .* quote it"),
        ({"api_key": [123]}, "api_key .* quote it"),
        ({"api_key": None}, "needs a value"),
        ({"api_key": []}, "needs a value"),
        ({"replicas": 2, "autoscaling_config": {}}, "keep one"),
    ],
)
def test_a_mistake_in_the_builders_arguments_is_named(args, message):
    with pytest.raises(ValueError, match=message):
        halfbyte.ray_app({"model": "M", **args})


@pytest.mark.parametrize(
    ("asked", "host", "has_key", "refusal"),
    [
        (Address(), "127.0.0.1", False, None),
        (Address(), "::1", False, None),
        (Address(), "0.0.0.0", True, None),
        (Address("0.0.0.0", 8000), "0.0.0.0", False, None),
        (Address("localhost", 0), "127.0.0.1", False, None),
        (Address(), "0.0.0.0", False, "where anyone could use the model"),
        (Address(), "::", False, "where anyone could use the model"),
        (Address(), "192.0.2.1", False, "where anyone could use the model"),
        (Address("127.0.0.1"), "0.0.0.0", True, "not on 127.0.0.1"),
        (Address("192.0.2.1"), "0.0.0.0", True, "not on 192.0.2.1"),
        (Address("0.0.0.0"), "127.0.0.1", True, "not on 0.0.0.0"),
        (Address(port=9000), "127.0.0.1", True, "not on port 9000"),
        (Address(), None, True, "no HTTP proxy"),
    ],
)
def test_rays_proxy_must_listen_where_the_user_asked(asked, host, has_key, refusal):
    if refusal:
        with pytest.raises(SettingError, match=refusal):
            check_proxy(asked, host, 8000, has_key)
    else:
        assert check_proxy(asked, host, 8000, has_key) == host


def test_the_builder_takes_no_host_from_the_environment():
    assert "host" not in read_args({"model": "M"}, {"HOSTNAME": "0.0.0.0", "MODEL_ID": "M"})


def test_without_ray_one_sentence_says_how_to_install_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    assert '".[ray]"' in refusal("M", "--replicas", 2, env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.slow
def test_a_missing_model_is_one_sentence(tmp_path):
    assert str(tmp_path / "absent") in refusal(tmp_path / "absent", "--replicas", 1, "--port", 0)


def test_a_taken_port_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert "already in use" in refusal("M", "--replicas", 1, "--port", port)


def test_a_numbered_gpu_is_refused():
    assert "Ray gives each" in refusal("M", "--replicas", 1, "--port", 0, "--device", "cuda:1")
