"""A checkpoint of Mistral Small 3.2's shape loads with no flags, and answers text and an image.

    python -m benchmarks.small_3

The weights are random, in W4A16; the file takes 14 GiB in a temporary folder. It prints the peak
memory against the file's size, and what `--max-model-len 92500` does with each type of cache.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import get_args

import numpy as np
from PIL import Image

from benchmarks.random_small_3 import LAYERS, random_small_3
from benchmarks.resident import peak_resident, resident
from halfbyte import LLM, Sampling
from halfbyte.backends.protocol import BackendOptions, CacheType
from halfbyte.backends.select import open_backend
from halfbyte.errors import SettingError
from halfbyte.runtime.memory import MemoryLimits, format_bytes, plan_memory
from halfbyte.runtime.planner import plan_checkpoint

CONTEXT = 92_500
TOKENS = 8


def report_long_context(model: Path) -> None:
    plan = plan_checkpoint(model)
    for cache_type in get_args(CacheType):
        backend = open_backend("cpu", BackendOptions(threads=1, cache_type=cache_type))
        try:
            memory = plan_memory(plan, backend, None, MemoryLimits(max_model_len=CONTEXT))
        except SettingError as error:
            verdict = f"refused. {error}"
        else:
            needed = format_bytes(memory.blocks_for(CONTEXT) * memory.block_bytes)
            verdict = f"they fit, in {needed}. {memory.vision_problem or 'So does the tower.'}"
        print(f"{CONTEXT:,} tokens with --kv-cache-dtype {cache_type}: {verdict}")


def answer(llm: LLM, label: str, content: object) -> None:
    messages = [{"role": "user", "content": content}]
    start = time.perf_counter()
    completion = llm.chat(messages, Sampling(temperature=0, max_tokens=TOKENS, ignore_eos=True))
    seconds = time.perf_counter() - start
    print(
        f"{label}: {len(llm.tokenize(messages))} prompt tokens and "
        f"{len(completion.token_ids)} new ones in {seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--side", type=int, default=112, help="of the image, in pixels")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint for the next run")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")

    with tempfile.TemporaryDirectory() as temporary:
        model = random_small_3(options.folder or Path(temporary), options.layers)
        size = (model / "model.safetensors").stat().st_size
        report_long_context(model)
        start = time.perf_counter()
        with LLM(model, device="cpu", draft="off") as llm:
            print(f"Loaded {format_bytes(size)} in {time.perf_counter() - start:.1f} s")
            answer(llm, "Text", "Why is the sky blue?")
            pixels = np.random.default_rng(0).integers(0, 256, (options.side, options.side, 3))
            image = Image.fromarray(pixels.astype(np.uint8))
            answer(llm, "Image", [{"type": "image", "image": image}, {"type": "text", "text": "?"}])
            for label, held in (("Resident", resident()), ("Peak", peak_resident())):
                print(f"{label} memory: {format_bytes(held)}, {held / size:.2f} times the file")


if __name__ == "__main__":
    main()
