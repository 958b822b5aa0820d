"""The Ray Serve application: one deployment, whose replicas are whole servers."""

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
from halfbyte.server.replicas.replica import Replica
from halfbyte.server.replicas.shares import Resources, resources_per_replica, this_machine

DEPLOYMENT = "Model"  # config files name it to override its options

# Beyond the replica's own limit, so that an overload gets its 429 and health checks get through.
_SPARE_REQUESTS = 64


def build_application(
    launch: Launch, autoscaling: object = None, resources: Resources | None = None
) -> serve.Application:
    """Builds the deployment. Without `resources`, the most replicas share the cluster evenly."""
    config = launch.config
    most = config.replicas or 1
    scale: dict[str, Any] = {"num_replicas": most}
    if autoscaling is not None:
        scale = {"autoscaling_config": (checked := _autoscaling_config(autoscaling))}
        most = checked.max_replicas
    resources = resources or resources_per_replica(config.settings, most, nodes())
    deployment: Any = serve.deployment(
        serve.ingress()(Replica),
        name=DEPLOYMENT,
        ray_actor_options={"num_cpus": resources["CPU"], "num_gpus": resources["GPU"]},
        max_ongoing_requests=config.limits.max_concurrent_requests + _SPARE_REQUESTS,
        max_constructor_retry_count=3,  # a checkpoint that was refused will be refused again
        health_check_period_s=2,
        graceful_shutdown_timeout_s=config.shutdown_timeout,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"log_level": "ERROR", "enable_access_log": False},  # we write our own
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
