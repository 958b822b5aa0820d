"""The Ray Serve application: replicas that are whole servers, and an ingress in front of them."""

# mypy: allow-untyped-calls

import json
from collections.abc import Sequence
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.config import AutoscalingConfig

from halfbyte.errors import SettingError
from halfbyte.server.launch import Launch
from halfbyte.server.replicas.address import Address
from halfbyte.server.replicas.ingress import Ingress
from halfbyte.server.replicas.replica import Replica
from halfbyte.server.replicas.router import BalancedRouter
from halfbyte.server.replicas.shares import Resources, resources_per_replica, this_machine

_MODEL, _INGRESS = "Model", "Ingress"  # config files name deployments to override their options

# Beyond the replica's own limit, so that an overload gets its 429 and metrics get through.
_SPARE_REQUESTS = 64
_INGRESS_REQUESTS = 2**20  # the replicas' limits are the ones that count
_QUIET = {"log_level": "ERROR", "enable_access_log": False}  # we write our own log


def build_application(launch: Launch, asked: Address, autoscaling: object) -> serve.Application:
    """Builds the whole application, for `serve run` and config files."""
    return behind_ingress(build_replicas(launch, autoscaling), launch, asked)


def behind_ingress(
    replicas: serve.Application, launch: Launch, asked: Address
) -> serve.Application:
    """Adds the deployment to which Ray's proxy sends requests, since it shows no router a body."""
    deployment: Any = serve.deployment(
        serve.ingress()(Ingress),
        name=_INGRESS,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_INGRESS_REQUESTS,
        max_constructor_retry_count=3,
        graceful_shutdown_timeout_s=launch.config.shutdown_timeout,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config=_QUIET,
    )
    application: serve.Application = deployment.bind(launch, asked, replicas)
    return application


def build_replicas(
    launch: Launch, autoscaling: object = None, resources: Resources | None = None
) -> serve.Application:
    """Builds their deployment. Without `resources`, the most replicas share the cluster evenly."""
    config = launch.config
    most = config.replicas or 1
    scale: dict[str, Any] = {"num_replicas": most}
    if autoscaling is not None:
        scale = {"autoscaling_config": (checked := _autoscaling_config(autoscaling))}
        most = checked.max_replicas
    resources = resources or resources_per_replica(config.settings, most, nodes())
    deployment: Any = serve.deployment(
        Replica,
        name=_MODEL,
        ray_actor_options={"num_cpus": resources["CPU"], "num_gpus": resources["GPU"]},
        max_ongoing_requests=config.limits.max_concurrent_requests + _SPARE_REQUESTS,
        max_constructor_retry_count=3,  # a checkpoint that was refused will be refused again
        health_check_period_s=1,
        health_check_timeout_s=8,  # three failures in a row replace a replica
        request_router_config={
            "request_router_class": BalancedRouter,
            "request_routing_stats_period_s": 1,
        },
        graceful_shutdown_timeout_s=config.shutdown_timeout,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config=_QUIET,
        **scale,
    )
    application: serve.Application = deployment.bind(launch)
    return application


def nodes() -> Sequence[Resources]:
    if not ray.is_initialized():  # `serve run` builds before it connects
        return [this_machine()]
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _autoscaling_config(given: object) -> AutoscalingConfig:
    try:
        values: Any = json.loads(given) if isinstance(given, str) else given
        config = AutoscalingConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(["autoscaling_config", *map(str, first["loc"])])
        raise SettingError(f"{name} is wrong: {first['msg'].rstrip('.')}.") from None
    except ValueError:
        raise SettingError('autoscaling_config must be like {"max_replicas": 4}.') from None
    if unknown := set(values) - set(AutoscalingConfig.model_fields):  # Ray would ignore them
        raise SettingError(f"Ray's autoscaling_config has no {min(unknown)!r}; check its spelling.")
    return config
