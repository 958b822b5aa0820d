"""`halfbyte serve`: a model behind HTTP."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from halfbyte import options
from halfbyte.cli.command import Command
from halfbyte.cli.compat import llama_server, quantization, rope, tgi, vllm
from halfbyte.cli.flags import Values
from halfbyte.errors import HalfbyteError, SettingError
from halfbyte.images.policy import MediaPolicy
from halfbyte.option_types import log_level, options_of
from halfbyte.options import Limits, ServerConfig, Settings
from halfbyte.server.launch import Launch

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan

logger = logging.getLogger(__name__)

_SERVER, _LIMITS = options_of(ServerConfig), options_of(Limits)
_MOST_USED = (
    *("host", "port", "api_keys", "served_names", "quantize", "adapter"),
    *("max_model_len", "tensor_parallel_size", "memory_utilization", "config"),
)

COMMAND = Command(
    synopsis="halfbyte serve MODEL",
    description="""Serves a model with the OpenAI, Anthropic and TGI APIs, and a chat page.

  halfbyte serve HuggingFaceTB/SmolLM2-360M-Instruct --quantize int4

Names in capitals are environment variables. Other flags of `vllm serve`, TGI's launcher and
llama-server are accepted if they are harmless, and refused if not.""",
    sections={
        "Model and engine": options.SETTINGS,
        "Server": _SERVER | options.SERVER_PROCESS,
        "Images": options.MEDIA,
        "Limits": _LIMITS,
    },
    most_used=_MOST_USED,
    compat=(*llama_server.FLAGS, *tgi.FLAGS, *vllm.FLAGS, *rope.FLAGS),
)


def serve(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments, tgi.meant_for_us(os.environ))
    launch = make_launch(values, os.environ)
    launch.prepare_process()
    for note in values.notes:
        logger.info("%s", note)
    try:
        _run(launch, values)
    except (HalfbyteError, OSError) as error:
        if launch.config.log_format != "json":
            raise
        logger.error("%s", error)  # whatever collects the log parses every line
        return 1
    return 0


def _run(launch: Launch, values: Values) -> None:
    if launch.config.replicas is None:
        from halfbyte.server.run import run_server

        run_server(launch)
    else:
        from halfbyte.server.replicas.address import Address
        from halfbyte.server.replicas.run import run_replicas

        run_replicas(launch, Address(values.get("host"), values.get("port")))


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
    llama_server.translate(values)
    rope.translate(values)
    tgi.translate(values, environment)
    claims = quantization.translate(values)
    if "ray_address" in values:
        values.setdefault("replicas", 1)
    if "api_key_file" in values:
        values["api_keys"] = (*values.get("api_keys", ()), *_read_keys(values["api_key_file"]))

    media = MediaPolicy(**values.of(options.MEDIA))
    limits = Limits(**values.of([*_LIMITS, "grammars"]), media=media)
    config = ServerConfig(Settings(**values.of(options.SETTINGS)), limits, **values.of(_SERVER))
    variables = {
        "HF_TOKEN": values.get("hf_token"),
        "HF_HUB_CACHE": values.get("download_dir"),
        "HF_HUB_OFFLINE": values.get("offline") and "1",
        "HALFBYTE_CUDA_GRAPHS": values.get("enforce_eager") and "0",
        "HALFBYTE_CUDA_KERNELS": values.get("disable_custom_kernels") and "plain",
    }
    return Launch(
        config,
        partial(_review_plan, claims, values.get("mmproj")),
        values.get("log_level", log_level(options.SERVER_PROCESS["log_level"].default)),
        {name: value for name, value in variables.items() if value},
    )


def _review_plan(claims: quantization.Claims, mmproj: str | None, plan: "LoadPlan") -> None:
    claims.warn_if_contradicted(plan)
    llama_server.check_projector(mmproj, plan)


def _read_keys(file: Path) -> list[str]:
    """Returns the file's lines, less blank ones and comments."""
    try:
        lines = map(str.strip, file.read_text("utf-8-sig").splitlines())
        keys = [_SERVER["api_keys"].type.parse(x) for x in lines if x and not x.startswith("#")]
    except UnicodeDecodeError:
        raise SettingError(f"The key file {file} is not UTF-8 text; save it as UTF-8.") from None
    except (OSError, SettingError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SettingError(f"Cannot use a key from {file}: {reason}.") from None
    if not keys:
        raise SettingError(f"{file} holds no key, which would leave the server open; add one.")
    return keys
