"""`LLM` as people call it, rightly and wrongly."""

import gc
import json
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest

import halfbyte
from halfbyte import LLM, RequestError, Sampling
from halfbyte.engine.scheduler import Scheduler
from halfbyte.runtime.runner import Runner
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint, write_tiny

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
SHORT = Sampling(temperature=0, max_tokens=30, ignore_eos=True)
LONG = replace(SHORT, max_tokens=1500)


def assert_idle(llm):
    llm.generate([[1]], Sampling(max_tokens=1))
    engine = llm._local.engine
    engine.check()
    assert not engine.busy
    assert engine.stats().blocks_used == 0


def test_chat_ends_with_the_turn(trained):
    result = trained.chat(QUESTION)
    assert (result.text, result.finish_reason, result.logprobs) == (ANSWER, "stop", None)
    assert "".join(trained.stream(QUESTION)) == ANSWER
    assert trained.chat(QUESTION[0]["content"]) == result
    assert trained.generate([trained.tokenize(QUESTION)])[0].token_ids == result.token_ids


@pytest.mark.parametrize(
    ("stop", "text"),
    [("of Fr", "The capital "), ("ar", "The capital of France is P"), ("Paris.!", ANSWER)],
)
def test_stop_strings(trained, stop, text):
    sampling = Sampling(stop=stop)
    assert trained.chat(QUESTION, sampling).text == text
    assert "".join(trained.stream(QUESTION, sampling)) == text
    assert_idle(trained)


def test_bad_words_are_avoided_and_nothing_else(trained):
    text = trained.chat(QUESTION, Sampling(bad_words=["Paris"], max_tokens=30)).text
    assert text.startswith("The capital of France is")
    assert "Paris" not in text


def test_streams_hold_whole_characters_at_every_length(llm):
    text = "a🙂日本 e"
    for count in range(18):
        sampling = Sampling(choice=[text], stop="日本!", max_tokens=count)
        streamed = "".join(llm.stream("x", sampling))
        assert streamed == llm.generate("x", sampling)[0].text
        assert text.startswith(streamed)
    assert streamed == text


def test_a_lone_prompt_is_a_list_of_one(llm):
    ids = llm.tokenize("hello")
    expected = llm.generate(["hello"], SHORT)
    for prompts in ("hello", ids, np.array(ids), np.array([ids]), iter(["hello"])):
        assert llm.generate(prompts, SHORT) == expected
    assert llm.generate(QUESTION, SHORT) == [llm.chat(QUESTION, SHORT)]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[]], "empty"),
        ([[512]], "512"),
        ([[-1]], "-1"),
        ([[1.0]], "1.0"),
        ([["a"]], "'a'"),
        (None, "NoneType"),
        ([b"a"], "bytes"),
        (["\ud800"], "surrogate"),
        (["a", [5] * 2049], r"prompts\[1\].* 2049 .* 2048 "),
        ([[5] * 2040], " 2040 .* 2048 .* 30 .* at most 8"),
        (["word " * 3_000_000], r"at least \d+ tokens"),
        ([[{"role": "user", "content": "word " * 3_000_000}]], r"at least \d+ tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused(llm, prompts, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, SHORT)


def test_the_output_may_fill_the_context(tiny_checkpoint):
    llm = LLM(tiny_checkpoint, threads=1, max_model_len=40)
    (result,) = llm.generate([[5] * 30], Sampling(ignore_eos=True))
    assert (len(result.token_ids), result.finish_reason) == (10, "length")
    with pytest.raises(RequestError, match=r" 41 .* 40 "):
        llm.logits([5] * 41)


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 0},
        {"kv_cache_dtype": "int4"},
        {"allowed_media_domains": ["https://example.test/"]},
        {"allowed_local_media_path": "no/such/folder"},
        {"threads": 0},
        {"max_num_seqs": "4"},
        {"precision": "half"},
        {"quantize": "gptq"},
        {"kv_cache_memory": "lots"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused(tiny_checkpoint, options):
    with pytest.raises(ValueError, match=str(*options.values())):
        LLM(tiny_checkpoint, **options)


def test_padding_ids_are_never_drawn(tmp_path):
    llm = LLM(write_tiny(tmp_path, vocab_size=2048), threads=1)
    assert llm.logits([1] * 8).argmax(axis=1).max() >= 512
    for sampling in (SHORT, replace(SHORT, temperature=5), Sampling(regex="[a-z]{9}")):
        assert max(llm.generate([[1]], sampling)[0].token_ids) < 512


def test_an_added_token_without_an_embedding_is_refused(tmp_path):
    path = write_tiny(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 512, "content": "<pad>"})
    path.write_text(json.dumps(tokenizer))
    llm = LLM(tmp_path, threads=1)
    assert len(llm.generate("a", SHORT)[0].token_ids) == 30
    with pytest.raises(RequestError, match=r"<pad>.* 512 "):
        llm.generate("a <pad>", SHORT)


def test_activations_beyond_float16_give_the_right_answer(tmp_path):
    config = tiny_config()
    tensors = tiny_tensors(config)
    plain = LLM(write_checkpoint(tmp_path / "plain", config, tensors), threads=1)
    for part, names in (("mlp", ("up", "down")), ("self_attn", ("v", "o"))):
        for name, factor in zip(names, (2.0**18, 2.0**-18), strict=True):
            tensors[f"model.layers.0.{part}.{name}_proj.weight"] *= factor
    loud = LLM(write_checkpoint(tmp_path / "loud", config, tensors), threads=1)
    np.testing.assert_allclose(loud.logits("hello there"), plain.logits("hello there"), atol=0.1)


def test_logits_that_overflow_are_an_error_for_that_request_alone(tmp_path):
    config = tiny_config()
    tensors = tiny_tensors(config)
    # Only token 9 has this feature, which the first layer's values multiply past float32.
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, 0], embedding[9, 0] = 0, 100
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 3e38
    llm = LLM(write_checkpoint(tmp_path, config, tensors), threads=1, precision="exact")
    sampling = replace(SHORT, logit_bias={9: -100})
    expected = llm.generate("a", sampling)[0].text

    other = llm.stream("a", sampling)
    first = next(other)
    with pytest.raises(RuntimeError, match="finite"):
        llm.generate([[9] * 20], sampling)
    assert first + "".join(other) == expected
    assert llm.generate(["a"] * 3, sampling)[2].text == expected  # in the blocks that held NaN
    assert_idle(llm)


def test_streams_can_be_interleaved(tiny_checkpoint):
    llm = LLM(tiny_checkpoint, threads=1, max_num_seqs=2)
    prompts = ["a", "b", "c"]
    rounds = zip_longest(*(llm.stream(prompt, SHORT) for prompt in prompts), fillvalue="")
    texts = ["".join(pieces) for pieces in zip(*rounds, strict=True)]
    assert texts == [result.text for result in llm.generate(prompts, SHORT)]


def test_an_abandoned_stream_stops(llm):
    before = llm._local.engine.stats().generated_tokens
    closed, dropped, _unstarted = (llm.stream(prompt, LONG) for prompt in "abc")
    next(closed), next(dropped)
    closed.close()
    del dropped
    assert_idle(llm)
    assert llm._local.engine.stats().generated_tokens - before < 20


def test_threads_share_one_model(llm):
    def work(prompt):
        streamed = "".join(llm.stream(prompt, SHORT))
        return streamed, llm.generate(prompt, SHORT), llm.logits(prompt).tobytes()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, "abcdefgh")) == list(map(work, "abcdefgh"))
    assert_idle(llm)


@pytest.mark.parametrize(("owner", "name"), [(Runner, "forward"), (Scheduler, "advance")])
def test_ctrl_c_loses_only_the_call_that_it_interrupts(llm, monkeypatch, owner, name):
    expected = llm.generate("a", SHORT)[0].text
    other = llm.stream("a", SHORT)
    first = next(other)
    original = getattr(owner, name)

    def interrupted(*arguments):
        result = original(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["b", "c"], LONG)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert first + "".join(other) == expected
    assert_idle(llm)


def test_close_frees_the_model_and_ends_every_use(tiny_checkpoint):
    with LLM(tiny_checkpoint, threads=1) as llm:
        runner = weakref.ref(llm._local.engine.runner)
        stream = llm.stream("a", LONG)
        next(stream)
    llm.close()
    gc.collect()
    assert runner() is None
    for use in (llm.generate, llm.chat, llm.stream, llm.logits, lambda _: list(stream)):
        with pytest.raises(RuntimeError, match="closed"):
            use("a")


def test_importing_the_package_or_the_command_loads_nothing_heavy():
    code = "import sys, halfbyte.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "fastapi", "tokenizers", "huggingface_hub"} & set(loaded)


def test_every_public_name_exists():
    assert [getattr(halfbyte, name).__name__ for name in halfbyte.__all__] == halfbyte.__all__


@pytest.mark.parametrize("how", ["close", "drop"])
def test_the_engine_is_closed_once_however_an_llm_ends(tiny_checkpoint, monkeypatch, how):
    closed = []
    monkeypatch.setattr("halfbyte.engine.engine.Engine.close", lambda engine: closed.append(engine))
    llm = LLM(tiny_checkpoint, threads=1, kv_cache_dtype="int8")
    engine, stream = llm._local.engine, llm.stream("a", Sampling(max_tokens=4))
    if how == "close":
        llm.close()
    del llm
    assert closed.count(engine) == (how == "close")  # a stream keeps its LLM alive
    del stream
    assert closed.count(engine) == 1
