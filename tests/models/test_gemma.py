"""Gemma 3 and 4 against transformers: other shapes, settings and schemes than the corpus has."""

import json
import re

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_budget
from halfbyte.engine.messages import Beams
from halfbyte.errors import CheckpointError
from halfbyte.frontend.request import Request
from halfbyte.llm import request_path
from halfbyte.runtime.memory import MemoryLimits, plan_memory
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.runtime.ranks.plan import rank_plan
from halfbyte.runtime.weight_sizes import step_bytes, weight_bytes
from halfbyte.text.codec import load_codec
from tests.checkpoint.outcomes import rewrite_gguf
from tests.models.reference import ROUNDING, logits_of, our_logits, random_ids
from tests.models.test_mistral4 import adapt, fp8, gptq, replaced
from tests.parallel.models import check_same_as_one_rank
from tests.support import corpus, packers
from tests.support.corpus import relative_error
from tests.support.drafters import Scripted, eager
from tests.support.gemma import (
    CONFIGS,
    FULL,
    SLIDING,
    reference,
    tensors_of,
    with_huge_stream,
    with_outliers,
)
from tests.support.matrix import exhaustive, slow
from tests.support.tiny import write_checkpoint

PROMPT = random_ids(40)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
OTHER_ROPE = {
    SLIDING: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.6},
    FULL: {"rope_type": "proportional", "rope_theta": 9.0, "factor": 3.0},
}
THREE_LAYERS = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, FULL],
    "num_kv_shared_layers": 1,
}
VARIANTS = {
    "3": ("3", {}),
    "3-odd": ("3", {"hidden_size": 51, "head_dim": 10, "attention_bias": True}),
    "3-untied-capped": ("3", {"tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
    "3-no-windows": ("3", {"sliding_window_pattern": 1, "rope_scaling": YARN}),
    "3-other-activation": ("3", {"hidden_activation": "silu", "rms_norm_eps": 0.1}),
    "dense": ("dense", {}),
    "dense-other-rope": ("dense", {"rope_parameters": OTHER_ROPE, "attention_bias": True}),
    "dense-last-layer-slides": ("dense", {"layer_types": [FULL, SLIDING]}),
    "unified": ("dense", {"model_type": "gemma4_unified_text", "num_global_key_value_heads": 3}),
    "e": ("e", {}),
    "e-odd": ("e", {"hidden_size": 50, "hidden_size_per_layer_input": 7, "rms_norm_eps": 0.1}),
    "e-with-everything": ("e", CONFIGS["moe"] | CONFIGS["e"] | {"attention_k_eq_v": True}),
    "moe": ("moe", {}),
    "moe-odd": ("moe", {"num_experts": 33, "top_k_experts": 8, "moe_intermediate_size": 11}),
}


def write(folder, kind, **changes):
    model = reference(config := CONFIGS[kind] | changes)
    return write_checkpoint(folder, config, tensors_of(model)), model


@pytest.mark.parametrize("name", [name if name in CONFIGS else slow(name) for name in VARIANTS])
def test_other_shapes_and_settings_match_transformers(tmp_path, name):
    kind, changes = VARIANTS[name]
    folder, model = write(tmp_path, kind, **changes)
    expected = logits_of(model, PROMPT)
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING
    model.config.save_pretrained(folder)  # which spells RoPE and the heads in its newer way
    assert relative_error(our_logits(folder, PROMPT), expected) < ROUNDING


def mlx(weight):
    codes = np.random.default_rng(0).integers(0, 256, weight.shape, np.uint8)
    scales = np.random.default_rng(1).uniform(1, 2, (*weight.shape[:-1], 1)).astype("f4") / 999
    parts = {"weight": codes.view(np.uint32), "scales": scales, "biases": -128 * scales}
    return parts, codes * scales + parts["biases"]


@pytest.mark.parametrize(
    ("scheme", "block"),
    [slow(gptq, "experts.{}"), slow(fp8, "moe.experts.{}"), (mlx, "experts.switch_glu")],
)
def test_experts_may_be_quantized_under_each_writers_names(tmp_path, scheme, block):
    config = CONFIGS["moe"] | {"moe_intermediate_size": 64}
    held = tensors_of(reference(config))
    stored = dict(held)
    for name in filter(re.compile(r"\.experts\.").search, held):
        layer, roles = name.partition("experts")[0], name.split(".")[-1].split("_")[:-1]
        for role, stack in zip(roles, np.split(stored.pop(name), len(roles), 1), strict=True):
            for number, values in enumerate(stack if "{}" in block else [stack]):
                parts, values[:] = scheme(values)
                module = f"{layer}{block.format(number)}.{role}_proj"
                stored |= {f"{module}.{p}": np.array(v, order="C") for p, v in parts.items()}
    found = our_logits(write_checkpoint(tmp_path, config, stored), PROMPT)
    assert relative_error(found, logits_of(reference(config, held), PROMPT)) < ROUNDING


@pytest.mark.parametrize(
    ("scheme", "pattern"),
    [
        (mlx, "embed_tokens|_proj|per_layer_model|input_gate"),
        slow(gptq, "_proj|projection|input_gate"),
        slow(lambda weight: packers.bitsandbytes_4_bit(weight.shape), "projection|input_gate"),
    ],
)
def test_the_per_layer_matrices_may_be_quantized(tmp_path, scheme, pattern):
    config = CONFIGS["e"] | {"head_dim": 32, "global_head_dim": 32, "num_attention_heads": 2}
    config |= {"num_key_value_heads": 1, "hidden_size_per_layer_input": 32}
    matrices = rf"^(?!.*norm).*({pattern}).*\.weight"
    stored, held = replaced(tensors_of(reference(config)), matrices, scheme)
    found = our_logits(write_checkpoint(tmp_path, config, stored), PROMPT)
    assert relative_error(found, logits_of(reference(config, held), PROMPT)) < ROUNDING


def test_a_wrapper_serves_text_whatever_else_it_stores(tmp_path):
    model = reference(CONFIGS["e"])
    tensors = {
        n.replace("model.", "model.language_model.", 1): v for n, v in tensors_of(model).items()
    }
    spare = "model.language_model.layers.4.self_attn."
    for name in (
        *(spare + module for module in ("k_proj.qweight", "v_proj.weight", "k_norm.weight")),
        *("model.audio_tower.output_proj.bias", "model.embed_audio.embedding_projection.weight"),
    ):
        tensors[name] = np.ones(3, np.float32)
    config = {"model_type": "gemma4", "text_config": CONFIGS["e"]}
    found = our_logits(write_checkpoint(tmp_path, config, tensors), PROMPT)
    assert relative_error(found, logits_of(model, PROMPT)) < ROUNDING


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("3", {"attn_logit_softcapping": 50.0}),
        ("3", {"use_bidirectional_attention": True}),
        ("3", {"hidden_activation": "relu"}),
        ("3", {"rope_parameters": {"rope_theta": 1e4}}),
        ("3", {"layer_types": ["chunked_attention"] * 3}),
        ("dense", {"use_bidirectional_attention": "all"}),
        ("dense", {"per_layer_config": {"1": {"intermediate_size": 8}}}),
        ("dense", {"per_layer_config": {"7": {"head_dim": 8}}}),
        ("dense", {"rope_scaling": YARN}),
        ("dense", {"final_logit_softcapping": -1}),
        ("e", {"num_kv_shared_layers": 4}),
        ("moe", {"top_k_experts": 99}),
    ],
    ids=str,
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, kind, setting):
    write_checkpoint(tmp_path, CONFIGS[kind] | setting, {"x": np.ones(1, np.float32)})
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        plan_checkpoint(tmp_path)


def test_a_per_layer_table_that_lacks_tokens_is_refused(tmp_path):
    write(tmp_path, "e", vocab_size_per_layer_input=500)
    with pytest.raises(CheckpointError, match=r"embed_tokens_per_layer.* 500 rows"):
        plan_checkpoint(tmp_path)


def test_the_per_layer_table_stays_packed_on_one_rank_and_is_not_read_whole():
    plan = plan_checkpoint(corpus.case("gemma4_e-gguf-q4-k-m").path)
    [table], budget = plan.outer.tables.values(), open_budget("cpu", BackendOptions())
    assert table.quantized
    assert weight_bytes(plan, budget, None) - step_bytes(plan, budget, None) == table.nbytes
    assert rank_plan(plan, 1, 2).outer.matrix("per_layer_embedding").shape[0] < table.shape[0]


HEADS_OF_64 = {"head_dim": 64, "global_head_dim": 64, "num_key_value_heads": 1}
LAYER_BYTES = 2 * (64 + 1) * 4  # for a token's keys and values, with a scale each, in float32


@pytest.mark.parametrize(("kind", "windows"), [("3", 2), ("e", 2), ("moe", 1)])
def test_32768_tokens_take_no_more_cache_than_one_global_layer_and_the_windows(
    tmp_path, kind, windows
):
    write(tmp_path, kind, max_position_embeddings=32768, sliding_window=1024, **HEADS_OF_64)
    size = LAYER_BYTES * (32768 + windows * (1024 + MemoryLimits.step_tokens + 64))
    limits = MemoryLimits(max_model_len=32768, cache_bytes=size)
    budget = open_budget("cpu", BackendOptions(precision="exact"))
    assert plan_memory(plan_checkpoint(tmp_path), budget, None, limits).max_model_len == 32768


def test_a_long_prompt_runs_in_a_cache_that_holds_only_its_windows(tmp_path):
    folder, model = write(tmp_path, "e", max_position_embeddings=512, **HEADS_OF_64)
    limits = {"kv_cache_memory": LAYER_BYTES * (512 + 2 * 160), "max_num_batched_tokens": 64}
    found = our_logits(folder, ids := random_ids(500), max_model_len=512, **limits)
    assert relative_error(found, logits_of(model, ids)) < ROUNDING


def gguf_with(folder, architecture, metadata):
    source = corpus.case(f"{architecture}-gguf-q4-k-m").path
    return rewrite_gguf(
        source, folder / "x.gguf", metadata | {"general.architecture": architecture}
    )


def test_a_gguf_states_its_windows_and_an_override_scales_only_the_global_layers(tmp_path):
    path = gguf_with(tmp_path, "gemma3", {"gemma3.attention.sliding_window_pattern": 2})
    overrides = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    layers = plan_checkpoint(path, hf_overrides=overrides).config.attention
    found = [(a.window, a.rope.theta, a.rope.scaling and a.rope.scaling.factor) for a in layers]
    assert found == [(16, 1e4, None), (None, 1e6, 2)] * 3


def test_a_gguf_bans_the_tokens_that_it_lists(tmp_path):
    path = gguf_with(tmp_path, "gemma4", {"tokenizer.ggml.suppress_tokens": [14, 17]})
    assert plan_checkpoint(path).generation.suppress_tokens == (14, 17)


def test_gemma_4_has_its_bos_although_its_first_gguf_files_deny_it(tmp_path):
    path = gguf_with(tmp_path, "gemma4", {"tokenizer.ggml.add_bos_token": False})
    tokenizer = load_codec(plan_checkpoint(path)).tokenizer
    assert tokenizer.encode("") == [tokenizer.bos_id]


def test_log_probabilities_are_those_of_the_capped_logits(tmp_path):
    folder, model = write(tmp_path, "dense", final_logit_softcapping=1.0)
    logits = logits_of(model, PROMPT)[-1]
    with LLM(folder, precision="exact", threads=1) as llm:
        [one] = llm.generate([PROMPT], Sampling(seed=0, max_tokens=1, logprobs=0, ignore_eos=True))
    expected = logits[one.token_ids[0]] - np.log(np.exp(logits).sum())
    assert one.logprobs[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["3", slow("moe"), slow("e")])
def test_outlier_channels_and_a_huge_stream_do_not_spoil_8_bits(tmp_path, kind):
    config = CONFIGS[kind] | (THREE_LAYERS if kind == "e" else {})  # noise grows with each layer
    plain = with_huge_stream(tensors_of(reference(config)), kind)
    errors = []
    for name, tensors in ("plain", plain), ("outliers", with_outliers(plain, kind)):
        folder = write_checkpoint(tmp_path / name, config, tensors)
        expected = logits_of(reference(config, tensors), PROMPT)
        error = our_logits(folder, PROMPT, "fast", quantize="int8") - expected
        errors.append(np.median(np.linalg.norm(error, axis=1) / np.linalg.norm(expected, axis=1)))
    assert errors[1] < 1.5 * errors[0]
    assert errors[1] < corpus.ERROR_BOUNDS["fast"]


def beam_search(llm):
    frontend, local = request_path(llm)
    sampling = Sampling(temperature=0, max_tokens=6)
    generation = frontend.prepare(Request([PROMPT], sampling, beams=Beams(3, 1)))
    *_, last = local.run([generation])
    [found] = last.events[-1].hypotheses
    return found


@pytest.mark.parametrize("kind", ["e", slow("moe"), exhaustive("3")])
def test_bits_are_the_same_batched_cached_preempted_drafted_and_in_beams(tmp_path, kind):
    folder, _ = write(tmp_path, kind)
    prompts = [random_ids(150), PROMPT, random_ids(90)]
    sampling = Sampling(seed=0, max_tokens=40, ignore_eos=True, logprobs=0)
    options = {"quantize": "int4", "draft": "off", "max_model_len": 192}
    with LLM(folder, threads=1, **options) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
        searched, most = beam_search(llm), llm._local.engine.runner.memory
    answers = {tuple(p): one.token_ids for p, one in zip(prompts, alone, strict=True)}
    with LLM(folder, threads=3, max_num_batched_tokens=37, **options) as llm:
        assert llm.generate(prompts, sampling) == alone
        assert beam_search(llm) == searched
        llm._local.engine.speculator = eager(Scripted(lambda r: answers[r.prompt], 0.7, 512))
        again = llm.generate(prompts, sampling)
    assert again == alone
    assert again[0].cached_tokens
    assert again[0].accepted
    with LLM(folder, threads=1, kv_cache_memory=most.bytes_for(192), **options) as llm:
        assert llm.generate(prompts, sampling) == alone
        assert llm._local.engine.stats().preemptions


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize(("kind", "ranks"), [slow("3", 1), slow("e", 2), exhaustive("dense", 2)])
def test_an_adapter_matches_peft(tmp_path, kind, ranks):
    folder, model = write(tmp_path / "base", kind)
    saved = ["post_feedforward_layernorm"]
    model = adapt(model, tmp_path / "adapter", target_modules="all-linear", modules_to_save=saved)
    found = our_logits(folder, PROMPT, adapter=tmp_path / "adapter", tensor_parallel_size=ranks)
    assert relative_error(found, logits_of(model, PROMPT)) < ROUNDING


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize(
    "name",
    [
        *("gemma3-gguf-q4-k-m", "gemma4_moe-gguf-q4-k-m"),
        *map(exhaustive, ["gemma3-bnb-nf4", "gemma4-base", "gemma4_e-gguf-q4-k-m"]),
    ],
)
def test_two_ranks_give_the_same(name):
    check_same_as_one_rank(corpus.case(name).path, [2])


@pytest.mark.parametrize("name", ["gemma3", "gemma4_e"])
def test_a_ggufs_tokenizer_gives_the_ids_of_its_original(name):
    import tokenizers

    file = corpus.case(f"{name}-base").path / "tokenizer.json"
    marks = [token["content"] for token in json.loads(file.read_text())["added_tokens"]]
    texts = [" The  sea,\n\n\tand 12 é🙂 ships ", "the▁sea", " the ".join(marks), "\n".join(marks)]
    with LLM(corpus.case(f"{name}-gguf-q4-k-m").path) as llm:
        for text in texts:
            assert llm.tokenize(text) == tokenizers.Tokenizer.from_file(str(file)).encode(text).ids
