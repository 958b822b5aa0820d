"""A setting under any engine's name is obeyed or refused by name, and ordinary requests pass."""

import json

import pytest

from halfbyte import EndpointHandler, RequestError
from halfbyte.setting_names import GENERATION_SETTINGS
from tests.support.matrix import sampled
from tests.support.protocols import (
    ANSWER,
    CONTEXT,
    MESSAGES,
    PROMPT,
    SCHEMA,
    TOOLS,
    chat,
    complete,
    fits_schema,
    generate,
)

ROUTES = ("completions", "chat", "tgi", "handler")
LLAMA_CPP_DEFAULTS = {
    "n_predict": -1,
    "n_keep": 0,
    "n_probs": 0,
    "cache_prompt": True,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
    "mirostat": 0,
    "mirostat_tau": 8.0,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "dry_multiplier": 0.0,
    "dry_sequence_breakers": ["\n"],
    "top_n_sigma": -1.0,
    "min_keep": 0,
    "samplers": ["top_k", "typ_p", "top_p", "min_p", "temperature"],
    "logit_bias": [],
    "grammar": "",
    "lora": [],
}


@pytest.fixture(scope="module")
def ask(api, trained_checkpoint):
    """Returns the greedy text that a route gives with these settings, or raises its refusal."""
    handler = EndpointHandler(trained_checkpoint, threads=1)

    def post(path, body):
        reply = api.post(path, body)
        if reply.status != 200:
            assert reply.status in (400, 422), reply.text
            raise RequestError(reply.text)
        return reply.json()

    def ask(route, **settings):
        if route == "tgi":
            return post("/generate", {"inputs": PROMPT, "parameters": settings})["generated_text"]
        settings = {"do_sample": False} | settings
        if route == "handler":
            parameters = settings | {"return_full_text": False}
            return handler({"inputs": PROMPT, "parameters": parameters})[0]["generated_text"]
        if route == "chat":
            reply = post("/v1/chat/completions", {"messages": MESSAGES, **settings})
            return reply["choices"][0]["message"]["content"]
        return post("/v1/completions", {"prompt": PROMPT, **settings})["choices"][0]["text"]

    with handler.llm:
        yield ask


@pytest.mark.parametrize("route", ROUTES)
def test_synonyms_are_obeyed(ask, route):
    for name in ("max_tokens", "max_new_tokens", "max_completion_tokens", "n_predict"):
        assert ask(route, **{name: 2}).strip() == "The capital"
    for name in ("stop", "stop_sequences", "stop_strings"):
        assert "Paris" not in ask(route, **{"stop": [], name: ["France"]})
    usual = ask(route, max_tokens=20)
    assert ask(route, max_tokens=20, repeat_penalty=50) != usual
    assert ask(route, max_tokens=20, repeat_penalty=50) == ask(
        route, max_tokens=20, repetition_penalty=50
    )
    assert len(ask(route, max_tokens=20, min_new_tokens=20)) > len(usual)


@pytest.mark.parametrize("route", ROUTES)
def test_what_cannot_be_obeyed_is_refused_as_it_was_spelled(ask, route):
    refused = {
        "num_beams": 4,
        "watermarking": True,
        "mirostat": 2,
        "mirostat_tau": 8,
        "dry_multiplier": 0.8,
        "repeat_last_n": 64,
        "no_repeat_ngram_size": 2,
        "penalty_alpha": 0.6,
        "use_beam_search": True,
        "n_predict": "many",
    }
    if route == "handler":  # it obeys these, as the pipeline does
        del refused["num_beams"], refused["no_repeat_ngram_size"]
    for name, value in refused.items():
        with pytest.raises(RequestError, match=name):
            ask(route, **{name: value})
    with pytest.raises(RequestError, match="n_predict and max_"):
        ask(route, max_new_tokens=2, n_predict=3)


@pytest.mark.parametrize("route", sampled(ROUTES, ["chat", "handler"]))
def test_no_setting_goes_unread(ask, route):
    for name in GENERATION_SETTINGS.keys() - {"return_full_text"}:
        with pytest.raises(RequestError, match=GENERATION_SETTINGS[name].names[0] + "|" + name):
            ask(route, **{name: [[{"nonsense": 1}]]})


def test_the_table_has_all_that_transformers_lets_change_a_text():
    from transformers import GenerationConfig

    how_it_is_computed = (
        *("_", "assistant_", "num_assistant_", "cache_", "max_cache_", "use_cache", "use_mtp"),
        *("compile_", "disable_compile", "continuous_", "low_memory", "prefill_", "is_assistant"),
        *("prompt_lookup_", "max_matching_", "target_", "speculation_", "transformers_"),
        *("pad_", "bos_", "decoder_start_", "renormalize_", "remove_invalid_", "return_dict_"),
    )
    unlisted = vars(GenerationConfig()).keys() - GENERATION_SETTINGS.keys()
    assert [name for name in unlisted if not name.startswith(how_it_is_computed)] == []


@pytest.mark.parametrize("route", ["completions", "chat"])
def test_defaults_and_unknown_fields_pass(ask, route):
    harmless = {
        "store": True,
        "prediction": {"type": "content", "content": "x"},
        "stream_options": {"include_usage": True},
        "watermarking": False,
        "top_k": 40.0,
        "metadata": {"temperature": "warm"},
        "no_such_field": [1],
    }
    assert ask(route, **LLAMA_CPP_DEFAULTS, **harmless).strip() == ANSWER


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/generate", {"inputs": "Hi", "max_new_tokens": 2}, "max_new_tokens"),
        ("/v1/completions", {"prompt": "Hi", "parameters": {"top_k": 2}}, "parameters.top_k"),
        ("/v1/chat/completions", {"messages": MESSAGES, "system": "Be brief"}, "system"),
    ],
)
def test_a_setting_in_the_wrong_place_is_named(api, path, body, named):
    reply = api.post(path, body)
    assert reply.status in (400, 422)
    assert named in reply.text


def test_n_predict_can_lift_a_completion_s_default_length(api):
    usage = complete(api, [5] * (CONTEXT - 30), n_predict=-1, ignore_eos=True)["usage"]
    assert usage["completion_tokens"] == 30


@pytest.mark.parametrize("route", ["completions", "tgi"])
def test_a_seed_of_minus_one_is_no_seed_and_a_top_p_of_zero_is_greedy(ask, route):
    long = {"ignore_eos": True, "max_tokens": 30}
    hot = {"do_sample": True, "temperature": 2, "seed": -1, **long}
    assert any(ask(route, **hot) != ask(route, **hot) for _ in range(5))
    assert ask(route, top_p=0, **hot) == ask(route, **long)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"json_schema": {"name": "place", "schema": SCHEMA}},
        {"grammar": {"type": "json", "value": SCHEMA}},
    ],
)
def test_a_schema_is_obeyed_wherever_it_is_put(api, fields):
    assert fits_schema(chat(api, **fields)["choices"][0]["message"]["content"])


@pytest.mark.parametrize("named", [{"name": "x"}, {}])
def test_a_format_without_a_schema_is_any_object(api, named):
    format_ = {"type": "json_schema", "json_schema": named}
    reply = chat(api, response_format=format_, max_tokens=3)
    assert reply["choices"][0]["message"]["content"].startswith("{")


def test_a_gbnf_grammar(api):
    assert complete(api, grammar='root ::= "yes" | "no"')["choices"][0]["text"] in ("yes", "no")


def test_tgi_s_name_for_a_tool_s_parameters(api):
    tools = [{"type": "function", "function": {"name": "f", "arguments": SCHEMA}}]
    reply = chat(api, tools=tools, tool_choice="f", truncate_prompt_tokens=50)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert fits_schema(call["function"]["arguments"])


@pytest.mark.parametrize(("mode", "status"), [("auto", 400), ("required", 200)])
def test_allowed_tools_leave_a_format_in_force_unless_they_force_a_call(api, mode, status):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "get_time"}}]}
    body = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    body |= {"messages": MESSAGES, "truncate_prompt_tokens": 12, "max_tokens": 1}
    broken = {"response_format": {"type": "regex", "value": "("}}
    assert api.post("/v1/chat/completions", body).status == 200
    assert api.post("/v1/chat/completions", body | broken).status == status


def test_tgi_can_leave_out_the_start_token(api):
    def ids(**parameters):
        reply = generate(api, decoder_input_details=True, max_new_tokens=1, **parameters)
        listed = generate(api, "/tokenize", **parameters)
        assert [t["id"] for t in listed] == [t["id"] for t in reply["details"]["prefill"]]
        return [token["id"] for token in listed]

    assert ids(add_special_tokens=False) == ids()[1:]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [5] * 600}),
        ("/v1/completions", {"prompt": [[5], [5] * 500], "max_tokens": 100}),
        ("/v1/chat/completions", {"messages": MESSAGES * 200, "stream": True}),
        ("/generate", {"inputs": "7" * 600}),
    ],
)
def test_an_overflow_has_the_words_and_the_code_that_clients_look_for(api, path, body):
    error = api.post(path, body).json()["error"]
    words = json.dumps(error)
    assert "The prompt is too long: it has " in words
    assert f" tokens, but this model's maximum context length is {CONTEXT}" in words
    assert isinstance(error, str) or error["code"] == "context_length_exceeded"
