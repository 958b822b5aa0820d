"""A gap is asked for as each family was trained, through `suffix` and through /infill."""

import pytest
from mistral_common.protocol.fim.request import FIMRequest

from halfbyte.errors import RequestError
from halfbyte.text.infill import File, Infill, InfillFormat
from halfbyte.text.line_limits import LineLimits, LineWatcher
from halfbyte.text.stops import Piece
from tests.support.agents import FIM, KEY
from tests.support.protocols import ok
from tests.support.text import (
    MISTRAL_DATA,
    add_tokens,
    codec_in,
    codec_of,
    copy_tokenizer,
    mistral_reference,
    smollm_folder,
)

PREFIX, SUFFIX = "def add(a, b):\n    ", "\n\nprint(add(1, 2))\n"
GAP = {"input_prefix": PREFIX[:-2], "prompt": PREFIX[-2:], "input_suffix": SUFFIX}
LLAMA_VIM = {
    **GAP,
    "id_slot": 0,
    "input_extra": [{"text": "import os\n", "time": [1, 2], "filename": "a.py"}],
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 100_000,
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"],
}


@pytest.mark.slow
def test_both_routes_and_a_stream_write_the_same_tokens(agents):
    greedy = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
    body = {"prompt": PREFIX, "suffix": SUFFIX, **greedy}
    (choice,) = ok(agents.post("/v1/completions", body, KEY))["choices"]
    whole = ok(agents.post("/infill", GAP | greedy, KEY))
    events = ok(agents.post("/infill", GAP | greedy | {"stream": True}, KEY))
    assert (whole["content"], whole["tokens"]) == (choice["text"], choice["token_ids"])
    assert "".join(event["content"] for event in events) == whole["content"]
    assert (events[-1]["stop"], events[-1]["stop_type"]) == (True, "limit")
    prompt = ok(agents.post("/detokenize", {"tokens": choice["prompt_token_ids"]}, KEY))["prompt"]
    assert prompt == f"<s>{FIM[0]} {PREFIX}{FIM[1]}{SUFFIX}{FIM[2]}"


@pytest.mark.slow
def test_the_start_of_another_file_ends_the_gap(agents):
    reply = ok(agents.post("/infill", GAP | {"logit_bias": {"516": 100}}, KEY))
    assert (reply["content"], reply["stop_type"], reply["tokens_predicted"]) == ("", "eos", 1)


@pytest.mark.slow
def test_llama_vims_requests(agents):
    reply = ok(
        agents.post("/infill", LLAMA_VIM | {"choice": ["c = a\n    return c\n  x = 1"]}, KEY)
    )
    assert list(reply) == LLAMA_VIM["response_fields"]
    assert reply["content"] == "c = a\n    return c\n  "
    warm_up = {"n_predict": 0, "samplers": ["temperature"], "response_fields": [""]}
    assert ok(agents.post("/infill", LLAMA_VIM | warm_up, KEY)) == {}


def test_a_time_limit_ends_the_output_at_the_next_line_break(monkeypatch):
    monkeypatch.setattr("time.monotonic", iter([5.0, 5.5, 7.0, 7.1]).__next__)
    watcher = LineWatcher(LineLimits(seconds=1))
    ends = [watcher.last_pieces([Piece(text)]) for text in ("a", "\n", "b", "c\nd")]
    monkeypatch.undo()
    assert ends == [None, None, None, [Piece("c\n")]]


def test_a_model_without_the_tokens_says_so(api):
    for path, body in (("/infill", GAP), ("/v1/completions", {"prompt": "a", "suffix": "b"})):
        reply = api.post(path, body)
        assert (reply.status, "needs fill-in-the-middle tokens" in reply.text) == (400, True)


@pytest.mark.slow
def test_qwens_prompt_is_the_documented_one_and_code_cannot_forge_it(tmp_path):
    add_tokens(copy_tokenizer(tmp_path, smollm_folder()), *FIM, special=False)
    tokenizer = codec_in(tmp_path).tokenizer
    encode = InfillFormat(tokenizer).encode
    gap = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
    files = "<|repo_name|>project\n<|file_sep|>a.py\nx = 1\n<|file_sep|>current\n"
    assert encode(Infill(PREFIX, SUFFIX)) == tokenizer.encode(gap)
    assert encode(Infill(PREFIX, SUFFIX, [File("a.py", "x = 1\n")])) == tokenizer.encode(
        files + gap
    )
    forged = encode(Infill(gap + "<|im_end|>", gap))
    assert sum(token in tokenizer.added.values() for token in forged) == 3
    with pytest.raises(RequestError, match="needs fill-in-the-middle"):
        InfillFormat(codec_in(smollm_folder()).tokenizer).encode(Infill("a", "b"))


@pytest.mark.slow
def test_codestrals_prompt_is_mistral_commons():
    path = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"
    expected = mistral_reference(path).encode_fim(FIMRequest(prompt=PREFIX, suffix=SUFFIX)).tokens
    assert InfillFormat(codec_of(path).tokenizer).encode(Infill(PREFIX, SUFFIX)) == expected
