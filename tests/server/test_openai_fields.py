"""Each field of the OpenAI routes, vLLM's included, has its effect."""

import json
import math
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support import corpus
from tests.support.protocols import (
    ANSWER,
    BOS,
    CONTEXT,
    EOS,
    MESSAGES,
    PROMPT,
    SCHEMA,
    chat,
    complete,
    fits_schema,
    ok,
)

WILD = {"prompt": "qzj", "temperature": 2, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def reference(trained_checkpoint):
    return Tokenizer.from_file(str(trained_checkpoint / "tokenizer.json"))


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def ids(api, **fields):
    return complete(api, return_token_ids=True, **fields)["choices"][0]["token_ids"]


def test_tokenize_and_detokenize(api, reference):
    text = "Café 🙂 costs 12"
    reply = ok(api.post("/tokenize", {"prompt": text, "return_token_strs": True}))
    bare = reference.encode(text, add_special_tokens=False).ids
    assert reply["tokens"] == [BOS, *bare]
    assert (reply["count"], reply["max_model_len"]) == (len(bare) + 1, CONTEXT)
    assert reply["token_strs"][0] == ok(api.get("/tokenizer_info"))["bos_token"] == "<s>"
    unmarked = ok(api.post("/tokenize", {"prompt": text, "add_special_tokens": False}))
    assert unmarked["tokens"] == bare
    assert ok(api.post("/detokenize", {"tokens": [*bare, EOS]})) == {"prompt": text + "</s>"}


def test_tokenize_gives_the_ids_that_a_chat_uses(api):
    tokens = ok(api.post("/tokenize", {"messages": MESSAGES}))["tokens"]
    assert chat(api, return_token_ids=True, max_tokens=1)["prompt_token_ids"] == tokens
    first, *rest = chat(api, return_token_ids=True, max_tokens=2, stream=True)
    assert first["prompt_token_ids"] == tokens
    assert not any("prompt_token_ids" in chunk for chunk in rest)


def test_lists_of_prompts_and_n_come_in_order(api, reference):
    prompts = [PROMPT, "The"]
    alone = [complete(api, prompt) for prompt in prompts]
    expected = [texts(reply)[0] for reply in alone for _ in range(2)]
    for given in (prompts, [reference.encode(prompt).ids for prompt in prompts]):
        reply = complete(api, given, n=2)
        assert texts(reply) == expected
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
        for count, times in (("prompt_tokens", 1), ("completion_tokens", 2)):
            assert reply["usage"][count] == times * sum(each["usage"][count] for each in alone)


def test_a_seed_repeats_and_its_choices_differ(api):
    first = texts(complete(api, seed=7, n=3, **WILD))
    assert len(set(first)) == 3
    assert texts(complete(api, seed=7, n=3, **WILD)) == first
    assert texts(complete(api, **WILD)) != texts(complete(api, **WILD))


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_filter_is_greedy(api, narrow):
    assert ids(api, **WILD, **narrow) == ids(api, **WILD | {"temperature": 0})


@pytest.mark.parametrize(
    "field",
    [
        {"typical_p": 0.2},
        {"repetition_penalty": 2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
    ],
)
def test_other_sampling_fields_change_a_seeded_output(api, field):
    request = WILD | {"seed": 1, "max_tokens": 100}
    assert ids(api, **request, **field) != ids(api, **request)


def test_lengths(api):
    assert len(ids(api, ignore_eos=True)) == 16
    assert len(ids(api, max_tokens=60, min_tokens=50)) >= 50
    assert chat(api, max_tokens=9, max_completion_tokens=3)["usage"]["completion_tokens"] == 3
    long = [{"role": "user", "content": "7" * (CONTEXT - 60)}]
    assert chat(api, long, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT


def test_token_choice_fields(api):
    assert ids(api, logit_bias={"300": 1000}, max_tokens=3) == [300] * 3
    assert set(ids(api, allowed_token_ids=[300, 301])) <= {300, 301}
    assert "Paris" not in texts(complete(api, bad_words=["Paris"], max_tokens=40))[0]


def test_stop_reason_names_what_matched(api):
    (choice,) = chat(api, stop="France", include_stop_str_in_output=True)["choices"]
    assert choice["message"]["content"] == "The capital of France"
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "France")
    third = ids(api)[2]
    assert complete(api, stop_token_ids=[third])["choices"][0]["stop_reason"] == third


def test_special_tokens_can_be_shown(api):
    forced = {"allowed_token_ids": [BOS], "max_tokens": 2}
    assert texts(complete(api, **forced)) == [""]
    assert texts(complete(api, **forced, skip_special_tokens=False)) == ["<s><s>"]


def test_truncation_keeps_the_end_of_the_prompt(api):
    prompt = [3 + index % 500 for index in range(600)]
    for asked, kept in ((5, 5), (-1, CONTEXT - 2)):
        reply = complete(
            api, prompt, truncate_prompt_tokens=asked, max_tokens=2, return_token_ids=True
        )
        assert reply["choices"][0]["prompt_token_ids"] == prompt[-kept:]


def test_echo_shows_only_what_truncation_left(api):
    reply = complete(api, "abc 123", truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert texts(reply) == ["23"]


def test_cached_tokens_are_reported_and_a_salt_keeps_caches_apart(api):
    def cached(salt):
        reply = complete(api, list(range(100, 200)), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached("one") == 0
    assert 64 <= cached("one") < 100
    assert cached("two") == 0


def test_usage_in_streams(api):
    assert not any("usage" in event for event in chat(api, stream=True))
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, *chunks, last = chat(api, stream=True, stream_options=options, logprobs=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == list(range(1, chat(api)["usage"]["completion_tokens"] + 1))
    assert (last["choices"], last["usage"]) == ([], chunks[-1]["usage"])


def test_a_final_message_is_continued(api):
    messages = [*MESSAGES, {"role": "assistant", "content": "The capital of"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    for echo, expected in ((False, " France is Paris."), (True, ANSWER)):
        (choice,) = chat(api, messages, echo=echo, **fields)["choices"]
        assert choice["message"]["content"] == expected


def test_echo_scores_a_prompt_as_the_reference_implementation_does(api):
    expected = corpus.case("gptq-4bit-g32-act-order").expected
    prompt, logits = expected["input_ids"].tolist(), expected["logits"].astype(np.float64)
    table = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    (choice,) = complete(api, prompt, echo=True, logprobs=1, max_tokens=1)["choices"]
    scores, tops = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
    assert len(scores) == len(tops) == len(prompt) + 1
    assert scores[0] is tops[0] is None
    wanted = table[np.arange(len(prompt) - 1), prompt[1:]]
    assert np.linalg.norm(scores[1:-1] - wanted) < 0.05 * np.linalg.norm(wanted)
    assert all(score in top.values() for score, top in zip(scores[1:], tops[1:], strict=True))
    assert scores[-1] == max(tops[-1].values())


def test_echo_has_an_entry_for_a_generated_eos(api):
    (choice,) = complete(api, f"{PROMPT} {ANSWER}", echo=True, logprobs=0, max_tokens=1)["choices"]
    assert choice["logprobs"]["tokens"][-1] == "</s>"


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_offsets_point_into_the_echoed_text(api, max_tokens):
    request = {"prompt": "Hi 🙂 there", "echo": True, "logprobs": 3, "max_tokens": max_tokens}
    (choice,) = complete(api, **request)["choices"]
    assert choice["text"].startswith("Hi 🙂 there")
    logprobs = choice["logprobs"]
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:]:
        assert choice["text"].startswith(token, offset)
    pieces = [event["choices"][0] for event in complete(api, **request, stream=True)]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    for key, values in logprobs.items():
        assert [value for piece in pieces for value in piece["logprobs"][key]] == values


def test_chat_logprobs_are_raw_and_their_bytes_spell_the_text(api):
    reply = chat(api, guided_choice=["é🙂"], logprobs=True, top_logprobs=20)
    *entries, end = reply["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode().strip() == "é🙂"
    assert end["token"] == "</s>"
    assert entries[-1]["token"] == "bytes:\\x82"
    top = [each["logprob"] for each in entries[-1]["top_logprobs"]]
    assert (len(top), top) == (20, sorted(top, reverse=True))
    assert entries[-1]["logprob"] < top[0]  # the grammar chose it, not the model
    assert sum(map(math.exp, top)) <= 1.0001


def test_prompt_logprobs(api):
    reply = chat(api, prompt_logprobs=2, max_tokens=1, return_token_ids=True)
    prompt, (first, *scores) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert first is None
    for token, entries in zip(prompt[1:], scores, strict=True):
        assert {entry["rank"] for entry in entries.values()} == {1, 2, entries[str(token)]["rank"]}
    (choice,) = complete(api, prompt, prompt_logprobs=2, max_tokens=1)["choices"]
    assert choice["prompt_logprobs"] == reply["prompt_logprobs"]


def test_tokens_can_be_named_by_id(api):
    (choice,) = complete(api, logprobs=0, return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids(api)]


def digits(text):
    return re.fullmatch(r"[0-9]{3}", text)


GBNF = "root ::= [0-9] [0-9] [0-9]"
NAMED = {"name": "place", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("fields", "holds"),
    [
        ({"response_format": {"type": "text"}}, ANSWER.__eq__),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2}, re.compile("{").match),
        ({"response_format": {"type": "json_schema", "json_schema": NAMED}}, fits_schema),
        ({"response_format": {"type": "json_schema", "value": NAMED}}, fits_schema),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, fits_schema),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, fits_schema),
        ({"response_format": {"type": "regex", "value": "[0-9]{3}"}}, digits),
        ({"structured_outputs": {"json": SCHEMA}}, fits_schema),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 2}, re.compile("{").match),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, digits),
        ({"structured_outputs": {"choice": ["123", "456"]}}, digits),
        ({"structured_outputs": {"grammar": GBNF}}, digits),
        ({"guided_json": json.dumps(SCHEMA)}, fits_schema),
        ({"guided_regex": "[0-9]{3}"}, digits),
        ({"guided_choice": ["123", "456"]}, digits),
        ({"guided_grammar": "start: /[0-9]{3}/"}, digits),
    ],
)
def test_every_spelling_of_structured_output(api, fields, holds):
    assert holds(chat(api, **fields)["choices"][0]["message"]["content"])


@pytest.mark.parametrize("model", [None, "tiny", "alias", "tgi", "dummy"])
def test_names_for_the_model(api, model):
    assert chat(api, model=model, max_tokens=1)["model"] == "tiny"


def test_fields_that_ask_for_nothing_are_accepted(api):
    fields = {"user": "u", "store": False, "best_of": 1, "length_penalty": 1.0, "audio": None}
    reply = chat(api, request_id="r1", never_heard_of=1, tools=[], stop=None, **fields)
    assert (reply["id"], reply["choices"][0]["message"]["content"]) == ("chatcmpl-r1", ANSWER)
