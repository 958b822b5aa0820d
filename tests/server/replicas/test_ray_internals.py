"""Tests that fail when Ray changes what `internals.py` relies on, unless every request needs it.

No Ray is started. Where a failure says that a patch is no longer needed, delete the patch.
"""

import inspect
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock, Mock, create_autospec

import pytest

from halfbyte.server.replicas import internals

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(autouse=True)
def patches_are_undone(monkeypatch):
    monkeypatch.setattr(internals, "_replace", monkeypatch.setattr)


@pytest.fixture
def client(monkeypatch):
    """Stands in for Ray Serve's client. Asking for the real one would start a Ray."""
    from ray.serve import context
    from ray.serve._private.client import ServeControllerClient

    fake = Mock(spec=ServeControllerClient)
    getter = create_autospec(context._get_global_client, return_value=fake)
    monkeypatch.setattr(context, "_get_global_client", getter)
    return fake


def ray_source(path):
    return (Path(find_spec("ray").origin).parent / path).read_text()


def test_start_no_dashboard():
    from ray._private.node import Node

    head = ray_source("dashboard/modules/usage_stats/usage_stats_head.py")
    before_the_switch = head.partition("async def run(")[2].partition("usage_stats_enabled")[0]
    assert "get_cluster_config_to_report" in before_the_switch, "the patch may be needless now"
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    assert "services.start_api_server(" in inspect.getsource(Node.start_api_server)
    assert ray_source("_private/node.py").count("services.start_api_server(") == 1
    internals.start_no_dashboard()
    assert Node.start_api_server(None, include_dashboard=False) is None


@pytest.mark.parametrize(
    ("is_ingress", "proxies_use_grpc", "node", "bound"),
    [
        (False, True, "192.0.2.1", []),
        (True, False, "192.0.2.1", []),
        (True, True, "192.0.2.1", ["192.0.2.1:0"]),
        (True, True, "::1", ["[::1]:0"]),
    ],
)
def test_close_replica_port(monkeypatch, is_ingress, proxies_use_grpc, node, bound):
    from ray.serve._private import constants, replica

    call = 'add_port_to_grpc_server(self._server, "[::]:0")'
    assert call in inspect.getsource(replica.Replica._on_initialized)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: node)
    monkeypatch.setattr(constants, "RAY_SERVE_PROXY_USE_GRPC", proxies_use_grpc)
    monkeypatch.delenv("RAY_USE_TLS", raising=False)
    internals.close_replica_port(is_ingress=is_ingress)
    replica.add_port_to_grpc_server(server := MagicMock(), "[::]:0")
    assert [each.args[0] for each in server.add_insecure_port.call_args_list] == bound


def test_log_rays_notices(caplog, capsys):
    from ray._private import worker

    assert '"pid": "raylet"' in inspect.getsource(worker.listen_error_messages)
    assert "print_to_stdstream(" in inspect.getsource(worker.listen_error_messages)
    internals.log_rays_notices()
    for pid in ("raylet", 7):
        lines = {"lines": ["It died.\nA dump"], "pid": pid, "is_err": True}
        worker.print_to_stdstream(lines, ignore_prefix=True)
    assert caplog.messages == ["Ray says: It died."]
    assert capsys.readouterr().err == "It died.\nA dump\n"


def test_application_at(client):
    from ray.serve.schema import ApplicationDetails, ApplicationStatusOverview, ServeInstanceDetails

    assert "route_prefix" not in ApplicationStatusOverview.__annotations__, "serve.status() will do"
    assert "applications" in ServeInstanceDetails.model_fields
    assert "route_prefix" in ApplicationDetails.model_fields
    client.get_serve_details.return_value = {"applications": {"a": {"route_prefix": "/"}, "b": {}}}
    assert (internals.application_at("/"), internals.application_at("/b")) == ("a", None)


def test_proxy_address(client):
    from ray.serve._private.client import ServeControllerClient
    from ray.serve.config import HTTPOptions

    assert isinstance(ServeControllerClient.http_config, property)
    client.http_config = HTTPOptions(host="127.0.0.1", port=1)
    assert internals.proxy_address() == ("127.0.0.1", 1)
