"""The flags and variables of `vllm serve`, but for those that have our own names."""

import re
from dataclasses import replace
from pathlib import Path

from halfbyte.cli.compat.quantization import VLLM_METHOD
from halfbyte.cli.flags import Flag, Ignored, Refused, Row, Values
from halfbyte.errors import SettingError
from halfbyte.option_types import (
    COUNT,
    JSON_OBJECT,
    SCALED_COUNT,
    SWITCH,
    VERBATIM,
    ValueType,
    choice,
    from_json,
    text,
)
from halfbyte.options import SETTINGS


def _cache_type(word: str) -> str:
    """There is one 8-bit cache for every 8-bit type, and "auto" gives 16 bits."""
    if re.fullmatch(r"fp8(_?e4m3(fn)?|_?e5m2)?", word.lower()):
        return "int8"
    return "auto" if word.lower() in ("half", "float16", "bfloat16") else word.lower()


def _reasoning_parser_in(word: str) -> str | None:
    """Reads --structured-outputs-config, and refuses the entries that would change a grammar."""
    for key, value in (config := from_json(word, dict)).items():
        if key not in ("backend", "disable_fallback", "reasoning_parser") and value not in _UNSET:
            raise SettingError(f"{key} is not supported: {_AS_WRITTEN}")
    return str(config.get("reasoning_parser") or "").lower() or None


_HEAD_ONLY = re.compile("eagle|medusa|speculator|accelerator", re.IGNORECASE)  # no whole model
_UNSET = (False, None, "")
_STRUCTURED_OUTPUTS = ValueType("JSON", "a JSON object", _reasoning_parser_in, takes_mapping=True)
CACHE_TYPE = replace(SETTINGS["kv_cache_dtype"].type, parse=_cache_type)
DTYPE = choice("auto", "half", "float16", "bfloat16", "float", "float32")
_GIBIBYTES = replace(
    COUNT, expected="a number of GiB from 0 up", parse=lambda word: int(float(word) * 2**30) or None
)

OTHER_TUNING = "it tunes machinery that halfbyte does not have"
FIXED_LOG = "the log has one line a request, and never a prompt"
NO_REPORTS = "halfbyte sends no usage reports or traces"
CACHE_SIZE = "the cache is sized by --kv-cache-memory"
WORDS = replace(VERBATIM, nargs="+")
OWN_TOKENIZER = "give --tokenizer a folder with those files, or --chat-template a template"
IMAGE_SIZE = "images are sized as the checkpoint says; remove it, and resize them beforehand"
WEIGHTS_STAY = "weights stay where they are used; remove it"
_BY_FILES = "the checkpoint's files decide that"
_AS_WRITTEN = "a schema is followed as it is written, after any reasoning; remove it"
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
    Flag("--structured-outputs-config", "structured_outputs_parser", _STRUCTURED_OUTPUTS),
    Flag("--structured-outputs-config.reasoning-parser", "reasoning_parser"),
    Flag("--speculative-config -sc", "speculative", JSON_OBJECT),
    Flag("--speculative-config.method", "speculative_method", text("METHOD")),
    Flag("--speculative-config.model --speculative-model", "speculative_model", text("MODEL")),
    Flag("VLLM_API_KEY", "api_keys"),
    Flag("VLLM_LOGGING_LEVEL", "log_level"),

    Ignored("--trust-remote-code", "a checkpoint's code never runs", SWITCH),
    Ignored("--code-revision", "a checkpoint's code never runs"),
    Ignored("--chat-template-content-format", _BY_FILES),
    Ignored("--enable-chunked-prefill", "long prompts are always read in chunks", SWITCH),
    Ignored("--enable-auto-tool-choice", _TOOLS, SWITCH),
    Ignored("--tool-call-parser", _TOOLS),
    Ignored("--structured-outputs-config.backend", "grammars use llguidance"),
    Ignored("--enable-prompt-tokens-details --enable-tokenizer-info-endpoint "
            "--enable-request-id-headers --enable-reasoning", "it is always so", SWITCH),
    Ignored("--disable-fastapi-docs", "there are no such pages, only /openapi.json", SWITCH),
    Ignored("--num-gpu-blocks-override", CACHE_SIZE),
    Ignored("--async-scheduling --disable-custom-all-reduce --disable-frontend-multiprocessing "
            "--enable-lora --use-v2-block-manager --disable-cascade-attn "
            "--enable-expert-parallel -ep --enable-sleep-mode --skip-mm-profiling "
            "--disable-mm-preprocessor-cache --disable-hybrid-kv-cache-manager "
            "--disable-async-output-proc --enable-flashinfer-autotune --fully-sharded-loras "
            "--calculate-kv-scales --use-tqdm-on-load -O0 -O1 -O2 -O3", OTHER_TUNING, SWITCH),
    Ignored("--swap-space --block-size --compilation-config -cc --max-seq-len-to-capture "
            "--attention-backend --num-scheduler-steps --distributed-executor-backend "
            "--api-server-count --max-loras --max-lora-rank --max-cpu-loras --moe-backend "
            "--max-cudagraph-capture-size --optimization-level --performance-mode "
            "--prefix-caching-hash-algo --long-prefill-token-threshold --max-num-partial-prefills "
            "--max-parallel-loading-workers --safetensors-load-strategy --stream-interval "
            "--mm-encoder-tp-mode --mm-processor-cache-type", OTHER_TUNING),
    Ignored("--cudagraph-capture-sizes --cuda-graph-sizes", OTHER_TUNING, WORDS),
    Ignored("--num-speculative-tokens --speculative-config.num-speculative-tokens "
            "--ngram-prompt-lookup-max --ngram-prompt-lookup-min", "each draft is as long as pays"),
    Ignored("--limit-mm-per-prompt.video --limit-mm-per-prompt.audio",
            "requests hold only text and images"),
    Ignored("--mm-processor-cache-gb", "what was made of an image stays in the prefix cache"),
    Ignored("--disable-log-requests --enable-log-requests --disable-log-stats "
            "--disable-uvicorn-access-log --enable-log-outputs", FIXED_LOG, SWITCH),
    Ignored("--max-log-len --uvicorn-log-level --disable-access-log-for-endpoints", FIXED_LOG),
    Ignored("--otlp-traces-endpoint", NO_REPORTS),

    Refused("--mm-processor-kwargs --media-io-kwargs", IMAGE_SIZE, harmless=("{}",)),
    Refused("--tokenizer-mode", f"{_BY_FILES}; remove it",
            harmless=("auto", "hf", "slow", "mistral")),
    Refused("--config-format", f"{_BY_FILES}; remove it", harmless=("auto", "hf", "mistral")),
    Refused("--model-impl", f"{_BY_FILES}; remove it", harmless=("auto", "vllm", "transformers")),
    Refused("--guided-decoding-backend", _AS_WRITTEN,
            harmless=("auto", "guidance", "xgrammar", "xgrammar:no-fallback", "outlines",
                      "lm-format-enforcer")),
    Refused("--structured-outputs-config.disable-any-whitespace "
            "--structured-outputs-config.disable-additional-properties "
            "--structured-outputs-config.enable-in-reasoning "
            "--guided-decoding-disable-any-whitespace", _AS_WRITTEN, SWITCH),
    Refused("--logprobs-mode", "OpenAI's routes report the model's own log-probabilities",
            harmless=("raw_logprobs",)),
    Refused("--scheduling-policy", "requests have no priorities", harmless=("fcfs",)),
    Refused("--response-role", "replies are the assistant's", harmless=("assistant",)),
    Refused("--pipeline-parallel-size -pp",
            "a model is not split between layers; use --tensor-parallel-size", harmless=("1",)),
    Refused("--data-parallel-size -dp", "for several copies of a model, use --replicas",
            harmless=("1",)),
    Ignored("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "--adapter-folder allows it, for one folder",
            idle=("0", "false")),
    Refused("--cpu-offload-gb", WEIGHTS_STAY, harmless=("0",)),
    Refused("--load-format", f"{_BY_FILES}; remove it",
            harmless=("auto", "safetensors", "pt", "mistral", "gguf", "bitsandbytes", "hf",
                      "fastsafetensors", "runai_streamer")),
    Refused("--task --runner --convert", "a model only generates and embeds; remove it",
            harmless=("auto", "generate", "none", "embed", "embedding", "pooling")),
    Refused("--tokenizer-revision", OWN_TOKENIZER),
    Refused("--skip-tokenizer-init", "the tokenizer is always loaded; remove it", SWITCH),
    Refused("--allowed-methods --allowed-headers", "an allowed origin may use any; remove it",
            harmless=("*", '["*"]')),
    Refused("--enable-ssl-refresh", "restart the server for a new certificate", SWITCH),
    Refused("--uds --root-path",
            "the server only listens on a TCP port; put a reverse proxy in front of it"),
    Refused("--middleware --logits-processors --tool-parser-plugin", "there are no plug-ins"),
)
# fmt: on


def translate(values: Values) -> None:
    """Turns the values that only vLLM has into ours."""
    if "tokenizer" in values and Path(values["tokenizer"]) == Path(values["model"]):
        del values["tokenizer"]
    if values.get("language_model_only") or values.get("max_images") == 0:
        values.update(language_model_only=True, max_images=0)
    if parser := values.get("structured_outputs_parser"):
        values.setdefault("reasoning_parser", parser)
    _translate_speculation(values)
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
    elif values.get("generation_config") == values["model"]:
        values["generation_config"] = "auto"  # at the model's own revision


def _translate_speculation(values: Values) -> None:
    config = values.get("speculative", {})
    method = values.get("speculative_method", config.get("method"))
    model = values.get("speculative_model", config.get("model"))
    if method in ("ngram", "ngram_gpu", "suffix") or model in ("ngram", "[ngram]"):
        values.setdefault("draft", "lookup")
    elif model and method in (None, "draft_model") and not _HEAD_ONLY.search(str(model)):
        values.setdefault("draft", str(model))
    elif method or model:
        values.notes.append(
            f"Speculation by {method or model} is taken as --draft auto, with the same output."
        )
