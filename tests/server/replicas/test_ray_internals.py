"""One test for each function of `internals.py`, which fails when Ray changes what that relies on.

No Ray is started. Where a failure says that a patch is no longer needed, delete the patch.
"""

import asyncio
import inspect
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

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
    ("node", "bound"), [("127.0.0.1", "127.0.0.1:0"), ("::1", "[::1]:0"), ("192.0.2.1", "[::]:0")]
)
def test_keep_replica_on_loopback(monkeypatch, node, bound):
    from ray.serve._private import replica

    call = 'add_port_to_grpc_server(self._server, "[::]:0")'
    assert call in inspect.getsource(replica.Replica._on_initialized)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: node)
    monkeypatch.delenv("RAY_USE_TLS", raising=False)
    internals.keep_replica_on_loopback()
    replica.add_port_to_grpc_server(server := Mock(), "[::]:0")
    server.add_insecure_port.assert_called_once_with(bound)


def test_send_new_requests_elsewhere():
    from ray.serve._private.replica import Replica

    replica = object.__new__(Replica)
    replica._quiescing, replica.get_num_ongoing_requests = False, lambda: 0
    request = SimpleNamespace(request_id="1", is_direct_ingress=False)

    async def answers():
        return [each async for each in replica.handle_request_with_rejection(request)]

    internals.send_new_requests_elsewhere()
    assert [answer.accepted for answer in asyncio.run(answers())] == [False]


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
