"""CodeLlama-34B's layers, as GPTQ with act-order and groups of 32, on one rank and on two.

    python -m benchmarks.shards

Weights are random, and the vocabulary is tiny. What a layer takes in a process is the difference in
its resident memory, after generating, between a model of several layers and a model of one. Each of
two ranks may take 60% of what one takes, and their logits must agree within 1e-4 in `exact`.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.random_models import gptq
from halfbyte import LLM, Sampling
from tests.support.tiny import tiny_config, write_checkpoint

HIDDEN, INNER, HEADS, KV_HEADS, GROUP = 8192, 22_016, 64, 8, 32
ALLOWED_SHARE, ALLOWED_DIFFERENCE = 0.6, 1e-4
PROMPT_TOKENS, NEW_TOKENS = 128, 16
MIB = 1 << 20


@dataclass(frozen=True)
class Run:
    load_seconds: float
    resident: list[int]  # of each rank
    prefill_rate: float
    decode_rate: float


def write_model(folder, layers, shrink):
    hidden, inner = HIDDEN // shrink, INNER // shrink // GROUP * GROUP
    keys, ones = hidden // HEADS * KV_HEADS, np.ones(hidden, np.float16)
    config = tiny_config(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        quantization_config={"quant_method": "gptq", "group_size": GROUP, "desc_act": True},
    )
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, shape in {
        "self_attn.q": (hidden, hidden),
        "self_attn.k": (keys, hidden),
        "self_attn.v": (keys, hidden),
        "self_attn.o": (hidden, hidden),
        "mlp.gate": (inner, hidden),
        "mlp.up": (inner, hidden),
        "mlp.down": (hidden, inner),
    }.items():
        parts = gptq(*shape, group=GROUP, act_order=True)
        layer |= {f"{name}_proj.{part}": values for part, values in parts.items()}
    ends = np.random.default_rng(0).normal(0, 0.02, (config["vocab_size"], hidden))
    tensors = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ends.astype("f2"))
    for index in range(layers):
        tensors |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    return write_checkpoint(folder, config, tensors | {"model.norm.weight": ones})


def seconds(llm, prompt_tokens, new_tokens):
    prompt = np.random.default_rng().integers(3, 500, prompt_tokens).tolist()
    start = time.perf_counter()
    [done] = llm.generate([prompt], Sampling(temperature=0, max_tokens=new_tokens, ignore_eos=True))
    assert len(done.token_ids) == new_tokens
    return time.perf_counter() - start


def measure(model, count):
    start = time.perf_counter()
    with LLM(model, device="cpu", draft="off", tensor_parallel_size=count) as llm:
        loaded = time.perf_counter() - start
        seconds(llm, 4, 2)
        decode = NEW_TOKENS / min(seconds(llm, 1, NEW_TOKENS) for _ in range(3))
        prefill = PROMPT_TOKENS / min(seconds(llm, PROMPT_TOKENS, 1) for _ in range(2))
        ranks = sorted(psutil.Process().children(), key=lambda rank: rank.cmdline()[-2])
        resident = [rank.memory_info().rss for rank in ranks or [psutil.Process()]]
    return Run(loaded, resident, prefill, decode)


def exact_logits(model, count):
    with LLM(
        model, device="cpu", draft="off", precision="exact", tensor_parallel_size=count
    ) as llm:
        return llm.logits([1, 50, 60, 70])


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4, choices=range(2, 49), metavar="2..48")
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8), help="of each width")
    arguments = parser.parse_args()
    layers = arguments.layers

    with tempfile.TemporaryDirectory() as folder:
        small, large = (write_model(Path(folder, str(n)), n, arguments.shrink) for n in (1, layers))
        runs = {
            count: [in_fresh_process(measure, model, count) for model in (small, large)]
            for count in (1, 2)
        }
        one, two = (in_fresh_process(exact_logits, large, count) for count in (1, 2))

    per_layer = {
        count: (np.array(many.resident) - few.resident) / (layers - 1)
        for count, (few, many) in runs.items()
    }
    print("| Ranks | MiB a layer, each rank | Of one rank's | Load, s | Prefill, tok/s | Decode |")
    print("| --- | --- | --- | --- | --- | --- |")
    for count, (_, run) in runs.items():
        sizes = ", ".join(f"{size / MIB:.0f}" for size in per_layer[count])
        shares = ", ".join(f"{share:.2f}" for share in per_layer[count] / per_layer[1])
        speeds = f"{run.load_seconds:.1f} | {run.prefill_rate:.1f} | {run.decode_rate:.1f}"
        print(f"| {count} | {sizes} | {shares} | {speeds} |")
    difference = np.abs(two - one).max()
    print(f"\n{layers} layers. Exact logits of up to {np.abs(one).max():.1f}", end=" ")
    print(f"differ by {difference:.1e} at most.")
    halved = (per_layer[2] / per_layer[1]).max() <= ALLOWED_SHARE
    return 0 if halved and difference <= ALLOWED_DIFFERENCE else 1


if __name__ == "__main__":
    sys.exit(main())
