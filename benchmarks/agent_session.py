"""Replays an agent's session through each protocol, and counts the tokens that each step reads.

    python -m benchmarks.agent_session [MODEL] [--quantize int4] [--recurrent]

The session has 8,000 tokens of system text and tools, and 20 steps of a call and its result. It
fails if a step after the first reads more than its new tokens and one block, or with --recurrent
a few hundred. With no MODEL it runs two tiny random models, with Qwen3's and Qwen3.5's templates.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tests.support.protocols import ok
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.server import start_server
from tests.support.text import TEMPLATES, add_tokens, edit_json, real_template
from tests.support.tiny import write_tiny

BLOCK, RECURRENT_ALLOWANCE, NEW_TOKENS = 32, 300, 8
WORDS = (TEMPLATES.parent / "prose.txt").read_text().split()
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TASK = {"role": "user", "content": "Find out why the tests fail."}


class Step(NamedTuple):
    id: str
    name: str
    arguments: dict
    result: str


class Session(NamedTuple):
    system: str
    tools: dict  # descriptions, by name
    steps: list


def chat(session, steps, previous):
    messages = [{"role": "system", "content": session.system}, TASK]
    for step in steps:
        function = {"name": step.name, "arguments": json.dumps(step.arguments)}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": step.id, "function": function}]},
            {"role": "tool", "tool_call_id": step.id, "content": step.result},
        ]
    tools = [{"type": "function", "function": each} for each in functions(session, "parameters")]
    return "/v1/chat/completions", {"messages": messages, "tools": tools}


def responses(session, steps, previous):
    """Sends everything at each step, as Codex does."""
    items = [TASK]
    for step in steps:
        call = {"call_id": step.id, "name": step.name, "arguments": json.dumps(step.arguments)}
        items += [
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": step.id, "output": step.result},
        ]
    tools = [{"type": "function", **each} for each in functions(session, "parameters")]
    return "/v1/responses", {"instructions": session.system, "input": items, "tools": tools}


def stored_responses(session, steps, previous):
    """Sends only the latest call and its result, after the previous response."""
    path, body = responses(session, steps, previous)
    if previous:
        body |= {"input": body["input"][-2:], "previous_response_id": previous["id"]}
    return path, body


def messages(session, steps, previous):
    """Has a billing header that changes, and a cache mark that moves, as Claude Code does."""
    header = f"x-anthropic-billing-header: cc_version=2.1; cch={len(steps):05x};"
    system = [{"type": "text", "text": text} for text in (header, session.system)]
    turns = [TASK]
    for step in steps:
        use = {"type": "tool_use", "id": step.id, "name": step.name, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.id, "content": step.result}
        result |= {"cache_control": {"type": "ephemeral"}} if step is steps[-1] else {}
        turns += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"system": system, "messages": turns, "tools": functions(session, "input_schema")}
    return "/v1/messages?beta=true", body


PROTOCOLS = (chat, responses, stored_responses, messages)


def functions(session, schema_key):
    tools = session.tools.items()
    return [{"name": name, "description": text, schema_key: SCHEMA} for name, text in tools]


def make_session(server, tokens, steps):
    """Returns a session whose first prompt has about so many tokens, half of them for tools."""
    draw = random.Random(0)

    def prose(words):
        return " ".join(draw.choices(WORDS, k=words))

    def with_words(words):
        tools = {f"tool_{n}": prose(words // 16) for n in range(8)}
        calls = (
            Step(
                f"call{n:05}",
                f"tool_{n % 8}",
                {"path": f"{n}.py"},
                prose(words // draw.randint(30, 90)),
            )
            for n in range(steps - 1)
        )
        return Session(prose(words // 2), tools, list(calls))

    words = tokens // 2
    for _ in range(5):
        body = messages(session := with_words(words), [], None)[1]
        words = words * tokens // ok(server.post("/v1/messages/count_tokens", body))["input_tokens"]
    return session


def replay(server, session, protocol):
    """Returns each step's tokens of prompt, how many of them were read, and its seconds."""
    rows, reply = [], None
    # The salt keeps one protocol from finding what another has left in the cache.
    settings = {"max_tokens": NEW_TOKENS, "temperature": 0, "cache_salt": protocol.__name__}
    for count in range(len(session.steps) + 1):
        path, body = protocol(session, session.steps[:count], reply)
        started = time.perf_counter()
        usage = (reply := ok(server.post(path, body | settings)))["usage"]
        if "cache_read_input_tokens" in usage:
            read = usage["input_tokens"]
            total = read + usage["cache_read_input_tokens"]
        else:
            name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
            total = usage[name]
            read = total - usage[f"{name}_details"]["cached_tokens"]
        rows.append((total, read, time.perf_counter() - started))
    return rows


def most_reread(rows):
    """Returns the most tokens that a step after the first read beyond those that it added."""
    return max(read - (total - before) for (before, _, _), (total, read, _) in pairwise(rows))


def measure(title, flags, allowance, options):
    print(f"{title}\n{'':17} first prompt   last  most reread  first s  later s")
    with start_server(*flags, "--threads", options.threads) as server:
        session, passed = make_session(server, options.tokens, options.steps), True
        for protocol in PROTOCOLS:
            first, *later = rows = replay(server, session, protocol)
            reread, seconds = most_reread(rows), statistics.median(row[2] for row in later)
            counts = f"{first[0]:13}{later[-1][0]:7}{reread:13}"
            print(f"{protocol.__name__:17}{counts}{first[2]:9.2f}{seconds:9.2f}", flush=True)
            passed &= reread <= allowance
    return passed


def tiny_model(write, template, folder):
    write(folder, vocab_size=544, max_position_embeddings=16_384)
    add_tokens(folder, "<|im_start|>", "<|im_end|>", "<think>", "</think>")
    edit_json(folder / "tokenizer_config.json", chat_template=real_template(template))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--quantize")
    parser.add_argument("--recurrent", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    if options.model:
        flags = [options.model, "--max-model-len", 2 * options.tokens]
        flags += ["--quantize", options.quantize] if options.quantize else []
        allowance = RECURRENT_ALLOWANCE if options.recurrent else BLOCK
        sys.exit(not measure(options.model, flags, allowance, options))
    with tempfile.TemporaryDirectory() as folder:
        plain = tiny_model(write_tiny, "Qwen3-0.6B", Path(folder, "plain"))
        recurrent = tiny_model(write_qwen3_5, "Qwen3.5-4B", Path(folder, "recurrent"))
        passed = [
            measure("Attention alone", [plain], BLOCK, options),
            measure("Recurrent layers", [recurrent], RECURRENT_ALLOWANCE, options),
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
