"""The flags of TGI's launcher, but for those that have our own names, and all its variables."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from halfbyte.cli.compat import vllm
from halfbyte.cli.compat.quantization import METHOD
from halfbyte.cli.flags import Flag, Ignored, Refused, Row, Values
from halfbyte.errors import SettingError
from halfbyte.option_types import COUNT, INTEGER, OFF_SWITCH, SWITCH, ValueType, boolean
from halfbyte.options import NAMED_ADAPTERS

# The batch sizes that get CUDA graphs. Any but 0 leave ours on, at our own sizes.
_NO_GRAPHS = ValueType("N", "a list like 1,2,4", lambda word: not any([*map(int, word.split(","))]))
_JSON_LOG = replace(SWITCH, parse=lambda word: "json" if boolean(word) else "text")


def _adapters(word: str) -> list[tuple[str, str]]:
    """Reads a list like "owner/repo,owner/other@revision,name=/a/folder"."""
    found = []
    for item in filter(str.strip, word.split(",")):
        if revised := re.fullmatch(r"(?:([^=]+)=)?(\w[\w.-]*/[\w.-]+)@(.+)", item.strip()):
            item = f"{revised[1] or revised[2]}=hf://{revised[2]}@{revised[3]}"
        found += NAMED_ADAPTERS.parse(item)
    return found


_ADAPTERS = replace(NAMED_ADAPTERS, parse=_adapters)

# fmt: off
FLAGS: tuple[Row, ...] = (
    Flag("--model-id MODEL_ID", "model"),
    Flag("REVISION", "revision"),
    Flag("--quantize QUANTIZE", "quantize", METHOD),
    Flag("GPTQ_BITS", "gptq_bits", COUNT),
    Flag("GPTQ_GROUPSIZE", "gptq_group_size", INTEGER),
    Flag("--huggingface-hub-cache", "download_dir"),
    Flag("HF_API_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN", "hf_token"),
    Flag("DTYPE", "dtype", vllm.DTYPE),
    Flag("NUM_SHARD", "tensor_parallel_size"),
    Flag("--sharded SHARDED", "sharded", SWITCH),
    Flag("--max-total-tokens MAX_TOTAL_TOKENS", "max_model_len"),
    Flag("--max-batch-size MAX_BATCH_SIZE", "max_num_seqs"),
    Flag("--max-batch-prefill-tokens MAX_BATCH_PREFILL_TOKENS", "max_num_batched_tokens"),
    Flag("KV_CACHE_DTYPE", "kv_cache_dtype", vllm.CACHE_TYPE),
    Flag("--cuda-memory-fraction CUDA_MEMORY_FRACTION", "memory_utilization"),
    Flag("PREFIX_CACHING", "prefix_caching"),
    Flag("--cuda-graphs CUDA_GRAPHS", "enforce_eager", _NO_GRAPHS),
    Flag("DISABLE_CUSTOM_KERNELS", "disable_custom_kernels"),
    Flag("--hostname HOSTNAME", "host"),
    Flag("-p PORT", "port"),
    Flag("API_KEY", "api_keys"),
    Flag("--cors-allow-origin CORS_ALLOW_ORIGIN", "allowed_origins"),
    Flag("LOG_LEVEL", "log_level"),
    Flag("--json-output JSON_OUTPUT", "log_format", _JSON_LOG),
    Flag("--graceful-termination-timeout -g GRACEFUL_TERMINATION_TIMEOUT", "shutdown_timeout"),
    Flag("--disable-grammar-support DISABLE_GRAMMAR_SUPPORT", "grammars", OFF_SWITCH),
    Flag("MAX_CONCURRENT_REQUESTS", "max_concurrent_requests"),
    Flag("--max-input-length MAX_INPUT_LENGTH MAX_INPUT_TOKENS", "max_input_tokens"),
    Flag("PAYLOAD_LIMIT", "max_body_bytes"),
    Flag("MAX_CLIENT_BATCH_SIZE", "max_prompts"),
    Flag("MAX_STOP_SEQUENCES", "max_stop_sequences"),
    Flag("--speculate SPECULATE", "draft"),
    Flag("MAX_BEST_OF", "max_best_of"),
    Flag("MAX_TOP_N_TOKENS", "max_top_n_tokens"),

    Ignored("TRUST_REMOTE_CODE", "a checkpoint's code never runs"),
    Ignored("--enable-prefill-logprobs ENABLE_PREFILL_LOGPROBS", "it is always so", SWITCH),
    Ignored("--max-batch-total-tokens MAX_BATCH_TOTAL_TOKENS", vllm.CACHE_SIZE),
    Ignored("--validation-workers VALIDATION_WORKERS --waiting-served-ratio WAITING_SERVED_RATIO "
            "--max-waiting-tokens MAX_WAITING_TOKENS --shard-uds-path --master-addr --master-port "
            "--watermark-gamma --watermark-delta", vllm.OTHER_TUNING),
    Ignored("--env", vllm.FIXED_LOG, SWITCH),
    Ignored("--otlp-endpoint OTLP_ENDPOINT --otlp-service-name --usage-stats USAGE_STATS",
            vllm.NO_REPORTS),
    Ignored("--disable-usage-stats --disable-crash-reports", vllm.NO_REPORTS, SWITCH),
    Ignored("--prometheus-port PROMETHEUS_PORT", "metrics are at /metrics on the main port"),

    Flag("--lora-adapters LORA_ADAPTERS", "adapters", _ADAPTERS),
    Refused("--tokenizer-config-path TOKENIZER_CONFIG_PATH", vllm.OWN_TOKENIZER),
    Refused("--ngrok NGROK", "no tunnel is opened; run ngrok beside the server", SWITCH),
    Refused("--weights-cache-override WEIGHTS_CACHE_OVERRIDE", "give that folder as the model"),
)
# fmt: on


def meant_for_us(environment: Mapping[str, str]) -> dict[str, str]:
    """Leaves out HOSTNAME unless it is an IP address: shells and containers put a name there."""
    try:
        ipaddress.ip_address(environment.get("HOSTNAME", "").strip())
    except ValueError:
        return {**environment, "HOSTNAME": ""}
    return dict(environment)


def translate(values: Values, environment: Mapping[str, str]) -> None:
    """Turns the values that only TGI has into ours."""
    sharded, count = values.get("sharded"), values.get("tensor_parallel_size")
    if sharded and count is None:
        from halfbyte.backends.select import usable_gpus

        values["tensor_parallel_size"] = count = usable_gpus()
        if count < 2:
            raise SettingError(
                f"{values.spelling('sharded')} splits the model over every GPU, and {count} can "
                "be used; remove it, or say how many shards with --num-shard."
            )
    elif sharded is not None and count is not None and sharded != (count > 1):
        raise SettingError(
            f"{values.spelling('sharded')} ({str(sharded).lower()}) contradicts "
            f"{values.spelling('tensor_parallel_size')} ({count}); remove the first."
        )
    if cache := environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE"):
        values.setdefault("download_dir", cache)
    elif home := environment.get("HF_HOME"):
        # Volumes that TGI 1.x filled have their models at the top, not under hub/.
        folder = "models--" + values["model"].partition(":")[0].replace("/", "--")
        if Path(home, folder).is_dir() and not Path(home, "hub", folder).is_dir():
            values.setdefault("download_dir", home)
