"""60 prompts through `halfbyte batch`, against the same through `LLM.generate`.

    python -m benchmarks.batch_speed

The model has Mistral 7B's shapes, fewer layers and random AWQ weights. The two take turns in one
process, each loading the model afresh, and must write the same text. "Answering" is what
--report-time counts: reading, tokenizing, generating, scoring and writing. It must be at least 0.95
times as fast as `generate`. "With loading" adds loading the model and, for `batch`, hashing it.
"""

import argparse
import contextlib
import io
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.random_models import random_model
from halfbyte import LLM, Sampling
from halfbyte.batch.values import NEWLINE
from halfbyte.cli.batch import batch

LEAST_RATIO = 0.95
WORDS = ("river", "stone", "light", "winter", "bread", "garden", "ship", "letter", "road", "bell")


def through_generate(model, prompts, tokens):
    """(seconds answering, seconds in all, the answers)"""
    started = time.perf_counter()
    with LLM(model, draft="off") as llm:
        loaded = time.perf_counter()
        completions = llm.generate(prompts, Sampling(temperature=0, max_tokens=tokens))
        answering = time.perf_counter() - loaded
    texts = [each.text.replace("\n", NEWLINE) for each in completions]
    return answering, time.perf_counter() - started, texts


def through_batch(model, prompts, tokens):
    source, output = model.parent / "in.txt", model.parent / "out.txt"
    source.write_text("\n".join(prompts), encoding="utf-8")
    arguments = [model, "--src", source, "--output", output, "--report-time"]
    started = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()) as log:
        batch(
            [
                *map(str, arguments),
                "--temperature",
                "0",
                "--max-tokens",
                str(tokens),
                "--draft",
                "off",
            ]
        )
    whole = time.perf_counter() - started
    milliseconds = float(re.search(r"Average translation time \(ms\): (.*)", log.getvalue())[1])
    return milliseconds / 1000 * len(prompts), whole, output.read_bytes().decode().split("\n")[:-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, default=60)
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    words = random.Random(0)
    prompts = [
        " ".join(words.choices(WORDS, k=words.randint(8, 32))) for _ in range(options.prompts)
    ]
    answering, whole = [], []
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(Path(folder), "awq-g128", options.layers)
        print("   generate s (with loading)   batch s (with loading)")
        for turn in range(options.rounds):
            ways = [through_generate, through_batch][:: -1 if turn % 2 else 1]
            results = {way: way(model, prompts, options.tokens) for way in ways}
            theirs, ours = results[through_generate], results[through_batch]
            if ours[2] != theirs[2]:
                sys.exit("The two wrote different answers.")
            print(f"{theirs[0]:13.2f} {theirs[1]:14.2f} {ours[0]:9.2f} {ours[1]:14.2f}", flush=True)
            answering.append(theirs[0] / ours[0])
            whole.append(theirs[1] / ours[1])

    ratio = statistics.median(answering)
    print(f"answering: {ratio:.3f}x (at least {LEAST_RATIO}x)")
    print(f"with loading: {statistics.median(whole):.3f}x")
    sys.exit(ratio < LEAST_RATIO)


if __name__ == "__main__":
    main()
