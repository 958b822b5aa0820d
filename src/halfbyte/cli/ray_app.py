"""`halfbyte.ray_app`: `serve`'s options as the arguments of a Ray Serve application."""

import json
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from halfbyte.cli.compat import tgi
from halfbyte.cli.flags import Values
from halfbyte.cli.serve import COMMAND, make_launch
from halfbyte.errors import SettingError
from halfbyte.option_types import trimmed
from halfbyte.server.launch import require_ray
from halfbyte.server.replicas.address import Address, refuse_proxy_settings

if TYPE_CHECKING:
    from ray.serve import Application

logger = logging.getLogger(__name__)

_WHERE = "the application's args"
_NOT_OURS = {
    "port": "Ray's proxy does the listening; set http_options.port",
    "ray_address": "the application runs where it is deployed; use `serve run --address`",
    "config": "put that file's lines in the args themselves",
}


def ray_app(args: Mapping[str, Any]) -> "Application":
    """Builds a Ray Serve application with the routes of `halfbyte serve`.

        serve run halfbyte:ray_app model=MODEL replicas=2

    Args:
        args: The options of `halfbyte serve` without their dashes, and, in place of `replicas`,
            Ray's own `autoscaling_config`. What they leave unsaid is read from the environment.

    Raises:
        ValueError: An argument is unknown or wrong, or Ray is not installed.
    """
    options = dict(args)
    autoscaling = options.pop("autoscaling_config", None)
    values = read_args(options, os.environ)
    launch = make_launch(values, os.environ)
    if autoscaling is not None and launch.config.replicas is not None:
        raise SettingError(f"Both replicas and autoscaling_config are in {_WHERE}; keep one.")
    refuse_proxy_settings(launch.config)
    for note in values.notes:
        logger.warning("%s", note)  # whoever builds this shows nothing less
    require_ray()
    from halfbyte.server.replicas.application import build_application

    return build_application(launch, Address(values.get("host")), autoscaling)


def read_args(args: Mapping[str, Any], environment: Mapping[str, str]) -> Values:
    entries = {str(name): _as_text(str(name), value) for name, value in args.items()}
    variables = COMMAND.from_environment(tgi.meant_for_us(environment))
    ours = [use for use in variables if use.key not in (*_NOT_OURS, "host")]
    values = Values([*ours, *COMMAND.from_mapping(entries, _WHERE)])
    if "model" not in values:
        raise SettingError(f"No model is given; put model in {_WHERE}, with a hub id or a path.")
    return values


def _as_text(name: str, value: Any) -> Any:
    """Returns the value as a config file would hold it. Ray has given YAML's values their types."""
    spelling = f"{name} in {_WHERE}"
    use = COMMAND.look_up(name, spelling)
    if use.key in _NOT_OURS:
        raise SettingError(f"{spelling} is not supported: {_NOT_OURS[use.key]}.")
    if isinstance(value, list | tuple):
        return [_as_text(name, item) for item in value]
    if isinstance(value, int | float) and (use.type.parse is trimmed or use.type.secret):
        raise SettingError(f"{spelling} must be text, since YAML reads 1.10 as 1.1; quote it.")
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    return "" if value is None else str(value)
