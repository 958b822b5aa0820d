"""`halfbyte.ray_app`: `serve`'s options as the arguments of a Ray Serve application."""

import json
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from halfbyte.cli import serve_values as read
from halfbyte.cli.serve_flags import FLAGS, Honoured
from halfbyte.cli.serve_sources import from_environment, from_mapping, look_up
from halfbyte.cli.serve_translate import Translation, settle
from halfbyte.errors import SettingError
from halfbyte.server.replicas.launch import require_ray

if TYPE_CHECKING:
    from ray.serve import Application

logger = logging.getLogger(__name__)

_WHERE = "the application's args"
_NOT_OURS = {
    FLAGS["--host"]: "Ray's proxy does the listening; set http_options.host",
    FLAGS["--port"]: "Ray's proxy does the listening; set http_options.port",
    FLAGS["--ray-address"]: "the application runs where it is deployed; use `serve run --address`",
    FLAGS["--config"]: "put that file's lines in the args themselves",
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
    translation = translate_args(options, os.environ)
    if autoscaling is not None and translation.config.replicas is not None:
        raise SettingError(f"Both replicas and autoscaling_config are in {_WHERE}; keep one.")
    for note in translation.notes:
        logger.warning("%s", note)  # whoever builds this shows nothing less
    require_ray()
    from halfbyte.server.replicas.application import build_application

    return build_application(translation.launch(), autoscaling)


def translate_args(args: Mapping[str, Any], environment: Mapping[str, str]) -> Translation:
    entries = {str(name): _as_text(str(name), value) for name, value in args.items()}
    variables = [each for each in from_environment(environment) if each.flag not in _NOT_OURS]
    given = list(from_mapping(entries, _WHERE))
    if not any(each.flag is FLAGS["--model"] for each in (*variables, *given)):
        raise SettingError(f"No model is given; put model in {_WHERE}, with a hub id or a path.")
    return settle(variables, given, environment)


def _as_text(name: str, value: Any) -> Any:
    """Ray has already given YAML's values their types."""
    spelling = f"{name} in {_WHERE}"
    flag, _ = look_up(f"--{name.lstrip('-')}", spelling)
    if flag in _NOT_OURS:
        raise SettingError(f"{spelling} is not supported: {_NOT_OURS[flag]}.")
    if isinstance(value, list | tuple):
        return [_as_text(name, item) for item in value]
    if isinstance(value, int | float) and isinstance(flag, Honoured) and flag.reader is read.text:
        raise SettingError(f"{spelling} must be text, since YAML reads 1.10 as 1.1; quote it.")
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    return "" if value is None else str(value)
