"""Embeddings are transformers' pooled hidden states, with the same bits in any batch."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from halfbyte import LLM, CheckpointError, Sampling
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from tests.models.reference import ROUNDING, reference_model
from tests.support.adapters import write_lora
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.embedders import gguf_with, with_pooling, write_embedder
from tests.support.matrix import sampled, slow
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.tiny import write_tiny

TEXTS = ["Hello", "The quick brown fox jumps over the lazy dog, and then sleeps. " * 3, "é"]
POOLED = {
    "lasttoken": lambda states: states[-1],
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, 1 + np.arange(len(states))),
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reference(embedder):
    """Returns a function from a text to transformers' hidden states."""
    import torch
    from transformers import AutoTokenizer

    model, tokenizer = (
        reference_model(embedder, "AutoModel"),
        AutoTokenizer.from_pretrained(embedder),
    )

    def states(text):
        with torch.inference_mode():
            return model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0].numpy()

    return states


@pytest.fixture
def copy(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "copy")


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def exact(model, **options):
    return LLM(model, precision="exact", threads=1, **options)


def test_a_checkpoint_like_qwen3_embedding_gives_transformers_vectors(embedder, reference):
    last = np.stack([reference(text)[-1] for text in TEXTS])
    llm = exact(embedder)
    found = llm.embed(TEXTS)
    assert (found.dtype, relative_error(found, unit(last)) < ROUNDING) == (np.float32, True)
    assert relative_error(llm.embed(TEXTS, dimensions=9), unit(last[:, :9])) < ROUNDING
    assert np.array_equal(llm.embed([*llm.tokenize(TEXTS[0]), 2]), llm.embed(TEXTS[0]))
    assert relative_error(LLM(embedder, threads=1).embed(TEXTS), found) < ERROR_BOUNDS["fast"]
    assert llm.embed([]).shape == (0, 128)
    for call in llm.generate, llm.logits:
        with pytest.raises(ValueError, match=r"no head \(lm_head.weight\), so it only embeds"):
            call("Hi")


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, ["mean"]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}, ["cls", "lasttoken"]),
        ({"pooling_mode": [*POOLED]}, [*POOLED]),
    ],
)
def test_it_pools_as_the_files_say(copy, reference, pooling, modes):
    expected = [np.hstack([POOLED[mode](reference(text)) for mode in modes]) for text in TEXTS]
    found = exact(with_pooling(copy, pooling), max_num_batched_tokens=20).embed(TEXTS)
    assert relative_error(found, unit(np.stack(expected))) < ROUNDING


def test_a_default_prompt_and_width_are_obeyed(copy, embedder):
    settings = {"prompts": {"q": "Query: "}, "default_prompt_name": "q", "truncate_dim": 16}
    (copy / "config_sentence_transformers.json").write_text(json.dumps(settings))
    assert np.array_equal(exact(copy).embed("a"), exact(embedder).embed("Query: a", dimensions=16))
    (copy / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert np.array_equal(exact(copy).embed("A"), exact(embedder).embed("query: a", dimensions=16))


@pytest.mark.parametrize("pooling", ["lasttoken", "weightedmean"])
@pytest.mark.parametrize("write", [write_tiny, slow(write_qwen3_5)])
def test_a_vectors_bits_do_not_depend_on_its_batch(tmp_path, write, pooling):
    model = with_pooling(write(tmp_path), {"pooling_mode": pooling})
    prompts = [list(range(3, length)) for length in (4, 100, 40, 70)]
    alone = np.vstack([LLM(model, threads=1).embed([prompt]) for prompt in prompts])
    llm = LLM(model, threads=2, max_num_batched_tokens=13, max_model_len=128)
    stream = llm.stream([1, 5], sampling := Sampling(max_tokens=60, ignore_eos=True))
    text = next(stream)
    for _ in "cold", "cached":
        assert np.array_equal(llm.embed(prompts), alone)
    assert text + "".join(stream) == llm.generate([1, 5], sampling)[0].text
    assert bool(request_path(llm)[1].engine.stats().prefix_hits) == (pooling == "lasttoken")


@pytest.mark.parametrize("overlaps", [False, True])
def test_pooling_survives_preemption_and_running_ahead(copy, overlaps):
    model, prompts = with_pooling(copy, {"pooling_mode": "mean"}), [[7] * 90, [8] * 60]
    llm = exact(model, max_num_batched_tokens=16)
    frontend, local = request_path(llm)
    local.engine.runner.overlaps = overlaps
    expected, generation = llm.embed(prompts), frontend.prepare(Request(prompts, embeds=True))
    local.dispatcher.start(generation, lambda error: None)
    for _ in range(6):
        local.step()
    local.engine._commit(nullcontext())
    local.engine._scheduler._preempt(local.engine._scheduler.running[:1])
    while generation.unfinished:
        local.step()
    found = unit(np.stack([choice.pooled for choice in generation.choices]))
    assert relative_error(found, expected) < 1e-6


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
def test_ranks_and_adapters_embed_too(embedder, tmp_path):
    adapter = write_lora(embedder, tmp_path / "adapter")
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"task_type": "FEATURE_EXTRACTION"}))
    with_pooling(adapter, {"pooling_mode": "mean"})
    alone, plain = exact(embedder, adapter=adapter).embed(TEXTS), exact(embedder).embed(TEXTS)
    llm = LLM(embedder, adapters={"a": adapter}, precision="exact", tensor_parallel_size=2)
    assert relative_error(llm.embed(TEXTS), plain) < ROUNDING < relative_error(alone, plain)
    assert relative_error(llm.embed(TEXTS, adapter="a"), alone) < ROUNDING


@pytest.mark.parametrize("pooling", sampled(["LAST", "MEAN", "CLS"], ["MEAN"]))
def test_a_gguf_says_how_it_pools_and_ends_a_text(tmp_path, pooling):
    import gguf

    mode = {"LAST": "lasttoken"}.get(pooling, pooling.lower())
    found = exact(gguf_with(tmp_path / "own", gguf.PoolingType[pooling])).embed("Hello")
    plain = exact(with_pooling(gguf_with(tmp_path / "plain").parent, {"pooling_mode": mode}))
    assert np.array_equal(found, plain.embed([*plain.tokenize("Hello"), 2]))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "a Dense module"),
        ("modules.json", [{"type": "Pooling", "path": "gone"}], "gone/config.json is missing"),
        ("modules.json", {"a": 1}, "not a list of modules"),
        ("1_Pooling/config.json", {"pooling_mode": "latent"}, "pooling_mode is 'latent'"),
    ],
)
def test_what_cannot_be_pooled_is_refused_and_the_model_still_writes(
    tmp_path, name, content, words
):
    (with_pooling(write_tiny(tmp_path), {}) / name).write_text(json.dumps(content))
    llm = exact(tmp_path)
    with pytest.raises(ValueError, match=words):
        llm.embed("a")
    assert llm.generate("a", Sampling(max_tokens=1))[0].token_ids


def test_bad_input_is_refused(embedder):
    llm = exact(embedder, max_model_len=32)
    for texts, words in (TEXTS, r"prompts\[1\].* too long"), ([[512]], "512"), ([None], "None"):
        with pytest.raises(ValueError, match=words):
            llm.embed(texts)
    for dimensions in 0, 129, 1.5, True:
        with pytest.raises(ValueError, match="dimensions must be from 1 to 128"):
            llm.embed("a", dimensions=dimensions)


def test_an_encoder_and_a_lost_head_are_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match=r"BertModel \(bert\), an encoder-only"):
        LLM(write_tiny(tmp_path, model_type="bert", architectures=["BertModel"]))
    tensors = load_file(file := write_tiny(tmp_path) / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != "lm_head.weight"}, file)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight"):
        LLM(tmp_path)
