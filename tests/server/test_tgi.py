"""TGI's routes, by hand and through `huggingface_hub.InferenceClient`."""

import re
from statistics import fmean

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.protocols import (
    ANSWER,
    BOS,
    CONTEXT,
    EOS,
    MESSAGES,
    PROMPT,
    SCHEMA,
    TOOLS,
    complete,
    fits_schema,
    generate,
    ok,
)

CONTINUATION = " " + ANSWER
WILD = {"inputs": "qzj", "temperature": 3.0, "max_new_tokens": 8, "details": True}


@pytest.fixture(scope="module")
def client(api):
    with InferenceClient(api.url, provider="hf-inference", token="unused") as client:
        yield client


def test_inference_client_generates(client):
    assert client.text_generation(PROMPT) == PROMPT + CONTINUATION
    assert client.text_generation(PROMPT, return_full_text=False) == CONTINUATION
    assert "".join(client.text_generation(PROMPT, stream=True)) == CONTINUATION + "</s>"


def test_inference_client_reads_details_whole_and_streamed(client):
    request = {"details": True, "top_n_tokens": 2, "return_full_text": False}
    details = client.text_generation(PROMPT, **request).details
    events = list(client.text_generation(PROMPT, stream=True, **request))
    assert (details.finish_reason, details.seed, details.prefill) == ("eos_token", None, [])
    assert (details.tokens[-1].id, details.tokens[-1].special) == (EOS, True)
    assert [dict(event.token) for event in events] == [dict(token) for token in details.tokens]
    assert [event.index for event in events] == list(range(1, details.generated_tokens + 1))
    assert {len(event.top_tokens) for event in events} == {2}
    assert all(event.generated_text is event.details is None for event in events[:-1])
    assert events[-1].generated_text == CONTINUATION
    assert events[-1].details.generated_tokens == details.generated_tokens


def test_inference_client_streams_a_line_separator(client):
    grammar = {"type": "regex", "value": "a\u2028b"}
    assert "".join(client.text_generation(PROMPT, grammar=grammar, stream=True)) == "a\u2028b</s>"


@pytest.mark.parametrize("stream", [False, True])
def test_inference_client_raises_its_validation_error(client, stream):
    with pytest.raises(ValidationError, match="temperature must be strictly positive"):
        list(client.text_generation(PROMPT, temperature=0, stream=stream))


def test_inference_client_chats(client):
    assert client.chat_completion(MESSAGES, temperature=0).choices[0].message.content == ANSWER
    stream = client.chat_completion(MESSAGES, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == ANSWER
    format_ = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    reply = client.chat_completion(MESSAGES, temperature=0, response_format=format_)
    assert fits_schema(reply.choices[0].message.content)


def test_inference_client_names_a_tool_by_a_bare_string(client):
    reply = client.chat_completion(
        MESSAGES,
        temperature=0,
        tools=TOOLS,
        tool_choice="get_time",
        extra_body={"truncate_prompt_tokens": 100},
    )
    assert reply.choices[0].message.tool_calls[0].function.name == "get_time"


def test_inference_client_reads_info_and_health(client):
    info = client.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"]) == ("tiny", CONTEXT)
    assert info["max_input_tokens"] == info["max_input_length"] == CONTEXT - 1
    assert client.health_check()


def test_only_the_root_answers_in_an_array_and_with_the_input(api):
    assert generate(api) == {"generated_text": CONTINUATION}
    assert generate(api, return_full_text=True) == {"generated_text": PROMPT + CONTINUATION}
    assert generate(api, "/") == [{"generated_text": PROMPT + CONTINUATION}]


def test_invocations_takes_all_three_bodies(api):
    assert generate(api, "/invocations") == generate(api, "/")
    reply = ok(api.post("/invocations", {"messages": MESSAGES, "temperature": 0}))
    assert reply["choices"][0]["message"]["content"] == ANSWER
    reply = ok(api.post("/invocations", {"prompt": PROMPT, "temperature": 0}))
    assert reply["choices"] == complete(api)["choices"]


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"temperature": 1.0, "seed": 3}, False),
        ({"do_sample": True}, True),
        ({"temperature": 0.5}, True),
        ({"top_k": 5}, True),
        ({"top_p": 0.5}, True),
        ({"typical_p": 0.5}, True),
    ],
)
def test_what_starts_sampling(api, parameters, samples):
    details = generate(api, max_new_tokens=1, details=True, **parameters)["details"]
    assert (details["seed"] is not None) == samples


def test_the_reported_seed_repeats_the_output(api):
    first = generate(api, **WILD)
    assert generate(api, **WILD, seed=first["details"]["seed"]) == first


def test_logprobs_are_taken_after_filters_but_the_prefill_s_are_not(api):
    details = generate(api, top_k=1, top_n_tokens=3, decoder_input_details=True)["details"]
    assert {token["logprob"] for token in details["tokens"]} == {0.0}
    assert details["top_tokens"] == [[token] for token in details["tokens"]]
    assert details["prefill"][0] == {"id": BOS, "text": "<s>", "logprob": None}
    raw = complete(api, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    assert [token["logprob"] for token in details["prefill"]] == raw["token_logprobs"]


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 1.5}, {"frequency_penalty": 2.0}])
def test_penalties_lower_a_token_that_the_input_holds(api, penalty):
    def first_logprob(**parameters):
        grammar = {"type": "regex", "value": "[12]"}
        reply = generate(api, inputs="1111", grammar=grammar, top_n_tokens=9, **parameters)
        top = reply["details"]["top_tokens"][0]
        return max(token["logprob"] for token in top if token["text"] == "1")

    assert first_logprob(details=True, **penalty) < first_logprob(details=True)


def test_best_of_puts_the_highest_mean_logprob_first(api):
    details = generate(api, **WILD, best_of=4)["details"]
    means = [
        fmean(token["logprob"] for token in sequence["tokens"])
        for sequence in (details, *details["best_of_sequences"])
    ]
    assert len(set(means)) == 4
    assert means[0] == max(means)


def test_finish_reasons(api):
    stopped = generate(api, stop=["France"], details=True)
    assert stopped["generated_text"] == " The capital of France"
    assert stopped["details"]["finish_reason"] == "stop_sequence"
    count = generate(api, details=True)["details"]["generated_tokens"]
    assert generate(api, details=True, max_new_tokens=count)["details"]["finish_reason"] == "length"


def test_the_default_length_is_the_rest_of_the_context(api):
    endless = {"type": "regex", "value": "[0-9]{999}"}
    *_, last = generate(
        api, "/generate_stream", "word " * 400, truncate=400, grammar=endless, details=True
    )
    assert last["details"] == {
        "finish_reason": "length",
        "generated_tokens": CONTEXT - 400,
        "input_length": 400,
        "seed": None,
    }


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_schema", "value": {"name": "place", "schema": SCHEMA}},
    ],
)
def test_json_grammars(api, grammar):
    assert fits_schema(generate(api, grammar=grammar)["generated_text"])


def test_headers(api):
    reply = api.post("/generate", {"inputs": "é!", "parameters": {"max_new_tokens": 3}})
    headers = reply.headers
    assert (headers["x-compute-characters"], headers["x-generated-tokens"]) == ("2", "3")
    assert int(headers["x-prompt-tokens"]) == len(ok(api.post("/tokenize", {"inputs": "é!"})))
    for name in ("validation-time", "queue-time", "inference-time", "time-per-token"):
        assert 0 <= int(headers[f"x-{name}"]) <= int(headers["x-total-time"])
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(
        int(headers["x-total-time"]), abs=1
    )
    headers = api.post("/generate_stream", {"inputs": PROMPT, "parameters": {}}).headers
    assert (headers["x-accel-buffering"], headers["x-compute-type"]) == ("no", "cpu")


def test_tokenize_gives_byte_offsets(api):
    text = "The é capital"
    tokens = ok(api.post("/tokenize", {"inputs": text}))
    assert [each["id"] for each in tokens] == ok(api.post("/tokenize", {"prompt": text}))["tokens"]
    assert tokens[-1]["stop"] == len(text.encode())
    assert re.sub("é+", "é", "".join(token["text"] for token in tokens)) == text
    assert generate(api, "/tokenize", text, truncate=2) == tokens[-2:]


def test_chat_tokenize(api):
    reply = ok(api.post("/chat_tokenize", {"messages": MESSAGES}))
    ids = ok(api.post("/tokenize", {"messages": MESSAGES}))["tokens"]
    assert [token["id"] for token in reply["tokenize_response"]] == ids
    assert reply["templated_text"] == "<s>" + PROMPT
