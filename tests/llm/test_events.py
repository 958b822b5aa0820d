"""The one stream of events that `LLM`, the protocols and `batch` all render."""

from itertools import groupby

import pytest

from halfbyte import RequestError, Sampling
from halfbyte.frontend.events import End, Text, Token
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.tools.parser import ToolCall
from tests.support.protocols import MESSAGES, TOOLS

LONG = Sampling(max_tokens=1000, ignore_eos=True)


def test_calls_and_text_come_in_the_order_written_and_the_end_comes_last(llm):
    frontend, local = request_path(llm)
    script = '{"name": "get_time", "arguments": {"city": "東京"}}\nDone.'
    request = Request([Conversation(MESSAGES, TOOLS)], Sampling(choice=[script]), choices=2)
    generation = frontend.prepare(request)
    steps = list(local.run([generation]))
    for index, choice in enumerate(generation.choices):
        own = [step for step in steps if step.choice == index]
        assert [event for step in own for event in step.events] == choice.output.events
        assert all(isinstance(step.events[0], Token) for step in own)
        kinds = (type(event) for event in choice.output.events if not isinstance(event, Token))
        assert [kind for kind, _ in groupby(kinds)] == [ToolCall, Text, End]
        (call,) = choice.output.calls
        assert (call.name, call.arguments) == ("get_time", '{"city": "東京"}')
        assert choice.output.text.strip() == "Done."


def test_one_failure_cancels_the_rest_of_a_call_and_names_its_prompt(llm):
    frontend, local = request_path(llm)
    impossible = Sampling(choice=["a"], allowed_token_ids=[5])
    generations = [frontend.prepare(Request(["a"], one, 3)) for one in (LONG, impossible)]
    with pytest.raises(RequestError, match=r"^prompts\[1\]: No token may come next"):
        local.complete(generations)
    local.step()
    assert (local.dispatcher.sequences, local.engine.busy) == (0, False)
