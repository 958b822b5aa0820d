"""`halfbyte inspect`: will this model run here, and if not, why?"""

import json
from typing import Annotated, cast

import typer

from halfbyte.cli import options

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
KvCacheDtype = Annotated[
    str,
    typer.Option(
        help="How the server would store keys and values.",
        metavar="auto|int8",
        rich_help_panel="Engine",
    ),
]


def inspect(
    model: options.Model,
    as_json: Json = False,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    quantize: options.Quantize = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    precision: options.Precision = "fast",
    tensor_parallel_size: options.TensorParallelSize = 1,
    max_model_len: options.MaxModelLen = None,
    kv_cache_memory: options.KvCacheMemory = None,
    kv_cache_dtype: KvCacheDtype = "auto",
) -> None:
    """Say whether a model will run here, and if not why, without fetching or loading weights."""
    from halfbyte.backends.protocol import CacheType, Precision
    from halfbyte.inspection.report import build_report
    from halfbyte.options import Settings, parse_size

    settings = Settings(
        model,
        revision=revision,
        adapter=adapter,
        quantize=quantize,
        chat_template=chat_template,
        device=device,
        precision=cast(Precision, precision),  # Settings checks it
        tensor_parallel_size=tensor_parallel_size,
        max_model_len=max_model_len,
        kv_cache_memory=None if kv_cache_memory is None else parse_size(kv_cache_memory),
        kv_cache_dtype=cast(CacheType, kv_cache_dtype),
    )
    report = build_report(settings)
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        from halfbyte.inspection.view import show

        show(report)
    raise typer.Exit(0 if report.loads else 1)
