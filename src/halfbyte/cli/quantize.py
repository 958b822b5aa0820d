"""`halfbyte quantize`: a model and its adapter in, a 4-bit checkpoint out."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from halfbyte import machine, options
from halfbyte.cli.command import Command
from halfbyte.cli.flags import UsageError

_OF_THE_MODEL = ("model", "revision", "adapter", "tokenizer", "ignore_config_keys", "threads")

COMMAND = Command(
    synopsis="halfbyte quantize MODEL --output DIR",
    description="""Writes a model as compressed-tensors W4A16, with any adapter merged in.

  halfbyte quantize ./model --adapter ./lora --calibration train.jsonl --output ./model-w4a16""",
    sections={
        "Output": options.QUANTIZE,
        "Model": {name: options.ENGINE[name] for name in _OF_THE_MODEL},
    },
)


def quantize(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments)
    if "output" not in values:
        raise UsageError("Give --output: a new or empty folder for the quantized model.")
    if "calibration_tokens" in values and "calibration" not in values:
        raise UsageError("--calibration-tokens needs --calibration, which names the text.")
    if "numpy" not in sys.modules:  # only this command multiplies with its BLAS
        os.environ["OPENBLAS_NUM_THREADS"] = str(values.get("threads") or machine.usable_cores())
    from halfbyte.compression import quantize as writing
    from halfbyte.runtime.memory import format_bytes

    settings = options.Settings(**values.of(_OF_THE_MODEL))
    chosen = values.of(options.QUANTIZE)
    output = Path(chosen.pop("output")).expanduser().resolve()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        size, group_size, tokens = writing.quantize(settings, options.Quantizing(**chosen), output)
    finally:
        signal.signal(signal.SIGTERM, before)
    how = f"calibrated on {tokens:,} tokens" if tokens else "with no calibration"
    print(f"Wrote {output}: {format_bytes(size)}, 4 bits in groups of {group_size}, {how}.")
    return 0
