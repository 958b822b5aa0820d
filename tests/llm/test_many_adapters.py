"""Among many adapters, each gives the bits that it gives alone."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from halfbyte import LLM, CheckpointError, Sampling
from halfbyte.engine.messages import Beams
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.options import Settings
from halfbyte.runtime.startup import divide, open_checkpoint
from tests.support import corpus
from tests.support.adapters import (
    NEW_ID,
    NEW_TOKEN,
    write_each_kind,
    write_lora,
    write_with_new_token,
)
from tests.support.drafters import Scripted, eager
from tests.support.images import SEER, image_part, seer_file, seer_messages
from tests.support.matrix import exhaustive, slow
from tests.support.mixtures import write_mixture
from tests.support.mtp import drafting_with_the_head, write_with_head
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.tiny import write_tiny

PROMPTS = [[1, 5, 9], list(range(3, 73))]
SAMPLING = Sampling(seed=0, max_tokens=6, ignore_eos=True, logprobs=2)
OPTIONS = {"threads": 1, "quantize": "int4", "max_model_len": 1024}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return write_each_kind(base, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def alone(base, adapters):
    paths = {None: None} | adapters
    return {name: LLM(base, adapter=path, **OPTIONS) for name, path in paths.items()}


@pytest.fixture(scope="module")
def many(base, adapters):
    return LLM(base, adapters=adapters, max_num_batched_tokens=48, **OPTIONS | {"threads": 2})


def assert_as_alone(many, alone, prompts=PROMPTS, sampling=SAMPLING):
    names = [name for _ in prompts for name in alone]
    repeated = [prompt for prompt in prompts for _ in alone]
    expected = [alone[n].generate([p], sampling)[0] for p, n in zip(repeated, names, strict=True)]
    assert len({tuple(one.logprobs) for one in expected}) == len(expected)
    found = many.generate(repeated, sampling, adapter=names)
    assert found == expected
    return found


def check_model(base, adapters, prompts=PROMPTS, **options):
    options = {"threads": 1, "max_model_len": 512} | options
    paths = {None: None} | adapters
    alone = {name: LLM(base, adapter=path, **options) for name, path in paths.items()}
    with LLM(base, adapters=adapters, **options) as many:
        assert_as_alone(many, alone, prompts)
        return assert_as_alone(many, alone, prompts)


def test_a_mixed_batch_gives_each_adapters_own_bits(many, alone):
    assert_as_alone(many, alone)
    assert_as_alone(many, alone, sampling=replace(SAMPLING, prompt_logprobs=1))
    for name, llm in alone.items():
        assert np.array_equal(many.logits(PROMPTS[1], adapter=name), llm.logits(PROMPTS[1]))


def test_adapters_that_only_add_updates_share_one_pass(many, spy_on_backend):
    passes = spy_on_backend("embed")
    many.generate([[1, 7]] * 4, Sampling(max_tokens=1), adapter=[None, "wide", "narrow", "head"])
    assert len(passes) == 1


def test_a_prefix_is_cached_for_its_own_adapter_only(many):
    prompt, names = list(range(200, 270)), [None, "wide", "narrow", "norms"]
    for cached in 0, 64:
        found = [many.generate(prompt, SAMPLING, adapter=name)[0] for name in names]
        assert [one.cached_tokens for one in found] == [cached] * len(names)


def test_an_adapter_brings_its_own_tokenizer_template_and_vocabulary(many, alone):
    chat = [{"role": "user", "content": "Hi"}]
    assert many.tokenize(chat, adapter="token")[-1] == NEW_ID
    assert NEW_ID not in many.tokenize(chat, adapter="wide") + many.tokenize(NEW_TOKEN)
    assert_as_alone(many, alone, [chat], replace(SAMPLING, ignore_eos=False, regex="[a-z ]{30}"))
    forced = Sampling(max_tokens=2, allowed_token_ids=[NEW_ID], ignore_eos=True)
    assert many.chat(chat, forced, adapter="token").token_ids == [NEW_ID] * 2
    assert [*many.stream(chat, SAMPLING, adapter="wide")] == [*alone["wide"].stream(chat, SAMPLING)]
    with pytest.raises(ValueError, match=str(NEW_ID)):
        many.generate([1, NEW_ID], adapter="wide")


def test_drafts_change_no_bit_and_hold_no_other_adapters_ids(base, adapters, alone, caplog):
    llm = LLM(base, adapters=adapters, **OPTIONS)
    by_number = list(alone.values())

    def answer(request):
        right = by_number[request.adapter].generate([request.prompt], SAMPLING)[0].token_ids
        return [*right[:3], NEW_ID, *right[4:]]

    request_path(llm)[1].engine.speculator = eager(Scripted(answer, 1, NEW_ID + 1))
    assert all(one.drafted <= one.accepted + 1 for one in assert_as_alone(llm, alone)[:-1:6])
    assert request_path(llm)[1].engine.stats().accepted[0]


def test_beams_search_with_their_adapter(many, alone):
    def search(llm, name):
        frontend, local = request_path(llm)
        request = Request([PROMPTS[1]], Sampling(max_tokens=4), beams=Beams(3, best=2))
        local.complete([generation := frontend.for_adapter(name).prepare(request)])
        return generation.choices[0].output.end

    for name in "wide", "token":
        assert search(many, name) == search(alone[name], None) != search(many, None)


def test_the_models_own_adapter_is_not_added_to_the_others(base, adapters, alone):
    for own in "wide", "norms":
        llm = LLM(base, adapter=adapters[own], adapters=adapters, **OPTIONS)
        assert_as_alone(llm, {None: alone[own], "narrow": alone["narrow"], "token": alone["token"]})


@pytest.mark.parametrize(
    "write",
    [
        write_qwen3_5,
        slow(lambda folder: write_tiny(folder, "mistral", sliding_window=8)),
        slow(lambda folder: write_mixture(folder, "qwen2_moe")),
    ],
    ids=["recurrent", "window", "mixture"],
)
def test_other_kinds_of_layer(tmp_path, write):
    base = write(tmp_path / "base")
    adapters = {
        "plain": write_lora(base, tmp_path / "plain", ("q_proj", "o_proj", "in_proj_qkv")),
        "norms": write_lora(base, tmp_path / "norms", ("v_proj",), saved=["attention_layernorm"]),
    }
    check_model(base, adapters)


@pytest.mark.slow
def test_an_mtp_head_drafts_for_every_adapter(tmp_path):
    base = write_with_head(tmp_path / "base")
    adapters = {
        "token": write_with_new_token(base, tmp_path / "token", targets=["in_proj_qkv"]),
        "plain": write_lora(base, tmp_path / "plain", ["in_proj_z", "lm_head"]),
    }
    paths, many = {None: None} | adapters, LLM(base, adapters=adapters, **OPTIONS)
    alone = {name: LLM(base, adapter=path, draft="off", **OPTIONS) for name, path in paths.items()}
    drafting_with_the_head(many, 2)
    assert all(one.drafted for one in assert_as_alone(many, alone))


@pytest.mark.slow
def test_an_adapter_that_is_merged_into_latent_attention(tmp_path):
    source = corpus.case("mistral4-base").path
    adapters = {
        name: write_lora(source, tmp_path / name, (name,)) for name in ("kv_b_proj", "q_b_proj")
    }
    check_model(source, adapters)
    check_model(corpus.case("mistral4-gguf-q4-k-m").path, adapters)


@pytest.mark.slow
def test_an_adapter_on_the_vision_tower_has_its_own_features(tmp_path):
    base = corpus.case(SEER).path
    adapters = {
        "tower": write_lora(base, tmp_path / "tower", ("attention.q_proj", "attention.v_proj")),
        "text": write_lora(base, tmp_path / "text", ("self_attn.v_proj",)),
        "norms": write_lora(base, tmp_path / "norms", ("mlp.up_proj",), saved=["input_layernorm"]),
    }
    check_model(base, adapters, [seer_messages(image_part(seer_file("image.png").read_bytes()))])


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("count", [slow(2), exhaustive(3)])
def test_on_several_ranks(base, adapters, count):
    check_model(base, adapters, quantize="int4", tensor_parallel_size=count, threads=count)


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_adapters_come_and_go_while_requests_run(base, adapters, tmp_path, ranks):
    options = OPTIONS | {"tensor_parallel_size": ranks, "threads": ranks}
    fixed, llm = LLM(base, adapters=adapters, **options), LLM(base, **options)
    loader, engine = request_path(llm)[1].adapters, request_path(llm)[1].engine
    long, streams = replace(SAMPLING, max_tokens=30, ignore_eos=False, regex="[a-z ]{99}"), {}
    for name in "wide", "token", "narrow":  # each takes the place of the one before
        loader.load("a", str(adapters[name]), replace=True)
        stream = llm.stream(PROMPTS[1], long, adapter="a")
        streams[name] = next(stream), stream

    file = write_lora(base, tmp_path / "diverged") / "adapter_model.safetensors"
    save_file({name: x * np.nan for name, x in load_file(file).items()}, file)
    with pytest.raises(CheckpointError, match="NaN"):
        loader.load("a", str(file.parent), replace=True)
    with pytest.raises(ValueError, match="loaded already"):
        loader.load("a", str(adapters["wide"]))
    assert np.array_equal(llm.logits([1, 5], adapter="a"), fixed.logits([1, 5], adapter="narrow"))
    assert (loader.unload("a"), loader.unload("a")) == (True, False)
    for name, (first, stream) in streams.items():
        assert first + "".join(stream) == fixed.generate(PROMPTS[1], long, adapter=name)[0].text
    assert llm.generate(PROMPTS, SAMPLING) == fixed.generate(PROMPTS, SAMPLING)
    assert list(engine.runner.adapter_vocab_sizes) == [0]


def test_the_memory_plan_counts_only_what_an_adapter_adds(base, adapters):
    def planned(*names):
        named = [(name, str(adapters[name])) for name in names]
        settings = Settings(str(base), adapters=named, precision="exact", device="cpu")
        return divide(settings, open_checkpoint(settings)).most.weight_bytes

    for name, path in adapters.items():
        stored = load_file(path / "adapter_model.safetensors").values()
        assert planned(name) - planned() == sum(x.nbytes for x in stored if x.ndim == 2)


def test_what_cannot_work_is_refused_by_name(base, many, tmp_path):
    with pytest.raises(ValueError, match="no adapter 'wid'; this model has 'wide', 'narrow'"):
        many.generate("Hi", adapter="wid")
    with pytest.raises(ValueError, match="2 prompts but 1 adapters"):
        many.generate(PROMPTS, adapter=["wide"])
    with pytest.raises(ValueError, match="adapters must be like"):
        LLM(base, adapters=["a/folder"])
    with pytest.raises(CheckpointError, match=r"Adapter 'gone': .* does not exist"):
        LLM(base, adapters={"gone": tmp_path / "gone"})

    file = write_lora(base, tmp_path / "diverged") / "adapter_model.safetensors"
    save_file({name: x * np.nan for name, x in load_file(file).items()}, file)
    with pytest.raises(CheckpointError, match=r"Adapter 'bad': .*lora_A.* NaN"):
        LLM(base, adapters={"bad": file.parent})


def test_an_adapters_own_sampling_defaults_apply_to_it_alone(base, tmp_path):
    path = write_lora(base, tmp_path / "brief")
    (path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 2}))
    llm = LLM(base, adapters={"brief": path}, **OPTIONS | {"max_model_len": 8})
    found = llm.generate([[1, 5]] * 2, Sampling(ignore_eos=True), adapter=["brief", None])
    assert [len(one.token_ids) for one in found] == [2, 6]
