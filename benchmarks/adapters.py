"""Throughput with many adapters in use at once, against the base's.

    python -m benchmarks.adapters [MODEL] [--adapters 8] [--rank 16] [--streams 8 32 64]

Each adapter has random weights on every projection. The same streams run in turns on the base, and
spread evenly over the adapters; each figure is the median of those pairs' ratios. MODEL is any
dense checkpoint, and is quantized to 4 bits if it is not quantized.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from halfbyte import LLM, Sampling
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.models.decoder import NAMES
from halfbyte.runtime.planner import plan_checkpoint

ROLES = ("q", "k", "v", "o", "gate", "up", "down")


def write_adapter(plan: LoadPlan, folder: Path, rank: int, seed: int) -> Path:
    rng, tensors = np.random.default_rng(seed), {}
    for index, layer in enumerate(plan.layers):
        for role in ROLES:
            outputs, inputs = layer.matrix(role).shape
            module = f"base_model.model.model.layers.{index}.{NAMES[role].hugging_face}"
            for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = 0.01 * rng.standard_normal(shape, np.float32)
                tensors[f"{module}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def tokens_a_second(llm: LLM, names: list[str | None], prompt: int, output: int) -> float:
    """Runs a stream for each name, on prompts that no cache holds."""
    prompts = np.random.default_rng().integers(3, 500, (len(names), prompt)).tolist()
    started = time.perf_counter()
    llm.generate(prompts, Sampling(max_tokens=output, ignore_eos=True), adapter=names)
    return len(names) * (prompt if output == 1 else output) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--tokens", type=int, default=16, help="written by each stream")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    plan = plan_checkpoint(args.model)
    with tempfile.TemporaryDirectory() as folder:
        adapters = {
            str(seed): write_adapter(plan, Path(folder, str(seed)), args.rank, seed)
            for seed in range(args.adapters)
        }
        method = None if plan.quantized else "int4"
        llm = LLM(args.model, adapters=adapters, quantize=method, draft="off", device=args.device)
    loads = [(f"{count} streams", count, 1, args.tokens) for count in args.streams]
    print(f"{'':14}{'base':>10}{'adapters':>10}{'ratio':>8}  (tokens a second)")
    for label, count, *lengths in [*loads, ("prompts", args.adapters, 64, 1)]:
        spread: list[str | None] = [str(index % args.adapters) for index in range(count)]
        pairs = [
            [tokens_a_second(llm, names, *lengths) for names in ([None] * count, spread)]
            for _ in range(args.rounds)
        ]
        base, adapted = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(own / plain for plain, own in pairs)
        print(f"{label:14}{base:10.0f}{adapted:10.0f}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
