"""Every option, declared once: its name, type, default, help and check.

Flags, config files and --help derive from these declarations. Every command imports this module
before it reads its arguments, so it imports nothing slow.
"""

import codecs
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from halfbyte.errors import ContextLengthError, RequestError, SettingError
from halfbyte.images.policy import MediaPolicy
from halfbyte.option_types import (
    COUNT,
    INTEGER,
    JSON_OBJECT,
    LOG_LEVEL,
    SCALED_COUNT,
    SWITCH,
    VERBATIM,
    Option,
    ValueType,
    choice,
    from_json,
    name_list,
    number,
    options_of,
    secret,
    text,
    trimmed,
    whole,
)
from halfbyte.quant.methods import METHODS, Method

if TYPE_CHECKING:
    from halfbyte.backends.protocol import CacheType, Precision

DRAFT_KINDS = ("auto", "off", "lookup", "mtp")
GROUP_SIZES = (16, 32, 64, 128)
_TEXT_BODY_BYTES = 16 * 2**20
_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Returns the bytes in a number, or in "512MB" (powers of 1000) or "4GiB" (of 1024)."""
    if not isinstance(size, str):
        return size
    if not (match := _SIZE.fullmatch(size.strip())):
        raise SettingError(f"{size!r} is not a size; write one like 512MB or 4GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return int(float(number) * unit)


def _generation_overrides(word: str) -> dict[str, Any]:
    from halfbyte.checkpoint.generation import checked_overrides  # slow to import

    return checked_overrides(from_json(word, dict))


def _image_count(word: str) -> int:
    """Reads a number, image=4,video=0, {"image": 4} or {"image": {"count": 4}}."""
    if word.lstrip().startswith("{"):
        limits = from_json(word, dict)
    elif "=" in word:
        limits = dict(part.strip().partition("=")[::2] for part in word.split(","))
    else:
        limits = {"image": word}
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise SettingError(f"it limits 'image', not {min(unknown)!r}")
    limit = limits.get("image", {})
    if isinstance(limit, dict):
        limit = limit.get("count", MediaPolicy.max_images)
    return int(str(limit))


def _draft(word: str) -> str:
    """Reads a kind or a model, or the number of tokens that other servers take instead."""
    if (word := trimmed(word)).isdecimal():
        return "auto" if int(word) else "off"
    return word.lower() if word.lower() in DRAFT_KINDS else word


def _named_adapters(word: str) -> list[tuple[str, str]]:
    """Reads NAME=PATH, a PATH that is its own name, vLLM's JSON, or a JSON object of paths."""
    if not word.lstrip().startswith("{"):
        name, equals, path = word.partition("=")
        return [(trimmed(name), trimmed(path if equals else name))]
    given = from_json(word, dict)
    if not given.keys() & {"name", "path"}:
        return list(given.items())
    if unknown := given.keys() - {"name", "path", "base_model_name", "is_3d_lora_weight"}:
        raise SettingError(f'it takes "name" and "path", not {min(unknown)!r}')
    return [(given.get("name", ""), given.get("path", ""))]


def _are_named_adapters(pairs: object) -> bool:
    return isinstance(pairs, tuple | list) and all(
        isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(x, str) and x for x in pair)
        for pair in pairs
    )


def _is_ray_address(address: str) -> bool:
    match = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d+)", address)
    return match is not None and int(match[1] or 0) < 2**16


def _schema(word: str) -> Any:
    try:
        is_inline = word.lstrip().startswith("{")
        return from_json(
            word if is_inline else Path(word).expanduser().read_text("utf-8-sig"), dict
        )
    except (OSError, json.JSONDecodeError) as error:
        raise SettingError(getattr(error, "strerror", f"it is not valid JSON: {error}")) from None


def _encoding(word: str) -> str:
    try:
        "".encode(word)  # unlike lookup, it refuses codecs that are not for text
    except LookupError:
        raise ValueError from None
    return codecs.lookup(word).name


# fmt: off
_QUANTIZE = replace(choice(*METHODS),
                    expected="int4, int8 or nf4 (a quantized checkpoint needs no option)")
_FOLDER = ValueType("FOLDER", "a path",
                    lambda word: Path(word).expanduser().absolute() if word else None)
_FILE = ValueType("FILE", "a path", lambda word: Path(trimmed(word)).expanduser().absolute())
_KEYS = ValueType("KEY", "key names, with commas between them",
                  lambda word: [trimmed(key) for key in word.split(",")],
                  lambda x: isinstance(x, tuple | list) and all(isinstance(k, str) for k in x),
                  repeats=True)
_IMAGE_COUNT = replace(whole(0), parse=_image_count, takes_mapping=True,
                       expected='a whole number from 0 up, written 4, image=4 or {"image": 4}')
_DRAFT = ValueType("SOURCE", f"{', '.join(DRAFT_KINDS)}, or a model's hub id or path", _draft,
                   lambda x: isinstance(x, str) and x != "")
NAMED_ADAPTERS = ValueType("NAME=PATH", "names, each with an adapter's folder or hub id",
                           _named_adapters, _are_named_adapters, nargs="+", repeats=True,
                           takes_mapping=True)
_DELIMITER = ValueType("CHARACTER", "one character, or tab",
                       lambda word: "\t" if word.lower() in ("tab", r"\t") else word,
                       lambda x: len(x) == 1 and x not in '"\r\n', verbatim=True)
_RAY_ADDRESS = ValueType("ADDRESS", "auto or the head node's HOST:PORT, like 10.0.0.1:6379, and "
                         "this machine must be one of the cluster's nodes", str, _is_ray_address)


@dataclass(frozen=True)
class Settings:
    """The options of a model and its engine. None always means "choose for me"."""

    model: Annotated[str, Option(
        replace(text("MODEL"), expected="a hub id or a path",
                allows=lambda x: isinstance(x, str) and x != ""),
        "A Hugging Face hub id, a folder, or a .gguf or .pt file.")]
    revision: Annotated[str | None, Option(
        text("NAME"), "A branch, tag or commit on the hub.")] = None
    adapter: Annotated[str | None, Option(
        text("PATH"),
        "A LoRA adapter's path or hub id, or none to ignore one that lies beside the weights.",
        )] = None
    adapters: Annotated[Sequence[tuple[str, str]], Option(
        NAMED_ADAPTERS, "LoRA adapters that a request may choose, by giving NAME as its model.",
        "--lora-modules --adapters")] = ()
    ignore_config_keys: Annotated[Sequence[str], Option(
        _KEYS, "Load a checkpoint although its config sets these keys, which halfbyte does not "
        "know.")] = ()
    tokenizer: Annotated[str | None, Option(
        text("PATH"), "A folder or hub id whose tokenizer replaces the model's own.")] = None
    hf_overrides: Annotated[Mapping[str, Any] | None, Option(
        JSON_OBJECT, 'Entries to lay over config.json, like {"rope_theta": 1e6}.',
        changes_output=True)] = None
    language_model_only: Annotated[bool, Option(
        SWITCH, "Serve only text, and leave a model's vision part unloaded.",
        server_only=True)] = False
    quantize: Annotated[Method | None, Option(
        _QUANTIZE, "Quantize an unquantized model as it loads.", changes_output=True)] = None
    device: Annotated[str, Option(
        text("DEVICE"), "cpu, cuda, cuda:N, or auto for a GPU if one can be used.")] = "auto"
    precision: Annotated["Precision", Option(
        choice("fast", "exact"), "exact uses float32 throughout, and is slower.",
        changes_output=True)] = "fast"
    draft: Annotated[str, Option(
        _DRAFT, "Speculative decoding, which changes no output: auto, off, lookup, or a smaller "
        "model with the same tokenizer.")] = "auto"
    threads: Annotated[int | None, Option(
        COUNT, "CPU threads, over all ranks. By default, one for each usable core.")] = None
    tensor_parallel_size: Annotated[int, Option(
        COUNT, "Split the model over this many GPUs, or CPU processes.",
        "--tensor-parallel-size --num-shard", changes_output=True)] = 1
    max_model_len: Annotated[int | None, Option(
        SCALED_COUNT, "The most tokens in a prompt and its output, like 8192 or 32K. By default, "
        "as many as fit.", changes_output=True)] = None
    max_num_seqs: Annotated[int | None, Option(
        COUNT, "The most sequences that run at once.")] = None
    max_num_batched_tokens: Annotated[int | None, Option(
        SCALED_COUNT, "The most tokens in one step.")] = None
    kv_cache_memory: Annotated[int | None, Option(
        replace(COUNT, metavar="SIZE", parse=parse_size),
        "The KV cache's size, like 4GiB. By default, what is free.")] = None
    kv_cache_dtype: Annotated["CacheType", Option(
        choice("auto", "int8"), "int8 halves the cache's memory.", changes_output=True)] = "auto"
    memory_utilization: Annotated[float | None, Option(
        number("above 0 and at most 1", lambda x: 0 < x <= 1),
        "The share of a GPU's memory, or of a CPU's free memory, for weights and cache.",
        "--gpu-memory-utilization", server_only=True)] = None
    prefix_caching: Annotated[bool, Option(
        SWITCH, "On, unless you give --no-enable-prefix-caching.",
        "--enable-prefix-caching", server_only=True)] = True
    chat_template: Annotated[str | None, Option(
        VERBATIM, "A Jinja template or its file, in place of the model's own.")] = None
    default_chat_template_kwargs: Annotated[Mapping[str, Any] | None, Option(
        JSON_OBJECT, 'Variables for the template, like {"enable_thinking": false}.',
        changes_output=True)] = None
    reasoning_parser: Annotated[str | None, Option(
        replace(text("NAME"), parse=lambda word: trimmed(word).lower()),
        "none leaves a model's thought in its answer. By default its markers are detected.",
        changes_output=True)] = None
    generation_config: Annotated[str, Option(
        text("SOURCE"),
        "Where sampling defaults come from: auto (the model), none, a folder or a hub id.",
        changes_output=True)] = "auto"
    override_generation_config: Annotated[Mapping[str, Any] | None, Option(
        replace(JSON_OBJECT, parse=_generation_overrides),
        'Sampling defaults to change, like {"temperature": 0.2}.', changes_output=True)] = None
    seed: Annotated[int | None, Option(
        replace(whole(0), parse=lambda word: None if word == "-1" else int(word)),
        "Requests with no seed get theirs from this, so the same series of them repeats.",
        server_only=True)] = None

    def __post_init__(self) -> None:
        for name, option in SETTINGS.items():
            value = getattr(self, name)
            unset = value is None and option.default is None and name != "model"
            if not (unset or option.type.allows(value)):
                raise SettingError(f"{name} must be {option.type.expected}, not {value!r}.")
        for name, count in Counter(name for name, _ in self.adapters).items():
            if count > 1 or name == self.model:
                raise SettingError(f"The name {name!r} is taken twice; give each adapter its own.")


@dataclass(frozen=True)
class Limits:
    """What a request may ask for. Each default is above what real clients send."""

    max_concurrent_requests: Annotated[int, Option(
        COUNT, "Requests running or waiting.")] = 1024
    max_input_tokens: Annotated[int | None, Option(
        COUNT, "Tokens in a prompt. By default, the context.")] = None
    max_body_bytes: Annotated[int | None, Option(
        COUNT, "Bytes in a body. By default 16 MiB, or 80 MiB for a model that takes images.",
        "--payload-limit")] = None
    max_prompts: Annotated[int, Option(
        COUNT, "Prompts in one request.", "--max-client-batch-size")] = 1024
    max_logprobs: Annotated[int, Option(whole(0), "Alternatives in logprobs.")] = 20
    max_stop_sequences: Annotated[int, Option(whole(0), "Stop strings.")] = 64
    max_best_of: Annotated[int, Option(COUNT, "TGI's best_of.")] = 8
    max_top_n_tokens: Annotated[int, Option(whole(0), "TGI's top_n_tokens.")] = 20
    grammars: bool = True  # whether a schema, regex or grammar may constrain the output
    max_json_depth: int = 64
    max_json_items: int = 300_000  # a body's arrays, objects and strings, which are slow to parse
    max_json_values: int = 1_200_000  # those and numbers
    max_schema_bytes: int = 256 * 1024  # a JSON schema, regex or grammar; all tools together
    max_n: int = 128  # choices for one prompt
    max_queued_sequences: int = 8192  # prompts times choices, over all requests
    max_unread_tokens: int = 16_384  # generated for a request whose client has stopped reading
    max_queued_image_bytes: int = 2 * 2**30  # of prepared pixels, over all requests
    media: MediaPolicy = field(default_factory=MediaPolicy)

    def body_bytes(self, *, with_images: bool) -> int:
        if self.max_body_bytes is not None:
            return self.max_body_bytes
        in_base64 = self.media.max_total_bytes * 4 // 3
        return _TEXT_BODY_BYTES + (in_base64 if with_images else 0)

    def check_sequences(self, count: int) -> None:
        if count > self.max_queued_sequences:
            raise RequestError(
                f"The request asks for {count} sequences (prompts times n), and the limit is "
                f"{self.max_queued_sequences}; split it into several."
            )

    def check_input(self, tokens: int) -> None:
        if self.max_input_tokens is not None and tokens > self.max_input_tokens:
            remedy = "shorten it, or raise --max-input-tokens"
            raise ContextLengthError(tokens, self.max_input_tokens, remedy)


@dataclass(frozen=True)
class ServerConfig:
    settings: Settings
    limits: Limits = field(default_factory=Limits)
    host: Annotated[str, Option(text("ADDRESS"), "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(whole(0, 65535), "The port; 0 takes a free one.")] = 8000
    api_keys: Annotated[tuple[str, ...], Option(
        replace(secret("KEY"), nargs="+"), "Clients must send one of these as a bearer token.",
        "--api-key")] = field(default=(), repr=False)
    served_names: Annotated[tuple[str, ...], Option(
        replace(text("NAME"), nargs="+"), "What requests call the model. By default, MODEL.",
        "--served-model-name")] = ()
    allowed_origins: Annotated[tuple[str, ...], Option(
        name_list("ORIGIN"), "Web origins whose pages may call the server.")] = ()
    allow_credentials: Annotated[bool, Option(
        SWITCH, "Those pages may send cookies and HTTP authentication.")] = False
    allowed_hosts: Annotated[tuple[str, ...], Option(
        name_list("HOST"),
        "Other names by which clients may reach a server that has no key.")] = ()
    adapter_folder: Annotated[Path | None, Option(
        _FOLDER, "Clients may load and unload adapters, from under this folder.")] = None
    ssl_certfile: Annotated[Path | None, Option(
        _FILE, "Serve HTTPS with this PEM certificate chain.")] = None
    ssl_keyfile: Annotated[Path | None, Option(
        _FILE, "The certificate's private key, if its file does not hold it.")] = None
    ssl_ca_certs: Annotated[Path | None, Option(
        _FILE, "The authorities that sign clients' certificates.")] = None
    ssl_cert_reqs: Annotated[int, Option(
        whole(0, 2), "Clients' certificates are ignored (0), checked if sent (1) or required (2).",
        )] = 0
    ssl_ciphers: Annotated[str | None, Option(
        text("LIST"), "An OpenSSL cipher list, for TLS 1.2.")] = None
    forwarded_allow_ips: Annotated[tuple[str, ...], Option(
        name_list("ADDRESS"), "Proxies, by address or network, whose X-Forwarded-For is believed.",
        "--forwarded-allow-ips FORWARDED_ALLOW_IPS")] = ()
    log_format: Annotated[str, Option(
        choice("text", "json"), "json writes each line of the log as an object.")] = "text"
    # The default is within the 30 s that Kubernetes allows before SIGKILL.
    shutdown_timeout: Annotated[float, Option(
        number("from 0 up", lambda x: x >= 0),
        "Seconds that requests get to finish after SIGTERM.")] = 25.0
    replicas: Annotated[int | None, Option(
        COUNT, "Serve this many copies of the model behind one port, on Ray Serve.")] = None
    ray_address: Annotated[str | None, Option(
        _RAY_ADDRESS, "A running Ray cluster, as HOST:PORT or auto, in place of a local one.",
        )] = None

    def __post_init__(self) -> None:
        if taken := set(self.served_names).intersection(name for name, _ in self.settings.adapters):
            raise SettingError(f"{min(taken)!r} names the model and an adapter; rename one.")
        if self.adapter_folder and self.replicas:
            raise SettingError(
                "--adapter-folder cannot be used with replicas, since a request reaches only one; "
                "name the adapters in --lora-modules."
            )
        if self.adapter_folder and not self.adapter_folder.is_dir():
            raise SettingError(f"--adapter-folder {self.adapter_folder} is not a folder; make it.")

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_names or (self.settings.model,)


@dataclass(frozen=True)
class Quantizing:
    """How `quantize` rounds a model."""

    calibration: Annotated[str | None, Option(
        text("FILE"), "A text, or JSON Lines of chats, on which GPTQ corrects the error.")] = None
    calibration_tokens: Annotated[int, Option(
        SCALED_COUNT, "The most tokens to take from that file.")] = 65_536
    group_size: Annotated[int | None, Option(
        ValueType("N", "16, 32, 64 or 128", int, GROUP_SIZES.__contains__),
        "Weights that share a scale. By default 32; more is smaller and less exact.")] = None


SETTINGS = options_of(Settings)
ENGINE = {name: option for name, option in SETTINGS.items() if not option.server_only}
"""The settings that `LLM` takes."""
ONE_MODEL = {name: option for name, option in ENGINE.items() if name != "adapters"}
"""Those of a command whose requests cannot name an adapter."""

# Fields of `Sampling`, which checks them.
SAMPLING = {
    "temperature": Option(number(), "0 always takes the likeliest token."),
    "top_k": Option(INTEGER, "Keep this many of the likeliest tokens."),
    "top_p": Option(number(), "Keep this much of the probability."),
    "min_p": Option(number(), "Drop tokens below this share of the best."),
    "repetition_penalty": Option(number(), "Above 1 discourages repeats."),
    "max_tokens": Option(INTEGER, "The most new tokens in an answer."),
    "seed": Option(INTEGER, "Makes sampling repeatable."),
    "json_schema": Option(replace(JSON_OBJECT, parse=_schema, expected="a JSON object or its file"),
                          "Every answer is JSON that fits this schema, or the one in this file."),
    "stop": Option(replace(VERBATIM, repeats=True), "End before this text. May be repeated."),
    "skip_special_tokens": Option(SWITCH, "On, unless you give --no-skip-special-tokens."),
}

# Fields of `MediaPolicy`, which checks them.
MEDIA = {
    "domains": Option(replace(text("HOST"), nargs="+"), "Images may be fetched from these hosts.",
                      "--allowed-media-domains"),
    "folder": Option(_FOLDER, "Messages may name images in this folder, by file: URLs.",
                     "--allowed-local-media-path"),
    "max_images": Option(_IMAGE_COUNT, 'Images in a prompt, like 4, image=4 or {"image": 4}.',
                         "--limit-mm-per-prompt", MediaPolicy.max_images, server_only=True),
}

# What `serve` sets up in its processes before it loads anything.
SERVER_PROCESS = {
    "config": Option(text("FILE"), "A YAML file of these flags."),
    "log_level": Option(LOG_LEVEL, "debug, info, warning or error.", default="info"),
    "download_dir": Option(text("FOLDER"), "Where downloads from the hub are kept."),
    "api_key_file": Option(_FILE, "A file of keys, one a line, in addition to --api-key."),
    "hf_token": Option(secret("TOKEN"), "For gated and private models."),
    "enforce_eager": Option(SWITCH, "On a GPU, use no CUDA graphs."),
    "disable_custom_kernels": Option(SWITCH, "On a GPU, use plain PyTorch in place of Triton."),
}

CHAT = {
    "system": Option(VERBATIM, "A system message."),
    "image": Option(replace(text("IMAGE"), repeats=True),
                    "An image's file or URL, to go with the first message. May be repeated."),
}
GENERATE = {
    "prompt": Option(replace(VERBATIM, metavar="PROMPT"), "The prompt, or - for standard input."),
    "raw": Option(SWITCH, "Continue the text as it is, with no chat template."),
}
INSPECT = {"json": Option(SWITCH, "Print the report as JSON.")}
PERPLEXITY = {
    "text": Option(text("FILE"), "A text; JSON Lines of chats, whose answers are scored; or -."),
    "against": Option(text("BASE"), "A model with the same vocabulary to compare with."),
    **INSPECT,
}
QUANTIZE = {"output": Option(text("DIR"), "A new or empty folder."), **options_of(Quantizing)}
BATCH = {
    "src": Option(text("FILE"), "The prompts, or - for standard input."),
    "output": Option(text("FILE"), "The answers, or - for standard output.", default="-"),
    "format": Option(choice("text", "jsonl", "openai", "csv", "tsv", "parquet"),
                     "By default, as the input's name and first lines suggest."),
    "encoding": Option(ValueType("NAME", "an encoding like utf-8, utf-16-le or cp1252", _encoding),
                       "The input's, if it is not UTF-8 and has no byte order mark."),
    "column": Option(text("NAME"), "The column, or field of JSON Lines, that holds the prompts."),
    "prompt_template": Option(VERBATIM, "Makes each prompt from columns, like 'Translate {text}'."),
    "delimiter": Option(_DELIMITER, "A table's, if its header does not show it."),
    "chat": Option(SWITCH, "Put each prompt through the chat template, as a user's message."),
    "system": Option(VERBATIM, "A system message, for conversations that have none."),
    "final_answer": Option(choice("replace", "continue"), "For a chat that ends with the "
                           "assistant's message: answer in its place, or go on from it."),
    "ignore_fields": Option(replace(name_list("NAME"), nargs=1), "Fields or columns that are your "
                            "data, although they are named like settings. Takes commas."),
    "config": Option(text("FILE"), "A YAML file of these flags. Brings translate.py's defaults."),
    "restart_if_changed": Option(SWITCH, "Discard saved answers that belong to a different run."),
}
# fmt: on
