"""Requests are spread evenly, and a conversation returns to the replica that has it cached."""

import json
import random
from collections import Counter
from contextlib import ExitStack

import pytest

from halfbyte.server.replicas.balancer import Balancer
from halfbyte.server.replicas.prompts import PromptIndex, prompt_in

REPLICAS = ["a", "b"]
SYSTEM = [{"role": "system", "content": "Answer briefly, and cite the handbook. " * 20}]
TOOLS = [{"type": "function", "function": {"name": "draw", "parameters": {"prompt": "a text"}}}]


def words(seed, count):
    return " ".join(f"w{n}" for n in random.Random(seed).choices(range(1000), k=count))


def chat(index, turn, system=(), length=40):
    messages = [*system, {"role": "user", "content": words(index, length)}]
    for _ in range(turn):
        messages += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Why?"}]
    return {"seed": turn, "tools": TOOLS, "messages": messages, "max_tokens": 9 + turn}


CONVERSATIONS = {
    "chat": chat,
    "short chat": lambda index, turn: chat(index, turn, length=3),
    "chat with one system prompt": lambda index, turn: chat(index, turn, SYSTEM),
    "text": lambda index, turn: {"prompt": words(index, 40) + " and so on" * turn},
    "ids": lambda index, turn: {"prompt": [index, *range(40 + 9 * turn)]},
    "TGI": lambda index, turn: {"inputs": words(index, 40) + " é" * turn, "parameters": {}},
    "document": lambda index, turn: {"prompt": f"{words(index, 400)} Question {turn}: why?"},
}


def together(balancer, bodies, key=""):
    """Where the requests go if none ends before the last has come."""
    with ExitStack() as running:
        prompts = (prompt_in(json.dumps(body).encode()) for body in bodies)
        return [running.enter_context(balancer.place(REPLICAS, key, each)) for each in prompts]


def in_turn(balancer, bodies, key=""):
    return [together(balancer, [body], key)[0] for body in bodies]


@pytest.mark.parametrize("make", CONVERSATIONS.values(), ids=CONVERSATIONS)
@pytest.mark.parametrize("first", [together, in_turn])
@pytest.mark.parametrize("second", [together, in_turn])
def test_a_second_turn_goes_where_the_first_went(make, first, second):
    balancer, order = Balancer(64), random.Random(0).sample(range(16), 16)
    homes = first(balancer, [make(index, 0) for index in range(16)])
    assert second(balancer, [make(index, 1) for index in order]) == [homes[i] for i in order]


@pytest.mark.parametrize("make", CONVERSATIONS.values(), ids=CONVERSATIONS)
@pytest.mark.parametrize("distinct", [1, 32])
def test_a_burst_is_split_evenly_though_one_replica_has_its_prefix(make, distinct):
    balancer = Balancer(64)
    in_turn(balancer, [make(0, 0)])
    counts = Counter(together(balancer, [make(index % distinct, 0) for index in range(32)]))
    assert counts == {"a": 16, "b": 16}


def test_unrelated_prompts_take_turns_though_they_begin_alike():
    bodies = [
        {"messages": [{"role": "user", "content": f"Tell me {words(i, 9)}"}]} for i in range(8)
    ]
    assert in_turn(Balancer(64), bodies) == REPLICAS * 4


@pytest.mark.parametrize(("places", "most"), [(12, 12), (64, 20)])
def test_a_cached_prefix_yields_to_a_full_or_far_busier_replica(places, most):
    balancer = Balancer(places)
    assert set(in_turn(balancer, [chat(index, 0, SYSTEM) for index in range(24)])) == {"a"}
    counts = Counter(together(balancer, [chat(index, 1, SYSTEM) for index in range(24)]))
    assert counts == {"a": most, "b": 24 - most}


def test_where_a_request_lands_tells_nothing_of_another_keys_prompts():
    right, wrong = Balancer(64), Balancer(64)
    for balancer in (right, wrong):
        in_turn(balancer, [chat(0, 0)], "first")
    assert in_turn(right, [chat(0, 0)], "second") == in_turn(wrong, [chat(1, 0)], "second")


def test_the_oldest_prompts_are_forgotten():
    index, prompts = PromptIndex(), [b"%03d" % n * 2**16 for n in range(200)]
    for prompt in prompts:
        index.add("", prompt)
    assert index.match("", prompts[0]) == 0 < index.match("", prompts[-1])


@pytest.mark.parametrize("body", [b"", b"\xff", b'{"prompt": 1}', b'{"prompt": "Hi"}'])
def test_a_body_may_have_no_prompt(body):
    assert prompt_in(body) == b""
