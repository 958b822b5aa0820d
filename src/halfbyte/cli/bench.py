"""`halfbyte bench`: how fast this model runs on this machine."""

from collections.abc import Sequence

from halfbyte import options
from halfbyte.cli.command import Command

COMMAND = Command(
    synopsis="halfbyte bench MODEL",
    description="""Measures decoding, prefill and batched speed on random prompts, and drafts.

  halfbyte bench HuggingFaceTB/SmolLM2-360M-Instruct --quantize int4""",
    sections={"Model and engine": options.ONE_MODEL},
)


def bench(arguments: Sequence[str]) -> int:
    settings = options.Settings(**COMMAND.read(arguments).of(options.ONE_MODEL))
    from halfbyte.frontend import speed

    with speed.Stopwatch(settings) as stopwatch:
        print(f"{settings.model} on {stopwatch.device}\n", flush=True)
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
        if drafts := stopwatch.time_drafts():
            counts = f"{drafts.accepted} of {drafts.drafted} accepted"
            unit = f"tokens/s, {drafts.gain:.2f}x with drafts ({counts})"
            _show("One stream, copying code", drafts.decode_rate, unit)
        bandwidth = stopwatch.measure_bandwidth()
        share = decoding * stopwatch.bytes_per_step / bandwidth
        _show("Memory bandwidth", bandwidth / 1e9, f"GB/s, of which decoding reaches {share:.0%}")
    return 0


def _show(work: str, figure: float, unit: str) -> None:
    print(f"{work:<38}{figure:>9.1f} {unit}", flush=True)
