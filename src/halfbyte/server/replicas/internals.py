"""Every use of Ray's private functions. Ray has no public option for any of them.

Its version is pinned, and for each function here some test fails when Ray changes what it uses.
"""

# mypy: allow-untyped-calls

import logging
from typing import Any

logger = logging.getLogger(__name__)


def start_no_dashboard() -> None:
    """Keeps `ray.init` from starting the dashboard's process.

    Even with the dashboard and usage reporting off, that process asks the metadata addresses of
    three clouds which of them it is in.
    """
    from ray._private.node import Node

    _replace(Node, "start_api_server", lambda *_, **__: None)


def log_rays_notices() -> None:
    """Makes each of Ray's notices, as of a worker's death, one record of our log and not a dump."""
    from ray._private import worker

    print_lines = vars(worker)["print_to_stdstream"]

    def log_or_print(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") != "raylet":  # a replica's own log
            print_lines(data, ignore_prefix)
        elif notice := "\n".join(data["lines"]).strip():
            logger.warning("Ray says: %s", notice.partition("\n")[0])

    _replace(worker, "print_to_stdstream", log_or_print)


def close_replica_port(*, is_ingress: bool) -> None:
    """Keeps this replica from opening a gRPC port on every interface, which would need no key.

    Only an ingress needs one, and only if the cluster has told its proxies to use gRPC. It then
    binds the node's own address, as the rest of Ray does.
    """
    import ray
    from ray.serve._private import constants, replica

    add_port = vars(replica)["add_port_to_grpc_server"]

    def add_port_if_needed(server: object, _: str) -> int | None:
        if not (is_ingress and constants.RAY_SERVE_PROXY_USE_GRPC):
            return None
        host = ray.util.get_node_ip_address()
        return int(add_port(server, f"[{host}]:0" if ":" in host else f"{host}:0"))

    _replace(replica, "add_port_to_grpc_server", add_port_if_needed)


def through_actor_calls(handle: Any) -> Any:
    """Returns a handle that never uses the replicas' gRPC ports, whatever the cluster's default."""
    return handle.options(_by_reference=True)


def running_replicas(handle: Any) -> list[Any]:
    """Returns the `RunningReplica`s that the handle's router knows of, without asking Ray."""
    router = handle._router._asyncio_router._request_router
    return list(router.curr_replicas.values()) if router else []


def scales_to_zero(handle: Any) -> bool:
    """Says whether the deployment may have no replica until a request comes."""
    autoscaling = handle._router._asyncio_router._metrics_manager.autoscaling_config
    return autoscaling is not None and autoscaling.min_replicas == 0


def serve_is_running() -> bool:
    return _serve_client() is not None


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
