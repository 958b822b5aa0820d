"""`halfbyte bench`: how fast this model runs on this machine."""

from typing import cast

import typer

from halfbyte.cli import options


def bench(
    model: options.Model,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    precision: options.Precision = "fast",
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
) -> None:
    """Measure decoding, prefill and batched speed, on random prompts."""
    from halfbyte.backends.protocol import Precision
    from halfbyte.frontend import speed
    from halfbyte.options import Settings

    settings = Settings(
        model=model,
        revision=revision,
        adapter=adapter,
        quantize=quantize,
        device=device,
        precision=cast(Precision, precision),  # Settings checks it
        threads=threads,
        tensor_parallel_size=tensor_parallel_size,
    )
    with speed.Stopwatch(settings) as stopwatch:
        typer.echo(f"{model} on {stopwatch.device}\n")
        decoding = stopwatch.time(speed.DECODING).decode_rate
        _show("One stream, decoding", decoding, "tokens/s")
        prefill = stopwatch.time(speed.PREFILL)
        _show(
            f"Prefill of {prefill.workload.prompt_tokens} tokens", prefill.prefill_rate, "tokens/s"
        )
        crowd = speed.CROWD
        _show(
            f"{crowd.streams} prompts, {crowd.prompt_tokens} tokens in, {crowd.decode_steps} out",
            stopwatch.time(crowd).total_rate,
            "tokens/s, in and out together",
        )
        bandwidth = stopwatch.measure_bandwidth()
        share = decoding * stopwatch.bytes_per_step / bandwidth
        _show("Memory bandwidth", bandwidth / 1e9, f"GB/s, of which decoding reaches {share:.0%}")


def _show(work: str, figure: float, unit: str) -> None:
    typer.echo(f"{work:<38}{figure:>9.1f} {unit}")
