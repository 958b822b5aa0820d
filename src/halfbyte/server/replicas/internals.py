"""What Ray has no setting for. Each replaces a function of Ray's, whose version is pinned."""

# mypy: allow-untyped-calls


def start_no_dashboard() -> None:
    """Even with the dashboard and usage reporting off, Ray starts the dashboard's process, which
    asks the metadata addresses of three clouds which of them it is in."""
    from ray._private.node import Node

    _replace(Node, "start_api_server", lambda *_, **__: None)


def keep_replica_on_loopback() -> None:
    """A replica's gRPC server binds every interface, even where the rest of Ray binds loopback."""
    import ray
    from ray._common.network_utils import build_address, is_localhost  # type: ignore[attr-defined]
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    if is_localhost(host := ray.util.get_node_ip_address()):
        _replace(
            replica,
            "add_port_to_grpc_server",
            lambda server, _: add_port_to_grpc_server(server, build_address(host, 0)),
        )


def send_new_requests_elsewhere() -> None:
    """From now on this replica declines requests, and Ray's router takes them to another."""
    from ray.serve._private.replica import Replica

    _replace(Replica, "_is_replica_quiescing", lambda *_: True)


def _replace(owner: object, name: str, function: object) -> None:
    getattr(owner, name)  # a Ray that has moved it must fail here, not run unguarded
    setattr(owner, name, function)
