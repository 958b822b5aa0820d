"""Times requests with drafts against the same requests without, in interleaved pairs.

    python -m benchmarks.drafts
    python -m benchmarks.drafts --draft HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.drafts --model build/benchmarks/4-layers-gptq-g128 --only known

Times are of whole requests, and both of a pair must give the same tokens. Each run has a salt of
its own, so that neither the prefix cache nor an earlier output helps it.
"""

import argparse
import random
import statistics
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from halfbyte import LLM, Sampling
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.text.chat.conversation import Conversation

CODE = '''def load_scores(path):
    """Reads lines of a name and a score, and skips blank ones."""
    scores = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            name, _, value = line.partition(",")
            try:
                scores[name.strip()] = float(value)
            except ValueError:
                raise ValueError(f"line {number}: {value!r} is not a number")
    return scores


def summarize(scores, limit=3):
    ranked = sorted(scores.items(), key=lambda pair: pair[1], reverse=True)
    mean = sum(scores.values()) / max(len(scores), 1)
    lines = [f"{name}: {score:.1f}" for name, score in ranked[:limit]]
    return "\\n".join([*lines, f"mean: {mean:.2f}"])
'''
TOPICS = "a lighthouse", "autumn", "a long journey", "bread", "an old friend", "the moon"
GREEDY = Sampling(temperature=0, max_tokens=220)
SCHEMA = {
    "type": "object",
    "properties": {
        "country_name": {"type": "string", "maxLength": 20},
        "capital_city": {"type": "string", "maxLength": 20},
        "official_language": {"type": "string", "maxLength": 20},
        "population_in_millions": {"type": "integer", "maximum": 2000},
        "is_member_of_the_european_union": {"type": "boolean"},
    },
    "additionalProperties": False,
}


def ask(*texts: str, sampling: Sampling = GREEDY) -> Request:
    return Request([Conversation([{"role": "user", "content": t}]) for t in texts], sampling)


def stories(count: int, tokens: int, seed: int) -> Request:
    texts = (f"Tell story {n} about {TOPICS[n % len(TOPICS)]}." for n in range(seed, seed + count))
    return ask(*texts, sampling=Sampling(temperature=0.8, seed=seed, max_tokens=tokens))


WORK: dict[str, Callable[[int], Request]] = {
    "copy": lambda _: ask(f"Repeat this code exactly.\n\n```python\n{CODE}```"),
    "edit": lambda _: ask(
        f"```python\n{CODE}```\n\nRewrite this code, with `scores` renamed to `results`."
    ),
    "schema": lambda _: ask(
        "Describe France in JSON.",
        sampling=replace(GREEDY, json_schema=SCHEMA | {"required": [*SCHEMA["properties"]]}),
    ),
    "prose": lambda seed: stories(1, 128, seed),
    "crowd": lambda seed: stories(60, 24, seed),
    # Its answer is its prediction, so that every draft is right.
    "known": lambda seed: Request(
        [random.Random(seed).choices(range(3, 250), k=4)],
        Sampling(temperature=1, seed=seed, max_tokens=128, ignore_eos=True),
    ),
}


class Run(NamedTuple):
    seconds: float
    outputs: list[tuple[int, ...]]
    drafted: int
    accepted: int


def run(llm: LLM, request: Request, prediction: tuple[int, ...]) -> Run:
    frontend, local = request_path(llm)
    generation = frontend.prepare(replace(request, cache_salt=uuid.uuid4().hex))
    choices = generation.choices
    choices[0].engine_request = replace(choices[0].engine_request, prediction=prediction)
    started = time.perf_counter()
    local.complete([generation])
    seconds = time.perf_counter() - started
    outputs = [tuple(token.id for token in choice.output.tokens) for choice in choices]
    return Run(seconds, outputs, sum(c.drafted for c in choices), sum(c.accepted for c in choices))


def compare(llm: LLM, name: str, rounds: int) -> str:
    """Returns a row of the table."""
    engine = request_path(llm)[1].engine
    speculator, pairs = engine.speculator, []
    for seed in range(rounds):
        runs: dict[bool, Run] = {}
        for drafts in (True, False) if seed % 2 and name != "known" else (False, True):
            engine.speculator = speculator if drafts else None
            answer = runs[False].outputs[0] if drafts and name == "known" else ()
            runs[drafts] = run(llm, WORK[name](seed), answer)
        if runs[True].outputs != runs[False].outputs:
            raise SystemExit(f"Drafts changed the output of {name}.")
        pairs.append((runs[False], runs[True]))
    engine.speculator = speculator
    gains = [off.seconds / on.seconds for off, on in pairs]
    rate = statistics.median(sum(map(len, off.outputs)) / off.seconds for off, _ in pairs)
    drafted, accepted = sum(on.drafted for _, on in pairs), sum(on.accepted for _, on in pairs)
    spread = f"{statistics.median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f})"
    return f"| {name} | {rate:.1f} | {spread} | {accepted} of {drafted} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    options = parser.parse_args()
    print("| | Tokens/s with no drafts | Gain | Accepted |\n| --- | --- | --- | --- |")
    with LLM(options.model, quantize="int4", draft=options.draft) as llm:
        llm.generate([[5, 6]], Sampling(max_tokens=4))
        for name in options.only:
            print(compare(llm, name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
