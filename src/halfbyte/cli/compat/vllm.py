"""The flags and variables of `vllm serve`, but for those that have our own names."""

import re
from dataclasses import replace
from pathlib import Path

from halfbyte.cli.compat.quantization import VLLM_METHOD
from halfbyte.cli.flags import Flag, Ignored, Refused, Row, Values
from halfbyte.option_types import COUNT, SCALED_COUNT, SWITCH, VERBATIM, choice
from halfbyte.options import SETTINGS


def _cache_type(word: str) -> str:
    """There is one 8-bit cache for every 8-bit type, and "auto" gives 16 bits."""
    if re.fullmatch(r"fp8(_?e4m3(fn)?|_?e5m2)?", word.lower()):
        return "int8"
    return "auto" if word.lower() in ("half", "float16", "bfloat16") else word.lower()


CACHE_TYPE = replace(SETTINGS["kv_cache_dtype"].type, parse=_cache_type)
DTYPE = choice("auto", "half", "float16", "bfloat16", "float", "float32")
_GIBIBYTES = replace(
    COUNT, expected="a number of GiB from 0 up", parse=lambda word: int(float(word) * 2**30) or None
)

OTHER_TUNING = "it tunes machinery that halfbyte does not have"
FIXED_LOG = "the log has one plain line a request, and never a prompt"
NO_REPORTS = "halfbyte sends no usage reports or traces"
NO_DRAFTS = "there is no speculative decoding, which changes only speed"
CACHE_SIZE = "the cache is sized by --kv-cache-memory"
CONFIG_STANDS = "the model runs as its config describes it; edit config.json"
ADAPTERS = replace(VERBATIM, nargs="+")
ONE_ADAPTER = "adapters are not chosen by request; serve one with --adapter"
OWN_TOKENIZER = "the tokenizer is the checkpoint's own; for another template use --chat-template"
_BY_FILES = "the checkpoint's files decide that"
_TOOLS = "tool calls are on, and their format is detected"

# fmt: off
FLAGS: tuple[Row, ...] = (
    Flag("--model", "model"),
    Flag("--quantization -q", "quantize", VLLM_METHOD),
    Flag("--dtype", "dtype", DTYPE),
    Flag("-tp", "tensor_parallel_size"),
    Flag("--kv-cache-dtype", "kv_cache_dtype", CACHE_TYPE),
    Flag("--kv-cache-memory-bytes", "kv_cache_memory", SCALED_COUNT),
    Flag("VLLM_CPU_KVCACHE_SPACE", "kv_cache_memory", _GIBIBYTES),
    Flag("--device-memory-utilization", "memory_utilization"),
    Flag("--limit-mm-per-prompt.image", "max_images"),
    Flag("VLLM_API_KEY", "api_keys"),
    Flag("VLLM_LOGGING_LEVEL", "log_level"),

    Ignored("--trust-remote-code", "a checkpoint's code never runs", SWITCH),
    Ignored("--tokenizer-mode --config-format --chat-template-content-format --model-impl "
            "--code-revision", _BY_FILES),
    Ignored("--enable-chunked-prefill", "long prompts are always read in chunks", SWITCH),
    Ignored("--enable-auto-tool-choice", _TOOLS, SWITCH),
    Ignored("--tool-call-parser", _TOOLS),
    Ignored("--guided-decoding-backend --structured-outputs-config", "grammars use llguidance"),
    Ignored("--enable-prompt-tokens-details --enable-tokenizer-info-endpoint "
            "--disable-fastapi-docs", "it is always so", SWITCH),
    Ignored("--seed", "each request has its own seed"),
    Ignored("--num-gpu-blocks-override", CACHE_SIZE),
    Ignored("--async-scheduling --disable-custom-all-reduce --disable-frontend-multiprocessing "
            "--enable-lora --use-v2-block-manager --disable-cascade-attn", OTHER_TUNING, SWITCH),
    Ignored("--swap-space --block-size --compilation-config --max-seq-len-to-capture "
            "--attention-backend --num-scheduler-steps --distributed-executor-backend "
            "--api-server-count --max-loras --max-lora-rank", OTHER_TUNING),
    Ignored("--speculative-config", NO_DRAFTS),
    Ignored("--limit-mm-per-prompt.video --limit-mm-per-prompt.audio",
            "requests hold only text and images"),
    Ignored("--mm-processor-kwargs", "images are sized as the checkpoint says"),
    Ignored("--mm-processor-cache-gb", "what was made of an image stays in the prefix cache"),
    Ignored("--disable-log-requests --enable-log-requests --disable-log-stats "
            "--disable-uvicorn-access-log", FIXED_LOG, SWITCH),
    Ignored("--max-log-len --uvicorn-log-level", FIXED_LOG),
    Ignored("--otlp-traces-endpoint", NO_REPORTS),

    Refused("--rope-scaling --rope-theta", CONFIG_STANDS, harmless=("{}",)),
    Refused("--pipeline-parallel-size -pp",
            "a model is not split between layers; use --tensor-parallel-size", harmless=("1",)),
    Refused("--data-parallel-size -dp", "for several copies of a model, use --replicas",
            harmless=("1",)),
    Refused("--cpu-offload-gb", "weights stay where they are used; remove it", harmless=("0",)),
    Refused("--lora-modules", ONE_ADAPTER, ADAPTERS),
    Refused("--load-format", f"{_BY_FILES}; remove it",
            harmless=("auto", "safetensors", "pt", "mistral", "gguf", "bitsandbytes")),
    Refused("--task --runner --convert", "only text generation is served; remove it",
            harmless=("auto", "generate", "none")),
    Refused("--tokenizer-revision", OWN_TOKENIZER),
    Refused("--ssl-ca-certs --uds --root-path",
            "the server only listens on a TCP port; put a reverse proxy in front of it"),
    Refused("--middleware --logits-processors --tool-parser-plugin", "there are no plug-ins"),
)
# fmt: on


def translate(values: Values) -> None:
    """Turns the values that only vLLM has into ours."""
    if "tokenizer" in values and Path(values["tokenizer"]) == Path(values["model"]):
        del values["tokenizer"]
    if values.get("dtype") in ("float", "float32"):
        values.setdefault("precision", "exact")
    elif "dtype" in values:
        values.notes.append(
            f"{values.spelling('dtype')} has no effect: --precision chooses the arithmetic."
        )
    if values.get("kv_cache_dtype") == "int8":
        use = values.given["kv_cache_dtype"]
        if use.words[0].lower() != "int8":
            values.notes.append(
                f"{use.spelling} {use.words[0]} is taken as int8, halfbyte's 8-bit cache."
            )
    if values.get("generation_config") == "vllm":
        values["generation_config"] = "none"
