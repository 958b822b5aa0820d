"""Every flag and variable of `serve`: our own, `vllm serve`'s and those of TGI's launcher.

A flag is honoured, harmless (accepted, with one line in the log) or refused. Anything that is not
listed is refused too. A line of names holds flags and, in upper case, environment variables.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from halfbyte.cli import serve_values as read
from halfbyte.cli.serve_quantization import method
from halfbyte.options import parse_size

Takes = Literal["nothing", "one", "many"]


@dataclass(frozen=True)
class Honoured:
    names: str
    sets: str  # a field of Settings, Limits, MediaPolicy or ServerConfig, or `translate`'s own
    reader: Callable[[str], Any]
    help: str
    takes: Takes = "one"


@dataclass(frozen=True)
class Harmless:
    names: str
    because: str
    takes: Takes = "one"


@dataclass(frozen=True)
class Refused:
    names: str
    because: str
    unless: tuple[str, ...] = ("false",)  # values that ask for nothing, and so are harmless
    takes: Takes = "one"


Flag = Honoured | Harmless | Refused

_DTYPES = read.choice("auto", "half", "float16", "bfloat16", "float", "float32")

# fmt: off
HONOURED = {
    "Model": (
        Honoured("--model --model-id MODEL_ID", "model", read.text,
                 "A hub id, a folder, or a .gguf or .pt file; the same as MODEL."),
        Honoured("--revision REVISION", "revision", read.text, "A hub branch, tag or commit."),
        Honoured("--adapter", "adapter", read.text, "A LoRA adapter's folder or hub id."),
        Honoured("--quantize QUANTIZE", "quantize", method,
                 "int4, int8 or nf4: quantize an unquantized checkpoint while loading."),
        Honoured("--quantization -q", "quantization", method, "vLLM's spelling of --quantize."),
        Honoured("GPTQ_BITS", "gptq_bits", read.count, "Checked against the checkpoint."),
        Honoured("GPTQ_GROUPSIZE", "gptq_group_size", int, "Checked against the checkpoint."),
        Honoured("--tokenizer", "tokenizer", read.text, "Must be the model itself."),
        Honoured("--chat-template", "chat_template", str, "A Jinja file, or the template itself."),
        Honoured("--generation-config", "generation_config", read.generation_source,
                 "Default sampling: auto (the model's), none, or a folder or hub id."),
        Honoured("--override-generation-config", "generation_overrides", read.generation_overrides,
                 'Defaults to change, like {"temperature": 0.2}.'),
        Honoured("--download-dir --huggingface-hub-cache", "hub_cache", read.text,
                 "Where hub downloads are kept."),
        Honoured("--hf-token HF_API_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN", "hub_token", read.text,
                 "For gated and private models."),
    ),
    "Engine": (
        Honoured("--device", "device", read.text,
                 "cpu, cuda, cuda:N, or auto for a GPU if one can be used (auto)."),
        Honoured("--precision", "precision", read.choice("fast", "exact"),
                 "fast, or exact for float32 throughout (fast)."),
        Honoured("--dtype DTYPE", "dtype", _DTYPES, "float32 means --precision exact."),
        Honoured("--threads", "threads", read.count, "CPU threads (one a usable core)."),
        Honoured("--tensor-parallel-size -tp --num-shard NUM_SHARD", "tensor_parallel_size",
                 read.count, "GPUs, or processes on a CPU, to split the model over (1)."),
        Honoured("--sharded SHARDED", "sharded", read.boolean,
                 "Split the model over every visible GPU, unless --num-shard says.", "nothing"),
        Honoured("--max-model-len --max-total-tokens MAX_TOTAL_TOKENS", "max_model_len",
                 read.scaled_count, "Prompt and output together, like 8192 or 32K (what fits)."),
        Honoured("--max-num-seqs --max-batch-size MAX_BATCH_SIZE", "max_num_seqs", read.count,
                 "Sequences that run at once."),
        Honoured("--max-num-batched-tokens --max-batch-prefill-tokens MAX_BATCH_PREFILL_TOKENS",
                 "max_num_batched_tokens", read.scaled_count, "Tokens computed in one step."),
        Honoured("--kv-cache-memory", "kv_cache_memory", parse_size,
                 "The KV cache's size, like 4GiB (from free memory)."),
        Honoured("--kv-cache-memory-bytes", "kv_cache_memory", read.scaled_count,
                 "The same, as vLLM writes it."),
        Honoured("VLLM_CPU_KVCACHE_SPACE", "kv_cache_memory", read.gibibytes, "The same, in GiB."),
        Honoured("--kv-cache-dtype KV_CACHE_DTYPE", "kv_cache_dtype", read.cache_type,
                 "int8 halves the cache's memory, and fp8 is taken as int8 (auto)."),
        Honoured("--gpu-memory-utilization --cuda-memory-fraction CUDA_MEMORY_FRACTION",
                 "memory_utilization", read.number,
                 "For weights and cache: a share of a GPU's memory, or of a CPU's free memory."),
        Honoured("--enable-prefix-caching PREFIX_CACHING", "prefix_caching", read.boolean,
                 "On unless you give --no-enable-prefix-caching.", "nothing"),
        Honoured("--enforce-eager", "eager", read.boolean, "On a GPU, use no CUDA graphs.",
                 "nothing"),
        Honoured("--cuda-graphs CUDA_GRAPHS", "eager", read.no_graph_sizes,
                 "0 is the same; other batch sizes leave graphs on, at halfbyte's own sizes."),
        Honoured("--disable-custom-kernels DISABLE_CUSTOM_KERNELS", "plain_kernels", read.boolean,
                 "On a GPU, use plain PyTorch in place of the Triton kernels.", "nothing"),
    ),
    "Images": (
        Honoured("--allowed-media-domains", "domains", read.media_domain,
                 "Hosts that images may be fetched from (none: data URLs only).", "many"),
        Honoured("--allowed-local-media-path", "folder", read.media_folder,
                 "A folder whose files requests may name by file: URLs (none)."),
        Honoured("--limit-mm-per-prompt --limit-mm-per-prompt.image", "max_images",
                 read.image_count, 'Images in a prompt, like 4, image=4 or {"image": 4}.'),
    ),
    "Replicas": (
        Honoured("--replicas", "replicas", read.count,
                 "Serve this many copies of the model behind one port, on Ray Serve."),
        Honoured("--ray-address", "ray_address", read.ray_address,
                 "A running Ray cluster, as HOST:PORT or auto (none: start a local one)."),
    ),
    "Server": (
        Honoured("--host --hostname HOSTNAME", "host", read.text, "The address (127.0.0.1)."),
        Honoured("--port -p PORT", "port", read.port, "The port; 0 takes a free one (8000)."),
        Honoured("--api-key API_KEY VLLM_API_KEY", "api_keys", read.text,
                 "Clients must send one of these as a bearer token.", "many"),
        Honoured("--served-model-name", "served_names", read.text,
                 "What requests call the model (MODEL).", "many"),
        Honoured("--allowed-origins --cors-allow-origin CORS_ALLOW_ORIGIN", "allowed_origins",
                 read.origins, "Web origins whose pages may call the server (none).", "many"),
        Honoured("--shutdown-timeout", "shutdown_timeout", read.number,
                 "Seconds that requests get to finish after SIGTERM (25)."),
        Honoured("--log-level LOG_LEVEL VLLM_LOGGING_LEVEL", "log_level", read.log_level,
                 "debug, info, warning or error (info)."),
        Honoured("--config", "config", read.text, "A YAML file of these flags."),
    ),
    "Limits": (
        Honoured("--max-concurrent-requests MAX_CONCURRENT_REQUESTS", "max_concurrent_requests",
                 read.count, "Requests running or waiting."),
        Honoured("--max-input-tokens --max-input-length MAX_INPUT_LENGTH MAX_INPUT_TOKENS",
                 "max_input_tokens", read.count, "Tokens in a prompt."),
        Honoured("--payload-limit PAYLOAD_LIMIT", "max_body_bytes", read.count,
                 "Bytes in a body (16 MiB, or 80 MiB for a model that takes images)."),
        Honoured("--max-client-batch-size MAX_CLIENT_BATCH_SIZE", "max_prompts", read.count,
                 "Prompts in one request."),
        Honoured("--max-logprobs", "max_logprobs", read.count_or_zero, "logprobs, top_logprobs."),
        Honoured("--max-stop-sequences MAX_STOP_SEQUENCES", "max_stop_sequences",
                 read.count_or_zero, "Stop strings."),
        Honoured("--max-best-of MAX_BEST_OF", "max_best_of", read.count, "TGI's best_of."),
        Honoured("--max-top-n-tokens MAX_TOP_N_TOKENS", "max_top_n_tokens", read.count_or_zero,
                 "TGI's top_n_tokens."),
    ),
}

_BY_FILES = "the checkpoint's files decide that"
_OTHER_TUNING = "it tunes machinery that halfbyte does not have"
_FIXED_LOG = "the log has one plain line a request, and never a prompt"
_NO_REPORTS = "halfbyte sends no usage reports or traces"
_TOOLS = "tool calls are on, and their format is detected"

HARMLESS = (
    Harmless("--trust-remote-code TRUST_REMOTE_CODE", "a checkpoint's code never runs", "nothing"),
    Harmless("--tokenizer-mode --config-format --chat-template-content-format --model-impl "
             "--code-revision", _BY_FILES),
    Harmless("--enable-chunked-prefill", "long prompts are always read in chunks", "nothing"),
    Harmless("--enable-auto-tool-choice", _TOOLS, "nothing"),
    Harmless("--tool-call-parser", _TOOLS),
    Harmless("--guided-decoding-backend --structured-outputs-config", "grammars use llguidance"),
    Harmless("--enable-prefill-logprobs ENABLE_PREFILL_LOGPROBS --enable-prompt-tokens-details "
             "--enable-tokenizer-info-endpoint --disable-fastapi-docs", "it is always so",
             "nothing"),
    Harmless("--seed", "each request has its own seed"),
    Harmless("--max-batch-total-tokens MAX_BATCH_TOTAL_TOKENS --num-gpu-blocks-override",
             "the cache is sized by --kv-cache-memory"),
    Harmless("--async-scheduling --disable-custom-all-reduce --disable-frontend-multiprocessing "
             "--enable-lora --use-v2-block-manager --disable-cascade-attn", _OTHER_TUNING,
             "nothing"),
    Harmless("--swap-space --block-size --compilation-config "
             "--max-seq-len-to-capture --attention-backend --num-scheduler-steps "
             "--distributed-executor-backend --api-server-count --max-loras --max-lora-rank "
             "--validation-workers VALIDATION_WORKERS --waiting-served-ratio WAITING_SERVED_RATIO "
             "--max-waiting-tokens MAX_WAITING_TOKENS --shard-uds-path --master-addr --master-port "
             "--watermark-gamma --watermark-delta", _OTHER_TUNING),
    Harmless("--speculate SPECULATE --speculative-config",
             "there is no speculative decoding, which changes only speed"),
    Harmless("--limit-mm-per-prompt.video --limit-mm-per-prompt.audio",
             "requests hold only text and images"),
    Harmless("--mm-processor-kwargs", "images are sized as the checkpoint says"),
    Harmless("--mm-processor-cache-gb", "what was made of an image stays in the prefix cache"),
    Harmless("--disable-log-requests --enable-log-requests --disable-log-stats "
             "--disable-uvicorn-access-log --json-output JSON_OUTPUT --env", _FIXED_LOG, "nothing"),
    Harmless("--max-log-len --uvicorn-log-level", _FIXED_LOG),
    Harmless("--otlp-endpoint OTLP_ENDPOINT --otlp-service-name --otlp-traces-endpoint "
             "--usage-stats USAGE_STATS", _NO_REPORTS),
    Harmless("--disable-usage-stats --disable-crash-reports", _NO_REPORTS, "nothing"),
    Harmless("--prometheus-port PROMETHEUS_PORT", "metrics are at /metrics on the main port"),
)

REFUSED = (
    Refused("--rope-scaling ROPE_SCALING --rope-factor ROPE_FACTOR --rope-theta --hf-overrides",
            "the model runs as its config describes it; edit config.json", ("{}",)),
    Refused("--pipeline-parallel-size -pp",
            "a model is not split between layers; use --tensor-parallel-size", ("1",)),
    Refused("--data-parallel-size -dp", "for several copies of a model, use --replicas", ("1",)),
    Refused("--cpu-offload-gb", "weights stay where they are used; remove it", ("0",)),
    Refused("--lora-modules --lora-adapters LORA_ADAPTERS",
            "adapters are not chosen by request; serve one with --adapter", takes="many"),
    Refused("--load-format", f"{_BY_FILES}; remove it",
            ("auto", "safetensors", "pt", "mistral", "gguf", "bitsandbytes")),
    Refused("--task --runner --convert", "only text generation is served; remove it",
            ("auto", "generate", "none")),
    Refused("--tokenizer-revision --tokenizer-config-path TOKENIZER_CONFIG_PATH",
            "the tokenizer is the checkpoint's own; for another template use --chat-template"),
    Refused("--weights-cache-override WEIGHTS_CACHE_OVERRIDE", "give that folder as the model"),
    Refused("--reasoning-parser", "reasoning stays in the message's content; remove it"),
    Refused("--ssl-keyfile --ssl-certfile --ssl-ca-certs --uds --root-path",
            "the server speaks plain HTTP on a TCP port; put a reverse proxy in front of it"),
    Refused("--middleware --logits-processors --tool-parser-plugin", "there are no plug-ins"),
)
# fmt: on

_GROUPS: list[Sequence[Flag]] = [*HONOURED.values(), HARMLESS, REFUSED]
FLAGS = {name: flag for group in _GROUPS for flag in group for name in flag.names.split()}
