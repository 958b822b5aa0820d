"""A stream's text is the whole reply's, wherever the output is cut."""

import pytest

from tests.support.matrix import exhaustive
from tests.support.protocols import MESSAGES, PROMPT, chat, complete, generate

# A grammar makes the model write this. Its tokenizer spells the wide characters a byte at a time.
SCRIPT = "a🙂東 ST STO\u2028the STOP!"
FORCED = {"guided_choice": [SCRIPT]}


def from_completions(api, stream, **fields):
    replies = complete(api, stream=stream, **FORCED, **fields)
    choices = [reply["choices"][0] for reply in (replies if stream else [replies])]
    return "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]


def from_chat(api, stream, **fields):
    replies = chat(api, stream=stream, **FORCED, **fields)
    choices = [reply["choices"][0] for reply in (replies if stream else [replies])]
    text = "".join(choice["delta" if stream else "message"]["content"] for choice in choices)
    return text, choices[-1]["finish_reason"]


@pytest.fixture(scope="module", params=[4, exhaustive(1)], ids="every {}".format)
def lengths(request, api):
    return range(chat(api, **FORCED)["usage"]["completion_tokens"], 0, -request.param)[::-1]


HIT = ["STOP", "🙂京"], "a🙂東 ST STO\u2028the "
NEAR_MISSES = ["STOP!?", "東 STO"], SCRIPT


@pytest.mark.parametrize(
    ("ask", "stop", "final"),
    [
        pytest.param(from_chat, *HIT, id="chat, a hit"),
        pytest.param(from_completions, *NEAR_MISSES, id="completion, near misses"),
        pytest.param(from_chat, *NEAR_MISSES, id="chat, near misses", marks=pytest.mark.exhaustive),
        pytest.param(from_completions, *HIT, id="completion, a hit", marks=pytest.mark.exhaustive),
    ],
)
def test_at_every_max_tokens(api, lengths, ask, stop, final):
    for max_tokens in lengths:
        uncut, _ = ask(api, False, max_tokens=max_tokens)
        assert SCRIPT.startswith(uncut)  # and so it has no U+FFFD
        whole = ask(api, False, max_tokens=max_tokens, stop=stop)
        assert whole[0] == uncut.partition(stop[0])[0]
        assert ask(api, True, max_tokens=max_tokens, stop=stop) == whole
    assert whole == (final, "stop")


def test_tgi_at_every_max_new_tokens(api, lengths):
    for max_new_tokens in lengths:
        parameters = {
            "grammar": {"type": "regex", "value": SCRIPT},
            "stop": ["STOP", "🙂京"],
            "max_new_tokens": max_new_tokens,
        }
        whole = generate(api, **parameters)["generated_text"]
        events = generate(api, "/generate_stream", **parameters)
        assert SCRIPT.startswith(whole)
        assert "".join(event["token"]["text"] for event in events) == whole
        assert events[-1]["generated_text"] == whole
    assert whole == SCRIPT.removesuffix("!")


def test_a_stop_string_that_ends_inside_a_token(api):
    tokens = complete(api, logprobs=0)["choices"][0]["logprobs"]["tokens"]
    wide = next(index for index, token in enumerate(tokens) if index > 1 and len(token) > 1)
    before, stop = "".join(tokens[: wide - 1]), tokens[wide - 1] + tokens[wide][:-1]
    events = complete(api, stop=stop, stream=True)
    assert "".join(event["choices"][0]["text"] for event in events) == before
    events = generate(api, "/generate_stream", stop=[stop])
    assert "".join(event["token"]["text"] for event in events) == before + stop


@pytest.mark.parametrize(
    ("path", "body", "done"),
    [
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 99, **FORCED}, True),
        ("/v1/chat/completions", {"messages": MESSAGES, "model": "tgi", **FORCED}, True),
        ("/", {"inputs": "\u2028", "parameters": {"max_new_tokens": 2}}, False),
    ],
)
def test_streams_are_ascii_and_only_openai_s_end_with_done(api, path, body, done):
    reply = api.post(path, body | {"stream": True})
    assert reply.body.isascii()
    assert b"\\u2028" in reply.body
    assert reply.body.endswith(b"data: [DONE]\n\n") == done
