"""The flags of llama.cpp's server, but for those that have our own names."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfbyte.cli.compat import vllm
from halfbyte.cli.flags import Flag, Ignored, Refused, Row, Values
from halfbyte.errors import SettingError
from halfbyte.option_types import (
    COUNT,
    INTEGER,
    SWITCH,
    ValueType,
    boolean,
    choice,
    log_level,
    name_list,
    number,
    secret,
    text,
)
from halfbyte.options import SETTINGS

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan

_QUANTIZED_CACHES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_CACHE_TYPE = choice("f32", "f16", "bf16", *_QUANTIZED_CACHES)
_COUNT_OR_AUTO = replace(COUNT, parse=lambda word: None if word in ("0", "-1") else int(word))
_KEYS = replace(secret("KEY"), parse=lambda word: [*map(secret("").parse, word.split(","))])
_LAYERS = ValueType("N", "a number, auto or all", lambda x: x in ("auto", "all") or int(x) != 0)
_DEBUG = replace(SWITCH, parse=lambda word: log_level("debug" if boolean(word) else "info"))
_BUDGET = ValueType("N", "0 or -1", lambda x: {0: "off", -1: "auto"}.get(int(x), ""), bool)
_OVERRIDES = SETTINGS["override_generation_config"].type
_DEFAULTS = {  # the flags of each key in generation_config.json
    "temperature": "--temp --temperature",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "repetition_penalty": "--repeat-penalty",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
    "typical_p": "--typical --typical-p",
}
_NO_SAMPLER = "halfbyte has no such sampler; remove it"

# fmt: off
FLAGS: tuple[Row, ...] = (
    Flag("-m -hf -hfr --hf-repo", "model"),
    Flag("-hff --hf-file", "hub_file", text("FILE")),
    Flag("-hft", "hf_token"),
    Flag("--offline", "offline", SWITCH),
    Flag("--lora", "adapter"),
    Flag("-md --model-draft --spec-draft-model -hfd -hfrd --spec-draft-hf", "draft"),
    Flag("--spec-type", "spec_type", text("TYPE")),
    Flag("-mm --mmproj", "mmproj", text("FILE")),
    Flag("--no-mmproj", "language_model_only"),
    Flag("--media-path", "folder"),
    Flag("-c --ctx-size", "shared_context", _COUNT_OR_AUTO),
    Flag("-np --parallel", "slots", _COUNT_OR_AUTO),
    Flag("-kvu --kv-unified", "kv_unified", SWITCH),
    Flag("-t --threads", "threads", _COUNT_OR_AUTO),
    Flag("-ngl --gpu-layers --n-gpu-layers", "gpu_layers", _LAYERS),
    Flag("-dev", "device"),
    Flag("-ctk --cache-type-k", "cache_type_k", _CACHE_TYPE),
    Flag("-ctv --cache-type-v", "cache_type_v", _CACHE_TYPE),
    Flag("--chat-template-file", "chat_template"),
    Flag("--chat-template-kwargs", "default_chat_template_kwargs"),
    Flag("--reasoning-format", "reasoning_format", choice("none", "auto", "deepseek")),
    Flag("-rea --reasoning", "thinking", choice("on", "off", "auto")),
    Flag("--reasoning-budget", "thinking", _BUDGET),
    Flag("-a --alias", "served_names", replace(name_list("NAME"), nargs=1)),
    Flag("LLAMA_API_KEY", "api_keys", replace(_KEYS, repeats=True)),
    Flag("LLAMA_ARG_API_KEY_FILE", "api_key_file"),
    Flag("--ssl-key-file", "ssl_keyfile"),
    Flag("--ssl-cert-file", "ssl_certfile"),
    Flag("--cors-origins", "allowed_origins"),
    Flag("-v --verbose", "log_level", _DEBUG),
    Flag("-s", "seed"),
    Flag("-n --predict --n-predict", "max_new_tokens", _COUNT_OR_AUTO),
    *(Flag(flags, key, INTEGER if key == "top_k" else number())
      for key, flags in _DEFAULTS.items()),

    Ignored("--jinja -cb --cont-batching --metrics --no-context-shift", "it is always so", SWITCH),
    Ignored("-fa --flash-attn --mlock --mmap --warmup --swa-full --cache-idle-slots -nocb "
            "--mmproj-offload --op-offload --repack --perf", vllm.OTHER_TUNING, SWITCH),
    Ignored("-b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http --numa --prio "
            "--poll --cache-reuse -cram --cache-ram -dt --defrag-thold --ctx-checkpoints -fit "
            "--fit -fitt --fit-target -lm --load-mode -to --timeout --keep", vllm.OTHER_TUNING),
    Ignored("-sm --split-mode -ts --tensor-split", "--tensor-parallel-size splits a model"),
    Ignored("--draft-max --draft-min --draft-p-min --spec-draft-n-max --spec-draft-n-min "
            "--spec-draft-p-min", "each draft is as long as pays"),
    Ignored("-ngld --gpu-layers-draft --spec-draft-ngl -devd -td -ctkd -ctvd",
            "a draft model runs as the model does"),
    Ignored("--webui --ui", "the chat page is always served, and needs the key", SWITCH),
    Ignored("--slots --props", "there is no such route", SWITCH),
    Ignored("--log-disable --log-colors --log-prefix --log-timestamps", vllm.FIXED_LOG, SWITCH),
    Ignored("-lv --log-verbosity", vllm.FIXED_LOG),

    Refused("-mg --main-gpu", "choose a GPU with --device cuda:N", harmless=("0",)),
    Refused("-ot --override-tensor -ncmoe --n-cpu-moe", vllm.WEIGHTS_STAY, harmless=("0",)),
    Refused("-cmoe --cpu-moe -nkvo --no-kv-offload", vllm.WEIGHTS_STAY, SWITCH),
    Refused("--context-shift", "a prompt is never cut silently; remove it", SWITCH),
    Refused("--embedding --embeddings --rerank --reranking", "only text generation is served",
            SWITCH),
    Refused("--image-min-tokens --image-max-tokens", vllm.IMAGE_SIZE),
    Refused("--grammar --grammar-file -j --json-schema -l --logit-bias", "send it in each request"),
    Refused("--mirostat --dry-multiplier --xtc-probability --dynatemp-range", _NO_SAMPLER,
            harmless=("0", "0.0")),
    Refused("--samplers --sampling-seq --repeat-last-n", _NO_SAMPLER),
)
# fmt: on


def translate(values: Values) -> None:
    """Turns the values that only llama-server has into ours. Our own flags outrank them."""
    get = values.get
    if file := get("hub_file"):
        values["model"] = f"{values['model'].partition(':')[0]}:{file}"
    if slots := get("slots"):
        values.setdefault("max_num_seqs", slots)
    if context := get("shared_context"):  # there the slots divide it, unless they share one cache
        values.setdefault("max_model_len", context // (1 if get("kv_unified") else slots or 1))
    if get("device") == "none":
        values["device"] = "cpu"
    elif gpu := re.fullmatch(r"CUDA(\d+)", get("device", "")):
        values["device"] = f"cuda:{gpu[1]}"
    if get("gpu_layers") is False:
        values.setdefault("device", "cpu")
    elif "gpu_layers" in values:
        values.notes.append(
            f"{values.spelling('gpu_layers')} has no effect: a GPU, if one is used, takes every "
            "layer."
        )
    if types := values.of(("cache_type_k", "cache_type_v")):
        both = sum(each in _QUANTIZED_CACHES for each in types.values()) == 2
        ours = values.setdefault("kv_cache_dtype", "int8" if both else "auto")
        flags = " and ".join(map(values.spelling, types))
        values.notes.append(f"For {flags}, the cache is that of --kv-cache-dtype {ours}.")
    if get("spec_type") == "none":
        values.setdefault("draft", "off")
    elif "spec_type" in values:
        values.notes.append(f"{values.spelling('spec_type')} has no effect: --draft chooses that.")
    if get("reasoning_format") == "none":
        values.setdefault("reasoning_parser", "none")
    if get("thinking", "auto") != "auto":
        thinks = values["thinking"] == "on"
        _add_under(values, "default_chat_template_kwargs", {"enable_thinking": thinks})
    defaults = {key: get(key) for key in (*_DEFAULTS, "max_new_tokens") if get(key) is not None}
    for key, value in defaults.items():  # each is checked under the flag that gave it
        use = values.given[key]._replace(type=_OVERRIDES, words=[json.dumps({key: value})])
        _add_under(values, "override_generation_config", use.value())


def _add_under(values: Values, name: str, entries: dict[str, Any]) -> None:
    values[name] = entries | values.get(name, {})


def check_projector(mmproj: str | None, plan: "LoadPlan") -> None:
    """Refuses an --mmproj unless it names the file that is found beside the model anyway."""
    if mmproj and os.path.realpath(Path(mmproj).expanduser()) not in map(
        os.path.realpath, plan.files
    ):
        reason = plan.vision_problem or "Put it in the model's folder, as the only mmproj file."
        raise SettingError(f"--mmproj {mmproj} is not the vision part that is found. {reason}")
