"""`--seed` and `--disable-grammar-support` hold for every request."""

import pytest

from tests.support.protocols import MESSAGES, PROMPT, SCHEMA, TOOLS, chat, complete
from tests.support.server import start_server

FLAGS = "--seed", "7", "--disable-grammar-support"
STRICT = {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
SHORT = {"truncate_prompt_tokens": 12, "max_tokens": 1}


def drawn(server):
    hot = {"temperature": 2, "ignore_eos": True}
    return [complete(server, "qzj", **hot)["choices"][0]["text"] for _ in range(2)]


@pytest.fixture(scope="module")
def flagged(trained_checkpoint):
    """The server, and its first two answers."""
    with start_server(trained_checkpoint, *FLAGS) as server:
        yield server, drawn(server)


@pytest.mark.slow
def test_a_seed_repeats_a_series_of_requests_whose_answers_differ(flagged, trained_checkpoint):
    first, second = flagged[1]
    assert first != second
    with start_server(trained_checkpoint, *FLAGS) as again:
        assert drawn(again) == [first, second]


@pytest.mark.slow
def test_without_grammars_whatever_needs_one_is_refused_and_tools_still_work(flagged):
    server = flagged[0]
    needing = [
        {"response_format": {"type": "json_object"}},
        {"guided_regex": "a"},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": [STRICT]},
    ]
    replies = [
        server.post("/v1/chat/completions", {"messages": MESSAGES, **SHORT, **fields})
        for fields in needing
    ]
    parameters = {"grammar": {"type": "json", "value": SCHEMA}}
    replies.append(server.post("/generate", {"inputs": PROMPT, "parameters": parameters}))
    assert [reply.status for reply in replies] == [400] * 4 + [422]
    assert all("--disable-grammar-support" in reply.text for reply in replies)
    assert chat(server, tools=TOOLS, **SHORT)["choices"]
