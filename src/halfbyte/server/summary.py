"""What the server prints once it is ready."""

import ipaddress
import json
import shlex
from urllib.parse import urlsplit

from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.models.memory import format_bytes
from halfbyte.server.config import ServerConfig
from halfbyte.server.service import Service


def summarize(config: ServerConfig, plan: LoadPlan, service: Service, url: str) -> str:
    capacity = service.capacity
    names = service.model.names
    model = plan.name + (f" with the adapter {plan.adapter}" if plan.adapter else "")
    if config.served_names:
        model += f", served as {', '.join(names)}"
    weights = plan.quantization
    if config.settings.quantize and not plan.quantized:
        weights = f"{config.settings.quantize}, quantized on load from {weights}"
    context = f"{capacity.max_model_len:,} tokens"
    if capacity.max_model_len != plan.config.context:
        context += f" (the model declares {plan.config.context:,})"
    cache = f"up to {capacity.cache_tokens:,} tokens in {format_bytes(capacity.cache_bytes)}"

    address = ipaddress.ip_address(urlsplit(url).hostname or "")
    local_url = url
    if address.is_unspecified:
        local_url = f"http://localhost:{urlsplit(url).port}"
    if config.api_keys:
        url += " (needs the API key)"
    elif not address.is_loopback:
        url += " (open to the network, with no API key)"

    rows = {
        "Model": model,
        "Format": weights,
        "Device": capacity.device,
        "Context": context,
        "KV cache": cache,
        "Address": url,
    }
    body: dict[str, object]
    if service.frontend.chat.available:
        rows["Chat page"] = f"{local_url}/"
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}
    key = ' -H "Authorization: Bearer $API_KEY"' if config.api_keys else ""
    request = shlex.quote(json.dumps({"model": names[0], **body, "max_tokens": 64}))
    table = "".join(f"  {label:<10} {value}\n" for label, value in rows.items())
    return (
        f"\nhalfbyte is ready.\n\n{table}\n"
        f"  curl {local_url}/v1/{route} -H 'Content-Type: application/json'{key} -d {request}\n\n"
    )
