"""Every use of Ray's private functions. Ray has no public option for any of them.

Its version is pinned, and each function here has a test that fails when Ray changes what it uses.
"""

# mypy: allow-untyped-calls

from typing import Any


def start_no_dashboard() -> None:
    """Keeps `ray.init` from starting the dashboard's process.

    Even with the dashboard and usage reporting off, that process asks the metadata addresses of
    three clouds which of them it is in.
    """
    from ray._private.node import Node

    _replace(Node, "start_api_server", lambda *_, **__: None)


def keep_replica_on_loopback() -> None:
    """Makes this replica's gRPC server bind loopback if the rest of Ray does, not every address."""
    import ray
    from ray.serve._private import replica

    host, add_port = ray.util.get_node_ip_address(), vars(replica)["add_port_to_grpc_server"]
    if host in ("localhost", "127.0.0.1", "::1"):
        address = "[::1]:0" if host == "::1" else f"{host}:0"
        _replace(replica, "add_port_to_grpc_server", lambda server, _: add_port(server, address))


def send_new_requests_elsewhere() -> None:
    """Makes this replica decline requests from now on, so Ray's router takes them to another."""
    from ray.serve._private.replica import Replica

    _replace(Replica, "_is_replica_quiescing", lambda *_: True)


def application_at(route: str) -> str | None:
    """Returns the name of the application that has this route. `serve.status` shows no routes."""
    client = _serve_client()
    applications = client.get_serve_details()["applications"] if client else {}
    return {each.get("route_prefix"): name for name, each in applications.items()}.get(route)


def proxy_address() -> tuple[str | None, int]:
    """Returns where the running Ray Serve listens. The host is None if it has no proxy."""
    options = _serve_client().http_config
    return options.host, options.port


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)


def _replace(owner: object, name: str, function: object) -> None:
    getattr(owner, name)  # a Ray that has moved it must fail here, not run unguarded
    setattr(owner, name, function)
