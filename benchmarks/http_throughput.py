"""Tokens a second over HTTP at 32 streams, as a share of `LLM.generate` on the same prompts.

    python -m benchmarks.http_throughput [MODEL] [--quantize int4] [--replicas N]

The two take turns in one run, and must write the same text. The client runs on the same machine, so
its share of the processor counts against the server. The target is 0.9. With --replicas, which
divide the threads among them, it shows what Ray costs, and there is no target.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time

from benchmarks.http_client import post
from halfbyte import LLM, Sampling
from halfbyte.machine import usable_cores
from tests.support.server import start_server

TARGET = 0.9


async def stream_all(port, prompts, new_tokens):
    settings = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    replies = await asyncio.gather(
        *(post(port, "/v1/completions", {"prompt": prompt, **settings}) for prompt in prompts)
    )
    return [
        "".join(
            json.loads(line[5:])["choices"][0]["text"]
            for line in reply.splitlines()
            if line.startswith(b"data: {")
        )
        for reply in replies
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--replicas", type=int)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    flags = ["--quantize", options.quantize, "--threads", options.threads, "--draft", "off"]
    if options.replicas:
        flags[-1] = max(options.threads // options.replicas, 1)
        flags += ["--replicas", options.replicas]
    with (
        LLM(options.model, quantize=options.quantize, threads=options.threads, draft="off") as llm,
        start_server(options.model, *flags) as server,
    ):

        def in_process(prompts, new_tokens):
            sampling = Sampling(temperature=0, max_tokens=new_tokens, ignore_eos=True)
            return [completion.text for completion in llm.generate(prompts, sampling)]

        def over_http(prompts, new_tokens):
            return asyncio.run(stream_all(server.port, prompts, new_tokens))

        ids = random.Random(0)

        def fresh_prompts():  # so that no round finds its prompts in the prefix cache
            return [
                ids.choices(range(100, 500), k=options.prompt_tokens)
                for _ in range(options.streams)
            ]

        rates = {in_process: [], over_http: []}
        for way in rates:
            way(fresh_prompts(), 2)
        for round_number in range(options.rounds):
            prompts, texts = fresh_prompts(), []
            for way in list(rates)[:: -1 if round_number % 2 else 1]:
                started = time.perf_counter()
                texts.append(way(prompts, options.new_tokens))
                seconds = time.perf_counter() - started
                rates[way].append(options.streams * options.new_tokens / seconds)
                print(f"{way.__name__:>10}: {rates[way][-1]:7.1f} tokens/s", flush=True)
            if texts[0] != texts[1]:
                sys.exit("The two wrote different text.")

    direct, served = (statistics.median(each) for each in rates.values())
    print(f"medians: LLM.generate {direct:.1f}, HTTP {served:.1f} tokens/s")
    print(f"ratio {served / direct:.3f}" + ("" if options.replicas else f" (target {TARGET})"))
    sys.exit(served / direct < TARGET and not options.replicas)


if __name__ == "__main__":
    main()
