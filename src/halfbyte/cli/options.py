"""Arguments and options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


Model = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face hub id, a folder, or a .gguf or .pt file.",
        metavar="MODEL",
        show_default=False,
    ),
]
Revision = Annotated[str | None, _option("Model", "A branch, tag or commit on the hub.")]
Adapter = Annotated[str | None, _option("Model", "A LoRA adapter's folder or hub id.")]
Quantize = Annotated[
    str | None,
    _option("Model", "Quantize an unquantized model as it loads.", metavar="int4|int8|nf4"),
]
ChatTemplate = Annotated[
    str | None, _option("Model", "A Jinja template or its file, in place of the model's own.")
]

Device = Annotated[
    str,
    _option("Engine", "Where to compute; auto takes a GPU if it can.", metavar="auto|cpu|cuda[:N]"),
]
Precision = Annotated[
    str, _option("Engine", "exact uses float32 throughout, and is slower.", metavar="fast|exact")
]
Threads = Annotated[int | None, _option("Engine", "By default, all that may be used.")]
TensorParallelSize = Annotated[
    int,
    _option(
        "Engine",
        "Split the model over this many GPUs, or CPU processes.",
        "--tensor-parallel-size",
        "--num-shard",
    ),
]
MaxModelLen = Annotated[int | None, _option("Engine", "The most tokens in prompt and output.")]
MaxNumSeqs = Annotated[int | None, _option("Engine", "The most requests that run at once.")]
MaxNumBatchedTokens = Annotated[int | None, _option("Engine", "The most tokens in one step.")]
KvCacheMemory = Annotated[
    str | None, _option("Engine", "The cache's size, like 2GiB.", metavar="SIZE")
]
KvCacheDtype = Annotated[
    str, _option("Engine", "int8 halves the cache's memory.", metavar="auto|int8")
]

Temperature = Annotated[float | None, _option("Sampling", "0 always takes the likeliest token.")]
TopK = Annotated[int | None, _option("Sampling", "Keep this many of the likeliest tokens.")]
TopP = Annotated[float | None, _option("Sampling", "Keep this much of the probability.")]
MinP = Annotated[float | None, _option("Sampling", "Drop tokens below this share of the best.")]
RepetitionPenalty = Annotated[float | None, _option("Sampling", "Above 1 discourages repeats.")]
MaxTokens = Annotated[int | None, _option("Sampling", "The most new tokens in an answer.")]
Seed = Annotated[int | None, _option("Sampling", "Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _option("Sampling", "End before this text. May be repeated.")]
System = Annotated[str | None, typer.Option(help="A system message.", show_default=False)]
Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image",
        help="An image's file or URL, to go with the first message. May be repeated.",
        metavar="IMAGE",
        show_default=False,
    ),
]


@dataclass(frozen=True)
class Shared:
    """The options that `with_shared_options` adds, as keywords for `LLM` and for `Sampling`."""

    llm: dict[str, Any]
    sampling: dict[str, Any]


_LLM_OPTIONS = {
    "revision": (Revision, None),
    "adapter": (Adapter, None),
    "quantize": (Quantize, None),
    "chat_template": (ChatTemplate, None),
    "device": (Device, "auto"),
    "precision": (Precision, "fast"),
    "threads": (Threads, None),
    "tensor_parallel_size": (TensorParallelSize, 1),
    "max_model_len": (MaxModelLen, None),
    "max_num_seqs": (MaxNumSeqs, None),
    "max_num_batched_tokens": (MaxNumBatchedTokens, None),
    "kv_cache_memory": (KvCacheMemory, None),
    "kv_cache_dtype": (KvCacheDtype, "auto"),
}
_SAMPLING_OPTIONS = {
    "temperature": (Temperature, None),
    "top_k": (TopK, None),
    "top_p": (TopP, None),
    "min_p": (MinP, None),
    "repetition_penalty": (RepetitionPenalty, None),
    "max_tokens": (MaxTokens, None),
    "seed": (Seed, None),
    "stop": (Stop, None),
}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the model and sampling options in place of the command's `shared` parameter."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        llm = {name: values.pop(name) for name in _LLM_OPTIONS}
        sampling = {name: values.pop(name) for name in _SAMPLING_OPTIONS}
        command(shared=Shared(llm, sampling), **values)

    parameters = [p for p in signature(command).parameters.values() if p.name != "shared"]
    parameters += [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in (_SAMPLING_OPTIONS | _LLM_OPTIONS).items()
    ]
    run.__dict__["__signature__"] = Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
