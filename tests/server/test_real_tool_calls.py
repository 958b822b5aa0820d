"""A trained model calls a tool through the real client, with no flags."""

import json

import pytest

from tests.support.openai_client import client_at
from tests.support.server import start_server

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city", "parameters": CITY}


def test_granite_calls_a_tool_whole_streamed_strict_and_forced():
    served = start_server(MODEL, "--quantize", "int8", "--max-model-len", 1024)
    with served as server, client_at(server.url) as client:
        for strict, choice in [(False, "auto"), (True, "auto"), (False, "required")]:
            request = {
                "model": MODEL,
                "messages": [{"role": "user", "content": "What's the weather in Paris?"}],
                "tools": [{"type": "function", "function": WEATHER | {"strict": strict}}],
                "tool_choice": choice,
                "temperature": 0,
                "max_tokens": 64,
            }
            [whole] = client.chat.completions.create(**request).choices
            [call] = whole.message.tool_calls
            assert (call.function.name, whole.finish_reason) == ("get_weather", "tool_calls")
            assert json.loads(call.function.arguments) == {"city": "Paris"}
            chunks = client.chat.completions.create(**request, stream=True)
            deltas = [chunk.choices[0].delta for chunk in chunks]
            pieces = [one.function.arguments for delta in deltas for one in delta.tool_calls or ()]
            assert "".join(pieces) == call.function.arguments
            assert "".join(delta.content or "" for delta in deltas) == ""
