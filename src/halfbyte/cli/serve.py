"""`halfbyte serve`: a model behind HTTP."""

import logging
import os
from collections.abc import Mapping, Sequence

from halfbyte import options
from halfbyte.cli.command import Command
from halfbyte.cli.compat import quantization, tgi, vllm
from halfbyte.cli.flags import Values
from halfbyte.errors import SettingError
from halfbyte.images.policy import MediaPolicy
from halfbyte.option_types import log_level, options_of
from halfbyte.options import Limits, ServerConfig, Settings
from halfbyte.server.launch import Launch

logger = logging.getLogger(__name__)

_SERVER, _LIMITS = options_of(ServerConfig), options_of(Limits)
_MOST_USED = (
    *("host", "port", "api_keys", "served_names", "quantize", "adapter"),
    *("max_model_len", "tensor_parallel_size", "memory_utilization", "config"),
)

COMMAND = Command(
    synopsis="halfbyte serve MODEL",
    description="""Serves a model over HTTP, with OpenAI's and TGI's APIs and a chat page.

  halfbyte serve HuggingFaceTB/SmolLM2-360M-Instruct --quantize int4

Names in capitals are environment variables. Other flags of `vllm serve` and of TGI's launcher
are accepted if they are harmless, and refused if not.""",
    sections={
        "Model and engine": options.SETTINGS,
        "Server": _SERVER | options.SERVER_PROCESS,
        "Images": options.MEDIA,
        "Limits": _LIMITS,
    },
    most_used=_MOST_USED,
    compat=(*tgi.FLAGS, *vllm.FLAGS),
)


def serve(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments, tgi.meant_for_us(os.environ))
    launch = make_launch(values, os.environ)
    launch.prepare_process()
    for note in values.notes:
        logger.info("%s", note)
    if launch.config.replicas is None:
        from halfbyte.server.run import run_server

        run_server(launch)
    else:
        from halfbyte.server.replicas.run import run_replicas

        run_replicas(launch)
    return 0


def make_launch(values: Values, environment: Mapping[str, str]) -> Launch:
    """Checks the options against each other, and adds notes to `values`."""
    uses = [values.given[name] for name in values]
    if names := [use.spelling for use in uses if use.source == "environment"]:
        values.notes.append(f"Taken from the environment: {', '.join(names)}.")
    longest_input, total = values.get("max_input_tokens"), values.get("max_model_len")
    if longest_input and total and longest_input >= total:
        raise SettingError(
            f"{values.spelling('max_input_tokens')} ({longest_input}) must be less than "
            f"{values.spelling('max_model_len')} ({total}), to leave room for the output."
        )
    vllm.translate(values)
    tgi.translate(values, environment)
    claims = quantization.translate(values)
    if "ray_address" in values:
        values.setdefault("replicas", 1)
    if "ssl_keyfile" in values and "ssl_certfile" not in values:
        raise SettingError(
            f"{values.spelling('ssl_keyfile')} needs its certificate; give --ssl-certfile too."
        )

    media = MediaPolicy(**values.of(options.MEDIA))
    limits = Limits(**values.of([*_LIMITS, "grammars"]), media=media)
    config = ServerConfig(Settings(**values.of(options.SETTINGS)), limits, **values.of(_SERVER))
    variables = {
        "HF_TOKEN": values.get("hf_token"),
        "HF_HUB_CACHE": values.get("download_dir"),
        "HALFBYTE_CUDA_GRAPHS": values.get("enforce_eager") and "0",
        "HALFBYTE_CUDA_KERNELS": values.get("disable_custom_kernels") and "plain",
    }
    return Launch(
        config,
        claims.warn_if_contradicted,
        values.get("log_level", log_level(options.SERVER_PROCESS["log_level"].default)),
        {name: value for name, value in variables.items() if value},
    )
