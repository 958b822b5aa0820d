"""Mixed, seeded traffic for a set time, after which the server must be as it was.

    python -m benchmarks.soak --minutes 20

Each request is first answered alone. Then many clients send them in random order: whole and
streamed, with schemas, tools and long prompts, beside bad requests and clients that hang up. Half
get a new `cache_salt`, so that no cache has seen them. The model is tiny, so that a leak is large
beside it, and so is its cache, so that requests are preempted.

It fails unless every answer equals the one given alone, every block is free after each round, the
log has no error, and memory and open files are flat from the run's second quarter to its last.
"""

import argparse
import asyncio
import json
import random
import re
import string
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.http_client import exchange, post
from tests.support.server import start_server, wait_until
from tests.support.tiny import write_tiny

ALLOWED_GROWTH = 0.02
ROUNDS = 20
CASES_OF_A_KIND = 24
HANG_UPS = 0.15
CACHE = "8MiB"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }} Call one as <tool_call>{...}</tool_call>{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}\n{% endfor %}assistant:"
)
# Ids, times, drafts and cache hits differ from one answer to the next, and nothing else may.
VARYING = re.compile(rb'"id":"[^"]*"|"created":\d+|"\w+_prediction_tokens":\d+|"cached_tokens":\d+')


class Case(NamedTuple):
    kind: str
    path: str
    body: dict | bytes


def cases(dice):
    """Yields one request of each kind."""

    def text(least, most):
        return "".join(dice.choices(string.ascii_lowercase + " ", k=dice.randint(least, most)))

    def sampled(**fields):
        draws = {"seed": dice.getrandbits(32), "temperature": dice.choice([0, 0.7, 1])}
        return {**draws, "max_tokens": dice.randint(1, 48), "stream": dice.random() < 0.5, **fields}

    def chat(**fields):
        return sampled(messages=[{"role": "user", "content": text(5, 200)}], **fields)

    properties = {text(3, 6): {"enum": [text(1, 8), 7]}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": schema}}]
    json_schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    tgi = {"seed": dice.getrandbits(32), "do_sample": True, "max_new_tokens": 16, "details": True}
    yield Case("completion", COMPLETIONS, sampled(prompt=text(5, 200), n=3, logprobs=2))
    yield Case("chat", CHAT, chat(stop=[text(1, 1)], presence_penalty=0.5))
    yield Case("long prompt", COMPLETIONS, sampled(prompt=text(1000, 1900), logprobs=0))
    yield Case("schema", CHAT, chat(response_format=json_schema))
    yield Case("tools", CHAT, chat(tools=tools, tool_choice="required", max_tokens=120))
    tgi_path = dice.choice(["/generate", "/generate_stream"])
    yield Case("TGI", tgi_path, {"inputs": text(5, 200), "parameters": tgi})
    bad = [
        json.dumps(sampled(prompt=text(5, 200))).encode()[:-1],
        b"[" * 1000,
        sampled(prompt=text(5000, 9000)),
        sampled(prompt=text(5, 200), top_k=text(1, 9)),
        sampled(prompt=text(5, 200), guided_regex=f"({text(1, 9)}"),
    ]
    yield Case("bad request", COMPLETIONS, dice.choice(bad))


async def answer(port, path, body):
    """Returns the status, and the reply's lines with those of each choice together."""
    status, reply = await exchange(port, path, body)
    lines = VARYING.sub(b"", reply).split(b"\n\n")
    return status, sorted(lines, key=lambda line: re.findall(rb'"choices":\[{"index":(\d+)', line))


async def answers_alone(port, pool):
    answers = [await answer(port, case.path, case.body) for case in pool]
    for case, (status, lines) in zip(pool, answers, strict=True):
        if status != (400 if case.kind == "bad request" else 200):
            sys.exit(f"Alone, a request of the kind {case.kind!r} got {status}: {lines}")
    return answers


class Traffic:
    """Sends requests from a pool, and counts them and the answers that differ from `alone`."""

    def __init__(self, port, pool, alone, dice):
        self.port, self.pool, self.dice = port, list(zip(pool, alone, strict=True)), dice
        self.sent, self.differing = Counter(), Counter()
        self.slowest_health_check = 0.0

    async def run(self, clients, seconds):
        end = time.monotonic() + seconds
        await asyncio.gather(self._check_health(end), *(self._send(end) for _ in range(clients)))

    async def _send(self, end):
        while time.monotonic() < end:
            (kind, path, body), expected = self.dice.choice(self.pool)
            if path.startswith("/v1/") and isinstance(body, dict) and self.dice.random() < 0.5:
                body = {**body, "cache_salt": str(self.dice.getrandbits(64))}
            if self.dice.random() < HANG_UPS:
                self.sent["hang-up"] += 1
                await exchange(self.port, path, body, self.dice.choice([0, 1, 12]))
            else:
                self.sent[kind] += 1
                if await answer(self.port, path, body) != expected:
                    self.differing[kind] += 1

    async def _check_health(self, end):
        while (started := time.monotonic()) < end:
            await post(self.port, "/ping", {})
            self.slowest_health_check = max(self.slowest_health_check, time.monotonic() - started)
            await asyncio.sleep(0.1)


def at_rest(server):
    """Waits until no block is held, and returns the processes' resident MiB and open files."""
    held = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_until(lambda: not any(map(server.metric, held)), "every block to be free")
    return server.metric("process_resident_memory_bytes") / 2**20, server.metric("process_open_fds")


def soak(server, options):
    """Prints each round and the totals, and returns what failed."""
    dice = random.Random(options.seed)
    pool = [case for _ in range(CASES_OF_A_KIND) for case in cases(dice)]
    traffic = Traffic(server.port, pool, asyncio.run(answers_alone(server.port, pool)), dice)
    print("round  requests     MiB  files")
    rounds = []
    for number in range(1, ROUNDS + 1):
        asyncio.run(traffic.run(options.clients, options.minutes * 60 / ROUNDS))
        memory, files = at_rest(server)
        rounds.append((memory, files))
        print(f"{number:5} {traffic.sent.total():9,} {memory:7.1f} {files:6.0f}", flush=True)

    quarter = ROUNDS // 4
    first_memory, first_files = map(median, zip(*rounds[quarter : 2 * quarter], strict=True))
    memory, files = map(median, zip(*rounds[-quarter:], strict=True))
    growth = memory / first_memory - 1
    errors = re.findall(r".* ERROR .*|Traceback.*", server.log)
    print(", ".join(f"{kind}: {count:,}" for kind, count in sorted(traffic.sent.items())))
    print(f"{server.metric('vllm:num_preemptions_total'):,.0f} preemptions; every block is free")
    print(f"{traffic.differing.total()} answers differed from those given alone")
    print(f"{first_memory:.1f} to {memory:.1f} MiB ({growth:+.2%})")
    print(f"{first_files:.0f} to {files:.0f} open files")
    print(f"The slowest health check took {traffic.slowest_health_check:.2f} s")
    checks = {
        f"answers differed: {dict(traffic.differing)}": traffic.differing,
        f"memory grew by more than {ALLOWED_GROWTH:.0%}": growth > ALLOWED_GROWTH,
        "files were left open": files > first_files,
        f"the log has errors, such as {errors[:1]}": errors,
    }
    return [failure for failure, failed in checks.items() if failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    flags = ("--chat-template", TEMPLATE, "--kv-cache-memory", CACHE)
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(write_tiny(Path(folder)), *flags) as server,
    ):
        failures = soak(server, options)
    sys.exit(f"Failed: {'; '.join(failures)}." if failures else 0)


if __name__ == "__main__":
    main()
