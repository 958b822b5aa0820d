"""The resident memory of both of a server's processes, over 10,000 requests.

    python -m benchmarks.http_memory

The model is tiny, so that any leak is large beside it. Every prompt is new. The requests mix both
protocols, whole and streamed replies, chat, grammars and clients that hang up. Counting starts once
the prefix cache is at its cap, and memory may then grow by 2% at most. Throughout, a health check
must be answered within a second.
"""

import argparse
import asyncio
import itertools
import random
import string
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.http_client import post
from tests.support.server import start_server
from tests.support.tiny import write_tiny

ALLOWED_GROWTH = 0.02
ALLOWED_HEALTH_SECONDS = 1
CLIENTS = 64
BATCH = 1000


def requests():
    """(path, body, whether to hang up), without end."""
    letters = random.Random(0)

    def text():
        return "".join(letters.choices(string.ascii_lowercase + " ", k=100))

    for number in itertools.count():
        chat = {"messages": [{"role": "user", "content": text()}], "max_tokens": 8}
        tgi = {"max_new_tokens": 8, "details": True}
        endless = {"max_tokens": 1000, "ignore_eos": True, "stream": True}
        regex = f"{number // 50}[a-z]"  # a new grammar takes a process to check
        yield "/v1/completions", {"prompt": text(), "max_tokens": 8, "logprobs": 2, "n": 2}, False
        yield "/v1/chat/completions", {**chat, "stream": True}, False
        yield "/v1/completions", {"prompt": text(), "guided_regex": regex}, False
        yield "/generate_stream", {"inputs": text(), "parameters": tgi}, False
        yield "/v1/completions", {"prompt": text(), **endless}, True


async def send_batch(port, source, health_seconds):
    batch = itertools.islice(source, BATCH)

    async def client():
        for request in batch:
            await post(port, *request)

    clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
    while not clients.done():
        await asyncio.sleep(0.1)
        started = time.perf_counter()
        await post(port, "/ping", {})
        health_seconds.append(time.perf_counter() - started)
    await clients


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()

    source, health_seconds = requests(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(write_tiny(Path(folder))) as server,
    ):
        processes = [psutil.Process(server.process.pid), *server.children()]

        def run_batch(label):
            asyncio.run(send_batch(server.port, source, health_seconds))
            http, engine = (each.memory_info().rss / 2**20 for each in processes)
            cached = server.metric("halfbyte_kv_blocks_cached")
            print(f"{label:>8} {http:10.1f} {engine:10.1f} {cached:14.0f}", flush=True)
            return http + engine, cached

        print("requests   HTTP MiB engine MiB  cached blocks")
        previous, (start, cached) = -1, run_batch("warm-up")
        while cached > previous:
            previous, (start, cached) = cached, run_batch("warm-up")
        for done in range(BATCH, options.requests + 1, BATCH):
            end, _ = run_batch(done)

    growth = end / start - 1
    print(f"{start:.1f} MiB to {end:.1f} MiB: {growth:+.2%} (at most {ALLOWED_GROWTH:.0%})")
    print(f"slowest of {len(health_seconds)} health checks: {max(health_seconds):.3f} s")
    sys.exit(growth > ALLOWED_GROWTH or max(health_seconds) > ALLOWED_HEALTH_SECONDS)


if __name__ == "__main__":
    main()
