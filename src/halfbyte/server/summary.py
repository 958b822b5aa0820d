"""What the server prints once it is ready, and as it stops."""

import json
import logging
import shlex
import socket
import sys
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from halfbyte.checkpoint.files import listing
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.engine.messages import Capacity
from halfbyte.options import ServerConfig
from halfbyte.runtime.memory import format_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facts:
    """What the summary says about a loaded model."""

    rows: dict[str, str]
    chats: bool
    only_embeds: bool


def gather_facts(config: ServerConfig, plan: LoadPlan, capacity: Capacity, chats: bool) -> Facts:
    model = (plan.base or plan.name) + (f" with the adapter {plan.adapter}" if plan.adapter else "")
    if config.served_names:
        model += f", served as {', '.join(config.names)}"
    weights = plan.quantization
    if config.settings.quantize and not plan.quantized:
        weights = f"{config.settings.quantize}, quantized on load from {weights}"
    context = f"{capacity.max_model_len:,} tokens"
    if capacity.max_model_len != plan.config.context:
        context += f" (the model declares {plan.config.context:,})"
    cache = f"up to {capacity.cache_tokens:,} tokens in {format_bytes(capacity.cache_bytes)}"
    rows = {
        "Model": model,
        "Format": weights,
        "Device": capacity.device,
        "Context": context,
        "KV cache": cache,
    }
    if plan.adapters:
        rows["Adapters"] = listing((adapter.name for adapter in plan.adapters), most=16)
    if plan.vision or plan.vision_problem:
        sees = capacity.sees_images and config.limits.media.max_images
        rows["Images"] = "yes" if sees else "no: only text is served"
    return Facts(rows, chats, plan.embeddings.generation_problem is not None)


def announce_ready(config: ServerConfig, facts: Facts, url: str) -> None:
    """Prints the summary, which a log in JSON gets as one record."""
    address = ip_address(socket.getaddrinfo(urlsplit(url).hostname, None)[0][4][0])
    local_url = url
    if address.is_unspecified:
        local_url = f"{urlsplit(url).scheme}://localhost:{urlsplit(url).port}"
    if config.api_keys:
        url += " (needs the API key)"
    elif not address.is_loopback:
        url += " (open to the network, with no API key)"

    rows = facts.rows | {"Address": url}
    body: dict[str, object]
    if facts.only_embeds:
        route, body = "embeddings", {"input": "Hello!"}
    elif facts.chats:
        rows["Chat page"] = f"{local_url}/"
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}
    key = ' -H "Authorization: Bearer $API_KEY"' if config.api_keys else ""
    body |= {} if facts.only_embeds else {"max_tokens": 64}
    request = shlex.quote(json.dumps({"model": config.names[0], **body}))
    curl = f"curl {local_url}/v1/{route} -H 'Content-Type: application/json'{key} -d {request}"
    if config.log_format == "json":
        fields = {label.lower().replace(" ", "_"): value for label, value in rows.items()}
        logger.info("halfbyte is ready.", extra={"fields": fields | {"example": curl}})
    else:
        table = "".join(f"  {label:<10} {value}\n" for label, value in rows.items())
        sys.stderr.write(f"\nhalfbyte is ready.\n\n{table}\n  {curl}\n\n")


def announce_drain(timeout: float) -> None:
    logger.info("Shutting down: requests in flight have %g s; a second signal ends them.", timeout)
